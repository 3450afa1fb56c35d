"""Python's numbers, and nested sequences of numbers or tensors. An object array is one too."""

import itertools
import math
from array import ArrayType
from collections import UserString
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model.casting import Index
from dlpack_bridge._model.errors import (
    BridgeError,
    DTypeError,
    LayoutError,
    NotATensorError,
    located,
)
from dlpack_bridge._model.views import Deferred, meta_tensor, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import numbers
from dlpack_bridge._sources.joining import joined, ragged
from dlpack_bridge._sources.reading import PROTOCOLS, Reading

SEQUENCES: tuple[type[Sequence[Any]], ...] = (list, tuple, range)
NUMBERS: tuple[type, ...] = (int, float, complex)
_SCALARS = (*NUMBERS, np.bool_, np.number)
_TEXT = (str, bytes, UserString)
_SHORT_ROW = 16  # items
_SHORT_RANGE = 128  # items; up to here it is quicker to read a range as a list


class Origin(NamedTuple):
    """What holds the objects. A column's arrays may be shared, and are narrowed only on request."""

    noun: str
    cure: str  # for an item that is no number


_LIST = Origin("list", "make a number of it")
ARRAY = Origin("array", "make numbers of them with astype")


def is_scalar(x: object) -> bool:
    return isinstance(x, _SCALARS) and not isinstance(x, np.timedelta64)


def is_null(x: object) -> bool:
    return type(x).__name__ in ("NoneType", "NAType", "NaTType")


def is_row(x: Any) -> bool:
    """Whether it is a sequence of objects, and so no text, buffer or tensor."""
    if isinstance(x, SEQUENCES):
        return True
    if type(x) is np.ndarray:
        return x.dtype.kind == "O" and x.ndim > 0
    if not isinstance(x, Sequence) or isinstance(x, (*_TEXT, bytearray, memoryview, ArrayType)):
        return False
    is_array = any(hasattr(x, name) for name in (*PROTOCOLS, "__array__"))
    return not is_array and _native.dispatch_entry(x).adapter is None


def _one_of_each(items: Any, key: Callable[[Any], object]) -> list[Any]:
    is_uniform = len(set(map(key, items))) < 2  # which is quicker to find
    return [*(items[:1] if is_uniform else dict(zip(map(key, items), items, strict=True)).values())]


def samples(items: Any) -> list[Any]:
    """One item of each class, and one NumPy array of each dtype."""
    found = _one_of_each(items, type)
    if np.ndarray in map(type, found):
        arrays = [x for x in items if type(x) is np.ndarray] if found[1:] else items
        found += _one_of_each(arrays, attrgetter("dtype"))
    return found


def _length(x: Any) -> int:
    """The length of a sequence. `len` overflows on a long range."""
    return (x[-1] - x[0]) // x.step + 1 if isinstance(x, range) and x else len(x)


def _first_item(x: Any) -> tuple[list[int], Any]:
    """The shape along the first items, and the innermost of them.

    It limits the depth and the size, since a small list may hold itself or repeat its rows.
    """
    shape: list[int] = []
    while is_row(x):
        if len(shape) == _native.DLB_MAX_NDIM:
            raise LayoutError(
                f"the list is nested more than {len(shape)} deep, or holds itself; flatten it"
            )
        shape.append(_length(x))
        x = x[0] if shape[-1] else 0
    if (count := math.prod(filter(None, shape))) > 2**32:
        raise LayoutError(
            f"a list may have up to 2**32 items, and this one has {count}; convert it in parts"
        )
    return shape, x


def _has_repeats(rows: Any, length: int) -> bool:
    if 0 < length <= _SHORT_ROW and not is_row(rows[0][0]):
        # A full search would cost as much as reading such rows. This finds `[row] * n`.
        return rows[0] is rows[-1]
    return len(set(map(id, rows))) < len(rows)


class _Level:
    """The items at one depth of a nested list. A row that is repeated gives its items only once."""

    def __init__(self, x: Any, reading: Reading, origin: Origin) -> None:
        self._x, self.reading, self.origin = x, reading, origin
        self.items: Any = [x]
        self.samples: Collection[Any] = [x]
        self.shape: list[int] = []
        # For each axis on which rows repeat, the number of each row among the distinct ones.
        self.repeats: dict[int, list[int]] = {}

    def row_length(self) -> int | None:
        """The length of each item, if all are rows."""
        if not (self.items and all(map(is_row, self.samples))):
            return None
        length: Callable[[Any], int] = _length if range in map(type, self.samples) else len
        first = length(self.items[0])
        if len(set(map(length, self.items))) > 1:
            at = next(at for at, item in enumerate(self.items) if length(item) != first)
            found = f"{length(self.items[at])} items"
            self.refuse(at, ragged(self.origin.noun, self.index(at), found, first))
        return first

    def refuse(self, position: int, error: Exception) -> NoReturn:
        """Raises `error` for an item, unless an earlier row has a fault that lies deeper."""
        if row := self.index(position)[0]:
            read(self._x[:row], self.reading, self.origin)
        raise error

    def descend(self, length: int) -> None:
        rows = self.items
        if len(rows) > 1 and _has_repeats(rows, length):
            distinct = {id(row): row for row in rows}
            positions = dict(zip(distinct, itertools.count()))
            self.repeats[len(self.shape)] = [positions[id(row)] for row in rows]
            rows = list(distinct.values())
        self.shape.append(length)
        is_bare = len(rows) == 1 and type(rows[0]) in SEQUENCES
        self.items = rows[0] if is_bare else list(itertools.chain.from_iterable(rows))
        if len(self.items) != len(rows) * length:
            raise LayoutError("a row gave other items than its length says; pass list(row)")
        self.samples = samples(self.items)

    def index(self, position: int) -> Index:
        """Where an item first appears in the whole list."""
        index = []
        for axis in reversed(range(len(self.shape))):
            position, at = divmod(position, self.shape[axis])
            index.append(at)
            if axis in self.repeats:
                position = self.repeats[axis].index(position)
        return tuple(reversed(index))

    def repeated(self, flat: Any) -> Any:
        """From an array with an element for each item, a flat one for the whole list."""
        for axis, positions in reversed(self.repeats.items()):
            if flat.size:
                flat = flat.reshape(-1, math.prod(self.shape[axis:]))[positions].ravel()
        return flat

    def integers(self) -> Any:
        """A mask of them, with the shape of the whole list."""
        mask = (isinstance(item, numbers.INTEGERS) for item in self.items)
        return self.repeated(np.fromiter(mask, bool, len(self.items))).reshape(self.shape)


def read(x: Any, reading: Reading, origin: Origin = _LIST) -> Tensor:
    """The meta tensor of its copy. The time grows with the list's own memory, and not its shape."""
    noun = f"a Python {type(x).__name__}" if origin is _LIST else f"this {origin.noun} of objects"
    reason = f"{noun} has no memory to share"
    if isinstance(x, range) and _length(x) <= _SHORT_RANGE:
        x = list(x)
    elif type(x) not in SEQUENCES and is_row(x):
        x = _listed(x)
    if plain := _native.read_numbers(x):
        made, is_mixed = plain
        integers = (lambda: _deepest(x, reading, origin).integers()) if is_mixed else None
        deferred = Deferred(reason, lambda: made, narrows=True, integers=integers, made=made)
        return meta_tensor(made.shape, made.dtype, context=deferred)
    _first_item(x)  # for its limits, before the list is flattened
    if isinstance(x, range):
        return numbers.read_range(x, reading, reason)
    level = _deepest(x, reading, origin)
    if all(map(is_scalar, level.samples)):
        return _read_numbers(level, reason)
    _refuse_nulls_and_text(level)
    if level.repeats or any(map(is_row, level.samples)):  # then each row is read by itself
        level = _Level(x, reading, origin)
        level.descend(len(x))
    return _read_tensors(level, reason)


def _listed(x: Any) -> Any:
    _first_item(x)  # for its limits
    if isinstance(x, np.ndarray):
        return x.tolist()
    # A column of Hugging Face datasets is far quicker to slice than to walk.
    return list(x[:] if str(type(x).__module__).startswith("datasets.") else x)


def _deepest(x: Any, reading: Reading, origin: Origin) -> _Level:
    """The first level that has anything but rows, or has a range that is too long to write out."""
    level = _Level(x, reading, origin)
    while (length := level.row_length()) is not None:
        if length > _SHORT_RANGE and range in map(type, level.samples):
            break
        level.descend(length)
    return level


def _refuse_nulls_and_text(level: _Level) -> None:
    noun, cure = level.origin
    is_column = noun == "column"  # pandas marks a missing row with NaN
    if not any(is_null(x) or isinstance(x, (*_TEXT, float)) for x in level.samples):
        return
    for at, item in enumerate(level.items):
        is_missing = is_null(item) or (is_column and isinstance(item, float) and math.isnan(item))
        if is_missing or isinstance(item, _TEXT):
            found = f"the {noun} has {item!r:.40} at index {level.index(at)}"
            null = BridgeError(
                f"{found}, and no tensor holds a null; put a value there, or drop that row"
            )
            text = DTypeError(f"{found}, and a tensor holds only numbers; {cure}")
            level.refuse(at, null if is_missing else text)


def _read_numbers(level: _Level, reason: str) -> Tensor:
    items, shape = level.items, level.shape
    flat = numbers.array_of(items, level.samples, level.index, level.reading.cast_dtype)

    def make() -> Tensor:
        return view(_native.from_dlpack(level.repeated(flat)), geometry=(shape, None))

    integers = level.integers if numbers.is_mixed(flat, level.samples) else None
    deferred = Deferred(reason, make, narrows=True, integers=integers)
    return meta_tensor(shape, _native.from_dlpack(flat).dtype, context=deferred)


def _read_tensors(level: _Level, reason: str) -> Tensor:
    """Each item is imported like any other source, and then they are stacked."""
    items, reading, has_rows = level.items, level.reading, any(map(is_row, level.samples))
    load, loaded = reading.load, dict[int, Tensor]()
    parts: list[Tensor] = []
    try:
        if not has_rows and len(set(map(id, items))) == len(items):
            parts.extend(map(load, items))  # after a failure it holds the items before
        for item in items[len(parts) :]:
            if id(item) not in loaded:
                if has_rows and parts and is_row(item) and _rank(item, reading) != parts[0].ndim:
                    break
                loaded[id(item)] = load(item)
            parts.append(loaded[id(item)])
    except (BridgeError, TypeError) as error:
        if isinstance(error, NotATensorError) and not is_row(items[len(parts)]):
            kind = type(error) if level.origin is _LIST else DTypeError
            error = kind(f"{error}; {level.origin.cure}")
        located(error, f"item {', '.join(map(str, level.index(len(parts))))}")
        level.refuse(len(parts), error)
    shape = parts[0].shape
    if len(parts) < len(items) or any(x.shape != shape for x in _native.unlike_parts(tuple(parts))):
        at = next((at for at, part in enumerate(parts) if part.shape != shape), len(parts))
        found = f"shape {parts[at].shape}" if at < len(parts) else "another rank"
        level.refuse(at, ragged(level.origin.noun, level.index(at), found, shape))
    is_column = level.origin.noun == "column"
    return joined(
        parts, (*level.shape, *shape), reading, reason, may_share=is_column, narrows=not is_column
    )


def _rank(x: Any, reading: Reading) -> int:
    """The rank, found without importing a row, as a row might contain its own list."""
    shape, first = _first_item(x)
    return len(shape) + (0 if is_scalar(first) else reading.load(first).ndim)
