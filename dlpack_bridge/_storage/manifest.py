"""Our key in a file's metadata, which records the layouts that entries cannot express.

Other tools change a file's entries and copy its metadata. So a manifest that is wrong in itself is
corrupt, while a sound record that differs from its entry is only out of date.
"""

from typing import Any, NamedTuple

from dlpack_bridge._model.dtype import DType, spelled_out
from dlpack_bridge._model.errors import BridgeError, InvalidTensorError
from dlpack_bridge._model.layout import in_words, one_word
from dlpack_bridge._model.views import outline_of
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
    Form,
    Stored,
    entry_for,
)


class Record(NamedTuple):
    name: str
    form: Form


class Manifest(NamedTuple):
    records: dict[str, Record]
    fillers: set[str]
    added: dict[str, Any]  # the metadata that is the writer's own, not its caller's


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
    form = Form(dtype, integers(record, "shape"), integers(record, "strides"))
    outline = outline_of(form.shape, dtype, strides=form.strides)
    (low, high), layout = outline._span, outline.layout
    if (low, high) != (0, outline.nbytes):
        raise InvalidTensorError(
            f"{in_words(layout)} of {spelled_out(dtype)} reach bytes {low} to {high}, "
            f"but {outline.nbytes} are stored"
        )
    if not outline.is_dense:
        raise InvalidTensorError(f"{in_words(layout)} is {one_word(layout)}; it must be dense")
    return Record(name, form)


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
    return Manifest(records, set(fillers), json_object(fields.get("added", {}), "'added'"))


def _fits(key: str, record: Record, entries: dict[str, Stored]) -> bool:
    code, shape, _ = entry_for(record.form)
    return key in entries and (DTYPES[code], shape) == entries[key].form[:2]


def apply_manifest(
    manifest: Manifest, entries: dict[str, Stored]
) -> tuple[dict[str, Stored], list[str]]:
    """The tensors by name, and the keys of the records and fillers that no longer fit.

    An entry that its record does not fit keeps its key. Under the tensor's name, it would pass for
    that tensor with its axes in another order.
    """
    records, fillers, _ = manifest
    fitting = {key: record for key, record in records.items() if _fits(key, record, entries)}
    for key, (name, _) in list(fitting.items()):
        name_is_taken = name in entries and name not in fitting and name not in fillers
        if name_is_taken and key.startswith(name + STORED_SUFFIX):
            del fitting[key]
    tensors, misfits = {}, [key for key in records if key not in fitting]
    for key, stored in entries.items():
        name = key
        if key in fillers:
            is_bytes = stored.form.dtype == DTYPES["U8"]
            if key in records or not (is_bytes or FILLER_SUFFIX in key):
                raise fault_in(key, "it is listed as filler, which is U8 and has no layout record")
            if is_bytes:
                continue
            misfits.append(key)
        elif key in fitting:
            name, form = fitting[key]
            stored = Stored(form, stored.begin, stored.end)
        if name in tensors:
            raise fault_in(name, "two entries have this name")
        tensors[name] = stored
    return tensors, misfits
