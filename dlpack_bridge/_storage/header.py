"""Parsing and checking a file's header. Nothing in it is trusted, and no tensor data is read."""

import functools
from collections.abc import Collection
from typing import Any, BinaryIO, NamedTuple

from dlpack_bridge._model.errors import BridgeError, InvalidTensorError
from dlpack_bridge._model.views import meta_tensor
from dlpack_bridge._storage.fields import (
    brief,
    fault_in,
    integers,
    json_object,
    parse_json,
    unexpected,
)
from dlpack_bridge._storage.format import (
    DTYPES,
    LENGTH_BYTES,
    MANIFEST,
    MAX_HEADER_BYTES,
    METADATA,
    Stored,
    TensorInfo,
)
from dlpack_bridge._storage.manifest import apply_manifest, parse_manifest

_OTHER_FORMATS: dict[bytes | tuple[bytes, ...], str] = {
    b"version ": "a Git LFS pointer (run git lfs pull)",
    b"PK\x03\x04": "a zip archive, as from torch.save or numpy.savez",
    b"\x93NUMPY": "a .npy file",
    b"GGUF": "a GGUF file",
    (b'{"', b"{\n", b"{\r"): "JSON (the name of an index must end in .json)",
}


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    data_start: int
    keys: Collection[str]  # of the entries; other readers take these for the tensors' names
    is_ours: bool = False  # whether `save` wrote it
    lost: Collection[str] = ()  # the keys of entries that no longer fit their manifest records


def _info_of(fields: dict[str, Any]) -> tuple[TensorInfo, int]:
    """An entry's layout and size in bytes."""
    code = fields.get("dtype")
    if not isinstance(code, str) or code not in DTYPES:
        raise unexpected("dtype", code, f"one of {', '.join(DTYPES)}")
    dtype, shape = DTYPES[code], integers(fields, "shape")
    meta = meta_tensor(shape, dtype)
    if meta.size * dtype.bits % 8:
        raise InvalidTensorError(f"shape {shape} of {code} does not fill a whole number of bytes")
    return TensorInfo(dtype, shape, meta.strides), meta.nbytes


@functools.lru_cache(maxsize=1024, typed=True)  # so that 1.0 and True do not pass for 1
def _cached_info(code: object, *shape: object) -> tuple[TensorInfo, int]:
    """Most models repeat a few shapes."""
    return _info_of({"dtype": code, "shape": list(shape)})


def _parse_entry(value: object) -> Stored:
    fields = value if type(value) is dict else json_object(value, "its entry")
    code, shape = fields.get("dtype"), fields.get("shape")
    try:
        info, nbytes = _cached_info(code, *shape) if type(shape) is list else _info_of(fields)
    except TypeError:  # it has no hash
        info, nbytes = _info_of(fields)
    offsets = integers(fields, "data_offsets")
    if len(offsets) != 2 or not 0 <= offsets[0] <= offsets[1]:
        raise unexpected("data_offsets", list(offsets), "[begin, end] with 0 <= begin <= end")
    begin, end = offsets
    if nbytes != end - begin:
        raise InvalidTensorError(
            f"shape {info.shape} of {code} needs {nbytes} bytes, but data_offsets "
            f"{list(offsets)} hold {end - begin}"
        )
    return tuple.__new__(Stored, (info, begin, end, None))  # twice as fast as the constructor


def _check_tiling(entries: dict[str, Stored], data_bytes: int) -> None:
    """The entries must cover the data exactly."""
    covered, previous = 0, ""
    for begin, end, key in sorted([(item.begin, item.end, key) for key, item in entries.items()]):
        if begin < covered:
            raise fault_in(key, f"its bytes {begin} to {end} overlap {brief.repr(previous)}")
        if begin > covered:
            raise fault_in(key, f"it begins at byte {begin}, leaving a gap from byte {covered}")
        if end > data_bytes:
            raise fault_in(
                key, f"it ends at byte {end}, but the data has {data_bytes}: the file is truncated"
            )
        covered, previous = end, key
    if covered < data_bytes:
        last = f"the last tensor, {brief.repr(previous)}" if entries else "a header with no tensor"
        raise InvalidTensorError(f"{data_bytes - covered} stray bytes follow {last}")


def _read_text(file: BinaryIO, file_bytes: int) -> bytes:
    prefix = file.read(LENGTH_BYTES)
    if len(prefix) < LENGTH_BYTES:
        raise InvalidTensorError(
            f"the file is truncated: it has {len(prefix)} bytes, and the header's length alone "
            f"takes {LENGTH_BYTES}"
        )
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES:
        kind = next((kind for magic, kind in _OTHER_FORMATS.items() if prefix.startswith(magic)), 0)
        raise InvalidTensorError(
            f"the header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}; "
            + (f"this looks like {kind}" if kind else "the file is corrupt, or not safetensors")
        )
    if LENGTH_BYTES + length > file_bytes or len(text := file.read(length)) < length:
        raise InvalidTensorError(
            f"the file is truncated: it has {file_bytes} bytes, and the header ends at byte "
            f"{LENGTH_BYTES + length}"
        )
    return text


def read_header(file: BinaryIO, file_bytes: int) -> Header:
    """Every tensor of the result is dense, and lies within the file."""
    text = _read_text(file, file_bytes)
    fields = parse_json(text, "the header")
    listed = fields.pop(METADATA, None)
    metadata = {} if listed is None else json_object(listed, METADATA)
    for key, value in metadata.items():
        if not isinstance(value, str):
            raise unexpected(f"the metadata {brief.repr(key)}", value, "a string")
    tensors = {}
    for key, value in fields.items():
        try:
            tensors[key] = _parse_entry(value)
        except BridgeError as error:
            raise fault_in(key, error) from None
    data_start = LENGTH_BYTES + len(text)
    _check_tiling(tensors, file_bytes - data_start)
    if MANIFEST not in metadata:
        return Header(tensors, metadata, data_start, tensors.keys())
    manifest = parse_manifest(metadata.pop(MANIFEST))
    metadata = {key: value for key, value in metadata.items() if manifest.added.get(key) != value}
    described, lost = apply_manifest(manifest, tensors)
    return Header(described, metadata, data_start, tensors.keys(), True, lost)
