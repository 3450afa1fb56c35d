"""Contracts on a function's arguments."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Never, TypeVar, cast

from dlpack_bridge._adapters.torch.dynamo import COMPILER
from dlpack_bridge._contracts.binding import Binding, check_specs
from dlpack_bridge._contracts.signatures import signatures_of
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._native import meet

Function = TypeVar("Function", bound=Callable[..., Any])


def accepts(*unnamed: Never, **specs: Spec) -> Callable[[Function], Function]:
    """Decorate a function so that each named argument meets its `Spec`.

    An argument arrives in the caller's own framework type: the same object if it complies, and
    otherwise a view or copy with its class, gradient, trace and placement. Named extents must agree
    across arguments. An input that partly overlaps a writable argument is copied first.

    Parameters
    ----------
    *unnamed
        Always an error, as each `Spec` needs a name.
    **specs
        A `Spec` for each parameter to check. One for `*args` or `**kwargs` holds for each of them.

    Examples
    --------
    >>> @accepts(image=Spec("C", shape=("n", 3)))
    ... def strides(image):
    ...     return image.strides
    >>> strides(numpy.zeros((3, 2), "uint8").T)
    (3, 1)
    """
    if unnamed:
        raise TypeError('accepts takes a Spec for each parameter by name: @accepts(x=Spec("C"))')
    check_specs(specs, "accepts")

    def decorate(function: Function) -> Function:
        binding = Binding(_label_of(function), signatures_of(function), specs, trees=False)

        def call(*args: Any, **kwargs: Any) -> Any:
            if COMPILER in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling():
                return function(*binding.meet(args, kwargs), **kwargs)
            met = meet(binding, args, kwargs)
            return function(*met, **kwargs)

        async def call_and_await(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        # torch.compile allows each code object only a few compilations, so each gets its own.
        call.__code__ = call.__code__.replace()
        wrapper = call_and_await if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))

    return decorate


def _label_of(function: Any) -> str:
    name: str = getattr(function, "__qualname__", type(function).__name__)
    # pybind11 qualifies a function's name with that of an internal type.
    return name.rpartition(".")[2] if name.startswith(("pybind11_", "PyCapsule.")) else name
