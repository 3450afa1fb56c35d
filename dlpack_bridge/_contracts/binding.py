"""Specs bound to a function's parameters, for `accepts`, `wrap(inputs=)` and `enforce`."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dlpack_bridge._adapters.torch.dynamo import COMPILER, hidden_from_dynamo
from dlpack_bridge._contracts.conform import apart_from, conform, fix
from dlpack_bridge._contracts.signatures import Signature
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.overlap import check_exclusive, memory_if_any
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.caches import keep
from dlpack_bridge._model.errors import located
from dlpack_bridge._native import meet
from dlpack_bridge._trees import is_container, map_tensors, tensors_in

_MAX_CACHED_CALLS = 256
# A compiled graph can hold a string, but not a Binding.
BINDINGS: "weakref.WeakValueDictionary[str, Binding]" = weakref.WeakValueDictionary()


class Argument(NamedTuple):
    name: int | str  # its parameter's, or its position or keyword if it is one of many
    spec: Spec


# _native/conversion/binding.c reads these two by position.
class _Check(NamedTuple):
    key: Any  # its position or its keyword
    requirements: Requirements
    argument: Argument


class _Checks(NamedTuple):
    each: tuple[_Check, ...]  # one for each argument that has a Spec
    writes: bool
    has_exclusive: bool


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
        self.writes = any(spec._contract.writable for spec in every_spec)
        self._has_exclusive = any(spec._keywords["exclusive"] for spec in every_spec)
        self._start()

    def _start(self) -> None:
        self.cache: dict[object, _Checks] = {}
        self.key = os.urandom(12).hex()
        BINDINGS[self.key] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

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

    def checks(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Checks:
        """They depend only on how the arguments are passed."""
        call = (len(args), *kwargs) if kwargs else len(args)
        if (cached := self.cache.get(call)) is not None:
            return cached
        each = self._bind([*range(len(args)), *kwargs])
        checks = _Checks(each, self.writes, self._has_exclusive)
        keep(self.cache, call, checks, _MAX_CACHED_CALLS)
        return checks

    @hidden_from_dynamo
    def _bind(self, keys: list[int | str]) -> tuple[_Check, ...]:
        checks = []
        overloads = self._overloads_for(keys)
        for key in keys:
            names, specs = zip(*[self._match(each, key) for each in overloads], strict=True)
            if any(spec != specs[0] for spec in specs):
                name = next(name for name, spec in zip(names, specs, strict=True) if spec)
                raise TypeError(
                    f"the overloads of {self.label} differ on which parameter is argument {key!r}, "
                    f"so its Spec is not known; pass {name} by keyword"
                )
            if spec := specs[0]:
                checks.append(_Check(key, spec._argument_requirements, Argument(names[0], spec)))
        return tuple(checks)

    def locate(self, error: Exception, argument: Argument) -> None:
        """Makes the error name the argument."""
        located(error, f"{self.label}() argument {argument.name!r}")
        vars(error)["ag_pass_through"] = True  # or tf.function would change its type

    def replace(
        self, change: Callable[[Argument, Any], Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Sequence[Any]:
        """Changes each tensor that has a Spec. Returns `args`, and changes `kwargs` in place."""
        args = [*args]
        for key, _, argument in self.checks(args, kwargs).each:
            given: Any = args if isinstance(key, int) else kwargs
            try:
                if self.trees:
                    given[key] = map_tensors(functools.partial(change, argument), given[key])
                else:
                    given[key] = change(argument, given[key])
            except Exception as error:
                self.locate(error, argument)
                raise
        return args

    def visit(
        self, look: Callable[[Argument, Any], object], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """Calls `look` with each tensor that has a Spec."""

        def unchanged(argument: Argument, x: Any) -> Any:
            look(argument, x)
            return x

        self.replace(unchanged, args, kwargs)

    @hidden_from_dynamo
    def check_exclusive(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """An exclusive tensor is compared with every tensor of the call, with a Spec or not."""
        if not self._has_exclusive:
            return
        keys: list[int | str] = [*range(len(args)), *kwargs]
        signature = self._overloads_for(keys)[0]
        others = [
            (self._match(signature, key)[0], x)
            for key, value in zip(keys, (*args, *kwargs.values()), strict=True)
            for x in (tensors_in(value) if is_container(value) else [value])
        ]

        def check(argument: Argument, x: Any) -> None:
            if argument.spec._keywords["exclusive"]:
                check_exclusive(x, [(name, other) for name, other in others if other is not x])

        self.visit(check, args, kwargs)

    def meet(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """Makes each argument meet its Spec. Returns `args`, and changes `kwargs` in place."""
        if COMPILER in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from dlpack_bridge._contracts.compiling import meet_while_compiling

            return meet_while_compiling(self, args, kwargs)
        return meet(self, args, kwargs)

    @hidden_from_dynamo
    def fix(
        self,
        argument: Argument,
        x: Any,
        imported: Any,
        extents: dict[str, Any],
        memory: list[Any],
        written: list[Any],
    ) -> Any:
        """An argument that C did not pass as it is. Adds its tensors to `memory` and `written`."""
        if self.trees:
            x = map_tensors(functools.partial(self.conform, extents, argument), x)
        else:
            x = fix(x, imported, argument.spec, extents)
        if self.writes:
            for tensor in tensors_in(x) if self.trees else [x]:
                if imported is None:  # otherwise C has added it
                    memory.extend(memory_if_any(tensor))
                if argument.spec._contract.writable:
                    written.append(tensor)
        return x

    @hidden_from_dynamo
    def copy_overlapping(
        self, written: list[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Sequence[Any]:
        return self.replace(lambda argument, x: apart_from(written, x, argument.spec), args, kwargs)

    def conform(self, extents: dict[str, Any], argument: Argument, x: Any) -> Any:
        """One tensor of a tree under its Spec. `enforce` overrides this."""
        return conform(x, argument.spec, extents)


# tf.function would rewrite this method and all that it calls, unless it seems rewritten already.
vars(Binding.meet)["autograph_info__"] = None
