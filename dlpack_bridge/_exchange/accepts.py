"""Contracts on a function's arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from dlpack_bridge import _native
from dlpack_bridge._exchange.contracts import Spec
from dlpack_bridge._model.errors import LayoutError, located
from dlpack_bridge._model.layout import in_words
from dlpack_bridge._native import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def conform(x: Any, spec: Spec, extents: dict[str, int]) -> Any:
    """`x` under the contract, in its own framework's type. `extents` collects the named ones."""
    result = spec._need_of_argument.conform(x, extents)
    return x if result is x else _in_framework_of(x, result, spec)


def _in_framework_of(x: Any, tensor: Tensor, spec: Spec) -> Any:
    route, need = _native.route_of(x), spec._need
    if route.adapter is None or not route.adapter._is_target:
        return tensor
    name = route.adapter.name
    result = _native.convert(tensor, name, stream=need.request.stream, assume_no_writes=True)
    held = _native.from_dlpack(result)
    if not tensor.is_copy and held.data_ptr != tensor.data_ptr:
        return x  # only unused strides differ, and the framework could only copy such a view
    if need.contract.breach(held):
        raise LayoutError(f"{name} cannot hold the needed {in_words(tensor.layout)}")
    autograd = route.source.autograd
    return autograd.reattach(x, result, not tensor.is_copy) if autograd else result


class _Argument(NamedTuple):
    name: str
    position: int | None
    by_keyword: bool
    optional: bool  # its default is None, which then passes unchecked
    spec: Spec


def _arguments(function: Callable[..., Any], specs: dict[str, Spec]) -> list[_Argument]:
    arguments = []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        kind = parameter.kind
        if name in specs and kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            arguments.append(
                _Argument(
                    name,
                    None if kind is parameter.KEYWORD_ONLY else position,
                    kind is not parameter.POSITIONAL_ONLY,
                    parameter.default is None,
                    specs[name],
                )
            )
    if unknown := specs.keys() - {argument.name for argument in arguments}:
        raise TypeError(f"{function!r} has no single parameter named {', '.join(sorted(unknown))}")
    return arguments


def accepts(**specs: Spec) -> Callable[[Function], Function]:
    """Decorate a function so that each named argument meets its `Spec`.

    An argument arrives in the caller's own framework type: the same object if it complies, and
    otherwise a view or copy that keeps autograd. Named extents must agree across arguments.

    >>> @accepts(image=Spec("C", shape=("n", 3)), out=Spec("C", shape=("n",), writable=True))
    ... def brightness(image, out): ...
    """
    for name, spec in specs.items():
        if not isinstance(spec, Spec):
            raise TypeError(f"accepts needs a Spec for {name}, found {spec!r}")

    def decorate(function: Function) -> Function:
        arguments = _arguments(function, specs)
        label = getattr(function, "__qualname__", type(function).__name__)

        def conformed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
            values, extents = list(args), dict[str, int]()
            for name, position, by_keyword, optional, spec in arguments:
                try:
                    if position is not None and position < len(values):
                        if not (optional and values[position] is None):
                            values[position] = conform(values[position], spec, extents)
                    elif by_keyword and name in kwargs and not (optional and kwargs[name] is None):
                        kwargs[name] = conform(kwargs[name], spec, extents)
                except Exception as error:
                    located(error, f"{label}() argument {name!r}")
                    raise
            return values

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*conformed(args, kwargs), **kwargs)

        async def call_and_await(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        wrapper = call_and_await if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))

    return decorate
