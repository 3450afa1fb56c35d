"""Python's numbers and ranges as flat arrays, in which no integer has changed."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model import casting, ranges, rounding
from dlpack_bridge._model.casting import Index
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.views import Deferred, meta_tensor
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources.joining import inexact
from dlpack_bridge._sources.reading import Reading

INTEGERS = (int, np.integer)
_EXACT_IN_FLOATS = np.float64(2**53)  # NumPy promotes to a float that holds any integer below


def is_mixed(array: Any, samples: Collection[Any]) -> bool:
    """Whether it holds integers as floats."""
    return array.dtype.kind in "fc" and any(isinstance(x, INTEGERS) for x in samples)


def array_of(
    items: Any, samples: Collection[Any], index: Callable[[int], Index], dtype: DType | None
) -> Any:
    """As NumPy would make it, unless that changes an integer."""
    array = np.array(items)
    if array.dtype.kind != "O":
        if not is_mixed(array, samples):
            return array
        large = np.flatnonzero(np.abs(array.real) >= _EXACT_IN_FLOATS).tolist()
        integers = (at for at in large if isinstance(items[at], INTEGERS))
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
            if is_rounded_again and isinstance(item, INTEGERS):
                value = rounding.rounded_to_odd(int(item))
            if takes and not takes.least <= value <= takes.most:
                raise OverflowError
            array[at] = value
        except (OverflowError, ValueError):
            raise ranges.misfit(item, index(at), dtype) from None
    return array


def arange(numbers: range) -> Any:
    """As int64, which must hold them."""
    start, step = numbers.start, numbers.step
    # NumPy divides in floats to find the length, which is exact for a whole number of steps.
    return np.arange(start, start + len(numbers) * step, step, dtype=np.int64)


def read_range(x: range, reading: Reading, reason: str) -> Tensor:
    ends = x[0], x[-1]
    if all(-(2**63) <= end < 2**63 for end in ends):
        deferred = Deferred(reason, partial(arange, x), narrows=True)
        return meta_tensor((len(x),), DType("int64"), context=deferred)
    # The first and the last number of a range decide its dtype.
    of_ends = array_of(ends, ends, lambda at: (at * (len(x) - 1),), reading.cast_dtype)
    dtype = casting.value_type(reading.cast_dtype or DType(of_ends.dtype))

    def make() -> Tensor:
        flat = array_of(x, ends, lambda at: (at,), reading.cast_dtype)
        return casting.cast(_native.from_dlpack(flat), dtype)

    integers = None if ranges.is_integer(dtype) else lambda: True
    deferred = Deferred(reason, make, narrows=True, integers=integers)
    return meta_tensor((len(x),), dtype, context=deferred)
