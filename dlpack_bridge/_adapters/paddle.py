"""Paddle. Its Python layer takes "uint16" to mean bfloat16, so that dtype is refused."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import STANDARD, Adapter
from dlpack_bridge._adapters.guards import Gradient, Guard
from dlpack_bridge._adapters.operations import Operations, Relayout, Unstrided
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._adapters.unstrided import refusal
from dlpack_bridge._adapters.worker import Worker
from dlpack_bridge._loading import once
from dlpack_bridge._model import rounding
from dlpack_bridge._model.device import CPU_TYPE, CUDA, Device, known_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DeviceError
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.patterns import undoing
from dlpack_bridge._model.private_names import Name, PrivateNames
from dlpack_bridge._model.views import view
from dlpack_bridge._native import Tensor

# What Paddle does not take from NumPy goes in as integers of the same width.
_AS_INTEGERS = {
    DType(name): DType(f"int{DType(name).bits}")
    for name in ("uint32", "uint64", "bfloat16", "float8_e4m3fn", "float8_e5m2")
}


class Private(PrivateNames):
    framework, releases = "paddle", "3.3"

    has_memory = Name("paddle:Tensor._is_dense_tensor_hold_allocation")
    bump_version = Name("paddle:Tensor._bump_inplace_version")


def _has_memory(x: Any) -> bool:
    """The public way to ask, which is slower."""
    return bool(x.is_dense()) and x.data_ptr() is not None


def _has_plain_strides(tensor: Tensor) -> bool:
    """Whether its strides are row-major, or are such that losing them does no harm."""
    return tensor.strides == row_major(tensor.shape) or tensor.ndim == 1 or not tensor.size


def _sparse_like(x: Any, values: Any, coordinates: Any = None) -> Any:
    sparse = ADAPTER.framework.sparse
    keywords = {"shape": x.shape, "place": x.place, "stop_gradient": values.stop_gradient}
    if x.is_sparse_csr():
        return sparse.sparse_csr_tensor(x.crows().clone(), x.cols().clone(), values, **keywords)
    coordinates = x.indices().clone() if coordinates is None else coordinates
    return sparse.sparse_coo_tensor(coordinates, values, **keywords)


def _map_values(x: Any, function: Callable[[Any], Any]) -> Any:
    paddle, values = ADAPTER.framework, x.values()
    if x.is_sparse_csr() or x.nnz() < 2:
        return _sparse_like(x, function(values))
    if x.stop_gradient:
        x = paddle.sparse.coalesce(x)
        return _sparse_like(x, function(x.values()), x.indices())
    # `coalesce` would cut the gradient.
    coordinates, places = paddle.unique(x.indices(), return_inverse=True, axis=1)
    zeros = paddle.zeros_like(values[: coordinates.shape[1]])
    return _sparse_like(x, function(paddle.index_add(zeros, places, 0, values)), coordinates)


_SPARSE = Unstrided(
    "sparse", "tensor.to_dense()", lambda x: int(x.values().size * x.element_size()), _map_values
)


def _copy(x: Any) -> Any:
    """`clone` fails on a sparse tensor."""
    return _sparse_like(x, x.values().clone()) if x.is_sparse() else x.clone()


def _refuse(x: Any) -> object:
    if x.is_sparse():
        raise refusal(x, _SPARSE)
    if x.is_dist():
        raise BridgeError("this paddle tensor is distributed; pass unshard_dtensor(tensor)")
    raise BridgeError("this paddle tensor has no data: it was cleared or never initialised")


def _arrange(x: Any, order: Sequence[int], dtype: DType) -> Any:
    """Paddle has no tracers here, so this serves only a cast, whose result is row-major."""
    return x.transpose(order).astype(str(dtype)).transpose(undoing(order))


def _where(condition: Any, value: float, x: Any) -> Any:
    paddle = ADAPTER.framework
    return paddle.where(condition, paddle.full_like(x, value), x)


def _extremes(x: Any) -> Any:
    paddle, x = ADAPTER.framework, x.detach()
    if x.is_floating_point():  # its reductions need not pass on a NaN
        x = _where(paddle.isnan(x), math.inf, x)
    return paddle.stack([x.min(), x.max()])


class Paddle(Adapter):
    name = "paddle"
    requirement = "paddlepaddle"
    dtypes = (
        *(name for name in STANDARD if name != "uint16"),
        *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
    )
    layouts = "non_negative"
    alignment = 1
    ranks = (0, 9)
    devices = ("cuda",)
    capsule = "versioned"
    _oldest = "3.3.1"
    _unclean_bools = "copy"
    _alignments = (("complex128", 16),)  # its kernels crash on less

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Tensor)

    def guards(self, cls: type) -> list[Guard]:
        # The exchange table checks nothing, and crashes on a tensor that was cleared.
        return [Guard(Private.has_memory or _has_memory, _refuse, when="before", negate=True)]

    def gradient(self, cls: type) -> Gradient:
        return Gradient(
            self.framework.Tensor.stop_gradient,
            self.framework.Tensor.detach,
            negate=True,
            is_recording=self.framework.is_grad_enabled,
            cure="tensor.detach()",
        )

    def _as_source(self, cls: type) -> Source:
        base = self.framework.Tensor
        return Source(
            operations=Operations(
                has_state=lambda x: not x.stop_gradient or x.is_sparse(),
                unstrided=lambda x: _SPARSE if x.is_sparse() else None,
                copy=_copy,
                detach=base.detach,
                device_of=lambda x: x.place,
                move=self._move,
                cast=lambda x, dtype: x.astype(str(dtype)),
                nudged=partial(rounding.nudged, where=self.framework.where, detach=base.detach),
                extremes=_extremes,
                where=_where,
                relayout=self._relayout,
                arrange=_arrange,
            ),
            usual_device="cpu",
            is_usual=lambda x: x.place.is_cpu_place(),
            device_as_target=lambda x: x.place,
            will_write=lambda x: Private.bump_version(x),
            table=getattr(base, "__dlpack_c_exchange_api__", None) if cls is base else None,
        )

    def _as_target(self, target: Target) -> Target:
        return target._replace(frozen_type=self.framework.Tensor)

    @once
    def _gpus_seen(self) -> int:
        paddle = self.framework
        return int(paddle.device.cuda.device_count()) if paddle.is_compiled_with_cuda() else 0

    def _device_named(self, name: str) -> object:
        return "cuda" if name == "gpu" else name

    def _current_device(self, device_type: int) -> Callable[[], int]:
        def current() -> int:
            device = known_device(self.framework.device.get_device())
            return device.id if device and device.type == device_type else 0

        return current

    def current_stream(self, device: Device) -> int | None:
        if device.type != CUDA or device.id >= self._gpus_seen:
            return None
        _, handle = self.framework.device.current_stream(f"gpu:{device.id}").__cuda_stream__()
        return int(handle) or 1

    @once
    def _worker(self) -> Worker:
        return _Worker(self)

    def _move(self, x: Any, device: Device) -> Any:
        if device.type == CPU_TYPE:
            return x.cpu()
        if device.type != CUDA or not self.framework.is_compiled_with_cuda():
            raise DeviceError(f"this Paddle has no device {device}")
        return x.cuda(device.id)

    @once
    def _host(self) -> Any:
        return self.framework.CPUPlace()

    def wrap(self, source: Any) -> Any:
        """Host memory goes in as a NumPy array, since Paddle 3.3 mishandles DLPack's deleters.

        It files them by address, so a second import of one address leaks the first. And it calls
        them under one lock, so freeing an import that holds another import hangs for ever.
        """
        if not source._on_host:
            return self.framework.from_dlpack(source)
        if not self.framework.in_dynamic_mode():
            with self.framework.base.dygraph.guard():  # making a Tensor would crash
                return self.wrap(source)
        if source.dtype not in _AS_INTEGERS:
            array = _native.to_ndarray(source)
            if array.flags.c_contiguous and (1 not in array.shape or _has_plain_strides(source)):
                return self.framework.Tensor(array, self._host, False, True)  # True: zero-copy
        return self._view_of_flat(source)

    def _view_of_flat(self, source: Tensor) -> Any:
        dtype = source.dtype
        geometry = (source._span[1] * 8 // dtype.bits,), None
        flat = self.wrap(view(source, geometry=geometry, dtype=_AS_INTEGERS.get(dtype)))
        result = flat.as_strided(source.shape, (1,) if source.shape == (1,) else source.strides)
        return result.view(getattr(self.framework, str(dtype))) if dtype in _AS_INTEGERS else result

    def _relayout(self, x: Any, change: Relayout) -> Any:
        replacement = change.by_engine()
        if x.stop_gradient:
            return replacement
        methods = {
            "forward": staticmethod(lambda context, x: replacement),
            "backward": staticmethod(lambda context, gradient: gradient),
        }
        base = self.framework.autograd.PyLayer
        return type(base)("Relayout", (base,), methods).apply(x)


class _Worker(Worker):
    host_alignment = 16
    has_strides = True

    def has(self, dtype: DType) -> bool:
        return (dtype == "bfloat16" or dtype not in _AS_INTEGERS) and super().has(dtype)

    def plain(self, x: Any) -> Any:
        return x.detach() if isinstance(x, self.framework.Tensor) else None

    def scope(self, device: Device, stream: int | None) -> AbstractContextManager[object]:
        paddle = self.framework
        place = paddle.CUDAPlace(device.id) if device.type == CUDA else paddle.CPUPlace()
        return paddle.device.device_guard(place)  # type: ignore[no-any-return]

    def copy(self, x: Any, axes: Sequence[int] | None, dtype: DType | None) -> Any:
        x = self.permuted(x, axes) if axes else x
        return (x.astype(str(dtype)) if dtype else x.clone()).contiguous()

    def empty(self, shape: Sequence[int], dtype: DType, device: Device) -> Any:
        return self.framework.zeros(shape, str(dtype))


ADAPTER = Paddle()
