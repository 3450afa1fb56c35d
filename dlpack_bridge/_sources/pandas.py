"""pandas' columns and frames. A later write by pandas must not reach what shares their memory."""

import sys
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.private_names import PrivateNames
from dlpack_bridge._model.views import defer, is_meta, read_only
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import arrays, columns, lists, numbers, pyarrow, tables
from dlpack_bridge._sources.reading import Reader, Reading

_WORDING = columns.Wording(
    "pandas'", "use fillna or dropna", "make numbers of it with astype, or of labels with factorize"
)


class Private(PrivateNames):
    framework, releases = "pandas", "3.0 to 3.1"

    # Without these, a frame is read through a Series for each column, and more is copied.
    manager = "_mgr"  # it has the blocks of a frame or series
    column_arrays = "_iter_column_arrays"


def _blocks(x: Any) -> Any:
    return getattr(getattr(x, Private.manager, None), "blocks", ())


def _is_plain(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufc"


def _read_values(reading: Reading, x: Any) -> object:
    """`x` is a NumPy array or an extension array."""
    if _is_plain(dtype := x.dtype):
        return x
    pd = sys.modules["pandas"]
    if isinstance(dtype, pd.ArrowDtype):
        return pyarrow.read_column(x.__arrow_array__(), reading, _WORDING)
    if type(x) is pd.arrays.NumpyExtensionArray:
        return _read_values(reading, np.asarray(x))
    if isinstance(x, np.ndarray) and dtype.kind == "O":
        return lists.read(x.tolist(), reading, lists.Origin("column", _WORDING.for_others))
    is_labels = isinstance(x, pd.Categorical) and x.categories.dtype.kind not in "biufc"
    if is_labels or dtype.kind in "mMSU" or issubclass(dtype.type, (str, pd.Period, pd.Interval)):
        raise _WORDING.no_dtype(dtype)
    if not isinstance(dtype, pd.SparseDtype) and np.count_nonzero(missing := x.isna()):
        raise _WORDING.null((int(np.argmax(missing)),))
    if hasattr(dtype, "numpy_dtype") and dtype.kind != "O":  # it keeps a mask beside its values
        return x.to_numpy(dtype.numpy_dtype)
    return arrays.read(x, reading, is_lazy=False)


def _copies_on_write(x: Any) -> bool:
    pd = sys.modules["pandas"]
    if isinstance(x, pd.api.extensions.ExtensionArray):
        return False
    return not pd.__version__.startswith(("1.", "2.")) or pd.options.mode.copy_on_write is True


def _protected(x: Any, tensor: Tensor, reading: Reading) -> Tensor:
    """`tensor` may be memory of `x`, which other frames may have too."""
    if is_meta(tensor):
        return tensor
    if _copies_on_write(x):
        # pandas counts the blocks that share memory. Holding only those lets the labels be freed.
        sharer = [block.copy(deep=False) for block in _blocks(x)] or x.copy(deep=False)
        return read_only(tensor, (tensor, sharer))
    dtypes = x.dtypes if x.ndim == 2 else [x.dtype]
    is_arrow = all(isinstance(each, sys.modules["pandas"].ArrowDtype) for each in dtypes)
    # A write to a column that Arrow holds gives it another Arrow array.
    if is_arrow or reading.options.copy is False or reading.options.assume_no_writes:
        return read_only(tensor, tensor)
    reason = "pandas writes to this memory in place (copy=False shares it anyway)"
    make = partial(np.array, tensor)
    return defer(reason, tensor.shape, tensor.dtype, make, parts=lambda: [tensor])


def _read_column(x: Any, reading: Reading) -> Tensor:
    if isinstance(x, sys.modules["pandas"].RangeIndex):
        make = partial(numbers.arange, range(x.start, x.stop, x.step))
        return defer("a RangeIndex has no memory to share", x.shape, DType("int64"), make)
    values = getattr(x, "values" if isinstance(x.dtype, np.dtype) else "array", x)
    return _protected(x, reading.load(_read_values(reading, values)), reading)


def _column_arrays(x: Any) -> Any:
    arrays = getattr(x, Private.column_arrays, None)
    return arrays() if arrays else (column.array for _, column in x.items())


def _read_frame(x: Any, reading: Reading) -> Tensor:
    """pandas' own `__array__` would turn nulls into NaN, and its Arrow export NaN into nulls."""
    blocks = _blocks(x)
    if len(blocks) == 1 and _is_plain(blocks[0].dtype):
        return _protected(x, reading.load(x.to_numpy()), reading)
    sources = map(partial(_read_values, reading), _column_arrays(x))
    return _protected(x, tables.read(x.columns, sources, len(x), reading), reading)


def _first_chunks(x: Any) -> list[Any]:
    return [*islice(_column_arrays(x), 2)]


def _copy_at_once(x: Any, widest: int) -> object:
    if len(blocks := _blocks(x)) < 2 or len(x) > tables.SHORT_CHUNK:
        return None
    kinds = frozenset([block.dtype for block in blocks])
    if not all(map(_is_plain, kinds)):
        return None
    return tables.copy_at_once(x, kinds, _first_chunks, type(x).to_numpy, widest)


READERS = {
    **dict.fromkeys(("Series", "Index", "ExtensionArray"), Reader(_read_column, is_column=True)),
    "DataFrame": Reader(_read_frame, _copy_at_once),
}
