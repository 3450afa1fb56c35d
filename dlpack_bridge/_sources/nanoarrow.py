"""Arrow data from any other library, through nanoarrow."""

from typing import Any

import numpy as np

from dlpack_bridge._loading import load_framework
from dlpack_bridge._model.errors import BridgeError, DeviceError
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import columns, tables
from dlpack_bridge._sources.columns import Extension, Lists, Struct
from dlpack_bridge._sources.reading import Reading

_WORDING = columns.Wording(
    "Arrow's",
    "have its library fill or drop them",
    "have its library cast it to numbers, or pass pyarrow.chunked_array(column)",
)
_NUMBERS, _LISTS = {*"bcCsSiIlLefg"}, {"+l", "+L", "+w"}  # their formats


def _bits(chunk: Any, buffer: int) -> Any:
    return np.frombuffer(chunk.view().buffer(buffer).unpack_bits(chunk.offset, len(chunk)), bool)


class _Column(columns.Column):
    def first_null(self, chunk: Any) -> int | None:
        code = chunk.schema.format
        if not (len(chunk) and chunk.null_count) or code.startswith(("+u", "+r")):
            return None
        if code == "n":
            return 0
        return (
            None
            if not chunk.buffers[0] or (valid := _bits(chunk, 0)).all()
            else int(valid.argmin())
        )

    def open(self, chunk: Any) -> Any:
        metadata = dict(chunk.schema.metadata.items()) if chunk.schema.metadata else {}
        opened = self._open_storage(chunk, metadata)
        name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
        return (
            Extension(name, metadata.get(b"ARROW:extension:metadata"), opened) if name else opened
        )

    def _open_storage(self, chunk: Any, metadata: dict[bytes, bytes]) -> Any:
        code, start, end = chunk.schema.format, chunk.offset, chunk.offset + len(chunk)
        if chunk.schema.dictionary or code.partition(":")[0] not in {*_NUMBERS, *_LISTS, "n", "+s"}:
            raise self.wording.no_dtype(
                load_framework("nanoarrow").Schema(chunk.schema).type.name.lower()
            )
        view = chunk.view()  # which validates it
        if code in ("+l", "+L"):
            offsets = (
                np.asarray(view.buffer(1))[start : end + 1] if len(chunk) else np.zeros(1, int)
            )
            return Lists(offsets[1:] - offsets[:-1], chunk.child(0)[int(offsets[0]) :])
        if code.startswith("+w:"):
            return Lists(np.array([size := int(code[3:])]), chunk.child(0)[start * size :])
        if code == "+s":
            children = [*chunk.children]
            features = tables.features(
                names := [x.schema.name or "" for x in children], metadata.get(b"pandas")
            )
            return Struct(
                [names[at] for at in features], [children[at][start:end] for at in features]
            )
        if code == "b":
            return columns.unpacked(len(chunk), lambda: _bits(chunk, 1))
        return self.reading.load(
            np.empty(0) if code == "n" else np.asarray(view.buffer(1))[start:end]
        )


def _stream(x: Any) -> Any:
    try:
        na = load_framework("nanoarrow")
    except ImportError:
        raise BridgeError(
            f"{type(x).__name__} is Arrow data, which needs nanoarrow; "
            "run: pip install 'dlpack-bridge[arrow]'"
        ) from None
    if hasattr(x, "__arrow_c_array__"):
        return na.c_array_stream(na.c_array(x))
    if hasattr(x, "__arrow_c_stream__"):
        return na.c_array_stream(x)
    array = load_framework("nanoarrow.device").c_device_array(x)
    if (device := array.device_type.name) != "CPU":
        raise DeviceError(f"this Arrow array is on {device}; have its library copy it to the host")
    return na.c_array_stream(array.array)


def is_numeric_column(x: Any) -> bool:
    schema = _stream(x).get_schema()
    while schema.format[:2] in _LISTS:
        schema = schema.child(0)
    return schema.format in _NUMBERS and not schema.dictionary


def read(x: Any, reading: Reading) -> Tensor:
    with columns.reading_stream():
        stream = _stream(x)
        empty = load_framework("nanoarrow").c_array([], stream.get_schema())
        _Column(reading, _WORDING).check_types(empty)
        return _Column(reading, _WORDING).read([*stream] or [empty])
