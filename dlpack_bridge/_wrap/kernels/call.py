"""One call of a declared kernel without its tensors, which is also how its gradient is found."""

from collections.abc import Sequence
from typing import Any

from dlpack_bridge._wrap.callee import Indices, Tensors
from dlpack_bridge._wrap.kernels.wrapped import Args, Results, WrappedKernel


class Call:
    """`places` are those of the arguments that a framework follows. It serves as a `Vjp`."""

    __slots__ = ("__weakref__", "_absent", "args", "places", "wrapped")

    def __init__(self, wrapped: WrappedKernel, args: Sequence[Any], places: Sequence[int]) -> None:
        self.wrapped, self.places, self.args = wrapped, places, [*args]
        self._absent: Sequence[int] = ()  # the optional results that are None
        for at in places:
            self.args[at] = None

    def _key(self) -> object:
        return self.wrapped, tuple(self.places), repr(self.args)  # which tells 0.0 from -0.0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        shown = ("_" if at in self.places else repr(x) for at, x in enumerate(self.args))
        return f"{self.wrapped.label}({', '.join(shown)})"

    @property
    def label(self) -> str:
        return self.wrapped.gradient.label

    @property
    def reads_results(self) -> bool:
        return self.wrapped.gradient.reads_results

    def arguments(self, tensors: Tensors) -> Args:
        args = self.args.copy()
        for index, at in enumerate(self.places):
            args[at] = tensors[index]
        return tuple(args)

    def present(self, results: Sequence[Any]) -> Sequence[Any]:
        """Those that are not None."""
        for x in results:
            if x is None:
                self._absent = [at for at, x in enumerate(results) if x is None]
                return [x for x in results if x is not None]
        return results

    def results(self, present: Tensors) -> Results:
        """The inverse of `present`. Any further values are dropped."""
        if self._absent:
            present = [*present]
            for at in self._absent:
                present.insert(at, None)
        return tuple(present[: len(self.wrapped.result_positions)])

    def __call__(
        self, primals: Tensors, results: Tensors, cotangents: Tensors, wrt: Indices
    ) -> list[Any]:
        wanted = [self.places[index] for index in wrt]
        found = self.wrapped.gradient.of(
            self.arguments(primals), self.results(results), self.results(cotangents), wanted
        )
        return [found[at] for at in wanted]

    def path_to(self, index: int) -> str:
        return self.wrapped.gradient.path_to(self.places[index])
