"""PyTorch as the callee. Loaded once PyTorch is."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._native import convert
from dlpack_bridge._wrap.callee import (
    HOW_TO_DECLARE,
    Callee,
    Flat,
    Indices,
    Pull,
    Tensors,
    meta_of,
)

torch: Any = sys.modules["torch"]

_CUDA_STATE_SIZE = 16  # a seed and an offset
_HOST_STATE_SIZE = torch.get_rng_state().numel()
# XLA may run two callbacks at once, and they would take turns at the generator.
_generators = threading.RLock()
_PATIENCE_SECONDS = 5  # its holder may be waiting for a callback of its own on another thread


@contextlib.contextmanager
def _generators_alone() -> Iterator[None]:
    is_held = _generators.acquire(timeout=_PATIENCE_SECONDS)
    try:
        yield
    finally:
        if is_held:
            _generators.release()


def _generators_of(device: Any) -> list[Any]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def _is_inexact(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _has_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _stops_at_first_order(results: Tensors) -> bool:
    """Looks for the error node of `once_differentiable`.

    Autograd would never run it, because it lies on a path to none of the inputs.
    """
    pending, seen = [x.grad_fn for x in results], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return any(node.name() == "torch::autograd::Error" for node in seen)


class TorchCallee(Callee):
    has_gradients = True
    xp = torch
    state_size = _HOST_STATE_SIZE + _CUDA_STATE_SIZE

    def trace(self, function: Flat, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        """Tries the CPU and then CUDA, as JAX does not say on which device a tracer will be."""
        try:
            return self._trace_on("cpu", function, given)
        except Exception:
            if not torch.cuda.is_available():
                raise
        return self._trace_on("cuda", function, given)

    def _trace_on(
        self, device: str, function: Flat, given: Sequence[TensorMeta]
    ) -> list[TensorMeta]:
        # A native kernel would follow the null address of a fake tensor.
        with Private.patch_config(fake_tensor_allow_unsafe_data_ptr_access=False):
            mode = Private.FakeTensorMode(allow_non_fake_inputs=True)
        try:
            with mode:
                tensors = [
                    torch.empty(shape, dtype=getattr(torch, str(dtype)), device=device)
                    for shape, dtype, *_ in given
                ]
                return [*map(meta_of, function(tensors))]
        except Exception as error:
            kinds = (
                Private.DataDependentOutput,
                Private.DynamicOutputShape,
                Private.UnsupportedOperator,
            )
            if isinstance(error, tuple(filter(None, kinds))):
                cause = f"{vars(error)['func']} does not work on fake tensors"
                raise self.cannot_trace(cause) from error
            if "tensor subclasses" in str(error) or "data pointer" in str(error):
                raise self.cannot_trace("it reads the memory of a tensor") from error
            error.add_note(
                f"{self.label}() was run on fake tensors, to learn the shapes of its results. "
                f"If it needs real ones, {HOW_TO_DECLARE}."
            )
            raise

    def _run_following(
        self, function: Flat, primals: Tensors, wrt: Sequence[int]
    ) -> tuple[list[Any], list[Any]]:
        """The results, and the tensors for which they have gradients."""
        tensors, followed = [*primals], []
        with torch.enable_grad():
            for at in wrt:
                x = tensors[at]
                followed.append(x.view_as(x) if x.requires_grad else x.detach().requires_grad_())
                # A leaf must not be changed in place, and the function may do that.
                tensors[at] = followed[-1].clone() if self.may_write else followed[-1]
            return function(tensors), followed

    def linearise(
        self, function: Flat, primals: Tensors, wrt: Indices, *, is_derivative: bool
    ) -> tuple[list[Any], Pull]:
        is_nested = any(map(_has_gradient, primals))
        if is_derivative:
            # `once_differentiable` leaves its error only if the cotangents are followed too.
            inexact = [at for at, x in enumerate(primals) if _is_inexact(x)]
            results, followed = self._run_following(function, primals, inexact)
            followed = [followed[inexact.index(at)] for at in wrt]
        else:
            results, followed = self._run_following(function, primals, wrt)

        def pull(given: Indices, cotangents: Tensors) -> list[Any]:
            pairs = [
                (results[at], cotangent.to(results[at].dtype))
                for at, cotangent in zip(given, cotangents, strict=True)
                if _has_gradient(results[at])
            ]
            outputs, seeds = [x for x, _ in pairs], [seed for _, seed in pairs]
            if is_derivative and _stops_at_first_order(outputs):
                raise BridgeError(
                    f"{self.label}() uses a function that is only once differentiable"
                )
            if not is_derivative and not any(map(_has_gradient, results)):
                self._refuse_if_cut(function, primals, wrt)
            gradients = [None] * len(wrt)
            if pairs:
                gradients = torch.autograd.grad(
                    outputs,
                    followed,
                    seeds,
                    retain_graph=True,
                    create_graph=is_nested or any(map(_has_gradient, seeds)),
                    allow_unused=True,
                )
            found = zip(gradients, followed, strict=True)
            return [torch.zeros_like(x) if each is None else each.to_dense() for each, x in found]

        return results, pull

    def _refuse_if_cut(self, function: Flat, primals: Tensors, wrt: Indices) -> None:
        """Raises unless the results have a gradient for another input, so `wrt` is only unused."""
        others = [at for at, x in enumerate(primals) if _is_inexact(x) and at not in wrt]
        if others and any(map(_has_gradient, self._run_following(function, primals, others)[0])):
            return
        raise BridgeError(
            f"no result of {self.label}() has a gradient in torch: it detaches its inputs, or "
            "computes outside autograd. If zero is meant, use jax.lax.stop_gradient"
        )

    def record(self, function: Flat, tensors: Tensors) -> list[Any]:
        """The results, and the earlier state of the random generators: zeros for an unused one."""
        generators = _generators_of(tensors[0].device)
        with _generators_alone():
            before = [generator.get_state() for generator in generators]
            results = function(tensors)
            after = [generator.get_state() for generator in generators]
        state = torch.zeros(self.state_size, dtype=torch.uint8, device="cpu")
        for old, new, start in zip(before, after, (0, _HOST_STATE_SIZE), strict=False):
            if not torch.equal(old, new):
                state[start : start + old.numel()] = old
        return [*results, state]

    @contextlib.contextmanager
    def replaying(self, state: Any) -> Iterator[None]:
        parts = state.cpu().split(_HOST_STATE_SIZE)
        used = [
            (generator, part)
            for generator, part in zip(_generators_of(state.device), parts, strict=False)
            if part.any()
        ]
        with _generators_alone() if used else contextlib.nullcontext():
            present = [(generator, generator.get_state()) for generator, _ in used]
            try:
                for generator, part in used:
                    generator.set_state(part.clone())
                yield
            finally:
                for generator, part in present:
                    generator.set_state(part)

    def conjugate(self, x: Any) -> Any:
        return x.conj_physical() if x.is_complex() else x

    def comparable(self, found: Any, expected: Any) -> tuple[Any, Any] | None:
        if not isinstance(found, torch.Tensor):
            found = convert(found, "torch")
        found, expected = found.detach().to(expected), expected.detach()
        if expected.is_floating_point() and expected.element_size() < 4:
            found, expected = found.float(), expected.float()
        return None if torch.equal(found, expected) else (found, expected)
