"""A wrapped function and its derivatives, each from flat lists of the callee's tensors to another.

A derivative is a program like any other, so it has its own, to any order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, located
from dlpack_bridge._native import convert
from dlpack_bridge._trees import TreeDef, flatten, is_tensor
from dlpack_bridge._trees.pairs import StructureError, flatten_up_to
from dlpack_bridge._wrap.arguments import Structure, is_number
from dlpack_bridge._wrap.callee import Callee, Indices, Pull, Tensors, meta_of
from dlpack_bridge._wrap.inputs import Inputs

_ONE_TENSOR = flatten(np.empty(0), "result")[1]  # the usual result, which needs no walk
_MOST_UNSHARED = 10_000  # containers


class Program:
    """`constants` are the tensors of other frameworks than the caller's, and have no gradient."""

    callee: Callee
    is_derivative = True
    is_pure = False  # it is compiled, and depends on its arguments alone
    is_fresh = False  # each result is new memory, or else one of the inputs

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        raise NotImplementedError

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        raise NotImplementedError

    def linearise(
        self, constants: Tensors, primals: Tensors, wrt: Indices
    ) -> tuple[list[Any], Pull]:
        function = partial(self, constants)
        return self.callee.linearise(function, primals, wrt, is_derivative=self.is_derivative)

    def pullback(self, count: int, wrt: Indices, given: Indices) -> "Program":
        return Pullback(self, count, wrt, given)

    def batched(self, axes: tuple[int | None, ...]) -> "Program":
        """Only a pure program has one. Any other is called once for each element."""
        raise NotImplementedError


def _has_shape_and_dtype(x: object) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


class Applied(Program):
    """The function itself, on arguments of one structure. Its first run sets that of `results`."""

    is_derivative = False

    def __init__(
        self,
        function: Callable[..., Any],
        callee: Callee,
        inputs: Inputs | None,
        structure: Structure,
    ) -> None:
        self._function, self.callee, self._inputs = function, callee, inputs
        self.structure = structure
        self.results: TreeDef | None = None
        self.declared: list[TensorMeta] | None = None

    def declare(self, examples: object) -> None:
        """Take the results to be like these.

        An example such as `[(x, x)] * 3` stands for three pairs. Only one that is too large to
        write out in that way says that the results share their containers too.
        """
        for unshares in False, True:
            self.results = TreeDef(lambda key: "result")
            leaves = self.results.add(
                {0: examples}, _has_shape_and_dtype, renews=True, unshares=unshares
            )
            if not self.results.branch_count < self.results.unshared_size() <= _MOST_UNSHARED:
                break
        self.declared = [*map(meta_of, leaves)]

    def unflatten(self, results: Tensors) -> Any:
        """What the function returns, with these tensors in it."""
        assert self.results
        return results[0] if self.results is _ONE_TENSOR else self.results.unflatten(results)

    def whole_result(self, constants: Tensors, tensors: Tensors) -> Any:
        args, kwargs = self.structure.unflatten(tensors, constants)
        if self._inputs:
            args = self._inputs.meet(args, kwargs)
        try:
            return self._function(*args, **kwargs)
        except (TypeError, AttributeError) as error:  # as from a function of another framework
            error.add_note(
                f"wrap was told that this function is written for {self.callee.name}, "
                "and passed it that framework's tensors"
            )
            raise

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        result = self.whole_result(constants, tensors)
        if (self.results is None or self.results is _ONE_TENSOR) and is_tensor(result):
            self.results = _ONE_TENSOR
            return [result]
        if self.results is None:
            found, self.results = flatten(result, "result", renews=True)
            return found
        try:
            found = flatten_up_to(self.results, result)
        except StructureError as error:
            before = "what returns= gave" if self.declared is not None else "its first run"
            raise BridgeError(
                f"the result of {self.callee.label}() differs from {before}: {error}. Under a "
                "transform, only the values of its tensors may vary"
            ) from None
        for at, each in enumerate(self.declared or ()):
            if is_number(found[at]):
                found[at] = self._as_array(found[at], each.dtype)
        return found

    def _as_array(self, number: Any, dtype: object) -> Any:
        try:
            return convert(number, "numpy", dtype=dtype)
        except BridgeError as error:
            located(error, f"{self.callee.label}() result")
            raise

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        if self.declared is not None:
            return self.declared
        return self.callee.trace(partial(self, constants), given)

    def refuse_number(self) -> None:
        """A Python number has no gradient, and as the whole result would pass for a constant."""
        if self.results and any(type(x) in (float, complex) for x in self.results.others()):
            raise BridgeError(
                f"{self.callee.label}() returned a Python number, which cannot carry the gradient "
                "that is being recorded; return a tensor, or detach its inputs"
            )


class Recorded(Program):
    """It also returns the state of the random generators, so that a run can be repeated."""

    def __init__(self, inner: Program) -> None:
        self._inner, self.callee = inner, inner.callee
        self.is_derivative = inner.is_derivative

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        return self.callee.record(partial(self._inner, constants), tensors)

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        state = TensorMeta((self.callee.state_size,), DType("uint8"))
        return [*self._inner.infer(constants, given), state]


def _pulled(callee: Callee, pull: Pull, given: Indices, cotangents: Tensors) -> list[Any]:
    """In the caller's convention: a gradient of PyTorch is the conjugate of that of JAX."""
    conjugate = callee.conjugate
    return [*map(conjugate, pull(given, [*map(conjugate, cotangents)]))]


class Pullback(Program):
    """The gradients of the primals `wrt`, by running the function again.

    It takes `count` primals, the results of the first run (none if the function is pure), and the
    cotangents of the results `given`. The second run must agree with the first.
    """

    def __init__(self, inner: Program, count: int, wrt: Indices, given: Indices) -> None:
        self._inner, self.callee = inner, inner.callee
        self._count, self._wrt, self._given = count, wrt, given

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        callee, end = self.callee, len(tensors) - len(self._given)
        primals, first_results = tensors[: self._count], [*tensors[self._count : end]]
        state = first_results.pop() if callee.state_size else None
        with callee.replaying(state):
            results, pull = self._inner.linearise(constants, primals, self._wrt)
        if first_results and not callee.agree(results, first_results):
            with callee.replaying(state):  # a run for a gradient may use other kernels
                results = self._inner(constants, primals)
            if not callee.agree(results, first_results):
                raise BridgeError(
                    f"{callee.label}() gave other results when it was run again for its gradient: "
                    "it draws random numbers from a generator of its own, or something that it "
                    "uses has changed. Pass the random numbers or that state as arguments"
                )
        return _pulled(callee, pull, self._given, tensors[end:])

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        return [given[at] for at in self._wrt]


class SavedPullback(Program):
    """The same gradients from the cotangents alone, by what the run itself has kept."""

    def __init__(self, inner: Program, pull: Pull, primals: Tensors, given: Indices) -> None:
        self.callee, self.is_fresh = inner.callee, inner.is_fresh
        self._pull, self._primals, self._given = pull, primals, given

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        return _pulled(self.callee, self._pull, self._given, tensors)

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        return [*map(meta_of, self._primals)]
