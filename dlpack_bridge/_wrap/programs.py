"""A wrapped function and its derivatives, each from flat lists of the callee's tensors to another.

A derivative is a program like any other, so it has its own, to any order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._native import convert
from dlpack_bridge._wrap.callee import Callee, Indices, Linear, Tensors, meta_of

_DIGEST = TensorMeta((2,), DType("int32"))  # of the inputs' geometry, and of what was computed
_LOW_BITS = 2**31 - 1


class Program:
    """`constants` are the tensors of other frameworks than the caller's, and have no gradient."""

    callee: Callee
    root: Any = None  # the `Applied` that it runs, if it runs one
    is_pure = False  # it is compiled, and depends on its arguments alone
    is_fresh = False  # each result is new memory, or else one of the inputs
    has_digest = False  # its last result is one
    first_tangent: int | None = None  # in a derivative, where the function's own inputs end
    # The function's inputs that it differentiates. None if it cannot take leading axes.
    differentiated: frozenset[int] | None = None

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        raise NotImplementedError

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        raise NotImplementedError

    def mark_traced(self) -> None:
        """From now on the function may run any number of times, or later."""
        if self.root:
            self.root.is_traced = True

    def refuse_if_undefined(self) -> None:
        """For a derivative that is going to be used."""
        if self.first_tangent is not None and not self.callee.has_gradients:
            raise self.callee.no_gradient()

    def recorded(self, wrt: Indices) -> "Program":
        """The same, for a gradient that runs it again. It may add a digest to the results."""
        return self

    def linearise(
        self, constants: Tensors, primals: Tensors, wrt: Indices
    ) -> tuple[list[Any], Linear]:
        return self.callee.linearise(self, constants, primals, wrt)

    def derivative(self, count: int, wrt: Indices, direction: "Direction") -> "Program":
        """It takes `count` primals, any digest of the first run, and the tangents or cotangents."""
        return Rerun(self, count, wrt, direction)

    def batched(self, axes: tuple[int | None, ...]) -> "Program":
        """Only a pure program has one."""
        raise NotImplementedError


class Recorded(Program):
    """The function, with a digest of how it computed its results as one more result."""

    has_digest = True

    def __init__(self, applied: Any, wrt: Indices) -> None:
        self.root, self.callee, self._wrt = applied, applied.callee, wrt
        self.differentiated = frozenset(wrt)
        self.mark_traced()

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        shapes = hash(tuple(map(self.callee.geometry, tensors)))
        results, digest = self.callee.digested(self.root, constants, tensors, self._wrt)
        return [*results, np.array([shapes & _LOW_BITS, digest & _LOW_BITS], np.int32)]

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        return [*self.root.infer(constants, given), _DIGEST]


def _conflict(first: Any, second: Any) -> bool:
    """A run on a whole batch cannot be compared with one on an element, so only alike ones are."""
    first, second = (convert(x, "numpy", device="cpu") for x in (first, second))
    differs = first != second
    return bool((differs[..., 1] & ~differs[..., 0]).any())


class Direction(NamedTuple):
    """Which of a function's derivatives is meant."""

    is_forward: bool
    given: Indices  # the results whose tangents it gives, or whose cotangents it takes

    def apply(self, callee: Callee, linear: Linear, operands: Tensors) -> list[Any]:
        if self.is_forward:
            return linear.push(self.given, operands)
        # In the caller's convention: a gradient of PyTorch is the conjugate of that of JAX.
        conjugate = callee.conjugate
        return [*map(conjugate, linear.pull(self.given, [*map(conjugate, operands)]))]


class Derivative(Program):
    """It takes `count` tensors that fix a run, and is linear in the rest."""

    count: int
    direction: Direction
    outputs: Sequence[TensorMeta] | None = None  # spares a trace, if the caller knows them

    def linear_at(self, constants: Tensors, point: Tensors) -> Linear:
        raise NotImplementedError

    def turned(self, direction: Direction) -> "Derivative":
        """Another derivative of the same run."""
        raise NotImplementedError

    def at(self, constants: Tensors, point: Tensors) -> Callable[[Tensors], list[Any]]:
        linear = self.linear_at(constants, point)
        return lambda operands: self.direction.apply(self.callee, linear, operands)

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        return self.at(constants, tensors[: self.count])(tensors[self.count :])


class Rerun(Derivative):
    """A derivative for which the program runs again. It must compute what it first did."""

    def __init__(self, inner: Program, count: int, wrt: Indices, direction: Direction) -> None:
        self._inner, self.callee, self.root = inner, inner.callee, inner.root
        self._primal_count, self._wrt, self.direction = count, wrt, direction
        self.count = count + inner.has_digest
        self.first_tangent = first = count if inner.first_tangent is None else inner.first_tangent
        if inner.differentiated is not None:
            self.differentiated = inner.differentiated | {at for at in wrt if at < first}

    def linear_at(self, constants: Tensors, point: Tensors) -> Linear:
        primals = point[: self._primal_count]
        results, linear = self._inner.linearise(constants, primals, self._wrt)
        if self._inner.has_digest and _conflict(point[-1], results[-1]):
            raise self.callee.not_repeatable()
        return linear

    def turned(self, direction: Direction) -> Derivative:
        return Rerun(self._inner, self._primal_count, self._wrt, direction)

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        if self.outputs is not None:
            return [*self.outputs]
        if not self.direction.is_forward:
            return [given[at] for at in self._wrt]
        results = self._inner.infer(constants, given[: self._primal_count])
        return [results[at] for at in self.direction.given]


class Saved(Derivative):
    """A derivative from what the run itself has kept. `primals` are those that it follows."""

    count = first_tangent = 0

    def __init__(
        self, inner: Program, linear: Linear, primals: Tensors, direction: Direction
    ) -> None:
        self.callee, self.is_fresh = inner.callee, inner.is_fresh
        self._linear, self._primals, self.direction = linear, primals, direction

    def linear_at(self, constants: Tensors, point: Tensors) -> Linear:
        return self._linear

    def turned(self, direction: Direction) -> Derivative:
        return Saved(self, self._linear, self._primals, direction)

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        return [*(map(meta_of, self._primals) if self.outputs is None else self.outputs)]
