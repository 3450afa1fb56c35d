"""Polars' series and frames."""

import contextlib
import sys
from typing import Any

import numpy as np

from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import columns, lists, tables
from dlpack_bridge._sources.columns import Extension, Lists, Struct
from dlpack_bridge._sources.reading import Reader, Reading

_WORDING = columns.Wording(
    "Polars'",
    "use fill_null or drop_nulls",
    'make numbers of it with cast, or of labels with rank("dense")',
)
_NUMBERS = {f"{kind}{8 << n}" for kind in ("Int", "UInt", "Float") for n in range(4)}


class _Column(columns.Column):
    def first_null(self, chunk: Any) -> int | None:
        return chunk.is_null().arg_max() if chunk.null_count() else None

    def open(self, chunk: Any) -> Any:
        kind = chunk.dtype
        if (name := type(kind).__name__) in _NUMBERS:
            return self.reading.load(chunk.to_numpy())
        if name == "Boolean":
            return columns.unpacked(len(chunk), chunk.to_numpy)
        if name == "Null":
            return self.reading.load(np.empty(0))
        if name == "List":
            # Polars 1 copies the items of lists as it explodes them, and not those of arrays.
            if len(chunk) and (size := len(chunk[0])):
                with contextlib.suppress(sys.modules["polars"].exceptions.PolarsError):  # ragged
                    return self.open(chunk.list.to_array(size))
            return Lists(chunk.list.len().to_numpy(), chunk.explode())
        if name == "Array":
            is_flat = len(chunk) and kind.size and kind.inner.is_numeric()  # then this is quicker
            return Lists(
                np.array([kind.size]), chunk.reshape((-1,)) if is_flat else chunk.explode()
            )
        if name == "Struct":
            return Struct(chunk.struct.fields, chunk.struct.unnest().get_columns())
        if hasattr(kind, "ext_name"):
            return Extension(kind.ext_name(), kind.ext_metadata(), self.open(chunk.ext.storage()))
        raise self.wording.no_dtype(kind)


def _read_series(x: Any, reading: Reading) -> object:
    name = type(x.dtype).__name__
    if name in _NUMBERS or name == "Array":
        try:  # Polars lends only one chunk that has no nulls
            if (lent := x.to_numpy(allow_copy=False)).dtype.kind in "iuf":
                return lent
        except Exception:  # the walk below copies it, or says why not
            pass
    if name == "Object":
        return lists.read(x.to_list(), reading, lists.Origin("column", "make numbers of them"))
    return _Column(reading, _WORDING).read(x.get_chunks() or [x])


def _read_frame(x: Any, reading: Reading) -> Tensor:
    names, series = x.columns, x.get_columns()
    features = tables.features(names)
    return tables.read(
        (names[at] for at in features), [series[at] for at in features], x.height, reading
    )


def _first_chunks(x: Any) -> list[Any]:
    chunks = [chunk for at in range(min(x.width, 2)) for chunk in x.to_series(at).get_chunks()]
    return [chunk.to_numpy() for chunk in chunks[:2]]


def _copy_at_once(x: Any, widest: int) -> object:
    if x.height > tables.SHORT_CHUNK or len(tables.features(x.columns)) < x.width:
        return None
    names = {type(kind).__name__ for kind in x.dtypes}
    if names - _NUMBERS - {"Boolean"} or any(x.null_count().row(0)):
        return None
    kinds = frozenset(name.lower().removesuffix("ean") for name in names)
    return tables.copy_at_once(x, kinds, _first_chunks, lambda x, _: x.to_numpy(), widest)


READERS = {
    "Series": Reader(_read_series, is_column=True),
    "DataFrame": Reader(_read_frame, _copy_at_once),
}
