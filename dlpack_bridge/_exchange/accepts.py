"""Contracts on a function's arguments."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._exchange.contracts import Spec
from dlpack_bridge._exchange.needs import Need, for_framework
from dlpack_bridge._model.errors import LayoutError, located
from dlpack_bridge._model.layout import in_words
from dlpack_bridge._native import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def conform(x: Any, spec: Spec, extents: dict[str, int]) -> Any:
    """`x` under the contract, in its own framework's type. `extents` collects the named ones."""
    result = spec._need_of_argument.conform(x, extents)
    return x if result is x else _in_framework_of(x, result, spec)


def _way_back(adapter: Adapter, stream: object) -> Need:
    if adapter._target[0].misreads_permuted:
        return for_framework(adapter, None, None, stream, True, keeps_order=True)
    need: Need = _native.need_of_convert(adapter.name, stream=stream, assume_no_writes=True)
    return need


def _in_framework_of(x: Any, tensor: Tensor, spec: Spec) -> Any:
    route, need = _native.route_of(x), spec._need
    if route.adapter is None or not route.adapter._is_target:
        return tensor
    name = route.adapter.name
    result = _way_back(route.adapter, need.request.stream).exchange(tensor)
    held = _native.from_dlpack(result)
    if not tensor.is_copy and held.data_ptr != tensor.data_ptr:
        return x  # only unused strides differ, and the framework could only copy such a view
    if need.contract.breach(held):
        raise LayoutError(f"{name} cannot hold the needed {in_words(tensor.layout)}")
    autograd = route.source.autograd
    return autograd.reattach(x, result, not tensor.is_copy) if autograd else result


def _arguments(
    function: Callable[..., Any], specs: dict[str, Spec]
) -> list[tuple[str, int, bool, bool, Callable[[Any, dict[str, int]], Any]]]:
    """For each: its name and position, whether it may be a keyword or None, and what meets it."""
    arguments = []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        kind = parameter.kind
        if name in specs and kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            arguments.append(
                (
                    name,
                    sys.maxsize if kind is parameter.KEYWORD_ONLY else position,
                    kind is not parameter.POSITIONAL_ONLY,
                    parameter.default is None,
                    specs[name]._need_of_argument.conform,
                )
            )
    if unknown := specs.keys() - {argument[0] for argument in arguments}:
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

        def call(*args: Any, **kwargs: Any) -> Any:
            extents: dict[str, int] = {}
            count = len(args)
            for name, position, by_keyword, optional, meet in arguments:
                if position < count:
                    x = args[position]
                elif by_keyword and name in kwargs:
                    x = kwargs[name]
                else:
                    continue
                try:
                    if (x is None and optional) or (tensor := meet(x, extents)) is x:
                        continue
                    x = _in_framework_of(x, tensor, specs[name])
                except Exception as error:
                    located(error, f"{label}() argument {name!r}")
                    raise
                if position < count:
                    args = (*args[:position], x, *args[position + 1 :])
                else:
                    kwargs[name] = x
            return function(*args, **kwargs)

        async def call_and_await(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        wrapper = call_and_await if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))

    return decorate
