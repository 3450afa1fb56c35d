"""The moves that no framework makes: a new label, or a backend's own upload or download."""

from collections.abc import Callable, Collection
from functools import partial

from dlpack_bridge import _native
from dlpack_bridge._model.device import (
    CPU,
    CPU_TYPE,
    CUDA,
    CUDA_MANAGED,
    OPENCL,
    Device,
    is_host,
    is_relabelling,
    type_name,
)
from dlpack_bridge._model.errors import DeviceError
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.views import IS_COPY, meta_tensor, view
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for


def label_for(
    device: Device, framework: str, device_types: Collection[int], *, was_asked: bool
) -> Device:
    """The name by which a framework knows `device`: managed memory may pass as CUDA memory.

    It raises if the framework takes no such memory. `was_asked` says that the caller named it.
    """
    if (CPU_TYPE if is_host(device.type) else device.type) in device_types:
        return device
    if device.type == CUDA_MANAGED and CUDA in device_types:
        return Device(CUDA, device.id)
    known = " or ".join(sorted(map(type_name, device_types)))
    if CPU_TYPE in device_types:
        fix = 'device="cpu"'
    else:
        fix = "its queue as stream=" if OPENCL in device_types else 'device="cuda:0"'
    fix += " instead" if was_asked else " to move it"
    raise DeviceError(f"{framework} takes memory on {known}, not {device}; pass {fix}")


def plan_move(
    tensor: Tensor, target: Device, options: Options
) -> tuple[Callable[[Tensor], Tensor], Tensor, bool]:
    """A function that moves it, its result's meta tensor, and whether that is a copy.

    It goes to or from the host, unless it only gets a new label.
    """
    source = tensor.device
    if is_relabelling(source, target):
        return (lambda tensor: view(tensor, device=target)), view(tensor, device=target), False
    if target == CPU:
        shares, move = False, partial(backend_for(source.type).download, options=options)
        backend_for(source.type).check_download(tensor, options)
    elif is_host(target.type):
        raise DeviceError(f"cannot move a tensor from {source} to {target}; use cpu")
    else:
        backend = backend_for(target.type)
        backend.check_upload(target, options)
        shares = backend.shares_host_memory(tensor, options)
        move = partial(backend.upload, device=target, options=options)
    strides = tensor.strides if shares else _native.nearest_dense_strides(tensor)
    flags = tensor._flags & ~_native.TENSOR_PEEKED if shares else IS_COPY
    return move, meta_tensor(tensor.shape, tensor.dtype, target, strides, flags), not shares
