"""MLX, which copies whatever it imports."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import REAL, Adapter, dtype_set
from dlpack_bridge._adapters.records import (
    ON_FAILURE,
    Description,
    Detour,
    Guard,
    Operations,
    Relayout,
    Source,
    Target,
    Wanted,
)
from dlpack_bridge._model.device import Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, LayoutError
from dlpack_bridge._model.patterns import undoing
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
        # It cannot be asked whether a transform follows an array, so all are treated as if one did.
        operations = Operations(
            carries=lambda x: True,
            copy=self._copy,
            detach=self.framework.stop_gradient,
            cast=self._cast,
            relayout=self._relayout,
            describe=lambda x: Description(x.shape, x.dtype),
            arrange=self._arrange,
            bar_gradient=self._bar_gradient,
        )
        return Source(
            (bfloat16,),
            operations=operations,
            rebind=self._rebind,
            exports_eagerly=True,
            takes_version=False,
            takes_copy=False,
            usual_device="cpu",
            device_as_target=lambda x: "cpu",
        )

    def _in_order(self, x: Any, order: Sequence[int], *, copy: bool) -> Any:
        mx = self.framework
        x = x.transpose(order) if order else x
        if copy:  # MLX has no call that promises one; this is exact, and works in every transform
            flip = mx.logical_not if x.dtype == mx.bool_ else mx.negative
            x = flip(flip(x))
        x = mx.contiguous(x)
        return x.transpose(undoing(order)) if order else x

    def _copy(self, x: Any) -> Any:
        try:
            order = _native.from_dlpack(x).layout.dim_order
        except BridgeError:  # it is being traced
            order = ()
        return self._in_order(x, order, copy=True)

    def _cast(self, x: Any, dtype: DType) -> Any:
        mx = self.framework
        is_wide = dtype == "float64" or x.dtype == mx.float64  # which only the CPU has
        own = mx.bool_ if dtype == "bool" else getattr(mx, str(dtype))
        return x.astype(own, stream=mx.cpu if is_wide else None)

    def _target_on(self, device: object) -> tuple[Target, Device | None]:
        """MLX has unified memory, so each of its devices stands for the host."""
        is_own = isinstance(device, self.framework.Device | self.framework.DeviceType)
        return super()._target_on("cpu" if is_own else device)

    def _relayout(self, x: Any, change: Relayout) -> Any:
        order = _native.dim_order((x.shape, change.strides))
        return x if change.is_view else self._in_order(x, order, copy=True)

    def _arrange(self, x: Any, wanted: Wanted) -> Any:
        if wanted.copy is False or not (wanted.copy or wanted.dim_order or wanted.dense):
            return x
        return self._in_order(x, wanted.dim_order or (), copy=bool(wanted.copy))

    def _bar_gradient(
        self, inputs: Sequence[Any], results: Sequence[Any], refusal: Callable[[], Exception]
    ) -> Any:
        def refuse(*arguments: object) -> None:
            raise refusal()

        function = self.framework.custom_function(lambda *inputs: [*results])
        function.vjp(refuse)
        function.jvp(refuse)
        return function(*inputs)

    def _rebind(self, x: Any, values: Tensor) -> None:
        """A write to its memory would also change its copies, and results not yet computed."""
        x[slice(None) if x.ndim else None] = _native.convert(values, "mlx")

    def _as_bits(self, x: Any) -> Tensor:
        """For the releases that do not export bfloat16."""
        return view(_native.from_dlpack(x.view(self.framework.uint16)), dtype=DType("bfloat16"))

    def _as_target(self) -> Target:
        # from_dlpack would narrow it.
        float64 = Detour(dtype_set("float64"), lambda tensor, stream: self._wrap_array(tensor))
        target = super()._as_target()
        target = target._replace(
            layouts="gapless",  # it would copy the gaps too, and keep them
            detour=float64,
            adds_bool_bytes=True,
            copies=True,
            copying_type=self.framework.array,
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
