"""A framework's streams and kernels, as the device backends use them."""

from collections.abc import Callable
from typing import NamedTuple

from dlpack_bridge._model.device import Device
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
    device_of: Callable[[object], Device | None] = lambda stream: None  # an OpenCL queue has one
    kernels: Kernels | None = None


UNKNOWN = Streams()
