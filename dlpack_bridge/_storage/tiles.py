"""Moving a tensor between its strides in memory and the order of its bytes in a file.

It passes through a small buffer, one tile at a time. Whole rows would be simpler, but a few long
rows of a transposed tensor use only a few bytes of each cache line that they touch. So a tile is
first made wide enough along the innermost axes in memory, and then long along those in the file.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

from dlpack_bridge import _native
from dlpack_bridge._model.casting import Index, cast_into
from dlpack_bridge._model.host_copy import copy_on_host, row_major_copy
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.views import span_of, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._storage.files import File, runs_of
from dlpack_bridge._storage.format import TensorInfo

_TILE_BITS = 8 * 2 * 1024 * 1024  # a smaller tile has shorter runs, which are slow to write
_WIDTH_BITS = 8 * 64  # a cache line
OTHER_LAYOUT = "it is stored in another layout or encoding"


def _tile_shape(tensor: Tensor, stored_bits: int) -> list[int]:
    shape, strides, bits = tensor.shape, tensor.strides, _native.element_bits(tensor.dtype)
    # No tile may start inside a byte, in memory or in the file. Doubling keeps that so.
    tile = [
        min(extent, 8 // math.gcd(8, stride * bits, stored_stride * stored_bits))
        for extent, stride, stored_stride in zip(shape, strides, row_major(shape), strict=True)
    ]

    def grow(axes: Iterable[int], size: int) -> None:
        for axis in axes:
            while tile[axis] < shape[axis] and math.prod(tile) < size:
                tile[axis] = min(2 * tile[axis], shape[axis])

    moving = [axis for axis, stride in enumerate(strides) if stride]
    grow(sorted(moving, key=lambda axis: abs(strides[axis])), _WIDTH_BITS // bits)
    grow(reversed(range(len(shape))), _TILE_BITS // max(bits, stored_bits))
    return tile


def _offset(index: Sequence[int], strides: Sequence[int], bits: int) -> int:
    return sum(map(operator.mul, index, strides)) * bits // 8


def _tiles(tensor: Tensor, stored_bits: int) -> Iterator[tuple[Tensor, Sequence[int], list[int]]]:
    """Each tile as a view, with its first index and the file offsets of its equally long runs.

    The tensor is stored row-major, and its rows must fill whole bytes there.
    """
    if tensor.size * stored_bits <= _TILE_BITS:
        yield tensor, [0] * tensor.ndim, [0]
        return
    shape, strides, bits = tensor.shape, tensor.strides, _native.element_bits(tensor.dtype)
    tile, stored_strides = _tile_shape(tensor, stored_bits), row_major(shape)
    # A run covers the innermost axis that is cut, and all the axes inside it.
    cut = max((axis for axis in range(len(shape)) if tile[axis] < shape[axis]), default=0)
    for corner in itertools.product(*map(range, [0] * len(shape), shape, tile)):
        extents = list(map(min, tile, map(operator.sub, shape, corner)))
        start = _offset(corner, stored_strides, stored_bits)
        runs = itertools.product(*map(range, extents[:cut]))
        yield (
            view(tensor, geometry=(extents, strides), shift=_offset(corner, strides, bits)),
            corner,
            [start + _offset(run, stored_strides, stored_bits) for run in runs],
        )


def stored_runs(tensor: Tensor, info: TensorInfo) -> Iterator[tuple[int, memoryview]]:
    """The bytes to store, as runs with their offsets. The last run ends the tensor's bytes.

    `info` gives their strides, and may pack the dtype. The tensor must not be empty.
    """
    tensor = _native.from_dlpack(tensor, device="cpu")
    bits = _native.element_bits(info.dtype)
    steps = zip(info.shape, tensor.strides, info.strides, strict=True)
    is_in_order = tensor.dtype == info.dtype and all(n == 1 or a == b for n, a, b in steps)
    # A last byte that is only partly this tensor's goes through a copy, which clears the rest.
    if is_in_order and tensor.size * bits % 8 == 0:
        yield 0, memoryview(span_of(tensor))
        return
    if tensor.size * bits > _TILE_BITS:
        order = _native.dim_order((info.shape, info.strides))
        axes = [axis for axis in order if info.shape[axis] > 1]
        shape, strides = [info.shape[at] for at in axes], [tensor.strides[at] for at in axes]
        if shape[-1] * bits % 8 == 0:  # otherwise runs would end inside bytes
            for part, _, offsets in _tiles(view(tensor, geometry=(shape, strides)), bits):
                rows = row_major_copy(part, info.dtype, OTHER_LAYOUT)
                yield from zip(offsets, runs_of(rows, len(offsets)), strict=True)
            return
    yield (
        0,
        memoryview(
            span_of(copy_on_host(tensor, info.strides, dtype=info.dtype, reason=OTHER_LAYOUT))
        ),
    )


def fill_from_file(tensor: Tensor, stored: TensorInfo, file: File, position: int) -> None:
    """Fill a dense tensor with the values at `position`, which are cast if their dtype differs."""
    order = _native.dim_order((stored.shape, stored.strides))
    geometry = [tensor.shape[axis] for axis in order], [tensor.strides[axis] for axis in order]
    bits = _native.element_bits(stored.dtype)
    for part, corner, offsets in _tiles(view(tensor, geometry=geometry), bits):
        rows = _native.allocate(part.shape, row_major(part.shape), stored.dtype, 0)
        file.read_into((rows,), tuple([position + offset for offset in offsets]))
        if part.dtype == stored.dtype:
            _native.copy_into(part, rows)
        else:
            _cast_tile(part, rows, functools.partial(_index_in_tensor, corner, order))
        del rows  # so that the next tile gets the same memory


def _index_in_tensor(corner: Sequence[int], order: Sequence[int], index: Index) -> Index:
    return tuple(corner[at] + index[at] for at in map(order.index, range(len(order))))


def _cast_tile(part: Tensor, rows: Tensor, place: Callable[[Index], Index]) -> None:
    if part.is_dense:
        cast_into(part, rows, place)
    else:
        cast_into(values := _native.allocate(rows.shape, rows.strides, part.dtype, 0), rows, place)
        _native.copy_into(part, values)
