"""PyTorch as the caller: autograd in both modes, and `torch.func`. Loaded once PyTorch is."""

import functools
import sys
from collections.abc import Callable, Set
from typing import Any

from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import (
    fx_mode,
    is_abstract,
    is_dual,
    is_inexact,
    is_jit_tracing,
    is_transformed,
    is_transforming,
    may_be_dual,
    needs_gradient,
    transform_names,
    untraced,
)
from dlpack_bridge._model.errors import ReadOnlyError
from dlpack_bridge._wrap import torch_graph_op
from dlpack_bridge._wrap.batches import vectorised
from dlpack_bridge._wrap.callee import Indices, Tensors
from dlpack_bridge._wrap.crossing import Crossing
from dlpack_bridge._wrap.programs import Direction
from dlpack_bridge._wrap.torch_vjp import batch_in_front, nested_forward_mode, with_vjp

torch: Any = sys.modules["torch"]
examples_from = torch_graph_op.examples_from
_unwrap_if_dead = Private.unwrap_if_dead
_keeps_graph = Private.keeps_graph or (lambda: True)  # a run is then freed with its graph


def _is_traced(tensors: Tensors) -> bool:
    """`torch.jit.trace` needs no operator, as it records an autograd function itself."""
    return any(map(is_abstract, tensors)) or fx_mode() is not None


def is_recording() -> bool:
    """Whether a trace would record even a call on its constants."""
    return bool(is_jit_tracing() or fx_mode())


def is_followed(x: Any) -> bool:
    """Whether it has a gradient or is under a transform, and so shows who the caller is."""
    return bool(x.requires_grad or is_transformed(x) or is_dual(x))


def records_gradient(tensors: Tensors) -> bool:
    return needs_gradient(tensors) or may_be_dual(tensors)


def follows(tensors: Tensors) -> bool:
    """Whether a gradient, a transform or a trace follows them."""
    return records_gradient(tensors) or is_transforming() or _is_traced(tensors)


def call(crossing: Crossing, tensors: Tensors) -> Tensors:
    if crossing.written and any(is_followed(tensors[at]) for at in crossing.written):
        raise ReadOnlyError(
            f"{crossing.program.callee.label}() is to write a tensor that has a gradient or is "
            "under a transform; have the function return its result"
        )
    if crossing.vjp and (records_gradient(tensors) or is_transforming()):
        return with_vjp(crossing.vjp, functools.partial(_call, crossing, protects=True), tensors)
    return _call(crossing, tensors)


def _call(crossing: Crossing, tensors: Tensors, *, protects: bool = False) -> Tensors:
    function: Any = _Differentiated
    if is_transforming():
        function, reruns = _Transformed, records_gradient(tensors) or transform_names() != {"Vmap"}
    elif records_gradient(tensors):
        reruns = not _runs_once(crossing, tensors)
    elif is_jit_tracing():
        reruns = False
    else:
        return _run(crossing, tensors, protects=protects)
    if not reruns or crossing.vjp:
        return function.apply(crossing, *tensors)  # type: ignore[no-any-return]
    recorded = crossing.recorded(tuple([at for at, x in enumerate(tensors) if is_inexact(x)]))
    results: Tensors = function.apply(recorded, *tensors)
    return results if recorded is crossing else results[:-1]


def _is_in_graph(crossing: Crossing, tensors: Tensors) -> bool:
    return crossing.is_staged or _is_traced(tensors)


def _runs_once(crossing: Crossing, tensors: Tensors) -> bool:
    """Whether the call can keep what its gradient needs."""
    return not (may_be_dual(tensors) or _is_in_graph(crossing, tensors))


def _run(crossing: Crossing, tensors: Tensors, *, protects: bool = False) -> Tensors:
    if _is_in_graph(crossing, tensors):
        return torch_graph_op.call(crossing, tensors)[0]
    given = (
        [crossing.protected(x) if x.requires_grad else x for x in tensors] if protects else tensors
    )
    return crossing(given, tensors[0])


def _wrt(context: Any) -> Indices:
    return tuple([at for at, needed in enumerate(context.needs_input_grad[1:]) if needed])


def _remember(context: Any, crossing: Crossing, tensors: Tensors, results: Tensors) -> None:
    """Saves what a derivative needs to run the function again."""
    saved = *tensors, *(results[-1:] if crossing.program.has_digest else ())
    context.crossing, context.run, context.token = crossing, None, None
    context.set_materialize_grads(False)
    context.save_for_backward(*saved)
    if may_be_dual(tensors):
        context.save_for_forward(*saved)
        context.inexact = [*map(is_inexact, results)]


def _derivative(context: Any, count: int, wrt: Indices, direction: Direction) -> Crossing:
    crossing: Crossing = context.crossing
    derivative = crossing.of(crossing.program.derivative(count, wrt, direction))
    derivative.needs = context.token
    return derivative


@hidden_from_dynamo
def _backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
    saved = context.saved_tensors  # which raises if one was changed in place
    run, wrt = context.run, _wrt(context)
    gradients = [None] * len(context.needs_input_grad)
    given = tuple([at for at, x in enumerate(cotangents) if x is not None])
    if not given:
        return tuple(gradients)
    tensors, direction = [cotangents[at] for at in given], Direction(False, given)
    if run and not torch.is_grad_enabled():
        pullback = run.derivative(direction)
    else:  # the gradient may be differentiated, and so must be a function of the primals
        if run:
            run.check_repeatable()
        pullback = _derivative(context, len(gradients) - 1, wrt, direction)
        tensors = [*saved, *tensors]
    if run and not _keeps_graph():
        context.run = None
    for at, gradient in zip(wrt, _call(pullback, [*map(_unwrap_if_dead, tensors)]), strict=True):
        gradients[at + 1] = gradient
    return tuple(gradients)


@hidden_from_dynamo
def _jvp(context: Any, _crossing: None, *tangents: Any) -> tuple[Any, ...]:
    wrt = tuple([at for at, x in enumerate(tangents) if is_inexact(x)])
    given = tuple([at for at, has_tangent in enumerate(context.inexact) if has_tangent])
    found: dict[int, Any] = {}
    if wrt and given:
        pushforward = _derivative(context, len(tangents), wrt, Direction(True, given))
        mode, saved = nested_forward_mode(context)
        with mode:
            pushed = _call(pushforward, [*saved, *(tangents[at] for at in wrt)])
        found = dict(zip(given, pushed, strict=True))
    return tuple(map(found.get, range(len(context.inexact))))


@untraced  # `torch.jit.trace` has recorded the call as a whole, and must not record its parts
def _forward(call: tuple[Any, Crossing, Tensors]) -> tuple[Any, ...]:
    context, crossing, tensors = call
    wrt, program, run, token = _wrt(context), crossing.program, None, None
    has_gradient = wrt and program.callee.has_gradients and not crossing.vjp
    if has_gradient and not program.has_digest and _runs_once(crossing, tensors):
        results, run = crossing.linearise(tensors, wrt, tensors[0])
    elif crossing.is_staged:
        results, token = torch_graph_op.call(crossing, tensors)
    else:
        results = _run(crossing, tensors, protects=True)
    _remember(context, crossing, tensors, results)
    context.run, context.token = run, token
    return tuple(results)


class _Differentiated(torch.autograd.Function):  # type: ignore[misc]
    """For plain autograd. The `setup_context` of `_Transformed` doubles a small call's time."""

    @staticmethod
    def forward(context: Any, crossing: Crossing, *tensors: Any) -> Any:
        return _forward((context, crossing, tensors))

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(crossing: Crossing, *tensors: Any) -> tuple[Any, ...]:
        if _is_in_graph(crossing, tensors):
            return tuple(_run(crossing, tensors))
        # Which of them a transform follows does not show here.
        return tuple(crossing([*map(crossing.protected, tensors)], tensors[0]))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], results: Tensors) -> None:
        _remember(context, inputs[0], inputs[1:], results)

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], crossing: Crossing, *tensors: Any) -> Any:
        results = _over_batch(crossing, tensors, axes[1:])
        return tuple(results), (0,) * len(results)


def _over_batch(crossing: Crossing, tensors: Tensors, axes: Any) -> Tensors:
    program = crossing.program
    program.mark_traced()
    if program.is_pure:
        return _call(crossing.of(program.batched(axes), crossing.where), tensors)
    mapped = frozenset(at for at, axis in enumerate(axes) if axis is not None)
    moved = batch_in_front(tensors, axes)
    if whole := vectorised(program, crossing.constants, moved, mapped, torch):
        return _call(crossing.of(whole[0], crossing.where), whole[1])
    return looped(functools.partial(_call, crossing), moved, mapped)


def looped(function: Callable[[Tensors], Tensors], values: Tensors, mapped: Set[int]) -> list[Any]:
    """One call for each element. The values at `mapped` have the batch axis in front."""
    if not (size := values[min(mapped)].shape[0]):
        row = [x.sum(0, dtype=x.dtype) if at in mapped else x for at, x in enumerate(values)]
        return [x.expand(0, *x.shape) for x in function(row)]
    columns = [x.unbind() if at in mapped else [x] * size for at, x in enumerate(values)]
    rows = [function(row) for row in zip(*columns, strict=True)]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


_library = torch_graph_op.define(call)
