"""Reading tensors of every dtype as NumPy numbers, and finding where two of them differ."""

import functools
from collections.abc import Iterator

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._comparison.tolerance import Array, Tolerance
from dlpack_bridge._model.dtype import DType, from_fields, to_numpy
from dlpack_bridge._model.host_copy import row_major_copy
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.recoding import recode
from dlpack_bridge._model.views import span_of, view
from dlpack_bridge._native import Tensor

_AS_THEY_ARE = {"float16", "float32", "float64", "complex64", "complex128"}
_CHUNK = 16 * 1024  # elements whose temporaries stay in the cache


def as_row_major(tensor: Tensor, dtype: DType | None = None) -> Tensor:
    if tensor._is_row_major and (dtype is None or dtype == tensor.dtype):
        return tensor
    return row_major_copy(tensor, dtype, "assert_close compares in row-major order")


def _is_pair(dtype: DType) -> bool:
    """PyTorch's way to hold 4-bit values."""
    return (dtype.bits, dtype.lanes, dtype.padded) == (4, 2, False)


@functools.lru_cache(maxsize=256)
def value_type(dtype: DType) -> DType:
    """The dtype, whichever way its sub-byte values are encoded."""
    return from_fields(dtype.code, dtype.bits, 1 if _is_pair(dtype) else dtype.lanes, False)


def as_scalars(tensor: Tensor) -> Tensor:
    """One value an element, in whole bytes. The lanes of a vector become a last axis."""
    dtype = tensor.dtype
    if dtype.lanes == 1 and dtype.bits >= 8:
        return tensor
    if dtype.lanes > 1 and not _is_pair(dtype):
        vectors = as_row_major(tensor, value_type(dtype))
        lane = from_fields(dtype.code, dtype.bits, 1, False)
        tensor = view(vectors, geometry=((*tensor.shape, dtype.lanes), None), dtype=lane)
    scalar = from_fields(dtype.code, dtype.bits, 1, dtype.bits < 8)
    return tensor if tensor.dtype == scalar else recode(tensor, scalar)


def memory_of(dense: Tensor) -> Array:
    """The elements as they lie in memory, flat and not yet decoded."""
    itemsize = _native.element_bits(dense.dtype) // 8
    memory: Array = _native.to_ndarray(span_of(dense))
    return memory.view(f"u{itemsize}" if itemsize <= 8 else "c16")


def _from_bfloat16(raw: Array) -> Array:
    return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def decode(raw: Array, dtype: DType) -> Array:
    """As NumPy's own types, exactly. Only floats of 8 bits or fewer need ml_dtypes."""
    name = str(dtype)
    if name in _AS_THEY_ARE:
        return raw.view(name)
    if name == "bool":
        return np.not_equal(raw, 0)
    if name == "bfloat16":
        return _from_bfloat16(raw)
    if name == "bcomplex32":
        return _from_bfloat16(raw).view(np.complex64)
    if name == "complex32":
        return raw.view(np.float16).astype(np.float32).view(np.complex64)
    if name.startswith(("int", "uint", "opaque")):
        integers = raw.view(f"i{raw.itemsize}") if name.startswith("int") else raw
        spare = 8 - dtype.bits
        return (integers << spare) >> spare if spare > 0 else integers
    value_bits: Array = raw & (2**dtype.bits - 1)
    return value_bits.view(to_numpy(dtype)).astype(np.float32)


def mismatches(
    actual: Tensor, expected: Tensor, tolerance: Tolerance
) -> Iterator[tuple[Array, Array, Array]]:
    """Runs of row-major positions that are not close, with the two values at each."""
    found, needed = memory_of(as_row_major(actual)), memory_of(as_row_major(expected))
    for start in range(0, actual.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        ours, theirs = decode(found[chunk], actual.dtype), decode(needed[chunk], expected.dtype)
        if (where := tolerance.misses(ours, theirs)).size:
            yield where + start, ours[where], theirs[where]


def indices_of(positions: Array, shape: tuple[int, ...]) -> Array:
    """One row of indices for each row-major position."""
    steps = np.array(row_major(shape), np.int64)
    return positions[:, None] // steps % np.array(shape, np.int64)


def values_at(dense: Tensor, indices: Array) -> Array:
    return decode(memory_of(dense)[indices @ np.array(dense.strides, np.int64)], dense.dtype)
