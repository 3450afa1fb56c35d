"""The sparse arrays of SciPy and pydata/sparse, which are NumPy's, and those of CuPy."""

import copy
from collections.abc import Callable
from typing import Any

from dlpack_bridge._adapters.base import INTEGERS, dtype_set
from dlpack_bridge._adapters.operations import Operations, Unstrided
from dlpack_bridge._adapters.unstrided import derives_from


def _map_values(x: Any, function: Callable[[Any], Any]) -> Any:
    result = x.tocsr() if x.format == "lil" else x.tocoo() if x.format == "dok" else x.copy()
    if result.format != "dia":  # which cannot hold an element twice
        result.sum_duplicates()
    result.data = function(result.data)
    return result.asformat(x.format)


def _nbytes(x: Any) -> int:
    return int(x.nnz * x.dtype.itemsize)


_CUPYX = Unstrided("sparse", "tensor.toarray()", _nbytes)
_SCIPY = _CUPYX._replace(
    map_values=_map_values,
    dtypes=dtype_set("bool", *INTEGERS, "float32", "float64", "complex64", "complex128"),
)
_PYDATA = Unstrided("sparse", "tensor.todense()", _nbytes)


def of_numpy(cls: type) -> Operations | None:
    if derives_from(cls, "scipy.sparse", "sparray", "spmatrix"):
        return Operations(unstrided=lambda x: _SCIPY, copy=lambda x: x.copy())
    if derives_from(cls, "sparse", "SparseArray"):
        return Operations(unstrided=lambda x: _PYDATA, copy=copy.deepcopy)  # a DOK has no `copy`
    return None


def of_cupy(cls: type) -> Operations | None:
    if not derives_from(cls, "cupyx.scipy.sparse", "sparray", "spmatrix"):
        return None
    return Operations(
        unstrided=lambda x: _CUPYX, copy=lambda x: x.copy(), device_of=lambda x: x.data.device
    )
