"""Converting every tensor in a nest of containers."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._convert import targets, tree_casts
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.errors import located
from dlpack_bridge._model.layout import Order
from dlpack_bridge._trees import flatten


@hidden_from_dynamo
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
    rule = None if dtype is None else tree_casts.rule_for(dtype)

    def requirements_for(dtype: object) -> Requirements:
        return _native.requirements_of_convert(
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

    tensors, treedef = flatten(obj, renews=True)
    if not tensors:
        targets.resolve(to)  # a wrong name is an error even now, but the target is not imported
        return treedef.unflatten(())
    converter: Requirements | tree_casts.Casts
    if rule is None or (tensors[0] is obj and not isinstance(dtype, Mapping)):
        converter = requirements_for(dtype)
    else:
        converter = tree_casts.Casts(rule, requirements_for)
    distinct = tensors
    if len(tensors) > 1 and len({*map(id, tensors)}) < len(tensors):
        distinct = [*{id(x): x for x in tensors}.values()]
    results: list[Any] = []
    try:
        # The one dict lets distinct tensors that view the same memory share a result.
        results += map(converter.convert_once, distinct, repeat({}))
    except Exception as error:
        located(error, treedef.path_to([*map(id, tensors)].index(id(distinct[len(results)]))))
        raise
    if distinct is not tensors:
        by_id = dict(zip(map(id, distinct), results, strict=True))
        results = [by_id[id(x)] for x in tensors]
    return treedef.unflatten(results)
