"""Arrow's C data interface, read without pyarrow: tables, and columns of numbers or tensors."""

import ctypes
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model.device import CPU
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._model.errors import BridgeError, DTypeError, InvalidTensorError
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.views import READ_ONLY, defer, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources.reading import Reading, unread
from dlpack_bridge._sources.stacking import in_column, table_of

_DTYPES = {
    **{"b": "bool", "e": "float16", "f": "float32", "g": "float64"},
    **{code: f"int{8 << power}" for power, code in enumerate("csil")},
    **{code: f"uint{8 << power}" for power, code in enumerate("CSIL")},
}
_OTHERS = {
    **dict.fromkeys(("u", "U", "vu"), "strings"),
    **dict.fromkeys(("z", "Z", "vz", "w:"), "binary data"),
    **dict.fromkeys(("td", "tt", "ts", "tD", "ti"), "dates and times"),
    **dict.fromkeys(("+l", "+L", "+v"), "lists of varying length"),
    **{"d:": "decimals", "n": "nulls", "+s": "structs"},
}
_TENSORS = "arrow.fixed_shape_tensor"


class _Schema(ctypes.Structure):
    pass


class _Array(ctypes.Structure):
    pass


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return [*types.items(), ("release", ctypes.c_void_p), ("private_data", ctypes.c_void_p)]


_Schema._fields_ = _fields(
    format=ctypes.c_char_p,
    name=ctypes.c_char_p,
    metadata=ctypes.c_void_p,
    flags=ctypes.c_int64,
    n_children=ctypes.c_int64,
    children=ctypes.POINTER(ctypes.POINTER(_Schema)),
    dictionary=ctypes.c_void_p,
)
_Array._fields_ = _fields(
    **dict.fromkeys(("length", "null_count", "offset", "n_buffers", "n_children"), ctypes.c_int64),
    buffers=ctypes.POINTER(ctypes.c_void_p),
    children=ctypes.POINTER(ctypes.POINTER(_Array)),
    dictionary=ctypes.c_void_p,
)


class _Stream(ctypes.Structure):
    _fields_ = _fields(
        get_schema=ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p),
        get_next=ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p),
        get_last_error=ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p),
    )


class _Span(NamedTuple):
    """Some of an array's items. `start` counts from the beginning of its buffers."""

    array: _Array
    start: int
    length: int
    owner: object

    def child(self, number: int, size: int = 1) -> "_Span":
        if number >= self.array.n_children:
            raise InvalidTensorError("an Arrow array lacks a child that its schema has")
        inner = self.array.children[number].contents
        if (self.start + self.length) * size > inner.length:
            raise InvalidTensorError("an Arrow array's child is shorter than its parent needs")
        return _Span(inner, inner.offset + self.start * size, self.length * size, self.owner)

    def buffer(self, number: int, first: int, count: int, dtype: DType) -> Tensor:
        if number >= self.array.n_buffers:
            raise InvalidTensorError("an Arrow array lacks a buffer that its schema has")
        address = self.array.buffers[number] or 0
        address += first * dtype.bits // 8 if address else 0
        return _native.from_fields(
            address, 0, (count,), None, dtype, CPU, READ_ONLY, self.owner, None
        )

    def bits(self, number: int) -> Any:
        first, skipped = divmod(self.start, 8)
        packed = self.buffer(number, first, -(-(skipped + self.length) // 8), DType("uint8"))
        bits = np.unpackbits(_native.to_ndarray(packed), bitorder="little")
        return bits[skipped : skipped + self.length].view(bool)

    def nulls(self) -> int:
        array = self.array
        if not (self.length and array.null_count and array.n_buffers and array.buffers[0]):
            return 0
        return self.length - int(np.count_nonzero(self.bits(0)))


class _Column(NamedTuple):
    """The type of one row."""

    dtype: DType
    sizes: tuple[int, ...] = ()  # of the lists that its values are in, the outermost first
    stored: tuple[int, ...] = ()  # its shape, as stored
    order: tuple[int, ...] = ()  # the stored axis of each logical one


def _metadata(schema: _Schema) -> dict[bytes, bytes]:
    if not (at := schema.metadata):
        return {}
    count, at, texts = ctypes.c_int32.from_address(at).value, at + 4, []
    for _ in range(2 * count):
        length = ctypes.c_int32.from_address(at).value
        texts.append(ctypes.string_at(at + 4, length))
        at += 4 + length
    return dict(zip(texts[::2], texts[1::2], strict=True))


def _column(schema: _Schema) -> _Column:
    code, metadata = schema.format.decode(), _metadata(schema)
    extension = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    if schema.dictionary or extension not in ("", _TENSORS):
        raise DTypeError(f"DLPack has no dtype for Arrow's {extension or 'dictionary'} type")
    if code in _DTYPES:
        return _Column(DType(_DTYPES[code]))
    if not code.startswith("+w:") or schema.n_children != 1:
        name = _OTHERS.get(code[:2], f"format {code!r}")
        raise DTypeError(f"DLPack has no dtype for Arrow's {name}")
    size, inner = int(code[3:]), _column(schema.children[0].contents)
    stored, order = [size], [0]
    if extension:
        parameters = json.loads(metadata[b"ARROW:extension:metadata"])
        stored = parameters["shape"]
        order = parameters.get("permutation") or [*range(len(stored))]
        if np.prod(stored) != size or sorted(order) != [*range(len(stored))]:
            raise InvalidTensorError(
                f"Arrow's tensor type {parameters} does not fit lists of {size}"
            )
    order += [axis + len(stored) for axis in inner.order]
    return _Column(inner.dtype, (size, *inner.sizes), (*stored, *inner.stored), tuple(order))


def refuse_nulls(count: int) -> None:
    if count:
        raise BridgeError(
            f"the Arrow array has {count} null(s), whose mask would be lost; "
            "use fill_null or drop_null first"
        )


def _tensor_of(column: _Column, chunks: list[_Span], is_one_row: bool = False) -> Tensor:
    stored = (sum(chunk.length for chunk in chunks), *column.stored)
    of_row, dtype = [axis + 1 for axis in column.order], column.dtype
    order = of_row if is_one_row else [0, *of_row]
    for size in column.sizes:
        refuse_nulls(sum(chunk.nulls() for chunk in chunks))
        chunks = [chunk.child(0, size) for chunk in chunks]
    refuse_nulls(sum(chunk.nulls() for chunk in chunks))
    chunks = [chunk for chunk in chunks if chunk.length]
    shape, strides = [stored[axis] for axis in order], row_major(stored)
    geometry = shape, [strides[axis] for axis in order]
    if not chunks:
        empty = _native.from_dlpack(np.empty(0, to_numpy(dtype)))
        return view(empty, geometry=geometry, add=READ_ONLY)
    parts = []  # booleans are packed into bits, which no tensor can describe
    if dtype != "bool":
        parts = [chunk.buffer(1, chunk.start, chunk.length, dtype) for chunk in chunks]
    if len(parts) == 1:
        return view(parts[0], geometry=geometry)

    def make() -> Tensor:
        arrays = [*map(_native.to_ndarray, parts)] or [chunk.bits(1) for chunk in chunks]
        flat = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        return view(_native.from_dlpack(flat), geometry=geometry)

    reason = (
        f"the column has {len(chunks)} chunks" if chunks[1:] else "Arrow packs booleans into bits"
    )
    return defer(reason, shape, dtype, make, parts=lambda: parts)


def _opened(capsule: object, name: str, kind: Any) -> Any:
    try:
        struct = kind.from_address(_native.capsule_address(capsule, name))
    except ValueError:
        raise InvalidTensorError(f"expected a capsule named {name}, found {capsule!r}") from None
    if not struct.release:
        raise InvalidTensorError(f"this {name} capsule has been consumed already")
    return struct


def _fetch(stream: _Stream, function: Any, kind: Any) -> tuple[Any, object]:
    """The next struct, and what releases it. After the last array there is no owner."""
    struct = kind()
    if code := function(ctypes.addressof(stream), ctypes.addressof(struct)):
        cause = (stream.get_last_error(ctypes.addressof(stream)) or b"").decode(errors="replace")
        raise BridgeError(f"the Arrow stream failed: {cause or os.strerror(code)}")
    call = struct.release, ctypes.addressof(struct)
    return struct, struct.release and _native.Finalizer((call,), struct)


def _batches(stream: _Stream) -> Iterator[tuple[_Array, object]]:
    while (batch := _fetch(stream, stream.get_next, _Array))[1]:
        yield batch


def offers_arrow(x: object) -> bool:
    return hasattr(type(x), "__arrow_c_array__") or hasattr(type(x), "__arrow_c_stream__")


def read(x: Any, reading: Reading | None = None, *, is_one_row: bool = False) -> Tensor:
    """A table becomes a matrix. With no `reading`, only a column is taken.

    `is_one_row` is for a column of one row, and leaves out the axis of rows.
    """
    if hasattr(type(x), "__arrow_c_array__"):
        keep_schema, capsule = x.__arrow_c_array__()
        schema = _opened(keep_schema, "arrow_schema", _Schema)
        batches = iter([(_opened(capsule, "arrow_array", _Array), capsule)])
    else:
        if reading and reading.only_looks and not hasattr(type(x), "__len__"):
            raise unread(x, may_share=True)  # it may be readable only once
        stream = _opened(capsule := x.__arrow_c_stream__(), "arrow_array_stream", _Stream)
        schema, keep_schema = _fetch(stream, stream.get_schema, _Schema)
        batches = _batches(stream)

    def spans() -> list[_Span]:
        return [_Span(array, array.offset, array.length, owner) for array, owner in batches]

    # The types come first, so that a stream that is refused for them is still unread.
    if schema.format != b"+s" or reading is None:
        return _tensor_of(_column(schema), spans(), is_one_row)
    fields = [schema.children[number].contents for number in range(schema.n_children)]
    names = [(field.name or b"").decode(errors="replace") for field in fields]
    kinds = [in_column(name, _column, field) for name, field in zip(names, fields, strict=True)]
    chunks = spans()
    refuse_nulls(sum(chunk.nulls() for chunk in chunks))
    columns = [
        in_column(name, _tensor_of, kinds[number], [chunk.child(number) for chunk in chunks])
        for number, name in enumerate(names)
    ]
    return table_of(columns, names, sum(chunk.length for chunk in chunks), reading)
