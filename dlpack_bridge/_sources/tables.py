"""Tables as matrices, whichever library holds them."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._model import ranges
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._model.errors import BridgeError, LayoutError, located
from dlpack_bridge._model.views import is_meta, pieces_of, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import joining
from dlpack_bridge._sources.reading import Reading

SHORT_CHUNK = 4096  # rows; up to here a column costs more to import than to check after a copy
# What pyarrow calls an unnamed index. Polars keeps such a column, and drops the metadata.
_is_unnamed_index = re.compile(r"__index_level_\d+__").fullmatch


def features(names: Sequence[str], pandas_metadata: bytes | None = None) -> list[int]:
    """The positions of the columns that are not the row labels of a pandas frame."""
    try:
        index = json.loads(pandas_metadata)["index_columns"] if pandas_metadata else ()
        return [at for at, x in enumerate(names) if not (x in index or _is_unnamed_index(x))]
    except (ValueError, LookupError, TypeError):
        raise BridgeError(
            "the table's pandas metadata is damaged, so its index is unknown; "
            "drop the metadata with replace_schema_metadata()"
        ) from None


def read(names: Iterable[object], columns: Iterable[object], rows: int, reading: Reading) -> Tensor:
    """`columns` gives a source for each name. The axes of a cell come last."""
    tensors: list[Tensor] = []
    try:
        for tensor in map(reading.load, columns):
            if tensors and tensor.shape != tensors[0].shape:
                raise LayoutError(
                    f"its cells have shape {tensor.shape[1:]}, and those of the first column "
                    f"{tensors[0].shape[1:]}; convert these columns apart"
                )
            tensors.append(tensor)
    except (BridgeError, TypeError) as error:
        located(error, f"column {[*names][len(tensors)]!r}")
        raise
    count, (rows, *cell) = len(tensors), tensors[0].shape if tensors else (rows,)
    may_share = not any(map(is_meta, tensors))
    if count == 1 and may_share:  # it need not be contiguous
        only = tensors[0]
        strides = only.strides[0], only.size, *only.strides[1:]
        return view(only, geometry=((rows, 1, *cell), strides))
    parts = tensors if may_share else [piece for each in tensors for piece in pieces_of(each)]
    axes = 1, 0, *range(2, 2 + len(cell))
    reason = f"its {count} columns lie apart, or differ in dtype"
    return joining.joined(parts, (count, rows, *cell), reading, reason, axes, may_share=may_share)


@functools.lru_cache(maxsize=256)
def _common(kinds: frozenset[object], widest: int) -> tuple[Any, int]:
    """NumPy's common dtype, and the digits beyond which an integer may be rounded, or 0."""
    dtypes = set(map(DType, kinds))
    common = joining.promoted(dtypes)
    result = ranges.NARROWER.get(common, common) if widest == 32 else common
    may_round = any(ranges.may_round(dtype, result) for dtype in dtypes)
    return to_numpy(common), ranges.digits_of(result) if may_round else 0


def copy_at_once(
    table: Any,
    kinds: frozenset[object],
    first_chunks: Callable[[Any], Sequence[object]],
    make: Callable[[Any, Any], Any],
    widest: int,
) -> Any:
    """The matrix that a library makes of its short table, if `read` would copy the same values.

    `kinds` are the dtypes of the columns, and `first_chunks` gives at least their first two pieces.
    `make` is given the common dtype. `widest` is 32 if the result may be narrowed. After None or an
    error, the importer calls the table's reader.
    """
    dtype, digits = _common(kinds, widest)
    if len(kinds) == 1:
        chunks, load = first_chunks(table), _native.from_dlpack
        if len(chunks) < 2 or _native.lie_end_to_end((load(chunks[0]), load(chunks[1]))):
            return None
    matrix = make(table, dtype)
    is_exact = not digits or joining.is_below(matrix.real, digits)
    return matrix if matrix.dtype == dtype and is_exact else None
