"""A framework's streams, and the ways in which a caller may name one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dlpack_bridge._model.device import Device
from dlpack_bridge._model.errors import StreamError


class Streams(NamedTuple):
    """How a framework works on a device. The defaults describe one that we know nothing of."""

    current: Callable[[Device], int | None] = lambda device: None
    # An object that keeps the current stream from being destroyed, or None if nothing can.
    keeper: Callable[[Device], object] = lambda device: None
    orders_exports: bool = True  # its `__dlpack__` acts on `stream`
    exports_finished: bool = False  # no work on an export is pending
    orders_imports: bool = False  # it passes its own stream to the `__dlpack__` of what it takes
    device_of: Callable[[object], Device | None] = lambda stream: None  # an OpenCL queue has one
    adapter: Any = None


UNKNOWN = Streams()
# Where PyTorch before 2.10 and CuPy 13 keep the handle, as they lack `__cuda_stream__`.
_HANDLES = {"torch": "cuda_stream", "cupy": "ptr"}


def handle_of(stream: Any) -> object:
    """The handle of a framework's CUDA stream. Anything else is given back as it is."""
    if not hasattr(stream, "__cuda_stream__"):
        name = _HANDLES.get(str(type(stream).__module__).partition(".")[0])
        return getattr(stream, name, stream) if name else stream
    described = stream.__cuda_stream__
    match described() if callable(described) else described:  # it was a property at first
        case (0, int(handle)):
            return handle
        case other:
            raise StreamError(f"__cuda_stream__ must give (0, handle), not {other!r}")
