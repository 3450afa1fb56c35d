"""One call of a wrapped function, from its arguments to its caller's framework and back."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._convert import targets
from dlpack_bridge._loading import load, once
from dlpack_bridge._wrap import forms
from dlpack_bridge._wrap.arguments import Arguments, where
from dlpack_bridge._wrap.callee import Callee, Tensors, described
from dlpack_bridge._wrap.crossing import Conversions, Crossing
from dlpack_bridge._wrap.inputs import Inputs
from dlpack_bridge._wrap.programs import Applied

_CALLEES = {"torch": ("torch_callee", "TorchCallee"), "jax": ("jax_callee", "JaxCallee")}
_numbers = itertools.count()
BY_KEY: "weakref.WeakValueDictionary[str, Wrapped]" = weakref.WeakValueDictionary()


@functools.cache
def _caller_named(name: str) -> Any:
    """The module that serves a framework's transforms, if there is one."""
    return load(f"{__package__}.{name}_caller") if name in _CALLEES else None


def _where(applied: Applied, index: int, is_result: bool) -> str:
    if is_result:
        return f"result{forms.path_to(index, applied.results) or ''}"
    return where(index, applied.form)


def _bar_of(x: object) -> Callable[..., Tensors] | None:
    """If its framework has this, a gradient is refused only when it is computed."""
    return _native.dispatch_entry(x).source.operations.bar_gradient


class Wrapped:
    def __init__(
        self,
        function: Callable[..., Any],
        framework: object,
        inputs: object,
        returns: Callable[..., Any] | None,
        keywords: dict[str, Any],
    ) -> None:
        self.function, self._framework, self._returns = function, framework, returns
        self.label: str = getattr(function, "__name__", type(function).__name__)
        self.inputs = None if inputs is None else Inputs(function, self.label, inputs)
        self._keywords = keywords
        adapter, _ = targets.resolve(framework)
        self.name = adapter.name if adapter else "db.Tensor"
        self.knows_shapes = returns is not None or self.name in _CALLEES
        self.key = str(next(_numbers))
        BY_KEY[self.key] = self

    @once
    def conversions(self) -> Conversions:
        return Conversions.to(self._framework, **self._keywords)

    @once
    def callee(self) -> Callee:
        self.conversions  # noqa: B018 - which imports the framework
        kind = Callee
        if found := _CALLEES.get(self.name):
            kind = getattr(load(f"{__package__}.{found[0]}"), found[1])
        return kind(self.name, self.label, may_write=not self._keywords["assume_no_writes"])

    @once
    def _traced_arguments(self) -> Any:
        return self.callee.traced_arguments(self.function)

    def hidden_from_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _caller_named("torch").hidden(Wrapped.__call__)(self, args, kwargs)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self.sorted(args, kwargs)
        tensors = arguments.tensors
        is_abroad = arguments.adapter and not self._is_at_home(arguments)
        caller = _caller_named(arguments.adapter.name) if is_abroad else None
        if caller is None:
            return self._call_plainly(arguments)
        crossing, applied = self.crossing(arguments, caller)
        results = caller.call(crossing, tensors)
        if not results and caller.records_gradient(tensors):
            applied.refuse_number()
        return forms.rebuilt(applied.results, results)

    def sorted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if self.inputs and self.inputs.writes:
            self.inputs.prepare_writes(args, kwargs, self.conversions.sharing)
        return Arguments(args, kwargs, self._traced_arguments)

    def _is_at_home(self, arguments: Arguments) -> bool:
        return arguments.adapter is not None and arguments.adapter is self.conversions.plain.adapter

    def _begin(self, arguments: Arguments, *, copies: bool) -> tuple[Crossing, Applied]:
        applied = Applied(self.function, self.callee, self.inputs, arguments.whole)
        crossing = Crossing(applied, [], self.conversions, functools.partial(_where, applied))
        if arguments.constants:
            crossing.constants = [
                x if type(x) in forms.NUMBERS else self._entered(crossing, x, ~at, copies=copies)
                for at, x in enumerate(arguments.constants)
            ]
        return crossing, applied

    def crossing(self, arguments: Arguments, caller: Any) -> tuple[Crossing, Applied]:
        """For PyTorch or JAX. The `Applied` will know the form of the results."""
        tensors = arguments.tensors
        is_followed = bool(self._returns or arguments.constants) and caller.follows(tensors)
        # A gradient or a trace reads the constants later, by when they may have been changed.
        copies = is_followed and not (self.inputs and self.inputs.writes)
        crossing, applied = self._begin(arguments, copies=copies)
        if self._traced_arguments and not arguments.has_nodes:
            crossing.program = self._compiled(crossing, applied, tensors)
            applied = getattr(crossing.program, "inner", applied)
            crossing.where = functools.partial(_where, applied)
        elif is_followed and self._returns:
            args, kwargs = arguments.given
            applied.declare(self._returns(*args, **kwargs))
        return crossing, applied

    def _compiled(self, crossing: Crossing, applied: Applied, tensors: Tensors) -> Any:
        shapes = [
            (getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in crossing.constants
        ]
        key = applied.form, *shapes, *[(tuple(map(int, x.shape)), x.dtype) for x in tensors]

        def given() -> Any:
            return crossing.in_dtypes_of(self.conversions.plain, [*map(described, tensors)])

        return self.callee.compiled(applied, key, crossing.constants, given)

    def _entered(
        self, crossing: Crossing, x: Any, index: int, *, copies: bool = False, detach: bool = False
    ) -> Any:
        """Converts for the callee a tensor that no gradient or trace of this call follows."""
        entry, conversions = _native.dispatch_entry(x), self.conversions
        if entry.adapter is not None and entry.adapter is conversions.plain.adapter:
            asks_more = conversions.plain.options.device is not None
            if not asks_more and not (copies and not entry.adapter.immutable):
                return x
        try:
            if detach:
                return conversions.detaching.convert(x)
            is_safe = not copies or (entry.adapter and entry.adapter.immutable)
            return (conversions.plain if is_safe else conversions.private).convert(x)
        except Exception as error:
            crossing.locate(error, index)
            raise

    def _call_plainly(self, arguments: Arguments) -> Any:
        crossing, applied = self._begin(arguments, copies=False)
        tensors = [
            self._entered(crossing, x, at, detach=_bar_of(x) is not None)
            for at, x in enumerate(arguments.tensors)
        ]
        given = arguments.tensors or [
            x for x in arguments.constants if type(x) not in forms.NUMBERS
        ]
        if not given or (
            self._is_at_home(arguments) and self.conversions.plain.options.device is None
        ):
            return applied.whole_result(crossing.constants, tensors)
        results = applied(crossing.constants, tensors)
        return forms.rebuilt(applied.results, self._answered(crossing, results, given))

    def _answered(self, crossing: Crossing, results: Tensors, given: Tensors) -> Tensors:
        first, callee = given[0], self.conversions.plain.adapter
        to = first if isinstance(targets.like(first), targets.Like) else _native.Tensor
        reqs = crossing.way_back(to)
        if reqs.adapter is callee:  # it stays in its framework, so it keeps its gradient
            reqs = _native.requirements_of_convert(to, narrow=reqs.options.narrow)
        results = crossing.converted(results, reqs, is_result=True)
        bar = _bar_of(first)
        if bar and results and reqs.adapter is not callee:
            return bar(given, results, self.callee.no_gradient)
        return results
