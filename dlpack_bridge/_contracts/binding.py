"""Specs bound to a function's parameters, for `accepts`, `wrap(inputs=)` and `enforce`."""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dlpack_bridge._contracts.conform import LATER, apart_from, conform
from dlpack_bridge._contracts.signatures import Signature
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.overlap import check_exclusive, memory_if_any
from dlpack_bridge._model.errors import located
from dlpack_bridge._native import any_spans_meet, tell_of_write
from dlpack_bridge._trees import is_container, map_tensors, tensors_in

_MAX_CACHED_CALLS = 256
_numbers = itertools.count()
# A compiled graph can hold a string, but not a Binding.
BINDINGS: "weakref.WeakValueDictionary[str, Binding]" = weakref.WeakValueDictionary()


class Argument(NamedTuple):
    """An argument that has a Spec, in any call with the same positions and keywords."""

    key: Any  # its position or keyword
    name: int | str  # its parameter's name, or else its key
    spec: Spec
    is_written: bool
    check: Callable[..., Any]  # in C. It returns the tensor itself if that meets the Spec.


def check_specs(specs: Mapping[str, object], given_to: str) -> None:
    for name, spec in specs.items():
        if not isinstance(spec, Spec):
            raise TypeError(f"{given_to} needs a Spec for {name}, found {spec!r}")


class Binding:
    """Finds the Spec of each argument of a call, and makes the arguments meet them.

    `specs` is one Spec for every argument, or a dict of them by parameter name. The name of `*args`
    or `**kwargs` stands for each argument in it. With `trees`, a Spec holds for each tensor inside
    its argument. Otherwise the argument is one tensor, even if it is a list. None passes.
    """

    def __init__(
        self,
        label: str,
        signatures: list[Signature],
        specs: Spec | Mapping[str, Spec],
        *,
        trees: bool,
    ) -> None:
        self.label, self.trees, self._signatures = label, trees, signatures
        self._specs = specs if isinstance(specs, Spec) else dict(specs)
        self._names = [*dict.fromkeys(p.name for each in signatures for p in each.parameters)]
        if not isinstance(specs, Spec):
            self._check_names(specs)
        every_spec = [specs] if isinstance(specs, Spec) else specs.values()
        self.writes = any(spec._terms["writable"] for spec in every_spec)
        self._has_exclusive = any(spec._terms["exclusive"] for spec in every_spec)
        self._cache: dict[object, list[Argument]] = {}
        self.key = str(next(_numbers))
        BINDINGS[self.key] = self

    def __reduce__(self) -> tuple[object, ...]:
        make = functools.partial(Binding, trees=self.trees)
        return make, (self.label, self._signatures, self._specs)

    def _check_names(self, specs: Mapping[str, Spec]) -> None:
        if specs and not self._signatures:
            raise TypeError(
                f"{self.label} does not name its parameters; name them where it is defined, call "
                "it from a Python function that does, or give wrap one Spec for all its inputs"
            )
        # If it also had `*args`, the argument could come by position and go unchecked.
        if all(each.var_keyword and not each.var_positional for each in self._signatures):
            return
        if unknown := [name for name in specs if name not in self._names]:
            noun = "parameter" if self.trees else "single parameter"
            raise TypeError(
                f"{self.label} has no {noun} named {', '.join(unknown)}; "
                f"it has {', '.join(self._names) or 'none'}"
            )

    def _match(self, signature: Signature, key: int | str) -> tuple[int | str, Spec | None]:
        """The argument's name and its Spec."""
        parameter, specs = signature.parameter_for(key), self._specs
        if parameter and parameter not in (signature.var_positional, signature.var_keyword):
            spec = specs if isinstance(specs, Spec) else specs.get(parameter.name)
            return parameter.name, spec
        if isinstance(specs, Spec):
            return key, specs
        if isinstance(key, str) and key in specs and key not in self._names:
            return key, specs[key]
        return key, specs.get(parameter.name) if parameter else None

    def _overloads_for(self, keys: list[int | str]) -> list[Signature]:
        """If none fits, the function will raise its own error."""
        fitting = [each for each in self._signatures if each.takes(keys)]
        return fitting or self._signatures[:1] or [Signature([])]

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Argument]:
        """Those of this call that have a Spec."""
        call = (len(args), *kwargs) if kwargs else len(args)
        if (found := self._cache.get(call)) is not None:
            return found
        keys, found = [*range(len(args)), *kwargs], []
        overloads = self._overloads_for(keys)
        for key in keys:
            names, specs = zip(*[self._match(s, key) for s in overloads], strict=True)
            if any(spec is not specs[0] for spec in specs):
                name = next(name for name, spec in zip(names, specs, strict=True) if spec)
                raise TypeError(
                    f"the overloads of {self.label} differ on which parameter is argument {key!r}, "
                    f"so its Spec is not known; pass {name} by keyword"
                )
            if spec := specs[0]:
                is_written, check = spec._terms["writable"], spec._argument_requirements.conform
                found.append(Argument(key, names[0], spec, bool(is_written), check))
        if len(self._cache) >= _MAX_CACHED_CALLS:
            self._cache.clear()
        self._cache[call] = found
        return found

    @contextlib.contextmanager
    def locating(self, argument: Argument) -> Iterator[None]:
        """Makes an error name the argument."""
        try:
            yield
        except Exception as error:
            located(error, f"{self.label}() argument {argument.name!r}")
            vars(error)["ag_pass_through"] = True  # or tf.function would change its type
            raise

    def replace(
        self, change: Callable[[Argument, Any], Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Sequence[Any]:
        """Changes each tensor that has a Spec. Returns `args`, and changes `kwargs` in place."""
        args = [*args]
        for argument in self.arguments(args, kwargs):
            key = argument.key
            given: Any = args if type(key) is int else kwargs
            with self.locating(argument):
                if self.trees:
                    given[key] = map_tensors(functools.partial(change, argument), given[key])
                elif given[key] is not None:
                    given[key] = change(argument, given[key])
        return args

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[Argument, Any]]:
        """Each tensor that has a Spec."""
        found = []

        def note(argument: Argument, x: Any) -> Any:
            found.append((argument, x))
            return x

        self.replace(note, args, kwargs)
        return found

    def check_exclusive(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """An exclusive tensor is compared with every tensor of the call, with a Spec or not."""
        if not self._has_exclusive:
            return
        signature = self._overloads_for([*range(len(args)), *kwargs])[0]
        others = [
            (self._match(signature, key)[0], x)
            for key, value in (*enumerate(args), *kwargs.items())
            for x in (tensors_in(value) if is_container(value) else [value])
        ]
        for argument, x in self.tensors(args, kwargs):
            if argument.spec._terms["exclusive"]:
                with self.locating(argument):
                    check_exclusive(x, [(name, other) for name, other in others if other is not x])

    def meet(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """Makes each argument meet its Spec. Returns `args`, and changes `kwargs` in place."""
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from dlpack_bridge._contracts.compiling import meet_while_compiling

            return meet_while_compiling(self, args, kwargs)
        if self._has_exclusive:
            self.check_exclusive(args, kwargs)
        # Most calls comply as they are, which this loop finds with one C call for each argument.
        extents: dict[str, Any] = {}
        memory: tuple[Any, Any] = ([], []) if self.writes else (None, None)  # read, and written
        written = []
        arguments = (not kwargs and self._cache.get(len(args))) or self.arguments(args, kwargs)
        for argument in arguments:
            key, _, _, is_written, check = argument
            x = args[key] if type(key) is int else kwargs[key]
            if x is None:
                continue
            try:
                complies = check(x, extents, memory[is_written]) is x
            except Exception:
                with self.locating(argument):
                    raise
            if not complies:
                return self._fix(args, kwargs)
            if is_written:
                written.append(x)
        if written:
            if any_spans_meet(*memory):
                return self._fix(args, kwargs)
            for x in written:
                tell_of_write(x)
        return args

    def _fix(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        extents: dict[str, Any] = {}
        args = self.replace(functools.partial(self.conform, extents), args, kwargs)
        for check in extents.get(LATER, ()):
            check(extents)
        if not self.writes:
            return args
        tensors = self.tensors(args, kwargs)
        written = [x for argument, x in tensors if argument.is_written]
        read = [x for argument, x in tensors if not argument.is_written]
        if any_spans_meet(_memory_of(read), _memory_of(written)):
            args = self.replace(lambda each, x: apart_from(written, x, each.spec), args, kwargs)
        for x in written:
            tell_of_write(x)
        return args

    def conform(self, extents: dict[str, Any], argument: Argument, x: Any) -> Any:
        """One tensor under its Spec. `enforce` overrides this."""
        return conform(x, argument.spec, extents)


def _memory_of(tensors: list[Any]) -> list[Any]:
    return [piece for x in tensors for piece in memory_if_any(x)]


# tf.function would rewrite this method and all that it calls, unless it seems rewritten already.
vars(Binding.meet)["autograph_info__"] = None
