"""A program as its caller sees it: the tensors are converted on the way in and on the way out."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._adapters.target import BY_DTYPE
from dlpack_bridge._adapters.unstrided import refusal, unstrided
from dlpack_bridge._convert import targets
from dlpack_bridge._convert.overlap import overlaps
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError, LayoutError, located
from dlpack_bridge._model.views import READ_ONLY, view
from dlpack_bridge._wrap.arguments import is_number
from dlpack_bridge._wrap.callee import Indices, Linear, Tensors
from dlpack_bridge._wrap.programs import Direction, Program, Saved

Where: TypeAlias = Callable[[int, bool], str]  # names the argument or the result of an index
_WORTH_SHARING = 2**14  # elements. For fewer, a copy is quicker than the test for overlap.


class Conversions(NamedTuple):
    """The requirements under which tensors are converted for the callee."""

    plain: Requirements
    detaching: Requirements  # for a caller that looks after the gradient itself
    private: Requirements  # always a copy
    sharing: Requirements  # never one

    @classmethod
    def to(cls, framework: object, **keywords: object) -> "Conversions":
        others: list[dict[str, bool]] = [{}, {"detach": True}, {"copy": True}, {"copy": False}]
        each = [_native.requirements_of_convert(framework, **keywords, **other) for other in others]
        plain, detaching = (targets.changed(reqs, lends=True) for reqs in each[:2])
        return cls(plain, detaching, *each[2:])

    @property
    def may_write(self) -> bool:
        target = self.plain.target
        return not (self.plain.options.assume_no_writes or (target and target.immutable))

    def for_immutable_caller(self) -> "Conversions":
        """A function that writes its arguments would fail on a read-only view of one."""
        return self._replace(detaching=self.private) if self.may_write else self

    def for_input(
        self, x: object, *, copies: bool = False, is_callers: bool = False
    ) -> Requirements | None:
        """For a tensor that no gradient or trace of the call follows.

        None for one of the callee's own. It is not converted, so it may be sparse or a subclass.
        """
        entry, plain = _native.dispatch_entry(x), self.plain
        is_immutable = bool(entry.adapter and entry.adapter.immutable)
        if copies and not is_immutable:
            return self.private
        if entry.adapter and entry.adapter is plain.adapter and plain.options.device is None:
            return None
        if is_immutable and self.may_write:
            return self.private
        return self.detaching if is_callers and entry.source.operations.bar_gradient else plain


class WeakConstants(Sequence[Any]):
    """The constants of a compiled graph, which is never freed, and so must not keep them alive."""

    def __init__(self, originals: Tensors, convert: Callable[[Tensors], Tensors]) -> None:
        self._references = [x if is_number(x) else weakref.ref(x) for x in originals]
        self._convert = convert

    def originals(self) -> list[Any]:
        return [x if is_number(x) else x() for x in self._references]

    def on_loss(self, callback: Callable[[], object]) -> None:
        for x in self.originals():
            if not is_number(x):
                weakref.finalize(x, callback).atexit = False

    def __len__(self) -> int:
        return len(self._references)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._convert(self.originals()))

    def __getitem__(self, index: Any) -> Any:
        return [*self][index]


@dataclasses.dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Crossing:
    """A program, its constants, and the conversions between its framework and the caller's.

    It must stay callable: only then do JAX's caches hold it weakly as a primitive's parameter.
    """

    program: Program
    constants: Tensors
    conversions: Conversions
    where: Where | None = None
    vjp: Any = None  # the gradient that `wrap` was given
    # The rest is for the graphs of PyTorch.
    is_staged: bool = False  # it is in one, even if that runs on real tensors
    written: Indices = ()
    key: str = ""
    shapes: dict[object, Any] = dataclasses.field(default_factory=dict)
    needs: Any = None  # the token of the operator that it is a derivative of

    def __repr__(self) -> str:
        """It has no address in it, as `torch.jit.trace` compares the reprs of two runs."""
        return self.program.callee.label

    def of(self, program: Program, where: Where | None = None) -> "Crossing":
        constants = self.constants if program.root else ()
        return Crossing(program, constants, self.conversions, where, is_staged=self.is_staged)

    def recorded(self, wrt: Indices) -> "Crossing":
        """Itself, or one whose results end with a digest, for a gradient that runs it again."""
        if (program := self.program.recorded(wrt)) is self.program:
            return self
        return self.of(program, self.where)

    def converted_constants(self, constants: Tensors, *, copies: bool = False) -> list[Any]:
        found = [*constants]
        for at, x in enumerate(constants):
            if not is_number(x) and (reqs := self.conversions.for_input(x, copies=copies)):
                (found[at],) = self.converted([x], reqs, start=~at)
        return found

    def locate(self, error: Exception, index: int, *, is_result: bool = False) -> None:
        where = self.where(index, is_result) if self.where else "gradient"
        if isinstance(error, DTypeError):  # `wrap` has no such keyword
            error.args = (str(error).replace(BY_DTYPE, "a tensor of a dtype that it has"),)
        located(error, f"{self.program.callee.label}() {where}")

    def converted(
        self, tensors: Tensors, reqs: Requirements, *, is_result: bool = False, start: int = 0
    ) -> list[Any]:
        """`start` is the index by which an error names the first of them."""
        found: list[Any] = []
        try:
            found += map(reqs.convert, tensors)
        except Exception as error:
            self.locate(error, start + len(found), is_result=is_result)
            raise
        return found

    def refuse_unstrided(self, tensors: Tensors) -> None:
        """For a caller whose operator would fail on a sparse tensor before we could convert it."""
        for at, x in enumerate(tensors):
            if found := unstrided(x):
                self.locate(error := refusal(x, found), at)
                raise error

    def protected(self, x: Any) -> Any:
        """A tensor that the function must not change. A read-only one is shared or copied."""
        if not self.program.callee.may_write:
            return x
        try:
            return view(_native.convert(x, _native.Tensor, detach=True), add=READ_ONLY)
        except BridgeError:
            if unstrided(x):  # its conversion refuses it again, and names the argument
                return x
            raise

    def for_results(self, to: object, **keywords: object) -> Requirements:
        narrow = self.conversions.plain.options.narrow
        return _native.requirements_of_convert(to, narrow=narrow, detach=True, **keywords)

    def __call__(self, tensors: Tensors, to: object, **keywords: object) -> list[Any]:
        """The caller looks after the gradient. `keywords` say how the results are converted."""
        inputs = self.converted(tensors, self.conversions.detaching)
        return self.returned(self.program([*self.constants], inputs), inputs, to, **keywords)

    def returned(
        self, results: Tensors, inputs: Tensors, to: object, **keywords: object
    ) -> list[Any]:
        if self.program.is_fresh and any(math.prod(x.shape) >= _WORTH_SHARING for x in results):
            # Nobody else has what a compiled function has just made, unless it hands on an input.
            # A sparse constant has parts that it may hand on too.
            given = [x for x in (*inputs, *self.constants) if type(x) is type(results[0])]
            is_given = any(overlaps(x, other) for x in results for other in given)
            if not (is_given or any(map(unstrided, self.constants))):
                keywords |= {"copy": None, "assume_no_writes": True}
        return self.converted(results, self.for_results(to, **keywords), is_result=True)

    def linearise(self, tensors: Tensors, wrt: Indices, to: object, **keywords: object) -> Any:
        """The results, and a `Run`."""
        inputs = self.converted(tensors, self.conversions.detaching)
        results, linear = self.program.linearise([*self.constants], inputs, wrt)
        return self.returned(results, inputs, to, **keywords), Run(self, linear, inputs, wrt)

    def infer(self, given: Sequence[TensorMeta], to: str) -> list[TensorMeta]:
        """What it will return to the framework `to`."""
        found = self.in_dtypes_of(self.conversions.plain, given)
        found = self.program.infer([*self.constants], found)
        return self.in_dtypes_of(self.for_results(to), found, is_result=True)

    def in_dtypes_of(
        self, reqs: Requirements, given: Sequence[TensorMeta], *, is_result: bool = False
    ) -> list[TensorMeta]:
        found = [each._replace(dtype=reqs.dtype_for(DType(each.dtype))) for each in given]
        for at, each in enumerate(found):
            if reqs.target and reqs.target.lacks(dtype := DType(each.dtype)):
                error = reqs.target.cannot_represent(dtype)
                self.locate(error, at, is_result=is_result)
                raise error
        return found

    def check(self, at: int, found: TensorMeta, expected: TensorMeta) -> None:
        """Raises unless the result is what was inferred or declared."""
        if found[:2] == expected[:2]:
            return
        kind = LayoutError if found.shape != expected.shape else DTypeError
        error = kind(
            f"found {found.dtype} of shape {found.shape}, where returns= or the function's trace "
            f"gave {expected.dtype} of shape {expected.shape}"
        )
        self.locate(error, at, is_result=True)
        raise error


class Run(NamedTuple):
    """What one call has kept for its gradient, in the callee's tensors."""

    crossing: Crossing
    linear: Linear
    inputs: Tensors
    wrt: Indices

    def saved(self, direction: Direction) -> Saved:
        primals = [self.inputs[at] for at in self.wrt]
        return Saved(self.crossing.program, self.linear, primals, direction)

    def derivative(self, direction: Direction) -> Crossing:
        return self.crossing.of(self.saved(direction))

    def check_repeatable(self) -> None:
        """Raises unless another run has the same derivative, as one for the second order must."""
        program = self.crossing.program
        if not program.is_pure:
            _, again = program.linearise([*self.crossing.constants], self.inputs, self.wrt)
            program.callee.check_same(self.linear, again)
