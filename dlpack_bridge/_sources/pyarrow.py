"""pyarrow's columns, tables and streams."""

import collections
import json
import sys
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._loading import load
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import columns, tables
from dlpack_bridge._sources.columns import Decoded, Extension, Lists, Struct
from dlpack_bridge._sources.joining import joined
from dlpack_bridge._sources.reading import Reader, Reading, Unread

_WORDING = columns.Wording(
    "Arrow's",
    "use fill_null or drop_null",
    "make numbers of it with cast, or of labels with dictionary_encode().indices",
)
# The last few schemas, each with its features and their types. Comparing is quicker than reading.
_schemas: collections.deque[tuple[Any, list[int], frozenset[object]]] = collections.deque(maxlen=8)


def _numbers(array: Any) -> Any:
    """Its own `to_numpy` may import pandas."""
    if isinstance(array, sys.modules["pyarrow"].BooleanArray):
        return _numbers(array.cast("uint8")).view(bool)
    return _native.to_ndarray(_native.from_dlpack(array))


def _is_flat(chunk: Any) -> bool:
    lib = sys.modules["pyarrow"].lib
    return isinstance(chunk, (lib.FloatingPointArray, lib.IntegerArray))


class _Column(columns.Column):
    def first_null(self, chunk: Any) -> int | None:
        return int(_numbers(chunk.is_null()).argmax()) if chunk.null_count else None

    def open(self, chunk: Any) -> Any:
        pa, kind = sys.modules["pyarrow"], chunk.type
        if _is_flat(chunk):
            return self.reading.load(chunk)
        if isinstance(chunk, pa.BooleanArray):
            return columns.unpacked(len(chunk), lambda: np.array(_numbers(chunk)))
        if isinstance(chunk, pa.NullArray):
            return self.reading.load(np.empty(0))
        if isinstance(chunk, pa.FixedSizeListArray):
            return Lists(np.array([kind.list_size]), chunk.values[chunk.offset * kind.list_size :])
        if isinstance(chunk, (pa.ListArray, pa.LargeListArray)):
            offsets = _numbers(chunk.offsets) if len(chunk) else np.zeros(1, int)
            return Lists(offsets[1:] - offsets[:-1], chunk.values[offsets[0] :])
        if isinstance(chunk, (pa.ListViewArray, pa.LargeListViewArray)):
            starts, lengths = _numbers(chunk.offsets), _numbers(chunk.sizes)
            return Lists(
                lengths, chunk.flatten(), bool(np.any(starts[1:] != (starts + lengths)[:-1]))
            )
        if isinstance(chunk, pa.ExtensionArray):
            names = ("shape", "permutation") if kind.extension_name in columns.TENSOR_TYPES else ()
            declared = {name: getattr(kind, name, None) for name in names}
            return Extension(
                kind.extension_name, json.dumps(declared, default=int), self.open(chunk.storage)
            )
        if isinstance(chunk, pa.StructArray):
            return Struct([field.name for field in kind], chunk.flatten())
        if isinstance(chunk, pa.DictionaryArray):
            self.open(chunk.dictionary[:0])  # so that text is refused before it is decoded
            return Decoded(chunk.dictionary_decode())
        if isinstance(chunk, pa.RunEndEncodedArray):
            return Decoded(load("pyarrow.compute").run_end_decode(chunk))
        raise self.wording.no_dtype(kind)


def _chunks(x: Any) -> list[Any]:
    if (count := getattr(x, "num_chunks", None)) in (None, 1):  # which is quicker than `chunks`
        return [x.chunk(0) if count else x]
    return x.chunks or [sys.modules["pyarrow"].nulls(0, x.type)]


def read_column(x: Any, reading: Reading, wording: columns.Wording = _WORDING) -> Tensor:
    chunks = _chunks(x)
    if not _is_flat(chunks[0]) or x.null_count:
        return _Column(reading, wording).read(chunks)
    parts = [*map(reading.load, [*filter(len, chunks)] or chunks[:1])]  # there is nothing to walk
    reason = columns.why_copied(parts)
    return joined(parts, (len(x),), reading, reason, may_share=True) if parts[1:] else parts[0]


def _read_row(x: Any, reading: Reading) -> object:
    pa = sys.modules["pyarrow"]
    if not x.is_valid:
        raise _WORDING.null((0,))
    if not isinstance(x, pa.ExtensionScalar):
        return x.values
    lists = pa.Array.from_buffers(x.type.storage_type, 1, [None], children=[x.value.values])
    return _Column(reading, _WORDING).read([x.type.wrap_array(lists)], is_one_row=True)


def _features(schema: Any) -> tuple[list[int], frozenset[object]]:
    for known, features, kinds in tuple(_schemas):
        if known.equals(schema, True):
            return features, kinds
    features = tables.features(schema.names, (schema.metadata or {}).get(b"pandas"))
    # Other types stand as text, since an extension type need not have a hash.
    types, is_primitive = schema.types, sys.modules["pyarrow"].types.is_primitive
    kinds = frozenset(types[at] if is_primitive(types[at]) else str(types[at]) for at in features)
    _schemas.appendleft((schema, features, kinds))
    return features, kinds


def _without_index(x: Any) -> tuple[Any, frozenset[object]]:
    features, kinds = _features(x.schema)
    return x if len(features) == x.num_columns else x.select(features), kinds


def _read_table(x: Any, reading: Reading) -> object:
    x = _without_index(x)[0]
    return tables.read(x.schema.names, x.columns, x.num_rows, reading)


def _first_chunks(x: Any) -> list[Any]:
    chunks = _chunks(x.column(0))
    return chunks + _chunks(x.column(1)) if x.num_columns > 1 else chunks


def _to_numpy(x: Any, _: object) -> Any:
    return x.to_tensor(False, False).to_numpy()


def _copy_at_once(x: Any, widest: int) -> object:
    x, kinds = _without_index(x)
    if x.num_rows > tables.SHORT_CHUNK and x.num_rows > tables.SHORT_CHUNK * len(_chunks(x[0])):
        return None
    return tables.copy_at_once(x, kinds, _first_chunks, _to_numpy, widest)


def _read_stream(x: Any, reading: Reading) -> object:
    if reading.options.only_looks:
        raise Unread(x, may_share=True)
    pa, fields = sys.modules["pyarrow"], [x.schema.field(at) for at in _features(x.schema)[0]]
    _Column(reading, _WORDING).check_types(pa.nulls(0, pa.struct(fields)))
    with columns.reading_stream():
        return x.read_all()


READERS = {
    **dict.fromkeys(("Array", "ChunkedArray"), Reader(read_column, is_column=True)),
    **dict.fromkeys(("ListScalar", "FixedShapeTensorScalar"), Reader(_read_row, is_column=True)),
    **dict.fromkeys(("Table", "RecordBatch"), Reader(_read_table, _copy_at_once)),
    "RecordBatchReader": Reader(_read_stream),
}
