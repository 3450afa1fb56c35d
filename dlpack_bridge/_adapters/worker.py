"""A framework as the one that allocates, copies, casts and moves device memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._model.device import CPU, Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DeviceError
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.streams import Streams
from dlpack_bridge._native import Tensor

AS_IT_WORKS: AbstractContextManager[object] = nullcontext()
_OUT_OF_MEMORY = "allocate", "out of memory", "resource_exhausted", "oom when"


def _cause_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def is_out_of_memory(error: Exception) -> bool:
    return any(words in _cause_of(error).lower() for words in _OUT_OF_MEMORY)


def failure(name: str, device: object, error: Exception) -> Exception:
    """What to raise for a framework's own error on a device."""
    if is_out_of_memory(error):
        return MemoryError(_cause_of(error))
    return DeviceError(f"{name} cannot put this tensor on {device}: {_cause_of(error)}")


class Worker:
    """Each operation gives a new, row-major tensor of the framework's, from its own allocator.

    They run inside `scope`, on plain tensors. `_convert/jobs.py` orders the streams around them.
    """

    copies = True  # it has `copy` and `move`
    casts = True  # `copy` takes a dtype
    takes_stream = False  # `scope` does
    host_alignment = 1  # what `upload` needs
    has_strides = False  # it has `permuted`

    def __init__(self, adapter: Any) -> None:
        self.adapter, self.framework, self.name = adapter, adapter.framework, adapter.name
        self.target, self._compiled = adapter._target

    @property
    def streams(self) -> Streams:
        found: Streams = self.adapter._streams_record
        return found

    def has(self, dtype: DType) -> bool:
        """Whether its kernels work on that dtype."""
        return dtype in self.target.dtypes and dtype.lanes == 1

    def takes(self, tensor: Tensor) -> bool:
        """Whether it can work on a device tensor like this one."""
        if tensor.device.type not in self.target.devices or not self.has(tensor.dtype):
            return False
        try:
            self.target.check_support(tensor, None)
        except BridgeError:  # it may be a build for the CPU
            return False
        return bool(self._compiled.takes(tensor))

    def take(self, tensor: Tensor) -> Any:
        return self._compiled.deliver(tensor)

    def plain(self, x: object) -> Any:
        """The caller's object without its state, or None unless that is one of its tensors."""
        return None

    def permuted(self, x: Any, axes: Sequence[int]) -> Any:
        """A view with these axes in turn."""
        return x.transpose(list(axes))

    def scope(self, device: Device, stream: int | None) -> AbstractContextManager[object]:
        """Makes it work on `device`, and on `stream` if that is given."""
        return AS_IT_WORKS

    def copy(self, x: Any, axes: Sequence[int] | None, dtype: DType | None) -> Any:
        """A copy of `x`, with `axes` in turn and cast to `dtype`, if those are given."""
        raise NotImplementedError

    def move(self, x: Any, device: Device) -> Any:
        """A copy of a row-major tensor on another device."""
        move = _native.dispatch_entry(x).source.operations.move
        assert move
        return move(x, device)

    def upload(self, tensor: Tensor, device: Device) -> Any:
        """A copy of a row-major host tensor, which has been read when this returns."""
        return self.move(self.take(tensor), device)

    def download(self, x: Any) -> object:
        """A source in host memory with the values of a row-major tensor, which nobody else has."""
        return self.move(x, CPU)

    def empty(self, shape: Sequence[int], dtype: DType, device: Device) -> Any:
        return self.target.allocator(dtype, device)(shape, row_major(shape))

    def wait(self, x: Any) -> None:
        """The host waits until `x`, which an operation has just given, has its values."""
        self.download(x.reshape([-1])[:1])
