"""How to import a type that no built-in adapter knows."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import Operations, Relayout
from dlpack_bridge._adapters.source import Source, gradient_guard, refuse_gradient


def own_table(cls: type) -> object:
    """A subclass may change what its tensors mean, so an inherited table is not used."""
    return vars(cls).get("__dlpack_c_exchange_api__")


def _requires_grad(x: Any) -> bool:
    try:
        if getattr(x, "requires_grad", None) is not True:  # a frame may have a column of that name
            return False
    except LookupError:  # it takes any attribute for a key
        return False
    # A proxy that forwards a known tensor's `__dlpack__` is left to that framework's guards.
    exporter = getattr(getattr(x, "__dlpack__", None), "__self__", x)
    return exporter is x or _native.dispatch_entry(exporter).adapter is None


def _gradient_test(cls: type) -> Callable[[Any], bool] | None:
    if any(str(base.__module__).partition(".")[0] == "drjit" for base in cls.__mro__):
        test: Callable[[Any], bool] = sys.modules["drjit"].grad_enabled
        return test
    may_have_flag = cls.__dictoffset__ or any(
        hasattr(cls, name) for name in ("requires_grad", "__getattr__")
    )
    return _requires_grad if may_have_flag else None


def _detached(x: Any) -> object:
    return x.detach() if hasattr(x, "detach") else x


def _relayout(has_gradient: Callable[[Any], bool], x: Any, change: Relayout) -> Any:
    if has_gradient(x):
        refuse_gradient("it in the required layout")
    return change.by_engine()


def _tell_inner_of_write(unwrap: Callable[[Any], object], written: tuple[Any]) -> None:
    inner = unwrap(written[0])
    if _native.dispatch_entry(inner).source.unwrap != unwrap:
        _native.tell_of_write(inner)


def source_for(cls: type, unwrap: Callable[[Any], object] | None = None) -> Source:
    source = Source(unwrap=unwrap, table=own_table(cls))
    if unwrap:
        source = source._replace(will_write=partial(_tell_inner_of_write, unwrap))
    if has_gradient := _gradient_test(cls):
        source = source._replace(
            guards=(gradient_guard(has_gradient, _detached, fix="a detached tensor"),),
            operations=Operations(relayout=partial(_relayout, has_gradient)),
        )
    return source
