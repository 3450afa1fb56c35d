"""Checked casts in host memory.

The engine casts the common dtypes. NumPy casts the others a block at a time, so that the checks hit
the cache.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model import ranges, rounding
from dlpack_bridge._model.dtype import DType, from_fields, to_numpy
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._model.layout import row_major, slabs
from dlpack_bridge._model.recoding import recode, recoded_shape
from dlpack_bridge._model.views import is_meta, view, without_repeats
from dlpack_bridge._native import Tensor

Array: TypeAlias = "np.ndarray[Any, Any]"
Index: TypeAlias = tuple[int, ...]

_BLOCK = 128 * 1024  # elements


@functools.lru_cache(maxsize=256)
def value_type(dtype: DType) -> DType:
    """The dtype with one value in each element: padded if it is sub-byte or a 4-bit pair."""
    if dtype.bits < 8 and dtype.lanes in (1, 8 // dtype.bits) and dtype.lanes <= 2:
        return from_fields(dtype.code, dtype.bits, 1, True)
    return dtype


def value_shape(tensor: Tensor) -> tuple[int, ...]:
    return recoded_shape(tensor, value_type(tensor.dtype))


def _as_values(tensor: Tensor) -> Tensor:
    if tensor.dtype.bits >= 8 or (dtype := value_type(tensor.dtype)) == tensor.dtype:
        return tensor
    return recode(tensor, dtype)


@functools.lru_cache(maxsize=1024)
def _check_numbers(source: DType, target: DType) -> None:
    for dtype in map(value_type, (source, target)):
        if dtype.lanes > 1 or str(dtype).startswith("opaque"):
            raise DTypeError(f"cannot cast {source} to {target}, as {dtype} is no single number")
        try:
            to_numpy(ranges.part_of(dtype))
        except DTypeError as error:
            raise DTypeError(
                f"NumPy does the cast of {source} to {target}, and {error}; "
                "or use the framework's own cast"
            ) from None


def check_castable(source: DType, target: DType, tensor: Tensor | None = None) -> None:
    """Raise for what the dtypes alone rule out. The message quotes a value of `tensor`."""
    _check_numbers(source, target)
    if ranges.is_complex(source) and not ranges.is_complex(target):
        raise DTypeError(
            f"a cast of {source} to {target} would drop the imaginary part{_example(tensor)}; "
            "pass the real part or the magnitude"
        )


def _example(tensor: Tensor | None) -> str:
    """Only the first block is searched, so that a refusal is quick whatever the shape."""
    if tensor is None or not tensor.size or not tensor._on_host or is_meta(tensor):
        return ""
    if tensor._flags & _native.TENSOR_PEEKED:
        return ""
    order = tuple(range(tensor.ndim))
    parts = next(_blocks(tensor, order))[1].view(to_numpy(ranges.part_of(tensor.dtype)))
    at = int(np.argmax(parts[1::2] != 0))
    value = complex(float(parts[2 * at]), float(parts[2 * at + 1]))
    return f" of the value {value} at index {index_at(at, tensor.shape, order)}"


def cast(
    tensor: Tensor, dtype: DType, strides: Sequence[int] | None = None, align: int = 0
) -> Tensor:
    """A private copy as `value_type(dtype)`. `strides` are dense, and count values."""
    tensor = _as_values(tensor)
    if strides is None:
        strides = _native.nearest_dense_strides(tensor)
    result = _native.allocate(tensor.shape, strides, value_type(dtype), align)
    cast_into(result, tensor)
    return result


def cast_into(
    result: Tensor, tensor: Tensor, place: Callable[[Index], Index] = lambda index: index
) -> None:
    """`result` is dense. `place` maps an index in `tensor` to the one that an error reports."""
    tensor = _as_values(tensor)
    if _engine_casts(tensor.dtype, result.dtype):
        index = _native.cast_into(result, tensor)
    else:
        flat, order = _flat(result), _native.dim_order((result.shape, result.strides))
        index = _cast_by_numpy(tensor, result.dtype, order, lambda at, n: flat[at : at + n])
    if index is not None:
        raise ranges.misfit(_value_at(tensor, index), place(index), result.dtype)


def check_values(tensor: Tensor, dtype: DType) -> None:
    """Raise as `cast` would, and keep nothing."""
    tensor, dtype = without_repeats(_as_values(tensor)), value_type(dtype)
    if _engine_casts(tensor.dtype, dtype):
        index = _native.find_misfit(tensor, dtype)
    else:
        scratch, order = _flat(_scratch(tensor, dtype)), tensor.layout.dim_order
        index = _cast_by_numpy(tensor, dtype, order, lambda at, n: scratch[:n])
    if index is not None:
        refuse_value(tensor, index, dtype)


def refuse_value(tensor: Tensor, index: Index, dtype: DType) -> NoReturn:
    raise ranges.misfit(_value_at(tensor, index), index, dtype)


def _value_at(tensor: Tensor, index: Index) -> object:
    """The element, as an error shows it."""
    offset = sum(at * stride for at, stride in zip(index, tensor.strides, strict=True))
    shift = offset * max(tensor.dtype.bits // 8, 1)
    element = _flat(view(tensor, geometry=((), ()), shift=shift))
    part = ranges.part_of(tensor.dtype)
    with np.errstate(all="ignore"):
        parts = element.view(to_numpy(part)).astype(ranges.compared_as(part))
    return str(parts[0]) if parts.size == 1 else complex(*parts.tolist())


_engine_casts = functools.lru_cache(maxsize=1024)(_native.can_cast)


def limits_for_engine(
    source: DType, target: DType, is_exact: bool
) -> tuple[int, int, int, bool] | None:
    """The fields of a `dlb_limits`, or None if every value fits.

    With `is_exact`, an integer fits a float only if it is too small to be rounded.
    """
    _check_numbers(source, target)
    if is_exact and ranges.may_round(source, target):
        most = 2 ** ranges.digits_of(target)
        return _bits_within(max(-most, int(ranges.range_of(source).least)), source), most, 0, False
    source = ranges.part_of(source)
    if (limits := ranges.limits_of(source, ranges.part_of(target))) is None:
        return None
    low, high = _bits_within(limits.low, source), _bits_within(limits.high, source)
    infinity = _bits_within(np.inf, source) if limits.infinity and limits.nan else 0
    return low, high, infinity, limits.only_bounds


def _bits_within(bound: Any, dtype: DType) -> int:
    """The bits of the last value of `dtype` on the way from zero to `bound`."""
    with np.errstate(all="ignore"):
        near = np.array(bound).astype(to_numpy(dtype))
    bits: int = near.view(f"u{near.itemsize}").item()
    is_past = abs(near.astype(ranges.compared_as(dtype)).item()) > abs(np.array(bound).item())
    return bits - 1 if is_past else bits


def _cast_by_numpy(
    tensor: Tensor, dtype: DType, order: Index, room: Callable[[int, int], Array]
) -> Index | None:
    """Cast each block into `room(start, count)`. Returns the first misfit's index in `order`."""
    caster = _caster(tensor.dtype, dtype)
    with np.errstate(all="ignore"):
        for start, block in _blocks(tensor, order):
            if (at := caster.first_misfit(block, room(start, block.size))) is not None:
                return index_at(start + at, tensor.shape, order)
    return None


def index_at(position: int, shape: Sequence[int], order: Sequence[int]) -> Index:
    """The index of the element at `position`, when the axes are walked in `order`."""
    index = [0] * len(shape)
    for axis in reversed(order):
        position, index[axis] = divmod(position, shape[axis])
    return tuple(index)


@functools.cache
def _raw_type(bits: int) -> DType:
    """A dtype of that width which NumPy has, to stand in for one that it may lack."""
    return DType("complex128" if bits == 128 else f"uint{max(bits, 8)}")


def _flat(dense: Tensor) -> Array:
    """The elements in memory order, as a flat array of `_raw_type`."""
    raw = _raw_type(dense.dtype.bits)
    return _native.to_ndarray(view(dense, geometry=((dense.size,), None), dtype=raw))


def _scratch(tensor: Tensor, dtype: DType) -> Tensor:
    return _native.allocate((min(tensor.size, _BLOCK),), (1,), dtype, 0)


@functools.lru_cache(maxsize=64)
def _reordered(shape: Index, strides: Index, order: Index) -> tuple[Index, Index] | None:
    """The shape and strides in `order`, without axes of extent 1. None if that is row-major."""
    axes = [axis for axis in order if shape[axis] > 1]
    shape, strides = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    return None if strides == row_major(shape) else (shape, strides)


def _blocks(tensor: Tensor, order: Index) -> Iterator[tuple[int, Array]]:
    """Flat runs of its elements, with the axes in `order`, each with the position of its start."""
    if not tensor.size:
        return
    if (geometry := _reordered(tensor.shape, tensor.strides, order)) is None:
        flat = _flat(tensor)
        for start in range(0, flat.size, _BLOCK):
            yield start, flat[start : start + _BLOCK]
        return
    scratch = _flat(room := _scratch(tensor, tensor.dtype))
    start, width = 0, scratch.itemsize
    for slab, offset in slabs(*geometry, _BLOCK):
        source = view(tensor, geometry=(slab, geometry[1][-len(slab) :]), shift=offset * width)
        _native.copy_into(view(room, geometry=(slab, None)), source)
        yield start, scratch[: (count := math.prod(slab))]
        start += count


class _Caster:
    """Casts blocks from one dtype to another. A complex number is cast as its two parts."""

    def __init__(self, source: DType, target: DType) -> None:
        self._parts, self._target_parts = (1 + ranges.is_complex(d) for d in (source, target))
        source, target = ranges.part_of(source), ranges.part_of(target)
        self._source, self._target = to_numpy(source), to_numpy(target)
        self._compared, self._limits = ranges.compared_as(source), ranges.limits_of(source, target)
        is_standard = self._source.isbuiltin == self._target.isbuiltin == 1
        self._is_direct = is_standard or self._source == self._compared
        self._nudged: Callable[[Array], Array] | None = None
        if rounding.numpy_rounds_twice(source, target):
            self._nudged = lambda values: rounding.nudged(values, source, target, np.where)

    def first_misfit(self, block: Array, room: Array) -> int | None:
        """Cast `block` into `room`. Returns the position of the first value that does not fit."""
        values, results = block.view(self._source), room.view(self._target)
        if self._target_parts > self._parts:
            room[...] = 0
            results = results[::2]
        if not self._is_direct:  # ml_dtypes has few casts between its own types
            values = values.astype(self._compared)
        np.copyto(results, self._nudged(values) if self._nudged else values, casting="unsafe")
        if self._limits is None:
            return None
        values = values.astype(self._compared, copy=False)
        if self._limits.surely_hold(np.minimum.reduce(values), np.maximum.reduce(values)):
            return None
        misfits = self._limits.misfits(values)
        at = int(misfits.argmax())
        return at // self._parts if misfits[at] else None


_caster = functools.cache(_Caster)
