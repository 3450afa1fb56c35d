"""What a sandbox's child says to its parent: Python literals, one a line."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_to_parent: TextIO | None = None


class StartError(ValueError):
    """What the child is to run cannot be loaded."""


def take_over_streams() -> TextIO:
    """Keep a library off the pipes to the parent. Returns the stream of the parent's requests."""
    global _to_parent
    from_parent, _to_parent = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return from_parent


def send(kind: str, detail: object) -> None:
    """Send a message to the parent. Outside a sandbox this does nothing."""
    if _to_parent:
        print(ascii((kind, detail)), file=_to_parent, flush=True)


@contextmanager
def excusing(reason: str) -> Iterator[None]:
    """If the process dies or hangs in here, the parent is left with this reason."""
    send("excuse", reason)
    try:
        yield
    finally:
        send("excuse", "")
