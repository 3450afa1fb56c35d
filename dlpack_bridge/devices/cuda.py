"""CUDA helpers. The driver is loaded on first use."""

import threading
import weakref

from dlpack_bridge import _native
from dlpack_bridge._model.device import CUDA, parse_device
from dlpack_bridge._model.errors import BridgeError, DeviceError, located
from dlpack_bridge._model.views import READ_ONLY
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices import _cuda_driver as cuda_driver
from dlpack_bridge.devices._cuda import OURS, finished
from dlpack_bridge.devices._cuda_gpu import Gpu, gpu_for

__all__ = ["map_host"]


class _Registration:
    """Page-locked host memory. The driver refuses to lock a byte twice, so views share one."""

    def __init__(self, host: Tensor, start: int, stop: int, context: int) -> None:
        cuda = cuda_driver.driver()
        flags = cuda_driver.REGISTER_DEVICE_MAP | cuda_driver.REGISTER_PORTABLE
        if host.readonly:
            flags |= cuda_driver.REGISTER_READ_ONLY
        cuda.call("cuMemHostRegister_v2", start, stop - start, flags)
        self.start, self.stop, self.readonly = start, stop, host.readonly
        self._unlock = cuda.finalizer(
            ("cuCtxPushCurrent_v2", context),
            ("cuMemHostUnregister", start),
            ("cuCtxPopCurrent_v2", 0),
            keep=host,
        )


_registrations: weakref.WeakSet[_Registration] = weakref.WeakSet()
_lock = threading.RLock()


def _page_locked(host: Tensor, gpu: Gpu) -> _Registration | None:
    """Page-lock the memory, or reuse our lock on it. None if another library has pinned it."""
    start, stop = (host.data_ptr + end for end in host._span)
    with _lock:
        for ours in _registrations:
            if ours.start <= start and stop <= ours.stop and host.readonly >= ours.readonly:
                return ours
            if ours.start < stop and start < ours.stop:
                raise DeviceError(
                    "part of this memory is already mapped, or mapped read-only; "
                    "map the whole writable array first, and then its views"
                )
        if all(map(cuda_driver.driver().is_pinned, (start, stop - 1))):
            return None
        gpu.before_allocating(cuda_driver.LEGACY_STREAM, "page-lock memory")
        registration = _Registration(host, start, stop, gpu.find_context())
        _registrations.add(registration)
        return registration


def map_host(x: object, /, *, device: object = "cuda:0") -> Tensor:
    """Page-lock the host memory of `x` and return a CUDA view of it, without a copy.

    Kernels then read and write it across the bus. The memory is unlocked when the view and its
    exports have gone, after waiting for the device. Memory that is already pinned is only mapped.

    Parameters
    ----------
    x
        A tensor in host memory.
    device
        The GPU that is to see it.

    Examples
    --------
    >>> print(map_host(numpy.zeros(1024)).device)  # doctest: +SKIP
    cuda:0
    """
    where = parse_device(device)
    if where.type != CUDA:
        raise ValueError(f"map_host needs a CUDA device, not {where}")
    cuda, gpu = cuda_driver.driver(), gpu_for(where.id)
    with cuda.current(where.id):
        try:
            host = _native.require(x, device="cpu", copy=False)
        except BridgeError as error:
            located(error, "map_host()")
            raise
        owner: object = host
        address = 0
        if host.size:
            _native.hold_bytes(host)
            kept = host, _page_locked(host, gpu)
            address = cuda.get("cuMemHostGetDevicePointer_v2", host.data_ptr, 0)
            owner = gpu.held(keep=kept)
    flags = READ_ONLY if host.readonly else 0
    fields = address, 0, host.shape, host.strides, host.dtype, where, flags
    return finished(_native.from_fields(*fields, owner, None), OURS)
