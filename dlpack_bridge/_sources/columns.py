"""Columns in Arrow's model, judged by their data: rows of one shape are a tensor."""

import contextlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge._model.casting import Index
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError, InvalidTensorError
from dlpack_bridge._model.views import defer
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import joining, tables
from dlpack_bridge._sources.reading import Reading

# The extension types whose metadata folds a flat list. Any other is read as its lists are.
TENSOR_TYPES = ("arrow.fixed_shape_tensor", "ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
# Those that keep a shape for each row.
_ANY_SHAPE = ("arrow.variable_shape_tensor", "ray.data.arrow_variable_shaped_tensor")
_PACKED = "Arrow packs booleans into bits"


class Wording(NamedTuple):
    """A library's refusals, with its own calls as the cures."""

    owner: str
    for_nulls: str
    for_others: str

    def null(self, index: Index) -> BridgeError:
        cure = "drop that row, or fill in its items" if index[1:] else self.for_nulls
        return BridgeError(
            f"the column has a null at index {index}, whose mask would be lost; {cure}"
        )

    def no_dtype(self, kind: object) -> DTypeError:
        return DTypeError(f"DLPack has no dtype for {self.owner} {kind}; {self.for_others}")


class Lists(NamedTuple):
    lengths: Any  # an array: of each list, or just one that all have
    items: Any  # from the first list's on
    is_copy: bool = False


class Extension(NamedTuple):
    name: str
    metadata: str | bytes | None
    opened: Any  # what `open` gives for its storage
    shape: Index | None = None  # if the rows say it, and not the metadata


class Decoded(NamedTuple):
    chunk: Any  # a copy, with the values of one that was encoded


class Struct(NamedTuple):
    names: list[str]
    chunks: list[Any]


def unpacked(length: int, unpack: Any) -> Tensor:
    return defer(_PACKED, (length,), DType("bool"), unpack)


def why_copied(parts: Sequence[Tensor]) -> str:
    return f"the column has {len(parts)} chunks" if parts[1:] else _PACKED


class Column(ABC):
    """Reads one column. Its library's subclass opens a chunk, which has a length and slices."""

    def __init__(self, reading: Reading, wording: Wording) -> None:
        self.reading, self.wording = reading, wording
        self._rows, self._is_decoded = 0, False
        self._sizes: list[int] = []  # of the first list at each depth
        self._extensions: dict[int, Extension] = {}  # by depth

    @abstractmethod
    def first_null(self, chunk: Any) -> int | None: ...

    @abstractmethod
    def open(self, chunk: Any) -> Lists | Extension | Decoded | Struct | Tensor:
        """What is directly inside a chunk with no nulls. Raises for text, dates and the like."""

    def read(self, chunks: Sequence[Any], *, is_one_row: bool = False) -> Tensor:
        """There is at least one chunk. `is_one_row` leaves out the axis of rows."""
        parts: list[Any] = [self._walk(chunk) for chunk in [*filter(len, chunks)] or chunks[:1]]
        if isinstance(parts[0], Struct):
            chunks_by_field = zip(*(part.chunks for part in parts), strict=True)
            if self._extensions:
                return self._read_shaped_rows(
                    dict(zip(parts[0].names, chunks_by_field, strict=True))
                )
            return tables.read(
                parts[0].names, map(self._read_another, chunks_by_field), self._rows, self.reading
            )
        stored, axes = ([], []) if is_one_row else ([self._rows], [0])
        for depth, size in enumerate(self._sizes):
            shape, permutation = self._folded(size, self._extensions.get(depth))
            stored, axes = [*stored, *shape], [*axes, *(len(stored) + at for at in permutation)]
        reason = "the column must be decoded" if self._is_decoded else why_copied(parts)
        return joining.joined(
            parts, stored, self.reading, reason, axes, may_share=not self._is_decoded
        )

    def check_types(self, empty: Any) -> None:
        """Given a chunk with no rows, so that a stream is refused for its types while unread."""
        if isinstance(level := self._walk(empty), Struct) and not self._extensions:
            for name, chunk in zip(level.names, level.chunks, strict=True):
                tables.read([name], map(self._read_another, [[chunk]]), 0, self.reading)

    def _read_another(self, chunks: Sequence[Any]) -> Tensor:
        return type(self)(self.reading, self.wording).read(chunks)

    def _read_shaped_rows(self, fields: dict[str, Sequence[Any]]) -> Tensor:
        if (kind := self._extensions[0]).name not in _ANY_SHAPE or fields.keys() != {
            "data",
            "shape",
        }:
            raise self.wording.no_dtype(kind.name)
        shapes = np.concatenate([self._read_another([chunk]) for chunk in fields["shape"]])
        first = tuple(shapes[0].tolist()) if len(shapes) else (0,)
        for row in np.flatnonzero((shapes != shapes[:1]).any(axis=1))[:1].tolist():
            raise joining.ragged("column", (row,), f"shape {tuple(shapes[row].tolist())}", first)
        data = type(self)(self.reading, self.wording)
        data._extensions[0] = kind._replace(shape=first)
        return data.read(fields["data"])

    def _walk(self, chunk: Any) -> Struct | Tensor:
        """After a fault it goes on with the rows before, so that the first faulty row is named."""
        rows, depth, per_row = len(chunk), 0, 1
        fault: BridgeError | None = None
        while True:
            if (at := self.first_null(chunk)) is not None:
                fault, chunk = self.wording.null(self._index(at, depth)), chunk[: at - at % per_row]
            level = self.open(chunk)
            while isinstance(level, Extension):
                self._extensions[depth], level = level, level.opened
            if isinstance(level, Tensor | Struct):
                break
            if isinstance(level, Decoded):
                chunk, self._is_decoded = level.chunk, True
            else:
                if depth == len(self._sizes):
                    self._sizes.append(int(level.lengths[0]) if len(level.lengths) else 0)
                size, count = self._sizes[depth], len(chunk)
                if np.count_nonzero(differs := level.lengths != size):
                    at = int(differs.argmax())
                    found = f"{level.lengths[at]} items"
                    fault = joining.ragged("column", self._index(at, depth), found, size)
                    count = at - at % per_row
                chunk, depth, per_row = level.items[: count * size], depth + 1, per_row * size
                self._is_decoded |= level.is_copy
                if len(chunk) != count * size:
                    raise InvalidTensorError(
                        "an Arrow array has fewer items than its lists need; build it again"
                    )
        if isinstance(level, Struct):
            if depth:
                raise DTypeError("DLPack has no dtype for lists of structs; convert each by itself")
        elif depth in self._extensions:  # its numbers may mean something else, such as a period
            raise self.wording.no_dtype(self._extensions[depth].name)
        if fault:
            raise fault
        self._rows += rows
        return level

    def _index(self, at: int, depth: int) -> Index:
        row, *inner = np.unravel_index(at, (at + 1, *self._sizes[:depth]))
        return self._rows + int(row), *map(int, inner)

    def _folded(self, size: int, kind: Extension | None) -> tuple[Sequence[int], Sequence[int]]:
        """The stored shape of a list of `size` items, and the stored axis of each logical one."""
        if kind is None or kind.name not in TENSOR_TYPES + _ANY_SHAPE:
            return (size,), (0,)
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            declared = json.loads(kind.metadata or "{}")
            declared = declared if isinstance(declared, dict) else {"shape": declared}  # Ray's
            shape = declared["shape"] if kind.shape is None else kind.shape
            axes = [*range(len(shape))]
            permutation = declared.get("permutation") or axes
            is_valid = all(type(n) is int and n >= 0 for n in (*shape, *permutation))
            if (
                is_valid
                and sorted(permutation) == axes
                and (math.prod(shape) == size or not self._rows)
            ):
                return shape, permutation
        raise InvalidTensorError(
            f"the metadata of {kind.name}, {kind.metadata!r:.100}, gives no shape for lists of "
            f"{size}; pass the column's storage"
        )


@contextlib.contextmanager
def reading_stream() -> Iterator[None]:
    try:
        yield
    except (BridgeError, MemoryError):
        raise
    except Exception as error:
        # Arrow's C interface passes on only the text of what a Python producer raised.
        if re.search(r"(^|Python exception: )KeyboardInterrupt\b", str(error), re.MULTILINE):
            raise KeyboardInterrupt from None
        raise BridgeError(f"the Arrow stream failed: {error}") from error
