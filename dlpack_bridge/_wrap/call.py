"""One call of a wrapped function, from its arguments to its caller's framework and back."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._convert import targets
from dlpack_bridge._loading import load, once
from dlpack_bridge._wrap.arguments import Arguments, is_number
from dlpack_bridge._wrap.callee import Callee, Tensors, described
from dlpack_bridge._wrap.crossing import Conversions, Crossing
from dlpack_bridge._wrap.inputs import Inputs
from dlpack_bridge._wrap.programs import Applied

_CALLEES = {"torch": ("torch_callee", "TorchCallee"), "jax": ("jax_callee", "JaxCallee")}
_numbers = itertools.count()
BY_KEY: "weakref.WeakValueDictionary[str, Wrapped]" = weakref.WeakValueDictionary()

# `register` empties C's cache of requirements, so this then returns another object.
_registry_version = functools.partial(_native.requirements_of_convert, _native.Tensor)


@functools.cache
def _caller_named(name: str) -> Any:
    """The module that serves a framework's transforms, if there is one."""
    return load(f"{__package__}.{name}_caller") if name in _CALLEES else None


def _where(applied: Applied, index: int, is_result: bool) -> str:
    if not is_result:
        return applied.structure.path_to(index)
    # A recorded run has one more result, the state of its random generators.
    is_known = applied.results and index < applied.results.leaf_count
    return applied.results.path_to(index) if applied.results and is_known else "result"


def _gradient_blocker(x: object) -> Callable[..., Tensors] | None:
    """For a framework whose tensors do not show a gradient: it refuses one when it is computed."""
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
        self.name = ""
        self._find_adapter()
        self.key = str(next(_numbers))
        BY_KEY[self.key] = self

    def _find_adapter(self) -> None:
        """Drop all that depends on the framework's adapter, which `register` may have replaced."""
        registry_version = _registry_version()
        adapter, _ = targets.resolve(self._framework)
        vars(self).pop("conversions", None)
        if (name := adapter.name if adapter else "db.Tensor") != self.name:
            self.name, self.knows_shapes = name, self._returns is not None or name in _CALLEES
            for cached in "callee", "_traced_arguments":
                vars(self).pop(cached, None)
        self._registry_version = registry_version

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
        is_foreign = arguments.adapter and not self._is_same_framework(arguments)
        caller = _caller_named(arguments.adapter.name) if is_foreign else None
        if caller is None:
            return self._call_plainly(arguments)
        crossing, applied = self.crossing(arguments, caller)
        results = caller.call(crossing, tensors)
        if not results and caller.records_gradient(tensors):
            applied.refuse_number()
        return applied.unflatten(results)

    def sorted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if _registry_version() is not self._registry_version:
            self._find_adapter()
        if self.inputs and self.inputs.writes:
            self.inputs.prepare_writes(args, kwargs, self.conversions.sharing)
        return Arguments(args, kwargs, self._traced_arguments)

    def _is_same_framework(self, arguments: Arguments) -> bool:
        return arguments.adapter is not None and arguments.adapter is self.conversions.plain.adapter

    def _begin(self, arguments: Arguments, *, copies: bool) -> tuple[Crossing, Applied]:
        applied = Applied(self.function, self.callee, self.inputs, arguments.structure)
        crossing = Crossing(applied, [], self.conversions, functools.partial(_where, applied))
        if arguments.constants:
            crossing.constants = [
                x if is_number(x) else self._converted_input(crossing, x, ~at, copies=copies)
                for at, x in enumerate(arguments.constants)
            ]
        return crossing, applied

    def crossing(self, arguments: Arguments, caller: Any) -> tuple[Crossing, Applied]:
        """For a caller in PyTorch or JAX. The `Applied` will know the structure of the results."""
        tensors = arguments.tensors
        has_constants = not all(map(is_number, arguments.constants))
        is_followed = (has_constants or self._returns is not None) and caller.follows(tensors)
        # A gradient or a trace reads the constants later, by when they may have been changed.
        copies = is_followed and not (self.inputs and self.inputs.writes)
        crossing, applied = self._begin(arguments, copies=copies)
        if self._traced_arguments and (key := arguments.structure.key_for_jit()):
            crossing.program = self._compiled(crossing, applied, key, tensors)
            applied = getattr(crossing.program, "inner", applied)
            crossing.where = functools.partial(_where, applied)
        elif is_followed and self._returns:
            args, kwargs = arguments.given
            applied.declare(self._returns(*args, **kwargs))
        return crossing, applied

    def _compiled(self, crossing: Crossing, applied: Applied, key: object, tensors: Tensors) -> Any:
        shapes = [
            (getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in crossing.constants
        ]
        shapes += [(tuple(map(int, x.shape)), x.dtype) for x in tensors]

        def given() -> Any:
            return crossing.in_dtypes_of(self.conversions.plain, [*map(described, tensors)])

        return self.callee.compiled(applied, (key, *shapes), crossing.constants, given)

    def _converted_input(
        self, crossing: Crossing, x: Any, index: int, *, copies: bool = False, detach: bool = False
    ) -> Any:
        """Converts for the callee a tensor that no gradient or trace of this call follows.

        With `copies`, the result must not change when `x` does.
        """
        adapter, conversions = _native.dispatch_entry(x).adapter, self.conversions
        reqs = conversions.detaching if detach else conversions.plain
        if copies and not (adapter and adapter.immutable):
            reqs = conversions.private
        elif adapter and adapter is reqs.adapter and reqs.options.device is None:
            return x  # `convert` would give a plain view of it, and refuse a sparse tensor
        try:
            return reqs.convert(x)
        except Exception as error:
            crossing.locate(error, index)
            raise

    def _call_plainly(self, arguments: Arguments) -> Any:
        crossing, applied = self._begin(arguments, copies=False)
        tensors = [
            self._converted_input(crossing, x, at, detach=_gradient_blocker(x) is not None)
            for at, x in enumerate(arguments.tensors)
        ]
        given = arguments.tensors or [x for x in arguments.constants if not is_number(x)]
        if not given or (
            self._is_same_framework(arguments) and self.conversions.plain.options.device is None
        ):
            return applied.whole_result(crossing.constants, tensors)
        results = applied(crossing.constants, tensors)
        return applied.unflatten(self._converted_results(crossing, results, given))

    def _converted_results(self, crossing: Crossing, results: Tensors, given: Tensors) -> Tensors:
        first, callee = given[0], self.conversions.plain.adapter
        to = first if isinstance(targets.like(first), targets.Like) else _native.Tensor
        reqs = crossing.way_back(to)
        if reqs.adapter is callee:  # it stays in its framework, so it keeps its gradient
            reqs = _native.requirements_of_convert(to, narrow=reqs.options.narrow)
        results = crossing.converted(results, reqs, is_result=True)
        block = _gradient_blocker(first)
        if block and results and reqs.adapter is not callee:
            return block(given, results, self.callee.no_gradient)
        return results
