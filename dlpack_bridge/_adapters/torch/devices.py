"""PyTorch's devices, and its own ways to work on their memory. Loaded once PyTorch is."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.releases import parse_release
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.worker import Worker, failure
from dlpack_bridge._model import device_names
from dlpack_bridge._model.device import (
    CPU,
    CPU_TYPE,
    CUDA,
    EXT_DEV,
    MAIA,
    METAL,
    ONEAPI,
    ROCM,
    Device,
    known_device,
)
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DeviceError
from dlpack_bridge._native import Tensor

torch: Any = sys.modules["torch"]
PLACING_ERRORS = RuntimeError, AssertionError, ImportError
# PyTorch 2.9 exports a slice on MPS without its offset.
MISEXPORTS_MPS = parse_release(torch.__version__) < (2, 10) and torch.backends.mps.is_built()
_GPU = ROCM if torch.version.hip else CUDA
_NAMES = {_GPU: "cuda", METAL: "mps", ONEAPI: "xpu", MAIA: "maia", EXT_DEV: "privateuseone"}
_HOST = torch.device("cpu")
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


def is_on_other_device(x: Any) -> bool:
    return not (x.is_cpu or x.is_cuda or x.is_meta)


def device_of(x: Any) -> Device:
    """A device that DLPack has no name for counts as an extension."""
    return CPU if x.is_cpu else known_device(x.device) or Device(EXT_DEV, x.device.index or 0)


def exported(x: Any) -> Tensor | None:
    """For a tensor on another device. None if its back end has no memory that DLPack describes."""
    try:
        if (x.is_mps and MISEXPORTS_MPS) or (x.numel() and not x.untyped_storage().data_ptr()):
            return None
        return _native.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach()))
    except (RuntimeError, ValueError, BufferError):
        return None


@functools.lru_cache(maxsize=256)
def _numbered(device: Device) -> Any:
    if device.type == CPU_TYPE:
        return _HOST
    if device.type not in _NAMES:
        raise DeviceError(f"this torch cannot put a tensor on {device}")
    return torch.device(_NAMES[device.type], device.id)


def own_device(device: object) -> Any:
    where = device if type(device) is Device else known_device(device)
    return (device or _HOST) if where is None else _numbered(where)


def current_device(device_type: int) -> Callable[[], int]:
    if device_type == _GPU:  # the commonest
        cuda = torch.cuda
        return lambda: cuda.current_device() if cuda.is_initialized() else 0
    name = _NAMES.get(device_type, "cpu")
    return functools.partial(device_names.current_id, torch.device(name))


def has_back_end(device_type: int) -> bool:
    """Whether this build has devices of that type. GPUs must be counted as well."""
    if device_type == _GPU:
        return True
    if (name := _NAMES.get(device_type)) is None:
        return False
    # An extension's module may be set at any time, under the name that it has chosen.
    module = getattr(torch, torch.device(name).type, None)
    return module is not None and bool(getattr(module, "is_available", lambda: True)())


def moved(x: Any, device: object) -> Any:
    try:
        return x.to(own_device(device))
    except PLACING_ERRORS as error:
        raise failure("torch", device, error) from error


def _outside_transforms() -> Any:
    """A transform that is under way would wrap the results, which are constants to it."""
    return (Private.no_transforms or contextlib.nullcontext)()


class TorchWorker(Worker):
    takes_stream = has_strides = True

    def permuted(self, x: Any, axes: Sequence[int]) -> Any:
        return x.permute(axes)

    def plain(self, x: Any) -> Any:
        return x.detach() if type(x) in _PLAIN_TYPES else None

    def scope(self, device: Device, stream: int | None) -> AbstractContextManager[object]:
        if stream is None or device.type != _GPU:
            return _outside_transforms()  # type: ignore[no-any-return]
        return _on_stream(device, stream)

    def copy(self, x: Any, axes: Sequence[int] | None, dtype: DType | None) -> Any:
        x, row_major = x.permute(axes) if axes else x, torch.contiguous_format
        if dtype is None:
            return x.clone(memory_format=row_major)
        return x.to(getattr(torch, str(dtype)), memory_format=row_major, copy=True)

    def move(self, x: Any, device: Device) -> Any:
        return x.to(_numbered(device), copy=True)


@contextlib.contextmanager
def _on_stream(device: Device, handle: int) -> Iterator[None]:
    cuda = torch.cuda
    if handle in (0, 1):  # the default stream of ROCm and of CUDA
        stream = cuda.default_stream(device.id)
    else:
        stream = cuda.ExternalStream(handle, device.id)
    with _outside_transforms(), cuda.stream(stream):
        yield
