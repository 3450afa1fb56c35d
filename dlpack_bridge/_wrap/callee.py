"""What a framework can do with a function that is written for it, beyond calling it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError

Tensors: TypeAlias = Sequence[Any]
Indices: TypeAlias = tuple[int, ...]
Flat: TypeAlias = Callable[[Tensors], list[Any]]
# From the cotangents of some outputs to the gradients, in the framework's own complex convention.
Pull: TypeAlias = Callable[[Indices, Tensors], list[Any]]

HOW_TO_DECLARE = "pass returns=, a function from the arguments to examples of the results"


def meta_of(x: Any) -> TensorMeta:
    return TensorMeta(tuple(map(int, x.shape)), DType(x.dtype))


class Callee:
    """A framework that can only call the function. PyTorch and JAX each have a subclass."""

    has_gradients = False
    xp: Any = None  # its namespace
    state_size = 0  # the bytes that say where its global random generators stand

    def __init__(self, name: str, label: str, *, may_write: bool) -> None:
        """`may_write` is whether the function may change its inputs."""
        self.name, self.label, self.may_write = name, label, may_write

    def no_gradient(self) -> BridgeError:
        return BridgeError(
            f"{self.label}() is written for {self.name}, and gradients cross only between torch "
            "and jax. If none is meant, detach its inputs or stop their gradient"
        )

    def no_forward_mode(self) -> BridgeError:
        return BridgeError(
            f"{self.label}() has no gradient in forward mode; use reverse mode, as in "
            "jacrev(jacrev(f)) for a Hessian"
        )

    def cannot_trace(self, cause: str) -> BridgeError:
        return BridgeError(
            f"the shapes of what {self.label}() returns are needed before it runs, and {cause}; "
            f"{HOW_TO_DECLARE}"
        )

    def trace(self, function: Flat, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        """Call it on tensors without values."""
        raise self.cannot_trace(f"{self.name} code cannot be traced")

    def linearise(
        self, function: Flat, primals: Tensors, wrt: Indices, *, is_derivative: bool
    ) -> tuple[list[Any], Pull]:
        """Call it, and keep what its gradient with respect to the primals `wrt` needs."""
        raise self.no_gradient()

    def record(self, function: Flat, tensors: Tensors) -> list[Any]:
        """Call it, and append the state from which it drew random numbers."""
        raise NotImplementedError

    def replaying(self, state: Any) -> AbstractContextManager[object]:
        return nullcontext()

    def conjugate(self, x: Any) -> Any:
        raise NotImplementedError

    def comparable(self, found: Any, expected: Any) -> tuple[Any, Any] | None:
        """Both in one dtype that has arithmetic. None if they are equal, or have no values yet."""
        raise NotImplementedError

    def agree(self, found: Tensors, expected: Tensors) -> bool:
        """Whether two runs gave the same results, but for the order of their sums."""
        return all(self._is_close(*pair) for pair in zip(found, expected, strict=True))

    def _is_close(self, found: Any, expected: Any) -> bool:
        if (pair := self.comparable(found, expected)) is None:
            return True
        is_exact = any(kind in str(expected.dtype) for kind in ("int", "bool"))
        if is_exact or pair[0].shape != pair[1].shape:
            return False
        xp = self.xp
        epsilon = float(xp.finfo(expected.dtype).eps)
        largest = float(xp.max(xp.nan_to_num(xp.abs(pair[1]), posinf=0.0)))
        allowed = min(256 * epsilon, epsilon**0.5) * largest
        return bool(xp.all(xp.isclose(*pair, rtol=0.0, atol=allowed, equal_nan=True)))

    def traced_arguments(self, function: object) -> Callable[[int | str], bool] | None:
        """For a compiled function, which of its positions and keywords are data."""
        return None

    def compiled(self, program: Any, key: object, constants: Tensors, given: Any) -> Any:
        """A program that does the same more quickly, or else `program`."""
        return program
