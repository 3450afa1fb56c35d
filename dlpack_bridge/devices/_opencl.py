"""OpenCL buffers, through pyopencl. A stream is a command queue."""

import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._loading import load, loading
from dlpack_bridge._model.device import OPENCL, Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DeviceError, InvalidTensorError, StreamError
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import IS_COPY, LINEAR, READ_ONLY, span_of, view
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._base import NO_SYNC, STAGED, Backend

_PAGE, _CACHE_LINE = 4096, 64


class Memory:
    """An OpenCL tensor's context: its buffer, and the commands that still write to it."""

    def __init__(self, buffer: Any, queue: Any, events: Sequence[Any] = ()) -> None:
        self._given, self.queue, self.events = buffer, queue, list(events)
        # A handle of our own, as anyone may call `release()` on the given one.
        self.buffer: Any = None if buffer is None else _retained(buffer.int_ptr)
        if buffer is not None:
            _known[buffer.int_ptr] = self

    def buffer_for_array(self) -> Any:
        """A buffer for a pyopencl array: a new handle, which its user may release.

        A subclass, or a buffer that keeps host memory alive, is passed on as it is.
        """
        given = self._given
        is_plain = type(given) is sys.modules["pyopencl"].Buffer and given.hostbuf is None
        return _retained(given.int_ptr) if is_plain else given


def _retained(handle: int) -> Any:
    return sys.modules["pyopencl"].Buffer.from_int_ptr(handle, retain=True)


# By cl_mem handle. One that is not here may be any number, so it is not passed to OpenCL.
_known: "weakref.WeakValueDictionary[int, Memory]" = weakref.WeakValueDictionary()


def is_queue(stream: object) -> bool:
    return "pyopencl" in sys.modules and isinstance(stream, sys.modules["pyopencl"].CommandQueue)


def device_of(device: Any) -> Device:
    """Devices are numbered within their platform, and a sub-device as its parent."""
    devices = device.platform.get_devices()
    while device not in devices:
        device = device.parent_device
    return Device(OPENCL, devices.index(device))


def check_within(tensor: Tensor, buffer: Any) -> None:
    low, high = (tensor.byte_offset + end for end in tensor._span)
    if tensor.size and high > buffer.size:
        raise InvalidTensorError(
            f"the tensor reaches bytes {low} to {high} of an OpenCL buffer of {buffer.size}"
        )


def memory_of(tensor: Tensor, stream: object) -> Memory | None:
    """None for a handle that we have not seen, unless the caller passes its queue."""
    if isinstance(tensor._context, Memory):
        return tensor._context
    memory = _known.get(tensor.data_ptr)
    if memory is None and is_queue(stream):
        memory = Memory(_retained(tensor.data_ptr) if tensor.size else None, stream)
    if memory is not None:
        check_within(tensor, memory.buffer)
    return memory


def queue_for(memory: Memory, stream: Any) -> Any:
    """The caller's queue, the tensor's own, or a new one."""
    if not is_queue(stream):
        if memory.queue is None:
            memory.queue = sys.modules["pyopencl"].CommandQueue(memory.buffer.context)
        return memory.queue
    if memory.buffer is not None and stream.context != memory.buffer.context:
        raise DeviceError("the queue and the buffer belong to different OpenCL contexts")
    return stream


class OpenCLBackend(Backend):
    def check_stream(self, stream: object, device: Device) -> None:
        # Other producers may pass a cl_command_queue by its address.
        if stream is not None and not is_queue(stream) and type(stream) is not int:
            raise StreamError(f"a stream on {device} is a pyopencl.CommandQueue, not {stream!r}")

    def order(self, tensor: Tensor, stream: object, *, default: bool = True) -> None:
        memory = memory_of(tensor, None)
        if memory is None:
            super().order(tensor, stream, default=default)
        elif memory.events and is_queue(stream):
            sys.modules["pyopencl"].enqueue_barrier(queue_for(memory, stream), memory.events)
        elif memory.events and stream != NO_SYNC and (default or stream is not None):
            sys.modules["pyopencl"].wait_for_events(memory.events)  # there is no default queue

    def check_copy(self, tensor: Tensor, strides: Sequence[int] | None, options: Options) -> None:
        if memory_of(tensor, options.stream) is None:
            super().check_copy(tensor, strides, options)

    def copy(self, tensor: Tensor, strides: Sequence[int] | None, options: Options) -> Tensor:
        memory = memory_of(tensor, options.stream)
        if memory is None:
            return super().copy(tensor, strides, options)
        # pyopencl cannot copy a strided array, so the host rearranges it.
        reason = "OpenCL memory is rearranged on the host"
        host = copy_on_host(self.download(tensor, options), strides, reason=reason)
        note_copy(host.nbytes, reason)
        return _to_buffer(host, queue_for(memory, options.stream), share=False)

    def check_download(self, tensor: Tensor, options: Options) -> None:
        if memory_of(tensor, options.stream) is None and tensor._context is None:
            raise DeviceError(
                f"cannot read an unknown handle on {tensor.device}; pass its queue as stream="
            )

    def download(self, tensor: Tensor, options: Options) -> Tensor:
        memory = memory_of(tensor, options.stream)
        if memory is None:
            return super().download(tensor, options)
        low, high = tensor._span
        host = _native.allocate((high - low,), (1,), DType("uint8"), 0)
        if tensor.size:
            sys.modules["pyopencl"].enqueue_copy(
                queue_for(memory, options.stream),
                np.asarray(host),
                memory.buffer,
                src_offset=tensor.byte_offset + low,
                wait_for=memory.events,
            )
        host = view(host, geometry=(tensor.shape, tensor.strides), dtype=tensor.dtype, shift=-low)
        return host if host.is_dense else copy_on_host(host, reason=STAGED)

    def for_way_back(self, tensor: Tensor, options: Options) -> Options:
        memory = memory_of(tensor, options.stream)
        return options._replace(stream=queue_for(memory, options.stream)) if memory else options

    def check_upload(self, device: Device, options: Options) -> None:
        queue: Any = options.stream
        if not is_queue(queue):
            raise DeviceError(f"moving data to {device} needs stream=, a pyopencl.CommandQueue")
        if device_of(queue.device) != device:
            raise DeviceError(f"the queue is on {device_of(queue.device)}, not {device}")

    def shares_host_memory(self, tensor: Tensor, options: Options) -> bool:
        queue: Any = options.stream
        low, high = tensor._span
        # OpenCL C needs each element aligned to its size.
        if options.copy or tensor.data_ptr % max(_native.element_bits(tensor.dtype) // 8, 1):
            return False
        if queue.device.type & sys.modules["pyopencl"].device_type.CPU:
            return True
        # On a GPU, a driver quietly keeps a copy of anything but whole, aligned pages.
        whole = (tensor.data_ptr + low) % _PAGE == 0 and (high - low) % _CACHE_LINE == 0
        return bool(whole and queue.device.host_unified_memory)

    def upload(self, tensor: Tensor, device: Device, options: Options) -> Tensor:
        share = self.shares_host_memory(tensor, options)
        if not share and not tensor.is_dense:
            tensor = copy_on_host(tensor, reason=STAGED)
        return _to_buffer(tensor, options.stream, share=share)


@functools.cache
@loading()
def _destructor_setter() -> int:
    """The address of clSetMemObjectDestructorCallback, which pyopencl does not wrap."""
    ffi, name = load("cffi").FFI(), "clSetMemObjectDestructorCallback"
    ffi.cdef(f"int {name}(void *, void *, void *);")
    # Outside Windows, a library's dependencies are searched too. pyopencl may bundle OpenCL.
    extension = sys.modules[sys.modules["pyopencl"].Context.__module__]
    path = "OpenCL.dll" if sys.platform == "win32" else extension.__file__
    return int(ffi.cast("uintptr_t", getattr(ffi.dlopen(path), name)))


def _outliving_its_commands(buffer: Any, host: Tensor) -> Any:
    """Keep `host` alive until OpenCL frees the buffer. pyopencl drops it while commands wait."""
    if status := _native.keep_for_buffer(host, _destructor_setter(), buffer.int_ptr):
        raise DeviceError(f"cannot share host memory with OpenCL: error {status}")
    return _retained(buffer.int_ptr)


def _to_buffer(host: Tensor, queue: Any, *, share: bool) -> Tensor:
    cl = sys.modules["pyopencl"]
    flags = host._flags & (READ_ONLY | IS_COPY) if share else IS_COPY
    buffer = None
    if host.size:
        access = cl.mem_flags.READ_ONLY if flags & READ_ONLY else cl.mem_flags.READ_WRITE
        how = cl.mem_flags.USE_HOST_PTR if share else cl.mem_flags.COPY_HOST_PTR
        try:
            buffer = cl.Buffer(queue.context, access | how, hostbuf=np.asarray(span_of(host)))
        except cl.Error as error:
            raise DeviceError(f"cannot make an OpenCL buffer: {error}") from error
        buffer = _outliving_its_commands(buffer, host) if share else buffer
    return _native.from_fields(
        buffer.int_ptr if buffer else 0,
        -host._span[0],
        host.shape,
        host.strides,
        host.dtype,
        device_of(queue.device),
        flags | LINEAR,
        buffer,
        Memory(buffer, queue),
    )
