"""PyTorch as the callee. Loaded once PyTorch is."""

import sys
from collections.abc import Sequence
from typing import Any

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._adapters.torch.tracing import is_inexact
from dlpack_bridge._loading import load
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._native import convert
from dlpack_bridge._wrap.callee import Callee, Digest, Indices, Linear, Tensors
from dlpack_bridge._wrap.programs import Program
from dlpack_bridge._wrap.torch_guard import Guard
from dlpack_bridge._wrap.torch_linear import TorchLinear, has_gradient, recordable, recording

torch: Any = sys.modules["torch"]


def _as_tensor(result: Any) -> Any:
    return result if isinstance(result, torch.Tensor) else convert(result, "torch")


class TorchCallee(Callee):
    has_gradients = True
    has_python_backward = False  # whether one of its backward passes has run Python code

    def trace(self, applied: Any, constants: Tensors, given: Sequence[TensorMeta]) -> Any:
        return load(f"{__package__}.torch_shapes").trace(applied, constants, given)

    def guard(self, constants: Tensors, key: Any, checks: bool, digests: bool) -> Guard:
        return Guard(self, constants, key, checks, digests)

    def _following(self, primals: Tensors, wrt: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """The function's inputs, and the tensors for which its results will have gradients."""
        tensors, followed = [*map(recordable, primals)], []
        for at in wrt:
            x = tensors[at]
            followed.append(x.view_as(x) if x.requires_grad else x.detach().requires_grad_())
            # A leaf must not be changed in place, and the function may do that.
            tensors[at] = followed[-1].clone() if self.may_write else followed[-1]
        return tensors, followed

    def digested(
        self, applied: Any, constants: Tensors, tensors: Tensors, wrt: Indices
    ) -> tuple[list[Any], Digest]:
        """Which operators run depends on which tensors have a gradient, so just `wrt` have one."""
        if any(x.requires_grad for at, x in enumerate(tensors) if at not in wrt):
            apart = [x.detach().clone() for x in tensors]
            digest = self.digested(applied, constants, apart, wrt)[1]
            return applied(constants, tensors), digest
        with recording():
            tensors, _ = self._following(tensors, [i for i in wrt if not tensors[i].requires_grad])
            return applied.run(constants, tensors, self.guard, digests=True)  # type: ignore[no-any-return]

    def may_keep(self, primals: Tensors) -> bool:
        return self.may_write and not any(map(has_gradient, primals))

    def are_equal(self, first: Tensors, second: Tensors) -> bool:
        try:
            return all(map(torch.equal, first, second))
        except RuntimeError:  # they are on two devices, or their dtype has no comparison
            return False

    def geometry(self, x: Any) -> object:
        return x.shape, x.stride(), x.storage_offset()

    def linearise(
        self, program: Program, constants: Tensors, primals: Tensors, wrt: Indices
    ) -> tuple[list[Any], Linear]:
        def run(indices: Sequence[int]) -> tuple[list[Any], list[Any]]:
            with recording():
                tensors, followed = self._following(primals, indices)
                return program(constants, tensors), followed

        # A backward pass that leaves autograd shows only if its cotangents are followed too.
        first = len(primals) if program.first_tangent is None else program.first_tangent
        inexact = [at for at, x in enumerate(primals) if is_inexact(x) and at not in wrt]
        results, followed = run([*wrt, *(at for at in inexact if at >= first)])

        def refuse_if_cut() -> None:
            """Unless the results have a gradient for another input, so `wrt` is only unused."""
            if program.first_tangent is not None or any(map(has_gradient, results)):
                return
            if not (inexact and any(map(has_gradient, run(inexact)[0]))):
                raise BridgeError(
                    f"no result of {self.label}() has a gradient in torch: it detaches its inputs, "
                    "or computes outside autograd. If zero is meant, use jax.lax.stop_gradient"
                )

        return results, TorchLinear(
            self,
            results,
            followed[: len(wrt)],
            is_nested=any(map(has_gradient, primals)),
            root=program.root,
            before_use=refuse_if_cut,
        )

    def conjugate(self, x: Any) -> Any:
        return x.conj_physical() if x.is_complex() else x

    def copy(self, x: Any) -> Any:
        return x.clone()

    def rows(self, x: Any) -> Sequence[Any]:
        return x.unbind()  # type: ignore[no-any-return]

    def kept(self, result: Any) -> Any:
        return _as_tensor(result).clone()

    def stack(self, results: Tensors) -> Any:
        return torch.stack(results)

    def empty(self, meta: TensorMeta) -> Any:
        dtype = getattr(torch, str(meta.dtype))
        return torch.empty(meta.shape, dtype=dtype, requires_grad=dtype.is_floating_point)

    def broadcast(self, result: Any, shape: Sequence[int]) -> Any:
        return _as_tensor(result).expand(shape)
