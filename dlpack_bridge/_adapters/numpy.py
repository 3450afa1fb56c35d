"""NumPy, with ml_dtypes for the types that it lacks."""

import sys
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.records import Source, Target
from dlpack_bridge._model.dtype import DType, scalar_types
from dlpack_bridge._model.errors import BridgeError


def _as_read_only_array(scalar: Any) -> object:
    array = np.asarray(scalar)
    array.flags.writeable = False
    return array


def _refuse_mask(array: object) -> object:
    raise BridgeError("a masked array would lose its mask; pass array.filled(value)")


class NumPy(Adapter):
    name = "numpy"
    honours_read_only = True
    dtypes = tuple(
        DType(dtype, padded=dtype.bits < 8)
        for name, dtype in scalar_types().items()
        if not name.startswith("opaque")
    )
    layouts = "any"
    alignment = 1
    ranks = (0, 32 if np.__version__.startswith("1.") else 64)
    capsule = "versioned"

    def owns(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray | np.generic)

    def _as_source(self, cls: type) -> Source:
        if issubclass(cls, np.generic):
            return Source(unwrap=_as_read_only_array)
        if "numpy.ma" in sys.modules and issubclass(cls, np.ma.MaskedArray):
            return Source(unwrap=_refuse_mask)
        return Source(takes_copy=False)

    def _as_target(self) -> Target:
        return super()._as_target()._replace(delivery=_native.DELIVER_NDARRAY)


ADAPTER = NumPy()
