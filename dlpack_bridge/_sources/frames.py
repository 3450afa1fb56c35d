"""pandas frames, and sharing pandas' memory so that a write by pandas does not reach the sharer."""

import sys
from typing import Any

import numpy as np

from dlpack_bridge._model.dtype import from_numpy
from dlpack_bridge._model.private_names import PrivateNames
from dlpack_bridge._model.views import defer
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources.reading import Reading
from dlpack_bridge._sources.stacking import in_column, table_of


class Private(PrivateNames):
    framework, releases = "pandas", "3.0 to 3.1"

    manager = "_mgr"  # it has the blocks of a frame or series. Without it, more is copied.


class _Protected(np.ndarray[Any, Any]):
    """Memory that pandas copies before it writes, for as long as `sharer` lives."""

    sharer: object


class Unprotected:
    """Memory that pandas writes to in place, whoever else uses it."""

    def __init__(self, values: Any) -> None:
        self.values = values


def _blocks(x: Any) -> Any:
    """The pieces of memory of a frame or series, if known. No public call gives them."""
    return getattr(getattr(x, Private.manager, None), "blocks", ())


def _copies_on_write(x: Any) -> bool:
    pd = sys.modules["pandas"]
    if isinstance(x, pd.api.extensions.ExtensionArray):
        return False
    if int(pd.__version__.partition(".")[0]) >= 3:
        return True
    return getattr(pd.options.mode, "copy_on_write", False) is True


def lent(x: Any, values: Any, *, is_ours: bool = False) -> object:
    """A source of `values`, which are the memory of a frame, series, index or extension array.

    `is_ours` says that nobody else has `x`, so it need not be copied to stay as it is.
    """
    values = values.view(_Protected)
    values.flags.writeable = False  # other frames may have the same memory
    if not _copies_on_write(x):
        return Unprotected(values)
    # pandas counts the blocks that share memory. Holding only those lets the labels be freed.
    shallow_copy = x if is_ours else x.copy(deep=False)
    values.sharer = _blocks(shallow_copy) or shallow_copy
    return values


def read_unprotected(x: Unprotected, reading: Reading) -> object:
    """It is shared only if the caller asks."""
    values = x.values
    if reading.copy_refusal or reading.assume_no_writes:
        return values
    reason = "pandas writes to this memory in place (copy=False shares it anyway)"
    dtype = from_numpy(values.dtype)
    return defer(reason, values.shape, dtype, lambda: np.array(values), parts=lambda: [values])


def _is_plain(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufc"


def _column(column: Any, reading: Reading) -> Tensor:
    if _is_plain(column.dtype):
        return reading.load(lent(column, column.values, is_ours=True))
    return reading.load(column)


def read_frame(x: Any, reading: Reading) -> object:
    """pandas' own `__array__` would turn nulls into NaN, and its Arrow export NaN into nulls."""
    blocks = _blocks(x)
    if len(blocks) == 1 and _is_plain(blocks[0].dtype):
        return lent(x, x.to_numpy())
    columns = [in_column(name, _column, column, reading) for name, column in x.items()]
    return table_of(columns, list(x.columns), len(x), reading)
