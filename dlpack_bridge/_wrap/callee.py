"""What a framework can do with a function that is written for it, beyond calling it."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

import numpy as np

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._native import convert

Tensors: TypeAlias = Sequence[Any]
Indices: TypeAlias = tuple[int, ...]
Flat: TypeAlias = Callable[[Tensors], list[Any]]

HOW_TO_DECLARE = "pass returns=, a function from the arguments to examples of the results"


class ImpurityError(BridgeError):
    """A function broke a rule of tracing."""


def is_symbol(extent: object) -> bool:
    """Whether it is one of PyTorch's, which `int` would fix to its present value."""
    return type(extent).__name__ == "SymInt"


def meta_of(x: Any) -> TensorMeta:
    shape = [n if is_symbol(n) else int(n) for n in x.shape]
    return TensorMeta(tuple(shape), DType(x.dtype))


def checksum(array: Any) -> int:
    """Of the values of a NumPy array."""
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


class Digest(NamedTuple):
    value: int = 0  # equal for two runs that compute their results alike
    nbytes: int = 0  # of the operands that the run read, which bounds what its graph holds


NO_DIGEST = Digest()


class Linear(Protocol):
    """The derivative of one run, with respect to some primals. `given` names some results."""

    def pull(self, given: Indices, cotangents: Tensors, /) -> list[Any]:
        """The gradients of those primals, in the framework's own convention for complex ones."""

    def push(self, given: Indices, tangents: Tensors, /) -> list[Any]:
        """The tangents of those results."""


class Guard(Protocol):
    """Watches one run of a function."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...

    def digest_of(self, results: Tensors) -> Digest:
        """Also checks them."""


class Callee:
    """A framework that can only call the function. PyTorch and JAX each have a subclass."""

    has_gradients = False

    def __init__(self, name: str, label: str, *, may_write: bool) -> None:
        """`may_write` is false under `assume_no_writes`, and if its tensors are immutable."""
        self.name, self.label, self.may_write = name, label, may_write

    def no_gradient(self) -> BridgeError:
        return BridgeError(
            f"{self.label}() is written for {self.name}, and gradients cross only between torch "
            "and jax. Give wrap its gradient as vjp=, or, if none is meant, detach its inputs or "
            "stop their gradient"
        )

    def cannot_trace(self, cause: str) -> BridgeError:
        return BridgeError(
            f"the shapes of what {self.label}() returns are needed before it runs, and {cause}; "
            f"{HOW_TO_DECLARE}"
        )

    def not_repeatable(self) -> BridgeError:
        return ImpurityError(
            f"{self.label}() computed something else when it was run again: it draws random "
            "numbers from a generator of its own, or something that it uses has changed. Pass the "
            "random numbers or that state as arguments"
        )

    def trace(self, applied: Any, constants: Tensors, given: Sequence[TensorMeta]) -> Any:
        """The shapes of the results of an `Applied`, from a run on tensors without values."""
        raise self.cannot_trace(f"{self.name} code cannot be traced")

    def guard(self, constants: Tensors, key: Any, checks: bool, digests: bool) -> Guard | None:
        """For a run that `checks` its purity, or whose random numbers come from the `key`."""
        return None

    def digested(
        self, applied: Any, constants: Tensors, tensors: Tensors, wrt: Indices
    ) -> tuple[list[Any], Digest]:
        """The results of an `Applied`, and a digest that a run for the gradient must give too."""
        raise NotImplementedError

    def may_keep(self, primals: Tensors) -> bool:
        """Whether a run on them owns all that its derivative reads, and is inside no other one."""
        return False

    def are_equal(self, first: Tensors, second: Tensors) -> bool:
        raise NotImplementedError

    def geometry(self, x: Any) -> object:
        """What a digest depends on, of an input."""
        return tuple(x.shape)

    def linearise(
        self, program: Any, constants: Tensors, primals: Tensors, wrt: Indices
    ) -> tuple[list[Any], Linear]:
        """Call a program, and keep what its derivative with respect to the primals `wrt` needs."""
        raise self.no_gradient()

    def check_same(self, first: Linear, second: Linear) -> None:
        """Raises unless two runs on the same primals have the same derivative."""
        raise NotImplementedError

    def conjugate(self, x: Any) -> Any:
        raise NotImplementedError

    def traced_arguments(self, function: object) -> Callable[[int | str], bool] | None:
        """For a compiled function, which of its positions and keywords are data."""
        return None

    def compiled(self, program: Any, key: object, constants: Tensors, given: Any) -> Any:
        """A program that does the same more quickly, or else `program`. It is kept by any `key`."""
        return program

    # A loop over a batch uses the rest. These work for any framework, by way of NumPy.

    def copy(self, x: Any) -> Any:
        return x.copy("K") if type(x) is np.ndarray else convert(x, x, copy=True)

    def rows(self, x: Any) -> Sequence[Any]:
        array = x if type(x) is np.ndarray else convert(x, "numpy", device="cpu")
        rows = [array[at, ...] for at in range(len(array))]
        return rows if array is x else [convert(row, x) for row in rows]

    def kept(self, result: Any) -> Any:
        """A result, safe from the function's next run."""
        return convert(result, "numpy", device="cpu", copy=True)

    def stack(self, results: Tensors) -> Any:
        return np.stack(results)

    def empty(self, meta: TensorMeta) -> Any:
        assert meta.shape is not None
        return np.empty(meta.shape, to_numpy(DType(meta.dtype)))

    def broadcast(self, result: Any, shape: Sequence[int]) -> Any:
        return np.broadcast_to(self.kept(result), shape)


class NoGradient:
    """The `Linear` of a function whose framework has no gradients."""

    def __init__(self, callee: Callee) -> None:
        self._callee = callee

    def pull(self, given: Indices, operands: Tensors, /) -> NoReturn:
        raise self._callee.no_gradient()

    push = pull
