"""One tensor from a table's columns or a list's items, whose dtypes may differ."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model import casting, ranges
from dlpack_bridge._model.casting import Index
from dlpack_bridge._model.dtype import DType, from_numpy, to_numpy
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError, LayoutError, located
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.views import (
    READ_ONLY,
    Deferred,
    integers_of,
    is_meta,
    materialised,
    meta_tensor,
    view,
)
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources.reading import Reading

Value = TypeVar("Value")

EXACT_IN_FLOATS = 2**53  # NumPy promotes to a float that holds any integer, up to this


def inexact(value: int, index: Index, dtype: object) -> DTypeError:
    return DTypeError(
        f"the integer {value} at index {index} has no exact {dtype}, which the other values need; "
        "convert the integers by themselves, or let convert round it by passing dtype="
    )


def _promoted(dtypes: set[DType]) -> DType:
    if len(dtypes) < 2:
        return next(iter(dtypes), DType("float64"))
    try:
        return from_numpy(np.result_type(*map(to_numpy, dtypes)))
    except TypeError:
        names = " and ".join(sorted(map(str, dtypes)))
        raise DTypeError(f"{names} have no common dtype; pass dtype= to convert") from None


def _may_round(source: DType, common: DType) -> bool:
    if not ranges.is_integer(source) or ranges.is_integer(common):
        return False
    return source.bits == 64 or to_numpy(common).isbuiltin != 1


def _check_exact(source: Tensor, result: Tensor, place: Callable[[Index], Index]) -> None:
    given, made = _native.to_ndarray(source), _native.to_ndarray(result).real
    # The largest integer is rounded up to this, and a cast back may saturate and hide that.
    beyond = 2.0 ** (source.dtype.bits - (given.dtype.kind != "u"))
    with np.errstate(invalid="ignore"):
        differs = (made.astype(given.dtype) != given) | (made >= beyond)
    if differs.any():
        index = tuple(map(int, np.unravel_index(differs.argmax(), source.shape)))
        raise inexact(int(given[index]), place(index), result.dtype)


def check_narrowed(wide: Tensor, narrow: Tensor, integers: Callable[[], Any]) -> None:
    """Raise if a value that came as an integer has been rounded. `integers` gives their mask."""
    given, made = _native.to_ndarray(wide).real, _native.to_ndarray(narrow).real
    exact = 2 ** ranges.range_of(ranges.part_of(narrow.dtype)).digits
    if not made.size or (-exact < made.min() and made.max() < exact):
        return
    if (differs := (given != made) & integers()).any():
        index = tuple(map(int, np.unravel_index(differs.argmax(), wide.shape)))
        raise inexact(int(given[index]), index, narrow.dtype)


def _has_integers(part: Tensor) -> bool:
    return ranges.is_integer(part.dtype) or integers_of(part) is not None


def _mask_of_integers(parts: Sequence[Tensor], shape: Index) -> Any:
    mask = np.empty((len(parts), *shape), bool)
    for number, part in enumerate(parts):
        integers = integers_of(part)
        mask[number] = integers() if integers else ranges.is_integer(part.dtype)
    return mask


def _distinct(parts: Sequence[Tensor]) -> Iterable[Tensor]:
    return {id(part): part for part in parts}.values()


def stacked(
    parts: Sequence[Tensor],
    shape: Index,
    reading: Reading,
    reason: str,
    *,
    as_columns: bool = False,
    narrows: bool = False,
) -> Tensor:
    """The meta tensor of `parts`, which each have `shape`, along a new first axis or as columns."""
    parts = tuple(parts)
    unlike = _distinct(_native.unlike_parts(parts))
    for part in unlike:
        if not part._on_host:
            raise DeviceError(f"only host memory is stacked, and an item is on {part.device}")
        if part.shape != shape:
            raise LayoutError(
                f"the list is ragged: it has items of shapes {shape} and {part.shape}"
            )
        if part.dtype.lanes > 1:
            raise DTypeError(f"only single numbers are stacked, and an item has {part.dtype}")
    dtypes = {casting.value_type(part.dtype) for part in unlike}
    # Each part is cast by itself, since a common dtype in between could lose what both ends hold.
    dtype = casting.value_type(reading.dtype) if reading.dtype else _promoted(dtypes)
    for each in dtypes - {dtype}:
        casting.check_castable(each, dtype)
    rounded = set() if reading.dtype else {each for each in dtypes if _may_round(each, dtype)}
    whole, count = (len(parts), *shape), math.prod(shape)
    strides = row_major(whole)

    def place(number: int, index: Index) -> Index:
        return (*index, number) if as_columns else (number, *index)

    def make() -> Tensor:
        result = _native.allocate(whole, strides, dtype, 0)
        filled: dict[int, Tensor] = {}  # a part that is repeated is read only once
        for number in _native.fill_rows(result, parts, not rounded):
            part, shift = parts[number], number * count * max(dtype.bits // 8, 1)
            room = view(result, geometry=(shape, None), shift=shift)
            if (first := filled.setdefault(id(part), room)) is not room:
                _native.copy_into(room, first)
                continue
            part, where = materialised(part, reading.load), partial(place, number)
            if casting.value_type(part.dtype) == dtype:
                _native.copy_into(room, part)
            else:
                casting.cast_into(room, part, where)
            if part.dtype in rounded:
                _check_exact(part, room, where)
        return view(result, geometry=(whole[::-1], strides[::-1])) if as_columns else result

    def integers() -> Any:
        mask = _mask_of_integers(parts, shape)
        return mask.T if as_columns else mask

    caution = None
    if rounded:
        caution = ranges.caution_of_integers(dtype)
    elif any(each != dtype and ranges.may_refuse(each, dtype) for each in dtypes):
        caution = ranges.caution(dtype)
    is_mixed = not ranges.is_integer(dtype) and any(map(_has_integers, unlike))
    deferred = Deferred(
        reason, make, lambda: _distinct(parts), caution, narrows, integers if is_mixed else None
    )
    if as_columns:
        return meta_tensor(whole[::-1], dtype, strides=strides[::-1], context=deferred)
    return meta_tensor(whole, dtype, context=deferred)


def table_of(
    columns: Sequence[Tensor], names: Sequence[object], rows: int, reading: Reading
) -> Tensor:
    """A matrix: a view if the columns lie end to end, as they do in a frame made from one."""
    for name, column in zip(names, columns, strict=True):
        if column.ndim != 1:
            raise LayoutError(f"column {name!r} holds lists or tensors; convert it by itself")
    if not columns or not _lie_end_to_end(columns):
        reason = f"its {len(columns)} columns lie apart, or differ in dtype"
        return stacked(columns, (rows,), reading, reason, as_columns=True)
    first, shape = columns[0], (rows, len(columns))
    strides, owner = (first.strides[0], rows), tuple(columns)
    return _native.from_fields(
        first.data_ptr, 0, shape, strides, first.dtype, first.device, READ_ONLY, owner, None
    )


def _lie_end_to_end(columns: Sequence[Tensor]) -> bool:
    first = columns[0]
    return all(
        not is_meta(column)
        and not column.is_copy
        and column.dtype == first.dtype
        and (len(columns) == 1 or column.strides == (1,))
        and column.data_ptr == first.data_ptr + number * first.nbytes
        for number, column in enumerate(columns)
    )


def in_column(name: object, read: Callable[..., Value], *arguments: object) -> Value:
    try:
        return read(*arguments)
    except BridgeError as error:
        located(error, f"column {name!r}")
        raise
