"""The cap on what a library may allocate. Only Linux has one that leaves reservations out."""

import functools
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dlpack_bridge.conformance import _probe
from dlpack_bridge.conformance._rule import Skipped

# For a case with a sparse buffer: less than a copy of 2**31 bytes, so that this fails at once.
_ROOM = 1 << 30
_RESIDENT, _DATA = 1, 5


def _statistic(column: int) -> int | None:
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[column]) * mmap.PAGESIZE if statm.exists() else None


def resident() -> int:
    if (nbytes := _statistic(_RESIDENT)) is None:
        raise Skipped("memory use cannot be measured on this system")
    return nbytes


def allocated() -> int:
    """The bytes that the process has allocated, without the suite's own sparse buffers."""
    return (_statistic(_DATA) or 0) - _probe.mapped_bytes()


def cap(nbytes: int | None = None) -> int | None:
    """Let `allocated()` grow no further than `nbytes`, and return the former cap."""
    if sys.platform != "linux":
        return None
    import resource

    # Not RLIMIT_AS: frameworks and sanitizers reserve terabytes that they never touch.
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = hard if nbytes is None else nbytes + _probe.mapped_bytes()
    is_allowed = hard == resource.RLIM_INFINITY or limit <= hard
    resource.setrlimit(resource.RLIMIT_DATA, (limit if is_allowed else hard, hard))
    return None if soft == resource.RLIM_INFINITY else soft - _probe.mapped_bytes()


@contextmanager
def room_to_map(nbytes: int) -> Iterator[None]:
    """Cap the memory so that a sparse buffer of this size can be made, but not copied."""
    former = cap(allocated() + nbytes + _ROOM)
    try:
        yield
    finally:
        cap(former)


@functools.cache
def can_cap() -> bool:
    """Whether the cap works. Some sandboxes for Linux accept the limit and ignore it."""
    if sys.platform != "linux":
        return False
    with room_to_map(0):
        try:
            mmap.mmap(-1, _ROOM * 3 // 2, mmap.MAP_PRIVATE).close()
        except OSError:
            return True
    return False
