"""pandas columns, indexes and their arrays, as a source."""

from typing import Any

import numpy as np

from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError
from dlpack_bridge._model.views import defer
from dlpack_bridge._sources import frames, lists


class Pandas(Adapter):
    name = "pandas"
    _is_target = False

    def owns(self, cls: type) -> bool:
        pd = self.framework
        return issubclass(cls, pd.Series | pd.Index | pd.api.extensions.ExtensionArray)

    def unwrap(self, x: Any) -> object:
        pd = self.framework
        if isinstance(x, pd.RangeIndex):
            numbers = range(x.start, x.stop, x.step)
            reason = "a RangeIndex has no memory to share"
            return defer(reason, x.shape, DType("int64"), lambda: lists.arange(numbers))
        if isinstance(x.dtype, pd.ArrowDtype):  # a write gives it another Arrow array
            return getattr(x, "array", x).__arrow_array__()
        dtype = getattr(x.dtype, "numpy_dtype", x.dtype)
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biufc":
            raise DTypeError(f"DLPack has no dtype for pandas' {x.dtype}; use astype first")
        array = getattr(x, "array", x)
        if not isinstance(array, pd.arrays.NumpyExtensionArray) and array.isna().any():
            raise BridgeError("the column has missing values, whose mask would be lost; use fillna")
        return frames.lent(x, x.to_numpy(dtype))


ADAPTER = Pandas()
