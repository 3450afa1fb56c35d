"""MLX, which copies whatever it imports."""

import sys
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import REAL, Adapter, dtype_set
from dlpack_bridge._adapters.records import ON_FAILURE, Detour, Guard, Source, Target
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import LayoutError
from dlpack_bridge._model.views import view
from dlpack_bridge._native import Tensor

_MAX_EXTENT = 2**31 - 1


class Mlx(Adapter):
    name = "mlx"
    module = "mlx.core"
    requirement = "'mlx[cpu]'" if sys.platform == "linux" else "mlx"
    honours_read_only = True  # by copying
    dtypes = (*(name for name in REAL if name != "float64"), "bfloat16", "complex64")
    alignment = 1
    ranks = (0, 64)
    capsule = "versioned"
    takes = "capsule"
    _oldest = "0.31"

    def _as_source(self, cls: type) -> Source:
        bfloat16 = Guard(lambda x: x.dtype == self.framework.bfloat16, self._as_bits, ON_FAILURE)
        return Source((bfloat16,), exports_eagerly=True, takes_version=False, takes_copy=False)

    def _as_bits(self, x: Any) -> Tensor:
        """For the releases that do not export bfloat16."""
        return view(_native.from_dlpack(x.view(self.framework.uint16)), dtype=DType("bfloat16"))

    def _as_target(self) -> Target:
        target = (
            super()
            ._as_target()
            ._replace(
                layouts="gapless",  # it would copy the gaps too, and keep them
                # from_dlpack would narrow it.
                detour=Detour(
                    dtype_set("float64"), lambda tensor, stream: self._wrap_array(tensor)
                ),
                copying_type=self.framework.array,
            )
        )
        if hasattr(self.framework, "from_dlpack"):
            return target
        return target._replace(delivery=_native.DELIVER_TENSOR, wrap=self._wrap_array)

    def check(self, tensor: Tensor) -> None:
        if not 0 < tensor.size <= _MAX_EXTENT and max(tensor.shape) > _MAX_EXTENT:
            raise LayoutError(f"mlx takes extents up to {_MAX_EXTENT}, found shape {tensor.shape}")

    def _wrap_array(self, tensor: Tensor) -> Any:
        mx, name = self.framework, str(tensor.dtype)
        if name == "bfloat16":  # which NumPy may lack
            return self._wrap_array(view(tensor, dtype=DType("uint16"))).view(mx.bfloat16)
        values = _native.to_ndarray(tensor)
        if values.flags.c_contiguous or tensor._span[1] > _MAX_EXTENT * values.itemsize:
            return mx.array(values, mx.float64 if name == "float64" else None)
        # mx.array would lose the dim order, and write out a broadcast in full.
        flat = view(tensor, geometry=((tensor._span[1] // values.itemsize,), None))
        return mx.as_strided(self._wrap_array(flat), tensor.shape, tensor.strides)

    def wrap(self, source: Any) -> Any:
        return self.framework.from_dlpack(source, copy=True)


ADAPTER = Mlx()
