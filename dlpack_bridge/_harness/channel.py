"""The child's end of the connection to its sandbox. A message is a pair: (kind, detail)."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import connection
from typing import Any

_parent: Any = None


class StartError(ValueError):
    """What the child is to run cannot be loaded."""


def connect(handle: int) -> None:
    """Programs that the child starts must not inherit the handle, whose closing shows a crash."""
    global _parent
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        _parent = connection.PipeConnection(handle)
    else:
        _parent = connection.Connection(os.dup(0))  # The sandbox passes it as stdin.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def receive() -> Any:
    """The parent's next message. If the parent has gone, this process ends."""
    try:
        return _parent.recv()
    except (EOFError, OSError):
        os._exit(0)


def send(kind: str, detail: object) -> None:
    """Send a message to the parent. Outside a sandbox this does nothing."""
    if _parent:
        _parent.send((kind, detail))


@contextmanager
def excusing(reason: str) -> Iterator[None]:
    """If the process dies or hangs in here, the parent is left with this reason."""
    send("excuse", reason)
    try:
        yield
    finally:
        send("excuse", "")
