"""Loading modules on first use, without letting a fork cut a load in half.

A forked child has only the thread that forked. If another was importing a module, the child would
wait for that import for ever. So a fork first waits for the loads that other threads have begun.
"""

import _thread
import contextlib
import functools
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_PATIENCE_SECONDS = 30  # a load might itself be waiting for the thread that forks
_gate = _thread.RLock()  # held across a fork
_loaders: list[int] = []  # the thread of each load in progress


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Surrounds whatever may import a module. Loads do not exclude each other."""
    thread = _thread.get_ident()
    with contextlib.nullcontext() if thread in _loaders else _gate:
        _loaders.append(thread)
    try:
        yield
    finally:
        _loaders.remove(thread)


def load(name: str) -> ModuleType:
    with loading():
        return importlib.import_module(name)


def load_framework(name: str) -> ModuleType:
    if name not in sys.modules:
        _wait_ahead_of_logging()
    return load(name)


def lazy_submodules(
    package: dict[str, Any], homes: dict[str, str] | None = None
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`__getattr__` and `__dir__` for a package's globals, which load `__all__` on first use.

    Each name is a submodule, or else `homes` gives the submodule that defines it.
    """

    def get(name: str) -> Any:
        if name not in package["__all__"]:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        if homes is None:
            return load(f"{package['__name__']}.{name}")
        return package.setdefault(name, getattr(load(f"{package['__name__']}.{homes[name]}"), name))

    return get, lambda: sorted({*package, *package["__all__"]})


class once(Generic[Value]):
    """A cached property that may load modules. Python 3.11's has a lock that a fork inherits."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        with loading():
            value: Value = vars(instance).setdefault(
                self._compute.__name__, self._compute(instance)
            )
        return value


def _before_fork() -> None:
    _gate.acquire()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while {*_loaders} - {_thread.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.002)


def _after_fork() -> None:
    # A load may have registered the handlers again while this very fork was waiting for it.
    with contextlib.suppress(RuntimeError):
        _gate.release()


def _in_child() -> None:
    _loaders[:] = [thread for thread in _loaders if thread == _thread.get_ident()]
    _after_fork()


def _wait_at_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child
        )


@functools.cache
def _wait_ahead_of_logging() -> None:
    """Make a fork wait for loads before `logging` and `concurrent.futures` take their locks.

    A framework's import takes those locks too, so it could never finish. The handlers that were
    registered last run first, and so ours are registered again after theirs.
    """
    load("logging")
    with contextlib.suppress(RuntimeError):  # it cannot load once the main thread has ended
        load("concurrent.futures.thread")
    _wait_at_forks()


_wait_at_forks()
