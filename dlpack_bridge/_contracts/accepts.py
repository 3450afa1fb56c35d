"""Contracts on a function's arguments."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Never, TypeVar, cast

from dlpack_bridge._contracts.conform import LATER, apart_from, fix
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.overlap import check_exclusive, memory_if_any
from dlpack_bridge._model.errors import located
from dlpack_bridge._native import any_spans_meet, tell_of_write

Function = TypeVar("Function", bound=Callable[..., Any])


class _Parameter(NamedTuple):
    name: str
    position: int | None
    by_keyword: bool
    optional: bool  # it may be None
    spec: Spec


def _parameters(signature: inspect.Signature, specs: dict[str, Spec]) -> list[_Parameter]:
    return [
        _Parameter(
            name,
            None if found.kind is found.KEYWORD_ONLY else position,
            found.kind is not found.POSITIONAL_ONLY,
            found.default is None,
            specs[name],
        )
        for position, (name, found) in enumerate(signature.parameters.items())
        if name in specs and found.kind not in (found.VAR_POSITIONAL, found.VAR_KEYWORD)
    ]


def _with_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], name: str, position: int, x: object
) -> tuple[Any, ...]:
    """Returns the positional arguments, and changes `kwargs` in place."""
    if position < len(args):
        return (*args[:position], x, *args[position + 1 :])
    kwargs[name] = x
    return args


class _Contract:
    """What a decorated function asks of its arguments. `names` are its positional parameters."""

    def __init__(self, label: str, names: list[str], parameters: list[_Parameter]) -> None:
        self._label, self._names, self._parameters = label, names, parameters
        self._exclusive = [each for each in parameters if each.spec._keywords["exclusive"]]
        self._checks: list[tuple[Any, ...]] = [
            (
                name,
                sys.maxsize if at is None else at,
                *rest,
                spec,
                spec._argument_requirements.conform,
                spec._contract.writable,
            )
            for name, at, *rest, spec in parameters
        ]
        self._writes = any(each.spec._contract.writable for each in parameters)

    def __reduce__(self) -> tuple[object, ...]:
        return _Contract, (self._label, self._names, self._parameters)

    def meet(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Returns the positional arguments, and replaces the others in place."""
        if "torch._dynamo" in sys.modules and _is_compiling():
            return self._meet_while_compiling(args, kwargs)
        return self._meet(args, kwargs)

    def _meet(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if self._exclusive:
            self._check_exclusive(args, kwargs)
        extents: dict[str, Any] = {}
        count = len(args)
        written: list[Any] = []
        # The memory of the inputs and of the written arguments, if there are any of those.
        imports: tuple[Any, Any] = ([], []) if self._writes else (None, None)
        for name, position, by_keyword, optional, spec, conform, writes in self._checks:
            if position < count:
                x = args[position]
            elif by_keyword and name in kwargs:
                x = kwargs[name]
            else:
                continue
            if x is None and optional:
                continue
            try:
                if (answer := conform(x, extents, imports[writes])) is not x:
                    x = fix(x, answer, spec, extents)
                    args = _with_argument(args, kwargs, name, position, x)
                    if self._writes and answer is None:
                        imports[writes].extend(memory_if_any(x))
            except Exception as error:
                located(error, self._where(name))
                vars(error)["ag_pass_through"] = True  # or tf.function would change its type
                raise
            if writes:
                written.append(x)
        if extents and LATER in extents:
            for check in extents[LATER]:
                check(extents)
        if written:
            if any_spans_meet(*imports):
                args = self._with_inputs_apart(args, kwargs, written)
            for x in written:
                tell_of_write(x)
        return args

    def _with_inputs_apart(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Any]
    ) -> tuple[Any, ...]:
        for name, position, by_keyword, _, spec, *_ in self._checks:
            if position < len(args) or (by_keyword and name in kwargs):
                x = args[position] if position < len(args) else kwargs[name]
                try:
                    x = apart_from(written, x, spec)
                except Exception as error:
                    located(error, self._where(name))
                    raise
                args = _with_argument(args, kwargs, name, position, x)
        return args

    def _meet_while_compiling(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        """`torch.compile` traces this, and cannot enter the extension."""
        from dlpack_bridge._adapters.torch.operations import arranged, meta_of, torch

        extents: dict[str, Any] = {}
        # By name, since it would take a position for a variable.
        values = {name: args[at] for at, name in enumerate(self._names[: len(args)])}
        keywords = dict(kwargs)
        for name, _, by_keyword, optional, _ in self._parameters:
            if not (name in values or (by_keyword and name in kwargs)):
                continue
            given = values if name in values else keywords
            x, terms = given[name], self._frozen[name]
            if isinstance(x, torch.Tensor):
                given[name] = meet_described(
                    x, meta_of(x), False, arranged, terms, extents, f"{self._where(name)}: "
                )
            elif x is not None or not optional:
                return cast(tuple[Any, ...], torch.compiler.disable(self._meet)(args, kwargs))
        kwargs.update(keywords)
        return (*values.values(), *args[len(values) :])

    def _check_exclusive(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = [*self._names, *range(len(self._names), len(args))]
        given = [*zip(names, args, strict=False), *kwargs.items()]
        for name, *_ in self._exclusive:
            others = [pair for pair in given if pair[0] != name]
            try:
                check_exclusive(next((x for key, x in given if key == name), None), others)
            except Exception as error:
                located(error, self._where(name))
                raise

    def _where(self, name: str) -> str:
        return f"{self._label}() argument {name!r}"


def _is_compiling() -> Any:
    return sys.modules["torch"].compiler.is_dynamo_compiling()


# tf.function would rewrite this method and all that it calls, unless it seems done already.
vars(_Contract.meet)["autograph_info__"] = None


def accepts(*unnamed: Never, **specs: Spec) -> Callable[[Function], Function]:
    """Decorate a function so that each named argument meets its `Spec`.

    An argument arrives in the caller's own framework type: the same object if it complies, and
    otherwise a view or copy with its class, gradient, trace and placement. Named extents must agree
    across arguments. An input that partly overlaps a writable argument is copied first.

    >>> @accepts(image=Spec("C", shape=("n", 3)), out=Spec("C", shape=("n",), writable=True))
    ... def brightness(image, out): ...
    """
    if unnamed:
        raise TypeError('accepts takes a Spec for each parameter by name: @accepts(x=Spec("C"))')
    for name, spec in specs.items():
        if not isinstance(spec, Spec):
            raise TypeError(f"accepts needs a Spec for {name}, found {spec!r}")

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = _parameters(signature, specs)
        if unknown := ", ".join(sorted(specs.keys() - {each.name for each in parameters})):
            raise TypeError(f"{function!r} has no single parameter named {unknown}")
        label = getattr(function, "__qualname__", type(function).__name__)
        names = [
            name
            for name, found in signature.parameters.items()
            if found.kind <= found.POSITIONAL_OR_KEYWORD
        ]
        contract = _Contract(label, names, parameters)

        def call(*args: Any, **kwargs: Any) -> Any:
            args = contract.meet(args, kwargs)
            return function(*args, **kwargs)

        async def call_and_await(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        # torch.compile allows each code object only a few compilations.
        call.__code__ = call.__code__.replace()
        wrapper = call_and_await if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))

    return decorate
