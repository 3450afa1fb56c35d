"""The contracts of `wrap`'s `inputs`, by parameter."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._contracts.conform import apart_from, conform
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.overlap import check_exclusive
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.errors import CopyRequiredError, LayoutError, ReadOnlyError, located
from dlpack_bridge._trees import map_tensors, tensors_in

_Parameter = inspect.Parameter


def _parameters(function: Any) -> list[_Parameter] | None:
    """None if it has no signature, like many native functions."""
    is_module = any(cls.__module__ == "torch.nn.modules.module" for cls in type(function).__mro__)
    try:
        return [*inspect.signature(function.forward if is_module else function).parameters.values()]
    except (TypeError, ValueError):
        return None


class Inputs:
    def __init__(self, function: Callable[..., Any], label: str, inputs: object) -> None:
        self.label = label
        parameters = _parameters(function)
        by_kind = {each.kind: each.name for each in parameters or ()}
        self._names = [each.name for each in parameters or () if each.kind < each.VAR_POSITIONAL]
        self._all_names = {each.name for each in parameters or ()}
        self._rest = by_kind.get(_Parameter.VAR_POSITIONAL)
        self._other_keywords = by_kind.get(_Parameter.VAR_KEYWORD)
        self._for_all = inputs if isinstance(inputs, Spec) else None
        if not isinstance(inputs, Spec | Mapping):
            raise TypeError(f"inputs is a Spec, or a dict of them by name, not {inputs!r}")
        self._by_name = dict(inputs) if isinstance(inputs, Mapping) else {}
        for name, spec in self._by_name.items():
            if not isinstance(spec, Spec):
                raise TypeError(f"inputs needs a Spec for {name}, found {spec!r}")
            if parameters is None:
                raise TypeError(f"{label} does not name its parameters; pass one Spec for all")
            if name not in self._all_names and not self._takes_any_keyword():
                raise TypeError(f"{label} has no parameter named {name}")
        specs = filter(None, [self._for_all, *self._by_name.values()])
        self.writes = any(spec._keywords["writable"] for spec in specs)

    def _takes_any_keyword(self) -> bool:
        """Not if it also takes `*args`: the argument could come by position, and go unchecked."""
        return self._other_keywords is not None and self._rest is None

    def name_of(self, key: int | str) -> int | str:
        return self._names[key] if isinstance(key, int) and key < len(self._names) else key

    def spec_of(self, key: int | str) -> Spec | None:
        """For a position or a keyword."""
        name = self.name_of(key)
        group = self._rest if isinstance(name, int) else self._other_keywords
        in_group = None if name in self._all_names else self._by_name.get(group)
        return self._for_all or self._by_name.get(name) or in_group

    def where(self, key: int | str) -> str:
        return f"{self.label}() argument {self.name_of(key)!r}"

    def meet(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Conforms the callee's tensors. Returns the new `args`, and changes `kwargs` in place."""
        args = self._mapped(partial(conform, extents={}), args, kwargs)
        if not self.writes:
            return args
        written = [x for key, x in self._each(args, kwargs) if self._is_written(key)]
        return self._mapped(partial(apart_from, written), args, kwargs)

    def _is_written(self, key: int | str) -> bool:
        return bool((spec := self.spec_of(key)) and spec._keywords["writable"])

    def _mapped(
        self, change: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        def met(key: int | str, tree: object) -> Any:
            if (spec := self.spec_of(key)) is None:
                return tree
            try:
                return map_tensors(partial(change, spec=spec), tree)
            except Exception as error:
                located(error, self.where(key))
                raise

        args = tuple(met(*pair) for pair in enumerate(args))
        kwargs.update({name: met(name, tree) for name, tree in kwargs.items()})
        return args

    def _each(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
        for key, tree in *enumerate(args), *kwargs.items():
            yield from ((key, x) for x in tensors_in(tree))

    def prepare_writes(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], sharing: Requirements
    ) -> None:
        """Refuses any of the caller's tensors that would not see the function's writes."""
        given = [*self._each(args, kwargs)]
        for at, (key, x) in enumerate(given):
            if (spec := self.spec_of(key)) is None or not spec._keywords["writable"]:
                continue
            others = [(self.name_of(key), other) for key, other in given[:at] + given[at + 1 :]]
            try:
                if spec._keywords["exclusive"]:
                    check_exclusive(x, others)
                _prepare_write(x, spec, sharing)
            except Exception as error:
                located(error, self.where(key))
                raise


def _prepare_write(x: Any, spec: Spec, sharing: Requirements) -> None:
    entry = _native.dispatch_entry(x)
    if entry.adapter is sharing.adapter:
        return
    source = entry.source
    if source.rebind or source.operations.describe(x):
        raise ReadOnlyError(
            "it is to be written, which a tensor that is traced or computed lazily cannot be; "
            "have the function return its result"
        )
    spec.require(x)
    try:
        sharing.convert(x)
    except CopyRequiredError as error:
        cause = str(error).rpartition(";")[0]
        raise LayoutError(f"{cause}; writes to a copy would be lost, so none is made") from None
