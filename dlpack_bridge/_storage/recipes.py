"""How each tensor is stored, and where it lies in the file."""

import functools
import math
from typing import NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._model.dtype import DType, from_fields, spelled_out
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.views import meta_tensor
from dlpack_bridge._storage.format import (
    ALIGNMENT,
    DTYPES,
    FLOAT4_PAIR,
    Entry,
    TensorInfo,
    entry_for,
    is_in_row_order,
    nbytes_of,
)


class Recipe(NamedTuple):
    """How to store a tensor of some dtype and geometry. Cached, as most models repeat a few."""

    info: TensorInfo  # of the bytes that are written
    nbytes: int
    rank: tuple[int, int]  # tensors lie in the file by ascending rank
    faithful: bool  # see Entry
    needs_record: bool  # in the manifest, as the entry does not describe the bytes in full
    strides: tuple[int, ...] | None  # for `load` to restore, if the stored strides differ
    needs_no_copy: bool  # the tensor's memory can be written as it is
    entry: str  # the JSON fields but for the offsets


def _rank(dtype: DType, nbytes: int) -> tuple[int, int]:
    """Safetensors allows no gaps, so only the order of the tensors can align them.

    First come the sizes that keep the next tensor aligned in full. The rest follow by the width of
    their elements, which aligns each to those, and the largest takes the last aligned place.
    """
    if nbytes % ALIGNMENT == 0:
        return -ALIGNMENT, 0
    return -math.gcd(_native.element_bits(dtype), 8 * ALIGNMENT) // 8, -nbytes


def _recipe(
    info: TensorInfo,
    entry: Entry,
    *,
    needs_record: bool,
    strides: tuple[int, ...] | None = None,
    needs_no_copy: bool,
) -> Recipe:
    nbytes = nbytes_of(info)
    return Recipe(
        info,
        nbytes,
        _rank(info.dtype, nbytes),
        entry.faithful,
        needs_record,
        strides,
        needs_no_copy and entry.code != "F4",
        f'"dtype":"{entry.code}","shape":{list(entry.shape)}',
    )


@functools.lru_cache(maxsize=1024)
def exact_recipe(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Recipe:
    """`load` will give the same dtype, and the same strides if they are dense."""
    rows = TensorInfo(dtype, shape, row_major(shape))
    is_in_order = strides == rows.strides or is_in_row_order(shape, strides)
    if not is_in_order and _native.axis_not_dense((shape, strides)) is not None:
        strides = _native.canonical_strides(shape, _native.dim_order((shape, strides)))
    entry = entry_for(rows)
    if not entry.faithful:
        # No other reader knows the dtype, so reordering its bytes would help nobody.
        info = TensorInfo(dtype, shape, strides)
        return _recipe(info, entry_for(info), needs_record=True, needs_no_copy=False)
    is_plain = dtype == DTYPES[entry.code]
    return _recipe(
        rows,
        entry,
        needs_record=not is_plain,
        strides=None if strides == rows.strides else strides,
        needs_no_copy=is_plain and is_in_order,
    )


@functools.lru_cache(maxsize=1024)
def plain_recipe(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Recipe:
    """Row-major and packed, with a vector's lanes as a last axis. Raises if no entry holds it."""
    info = TensorInfo(DType(dtype, padded=False), shape, row_major(shape))
    lane = from_fields(dtype.code, dtype.bits, 1, False)
    values = meta_tensor((*shape, dtype.lanes) if dtype.lanes > 1 else shape, lane)
    # Pairs merge into the last axis instead, which is how PyTorch's reader expects them.
    are_pairs = bool(shape) and info.dtype == FLOAT4_PAIR
    entry = entry_for(info if are_pairs else TensorInfo(lane, values.shape, values.strides))
    if not entry.faithful:
        if lane == DTYPES["F4"]:
            fault = f"needs an even last extent for {lane}, and the shape is {values.shape}"
        else:
            fault = f"has no dtype that its readers take for {spelled_out(dtype)}"
        raise DTypeError(
            f'safetensors {fault}; cast the tensor, or leave out order="C" to store its raw bytes'
        )
    needs_no_copy = dtype == lane and is_in_row_order(shape, strides)
    return _recipe(info, entry, needs_record=are_pairs, needs_no_copy=needs_no_copy)


def widest(recipe: Recipe) -> Recipe:
    """The recipe with the longest possible strides as text, to reserve room in the header."""
    strides = (-(2**63),) * len(recipe.info.shape)
    return recipe._replace(info=recipe.info._replace(strides=strides), strides=strides)


def place(recipes: dict[str, Recipe]) -> dict[str, int]:
    """The offset at which each tensor begins, in file order."""
    offsets, end = {}, 0
    for name, recipe in sorted(recipes.items(), key=lambda item: item[1].rank):
        offsets[name] = end
        end += recipe.nbytes
    return offsets
