"""The program that is the function itself: from flat tensors to its arguments, and back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._model.errors import BridgeError, located
from dlpack_bridge._native import convert
from dlpack_bridge._trees import TreeDef, flatten, is_tensor
from dlpack_bridge._trees.pairs import StructureError, flatten_up_to
from dlpack_bridge._wrap.arguments import Structure, is_number
from dlpack_bridge._wrap.callee import (
    NO_DIGEST,
    Callee,
    Digest,
    Flat,
    Guard,
    Indices,
    Tensors,
    meta_of,
)
from dlpack_bridge._wrap.containers import Changed, Watch, refuse_hidden_tensors
from dlpack_bridge._wrap.inputs import Inputs
from dlpack_bridge._wrap.programs import Program, Recorded

_ONE_TENSOR = flatten(np.empty(0), "result")[1]  # the usual result, which needs no walk
_MOST_UNSHARED = 10_000  # containers


def has_shape_and_dtype(x: object) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def note_framework(error: BaseException, name: str) -> None:
    if isinstance(error, TypeError | AttributeError):  # as from a function of another framework
        error.add_note(
            f"wrap was told that this function is written for {name}, "
            "and passed it that framework's tensors"
        )


class Applied(Program):
    """The function, on arguments of one structure. Its first run sets that of `results`."""

    differentiated = frozenset[int]()

    def __init__(
        self,
        function: Callable[..., Any],
        callee: Callee,
        inputs: Inputs | None,
        structure: Structure,
    ) -> None:
        self._function, self.callee, self._inputs = function, callee, inputs
        self.structure = structure
        # The tensors are the arguments, as they are.
        self._is_flat = not inputs and structure.is_flat()
        self.is_traced = self.is_batched = self.assumes_pure = False
        self.has_key = False  # its last tensor is the data of a random key, and no argument
        self.key: Any = None  # that data, if the caller is not JAX
        self.results: TreeDef | None = None
        self._result_type: type | None = None  # of a result that is one tensor
        self.declared: list[TensorMeta] | None = None
        # Gives examples of the results, for a graph that serves tensors of any shapes.
        self.examples: Callable[[Tensors, Sequence[TensorMeta]], object] | None = None
        self._inferred: dict[object, list[TensorMeta]] = {}

    @property
    def root(self) -> "Applied":
        return self

    @property
    def is_checked(self) -> bool:
        return self.is_traced and not self.assumes_pure

    @property
    def is_keyed(self) -> bool:
        return self.has_key or self.key is not None

    def recorded(self, wrt: Indices) -> Program:
        self.mark_traced()
        return Recorded(self, wrt) if self.callee.has_gradients and self.is_checked else self

    def declare(self, examples: object) -> None:
        """Take the results to be like these."""
        self.results, self.declared = _described(examples)
        if has_shape_and_dtype(examples):
            self.results = _ONE_TENSOR

    def unflatten(self, results: Tensors) -> Any:
        """What the function returns, with these tensors in it."""
        assert self.results
        return results[0] if self.results is _ONE_TENSOR else self.results.unflatten(results)

    def forget_tensors(self, placeholders: Tensors) -> None:
        """A treedef holds the first tensors of a class of the user's, which were stand-ins."""
        if self.results is not _ONE_TENSOR:
            self.results = flatten(self.unflatten(placeholders), "result", renews=True)[1]

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        if self.is_checked or self.is_keyed:
            return self.run(constants, tensors, self.callee.guard)[0]
        return self.flattened(self.whole_result(constants and self._own(constants), tensors))

    def bound(self, constants: Tensors) -> Flat:
        if not self._is_flat or self.is_keyed or self.is_checked:
            return super().bound(constants)
        function = self._function

        def run(tensors: Tensors) -> list[Any]:
            try:
                result = function(*tensors)
            except BaseException as error:
                note_framework(error, self.callee.name)
                raise
            return [result] if type(result) is self._result_type else self.flattened(result)

        return run

    def run(
        self, constants: Tensors, tensors: Tensors, guard_of: Any, digests: bool = False
    ) -> tuple[list[Any], Digest]:
        """The results and their digest, under a guard that is made as by `Callee.guard`."""
        key, constants = self.key, constants and self._own(constants)
        if self.has_key:
            *tensors, key = tensors
        guard = guard_of(constants, key, self.is_checked, digests)
        results = self.flattened(self.whole_result(constants, tensors, guard))
        return results, guard.digest_of(results) if guard else NO_DIGEST

    def _own(self, constants: Tensors) -> Tensors:
        """One run must not see what another wrote."""
        if not (self.is_traced and self.callee.may_write) or (self._inputs and self._inputs.writes):
            return constants
        return [x if is_number(x) else self.callee.copy(x) for x in constants]

    def whole_result(self, constants: Tensors, tensors: Tensors, guard: Guard | None = None) -> Any:
        """What the function returns, or a `Changed` if it has changed a container."""
        args, kwargs, watch = tensors, {}, None
        if not self._is_flat:
            args, kwargs = self.structure.unflatten(tensors, constants)
            if self._inputs:
                args = self._inputs.meet(args, kwargs)
            if (treedef := self.structure.treedef) and treedef.branch_count > 1:
                watch = Watch(self.callee.label, treedef, args, kwargs, self.is_traced)
        try:
            if guard:
                result = guard.call(self._function, args, kwargs)
            else:
                result = self._function(*args, **kwargs)
        except BaseException as error:
            note_framework(error, self.callee.name)
            if watch:
                watch.withdraw()
            raise
        return watch.settled(result) if watch else result

    def flattened(self, result: Any) -> list[Any]:
        if type(result) is Changed and self.declared is not None:  # no trace needs `returns`
            self.results = self.declared = None
        if (self.results is None or self.results is _ONE_TENSOR) and is_tensor(result):
            self.results, self._result_type = _ONE_TENSOR, type(result)
            return [result]
        if self.results is None:
            found, results = flatten(result, "result", renews=True)
            if self.is_traced:
                refuse_hidden_tensors(self.callee.label, results, self.structure.treedef)
            self.results = results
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
        self.mark_traced()
        if self.declared is None:
            if (key := tuple([each[:2] for each in given])) not in self._inferred:
                self._inferred[key] = self.callee.trace(self, constants, given)
            return self._inferred[key]
        assert self.results
        refuse_hidden_tensors(self.callee.label, self.results, self.structure.treedef)
        return _described(self.examples(constants, given))[1] if self.examples else self.declared

    def refuse_number(self) -> None:
        """A Python number has no gradient, and as the whole result would pass for a constant."""
        if self.results and any(type(x) in (float, complex) for x in self.results.others()):
            raise BridgeError(
                f"{self.callee.label}() returned a Python number, which cannot carry the gradient "
                "that is being recorded; return a tensor, or detach its inputs"
            )


def _described(examples: object) -> tuple[TreeDef, list[TensorMeta]]:
    """An example such as `[(x, x)] * 3` stands for three pairs.

    Only one that is too large to write out in that way says that the results share containers too.
    """
    for unshares in False, True:
        treedef = TreeDef(lambda key: "result")
        leaves = treedef.add({0: examples}, has_shape_and_dtype, renews=True, unshares=unshares)
        if not treedef.branch_count < treedef.unshared_size() <= _MOST_UNSHARED:
            break
    return treedef, [*map(meta_of, leaves)]
