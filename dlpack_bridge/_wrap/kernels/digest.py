"""A digest of Python functions that is the same in every process, for the name of an operator."""

import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any

from dlpack_bridge._convert.declared import Kernel

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_MOST_ITEMS = 256  # a longer container is data, and no setting


def digest_of(*values: object) -> str:
    """It covers a function's code, and what that refers to now within its own package."""
    packages = {_package_of(x) for x in values if callable(x)}
    digest, seen, pending = hashlib.sha256(), {}, [*values]
    while pending:
        x = pending.pop()
        if type(x) in _PLAIN:
            digest.update(f"{x!r},".encode())
        elif id(x) not in seen:
            seen[id(x)] = x  # or another object could take its id
            pending += _parts_of(x, packages)
    return digest.hexdigest()[:12]


def _package_of(x: object) -> str:
    name = x.__name__ if isinstance(x, types.ModuleType) else getattr(x, "__module__", None)
    return str(name).partition(".")[0]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _parts_of(x: Any, packages: set[str]) -> list[object]:
    if isinstance(x, Kernel):
        return [x.__module__, x.__name__, *map(str, x.overloads)]
    if isinstance(x, types.CodeType):
        return [x.co_code, *x.co_names, *x.co_consts]
    if isinstance(x, types.FunctionType) and _package_of(x) in packages:
        return [x.__code__, x.__defaults__, x.__kwdefaults__, *_referred_to_by(x, packages)]
    if isinstance(x, types.MethodType):
        return [x.__func__]
    if isinstance(x, functools.partial):  # a wrapper is one too
        made_by = getattr(x, "_made_by", x)
        return [made_by.func, *made_by.args, *made_by.keywords.values()]
    if isinstance(x, tuple | list | dict) and len(x) <= _MOST_ITEMS:
        return [*x, *x.values()] if isinstance(x, dict) else [*x]
    name = getattr(x, "__qualname__", None) or getattr(x, "__name__", None)
    return [name if isinstance(name, str) else type(x).__qualname__]


def _referred_to_by(function: types.FunctionType, packages: set[str]) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is the wrapper that is being made
            continue
    names = [*_names_in(function.__code__)]
    for x in [function.__globals__[name] for name in names if name in function.__globals__]:
        yield x
        if isinstance(x, types.ModuleType) and _package_of(x) in packages:
            yield from (vars(x)[name] for name in names if name in vars(x))
