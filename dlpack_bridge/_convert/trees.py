"""Converting every tensor in a nest of containers. The loop over the leaves is in C."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from dlpack_bridge import _native
from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._convert import targets, tree_casts
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.layout import Order
from dlpack_bridge._trees import TreeDef

Function = TypeVar("Function", bound=Callable[..., Any])


class _TreeDefOfObj(TreeDef):
    """C makes one for each call, without running `__init__`."""

    __slots__ = ()
    _name = staticmethod(lambda key: "at obj")


def tree_converter(
    function: Callable[..., Any], requirements: Callable[..., Requirements]
) -> _native.TreeConverter:
    """It takes the keywords of `function`, and `requirements` reads them.

    `function` itself runs only under `torch.compile`, or for arguments that C cannot bind.
    """
    return _native.TreeConverter(
        function=hidden_from_dynamo(function),
        keywords=tuple(function.__kwdefaults__ or ()),
        treedef=_TreeDefOfObj,
        requirements=requirements,
        resolve=targets.resolve,
        rule_for=tree_casts.rule_for,
        known_casts=tree_casts.known_casts,
        cast_once=tree_casts.cast_once,
    )


def _called_from_c(function: Function) -> Function:
    """A callable that looks like `function`, and goes straight to where that leads."""
    converter = tree_converter(function, _native.requirements_of_convert)
    return cast(Function, functools.update_wrapper(converter, function))


@_called_from_c
def convert_tree(
    obj: Any,
    /,
    to: object,
    *,
    device: object = None,
    copy: bool | None = None,
    stream: object = None,
    assume_no_writes: bool = False,
    dtype: object = None,
    narrow: bool = False,
    order: Order | None = None,
    detach: bool = False,
) -> Any:
    """`convert` every tensor in nested containers, such as a batch, a state dict or a model.

    It walks mappings, lists, tuples, deques, dataclasses, attrs classes, namespaces and the nodes
    registered with PyTorch or JAX. They keep their types and attributes, and `obj` is not changed.
    Other leaves (numbers, text, arrays of text or dates, plain buffers, None) stay as they are.
    Tied tensors stay tied, and cycles are rebuilt. An error names the path of what was refused.

    Parameters
    ----------
    obj
        The tree.
    to, device, copy, stream, assume_no_writes, narrow, order, detach
        As in `convert`.
    dtype
        Casts the leaves of its own kind (float, integer or complex), and a bare tensor always.
        A mapping such as `{"uint8": "float32"}` names the casts instead.

    Examples
    --------
    >>> convert_tree({"x": [numpy.zeros(2)], "step": 3}, "torch")
    {'x': [tensor([0., 0.], dtype=torch.float64)], 'step': 3}
    """
    return cast(_native.TreeConverter, convert_tree)._run(
        obj,
        to,
        device=device,
        copy=copy,
        stream=stream,
        assume_no_writes=assume_no_writes,
        dtype=dtype,
        narrow=narrow,
        order=order,
        detach=detach,
    )
