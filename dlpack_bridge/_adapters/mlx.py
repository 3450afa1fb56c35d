"""MLX, which copies whatever it imports."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import REAL, Adapter, dtype_set
from dlpack_bridge._adapters.guards import Gradient, Guard, TapeGradient
from dlpack_bridge._adapters.operations import Operations, Relayout, TensorMeta
from dlpack_bridge._adapters.source import Source, StateCheck
from dlpack_bridge._adapters.target import Fallback, Target
from dlpack_bridge._loading import once
from dlpack_bridge._model import rounding
from dlpack_bridge._model.device import Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, LayoutError
from dlpack_bridge._model.patterns import undoing
from dlpack_bridge._model.private_names import PrivateNames
from dlpack_bridge._model.views import view
from dlpack_bridge._native import Tensor

_MAX_EXTENT = 2**31 - 1


class Private(PrivateNames):
    framework, releases = "mlx", "0.31 to 0.32"

    is_tracer = "_ZNK3mlx4core5array9is_tracerEv"  # mlx::core::array::is_tracer() const


def _address_of_array(x: Any) -> ctypes.c_void_p:
    """A nanobind object starts with the offset of the C++ object inside it."""
    offset = ctypes.c_int32.from_address(id(x) + object.__basicsize__).value
    if not object.__basicsize__ < offset < type(x).__basicsize__:
        raise ValueError("the array lies elsewhere")
    address = ctypes.c_void_p(id(x) + offset)
    vars(address)["array"] = x  # so that it lives as long as its address is used
    return address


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
    _unclean_bools = "copy"

    def guards(self, cls: type) -> list[Guard]:
        return [Guard(lambda x: x.dtype == self.framework.bfloat16, self._as_bits, when="failure")]

    def gradient(self, cls: type) -> Gradient:
        # It names no cure, since MLX still counts the result of `stop_gradient` as followed.
        detach = self.framework.stop_gradient
        return TapeGradient(self._is_followed, detach, no_tape=self._in_transform)

    def _as_source(self, cls: type) -> Source:
        operations = Operations(
            has_state=lambda x: True,  # an import would only cost it a copy
            copy=self._copy,
            detach=self.framework.stop_gradient,
            cast=self._cast,
            nudged=self._nudged,
            relayout=self._relayout,
            describe=lambda x: TensorMeta(x.shape, x.dtype),
            arrange=self._arrange,
            bar_gradient=self._bar_gradient,
        )
        return Source(
            # In 0.31 an export holds only the Python object, and `x[0] = 1` frees its old memory.
            unwrap=self.framework.array.__copy__,
            operations=operations,
            read_only=True,  # its copies and its pending results share the memory
            rebind=self._rebind,
            exports_eagerly=True,
            takes_version=False,
            usual_device="cpu",
            device_as_target=lambda x: "cpu",
        )

    def _is_followed(self, x: Any) -> bool:
        mx = self.framework
        if not mx.issubdtype(x.dtype, mx.inexact):
            return False
        try:
            mx.async_eval(mx.stop_gradient(x))
        except ValueError:  # which it raises only if a transform follows the array
            return True
        return False

    @once
    def _in_transform(self) -> StateCheck:
        """Whether a transform is under way. `_is_followed` takes 30 times as long as an import.

        MLX has no call that tells. But an array that one transform has left behind counts as a
        tracer whenever another is under way, and its C++ library answers that quickly.
        """
        mx, left = self.framework, []

        def leave_one(x: Any) -> Any:
            left.append(-x)
            return x

        def ask(x: Any) -> Any:
            answers.append(is_tracer(array))
            return x

        answers: list[bool] = []
        try:
            is_tracer = ctypes.PyDLL(mx.__file__)[Private.is_tracer]
            is_tracer.restype = ctypes.c_bool
            mx.grad(leave_one)(mx.array(0.0))
            array = _address_of_array(left[0])
            mx.grad(ask)(mx.array(0.0))
        except (AttributeError, OSError, ValueError):
            pass
        return (
            StateCheck(is_tracer, False, (array,)) if answers == [True] else StateCheck(bool, None)
        )

    def _arrange(
        self, x: Any, order: Sequence[int], dtype: DType | None = None, copy: bool = False
    ) -> Any:
        mx = self.framework
        x = x.transpose(order) if order else x
        if dtype:
            x = self._cast(x, dtype)
        elif copy:  # MLX has no call that promises one; this is exact, and works in every transform
            flip = mx.logical_not if x.dtype == mx.bool_ else mx.negative
            x = flip(flip(x))
        x = mx.contiguous(x, stream=mx.cpu if x.dtype == mx.float64 else None)
        return x.transpose(undoing(order)) if order else x

    def _copy(self, x: Any) -> Any:
        try:
            order = _native.convert(x, Tensor, detach=True).layout.dim_order
        except BridgeError:  # it is being traced
            order = ()
        return self._arrange(x, order, copy=True)

    def _cast(self, x: Any, dtype: DType) -> Any:
        mx = self.framework
        is_wide = dtype == "float64" or x.dtype == mx.float64  # which only the CPU has
        own = mx.bool_ if dtype == "bool" else getattr(mx, str(dtype))
        return x.astype(own, stream=mx.cpu if is_wide else None)

    def _nudged(self, x: Any, source: DType, target: DType) -> Any:
        mx = self.framework
        with mx.stream(mx.cpu):  # only the CPU has float64
            return rounding.nudged(x, source, target, mx.where, mx.stop_gradient)

    def _target_on(self, device: object) -> tuple[Target, Device | None]:
        """MLX has unified memory, so each of its devices stands for the host."""
        is_own = isinstance(device, self.framework.Device | self.framework.DeviceType)
        return super()._target_on("cpu" if is_own else device)

    def _relayout(self, x: Any, change: Relayout) -> Any:
        order = _native.dim_order((x.shape, change.strides))
        return x if change.is_view else self._arrange(x, order, copy=True)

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
        """MLX 0.31 does not export bfloat16."""
        return view(_native.from_dlpack(x.view(self.framework.uint16)), dtype=DType("bfloat16"))

    def _as_target(self, target: Target) -> Target:
        # from_dlpack would narrow it.
        float64 = Fallback(dtype_set("float64"), lambda tensor, stream: self._wrap_array(tensor))
        target = target._replace(
            layouts="gapless",  # it would copy the gaps too, and keep them
            fallback=float64,
            copies=True,
            copying_type=self.framework.array,
        )
        if hasattr(self.framework, "from_dlpack"):
            return target
        # MLX 0.31 takes only arrays.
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
