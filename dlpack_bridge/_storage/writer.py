"""`save`: choosing each tensor's key and place, then streaming the bytes."""

import functools
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._exchange.execute import run
from dlpack_bridge._exchange.needs import READING
from dlpack_bridge._exchange.plan import plan
from dlpack_bridge._model.device import CPU
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import located
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.views import span_of, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._storage.atomic import replacing
from dlpack_bridge._storage.format import (
    ALIGNMENT,
    DTYPES,
    LENGTH_BYTES,
    MANIFEST,
    MAX_HEADER_BYTES,
    METADATA,
    SMALL_BYTES,
    VERSION,
    Form,
    check_byte_order,
    entry_for,
    nbytes_of,
)
from dlpack_bridge.devices._moves import plan_move

_SLAB_BYTES = 1024 * 1024  # small enough to be written while it is still in the cache
_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class _Recipe(NamedTuple):
    """All that follows from a tensor's dtype and geometry. Most models repeat just a few."""

    form: Form
    nbytes: int
    rank: int  # tensors lie in the file by ascending rank
    alignment: int
    faithful: bool
    needs_record: bool
    is_its_own_buffer: bool
    entry: str  # the JSON fields but for the offsets


def _check_text(text: object, role: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{role} must be a str, found {type(text).__name__} {text!r:.80}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{role} must be valid Unicode; {text!r:.80} has a surrogate") from None


def _checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must map str to str, found {type(metadata).__name__}")
    for key, value in metadata.items():
        _check_text(key, "a metadata key")
        _check_text(value, f"metadata[{key!r}]")
    if MANIFEST in metadata:
        raise ValueError(f"the metadata key {MANIFEST!r} is reserved for layouts; use another")
    return dict(metadata)


def _import_all(tensors: Mapping[str, object]) -> dict[str, Tensor]:
    """No capsule is consumed until every source has been accepted."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a mapping of names to tensors, found {type(tensors).__name__}")
    imported, plans = {}, {}
    for name, x in tensors.items():
        if type(name) is not str or not name.isascii():
            _check_text(name, "a tensor's name")
        try:
            tensor = READING.import_source(x)
            if READING.examine(tensor):
                plans[name] = plan(tensor, READING)
            if not tensor._on_host:
                plan_move(tensor, CPU, READING.request)  # it is moved only when its turn comes
        except Exception as error:
            located(error, f"tensor {name!r}")
            raise
        imported[name] = tensor
    return imported | {name: run(steps, imported[name], READING) for name, steps in plans.items()}


@functools.lru_cache(maxsize=1024)
def _recipe(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> _Recipe:
    is_row_major = strides == row_major(shape)
    is_dense = is_row_major or _native.axis_not_dense((shape, strides)) is None
    if not is_dense:
        strides = _native.canonical_strides(shape, _native.dim_order((shape, strides)))
        is_row_major = strides == row_major(shape)
    form = Form(dtype, shape, strides)
    (code, stored_shape, faithful), nbytes = entry_for(form), nbytes_of(form)
    stored_dtype = DTYPES[code]
    # First the sizes that keep the next tensor aligned, so that filler is seldom needed. A small
    # tensor is aligned only to its elements, which other readers count on.
    if nbytes > SMALL_BYTES:
        rank, alignment = int(nbytes % ALIGNMENT > 0), ALIGNMENT
    else:
        rank, alignment = ALIGNMENT - math.gcd(nbytes, ALIGNMENT), stored_dtype.bits // 8 or 1
    is_plain = faithful and dtype == stored_dtype
    return _Recipe(
        form,
        nbytes,
        rank,
        alignment,
        faithful,
        not (is_plain and is_row_major),
        is_plain and is_dense and code != "F4",
        f'"dtype":"{code}","shape":{list(stored_shape)}',
    )


def _place(recipes: dict[str, _Recipe]) -> dict[str, tuple[int, int]]:
    """In file order: the bytes of filler before each tensor, and the offset where it begins."""
    places, end = {}, 0
    for name, recipe in sorted(recipes.items(), key=lambda item: item[1].rank):
        gap = -end % recipe.alignment
        places[name] = gap, end + gap
        end += gap + recipe.nbytes
    return places


def _claim(key: str, taken: set[str]) -> str:
    while key in taken:
        key += "_"
    taken.add(key)
    return key


def _manifest(records: Mapping[str, object], fillers: list[str]) -> str:
    return _json({"version": VERSION, "tensors": records, "fillers": fillers})


_EMPTY_MANIFEST = _manifest({}, [])


def _header(
    recipes: dict[str, _Recipe], places: dict[str, tuple[int, int]], metadata: dict[str, str]
) -> bytes:
    """The entries keep the caller's order, in which `load` gives the tensors back."""
    taken, entries, records, fillers = {*recipes, METADATA}, [], {}, []
    for name, recipe in recipes.items():
        gap, begin = places[name]
        key = name if recipe.faithful and name != METADATA else _claim(f"{name}::stored", taken)
        end = begin + recipe.nbytes
        entries.append(f',{_json(key)}:{{{recipe.entry},"data_offsets":[{begin},{end}]}}')
        if recipe.needs_record or key != name:
            dtype, shape, strides = recipe.form
            records[key] = {
                "name": name,
                "dtype": str(dtype),
                "padded": dtype.padded,
                "shape": shape,
                "strides": strides,
            }
        if gap:
            fillers.append(key := _claim(f"{name}::filler", taken))
            filler = {"dtype": "U8", "shape": [gap], "data_offsets": [begin - gap, begin]}
            entries.append(f",{_json(key)}:{_json(filler)}")
    manifest = _manifest(records, fillers) if records or fillers else _EMPTY_MANIFEST
    text = f'{{"{METADATA}":{_json(metadata | {MANIFEST: manifest})}{"".join(entries)}}}'.encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the header would be {len(text)} bytes, and the limit is {MAX_HEADER_BYTES}; "
            "use less metadata, or several files"
        )
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _slabs(tensor: Tensor, order: list[int]) -> Iterator[Tensor]:
    """Views that are small enough to copy, and follow one another when stored in `order`."""
    if tensor.nbytes <= _SLAB_BYTES or not order:
        yield tensor
        return
    shape, strides, axis = list(tensor.shape), tensor.strides, order[0]
    extent, itemsize = shape[axis], tensor.nbytes // tensor.size
    count = max(1, _SLAB_BYTES // (tensor.nbytes // extent))
    for start in range(0, extent, count):
        shape[axis] = min(count, extent - start)
        part = view(tensor, geometry=(shape, strides), shift=start * strides[axis] * itemsize)
        yield from _slabs(part, order[1:])


def _stored_bytes(tensor: Tensor, form: Form) -> Iterator[Tensor]:
    tensor = _native.from_dlpack(tensor, device="cpu")
    bits = _native.element_bits(form.dtype)
    # A last byte that is only partly this tensor's goes through a copy, which clears the rest.
    if tensor.strides == form.strides and tensor.size * bits % 8 == 0:
        yield span_of(tensor)
    elif bits % 8:
        yield span_of(copy_on_host(tensor, form.strides))
    else:
        order = list(_native.dim_order((form.shape, form.strides)))
        for slab in _slabs(tensor, order):
            yield span_of(copy_on_host(slab, _native.canonical_strides(slab.shape, order)))


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, object],
    *,
    metadata: Mapping[str, str] | None = None,
    durable: bool = False,
) -> None:
    """Write named tensors, of any framework and device, to a safetensors file with their layouts.

    A dense tensor keeps its exact strides; any other is stored densely in the nearest dim order.
    The file is replaced atomically. `durable=True` also waits until it is on the disk.

    >>> save("weights.safetensors", {"w": numpy.ones((2, 3), order="F")})
    """
    check_byte_order()
    path, checked_metadata = os.fsdecode(path), _checked_metadata(metadata)
    imported = _import_all(tensors)
    recipes = {name: _recipe(x.dtype, x.shape, x.strides) for name, x in imported.items()}
    places = _place(recipes)
    header = _header(recipes, places, checked_metadata)
    with replacing(path, durable=durable) as file:
        file.write(header)
        for name, (gap, _) in places.items():
            tensor, recipe = imported[name], recipes[name]
            if gap:
                file.write(bytes(gap))
            if recipe.is_its_own_buffer and tensor._on_host:
                file.write(tensor)
            elif recipe.nbytes:
                file.writelines(_stored_bytes(tensor, recipe.form))
