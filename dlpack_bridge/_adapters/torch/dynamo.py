"""Keeping Dynamo, the front end of `torch.compile`, out of our code, without importing it."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any, TypeVar, cast

from dlpack_bridge._adapters.torch.private import Private

Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing is compiled until this module is loaded. If PyTorch has no such module, that is `torch`.
COMPILER = Private.dynamo
_torch = PathFinder.find_spec("torch")
if _torch and not PathFinder.find_spec(COMPILER, _torch.submodule_search_locations):
    COMPILER = "torch"


def hidden_from_dynamo(function: Function) -> Function:
    """`torch.compiler.disable`, put off until the compiler is loaded, which takes seconds.

    After a graph break Dynamo tries to compile each function that is called, even from C. It fails
    on much of our code, and not always by breaking the graph.
    """
    if COMPILER in sys.modules:
        return cast(Function, sys.modules["torch"].compiler.disable(function))
    disabled: Any = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if COMPILER not in sys.modules:
            return function(*args, **kwargs)
        if disabled is None:
            disabled = hidden_from_dynamo(function)
        return disabled(*args, **kwargs)

    # Dynamo allows each code object only a few compilations, so each gets its own.
    call.__code__ = call.__code__.replace()
    return cast(Function, functools.wraps(function)(call))


class Suspension:
    """Makes compiled functions run eagerly, from the first `begin` to the last `end`.

    Under a dispatch mode Dynamo would skip them by itself, but would never compile them again.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._before: Any = None
        self._eager: Any = None

    def begin(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._before = self._swap(None)

    def end(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._swap(self._before)

    def _swap(self, setting: Any) -> Any:
        """Returns the earlier setting. None stands for the one that suspends."""
        variables = Private.compiler_variables or {}
        if (old := variables.get(Private.stance)) is not None:
            self._eager = self._eager or dataclasses.replace(
                old, stance="force_eager", backend=None
            )
            variables[Private.stance] = setting or self._eager
        elif settings := Private.compiler_settings:
            old, settings.disable = settings.disable, setting is None or setting
        return old
