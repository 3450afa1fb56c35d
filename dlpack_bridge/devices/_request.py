"""What device code is told of a call, and of the frameworks that take part in it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from dlpack_bridge._model.device import CPU_TYPE, CUDA, CUDA_MANAGED, Device, is_host
from dlpack_bridge._native import Tensor


class Kernels(NamedTuple):
    """A framework's means to rearrange CUDA memory, for which we have none of our own."""

    name: str
    can_read: Callable[[Tensor], bool]
    flatten: Callable[[Tensor, int], Tensor]  # a flat, row-major copy, made on that stream


class Streams(NamedTuple):
    """How a framework works on a device. The defaults describe one that we know nothing of."""

    current: Callable[[Device], int | None] = lambda device: None
    orders_exports: bool = True  # its `__dlpack__` acts on `stream`
    orders_imports: bool = False  # it passes its own stream to the `__dlpack__` of what it takes
    device_of: Callable[[object], Device | None] = lambda stream: None  # if a stream names one
    kernels: Kernels | None = None


UNKNOWN = Streams()


class Request(NamedTuple):
    """The caller's keywords, checked."""

    device: Device | None = None
    copy: bool | None = None
    stream: object = None
    consumer: Streams | None = None  # takes the tensor within this call, and nobody after it
    loaded_frameworks: Callable[[], Iterable[Streams]] = tuple


def is_relabelling(source: Device, target: Device) -> bool:
    """Whether the same memory counts as being on both."""
    if target.type == CPU_TYPE:  # JAX numbers several devices in the one host memory
        return is_host(source.type)
    return source.type == CUDA_MANAGED and target == (CUDA, source.id)
