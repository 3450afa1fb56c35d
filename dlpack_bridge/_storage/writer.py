"""`save`: checking its arguments, choosing each tensor's key, and writing the file."""

import errno
import functools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from typing import BinaryIO, Literal

from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._convert.execute import run
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.requirements import ON_HOST, READING
from dlpack_bridge._model.errors import located
from dlpack_bridge._model.views import is_meta
from dlpack_bridge._native import Tensor, import_part
from dlpack_bridge._storage.atomic import replacing
from dlpack_bridge._storage.format import (
    ALIGNMENT,
    DEFAULT_METADATA,
    LENGTH_BYTES,
    MANIFEST,
    MAX_HEADER_BYTES,
    METADATA,
    STORED_SUFFIX,
    VERSION,
    check_byte_order,
)
from dlpack_bridge._storage.recipes import Recipe, exact_recipe, place, plain_recipe, widest
from dlpack_bridge._storage.tiles import stored_runs

_WORTH_A_CHECK = 2**30  # a smaller file soon finds out by itself that it does not fit
_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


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


def _is_plain(order: object) -> bool:
    if order is None or (isinstance(order, str) and order == "C"):
        return order is not None
    raise (ValueError if isinstance(order, str | tuple | list) else TypeError)(
        f'order must be "C", for plain row-major tensors, or None, to keep each layout; '
        f"found {order!r:.80}"
    )


def _import_all(
    tensors: Mapping[str, object], plain: bool
) -> tuple[dict[str, Tensor], dict[str, Callable[[], Tensor]]]:
    """The tensors, and a function to copy each source that cannot be imported as it is.

    Such a source is a meta tensor until then. No capsule is consumed until
    every source has been accepted.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a mapping of names to tensors, found {type(tensors).__name__}")
    if plain and METADATA in tensors:
        raise ValueError(f"safetensors reserves the name {METADATA!r}; rename that tensor")
    imported, plans = {}, {}
    for name, x in tensors.items():
        if type(name) is not str or not name.isascii():
            _check_text(name, "a tensor's name")
        try:
            tensor = import_part(READING, x)
            if READING.find_mismatches(tensor):
                plans[name] = plan(tensor, READING)
            if not tensor._on_host:
                plan(tensor, ON_HOST)  # it is moved only when its turn comes
            if plain:
                plain_recipe(tensor.dtype, tensor.shape, tensor.strides)
        except Exception as error:
            located(error, f"tensor {name!r}")
            raise
        imported[name] = tensor
    deferred: dict[str, Callable[[], Tensor]] = {}
    for name, steps in plans.items():
        if is_meta(imported[name]):
            deferred[name] = functools.partial(run, steps, imported[name], READING)
        else:
            imported[name] = run(steps, imported[name], READING)
    return imported, deferred


def _claim(key: str, taken: set[str]) -> str:
    while key in taken:
        key += "_"
    taken.add(key)
    return key


def _manifest(
    records: Mapping[str, object], layouts: Mapping[str, object], added: Mapping[str, str]
) -> str:
    fields = {"tensors": records, "layouts": layouts, "fillers": [], "added": added}
    return _json({"version": VERSION, **fields})


_USUAL_MANIFEST = _manifest({}, {}, DEFAULT_METADATA)


def _header(
    recipes: dict[str, Recipe], offsets: dict[str, int], metadata: dict[str, str], length: int = 0
) -> bytes:
    """The entries keep the caller's order, in which `load` gives the tensors back."""
    taken, entries, records, layouts = {*recipes, METADATA}, [], {}, {}
    for name, recipe in recipes.items():
        begin = offsets[name]
        key = name if recipe.faithful and name != METADATA else _claim(name + STORED_SUFFIX, taken)
        end = begin + recipe.nbytes
        entries.append(f',{_json(key)}:{{{recipe.entry},"data_offsets":[{begin},{end}]}}')
        if recipe.needs_record or key != name:
            dtype, shape, strides = recipe.info
            records[key] = {
                "name": name,
                "dtype": str(dtype),
                "padded": dtype.padded,
                "shape": shape,
                "strides": strides,
            }
        if recipe.strides is not None:
            layouts[name] = {"shape": recipe.info.shape, "strides": recipe.strides}
    added = {key: value for key, value in DEFAULT_METADATA.items() if key not in metadata}
    is_usual = not records and not layouts and added == DEFAULT_METADATA
    manifest = _USUAL_MANIFEST if is_usual else _manifest(records, layouts, added)
    metadata = metadata | added | {MANIFEST: manifest}
    text = f'{{"{METADATA}":{_json(metadata)}{"".join(entries)}}}'.encode()
    text = text.ljust(length - LENGTH_BYTES)
    text += b" " * (-(LENGTH_BYTES + len(text)) % ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the header would be {len(text)} bytes, and the limit is {MAX_HEADER_BYTES}; "
            "use less metadata, or several files"
        )
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _check_room(path: str, tensors: Iterable[Tensor], nbytes: int) -> None:
    """A broadcast view of a few bytes may stand for terabytes, which would fill the disk in vain.

    Other saves are simply tried, as a file system that compresses holds more than it reports.
    """
    if nbytes < _WORTH_A_CHECK or all(x.nbytes <= x._span[1] - x._span[0] for x in tensors):
        return
    total, _, free = shutil.disk_usage(os.path.dirname(os.path.realpath(path)))
    if total and nbytes > free:  # some network file systems report no size at all
        raise OSError(
            errno.ENOSPC,
            f"The tensors need {nbytes} bytes, and {free} are free; a broadcast or overlapping "
            "view is stored in full, so save the tensor that it views",
        )


def _write_runs(file: BinaryIO, runs: Iterable[tuple[int, memoryview]]) -> None:
    position = 0
    for offset, data in runs:
        if offset != position:  # a seek flushes, so small tensors must not make one
            file.seek(offset - position, os.SEEK_CUR)
        position = offset + file.write(data)


@hidden_from_dynamo
def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, object],
    *,
    metadata: Mapping[str, str] | None = None,
    durable: bool = False,
    order: Literal["C"] | None = None,
) -> None:
    """Write named tensors, of any framework and device, to a safetensors file.

    Each is stored row-major under its own name, where any reader finds it. `load` restores the
    strides of a dense tensor, and gives any other the nearest dim order. A dtype that safetensors
    lacks is stored as raw bytes under another key.

    Parameters
    ----------
    path
        The file, which is replaced atomically.
    tensors
        Maps each name to anything that `from_dlpack` takes.
    metadata
        Strings by name, which `load_metadata` returns.
    durable
        Whether to wait until the file is on the disk.
    order
        "C" keeps no strides, and refuses a dtype that would be stored as raw bytes.

    Examples
    --------
    >>> save("weights.safetensors", {"w": numpy.ones((2, 3), order="F")})
    """
    check_byte_order()
    if isinstance(tensors, str | os.PathLike):
        raise TypeError('the path comes first, and then named tensors: save(path, {"name": x})')
    path, checked_metadata = os.fsdecode(path), _checked_metadata(metadata)
    plain = _is_plain(order)
    imported, deferred = _import_all(tensors, plain)
    recipe_for = plain_recipe if plain else exact_recipe
    recipes = {name: recipe_for(x.dtype, x.shape, x.strides) for name, x in imported.items()}
    offsets = place(recipes)
    # To save memory, each deferred copy is made just before it is written. Its strides are not
    # known until then, so the header leaves room for any, and is written again at the end.
    recipes.update({name: widest(recipes[name]) for name in deferred})
    header = _header(recipes, offsets, checked_metadata)
    with replacing(path, durable=durable) as file:
        _check_room(path, imported.values(), sum(recipe.nbytes for recipe in recipes.values()))
        file.write(header)
        for name in offsets:
            tensor, recipe = imported[name], recipes[name]
            if name in deferred:
                tensor = deferred[name]()
                recipe = recipes[name] = recipe_for(tensor.dtype, tensor.shape, tensor.strides)
            if recipe.needs_no_copy and tensor._on_host:
                file.write(tensor)
            elif recipe.nbytes:
                _write_runs(file, stored_runs(tensor, recipe.info))
        if deferred:
            file.seek(0)
            file.write(_header(recipes, offsets, checked_metadata, len(header)))
