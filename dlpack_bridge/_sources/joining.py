"""One tensor from the chunks of a column, a table's columns or a list's items."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model import casting, ranges
from dlpack_bridge._model.casting import Index
from dlpack_bridge._model.dtype import DType, from_numpy, to_numpy
from dlpack_bridge._model.errors import DeviceError, DTypeError, LayoutError
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.views import (
    Deferred,
    integers_of,
    materialised,
    meta_tensor,
    read_only,
    view,
)
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources.reading import Reading


def ragged(noun: str, index: Index, found: str, before: object) -> LayoutError:
    return LayoutError(
        f"the {noun} is ragged: it has {found} at index {index}, and {before} before, so row "
        f"{index[0]} is the first that differs; pad the rows, or convert each by itself"
    )


def inexact(value: int, index: Index, dtype: object) -> DTypeError:
    return DTypeError(
        f"the integer {value} at index {index} has no exact {dtype}, which the other values need; "
        "convert the integers by themselves, or let convert round it by passing dtype="
    )


def promoted(dtypes: set[DType]) -> DType:
    if len(dtypes) < 2:
        return next(iter(dtypes), DType("float64"))
    try:
        return from_numpy(np.result_type(*map(to_numpy, dtypes)))
    except TypeError:
        names = " and ".join(sorted(map(str, dtypes)))
        raise DTypeError(f"{names} have no common dtype; pass dtype= to convert") from None


def is_below(values: Any, digits: int) -> bool:
    """Whether the floats are so small that none can be a rounded integer."""
    least, most = np.fmin.reduce(values, None, initial=0), np.fmax.reduce(values, None, initial=0)
    return max(-float(least), float(most)) < 1 << digits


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
    if is_below(made, ranges.digits_of(narrow.dtype)):
        return
    if (differs := (given != made) & integers()).any():
        index = tuple(map(int, np.unravel_index(differs.argmax(), wide.shape)))
        raise inexact(int(given[index]), index, narrow.dtype)


def _has_integers(part: Tensor) -> bool:
    return ranges.is_integer(part.dtype) or integers_of(part) is not None


def _mask_of_integers(part: Tensor) -> Any:
    integers = integers_of(part)
    return np.broadcast_to(integers() if integers else ranges.is_integer(part.dtype), part.shape)


def _distinct(parts: Sequence[Tensor]) -> Iterable[Tensor]:
    return {id(part): part for part in parts}.values()


@lru_cache(maxsize=256)
def _casts(given: frozenset[DType], asked: DType | None) -> tuple[DType, set[DType], str | None]:
    """The dtype of a join, the integer dtypes that it must not round, and why it may be refused."""
    dtypes = {*map(casting.value_type, given)}
    # Each part is cast by itself, since a common dtype in between could lose what both ends hold.
    dtype = casting.value_type(asked) if asked else promoted(dtypes)
    for each in dtypes - {dtype}:
        casting.check_castable(each, dtype)
    if not asked and (rounded := {each for each in dtypes if ranges.may_round(each, dtype)}):
        return dtype, rounded, ranges.caution_of_integers(dtype)
    may_refuse = any(ranges.may_refuse(each, dtype) for each in dtypes - {dtype})
    return dtype, set(), ranges.caution(dtype) if may_refuse else None


def joined(
    parts: Sequence[Tensor],
    stored: Sequence[int],
    reading: Reading,
    reason: str,
    axes: Sequence[int] = (),
    *,
    may_share: bool = False,
    narrows: bool = False,
) -> Tensor:
    """The tensor that has the elements of `parts` in turn, with its axes in the order `axes`.

    `stored` is its shape before that. It is a view if it may be and can be, or else a meta tensor.
    """
    parts, shape, strides = tuple(parts), stored, row_major(stored)
    is_permuted = [*axes] != sorted(axes)
    if is_permuted:
        shape, strides = [stored[axis] for axis in axes], tuple([strides[axis] for axis in axes])
    if may_share and _native.lie_end_to_end(parts):
        return read_only(parts[0], parts, (shape, strides))
    unlike = _distinct(_native.unlike_parts(parts))
    for part in unlike:
        if not part._on_host:
            raise DeviceError(
                f"only host memory is stacked, and an item is on {part.device}; "
                "stack them in their own framework"
            )
        if part.dtype.lanes > 1:
            raise DTypeError(
                f"only single numbers are stacked, and an item has {part.dtype}; "
                "convert each by itself"
            )
    dtype, rounded, caution = _casts(frozenset([part.dtype for part in unlike]), reading.cast_dtype)

    def place(start: int, part: Tensor, index: Index) -> Index:
        at = start + sum(map(operator.mul, index, row_major(part.shape)))
        return tuple(at // stride % n for n, stride in zip(shape, strides, strict=True))

    def make() -> Tensor:
        result = _native.allocate(shape, strides, dtype, 0)
        filled: dict[int, Tensor] = {}  # a part that is repeated is read only once
        for part, start in _native.fill_parts(result, parts, bool(rounded)):
            room = view(result, geometry=(part.shape, None), shift=start * max(dtype.bits // 8, 1))
            if (first := filled.setdefault(id(part), room)) is not room:
                _native.copy_into(room, first)
                continue
            made, where = materialised(part, reading.load), partial(place, start, part)
            if casting.value_type(made.dtype) == dtype:
                _native.copy_into(room, made)
            else:
                casting.cast_into(room, made, where)
            if made.dtype in rounded:
                _check_exact(made, room, where)
        return result

    def integers() -> Any:
        mask = np.concatenate([*map(_mask_of_integers, parts)], axis=None).reshape(stored)
        return mask.transpose(axes) if is_permuted else mask

    is_mixed = not ranges.is_integer(dtype) and any(map(_has_integers, unlike))
    deferred = Deferred(
        reason,
        make,
        partial(_distinct, parts),
        caution,
        narrows,
        integers if is_mixed else None,
        pieces=() if is_permuted else parts,
    )
    return meta_tensor(shape, dtype, strides=strides, context=deferred)
