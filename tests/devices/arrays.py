"""Arrays, kernels and allocators that work in the simulator.

The pools of PyTorch, CuPy and XLA all hand out a freed block again at once, for work on the stream
that allocated it, and know nothing of any other stream. Here each freed block gets such a use.
"""

import contextlib
import ctypes
import math
import types

import numpy as np

import dlpack_bridge as db
from dlpack_bridge import _native
from dlpack_bridge.conformance import inspect
from tests.devices.simulator import LEGACY, MAPPED, PER_THREAD


class Region:
    """Some values on the device, as a kernel sees them. Its strides count elements."""

    def __init__(self, data, shape, strides, dtype="i4"):
        self.data, self.shape, self.strides = data, tuple(shape), tuple(strides)
        self.dtype = np.dtype(dtype)
        steps = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
        low, high = sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)
        size = self.dtype.itemsize if math.prod(shape) else 0
        self.span = range(data + size * low, data + size * (high + 1))

    def values(self):
        memory = (ctypes.c_char * len(self.span)).from_address(self.span.start % MAPPED)
        strides = [self.dtype.itemsize * step for step in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, self.data - self.span.start, strides)


def region_of(capsule):
    seen = inspect(capsule)
    code, bits, _ = seen.dtype
    return Region(seen.data or 0, seen.shape, seen.strides, f"{'iuf??cb'[code]}{bits // 8}")


class Block:
    def __init__(self, framework, size, device):
        self.framework, self.handle = framework, framework.streams[device]
        self.home = framework.stream_on(device)
        self.span = framework.cuda.new_memory(size)
        framework.live_bytes += size

    def __del__(self):
        cuda, span = self.framework.cuda, self.span
        self.framework.live_bytes -= len(span)
        stream = self.home
        if self.handle > PER_THREAD and cuda.has_stream(self.handle):  # pools go by the handle
            stream = cuda.stream(self.handle)

        def overwrite():
            ctypes.memset(span.start, 0xA5, len(span))

        if not stream.capture:
            after = cuda.next_after(stream) | self.home.after
            what = f"{self.framework.name}'s next use of freed memory"
            cuda.timeline.queue(after, what, writes=[span], run=overwrite)


class Array:
    """It has as much of NumPy's interface as the adapters use."""

    framework = None

    def __init__(self, region, gpu, base):
        self.region, self.gpu, self.base = region, gpu, base
        self.shape, self.dtype, self.itemsize = region.shape, region.dtype, region.dtype.itemsize
        self.strides = tuple(self.itemsize * step for step in region.strides)
        self.data = types.SimpleNamespace(ptr=region.data)

    def capsule(self):
        region = self.region
        keywords = {"strides": region.strides, "device": (2, self.gpu), "owner": self}
        tensor = db.from_pointer(region.data, self.shape, self.dtype, **keywords)
        return _native.capsule_of(tensor, False)

    def __dlpack__(self, *, stream=None, **others):
        framework, stream = self.framework, stream or LEGACY
        if stream not in (-1, framework.streams[self.gpu]):
            waiting = framework.cuda.stream(stream, self.gpu)
            framework.cuda.join(waiting, framework.stream_on(self.gpu))
        return self.capsule()

    def __dlpack_device__(self):
        return 2, self.gpu

    def by_interface(self):
        stream = self.framework.streams[self.gpu]
        fields = {"version": 3, "typestr": self.dtype.str, "stream": stream, "shape": self.shape}
        interface = {**fields, "data": (self.region.data, False)}
        return types.SimpleNamespace(__cuda_array_interface__=interface, owner=self)

    def view(self, change):
        """`change` makes the same view of a NumPy array."""
        whole = self.region.values()
        part = change(whole)
        data = self.region.data + part.ctypes.data - whole.ctypes.data
        strides = [step // self.itemsize for step in part.strides]
        return type(self)(Region(data, part.shape, strides, self.dtype), self.gpu, self.base)

    def transpose(self, axes):
        return self.view(lambda values: values.transpose(axes))

    def copy(self, order):
        return self.framework.compute("copy", np.array, self)

    def astype(self, dtype, order):
        return self.framework.compute("cast", lambda values: values.astype(dtype), self)

    def get(self):
        return self.framework.download(self)

    def min(self):
        return self.framework.compute("min", np.min, self)

    def max(self):
        return self.framework.compute("max", np.max, self)

    def __abs__(self):
        return self.framework.compute("abs", abs, self)

    def __eq__(self, other):
        return self.framework.compute("equal", np.equal, self, other)

    def __ne__(self, other):
        return self.framework.compute("unequal", np.not_equal, self, other)

    __hash__ = None


class Framework:
    """`streams` has its current stream on each GPU, and `log` all that it has done."""

    def __init__(self, cuda, name, stream=LEGACY):
        self.cuda, self.name, self.package = cuda, name, f"simulated_{name}"
        self.streams, self.gpu = [stream, LEGACY], 0
        self.log, self.live_bytes, self.wrong_values = [], 0, []
        self.Array = type("Array", (Array,), {"__module__": self.package, "framework": self})

    def stream_on(self, gpu):
        return self.cuda.stream(self.streams[gpu], gpu)

    @contextlib.contextmanager
    def working_on(self, stream, gpu=0):
        earlier, self.streams[gpu] = self.streams[gpu], stream
        try:
            yield
        finally:
            self.streams[gpu] = earlier

    def empty(self, shape, dtype, gpu, kind=None):
        like = np.empty(shape, dtype)
        block = Block(self, like.nbytes, gpu)
        strides = [step // like.itemsize for step in like.strides]
        return (kind or self.Array)(Region(block.span.start, shape, strides, dtype), gpu, block)

    def from_dlpack(self, capsule):
        return self.Array(region_of(capsule), inspect(capsule).device[1], capsule)

    def gpu_for(self, arrays):
        return arrays[0].gpu

    def compute(self, what, function, *operands, gpu=None):
        """A kernel, which gives a new row-major array."""
        arrays = [x for x in operands if isinstance(x, Array)]
        gpu = self.gpu_for(arrays) if gpu is None else gpu
        regions = [x.region if isinstance(x, Array) else x for x in operands]

        def applied(values_of):
            with np.errstate(all="ignore"):
                return function(*(values_of(x) if isinstance(x, Region) else x for x in regions))

        like = np.asarray(applied(lambda region: np.zeros(region.shape, region.dtype)))
        result = self.empty(like.shape, like.dtype, gpu)
        made, reads = result.region, [x.region.span for x in arrays]
        self.log.append(f"{what} on {gpu}")

        def run():
            made.values()[...] = applied(Region.values)

        self.cuda.launch(self.stream_on(gpu), f"{self.name}'s {what}", reads, [made.span], run)
        return result

    def stack(self, arrays):
        return self.compute("stack", lambda *values: np.stack(values), *arrays)

    def where(self, *operands):
        return self.compute("where", np.where, *operands)

    def write(self, array, values):
        region = array.region
        fill = lambda: np.copyto(region.values(), values)  # noqa: E731
        self.cuda.launch(self.stream_on(array.gpu), f"{self.name}'s write", [], [region.span], fill)
        return array

    def produce(self, values, gpu=0, kind=None):
        """An array that has yet to be filled."""
        return self.write(self.empty(values.shape, values.dtype, gpu, kind), values)

    def check(self, region, expected, stream):
        def run():
            if not np.array_equal(region.values(), expected, equal_nan=True):
                self.wrong_values.append(region.values().tolist())

        self.cuda.launch(stream, f"{self.name}'s kernel", [region.span], [], run)

    def consume(self, array, expected):
        """Queue a kernel that reads it, as a program does before it drops a temporary."""
        assert type(array) is self.Array
        self.check(array.region, expected, self.stream_on(array.gpu))

    def upload(self, values, gpu):
        self.log.append(f"upload {values.nbytes} to {gpu}")
        array = self.produce(np.array(values), gpu)
        self.cuda.finish(self.stream_on(gpu))
        return array

    def download(self, array):
        region, stream = array.region, self.stream_on(self.gpu_for([array]))
        host = np.empty(array.shape, array.dtype)
        self.cuda.timeline.reuse(range(host.ctypes.data, host.ctypes.data + host.nbytes))
        self.log.append(f"download {host.nbytes}")
        copy = lambda: np.copyto(host, region.values())  # noqa: E731
        self.cuda.launch(stream, f"{self.name}'s download", [region.span], [], copy)
        self.cuda.finish(stream)
        return host
