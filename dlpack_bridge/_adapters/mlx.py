"""MLX, which copies whatever it imports."""

from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import REAL, Adapter, dtype_set
from dlpack_bridge._adapters.records import Detour, Source, Target
from dlpack_bridge._model.errors import LayoutError
from dlpack_bridge._native import Tensor

_MAX_EXTENT = 2**31 - 1


class Mlx(Adapter):
    name = "mlx"
    module = "mlx.core"
    requirement = "'mlx[cpu]'"
    honours_read_only = True  # by copying
    dtypes = (*(name for name in REAL if name != "float64"), "bfloat16", "complex64")
    alignment = 1
    ranks = (0, 64)
    capsule = "versioned"
    takes = "capsule"

    def _as_source(self, cls: type) -> Source:
        return Source(exports_eagerly=True, takes_version=False, takes_copy=False)

    def _as_target(self) -> Target:
        target = super()._as_target()
        return target._replace(
            layouts="gapless",  # it would copy the gaps too, and keep them
            detour=Detour(dtype_set("float64"), self._wrap_float64),  # from_dlpack would narrow it
            copying_type=self.framework.array,
        )

    def check(self, tensor: Tensor) -> None:
        if not 0 < tensor.size <= _MAX_EXTENT and max(tensor.shape) > _MAX_EXTENT:
            raise LayoutError(f"mlx takes extents up to {_MAX_EXTENT}, found shape {tensor.shape}")

    def _wrap_float64(self, tensor: Tensor, stream: object) -> Any:
        return self.framework.array(_native.to_ndarray(tensor), dtype=self.framework.float64)

    def wrap(self, source: Any) -> Any:
        return self.framework.from_dlpack(source, copy=True)


ADAPTER = Mlx()
