"""Parsing and checking a file's header. Nothing in it is trusted, and no tensor data is read."""

import json
import math
import reprlib
import sys
from typing import Any, BinaryIO, NamedTuple

from dlpack_bridge._model.dtype import DType, spelled_out
from dlpack_bridge._model.errors import BridgeError, InvalidTensorError
from dlpack_bridge._model.layout import in_words, one_word
from dlpack_bridge._model.views import outline_of
from dlpack_bridge._storage.format import (
    DTYPES,
    LENGTH_BYTES,
    MANIFEST,
    MAX_HEADER_BYTES,
    METADATA,
    VERSION,
    Form,
    entry_for,
)

_OTHER_FORMATS = {
    b"version ": "a Git LFS pointer (run git lfs pull)",
    b"PK\x03\x04": "a zip archive, as from torch.save or numpy.savez",
    b"\x93NUMPY": "a .npy file",
    b"GGUF": "a GGUF file",
}
_MAX_FIELD_DEPTH = 125  # the ordinary reader allows 127 levels, and an entry is the second
_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlist, _brief.maxlevel = 200, 8, 2


class Stored(NamedTuple):
    """A tensor, and where it lies among the bytes that follow the header."""

    form: Form
    begin: int
    end: int


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    data_start: int
    is_ours: bool


def _fault(key: str, fault: object) -> InvalidTensorError:
    return InvalidTensorError(f"tensor {_brief.repr(key)}: {fault}")


def _unexpected(what: str, found: object, needed: str) -> InvalidTensorError:
    shown = "missing" if found is None else _brief.repr(found)
    return InvalidTensorError(f"{what} is {shown}; it must be {needed}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(key for key, _ in pairs if fields.pop(key, pairs) is pairs)
        raise ValueError(f"the key {_brief.repr(repeated)} appears twice")
    return fields


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON value")


def _parse_integer(text: str) -> int | float:
    """To the ordinary reader -0 is a float, and so no extent or offset."""
    return -0.0 if text == "-0" else int(text)


def _parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        text = text if isinstance(text, str) else text.decode()
        parsed = json.loads(
            text,
            object_pairs_hook=_without_repeats,
            parse_constant=_refuse_constant,
            parse_int=_parse_integer if "-0" in text else int,  # the hook is slow
        )
        if "\\ud" in text or "\\uD" in text:
            json.dumps(parsed, ensure_ascii=False).encode()  # fails on half a surrogate pair
    except (ValueError, RecursionError) as error:
        raise InvalidTensorError(f"{what} is not valid JSON: {error}") from None
    return _object(parsed, what)


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _unexpected(what, value, "a JSON object")
    return value


def _integers(fields: dict[str, Any], name: str) -> tuple[int, ...]:
    values = fields.get(name)
    if type(values) is list:
        for value in values:
            if type(value) is not int or not -(2**63) <= value < 2**63:
                break
        else:
            return tuple(values)
    raise _unexpected(name, values, "a list of 64-bit integers")


def _check_limits(name: str, value: object, depth: int = 0) -> None:
    """The ordinary reader's limits on JSON hold even in a field that both readers ignore."""
    if isinstance(value, dict | list):
        if depth == _MAX_FIELD_DEPTH:
            raise InvalidTensorError(f"{_brief.repr(name)} is nested over {depth} levels deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_limits(name, item, depth + 1)
    elif isinstance(value, int | float) and abs(value) > sys.float_info.max:
        raise InvalidTensorError(f"{_brief.repr(name)} holds a number too large for a float64")


def _parse_entry(value: object) -> Stored:
    fields = _object(value, "its entry")
    code = fields.get("dtype")
    if not isinstance(code, str) or code not in DTYPES:
        raise _unexpected("dtype", code, f"one of {', '.join(DTYPES)}")
    dtype, shape = DTYPES[code], _integers(fields, "shape")
    offsets = _integers(fields, "data_offsets")
    if len(offsets) != 2 or not 0 <= offsets[0] <= offsets[1]:
        raise _unexpected("data_offsets", list(offsets), "[begin, end] with 0 <= begin <= end")
    if len(fields) > 3:
        for name, field in fields.items():
            _check_limits(name, field)
    outline, (begin, end) = outline_of(shape, dtype), offsets
    if outline.nbytes != end - begin:
        raise InvalidTensorError(
            f"shape {shape} of {code} needs {outline.nbytes} bytes, but data_offsets "
            f"{list(offsets)} hold {end - begin}"
        )
    if math.prod(shape) * dtype.bits % 8:
        raise InvalidTensorError(f"shape {shape} of {code} does not fill a whole number of bytes")
    return Stored(Form(dtype, shape, outline.strides), begin, end)


def _check_tiling(entries: dict[str, Stored], data_bytes: int) -> None:
    """The entries must cover the data exactly."""
    covered, previous = 0, ""
    for begin, end, key in sorted((item.begin, item.end, key) for key, item in entries.items()):
        if begin < covered:
            raise _fault(key, f"its bytes {begin} to {end} overlap {_brief.repr(previous)}")
        if begin > covered:
            raise _fault(key, f"it begins at byte {begin}, leaving a gap from byte {covered}")
        if end > data_bytes:
            raise _fault(
                key, f"it ends at byte {end}, but the data has {data_bytes}: the file is truncated"
            )
        covered, previous = end, key
    if covered < data_bytes:
        last = f"the last tensor, {_brief.repr(previous)}" if entries else "a header with no tensor"
        raise InvalidTensorError(f"{data_bytes - covered} stray bytes follow {last}")


def _parse_record(value: object, stored: Stored) -> tuple[str, Stored]:
    record = _object(value, "its layout record")
    name, dtype_name, padded = record.get("name"), record.get("dtype"), record.get("padded")
    if not isinstance(name, str):
        raise _unexpected("name", name, "a string")
    if not isinstance(padded, bool):
        raise _unexpected("padded", padded, "true or false")
    if not isinstance(dtype_name, str) or len(dtype_name) > 64:
        raise _unexpected("dtype", dtype_name, "the name of a dtype")
    dtype = DType(dtype_name, padded=padded)
    form = Form(dtype, _integers(record, "shape"), _integers(record, "strides"))
    outline = outline_of(form.shape, dtype, strides=form.strides)
    (low, high), nbytes = outline._span, stored.end - stored.begin
    if (low, high) != (0, nbytes):
        raise InvalidTensorError(
            f"{in_words(outline.layout)} of {spelled_out(dtype)} reach bytes {low} to {high}, "
            f"but {nbytes} are stored"
        )
    if not outline.is_dense:
        layout = outline.layout
        raise InvalidTensorError(f"{in_words(layout)} is {one_word(layout)}; it must be dense")
    code, shape, _ = entry_for(form)
    if (DTYPES[code], shape) != stored.form[:2]:
        raise InvalidTensorError(
            f"{in_words(outline.layout)} of {spelled_out(dtype)} is stored as {DTYPES[code]} of "
            f"shape {shape}, but its entry has {stored.form.dtype} of shape {stored.form.shape}"
        )
    return name, Stored(form, stored.begin, stored.end)


def _apply_manifest(text: str, entries: dict[str, Stored]) -> dict[str, Stored]:
    manifest = _parse_json(text, f"the {MANIFEST!r} metadata")
    version = manifest.get("version")
    if type(version) is not int or version < 1:
        raise _unexpected("the format version", version, "a positive integer")
    if version > VERSION:
        raise InvalidTensorError(
            f"the format version is {_brief.repr(version)}, and this release reads up to "
            f"{VERSION}; upgrade dlpack_bridge"
        )
    records, fillers = _object(manifest.get("tensors"), "'tensors'"), manifest.get("fillers")
    if not isinstance(fillers, list) or not all(isinstance(key, str) for key in fillers):
        raise _unexpected("'fillers'", fillers, "a list of keys")
    for key in (*records, *fillers):
        if key not in entries:
            raise _fault(key, f"the {MANIFEST!r} metadata lists it, but it has no entry")
    skipped, tensors = set(fillers), {}
    for key, stored in entries.items():
        name = key
        if key in skipped:
            if key in records or stored.form.dtype != DTYPES["U8"]:
                raise _fault(key, "it is listed as filler, which is U8 and has no layout record")
            continue
        if key in records:
            try:
                name, stored = _parse_record(records[key], stored)
            except (BridgeError, ValueError) as error:
                raise _fault(key, error) from None
        if name in tensors:
            raise _fault(name, "two entries have this name")
        tensors[name] = stored
    return tensors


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
    fields = _parse_json(text, "the header")
    listed = fields.pop(METADATA, None)
    metadata = {} if listed is None else _object(listed, METADATA)
    for key, value in metadata.items():
        if not isinstance(value, str):
            raise _unexpected(f"the metadata {_brief.repr(key)}", value, "a string")
    tensors = {}
    for key, value in fields.items():
        try:
            tensors[key] = _parse_entry(value)
        except BridgeError as error:
            raise _fault(key, error) from None
    data_start = LENGTH_BYTES + len(text)
    _check_tiling(tensors, file_bytes - data_start)
    manifest = metadata.pop(MANIFEST, None)
    if manifest is not None:
        tensors = _apply_manifest(manifest, tensors)
    return Header(tensors, metadata, data_start, manifest is not None)
