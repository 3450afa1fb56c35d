"""pyopencl, which does not speak DLPack."""

from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import STANDARD, Adapter, dtype_set
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.target import Fallback, Target
from dlpack_bridge._loading import once
from dlpack_bridge._model.byte_strided import element_strides
from dlpack_bridge._model.device import OPENCL, Device
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._model.errors import BridgeError, DeviceError, LayoutError
from dlpack_bridge._model.streams import Streams
from dlpack_bridge._model.views import LINEAR, READ_ONLY, is_meta
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices import _opencl as backend


def _device_of_queue(stream: Any) -> Device | None:
    return backend.device_of(stream.device) if backend.is_queue(stream) else None


def _memory_of(tensor: Tensor, stream: object) -> backend.Memory:
    if (memory := backend.memory_of(tensor, stream)) is None:
        raise DeviceError("pass the queue of this OpenCL handle's context as stream=")
    return memory


class OpenCL(Adapter):
    name = "opencl"
    module = "pyopencl.array"
    requirement = "pyopencl"
    dtypes = ()
    layouts = "any"
    alignment = 1
    ranks = (0, 64)
    devices = ("opencl",)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Array | self.framework.cl.Buffer)

    def unwrap(self, x: Any) -> object:
        cl = self.framework.cl
        if isinstance(x, cl.Buffer):
            x = self.framework.Array(x.context, (x.size,), np.uint8, data=x)
        buffer, dtype = x.base_data, DType(x.dtype)
        if buffer is not None and not isinstance(buffer, cl.MemoryObjectHolder):
            raise BridgeError(f"the array is in a {type(buffer).__name__}, not an OpenCL buffer")
        strides = element_strides(x.shape, x.strides, x.dtype.itemsize)
        if strides is None:
            raise LayoutError(f"byte strides {x.strides} are not multiples of {x.dtype.itemsize}")
        queue, events = x.queue, list(x.events)
        if queue is not None:  # a kernel launched by hand leaves no event on the array
            events.append(cl.enqueue_marker(queue))
            queue.flush()
        elif buffer is None:  # an empty array has no buffer from which to learn its context later
            queue = cl.CommandQueue(x.context)
        is_read_only = buffer is not None and buffer.flags & cl.mem_flags.READ_ONLY
        tensor = _native.from_fields(
            0 if buffer is None else buffer.int_ptr,
            x.offset,
            x.shape,
            strides,
            dtype,
            backend.device_of(x.context.devices[0] if queue is None else queue.device),
            LINEAR | READ_ONLY if is_read_only else LINEAR,
            x,
            backend.Memory(buffer, queue, events),
        )
        backend.check_within(tensor, buffer)
        return tensor

    def _as_source(self, cls: type) -> Source:
        source = super()._as_source(cls)
        return source._replace(
            will_write=None,  # it wraps no other framework's tensor, and `unwrap` queues a marker
            stream_as_target=lambda x: getattr(x, "queue", None),
        )

    @once
    def _streams_record(self) -> Streams:
        return Streams(device_of=_device_of_queue)

    def _as_target(self, target: Target) -> Target:
        # Every dtype goes in by the fallback, since only that is given the queue.
        return target._replace(
            devices=frozenset([OPENCL]), fallback=Fallback(dtype_set(*STANDARD), self._wrap_array)
        )

    def _check_support(self, tensor: Tensor, stream: object) -> None:
        if not is_meta(tensor):
            _memory_of(tensor, stream)

    def _wrap_array(self, tensor: Tensor, stream: object) -> Any:
        memory = _memory_of(tensor, stream)
        return self.framework.Array(
            backend.queue_for(memory, stream),
            tensor.shape,
            to_numpy(tensor.dtype),
            data=memory.buffer_for_array(),
            offset=tensor.byte_offset,
            strides=tensor._byte_strides,
            events=list(memory.events),
        )


ADAPTER = OpenCL()
