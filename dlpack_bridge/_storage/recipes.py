"""How each tensor is stored, and where it lies in the file."""

import functools
import math
from typing import NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._model.dtype import DType, from_fields, spelled_out
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.views import outline_of
from dlpack_bridge._storage.format import (
    ALIGNMENT,
    DTYPES,
    FLOAT4_PAIR,
    SMALL_BYTES,
    Entry,
    Form,
    entry_for,
    nbytes_of,
)


class Recipe(NamedTuple):
    """All that follows from a tensor's dtype and geometry. Most models repeat just a few."""

    form: Form  # of the bytes that are written
    nbytes: int
    rank: int  # tensors lie in the file by ascending rank
    alignment: int
    faithful: bool
    needs_record: bool
    is_its_own_buffer: bool
    entry: str  # the JSON fields but for the offsets


def _rank_by_size(nbytes: int) -> int:
    """In this order each tensor is aligned to its elements with no gap, as other readers need."""
    return ALIGNMENT - math.gcd(nbytes, ALIGNMENT)


def _recipe(form: Form, entry: Entry, *, needs_record: bool, is_its_own_buffer: bool) -> Recipe:
    nbytes = nbytes_of(form)
    # First the sizes that keep the next tensor aligned, so that filler is seldom needed.
    if nbytes > SMALL_BYTES:
        rank, alignment = int(nbytes % ALIGNMENT > 0), ALIGNMENT
    else:
        rank, alignment = _rank_by_size(nbytes), DTYPES[entry.code].bits // 8 or 1
    return Recipe(
        form,
        nbytes,
        rank,
        alignment,
        entry.faithful,
        needs_record,
        is_its_own_buffer and entry.code != "F4",
        f'"dtype":"{entry.code}","shape":{list(entry.shape)}',
    )


@functools.lru_cache(maxsize=1024)
def exact_recipe(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Recipe:
    """It keeps the dtype, and the strides if they are dense."""
    is_row_major = strides == row_major(shape)
    is_dense = is_row_major or _native.axis_not_dense((shape, strides)) is None
    if not is_dense:
        strides = _native.canonical_strides(shape, _native.dim_order((shape, strides)))
        is_row_major = strides == row_major(shape)
    entry = entry_for(form := Form(dtype, shape, strides))
    is_plain = entry.faithful and dtype == DTYPES[entry.code]
    return _recipe(
        form,
        entry,
        needs_record=not (is_plain and is_row_major),
        is_its_own_buffer=is_plain and is_dense,
    )


@functools.lru_cache(maxsize=1024)
def plain_recipe(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Recipe:
    """Row-major and packed, with a vector's lanes as a last axis. Raises if no entry holds it."""
    form = Form(DType(dtype, padded=False), shape, row_major(shape))
    lane = from_fields(dtype.code, dtype.bits, 1, False)
    values = outline_of((*shape, dtype.lanes) if dtype.lanes > 1 else shape, lane)
    # Pairs merge into the last axis instead, which is how PyTorch's reader expects them.
    are_pairs = bool(shape) and form.dtype == FLOAT4_PAIR
    entry = entry_for(form if are_pairs else Form(lane, values.shape, values.strides))
    if not entry.faithful:
        if lane == DTYPES["F4"]:
            fault = f"needs an even last extent for {lane}, and the shape is {values.shape}"
        else:
            fault = f"has no dtype that its readers take for {spelled_out(dtype)}"
        raise DTypeError(
            f'safetensors {fault}; cast the tensor, or leave out order="C" to store its raw bytes'
        )
    is_row_major = _native.matches_dim_order((shape, strides), range(len(shape)))
    return _recipe(
        form, entry, needs_record=are_pairs, is_its_own_buffer=is_row_major and dtype == lane
    )


def place(recipes: dict[str, Recipe], *, with_filler: bool) -> dict[str, tuple[int, int]]:
    """In file order: the bytes of filler before each tensor, and the offset where it begins."""
    places, end = {}, 0
    for name, recipe in sorted(recipes.items(), key=lambda item: item[1].rank):
        gap = -end % recipe.alignment
        if gap and not with_filler:
            return _place_without_gaps(recipes)
        places[name] = gap, end + gap
        end += gap + recipe.nbytes
    return places


def _place_without_gaps(recipes: dict[str, Recipe]) -> dict[str, tuple[int, int]]:
    places, end = {}, 0
    for name, recipe in sorted(recipes.items(), key=lambda item: _rank_by_size(item[1].nbytes)):
        places[name] = 0, end
        end += recipe.nbytes
    return places
