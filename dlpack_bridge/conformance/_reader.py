"""Reads a capsule's fields without consuming it, and says what is wrong with them."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _probe

_FLAGS = {facts.READ_ONLY: "read-only", facts.IS_COPIED: "is-copied", facts.PADDED: "padded"}
NULL_STRIDES = "strides is NULL, which is forbidden from version 1.2 unless ndim is 0."
_INT64_MAX = 2**63 - 1
# Formats for `struct`. Reading through cffi would make the first `inspect` slow to load.
_TENSOR, _VERSIONED_HEAD = "PiiiBBHPPQ", "IIPPQ"


@dataclass(frozen=True)
class Inspection:
    """The fields of one capsule, and a sentence in `problems` for each thing wrong with them.

    `version` is None for the legacy struct; `shape` and `strides` are None for NULL; `data` is an
    address. What is unsafe to read (a used or foreign capsule, another major version, the arrays
    of an absurd `ndim`) keeps the default given here.
    """

    name: str | None
    version: tuple[int, int] | None = None
    flags: int = 0
    data: int = 0
    device: tuple[int, int] | None = None
    ndim: int | None = None
    dtype: tuple[int, int, int] | None = None
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    byte_offset: int = 0
    has_deleter: bool = False
    has_manager_ctx: bool = False
    problems: tuple[str, ...] = ()

    def __str__(self) -> str:
        # The producer chose the name, so its control characters are escaped.
        rows: list[tuple[str, object]] = [("name", self.name and repr(self.name)[1:-1])]
        if self.version or self.name == facts.LEGACY_NAME:
            rows += [("version", "{}.{}".format(*self.version) if self.version else "legacy")]
        if self.device and self.dtype and self.ndim is not None:
            flags = ", ".join(word for bit, word in _FLAGS.items() if self.flags & bit)
            absent = "NULL" if 0 <= self.ndim <= facts.MAX_READABLE_NDIM else "not read"
            rows += [
                ("flags", f"{self.flags:#x} {flags}".rstrip()),
                ("device", f"{self.device} {facts.DEVICES.get(self.device[0], 'unknown')}"),
                ("dtype", f"{self.dtype} {facts.dtype_name(self.dtype) or 'unknown'}"),
                ("ndim", self.ndim),
                ("shape", absent if self.shape is None else self.shape),
                ("strides", absent if self.strides is None else self.strides),
                ("data", f"{self.data:#x}" if self.data else "NULL"),
                ("byte_offset", self.byte_offset),
                ("deleter", "set" if self.has_deleter else "NULL"),
                ("manager_ctx", "set" if self.has_manager_ctx else "NULL"),
            ]
        rows += [("problem", problem) for problem in self.problems] or [("problems", "none")]
        return "\n".join(f"{label:<12} {value}" for label, value in rows)


def inspect(x: Any, /) -> Inspection:
    """Show the fields of a capsule, which stays unconsumed, or of one that a producer exports.

    A malformed tensor is described, never refused. Its data is not touched.

    Parameters
    ----------
    x
        A capsule, or an object with `__dlpack__`.

    Examples
    --------
    >>> inspect(numpy.zeros((2, 3)).T).strides
    (1, 3)
    """
    if _probe.open_capsule(x) is None:
        if not hasattr(x, "__dlpack__"):
            raise TypeError(f"expected a capsule or an object with __dlpack__, found {type(x)}")
        x = newest_capsule(x)
    opened = _probe.open_capsule(x)
    if opened is None:
        return Inspection(None, problems=(f"__dlpack__ returned {type(x)}, not a capsule.",))
    name = None if opened[0] is None else opened[0].decode(errors="replace")
    if name in (facts.LEGACY_NAME, facts.VERSIONED_NAME):
        return read_managed(opened[1], name)
    if name in (f"used_{facts.LEGACY_NAME}", f"used_{facts.VERSIONED_NAME}"):
        return Inspection(name, problems=("The capsule has already been consumed.",))
    return Inspection(name, problems=(f"{name!r} is not the name of a DLPack tensor capsule.",))


def newest_capsule(producer: Any) -> Any:
    try:
        return producer.__dlpack__(max_version=facts.NEWEST)
    except TypeError:
        return producer.__dlpack__()


def _unpack(layout: str, address: int) -> tuple[int, ...]:
    return struct.unpack(layout, _probe.memory_at(address, struct.calcsize(layout)))


def read_managed(address: int, name: str = facts.VERSIONED_NAME) -> Inspection:
    if name == facts.LEGACY_NAME:
        context, deleter = _unpack(_TENSOR + "PP", address)[-2:]
        head = Inspection(name, has_deleter=bool(deleter), has_manager_ctx=bool(context))
        return read_tensor(address, head)
    major, minor, context, deleter, flags = _unpack(_VERSIONED_HEAD, address)
    head = Inspection(
        name, (major, minor), flags, has_deleter=bool(deleter), has_manager_ctx=bool(context)
    )
    if major != 1:
        problem = f"Major version {major} is not 1, so the tensor cannot be read."
        return replace(head, problems=(problem,))
    return read_tensor(address + struct.calcsize(_VERSIONED_HEAD), head)


def read_tensor(address: int, head: Inspection) -> Inspection:
    data, kind, number, ndim, code, bits, lanes, shape, strides, offset = _unpack(_TENSOR, address)
    is_readable = 0 <= ndim <= facts.MAX_READABLE_NDIM
    seen = replace(
        head,
        data=data,
        device=(kind, number),
        ndim=ndim,
        dtype=(code, bits, lanes),
        shape=_unpack(f"{ndim}q", shape) if shape and is_readable else None,
        strides=_unpack(f"{ndim}q", strides) if strides and is_readable else None,
        byte_offset=offset,
    )
    problems = (*_label_problems(seen), *_layout_problems(seen))
    return replace(seen, problems=problems) if problems else seen


def _label_problems(seen: Inspection) -> Iterator[str]:
    assert seen.device
    assert seen.dtype
    if unknown := seen.flags & ~sum(_FLAGS):
        yield f"The flag bits {unknown:#x} are not defined."
    if seen.device[0] not in facts.DEVICES:
        yield f"Device type {seen.device[0]} is not defined."
    if seen.device[1] < 0:
        yield f"Device id {seen.device[1]} is negative."
    if facts.dtype_name(seen.dtype) is None:
        yield "No data type has code {}, {} bits and {} lanes.".format(*seen.dtype)


def _layout_problems(seen: Inspection) -> Iterator[str]:
    assert seen.device
    assert seen.dtype
    assert seen.ndim is not None
    if seen.ndim < 0:
        yield f"ndim {seen.ndim} is negative."
    if seen.ndim > facts.MAX_NDIM:
        yield f"ndim {seen.ndim} is over {facts.MAX_NDIM}, the most that NumPy takes."
    if not 0 <= seen.ndim <= facts.MAX_READABLE_NDIM:
        return
    if seen.ndim and seen.strides is None and seen.version and seen.version >= (1, 2):
        yield NULL_STRIDES
    if seen.ndim and seen.shape is None:
        yield f"shape is NULL although ndim is {seen.ndim}."
        return
    shape = seen.shape or ()
    if any(extent < 0 for extent in shape):
        yield f"Shape {shape} has a negative extent."
        return
    yield from _size_problems(seen, shape, facts.element_bits(seen.dtype, seen.flags))


def _size_problems(seen: Inspection, shape: tuple[int, ...], width: int) -> Iterator[str]:
    assert seen.device

    def overflows(elements: int) -> bool:
        """A packed type is counted in bits."""
        return elements * (width if width % 8 else max(width // 8, 1)) > _INT64_MAX

    count = math.prod(shape)
    behind, ahead = facts.reach(shape, seen.strides or facts.row_major(shape))
    low, high = (behind * width // 8, -(-(ahead + 1) * width // 8)) if count else (0, 0)
    if count and not seen.data:
        yield f"data is NULL although there are {count} elements."
    is_address = seen.device[0] in facts.ADDRESSED_DEVICES
    first = (seen.data if is_address else 0) + seen.byte_offset
    # Even an empty shape must have row-major strides that fit, so its other axes count.
    if overflows(math.prod(filter(None, shape))):
        yield f"The size of shape {shape} overflows 64 bits."
    elif overflows(max(-behind, ahead + 1)) or max(ahead - behind + 1, high - low) > _INT64_MAX:
        yield f"Strides {seen.strides} span more bytes than 64 bits can count."
    elif is_address and seen.data and (first + low < 0 or first + high >= 2**64):
        yield f"With byte_offset {seen.byte_offset} the elements wrap around the address space."
    elif seen.byte_offset + high > _INT64_MAX or (not is_address and first + low < 0):
        yield f"With byte_offset {seen.byte_offset} the elements lie outside any buffer."
