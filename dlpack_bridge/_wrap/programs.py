"""A wrapped function and its derivatives, each from flat lists of the callee's tensors to another.

A derivative is a program like any other, so it has its own, to any order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._native import convert
from dlpack_bridge._wrap.callee import Callee, Flat, Indices, Linear, Tensors, meta_of

_DIGEST = TensorMeta((2,), DType("int32"))  # of the inputs' geometry, and of what was computed
_LOW_BITS = 2**31 - 1
_MOST_BYTES_KEPT = 64 * 2**20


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

    def bound(self, constants: Tensors) -> Flat:
        """For many calls, once all is known of how it is used."""
        return functools.partial(self.__call__, constants)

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

    def linearise_again(
        self, constants: Tensors, primals: Tensors, wrt: Indices, digest: Any
    ) -> Linear:
        """The derivative of the run that gave this digest, if the program has one."""
        results, linear = self.linearise(constants, primals, wrt)
        if self.has_digest and _conflict(digest, results[-1]):
            raise self.callee.not_repeatable()
        return linear

    def derivative(self, count: int, wrt: Indices, direction: "Direction") -> "Program":
        """It takes `count` primals, any digest of the first run, and the tangents or cotangents."""
        return Rerun(self, count, wrt, direction)

    def batched(self, axes: tuple[int | None, ...]) -> "Program":
        """Only a pure program has one."""
        raise NotImplementedError


class Recorded(Program):
    """The function, with a digest of how it computed its results as one more result.

    Once a second run has agreed with the first, a small run is kept until the next, so that its
    gradient needs no other. Only one is kept, as nothing says whether a gradient will come.
    """

    has_digest = True

    def __init__(self, applied: Any, wrt: Indices) -> None:
        self.root, self.callee, self._wrt = applied, applied.callee, wrt
        self.differentiated = frozenset(wrt)
        self._is_small = self._has_agreed = False
        self._latest: list[tuple[Tensors, Any, Linear]] = []  # its inputs, digest and derivative
        self.mark_traced()

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        callee = self.callee
        if self._has_agreed and self._is_small and callee.may_keep(tensors):
            self._latest = []
            # `linearise` gives the function copies of the others.
            inputs = [x if at in self._wrt else callee.copy(x) for at, x in enumerate(tensors)]
            results, linear = self.linearise(constants, tensors, self._wrt)
            self._latest = [(inputs, results[-1], linear)]
            return results
        geometry = hash(tuple(map(callee.geometry, tensors)))
        results, digest = callee.digested(self.root, constants, tensors, self._wrt)
        self._is_small = digest.nbytes <= _MOST_BYTES_KEPT
        return [*results, np.array([geometry & _LOW_BITS, digest.value & _LOW_BITS], np.int32)]

    def linearise_again(
        self, constants: Tensors, primals: Tensors, wrt: Indices, digest: Any
    ) -> Linear:
        latest, self._latest = self._latest, []
        for inputs, own, linear in latest:
            is_same = wrt == self._wrt and self.callee.may_keep(primals)
            if is_same and self.callee.are_equal(primals, inputs) and not _conflict(digest, own):
                return linear
        linear = super().linearise_again(constants, primals, wrt, digest)
        self._has_agreed = True
        return linear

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
        return self._inner.linearise_again(constants, primals, self._wrt, point[-1])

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
