"""The record of valid tensors that got through with their values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._geometry import LAYOUT_KINDS, kind_of, shape_and_strides, width_of
from dlpack_bridge.conformance._reader import Inspection

WAYS = IMPORTED, EXPORTED_AGAIN, EXPORTED = "imported", "exported after an import", "exported"

# The way, rank, dtype and kind of layout, then the four figures of Exercised.
Entry: TypeAlias = tuple[str, int, str, str, int, int, int, int]
_journal: list[Entry] = []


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


def record(way: str, tensor: Inspection) -> None:
    shape, strides = shape_and_strides(spec := vars(tensor))
    count = math.prod(shape)
    steps = [abs(stride) for n, stride in zip(shape, strides, strict=True) if n > 1 and count]
    labels = len(shape), str(facts.dtype_name(spec["dtype"])), kind_of(shape, strides)
    stride, offset = max(steps, default=0) * width_of(spec) // 8, tensor.byte_offset
    _journal.append((way, *labels, max(shape, default=0), count, stride, offset))


def take_journal() -> list[Entry]:
    entries, _journal[:] = [*_journal], []
    return entries


def _in_order(found: Iterable[str], usual: Iterable[str]) -> tuple[str, ...]:
    names = set(found)
    return (*(name for name in usual if name in names), *sorted(names.difference(usual)))


def summarise(entries: Iterable[Entry]) -> tuple[Exercised, ...]:
    by_way: dict[str, list[Entry]] = {way: [] for way in WAYS}
    for entry in entries:
        by_way[entry[0]].append(entry)
    summaries = []
    for way, rows in by_way.items():
        if rows:
            _, ranks, dtypes, kinds, *figures = zip(*rows, strict=True)
            labels = _in_order(dtypes, facts.DTYPES), _in_order(kinds, LAYOUT_KINDS)
            ordered = tuple(sorted(set(ranks)))
            summaries.append(Exercised(way, len(rows), ordered, *labels, *map(max, figures)))
    return tuple(summaries)
