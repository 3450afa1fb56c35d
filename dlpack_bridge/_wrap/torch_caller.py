"""PyTorch as the caller: autograd, `torch.func`, and an operator for traces. Loaded once it is."""

import functools
import os
import sys
from typing import Any

from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import (
    fx_mode,
    is_abstract,
    is_jit_tracing,
    may_be_dual,
    untraced,
)
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._wrap.callee import Tensors, meta_of
from dlpack_bridge._wrap.crossing import Crossing

torch: Any = sys.modules["torch"]
_is_transforming = Private.is_transforming or (lambda: Private.current_transform() is not None)
_unwrap_if_dead = Private.unwrap_if_dead
_keeps_graph = Private.keeps_graph or (lambda: True)  # a run is then freed with its graph


def _needs_gradient(tensors: Tensors) -> bool:
    return bool(torch.is_grad_enabled()) and any(x.requires_grad for x in tensors)


def _is_traced(tensors: Tensors) -> bool:
    """`torch.jit.trace` needs no operator, as it records an autograd function itself."""
    return any(map(is_abstract, tensors)) or fx_mode() is not None


def records_gradient(tensors: Tensors) -> bool:
    return _needs_gradient(tensors) or may_be_dual(tensors)


def follows(tensors: Tensors) -> bool:
    """Whether a gradient, a transform or a trace follows them."""
    return records_gradient(tensors) or _is_transforming() or _is_traced(tensors)


def call(crossing: Crossing, tensors: Tensors) -> Tensors:
    if _is_transforming():
        return _Transformed.apply(crossing, *tensors)  # type: ignore[no-any-return]
    if records_gradient(tensors) or is_jit_tracing():
        return _Differentiated.apply(crossing, *tensors)  # type: ignore[no-any-return]
    return _run(crossing, tensors)


def _run(crossing: Crossing, tensors: Tensors, *, protects: bool = False) -> Tensors:
    if _is_traced(tensors):
        crossing.refuse_unstrided(tensors)
        return torch.ops.dlpack_bridge.call(_key_of(crossing), [*tensors])  # type: ignore[no-any-return]
    given = (
        [crossing.protected(x) if x.requires_grad else x for x in tensors] if protects else tensors
    )
    return crossing(given, tensors[0])


def _wrt(context: Any) -> tuple[int, ...]:
    return tuple([at for at, needed in enumerate(context.needs_input_grad[1:]) if needed])


def _remember(context: Any, crossing: Crossing, tensors: Tensors, results: Tensors) -> None:
    """Saves what the backward pass needs to run the function again."""
    program = crossing.program
    is_checked = program.callee.has_gradients and not program.is_pure
    context.crossing, context.run = crossing, None
    context.set_materialize_grads(False)
    context.save_for_backward(*tensors, *(results if is_checked else ()))


@hidden_from_dynamo
def _backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
    saved = context.saved_tensors  # which raises if one was changed in place
    crossing, run, wrt = context.crossing, context.run, _wrt(context)
    gradients = [None] * len(context.needs_input_grad)
    given = tuple([at for at, x in enumerate(cotangents) if x is not None])
    if not given:
        return tuple(gradients)
    tensors = [cotangents[at] for at in given]
    if run and not torch.is_grad_enabled():
        pullback = run.pullback(given)
    else:  # the gradient may be differentiated, and so must be a function of the primals
        count = len(gradients) - 1
        first_results = [x.detach() for x in saved[count:]]
        if run:
            first_results = crossing.converted(run.first_results, crossing.for_results(saved[0]))
        pullback = crossing.of(crossing.program.pullback(count, wrt, given))
        tensors = [*saved[:count], *first_results, *tensors]
    if run and not _keeps_graph():
        context.run = None
    for at, gradient in zip(wrt, call(pullback, [*map(_unwrap_if_dead, tensors)]), strict=True):
        gradients[at + 1] = gradient
    return tuple(gradients)


def _refuse_forward_mode(context: Any, *tangents: Any) -> None:
    raise context.crossing.program.callee.no_forward_mode()


@untraced  # `torch.jit.trace` has recorded the call as a whole, and must not record its parts
def _forward(call: tuple[Any, Crossing, Tensors]) -> tuple[Any, ...]:
    context, crossing, tensors = call
    wrt, program = _wrt(context), crossing.program
    has_gradient = wrt and program.callee.has_gradients and not _is_traced(tensors)
    # A derivative is checked against the forward pass only if it is run plainly.
    if has_gradient and (program.is_pure or not program.is_derivative):
        results, run = crossing.linearise(tensors, wrt, tensors[0])
        _remember(context, crossing, tensors, ())
        context.run = run
    else:
        results = _run(crossing, tensors, protects=not has_gradient)
        _remember(context, crossing, tensors, results)
    return tuple(results)


class _Differentiated(torch.autograd.Function):  # type: ignore[misc]
    """For plain autograd. The `setup_context` of `_Transformed` doubles a small call's time."""

    @staticmethod
    def forward(context: Any, crossing: Crossing, *tensors: Any) -> Any:
        return _forward((context, crossing, tensors))

    backward = staticmethod(_backward)
    jvp = staticmethod(_refuse_forward_mode)


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(crossing: Crossing, *tensors: Any) -> tuple[Any, ...]:
        if _is_traced(tensors):
            return tuple(_run(crossing, tensors))
        # Which of them a transform follows does not show here.
        return tuple(crossing([*map(crossing.protected, tensors)], tensors[0]))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], results: Tensors) -> None:
        _remember(context, inputs[0], inputs[1:], results)

    backward = staticmethod(_backward)
    jvp = staticmethod(_refuse_forward_mode)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], crossing: Crossing, *tensors: Any) -> Any:
        pairs = [*zip(tensors, axes[1:], strict=True)]
        if crossing.program.is_pure:
            results = call(crossing.of(crossing.program.batched(axes[1:])), tensors)
        elif info.batch_size:
            columns = [[x] * info.batch_size if a is None else x.unbind(a) for x, a in pairs]
            rows = [call(crossing, row) for row in zip(*columns, strict=True)]
            results = [torch.stack(column) for column in zip(*rows, strict=True)]
        else:
            row = [x if axis is None else x.sum(axis, dtype=x.dtype) for x, axis in pairs]
            results = [x.expand(0, *x.shape) for x in call(crossing, row)]
        return tuple(results), (0,) * len(results)


# A graph names its function by a key, which means nothing in another process.
_staged: dict[str, Crossing] = {}  # nothing says when the last graph that names one has gone
_shapes: dict[object, Any] = {}


@functools.cache
def _key_of(crossing: Crossing) -> str:
    key = f"{crossing.program.callee.label}-{os.urandom(12).hex()}"
    _staged[key] = crossing
    return key


def _staged_as(key: str) -> Crossing:
    if key not in _staged:
        raise BridgeError(
            f"this graph calls {key.partition('-')[0]}(), a Python function that was wrapped in "
            "another process; trace it again here"
        )
    return _staged[key]


def _expected(key: str, tensors: Tensors) -> Any:
    signature = key, *((*map(int, x.shape), x.dtype) for x in tensors)
    if signature not in _shapes:
        with Private.outside_modes():
            _shapes[signature] = _staged_as(key).infer([*map(meta_of, tensors)], "torch")
    return _shapes[signature]


def _on_fakes(key: str, tensors: Tensors) -> list[Any]:
    return [
        tensors[0].new_empty(shape, dtype=getattr(torch, str(dtype)))
        for shape, dtype, *_ in _expected(key, tensors)
    ]


def _on_memory(key: str, tensors: Tensors) -> list[Any]:
    """An operator must not change or return its inputs, and must match `_on_fakes` in layout."""
    crossing, expected = _staged_as(key), _expected(key, tensors)
    results = crossing([*map(crossing.protected, tensors)], tensors[0], copy=True, order="C")
    for at, x in enumerate(results):
        crossing.check(at, meta_of(x), expected[at])
    return results


def _under_autograd(key: str, tensors: Tensors) -> list[Any]:
    """An exported graph calls the operator directly, so it needs a gradient of its own."""
    if _needs_gradient(tensors):
        return [*_Differentiated.apply(_staged_as(key), *tensors)]
    with Private.below_autograd():
        return torch.ops.dlpack_bridge.call(key, tensors)  # type: ignore[no-any-return]


_library = torch.library.Library("dlpack_bridge", "FRAGMENT")
_library.define("call(str key, Tensor[] tensors) -> Tensor[]")
_library.impl("call", _on_memory, "CompositeExplicitAutograd")
_library.impl("call", _under_autograd, "Autograd")
torch.library.register_fake("dlpack_bridge::call", _on_fakes, lib=_library)
