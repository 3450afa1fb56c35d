"""A gradient that `wrap` is given, for a caller in PyTorch. Loaded once PyTorch is."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import is_inexact, is_transforming, may_be_dual
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._wrap.callee import Indices, Tensors
from dlpack_bridge._wrap.vjp import Vjp

torch: Any = sys.modules["torch"]
Run = Callable[[Tensors], Tensors]


def nested_forward_mode(context: Any) -> tuple[Any, list[Any]]:
    """For a `jvp` method: a context manager for its work, and the saved tensors without tangents.

    PyTorch turns forward mode off there, and an outer `jvp` would then silently find zero.
    """
    with Private.forward_mode(True):
        saved = [torch.autograd.forward_ad.unpack_dual(x).primal for x in context.saved_tensors]
    return Private.forward_mode(True), saved


def batch_in_front(tensors: Tensors, axes: Sequence[int | None]) -> list[Any]:
    """For a `vmap` method."""
    pairs = zip(tensors, axes, strict=True)
    return [x if axis is None else x.movedim(axis, 0) for x, axis in pairs]


def _gradients(context: Any, saved: Tensors, cotangents: Tensors, wrt: Any) -> list[Any]:
    primals, results = saved[: context.count], saved[context.count :] or [None] * len(cotangents)
    pairs = zip(cotangents, results, strict=True)
    seeds = [torch.zeros_like(x) if seed is None else seed for seed, x in pairs]
    return context.vjp(primals, results, seeds, wrt)  # type: ignore[no-any-return]


@hidden_from_dynamo
def _backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
    wrt = tuple(at for at, needed in enumerate(context.needs_input_grad[2:]) if needed)
    saved = [*map(Private.unwrap_if_dead, context.saved_tensors)]
    found = dict(zip(wrt, _gradients(context, saved, cotangents, wrt), strict=True))
    return None, None, *map(found.get, range(context.count))


def _jvp(context: Any, _vjp: None, _run: None, *tangents: Any) -> tuple[Any, ...]:
    """The transpose of the gradient, which is linear in its cotangents."""
    wrt = tuple(at for at, x in enumerate(tangents) if is_inexact(x))
    mode, saved = nested_forward_mode(context)
    results = dict(enumerate(saved[context.count :]))

    def pull(seeds: dict[int, Any]) -> list[Any]:
        found = _gradients(context, saved, [*map(seeds.get, results)], wrt)
        if not all(x is None or x.requires_grad for x in found):
            raise BridgeError(
                f"{context.vjp.label} leaves autograd, so forward mode cannot be derived from it; "
                "compute each gradient from the cotangent, and give None for zero"
            )
        pairs = zip(found, wrt, strict=True)
        return [torch.zeros_like(saved[at]) if x is None else x.to(saved[at]) for x, at in pairs]

    with mode:
        zeros = {at: torch.zeros_like(x) for at, x in results.items() if is_inexact(x)}
        (found,) = torch.func.vjp(pull, zeros)[1]([tangents[at] for at in wrt])
    return tuple(map(found.get, results))


def _forward(run: Run, tensors: Tensors) -> tuple[Any, ...]:
    # Autograd cannot save an input that is returned as it is.
    given = {*map(id, tensors)}
    return tuple([x.clone() if id(x) in given else x for x in run(tensors)])


def _remember(context: Any, vjp: Vjp, tensors: Tensors, results: Tensors) -> None:
    context.vjp, context.count = vjp, len(tensors)
    if vjp.reads_results or may_be_dual(tensors):
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors, *results)
        context.save_for_forward(*tensors, *results)
    else:
        context.save_for_backward(*tensors)


class _Differentiated(torch.autograd.Function):  # type: ignore[misc]
    """For plain autograd. The `setup_context` of `Transformed` doubles a small call's time."""

    @staticmethod
    def forward(context: Any, vjp: Vjp, run: Run, *tensors: Any) -> tuple[Any, ...]:
        _remember(context, vjp, tensors, results := _forward(run, tensors))
        return results

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class Transformed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(vjp: Vjp, run: Run, *tensors: Any) -> tuple[Any, ...]:
        return _forward(run, tensors)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], results: Tensors) -> None:
        _remember(context, inputs[0], inputs[2:], results)

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], vjp: Vjp, run: Run, *tensors: Any) -> Any:
        """The rule that PyTorch can generate would run `_jvp` on batches, where it fails."""
        moved = batch_in_front(tensors, axes[2:])
        fronts = [None if axis is None else 0 for axis in axes[2:]]
        over_batch = torch.vmap(lambda row: [*run(row)], (fronts,), randomness=info.randomness)
        results = with_vjp(_Mapped(vjp, fronts), lambda tensors: over_batch([*tensors]), moved)
        return results, (0,) * len(results)


class _Mapped:
    """A gradient over a batch. `axes` has 0 for each primal that has the batch axis, or None."""

    reads_results = True

    def __init__(self, vjp: Vjp, axes: list[int | None]) -> None:
        self._vjp, self._axes, self.label, self.path_to = vjp, axes, vjp.label, vjp.path_to

    def __call__(
        self, primals: Tensors, results: Tensors, cotangents: Tensors, wrt: Indices
    ) -> list[Any]:
        def for_one(*element: Tensors) -> dict[int, Any]:
            found = self._vjp(element[0], element[1], element[2], wrt)
            return {at: x for at, x in zip(wrt, found, strict=True) if x is not None}

        found = torch.vmap(for_one, (self._axes, 0, 0))([*primals], [*results], [*cotangents])
        found = {at: x.sum(0) if self._axes[at] is None else x for at, x in found.items()}
        return [*map(found.get, wrt)]


def with_vjp(vjp: Vjp, run: Run, tensors: Tensors) -> Tensors:
    function = Transformed if is_transforming() else _Differentiated
    return function.apply(vjp, run, *tensors)  # type: ignore[no-any-return]
