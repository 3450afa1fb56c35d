"""pandas columns, indexes and their arrays, as a source."""

from typing import Any

import numpy as np

from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._model.errors import BridgeError, DTypeError


class Pandas(Adapter):
    name = "pandas"
    _is_target = False

    def owns(self, cls: type) -> bool:
        pd = self.framework
        return issubclass(cls, pd.Series | pd.Index | pd.api.extensions.ExtensionArray)

    def unwrap(self, x: Any) -> object:
        pd = self.framework
        if isinstance(x.dtype, pd.ArrowDtype):
            return getattr(x, "array", x).__arrow_array__()
        dtype = getattr(x.dtype, "numpy_dtype", x.dtype)
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biufc":
            raise DTypeError(f"DLPack has no dtype for pandas' {x.dtype}; use astype first")
        array = getattr(x, "array", x)
        if not isinstance(array, pd.arrays.NumpyExtensionArray) and array.isna().any():
            raise BridgeError("the column has missing values, whose mask would be lost; use fillna")
        # An index never changes, and a column may share its memory with other frames.
        values = x.to_numpy(dtype).view()
        values.flags.writeable = False
        return values


ADAPTER = Pandas()
