"""Arrow data from any other library, through nanoarrow."""

from typing import Any

import numpy as np

from dlpack_bridge._loading import load_framework
from dlpack_bridge._model.errors import BridgeError, DeviceError
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import columns, tables
from dlpack_bridge._sources.columns import Extension, Lists, Struct
from dlpack_bridge._sources.reading import Reading, Unread

_WORDING = columns.Wording(
    "Arrow's",
    "have its library fill or drop them",
    "have its library cast it to numbers, or pass pyarrow.chunked_array(column)",
)
_FORMATS = {*"bcCsSiIlLefgn", "+l", "+L", "+w", "+s"}  # numbers, nulls, lists and structs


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
        if chunk.schema.dictionary or code.partition(":")[0] not in _FORMATS:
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


def read(x: Any, reading: Reading) -> Tensor:
    try:
        na = load_framework("nanoarrow")
    except ImportError:
        raise BridgeError(
            f"{type(x).__name__} is Arrow data, which needs nanoarrow; "
            "run: pip install 'dlpack-bridge[arrow]'"
        ) from None
    with columns.reading_stream():
        if hasattr(x, "__arrow_c_array__"):
            chunks = [na.c_array(x)]
        elif hasattr(x, "__arrow_c_stream__"):
            if reading.options.only_looks and not hasattr(type(x), "__len__"):
                raise Unread(x, may_share=True)  # it may be readable only once
            stream = na.c_array_stream(x)
            empty = na.c_array([], stream.get_schema())
            _Column(reading, _WORDING).check_types(empty)
            chunks = [*stream] or [empty]
        else:
            array = load_framework("nanoarrow.device").c_device_array(x)
            if array.device_type.name != "CPU":
                raise DeviceError(
                    f"this Arrow array is on {array.device_type.name}; have its library export it by DLPack"
                )
            chunks = [array.array]
        return _Column(reading, _WORDING).read(chunks)
