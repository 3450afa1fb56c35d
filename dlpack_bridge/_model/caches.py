"""Dicts that remember answers, and never grow past a limit."""

from collections.abc import Hashable
from typing import Any


def keep(cache: dict[Any, Any], key: Hashable, value: object, limit: int) -> None:
    """A full cache is emptied first, which is cheaper than tracking which entries are in use."""
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
