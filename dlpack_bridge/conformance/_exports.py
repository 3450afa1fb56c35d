"""Tools for the rules: arrays to export, and a careful consumer to read the exports with."""

import gc
import math
import mmap
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from dlpack_bridge.abi import ffi
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _probe
from dlpack_bridge.conformance._forge import Forged
from dlpack_bridge.conformance._library import Library
from dlpack_bridge.conformance._reader import (
    NULL_STRIDES,
    Inspection,
    inspect,
    newest_capsule,
    read_managed,
)
from dlpack_bridge.conformance._rule import Case, Skipped, attempt, expect, only_if

if TYPE_CHECKING:
    from dlpack_bridge.conformance._probe import _How

Array: TypeAlias = npt.NDArray[Any]

LAYOUTS: tuple[Case, ...] = (
    {"shape": (2, 3), "strides": (1, 2)},
    {"shape": (2, 3), "strides": (12, 2)},
    {"shape": (2, 3), "strides": (0, 1)},
    {"shape": (3, 3), "strides": (1, 1)},
    {"shape": (1,), "strides": (3,)},
    {"shape": (4, 1), "strides": (1, 4)},
    {"shape": (2, 3, 4, 5), "strides": (60, 1, 15, 3)},
)
REVERSED: tuple[Case, ...] = (
    {"shape": (4,), "strides": (-1,)},
    {"shape": (2, 3), "strides": (-3, 1)},
)


def source_array(
    shape: Sequence[int] = (2, 3),
    strides: Sequence[int] | None = None,
    dtype: str = "float32",
    spacing: int = 0,
) -> Array:
    """An aligned view of a new `base`, with varied values. `spacing` is the bytes per stride."""
    strides = facts.row_major(shape) if strides is None else strides
    spacing = spacing or np.dtype(dtype).itemsize
    low, high = facts.reach(shape, strides)
    pattern = Forged(nbytes=251, fill="bool" if dtype == "bool" else "pattern").memory
    base = np.tile(pattern, (high - low + 1) * spacing // 251 + 3).copy()
    start = -low * spacing + -(base.ctypes.data - low * spacing) % 256
    return np.ndarray(tuple(shape), dtype, base, start, tuple(step * spacing for step in strides))


def adopt(library: Library, source: Array) -> Any:
    if library.from_numpy is None:
        raise Skipped("the library is not a producer")
    try:
        return attempt(library.from_numpy, source)
    except Skipped:
        raise Skipped("the library has no such array") from None


def make(library: Library, **layout: Any) -> Any:
    return adopt(library, source_array(**layout))


def values_of(library: Library, array: Any) -> Array:
    return np.array(library.to_numpy(array), order="C")


def export(array: Any, struct: str = "newest", **keywords: Any) -> Any:
    """Ask for a "legacy" or "versioned" capsule, or the "newest" that the producer has."""
    if struct == "newest":
        return attempt(newest_capsule, array)
    if struct == "versioned":
        keywords["max_version"] = facts.NEWEST
    return attempt(array.__dlpack__, **keywords)


def sound(seen: Inspection) -> Inspection:
    problems = [problem for problem in seen.problems if problem != NULL_STRIDES]
    expect(not problems, f"exported a malformed tensor: {' '.join(problems)}")
    return seen


def opened(capsule: Any) -> Inspection:
    expect(_probe.open_capsule(capsule), f"__dlpack__ returned {type(capsule)}, not a capsule")
    return sound(inspect(capsule))


def first_address(seen: Inspection) -> int:
    return seen.data + seen.byte_offset


def lies_in(seen: Inspection, base: Any) -> bool:
    return bool(0 <= first_address(seen) - base.ctypes.data < base.nbytes)


def elements(seen: Inspection) -> bytes:
    """The bytes of a host tensor's elements, in row-major order."""
    assert seen.dtype
    only_if(seen.device and seen.device[0] == facts.CPU[0], "the export is not in host memory")
    shape = seen.shape or ()
    if not (count := math.prod(shape)):
        return b""
    _, bits, lanes = seen.dtype
    size, rest = divmod((max(bits, 8) if seen.flags & facts.PADDED else bits) * lanes, 8)
    if rest:  # The rules use packed types only in contiguous tensors.
        return bytes(ffi.buffer(ffi.cast("char *", first_address(seen)), count * bits * lanes // 8))
    strides = seen.strides or facts.row_major(shape)
    steps = [step * size if extent > 1 else 0 for extent, step in zip(shape, strides, strict=True)]
    low, high = facts.reach(shape, steps)
    memory = ffi.buffer(ffi.cast("char *", first_address(seen) + low), high - low + size)
    return np.ndarray(shape, f"V{size}", memory, -low, steps).tobytes()


def expect_same(seen: Inspection, values: Array) -> None:
    """Check that an export describes the given values."""
    assert seen.dtype
    name, shape = facts.dtype_name(seen.dtype), seen.shape or ()
    expect(name == values.dtype.name, f"exported {values.dtype.name} as {name}")
    expect(shape == values.shape, f"exported shape {values.shape} as {shape}")
    native = values.astype(values.dtype.newbyteorder("="))
    expect(elements(seen) == native.tobytes(), f"exported wrong values (strides {seen.strides})")


class Owned:
    """A managed tensor that the suite has taken over, and whose deleter it must call."""

    def __init__(self, address: int, name: str = facts.VERSIONED_NAME) -> None:
        self.address, self.seen = address, sound(read_managed(address, name))
        struct = "DLManagedTensor *" if name == facts.LEGACY_NAME else "DLManagedTensorVersioned *"
        self._deleter = facts.address_of(ffi.cast(struct, address).deleter)

    @classmethod
    def consume(cls, capsule: Any) -> "Owned":
        name, contents = opened(capsule).name, _probe.open_capsule(capsule)
        assert name
        assert contents
        _probe.rename_capsule(capsule, facts.static_name(f"used_{name}"))
        return cls(contents[1], name)

    def delete(self, how: "_How" = "held") -> bool:
        """Call the deleter. With "pending", say whether the exception survived it."""
        return not self._deleter or _probe.call_deleter(self._deleter, self.address, how)


def eventually(condition: Callable[[], object]) -> bool:
    """Give a library that defers its releases, to the collector or to a thread, time for them."""
    for pause in 0.0, 0.001, 0.01, 0.1, 0.4:
        time.sleep(pause)
        gc.collect()
        if condition():
            return True
    return False


def _resident_bytes() -> int:
    statm = Path("/proc/self/statm")
    only_if(statm.exists(), "memory use cannot be measured on this system")
    return int(statm.read_text().split()[1]) * mmap.PAGESIZE


def expect_no_leak(library: Library, cycle: Callable[[Any], Inspection]) -> None:
    """Run `cycle`, which exports an array and lets it go, on many arrays of 2 MiB."""
    count, size = 32, 2 << 20

    def once() -> "weakref.ref[Any] | None":
        source = source_array((size // 4,))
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
        before = _resident_bytes()
        for _ in range(count):
            once()
            gc.collect()

        def leaked() -> int:
            return (_resident_bytes() - before) // size

    freed = eventually(lambda: leaked() < count * 3 // 4)
    expect(freed, f"the memory of about {min(leaked(), count)} of {count} arrays was never freed")
