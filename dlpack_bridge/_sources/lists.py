"""Python's numbers, and nested lists of numbers or tensors."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model import casting, ranges, rounding
from dlpack_bridge._model.casting import Index
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError, LayoutError, located
from dlpack_bridge._model.views import Deferred, meta_tensor, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources.reading import Reading
from dlpack_bridge._sources.stacking import EXACT_IN_FLOATS, inexact, stacked

SEQUENCES = (list, tuple, range)
NUMBERS = (int, float, complex)
_SCALARS = (*NUMBERS, np.bool_, np.number)
_INTEGERS = (int, np.integer)
_SHORT_ROW = 16  # items
_SHORT_RANGE = 128  # items; up to here it is quicker to read a range as a list


def _is_scalar_type(cls: type) -> bool:
    return issubclass(cls, _SCALARS) and not issubclass(cls, np.timedelta64)


def _length(x: Any) -> int:
    """The length of a sequence. `len` overflows on a long range."""
    return (x[-1] - x[0]) // x.step + 1 if isinstance(x, range) and x else len(x)


def _first_item(x: Any) -> tuple[list[int], Any]:
    """The shape along the first items, and the innermost of them.

    It limits the depth and the size, since a small list may hold itself or repeat its rows.
    """
    shape: list[int] = []
    while isinstance(x, SEQUENCES):
        if len(shape) == _native.DLB_MAX_NDIM:
            raise LayoutError(f"the list is nested more than {len(shape)} deep, or holds itself")
        shape.append(_length(x))
        x = x[0] if x else 0
    if (count := math.prod(filter(None, shape))) > 2**32:
        raise LayoutError(f"a list may have up to 2**32 items, and this one has {count}")
    return shape, x


def _has_repeats(rows: Any, length: int) -> bool:
    if 0 < length <= _SHORT_ROW and not isinstance(rows[0][0], SEQUENCES):
        # A full search would cost as much as reading such rows. This finds `[row] * n`.
        return len(rows) > 1 and rows[0] is rows[-1]
    return len(set(map(id, rows))) < len(rows)


class _Level:
    """The items at one depth of a nested list. A row that is repeated gives its items only once."""

    def __init__(self, x: object) -> None:
        self.items: Any = [x]
        self.kinds = {type(x)}
        self.shape: list[int] = []
        # For each axis on which rows repeat, the number of each row among the distinct ones.
        self._numbers: dict[int, list[int]] = {}

    def row_length(self) -> int | None:
        """The length of each item, if all are rows."""
        if not (self.items and all(issubclass(kind, SEQUENCES) for kind in self.kinds)):
            return None
        length: Callable[[Any], int] = _length if range in self.kinds else len
        first = length(self.items[0])
        if len(set(map(length, self.items))) > 1:
            at = next(at for at, item in enumerate(self.items) if length(item) != first)
            raise LayoutError(
                f"the list is ragged: it has {length(self.items[at])} items "
                f"at index {self.index(at)}, and {first} before"
            )
        return first

    def descend(self, length: int) -> None:
        rows = self.items
        if _has_repeats(rows, length):
            distinct = {id(row): row for row in rows}
            numbers = dict(zip(distinct, itertools.count()))
            self._numbers[len(self.shape)] = [numbers[id(row)] for row in rows]
            rows = list(distinct.values())
        self.shape.append(length)
        self.items = rows[0] if len(rows) == 1 else list(itertools.chain.from_iterable(rows))
        self.kinds = set(map(type, self.items))

    def index(self, position: int) -> Index:
        """Where an item first appears in the whole list."""
        index = []
        for axis in reversed(range(len(self.shape))):
            position, at = divmod(position, self.shape[axis])
            index.append(at)
            if axis in self._numbers:
                position = self._numbers[axis].index(position)
        return tuple(reversed(index))

    def repeated(self, flat: Any) -> Any:
        """From an array with an element for each item, a flat one for the whole list."""
        for axis, numbers in reversed(self._numbers.items()):
            if flat.size:
                flat = flat.reshape(-1, math.prod(self.shape[axis:]))[numbers].ravel()
        return flat

    def integers(self) -> Any:
        """A mask of them, with the shape of the whole list."""
        mask = (isinstance(item, _INTEGERS) for item in self.items)
        return self.repeated(np.fromiter(mask, bool, len(self.items))).reshape(self.shape)


def read(x: Any, reading: Reading) -> Tensor:
    """The meta tensor of its copy. The time grows with the list's own memory, and not its shape."""
    reason = f"a Python {type(x).__name__} has no memory to share"
    if isinstance(x, range) and _length(x) <= _SHORT_RANGE:
        x = list(x)
    if plain := _native.read_numbers(x):
        made, is_mixed = plain
        integers = partial(_mask_of_integers, x) if is_mixed else None
        deferred = Deferred(reason, lambda: made, narrows=True, integers=integers, made=made)
        return meta_tensor(made.shape, made.dtype, context=deferred)
    _first_item(x)  # for its limits, before the list is flattened
    if isinstance(x, range):
        return _read_range(x, reading, reason)
    level = _Level(x)
    while (length := level.row_length()) is not None:
        if range in level.kinds and length > _SHORT_RANGE:
            return _read_rows(x, reading, reason)
        level.descend(length)
    items, kinds = level.items, level.kinds
    if all(map(_is_scalar_type, kinds)):
        return _read_numbers(level, reading, reason)
    if odd := {kind for kind in kinds if _is_null_type(kind) or issubclass(kind, str | bytes)}:
        at = next(at for at, item in enumerate(items) if type(item) in odd)
        found = f"the list has {items[at]!r:.40} at index {level.index(at)}"
        if _is_null_type(type(items[at])):
            raise BridgeError(f"{found}, and no tensor holds a null; put a value there")
        raise DTypeError(f"{found}, and a tensor holds only numbers")
    return _read_rows(x, reading, reason)


def _mask_of_integers(x: Any) -> Any:
    level = _Level(x)
    while (length := level.row_length()) is not None:
        level.descend(length)
    return level.integers()


def _read_numbers(level: _Level, reading: Reading, reason: str) -> Tensor:
    items, shape = level.items, level.shape
    flat = _array_of(items, level.kinds, level.index, reading.dtype)

    def make() -> Tensor:
        return view(_native.from_dlpack(level.repeated(flat)), geometry=(shape, None))

    integers = level.integers if _is_mixed(flat, level.kinds) else None
    deferred = Deferred(reason, make, narrows=True, integers=integers)
    return meta_tensor(shape, _native.from_dlpack(flat).dtype, context=deferred)


def _read_rows(x: Any, reading: Reading, reason: str) -> Tensor:
    """For a list of tensors: each is imported like any other source, and then they are stacked."""
    rows = list(x)  # a subclass might make each row anew, and so use an id again
    loaded: dict[int, Tensor] = {}
    parts: list[Tensor] = []
    load, has_lists = reading.load, any(issubclass(cls, SEQUENCES) for cls in set(map(type, rows)))
    try:
        if not has_lists and len(set(map(id, rows))) == len(rows):
            parts.extend(map(load, rows))  # after a failure it holds the rows before
        for row in rows[len(parts) :]:
            key = id(row)
            if key not in loaded:
                is_list = has_lists and isinstance(row, SEQUENCES)
                if is_list and parts and _rank(row, reading) != parts[0].ndim:
                    raise LayoutError(f"the list is ragged: item 0 has shape {parts[0].shape}")
                loaded[key] = load(row)
            parts.append(loaded[key])
    except (BridgeError, TypeError) as error:
        located(error, f"item {len(parts)}")
        raise
    return stacked(parts, parts[0].shape, reading, reason, narrows=True)


def arange(numbers: range) -> Any:
    """As int64, which must hold them."""
    start, step = numbers.start, numbers.step
    # NumPy divides in floats to find the length, which is exact for a whole number of steps.
    return np.arange(start, start + len(numbers) * step, step, dtype=np.int64)


def _read_range(x: range, reading: Reading, reason: str) -> Tensor:
    ends = x[0], x[-1]
    if all(-(2**63) <= end < 2**63 for end in ends):
        deferred = Deferred(reason, partial(arange, x), narrows=True)
        return meta_tensor((len(x),), DType("int64"), context=deferred)
    # The first and the last number of a range decide its dtype.
    of_ends = _array_of(ends, {int}, lambda at: (at * (len(x) - 1),), reading.dtype)
    dtype = casting.value_type(reading.dtype or DType(of_ends.dtype))

    def make() -> Tensor:
        flat = _array_of(x, {int}, lambda at: (at,), reading.dtype)
        return casting.cast(_native.from_dlpack(flat), dtype)

    integers = None if ranges.is_integer(dtype) else lambda: True
    deferred = Deferred(reason, make, narrows=True, integers=integers)
    return meta_tensor((len(x),), dtype, context=deferred)


def _is_null_type(cls: type) -> bool:
    return cls.__name__ in ("NoneType", "NAType", "NaTType")


def _rank(x: Any, reading: Reading) -> int:
    """The rank, found without importing a row, as a row might contain its own list."""
    shape, first = _first_item(x)
    return len(shape) + (0 if _is_scalar_type(type(first)) else reading.load(first).ndim)


def _is_mixed(array: Any, kinds: set[type]) -> bool:
    """Whether it holds integers as floats."""
    return array.dtype.kind in "fc" and any(issubclass(kind, _INTEGERS) for kind in kinds)


def _array_of(
    items: Any, kinds: set[type], index: Callable[[int], Index], dtype: DType | None
) -> Any:
    """As NumPy would make it, unless that changes an integer."""
    array = np.array(items)
    if array.dtype.kind != "O":
        if not _is_mixed(array, kinds):
            return array
        large = np.flatnonzero(np.abs(array.real) >= EXACT_IN_FLOATS).tolist()
        integers = (at for at in large if isinstance(items[at], _INTEGERS))
        rounded = next((at for at in integers if int(items[at]) != int(array[at].real)), None)
        if rounded is None:
            return array
        if dtype is None:
            raise inexact(int(items[rounded]), index(rounded), array.dtype)
    return _item_by_item(items, index, dtype)


def _item_by_item(items: Any, index: Callable[[int], Index], dtype: DType | None) -> Any:
    """In the widest dtype of the kind that the call asks for."""
    if dtype is None:
        at = next(
            at for at, n in enumerate(items) if isinstance(n, int) and not -(2**63) <= n < 2**64
        )
        raise ranges.misfit(items[at], index(at), DType("int64"))
    dtype = casting.value_type(dtype)
    has_complex = any(isinstance(item, complex | np.complexfloating) for item in items)
    casting.check_castable(DType("complex128" if has_complex else "float64"), dtype)
    is_whole = ranges.is_integer(dtype)
    if is_whole:
        widest = "uint64" if dtype == "uint64" else "int64"
    else:
        widest = "complex128" if has_complex else "float64"
    array, takes = np.empty(len(items), widest), ranges.range_of(dtype) if is_whole else None
    is_rounded_again = not is_whole and ranges.part_of(dtype) != "float64"
    for at, item in enumerate(items):
        try:
            value = int(item) if is_whole else item
            if is_rounded_again and isinstance(item, _INTEGERS):
                value = rounding.rounded_to_odd(int(item))
            if takes and not takes.least <= value <= takes.most:
                raise OverflowError
            array[at] = value
        except (OverflowError, ValueError):
            raise ranges.misfit(item, index(at), dtype) from None
    return array
