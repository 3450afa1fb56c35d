"""Frameworks whose kernels and allocators work in the simulator."""

import ctypes
import types
from unittest import mock

import numpy as np

import dlpack_bridge as db
from dlpack_bridge import _native
from dlpack_bridge.conformance import inspect
from tests.devices.mocks import framework
from tests.devices.simulator import LEGACY, MAPPED


class Region:
    """Some int32 values on the device, as a kernel sees them. Its strides are not negative."""

    def __init__(self, data, shape, strides):
        self.shape, self.strides = tuple(shape), tuple(strides)
        last = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        self.span = range(data, data + 4 * (last + 1))

    def values(self):
        memory = (ctypes.c_char * len(self.span)).from_address(self.span.start % MAPPED)
        return np.ndarray(self.shape, "i4", memory, strides=[4 * step for step in self.strides])


def region_of(capsule):
    seen = inspect(capsule)
    return Region(seen.data, seen.shape, seen.strides)


class Array:
    """Its allocator reuses memory on the stream that it was made on, at once, as PyTorch's does."""

    __module__ = "simulated_arrays"

    def __init__(self, world, shape):
        self.world, self._home = world, world.cuda.stream(world.stream)
        span = world.cuda.new_memory(4 * int(np.prod(shape)))
        self.region = Region(
            span.start, shape, [step // 4 for step in np.empty(shape, "i4").strides]
        )

    def __del__(self):
        self.world.cuda.timeline.free(self.region.span, self._home.after)

    def capsule(self):
        fields = self.region.span.start, self.region.shape, "int32"
        return _native.capsule_of(db.from_pointer(*fields, device="cuda", owner=self), False)

    def __dlpack__(self, *, stream=None, **others):
        if stream != -1 and (stream or LEGACY) != self.world.stream:
            self.world.cuda.join(stream or LEGACY, self.world.stream)
        return self.capsule()

    def __dlpack_device__(self):
        return 2, 0

    def by_interface(self):
        data, shape = (self.region.span.start, False), self.region.shape
        fields = {"version": 3, "typestr": "<i4", "data": data, "stream": self.world.stream}
        return types.SimpleNamespace(
            __cuda_array_interface__={**fields, "shape": shape}, owner=self
        )


class Quiet(Array):
    """Its framework does not say which stream it is on."""

    __module__ = "quiet_arrays"


class World:
    """Registers the frameworks. The producers work on `stream`, and the consumers on `theirs`.

    Each consumer makes a capsule of what it takes.
    """

    def __init__(self, cuda, stream, theirs):
        self.cuda, self.stream, self.theirs = cuda, stream, theirs
        self.wrong_values = []
        handing_on = {"wrap": lambda _, capsule: capsule, "alignment": 4}

        kernels = {"_flatten_on_gpu": self.flatten, "_on_stream": self.on_stream}
        owning = {"packages": ("simulated_arrays",), "owns": lambda _, cls: cls is Array}
        framework(
            "producer",
            current_stream=lambda _, device: self.stream,
            **owning,
            **kernels,
            **handing_on,
        )
        framework("naming", current_stream=lambda _, device: self.theirs, **handing_on)
        framework("silent", current_stream=lambda _, device: None, **handing_on)
        framework(
            "asking",
            takes="tensor",
            alignment=4,
            _wrap_check=None,
            wrap=lambda _, tensor: tensor.__dlpack__(stream=self.theirs, max_version=(1, 3)),
            current_stream=db.Adapter.current_stream,
            _orders_imports=True,
        )

    def on_stream(self, stream, device):
        return mock.patch.object(self, "stream", stream)

    def flatten(self, capsule):
        source = region_of(capsule)
        flat = Array(self, [int(np.prod(source.shape))])
        made = flat.region

        def run():
            made.values()[:] = source.values().ravel()

        self.cuda.launch(self.stream, "a relayout", [source.span], [made.span], run)
        return flat

    def produce(self, values, kind=Array):
        """An array that has yet to be filled."""
        array = kind(self, values.shape)
        region = array.region
        fill = lambda: np.copyto(region.values(), values)  # noqa: E731
        self.cuda.launch(self.stream, "the producer's kernel", [], [region.span], fill)
        return array

    def consume(self, region, stream, expected):
        def run():
            if not np.array_equal(region.values(), expected):
                self.wrong_values.append(region.values().tolist())

        self.cuda.launch(stream, "the consumer's kernel", [region.span], [], run)
