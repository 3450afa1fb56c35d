"""Our key in a file's metadata, which records the layouts that entries cannot express.

Other tools change a file's entries and copy its metadata. So a manifest that is wrong in itself is
corrupt, while a sound record that differs from its entry is only out of date.
"""

from typing import Any, NamedTuple

from dlpack_bridge._model.dtype import DType, spelled_out
from dlpack_bridge._model.errors import BridgeError, InvalidTensorError
from dlpack_bridge._model.layout import in_words, one_word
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
    FILLER_SUFFIX,
    MANIFEST,
    STORED_SUFFIX,
    VERSION,
    WHOLE_BYTE_CODES,
    Stored,
    TensorInfo,
    entry_for,
    is_in_row_order,
)


class Record(NamedTuple):
    name: str
    info: TensorInfo


class Manifest(NamedTuple):
    records: dict[str, Record]
    layouts: dict[str, Any]  # each is checked against its tensor, when that is known
    fillers: set[str]
    added: dict[str, Any]  # the metadata that is the writer's own, not its caller's


def _check_dense(info: TensorInfo) -> None:
    meta = meta_tensor(info.shape, info.dtype, strides=info.strides)
    (low, high), layout = meta._span, meta.layout
    if (low, high) != (0, meta.nbytes):
        raise InvalidTensorError(
            f"{in_words(layout)} of {spelled_out(info.dtype)} reach bytes {low} to {high}, "
            f"but {meta.nbytes} are stored"
        )
    if not meta.is_dense:
        raise InvalidTensorError(f"{in_words(layout)} is {one_word(layout)}; it must be dense")


def _parse_record(value: object) -> Record:
    record = json_object(value, "its layout record")
    name, dtype_name, padded = record.get("name"), record.get("dtype"), record.get("padded")
    if not isinstance(name, str):
        raise unexpected("name", name, "a string")
    if not isinstance(padded, bool):
        raise unexpected("padded", padded, "true or false")
    if not isinstance(dtype_name, str) or len(dtype_name) > 64:
        raise unexpected("dtype", dtype_name, "the name of a dtype")
    dtype = DType(dtype_name, padded=padded)
    info = TensorInfo(dtype, integers(record, "shape"), integers(record, "strides"))
    _check_dense(info)
    return Record(name, info)


def parse_manifest(text: str) -> Manifest:
    fields = parse_json(text, f"the {MANIFEST!r} metadata")
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise unexpected("the format version", version, "a positive integer")
    if version > VERSION:
        raise InvalidTensorError(
            f"the format version is {brief.repr(version)}, and this release reads up to "
            f"{VERSION}; upgrade dlpack_bridge"
        )
    listed, fillers = json_object(fields.get("tensors"), "'tensors'"), fields.get("fillers")
    if not isinstance(fillers, list) or not all(isinstance(key, str) for key in fillers):
        raise unexpected("'fillers'", fillers, "a list of keys")
    records = {}
    for key, value in listed.items():
        try:
            records[key] = _parse_record(value)
        except (BridgeError, ValueError) as error:
            raise fault_in(key, error) from None
    layouts = json_object(fields.get("layouts", {}), "'layouts'")
    return Manifest(records, layouts, set(fillers), json_object(fields.get("added", {}), "'added'"))


def _fitted(info: TensorInfo, entry: TensorInfo) -> TensorInfo | None:
    """The recorded layout, with the entry's dtype if a tool has cast it. None if they disagree."""
    if info.dtype in WHOLE_BYTE_CODES and entry.dtype in WHOLE_BYTE_CODES:
        info = info._replace(dtype=entry.dtype)  # a cast leaves each element in its place
    code, shape, _ = entry_for(info)
    if (DTYPES[code], shape) != entry[:2]:
        return None
    _check_dense(info)  # the stride of an axis of extent 1 may overflow with wider elements
    return info


def _with_layout(stored: Stored, layout: object) -> Stored:
    """Apply the strides that were saved. Those for another shape are ignored: no value is lost."""
    fields = json_object(layout, "its layout")
    info = TensorInfo(stored.info.dtype, integers(fields, "shape"), integers(fields, "strides"))
    if info.shape != stored.info.shape or not entry_for(stored.info).faithful:
        return stored
    _check_dense(info)
    if is_in_row_order(info.shape, info.strides):
        return stored._replace(info=info)
    return stored._replace(reordered=info.strides)


def _is_filler(key: str, entry: Stored, manifest: Manifest) -> bool:
    if key not in manifest.fillers:
        return False
    if key in manifest.records or not (entry.info.dtype == DTYPES["U8"] or FILLER_SUFFIX in key):
        raise InvalidTensorError("it is listed as filler, which is U8 and has no layout record")
    return True


def _recorded_tensor(
    key: str, entries: dict[str, Stored], manifest: Manifest
) -> tuple[str, Stored] | None:
    """The name and layout of an entry that has a record. None if an edit has made them unknown."""
    entry, (name, recorded) = entries[key], manifest.records[key]
    info = _fitted(recorded, entry.info)
    if info is None:
        return (key, entry) if key == name else None
    is_name_taken = (
        name in entries and name not in manifest.records and name not in manifest.fillers
    )
    if is_name_taken and key.startswith(name + STORED_SUFFIX):
        return None
    return name, entry._replace(info=info)


def apply_manifest(
    manifest: Manifest, entries: dict[str, Stored]
) -> tuple[dict[str, Stored], list[str]]:
    """The tensors by name, and the keys of the entries whose meaning another tool has lost.

    An entry under a tensor's own name holds that tensor, whatever was done to the file. One under
    another key holds raw bytes or axes in memory order, which only its record explains.
    """
    if not (manifest.records or manifest.layouts or manifest.fillers):
        return entries, []
    may_be_renamed = any(
        key != record.name and key not in entries for key, record in manifest.records.items()
    )
    tensors, lost = {}, []
    for key, entry in entries.items():
        found: tuple[str, Stored] | None = key, entry
        try:
            if _is_filler(key, entry, manifest):
                continue
            if key in manifest.records:
                found = _recorded_tensor(key, entries, manifest)
            elif may_be_renamed and STORED_SUFFIX in key:
                found = None
            if found is None:
                lost.append(key)
                continue
            name, stored = found
            if name in manifest.layouts:
                stored = _with_layout(stored, manifest.layouts[name])
        except (BridgeError, ValueError) as error:
            raise fault_in(key, error) from None
        if name in tensors:
            raise fault_in(name, "two entries have this name")
        tensors[name] = stored
    return tensors, lost
