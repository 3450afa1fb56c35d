"""The CUDA Array Interface, in both directions."""

import functools
from collections.abc import Mapping
from typing import Any

from dlpack_bridge._model.array_interface import import_interface
from dlpack_bridge._model.device import CUDA, CUDA_MANAGED, Device
from dlpack_bridge._model.dtype import to_numpy
from dlpack_bridge._model.errors import DTypeError, InvalidTensorError, StreamError
from dlpack_bridge._model.streams import Streams
from dlpack_bridge._model.views import view
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices import _cuda_driver as cuda_driver
from dlpack_bridge.devices._base import NO_SYNC, check_numbered_stream
from dlpack_bridge.devices._cuda import CudaBackend, finished, pending_of, ready_on
from dlpack_bridge.devices._cuda_driver import driver


def _device_holding(address: int) -> Device:
    def attribute(which: int) -> int:
        return driver().get("cuPointerGetAttribute", which, address, kind="int *")

    managed = attribute(cuda_driver.ATTRIBUTE_IS_MANAGED)
    return Device(
        CUDA_MANAGED if managed else CUDA, attribute(cuda_driver.ATTRIBUTE_DEVICE_ORDINAL)
    )


def import_cuda_interface(x: object, interface: Any, owner: Streams) -> Tensor:
    if isinstance(interface, Mapping) and not isinstance(interface.get("data"), tuple):
        raise InvalidTensorError(f"data is {interface.get('data')!r}; it must be (address, flag)")
    tensor = import_interface(x, interface, Device(CUDA, 0))
    stream = interface.get("stream")
    try:
        check_numbered_stream(stream, tensor.device, reserved=(NO_SYNC, 0))
        CudaBackend().check_stream(stream, tensor.device)  # the driver would follow a false handle
    except StreamError as error:
        raise InvalidTensorError(f"the CUDA array interface is malformed: {error}") from None
    if tensor.size:
        tensor = view(tensor, device=_device_holding(tensor.data_ptr))
    # Before version 3 the interface says nothing about streams.
    if stream is None and interface.get("version") == 3:
        return finished(tensor, owner)
    return ready_on(tensor, stream, owner)


@functools.cache
def _our_stream(device_id: int) -> int:
    """The stream that our interface names. Consumers may keep it, so it is never destroyed."""
    with driver().current(device_id):
        return driver().get("cuStreamCreate", cuda_driver.STREAM_NON_BLOCKING)


def export_cuda_interface(tensor: Tensor) -> dict[str, Any]:
    dtype = tensor.dtype
    if dtype.lanes > 1 or dtype.bits < 8 or to_numpy(dtype).isbuiltin != 1:
        raise DTypeError(f"the CUDA array interface has no typestr for {dtype}; use __dlpack__")
    stream = None
    if not pending_of(tensor).is_finished:
        stream = _our_stream(tensor.device.id)
        pending_of(tensor).order(stream)
    return {
        "version": 3,
        "shape": tensor.shape,
        "strides": tensor._byte_strides,
        "typestr": to_numpy(dtype).str,
        "data": (tensor.data_ptr if tensor.size else 0, tensor.readonly),
        "stream": stream,
    }
