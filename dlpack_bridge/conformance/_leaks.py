"""Whether a library frees the memory that it should."""

import gc
import time
import weakref
from collections.abc import Callable
from typing import Any

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _memory as memory
from dlpack_bridge.conformance._arrays import adopt, source_array
from dlpack_bridge.conformance._exports import lies_in
from dlpack_bridge.conformance._library import Library, ordinary_shape
from dlpack_bridge.conformance._reader import Inspection
from dlpack_bridge.conformance._rule import expect


def eventually(condition: Callable[[], object]) -> bool:
    """Give a library that defers its releases, to the collector or to a thread, time for them."""
    for pause in 0.0, 0.001, 0.01, 0.1, 0.4:
        time.sleep(pause)
        gc.collect()
        if condition():
            return True
    return False


def expect_no_leak(
    library: Library, cycle: Callable[[Any], Inspection], stepped: bool = False
) -> None:
    """Run `cycle`, which exports an array and lets it go, on many arrays of 2 MiB."""
    count, size = 32, 2 << 20
    shape = ordinary_shape(library, 1024, size // 1024 // source_array(library).itemsize)
    strides = tuple(2 * step if stepped else step for step in facts.row_major(shape))

    def once() -> "weakref.ref[Any] | None":
        source = source_array(library, shape=shape, strides=strides)
        shared = lies_in(cycle(adopt(library, source)), source.base)
        return weakref.ref(source.base) if shared else None

    # Shared memory is watched directly. Memory of the library's own shows only in the total.
    if once():
        bases = [once() for _ in range(count)]

        def leaked() -> int:
            return sum(base is not None and base() is not None for base in bases)
    else:
        for _ in range(count // 4):
            once()
        before = memory.resident()
        for _ in range(count):
            once()
            gc.collect()

        def leaked() -> int:
            return (memory.resident() - before) // size

    freed = eventually(lambda: leaked() < count * 3 // 4)
    expect(freed, f"the memory of about {min(leaked(), count)} of {count} arrays was never freed")
