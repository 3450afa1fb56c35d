"""The record of valid tensors that got through with their values."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._geometry import LAYOUT_KINDS, kind_of, shape_and_strides, width_of
from dlpack_bridge.conformance._reader import Inspection

WAYS = IMPORTED, EXPORTED_AGAIN, EXPORTED = "imported", "exported after an import", "exported"


@dataclass(frozen=True)
class Exercised:
    """The valid tensors that went one way through a library and kept their values.

    Attributes:
        way: "imported", "exported after an import", or "exported" from the library's own array.
        layouts: any of row-major, permuted, sliced, broadcast, overlapping and reversed.
        longest_stride, largest_offset: in bytes.
    """

    way: str
    tensors: int
    ranks: tuple[int, ...]
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...]
    longest_axis: int
    most_elements: int
    longest_stride: int
    largest_offset: int


_journal: list[Exercised] = []  # one entry for each tensor


def record(way: str, tensor: Inspection) -> None:
    shape, strides = shape_and_strides(spec := vars(tensor))
    count = math.prod(shape)
    steps = [abs(stride) for n, stride in zip(shape, strides, strict=True) if n > 1 and count]
    labels = (len(shape),), (str(facts.dtype_name(spec["dtype"])),), (kind_of(shape, strides),)
    stride, offset = max(steps, default=0) * width_of(spec) // 8, tensor.byte_offset
    _journal.append(Exercised(way, 1, *labels, max(shape, default=0), count, stride, offset))


def take_journal() -> list[Exercised]:
    entries, _journal[:] = [*_journal], []
    return entries


def _union(groups: Iterable[Iterable[Any]], order: Collection[Any] = ()) -> tuple[Any, ...]:
    found = set().union(*groups)
    return (*(each for each in order if each in found), *sorted(found.difference(order)))


def summarise(entries: Collection[Exercised]) -> tuple[Exercised, ...]:
    summaries = []
    for way in WAYS:
        if rows := [vars(entry).values() for entry in entries if entry.way == way]:
            _, _, ranks, dtypes, kinds, *figures = zip(*rows, strict=True)
            labels = _union(ranks), _union(dtypes, facts.DTYPES), _union(kinds, LAYOUT_KINDS)
            summaries.append(Exercised(way, len(rows), *labels, *map(max, figures)))
    return tuple(summaries)
