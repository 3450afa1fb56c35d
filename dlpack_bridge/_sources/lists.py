"""Python's numbers, and nested lists of numbers or tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model import casting, ranges
from dlpack_bridge._model.casting import Index
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError, LayoutError, located
from dlpack_bridge._model.views import Deferred, outline_of, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources.reading import Reading
from dlpack_bridge._sources.stacking import EXACT_IN_FLOATS, inexact, stacked

SEQUENCES = (list, tuple, range)
NUMBERS = (int, float, complex)
_SCALARS = (*NUMBERS, np.bool_, np.number)


def _is_scalar_type(cls: type) -> bool:
    return issubclass(cls, _SCALARS) and not issubclass(cls, np.timedelta64)


def _first_item(x: Any) -> tuple[list[int], Any]:
    """The shape along the first items, and the innermost of them.

    It limits the depth and the size, since a small list may hold itself or repeat its rows.
    """
    shape: list[int] = []
    while isinstance(x, SEQUENCES):
        if len(shape) == _native.DLB_MAX_NDIM:
            raise LayoutError(f"the list is nested more than {len(shape)} deep, or holds itself")
        shape.append(len(x))
        x = x[0] if x else 0
    if (count := math.prod(filter(None, shape))) > 2**32:
        raise LayoutError(f"a list may have up to 2**32 items, and this one has {count}")
    return shape, x


def _index(position: int, shape: Sequence[int]) -> Index:
    return casting.index_at(position, shape, range(len(shape)))


def read(x: Any, reading: Reading) -> Tensor:
    _first_item(x)  # for its limits, before the list is flattened
    reason = f"a Python {type(x).__name__} has no memory to share"
    shape: list[int] = []
    items, kinds = [x], {type(x)}
    while items and all(issubclass(kind, SEQUENCES) for kind in kinds):
        if len(lengths := set(map(len, items))) > 1:
            at = next(at for at, item in enumerate(items) if len(item) != len(items[0]))
            raise LayoutError(
                f"the list is ragged: it has {len(items[at])} items at index {_index(at, shape)}, "
                f"and {len(items[0])} before"
            )
        shape.append(lengths.pop())
        items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))
        kinds = set(map(type, items))
    if all(map(_is_scalar_type, kinds)):
        flat = _native.from_dlpack(_array_of(items, kinds, shape, reading.dtype))
        made = view(flat, geometry=(shape, None))
        return outline_of(shape, flat.dtype, context=Deferred(reason, lambda: made, narrows=True))
    if odd := {kind for kind in kinds if _is_null_type(kind) or issubclass(kind, str | bytes)}:
        at = next(at for at, item in enumerate(items) if type(item) in odd)
        found = f"the list has {items[at]!r:.40} at index {_index(at, shape)}"
        if _is_null_type(type(items[at])):
            raise BridgeError(f"{found}, and no tensor holds a null; put a value there")
        raise DTypeError(f"{found}, and a tensor holds only numbers")
    parts: list[Tensor] = []
    for at, row in enumerate(x):  # each is a source like any other
        try:
            if parts and isinstance(row, SEQUENCES) and _rank(row, reading) != parts[0].ndim:
                raise LayoutError(f"the list is ragged: item 0 has shape {parts[0].shape}")
            parts.append(reading.load(row))
        except (BridgeError, TypeError) as error:
            located(error, f"item {at}")
            raise
    return stacked(parts, parts[0].shape, reading, reason, narrows=True)


def _is_null_type(cls: type) -> bool:
    return cls.__name__ in ("NoneType", "NAType", "NaTType")


def _rank(x: Any, reading: Reading) -> int:
    """Known before a row is read, so that one that leads back to its list is never entered."""
    shape, first = _first_item(x)
    return len(shape) + (0 if _is_scalar_type(type(first)) else reading.load(first).ndim)


def _array_of(items: Any, kinds: set[type], shape: Sequence[int], dtype: DType | None) -> Any:
    """As NumPy would make it, unless that changes an integer."""
    array = np.array(items)
    if array.dtype.kind != "O":
        if array.dtype.kind not in "fc" or not any(issubclass(k, int | np.integer) for k in kinds):
            return array
        large = np.flatnonzero(np.abs(array.real) >= EXACT_IN_FLOATS).tolist()
        integers = (at for at in large if isinstance(items[at], int | np.integer))
        rounded = next((at for at in integers if int(items[at]) != int(array[at].real)), None)
        if rounded is None:
            return array
        if dtype is None:
            raise inexact(int(items[rounded]), _index(rounded, shape), array.dtype)
    return _item_by_item(items, shape, dtype)


def _item_by_item(items: Any, shape: Sequence[int], dtype: DType | None) -> Any:
    """In the widest dtype of the kind that the call asks for."""
    if dtype is None:
        at = next(
            at for at, n in enumerate(items) if isinstance(n, int) and not -(2**63) <= n < 2**64
        )
        raise ranges.misfit(items[at], _index(at, shape), DType("int64"))
    dtype = casting.value_type(dtype)
    has_complex = any(isinstance(item, complex | np.complexfloating) for item in items)
    casting.check_castable(DType("complex128" if has_complex else "float64"), dtype)
    is_whole = ranges.is_integer(dtype)
    if is_whole:
        widest = "uint64" if dtype == "uint64" else "int64"
    else:
        widest = "complex128" if has_complex else "float64"
    array, takes = np.empty(len(items), widest), ranges.range_of(dtype) if is_whole else None
    for at, item in enumerate(items):
        try:
            value = int(item) if is_whole else item
            if takes and not takes.least <= value <= takes.most:
                raise OverflowError
            array[at] = value
        except (OverflowError, ValueError):
            raise ranges.misfit(item, _index(at, shape), dtype) from None
    return array
