"""CuPy."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters import sparse_arrays
from dlpack_bridge._adapters.base import STANDARD, Adapter, dtype_set
from dlpack_bridge._adapters.guards import Guard
from dlpack_bridge._adapters.operations import Operations
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._adapters.worker import Worker
from dlpack_bridge._loading import once
from dlpack_bridge._model import rounding
from dlpack_bridge._model.byte_strided import import_byte_strided
from dlpack_bridge._model.device import CPU_TYPE, CUDA, ROCM, Device, known_device
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._model.errors import DeviceError
from dlpack_bridge._model.patterns import undoing
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for

# The first releases with versioned capsules and with bfloat16.
# A probe would need a GPU, and would start a context on it.
_VERSIONED_FROM, _BFLOAT16_FROM = (13, 4), (14,)


def _has_odd_strides(x: Any) -> bool:
    """Its export divides byte strides as unsigned numbers, and drops any remainder."""
    strides = x.strides
    return bool(min(strides, default=0) < 0 or math.gcd(*strides) % x.itemsize)


class CuPy(Adapter):
    name = "cupy"
    requirement = "cupy-cuda13x  # or the build for your CUDA version"
    dtypes = (*STANDARD, "bfloat16")
    layouts = "any"
    alignment = 1
    ranks = (0, 64)
    devices = ("cuda", "cuda_managed", "rocm")
    capsule = "versioned"
    takes = "capsule"
    _oldest = "13"
    _sparse_packages = ("cupyx",)

    def guards(self, cls: type) -> list[Guard]:
        return [Guard(_has_odd_strides, self._by_pointer, when="before")]

    def _as_source(self, cls: type) -> Source:
        operations = Operations(
            nudged=lambda x, source, target: rounding.nudged(
                x, source, target, self.framework.where
            ),
            extremes=lambda x: self.framework.stack([x.min(), x.max()]),
            where=self.framework.where,
        )
        return Source(
            operations=operations,
            takes_version=self._release >= _VERSIONED_FROM,
            device_as_target=lambda x: x.device,
        )

    def _unstrided_operations(self, cls: type) -> Operations | None:
        return sparse_arrays.of_cupy(cls)

    def _by_pointer(self, x: Any) -> Tensor:
        device, dtype = Device(*x.__dlpack_device__()), DType(x.dtype)
        tensor = import_byte_strided(
            x.data.ptr, x.shape, x.strides, dtype, owner=x, readonly=False, device=device
        )
        return backend_for(device.type).adopt(
            tensor, self.current_stream(device), self._streams_record
        )

    def _as_target(self, target: Target) -> Target:
        return target._replace(
            legacy=self._release < _VERSIONED_FROM,
            dtypes=target.dtypes if self._release >= _BFLOAT16_FROM else dtype_set(*STANDARD),
            devices=target.devices - {CPU_TYPE},
            allocator=lambda dtype, device: partial(self._empty, dtype, device),
        )

    def _empty(
        self, kind: DType, device: object, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        cupy, dtype, where = self.framework, to_numpy(kind), known_device(device)
        if device is not None and not (where and where.type in (CUDA, ROCM)):
            raise DeviceError(f"cupy cannot allocate on {device}")
        order = _native.dim_order((tuple(shape), tuple(strides)))
        with cupy.cuda.Device(where.id if where else None):
            made = cupy.empty([shape[axis] for axis in order], dtype)
            if dtype.kind == "b":  # not every byte is a bool
                made.fill(False)
        return made.transpose(undoing(order)) if order else made

    def current_stream(self, device: Device) -> int | None:
        handle: int = self.framework.cuda.get_current_stream(device.id).ptr
        return handle or (0 if device.type == ROCM else 1)  # DLPack's numbers for the default

    def _stream_keeper(self, device: Device) -> object:
        stream = self.framework.cuda.get_current_stream(device.id)
        return stream if type(stream) is self.framework.cuda.Stream else None  # not an external one

    @once
    def _is_for_rocm(self) -> bool:
        return bool(self.framework.cuda.runtime.is_hip)

    @once
    def _gpus_seen(self) -> int:
        try:
            return int(self.framework.cuda.runtime.getDeviceCount())
        except RuntimeError:  # there is no driver, or no GPU
            return 0

    def _current_device(self, device_type: int) -> Callable[[], int]:
        return self.framework.cuda.runtime.getDevice if self._gpus_seen else lambda: 0

    @once
    def _worker(self) -> Worker:
        return _Worker(self)


class _Worker(Worker):
    """Its kernels run on the current GPU, wherever their operands are."""

    takes_stream = True
    has_strides = True

    def plain(self, x: object) -> Any:
        return x if type(x) is self.framework.ndarray else None

    def take(self, tensor: Tensor) -> Any:
        with self.framework.cuda.Device(tensor.device.id):
            return super().take(tensor)

    @contextlib.contextmanager
    def scope(self, device: Device, stream: int | None) -> Iterator[None]:
        cuda = self.framework.cuda
        with cuda.Device(device.id):
            if stream in (None, self.adapter.current_stream(device)):
                yield
                return
            # Leaving a `with` block would forget a stream that the program had set by `use`.
            earlier = cuda.get_current_stream(device.id)
            self._stream_of(stream).use()
            try:
                yield
            finally:
                earlier.use()

    def _stream_of(self, handle: Any) -> Any:
        cuda = self.framework.cuda
        if handle in (0, 1):  # the default stream of ROCm and of CUDA
            return cuda.Stream.null
        if hasattr(cuda.Stream, "from_external"):
            return cuda.Stream.from_external(_Handle(handle))
        return cuda.ExternalStream(handle)

    def copy(self, x: Any, axes: Sequence[int] | None, dtype: DType | None) -> Any:
        x = x.transpose(axes) if axes else x
        return x.astype(to_numpy(dtype), order="C") if dtype else x.copy(order="C")

    def move(self, x: Any, device: Device) -> Any:
        return x.copy(order="C")

    def upload(self, tensor: Tensor, device: Device) -> Any:
        return self.framework.asarray(_native.to_ndarray(tensor), order="C", blocking=True)

    def download(self, x: Any) -> object:
        return x.get()


class _Handle:
    """A stream, in the protocol by which CUDA libraries pass them."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


ADAPTER = CuPy()
