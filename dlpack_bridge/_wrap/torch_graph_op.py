"""The operator that stands for a call in a graph of PyTorch. Loaded once PyTorch is."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._adapters.torch.operations import raw_bytes
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import fx_mode, is_dual, needs_gradient
from dlpack_bridge._model.caches import keep
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._wrap.callee import Tensors, is_symbol, meta_of
from dlpack_bridge._wrap.crossing import Crossing, WeakConstants

torch: Any = sys.modules["torch"]
_SHAPES_KEPT = 256
_HELD = "dlpack_bridge_constants"

# A graph names its function by a key, which means nothing in another process.
_by_key: "weakref.WeakValueDictionary[str, Crossing]" = weakref.WeakValueDictionary()
_in_graphs: dict[str, Crossing] = {}  # nothing says when the last graph that names one has gone


def call(crossing: Crossing, tensors: Tensors) -> tuple[list[Any], Any]:
    """The results, and a token that keeps the constants alive for a backward pass.

    The operator changes no input. It returns new values for those that are written.
    """
    crossing.refuse_unstrided(tensors)
    if not crossing.key:
        crossing.key = key = f"{crossing.program.callee.label}-{os.urandom(12).hex()}"
        _by_key[key] = crossing
        if type(crossing.constants) is WeakConstants:
            crossing.constants.on_loss(functools.partial(_in_graphs.pop, key, None))
    if fx_mode():
        _in_graphs[crossing.key] = crossing
    *results, token = torch.ops.dlpack_bridge.call(crossing.key, [*tensors], crossing.needs)
    if crossing.program.callee.may_write and fx_mode():
        # A call whose results are unused must still run, or an undeclared write would pass unseen.
        torch.ops.dlpack_bridge.keep(token.detach())
    for at in reversed(crossing.written):
        tensors[at].copy_(results.pop().detach())
    return results, token


def _crossing_of(key: str) -> Crossing:
    if (crossing := _by_key.get(key)) is None:
        raise BridgeError(
            f"this graph calls {key.partition('-')[0]}(), a Python function that was wrapped in "
            "another process, or with a JAX array that is gone; trace it again here"
        )
    return crossing


def examples_from(returns: Callable[..., Any], structure: Any, like: Any) -> Callable[..., Any]:
    """Calls `returns` for inputs of any shapes, which may be symbols."""
    device = like.device

    def examples(constants: Tensors, given: Any) -> Any:
        tensors = [
            torch.zeros((), dtype=getattr(torch, str(dtype)), device=device).expand(shape)
            for shape, dtype, *_ in given
        ]
        args, kwargs = structure.unflatten(tensors, constants)
        return returns(*args, **kwargs)

    return examples


def _expected(crossing: Crossing, tensors: Tensors) -> Any:
    root = crossing.program.root
    if root and root.examples and any(is_symbol(n) for x in tensors for n in x.shape):
        return crossing.infer([*map(meta_of, tensors)], "torch")
    given = tuple([TensorMeta(tuple(map(int, x.shape)), DType(x.dtype)) for x in tensors])
    if (found := crossing.shapes.get(given)) is None:
        with Private.outside_modes():
            found = crossing.infer(given, "torch")
        keep(crossing.shapes, given, found, _SHAPES_KEPT)
    return found


def _on_fakes(key: str, tensors: Tensors, needs: Any = None) -> list[Any]:
    crossing, first = _crossing_of(key), tensors[0]
    results = [
        first.new_empty(shape, dtype=getattr(torch, str(dtype)))
        for shape, dtype, *_ in _expected(crossing, tensors)
    ]
    written = [tensors[at].new_empty(tensors[at].shape) for at in crossing.written]
    return [*results, *written, first.new_empty(0, dtype=torch.uint8)]


def _on_memory(key: str, tensors: Tensors, needs: Any = None) -> list[Any]:
    """An operator must not change or return its inputs, and must match `_on_fakes` in layout."""
    crossing = _crossing_of(key)
    expected, target = _expected(crossing, tensors), crossing.conversions.plain.target
    # A framework that has no read-only tensors gets copies, which are then compared.
    is_compared = crossing.program.callee.may_write and target and target.unprotected
    given = [
        x.detach().clone() if is_compared or at in crossing.written else crossing.protected(x)
        for at, x in enumerate(tensors)
    ]
    try:
        results = crossing(given, tensors[0], copy=True, order="C")
    except Exception as error:
        if "read-only" in str(error):
            error.add_note(_undeclared_write(crossing))
        raise
    for at, x in enumerate(tensors if is_compared else ()):
        if at not in crossing.written and not torch.equal(raw_bytes(x), raw_bytes(given[at])):
            raise BridgeError(_undeclared_write(crossing))
    for at, x in enumerate(results):
        crossing.check(at, meta_of(x), expected[at])
    token = tensors[0].new_empty(0, dtype=torch.uint8)
    if type(crossing.constants) is WeakConstants:
        setattr(token.untyped_storage(), _HELD, crossing.constants.originals())
    return [*results, *(given[at].contiguous() for at in crossing.written), token]


def _undeclared_write(crossing: Crossing) -> str:
    return (
        f"in a compiled graph {crossing.program.callee.label}() may write only the arguments that "
        "are declared, as in wrap(..., inputs={'out': Spec(writable=True)})"
    )


def define(differentiable: Callable[[Crossing, Tensors], Tensors]) -> Any:
    """Returns the library, which must be kept. An exported graph needs `differentiable`."""

    def under_autograd(key: str, tensors: Tensors, needs: Any = None) -> Any:
        if not (needs_gradient(tensors) or any(map(is_dual, tensors))):
            with Private.below_autograd():
                return torch.ops.dlpack_bridge.call(key, tensors, needs)
        crossing = _crossing_of(key)
        given = [x.clone() if at in crossing.written else x for at, x in enumerate(tensors)]
        results = differentiable(crossing, given)
        written = [given[at].contiguous() for at in crossing.written]
        return [*results, *written, tensors[0].new_empty(0, dtype=torch.uint8)]

    library = torch.library.Library("dlpack_bridge", "FRAGMENT")
    library.define("call(str key, Tensor[] tensors, Tensor? needs=None) -> Tensor[]")
    library.impl("call", _on_memory, "CompositeExplicitAutograd")
    library.impl("call", under_autograd, "Autograd")
    torch.library.register_fake("dlpack_bridge::call", _on_fakes, lib=library)
    library.define("keep(Tensor token) -> ()")
    library.impl("keep", lambda token: None, "CompositeExplicitAutograd")
    torch.fx.node.has_side_effect(torch.ops.dlpack_bridge.keep.default)
    return library
