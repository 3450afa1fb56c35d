"""The backend of each device type. One that needs a driver is loaded on first use."""

import functools

from dlpack_bridge._loading import loading
from dlpack_bridge._model.device import CUDA, CUDA_MANAGED, OPENCL, is_host
from dlpack_bridge.devices._base import Backend, HostBackend


@functools.cache
def backend_for(device_type: int) -> Backend:
    if is_host(device_type):
        return HostBackend()
    with loading():
        if device_type in (CUDA, CUDA_MANAGED):
            from dlpack_bridge.devices._cuda import CudaBackend

            return CudaBackend()
        if device_type == OPENCL:
            from dlpack_bridge.devices._opencl import OpenCLBackend

            return OpenCLBackend()
    return Backend()
