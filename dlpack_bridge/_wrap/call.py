"""One call of a wrapped function, from its arguments to its caller's framework and back."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._convert import targets
from dlpack_bridge._loading import load, once
from dlpack_bridge._wrap.arguments import Arguments, is_number
from dlpack_bridge._wrap.callee import Callee, Tensors, meta_of
from dlpack_bridge._wrap.crossing import Conversions, Crossing
from dlpack_bridge._wrap.inputs import Inputs
from dlpack_bridge._wrap.programs import Applied

_CALLEES = {"torch": ("torch_callee", "TorchCallee"), "jax": ("jax_callee", "JaxCallee")}
# A compiled graph can hold a string, but not a Wrapped.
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


class Wrapped:
    """A function and the options of `wrap`. `name` is that of the function's framework."""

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
        self.key = os.urandom(12).hex()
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

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self.arguments_of(args, kwargs)
        tensors, adapter = arguments.tensors, arguments.adapter
        is_foreign = adapter and adapter is not self.conversions.plain.adapter
        caller = _caller_named(adapter.name) if is_foreign else None
        if caller is None:
            return self._call_plainly(arguments)
        crossing, applied = self.crossing(arguments, caller)
        results = caller.call(crossing, tensors)
        if not results and caller.records_gradient(tensors):
            applied.refuse_number()
        return applied.unflatten(results)

    def arguments_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if _registry_version() is not self._registry_version:
            self._find_adapter()
        if self.inputs and self.inputs.writes:
            self.inputs.prepare_writes(args, kwargs, self.conversions.sharing)
        return Arguments(args, kwargs, self._traced_arguments)

    def _begin(self, arguments: Arguments, *, copies: bool) -> tuple[Crossing, Applied]:
        """With `copies`, the constants that the function gets do not change with the caller's."""
        applied = Applied(self.function, self.callee, self.inputs, arguments.structure)
        constants, where = arguments.constants[:], functools.partial(_where, applied)
        crossing = Crossing(applied, constants, self.conversions, where)
        for at, x in enumerate(constants):
            if not is_number(x) and (reqs := self.conversions.for_input(x, copies=copies)):
                (constants[at],) = crossing.converted([x], reqs, start=~at)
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
        shapes: list[object] = [
            (type(x), getattr(x, "shape", ()), getattr(x, "dtype", None))
            for x in crossing.constants
        ]
        shapes += [(tuple(map(int, x.shape)), x.dtype) for x in tensors]

        def given() -> Any:
            return crossing.in_dtypes_of(self.conversions.plain, [*map(meta_of, tensors)])

        return self.callee.compiled(applied, (key, *shapes), crossing.constants, given)

    def _call_plainly(self, arguments: Arguments) -> Any:
        """For a caller whose gradients and transforms we do not serve."""
        crossing, applied = self._begin(arguments, copies=False)
        tensors = arguments.tensors
        given = tensors or [x for x in arguments.constants if not is_number(x)]
        reqs = self.conversions.for_input(tensors[0], is_callers=True) if tensors else None
        if not given or (tensors and reqs is None):
            return applied.whole_result(crossing.constants, tensors)
        if reqs:
            tensors = crossing.converted(tensors, reqs)
        results = applied(crossing.constants, tensors)
        return applied.unflatten(self._converted_results(crossing, results, given))

    def _converted_results(self, crossing: Crossing, results: Tensors, given: Tensors) -> Tensors:
        first, callee = given[0], self.conversions.plain.adapter
        to = first if isinstance(targets.like(first), targets.Like) else _native.Tensor
        reqs = crossing.for_results(to)
        if reqs.adapter is callee:  # it stays in its framework, so it keeps its gradient
            reqs = _native.requirements_of_convert(to, narrow=reqs.options.narrow)
        results = crossing.converted(results, reqs, is_result=True)
        # Where tensors do not show a gradient, it is refused when it is computed.
        block = _native.dispatch_entry(first).source.operations.bar_gradient
        if block and results and reqs.adapter is not callee:
            return block(given, results, self.callee.no_gradient)
        return results
