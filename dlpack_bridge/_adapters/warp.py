"""Warp. It counts strides in bytes, and its export rounds them down to whole elements."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import REAL, Adapter
from dlpack_bridge._adapters.guards import Gradient, Guard, refuse_gradient
from dlpack_bridge._adapters.operations import Operations, Relayout
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._adapters.worker import Worker
from dlpack_bridge._loading import once
from dlpack_bridge._model.byte_strided import import_byte_strided
from dlpack_bridge._model.device import CPU, CUDA, Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError, LayoutError
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.private_names import PrivateNames
from dlpack_bridge._model.views import view
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for

_INT32_MAX = 2**31 - 1


class Private(PrivateNames):
    framework, releases = "warp", "1.20"

    # Attributes of a vector or matrix dtype.
    scalar_type = "_wp_scalar_type_"
    shape = "_shape_"


class Warp(Adapter):
    name = "warp"
    requirement = "warp-lang"
    dtypes = (*REAL, "bfloat16")
    layouts = "any"
    alignment = 1
    ranks = (1, 4)
    devices = ("cuda",)
    takes = "capsule"
    _oldest = "1.20.1"
    _unclean_bools = "refuse"

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.array | self.framework.indexedarray)

    def guards(self, cls: type) -> list[Guard]:
        if not issubclass(cls, self.framework.array):
            return []
        return [
            Guard(self._has_odd_strides, self._by_pointer),
            Guard(lambda x: True, _exportable, when="failure"),
        ]

    def gradient(self, cls: type) -> Gradient | None:
        if not issubclass(cls, self.framework.array):
            return None
        cure = "warp.clone(array, requires_grad=False)"
        return Gradient(attrgetter("requires_grad"), self._detach, cure=cure)

    def _as_source(self, cls: type) -> Source:
        if not issubclass(cls, self.framework.array):
            return Source(unwrap=_refuse_indexed)
        return Source(
            unwrap=self._by_pointer_on_host,
            operations=Operations(
                has_state=attrgetter("requires_grad"),
                copy=self.framework.clone,
                detach=self._detach,
                device_of=attrgetter("device"),
                relayout=self._relayout,
            ),
            usual_device="cpu",
            is_usual=lambda x: x.device is None or x.device.is_cpu,
            device_as_target=attrgetter("device"),
            export=self.framework.to_dlpack,  # `__dlpack__()` would make the legacy stream wait
            takes_version=False,
        )

    def _has_odd_strides(self, x: Any) -> bool:
        if x.is_contiguous:
            return False
        size = self.framework.types.type_size_in_bytes(_scalar_type(x.dtype))
        return any(stride % size for stride in x.strides)

    def _by_pointer_on_host(self, x: Any) -> object:
        """Warp's own export is built with ctypes, which is slow."""
        if type(x) is not self.framework.array or _is_composite(x.dtype):
            return x
        return self._by_pointer(x) if x.ptr and x.device.is_cpu and not x.pinned else x

    def _by_pointer(self, x: Any) -> Tensor:
        dtype, inner_shape, inner_strides = _element_of(x.dtype)
        device = CPU if x.device.is_cpu else Device(CUDA, x.device.ordinal)
        tensor = import_byte_strided(
            x.ptr,
            (*x.shape, *inner_shape),
            (*x.strides, *inner_strides),
            dtype,
            owner=x,
            readonly=False,
            device=device,
        )
        if device is CPU:
            return tensor
        return backend_for(CUDA).adopt(tensor, self.current_stream(device), self._streams_record)

    def check(self, tensor: Tensor) -> None:
        low, high = tensor._span
        if high - low <= _INT32_MAX and 0 < tensor.size <= _INT32_MAX:
            return
        axes = zip(tensor.shape, tensor._byte_strides, strict=True)
        steps = [abs(stride) for n, stride in axes if n > 1 and tensor.size]
        if max([*tensor.shape, *steps], default=0) > _INT32_MAX:
            raise LayoutError(
                f"warp keeps extents and byte strides in 32 bits, too few for {tensor!r}"
            )

    def _as_target(self, target: Target) -> Target:
        self.framework.init()
        return target._replace(delivery=_native.DELIVER_TENSOR, wrap=self._wrap)

    def _wrap(self, tensor: Tensor) -> Any:
        # For an empty array, Warp allocates as much memory as the strides would reach.
        if not tensor.size:
            steps = tensor._byte_strides
            if min(steps) < 0 or max(steps) * max(*tensor.shape, 1) > _INT32_MAX:
                tensor = view(tensor, geometry=(tensor.shape, None))
        return self.framework.from_dlpack(_native.capsule_of(tensor, True))

    def current_stream(self, device: Device) -> int | None:
        if device.id >= self._gpus_seen:
            return None
        return self.framework.get_cuda_device(device.id).stream.cuda_stream or 1

    def _stream_keeper(self, device: Device) -> object:
        stream = self.framework.get_cuda_device(device.id).stream
        return stream if stream.owner else None

    def _current_device(self, device_type: int) -> Callable[[], int]:
        return lambda: self.framework.get_device("cuda").ordinal if self._gpus_seen else 0

    @once
    def _worker(self) -> Worker:
        return _Worker(self)

    @once
    def _gpus_seen(self) -> int:
        return int(self.framework.get_cuda_device_count())

    def _detach(self, x: Any) -> object:
        alias = self.framework.array(
            ptr=x.ptr, dtype=x.dtype, shape=x.shape, strides=x.strides, device=x.device
        )
        alias.dlpack_bridge_owner = x  # an array over a pointer keeps nothing alive
        return alias

    def _relayout(self, x: Any, change: Relayout) -> Any:
        if x.requires_grad:
            refuse_gradient("it in the required layout")
        replacement = change.by_engine()
        if not _is_composite(x.dtype):
            return replacement
        try:
            return self.framework.from_dlpack(replacement, dtype=x.dtype)
        except RuntimeError:
            raise LayoutError(
                "warp keeps the components of a vector or matrix together, and the required layout "
                "does not; pass an array of scalars"
            ) from None


class _Worker(Worker):
    """It always works on its own stream, as dropping a wrapper of another has side effects."""

    casts = False
    has_strides = True

    def takes(self, tensor: Tensor) -> bool:
        low, high = tensor._span  # its copies have 32-bit strides, which must not be negative
        return not low and high <= _INT32_MAX and super().takes(tensor)

    def copy(self, x: Any, axes: Sequence[int] | None, dtype: DType | None) -> Any:
        return self.framework.clone(x.transpose(axes) if axes else x)

    def move(self, x: Any, device: Device) -> Any:
        moved = self.framework.clone(x, device=str(device))
        if x.device.is_cpu != moved.device.is_cpu:  # it does not wait for pinned memory
            self.wait(x if moved.device.is_cpu else moved)
        return moved

    def empty(self, shape: Sequence[int], dtype: DType, device: Device) -> Any:
        own = getattr(self.framework, str(dtype))
        return self.framework.zeros(tuple(shape), dtype=own, device=str(device))

    def wait(self, x: Any) -> None:
        self.framework.synchronize_stream(x.device.stream)


def _refuse_indexed(x: object) -> object:
    raise BridgeError("an indexed array has no strided memory; pass array.contiguous()")


def _exportable(x: Any) -> Any:
    if x.device is None:
        raise BridgeError("this warp array is a type annotation, which has no data")
    _element_of(x.dtype)
    return x


def _is_composite(kind: Any) -> bool:
    """Whether it is the type of a vector or a matrix."""
    return isinstance(kind, type) and issubclass(kind, ctypes.Array)


def _scalar_type(kind: Any) -> Any:
    return Private.read(kind, Private.scalar_type) if _is_composite(kind) else kind


@functools.lru_cache(maxsize=256)
def _element_of(kind: Any) -> tuple[DType, tuple[int, ...], tuple[int, ...]]:
    """The dtype of one of Warp's element types, and the shape and byte strides within it."""
    try:
        dtype = DType(_scalar_type(kind))
    except TypeError:
        raise DTypeError("DLPack has no dtype for a warp struct; use array.numpy()") from None
    shape = tuple(Private.read(kind, Private.shape)) if _is_composite(kind) else ()
    return dtype, shape, tuple(stride * dtype.bits // 8 for stride in row_major(shape))


ADAPTER = Warp()
