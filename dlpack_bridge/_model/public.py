"""Marking the classes that the package exports."""

from typing import TypeVar

Class = TypeVar("Class", bound=type)


def public(cls: Class) -> Class:
    """Tracebacks and pickles then use the public path, which outlasts the private modules."""
    cls.__module__ = "dlpack_bridge"
    return cls
