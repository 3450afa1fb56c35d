"""The elements of a tensor or of an array, and how two sets of them differ."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _probe
from dlpack_bridge.conformance._geometry import Indices, indices_of, landmarks
from dlpack_bridge.conformance._reader import Inspection
from dlpack_bridge.conformance._rule import expect, only_if

Array: TypeAlias = npt.NDArray[Any]

_MOST_COMPARED = 2**18


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in facts.STANDARD_DTYPES:
        return np.dtype(name)
    scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
    return np.dtype(scalar)


def is_available(dtype: str) -> bool:
    """Whether NumPy or the installed ml_dtypes has the type."""
    try:
        numpy_dtype(dtype)
    except (ImportError, AttributeError):
        return False
    return True


class Values(NamedTuple):
    """`read` gives the bytes of the elements at some indices, or of all in row-major order."""

    scalar: str
    shape: tuple[int, ...]
    read: Callable[[Indices | None], bytes]
    address: int = 0  # of the first element, if that is known
    lanes: int = 1

    @property
    def name(self) -> str:
        return self.scalar if self.lanes == 1 else f"{self.scalar}x{self.lanes}"


def of_array(values: Any) -> Values:
    if isinstance(values, Values):
        return values
    array: Array = np.asarray(values)
    plain = array.squeeze()  # NumPy can hold more axes than it can index with arrays

    def read(indices: Indices | None) -> bytes:
        chosen = plain
        if indices is not None:
            chosen = plain[tuple(indices[:, np.array(array.shape) != 1].T)]
        if chosen.dtype == bool:  # whichever byte the library keeps for True
            chosen = chosen.view(np.uint8) != 0
        return chosen.astype(chosen.dtype.newbyteorder("="), copy=False).tobytes()

    return Values(array.dtype.name, array.shape, read, array.__array_interface__["data"][0])


def first_address(seen: Inspection) -> int:
    return seen.data + seen.byte_offset


def span_of(seen: Inspection) -> tuple[int, int]:
    """The lowest address of its elements, and the one past the highest."""
    assert seen.dtype
    shape, width = seen.shape or (), facts.element_bits(seen.dtype, seen.flags)
    low, high = facts.reach(shape, seen.strides or facts.row_major(shape))
    return first_address(seen) + low * width // 8, first_address(seen) - (-(high + 1) * width // 8)


def _read_tensor(seen: Inspection, indices: Indices | None) -> bytes:
    """A sub-byte type comes out packed, whether it is stored so or not."""
    assert seen.dtype
    shape = seen.shape or ()
    if not (count := math.prod(shape)):
        return b""
    strides, (low, high) = seen.strides or facts.row_major(shape), span_of(seen)
    steps = [stride if extent > 1 else 0 for extent, stride in zip(shape, strides, strict=True)]
    memory = np.frombuffer(_probe.memory_at(low, high - low), np.uint8)
    start, width = first_address(seen) - low, facts.element_bits(seen.dtype, seen.flags)
    used = seen.dtype[1] * seen.dtype[2]
    if indices is None and used % 8 == 0:
        axes = [(n, step * width // 8) for n, step in zip(shape, steps, strict=True) if n > 1]
        extents, byte_steps = [n for n, _ in axes], [step for _, step in axes]
        return np.ndarray(extents, f"V{width // 8}", memory, start, byte_steps).tobytes()
    if indices is None:
        indices = indices_of(shape, np.arange(count, dtype=np.int64))
    bits = (8 * start + indices @ np.array(steps, np.int64) * width)[:, None] + np.arange(used)
    fields = memory[bits >> 3] >> (bits & 7).astype(np.uint8) & 1
    return np.packbits(fields, bitorder="little").tobytes()


def of_tensor(seen: Inspection) -> Values:
    """The values of a sound tensor, whose memory must stay alive while they are read."""
    assert seen.dtype
    only_if(seen.device and seen.device[0] == facts.CPU[0], "the export is not in host memory")
    code, bits, lanes = seen.dtype
    scalar, read = str(facts.dtype_name((code, bits, 1))), functools.partial(_read_tensor, seen)
    return Values(scalar, seen.shape or (), read, first_address(seen), lanes)


def elements(seen: Inspection) -> bytes:
    return of_tensor(seen).read(None)


def is_small(values: Values) -> bool:
    return math.prod(values.shape) <= _MOST_COMPARED


def remembering(values: Values) -> Values:
    """Values that are read only once. Every reader must ask for the same indices."""
    known: list[bytes] = []

    def read(indices: Indices | None) -> bytes:
        if not known:
            known.append(values.read(indices))
        return known[0]

    return values._replace(read=read)


def expect_equal(found: Values, expected: Values, verb: str, detail: str = "") -> None:
    expect(found.scalar == expected.scalar, f"{verb} {expected.name} as {found.name}")
    wrong = f"{verb} wrong values{detail}"
    if found.lanes == expected.lanes:
        expect(found.shape == expected.shape, f"{verb} shape {expected.shape} as {found.shape}")
    else:  # Lanes may have become an axis, or an axis lanes.
        counts = {math.prod(each.shape) * each.lanes for each in (found, expected)}
        expect(len(counts) == 1, wrong)
        only_if(is_small(expected), f"the library regroups the lanes of {expected.name}")
    indices = None if is_small(expected) else landmarks(expected.shape)
    expect(found.read(indices) == expected.read(indices), wrong)
