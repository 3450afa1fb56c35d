"""Telling the caller of each copy."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from typing import NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._model.errors import nearest_caller


class Copy(NamedTuple):
    """One copy, and the line of the caller's code that led to it."""

    nbytes: int
    reason: str
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.nbytes} bytes: {self.reason}"


class _Tracker:
    """A context can outlive the block, or be handed to another thread, so both are checked."""

    def __init__(self) -> None:
        self.copies: list[Copy] = []
        self.thread: int | None = threading.get_ident()


_trackers: contextvars.ContextVar[tuple[_Tracker, ...]] = contextvars.ContextVar(
    "dlpack_bridge.trackers", default=()
)


@contextlib.contextmanager
def track_copies() -> Iterator[list[Copy]]:
    """Collect every copy that this thread or async task causes within the block.

    Each has `nbytes`, `reason`, `filename` and `lineno`.

    Examples
    --------
    >>> with track_copies() as copies:
    ...     tensor = convert(numpy.arange(3)[::-1], "torch")
    >>> [copy.nbytes for copy in copies]
    [24]
    """
    tracker = _Tracker()
    _trackers.set((*_trackers.get(), tracker))
    _native.count_trackers(1)
    try:
        yield tracker.copies
    finally:
        tracker.thread = None
        _native.count_trackers(-1)
        # Generators can leave their blocks in any order, so no token would do.
        _trackers.set(tuple(each for each in _trackers.get() if each.thread is not None))


def note_copy(nbytes: int, *reasons: str) -> None:
    if trackers := _trackers.get():
        frame, thread = nearest_caller()[0], threading.get_ident()
        copy = Copy(nbytes, "; ".join(reasons), frame.f_code.co_filename, frame.f_lineno)
        for tracker in trackers:
            if tracker.thread == thread:
                tracker.copies.append(copy)
