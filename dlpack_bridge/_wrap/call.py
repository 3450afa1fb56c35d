"""One call of a wrapped function, from its arguments to its caller's framework and back."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._convert import targets
from dlpack_bridge._loading import load, load_framework, once
from dlpack_bridge._model.caches import keep
from dlpack_bridge._wrap.applied import Applied
from dlpack_bridge._wrap.arguments import Arguments, caller_named, is_number
from dlpack_bridge._wrap.callee import Callee, Tensors, is_symbol, meta_of
from dlpack_bridge._wrap.containers import Changed
from dlpack_bridge._wrap.crossing import Conversions, Crossing
from dlpack_bridge._wrap.direct import DECLINED, Direct
from dlpack_bridge._wrap.inputs import Inputs
from dlpack_bridge._wrap.vjp import TreeVjp

_CALLEES = {"torch": ("torch_callee", "TorchCallee"), "jax": ("jax_callee", "JaxCallee")}
_SIGNATURES_KEPT = 64
# A compiled graph can hold a string, but not a Wrapped.
BY_KEY: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()

# `register` empties C's cache of requirements, so this then returns another object.
_registry_version = functools.partial(_native.requirements_of_convert, _native.Tensor)


class Options(NamedTuple):
    """The keywords of `wrap`."""

    inputs: object
    returns: Callable[..., Any] | None
    vjp: Callable[..., Any] | None
    batched: bool
    assume_pure: bool
    narrow: bool
    assume_no_writes: bool
    device: object


def _where(applied: Applied, index: int, is_result: bool) -> str:
    if not is_result:
        return applied.structure.path_to(index) if index in applied.structure.places else "key"
    # A recorded run has one more result, its digest.
    is_known = applied.results and index < applied.results.leaf_count
    return applied.results.path_to(index) if applied.results and is_known else "result"


class Wrapped:
    """A function and the options of `wrap`. `name` is that of the function's framework."""

    def __init__(self, function: Callable[..., Any], framework: object, options: Options) -> None:
        self.function, self._framework, self.options = function, framework, options
        self.label: str = getattr(function, "__name__", type(function).__name__)
        inputs = options.inputs
        self.inputs = None if inputs is None else Inputs(function, self.label, inputs)
        self.name = ""
        self._find_adapter()
        self.key = os.urandom(12).hex()
        BY_KEY[self.key] = self

    def _find_adapter(self) -> None:
        """Drop all that depends on the framework's adapter, which `register` may have replaced."""
        registry_version = _registry_version()
        adapter, _ = targets.resolve(self._framework)
        vars(self).pop("conversions", None)
        self._direct: dict[tuple[type, ...], Direct | None] = {}
        if (name := adapter.name if adapter else "db.Tensor") != self.name:
            self.name = name
            self.knows_shapes = self.options.returns is not None or name in _CALLEES
            for cached in "callee", "traced_arguments":
                vars(self).pop(cached, None)
        self._registry_version = registry_version

    @once
    def conversions(self) -> Conversions:
        names = "narrow", "assume_no_writes", "device"
        keywords = {name: getattr(self.options, name) for name in names}
        return Conversions.to(self._framework, **keywords)

    @once
    def callee(self) -> Callee:
        may_write = self.conversions.may_write  # this also imports the framework
        kind = Callee
        if found := _CALLEES.get(self.name):
            kind = getattr(load(f"{__package__}.{found[0]}"), found[1])
        return kind(self.name, self.label, may_write=may_write)

    @once
    def traced_arguments(self) -> Any:
        return self.callee.traced_arguments(self.function)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any = None) -> Any:
        """`key` is the data of a JAX key, for the function's random numbers."""
        direct = None if kwargs or key is not None else self._direct.get(tuple(map(type, args)))
        if direct and _registry_version() is self._registry_version:
            result = direct.call(args, self._finish)
            if result is not DECLINED:
                return result
        result = self._call(arguments := self.arguments_of(args, kwargs, key))
        if type(result) is not Changed:
            return result
        # A second derivative runs the function again, on the arguments as they were.
        arguments.structure.detach(arguments.tensors, arguments.constants)
        return result.made_to(self.label, args, kwargs)

    def _call(self, arguments: Arguments) -> Any:
        tensors, adapter = arguments.tensors, arguments.adapter
        caller = adapter and caller_named(adapter.name)
        self._remember(arguments, caller)
        if caller and adapter is not self.conversions.plain.adapter:
            crossing, applied = self.crossing(arguments, caller)
            results = caller.call(crossing, tensors)
        elif caller and self.options.vjp and caller.follows(tensors):
            crossing, applied = self._begin(arguments, copies=True)
            run = functools.partial(applied, crossing.constants)
            results = caller.with_vjp(crossing.vjp, run, tensors)
        else:
            return self._call_plainly(arguments)
        if not results and caller.records_gradient(tensors):
            applied.refuse_number()
        return applied.unflatten(results)

    def _remember(self, arguments: Arguments, caller: Any) -> None:
        """Lets later calls with arguments of the same types skip the walk and the choices."""
        (args, kwargs), tensors = arguments.given, arguments.tensors
        if kwargs or arguments.has_key or (types := tuple(map(type, args))) in self._direct:
            return
        direct, plain, adapter = None, self.conversions.plain, arguments.adapter
        is_recording = caller.is_recording if caller else bool
        if (
            adapter not in (None, plain.adapter)
            and adapter._is_target
            and is_recording
            and not (self.inputs or self.traced_arguments)
            and [id(x) for x in args if not is_number(x)] == [*map(id, tensors)]
            and self.conversions.for_input(tensors[0], is_callers=True) is plain
        ):
            direct = Direct(self, args, plain, is_recording)
        keep(self._direct, types, direct, _SIGNATURES_KEPT)

    def _finish(self, args: tuple[Any, ...], result: Any) -> Any:
        """The rest of a direct call, whose result is not one plain tensor."""
        arguments = Arguments(args, {})
        crossing, applied = self._begin(arguments, copies=False)
        results = self._converted_results(crossing, applied.flattened(result), arguments.tensors)
        return applied.unflatten(results)

    def arguments_of(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any = None
    ) -> Arguments:
        if _registry_version() is not self._registry_version:
            self._find_adapter()
        written = []
        if self.inputs and self.inputs.writes:
            written = self.inputs.prepare_writes(args, kwargs, self.conversions.sharing)
        arguments = Arguments(args, kwargs, self.traced_arguments, key)
        if written:
            ids = {*map(id, written)}
            arguments.written = tuple(at for at, x in enumerate(arguments.tensors) if id(x) in ids)
        return arguments

    def key_data(self, key: object) -> Any:
        if self.name != "torch":
            raise TypeError(
                f"with_key seeds the random operators of PyTorch, and {self.label}() is written "
                f"for {self.name}; pass it a key or a seed as an argument"
            )
        load_framework("jax")
        return caller_named("jax").key_data(key)

    def _begin(self, arguments: Arguments, *, copies: bool) -> tuple[Crossing, Applied]:
        """With `copies`, the constants that the function gets do not change with the caller's."""
        applied = Applied(self.function, self.callee, self.inputs, arguments.structure)
        applied.is_batched, applied.assumes_pure = self.options.batched, self.options.assume_pure
        applied.has_key, applied.key = arguments.has_key, arguments.key
        crossing = Crossing(applied, (), self.conversions, functools.partial(_where, applied))
        if arguments.constants:
            crossing.constants = crossing.converted_constants(arguments.constants, copies=copies)
        if self.options.vjp:
            crossing.vjp = TreeVjp(self.options.vjp, applied, crossing.constants)
        return crossing, applied

    def crossing(self, arguments: Arguments, caller: Any) -> tuple[Crossing, Applied]:
        """For a caller in PyTorch or JAX. The `Applied` will know the structure of the results."""
        tensors, returns = arguments.tensors, self.options.returns
        has_constants = not all(map(is_number, arguments.constants))
        is_followed = (has_constants or returns is not None) and caller.follows(tensors)
        # A gradient or a trace reads the constants later, by when they may have been changed.
        copies = is_followed and not (self.inputs and self.inputs.writes)
        crossing, applied = self._begin(arguments, copies=copies)
        crossing.written = arguments.written
        if arguments.adapter.immutable:
            crossing.conversions = self.conversions.for_immutable_caller()
        key = self.traced_arguments and not self.options.vjp and arguments.structure.key_for_jit()
        if returns and is_followed:
            if any(is_symbol(n) for x in tensors for n in x.shape):
                applied.examples = caller.examples_from(returns, applied.structure, tensors[0])
            if applied.examples or not key:
                args, kwargs = arguments.given
                applied.declare(returns(*args, **kwargs))
        if key:
            crossing.program = self._compiled(crossing, applied, key, tensors)
            applied = crossing.program.root
            crossing.where = functools.partial(_where, applied)
        return crossing, applied

    def _compiled(self, crossing: Crossing, applied: Applied, key: object, tensors: Tensors) -> Any:
        def given() -> Any:
            return crossing.in_dtypes_of(self.conversions.plain, [*map(_present_meta_of, tensors)])

        if applied.examples:  # it serves any shapes
            return self.callee.compiled(applied, None, crossing.constants, given)
        shapes: list[object] = [
            (type(x), getattr(x, "shape", ()), getattr(x, "dtype", None))
            for x in crossing.constants
        ]
        shapes += [(tuple(map(int, x.shape)), x.dtype) for x in tensors]
        return self.callee.compiled(applied, (key, *shapes), crossing.constants, given)

    def _call_plainly(self, arguments: Arguments) -> Any:
        """For a caller whose gradients and transforms we do not serve, or the function's own."""
        crossing, applied = self._begin(arguments, copies=False)
        tensors = arguments.tensors
        given = tensors or [x for x in arguments.constants if not is_number(x)]
        reqs = self.conversions.for_input(tensors[0], is_callers=True) if tensors else None
        if not given or (tensors and reqs is None):
            key = applied.key
            guard = None if key is None else self.callee.guard((), key, checks=False, digests=False)
            return applied.whole_result(crossing.constants, tensors, guard)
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


def _present_meta_of(x: Any) -> Any:
    """With the values that any symbols have in this run, which does not tie a graph to them."""
    found: Any = _native.dispatch_entry(x).source.operations.describe(x)
    shape = [n if type(n) is int else found.value_of(n) for n in x.shape]
    return meta_of(x)._replace(shape=tuple(shape))
