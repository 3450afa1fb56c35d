"""PyTorch, JAX, CuPy and Warp on the simulator's GPUs.

The real adapters of CuPy and Warp drive a stand-in for their module. Those of PyTorch and JAX need
the real thing, so a mock takes every declaration from them, and only the operations are its own.
"""

import contextlib
import types

import numpy as np

import dlpack_bridge as db
from dlpack_bridge._adapters.operations import Operations
from dlpack_bridge._adapters.registry import BUILT_IN
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.worker import Worker
from tests.devices.arrays import Framework
from tests.devices.simulator import LEGACY

XLA_COMPUTE, XLA_READY, TORCH_POOL = 0x1A000, 0x1B000, (0x71000, 0x72000)
_DECLARED = (
    *("immutable", "honours_read_only", "dtypes", "layouts", "alignment", "ranks", "devices"),
    *("capsule", "takes", "_unclean_bools", "_drops_early", "_target_for"),
    *("_orders_exports", "_exports_finished", "_orders_imports"),
)


class SimulatedWorker(Worker):
    def plain(self, x):
        return x if type(x) is self.framework.Array else None

    def scope(self, device, stream):
        if stream is None:
            return contextlib.nullcontext()
        return self.framework.working_on(stream, device.id)

    def copy(self, x, axes, dtype):
        x = x.transpose(axes) if axes else x
        return x.astype(str(dtype), "C") if dtype else x.copy("C")

    def move(self, x, device):
        """As in PyTorch, the streams of the two GPUs wait for each other."""
        framework = self.framework
        here, there = framework.stream_on(x.gpu), framework.stream_on(device.id)
        framework.cuda.join(there, here)
        moved = framework.compute("move", np.array, x, gpu=device.id)
        framework.cuda.join(here, there)
        return moved

    def upload(self, tensor, device):
        return self.framework.upload(np.asarray(tensor), device.id)

    def download(self, x):
        return x.get()

    def empty(self, shape, dtype, device):
        return self.framework.empty(shape, str(dtype), device.id)

    def wait(self, x):
        self.framework.cuda.finish(self.framework.stream_on(x.gpu))


def register_mock(framework, like, wrap):
    """`like` names the built-in adapter whose declarations it has."""
    real = type(BUILT_IN[like])
    names_stream = real.current_stream is not db.Adapter.current_stream
    operations = Operations(
        extremes=lambda x: framework.stack([x.min(), x.max()]), where=framework.where
    )

    class Mock(db.Adapter):
        name, module, packages = framework.name, "numpy", (framework.package,)
        _wrap_check = None

        def _as_source(self, cls):
            return Source(operations=operations)

        def _current_device(self, device_type):
            return lambda: framework.gpu

    own = {name: getattr(real, name) for name in _DECLARED}
    own |= {"framework": framework, "wrap": lambda _, given: wrap(given)}
    if names_stream:
        own["current_stream"] = lambda _, device: framework.streams[device.id]
        own["_stream_keeper"] = lambda _, device: framework.streams[device.id] in TORCH_POOL or None
    adapter = type(f"Simulated{like.title()}", (Mock,), own)()
    # A framework that names no stream cannot be told one, and XLA's arrays have no views.
    abilities = {"takes_stream": names_stream, "has_strides": not real.immutable}
    db.register(adapter)
    adapter._worker = type("Worker", (SimulatedWorker,), abilities)(adapter)
    return framework


def torch(cuda, name="torch"):
    for handle in TORCH_POOL:
        cuda.create_stream(handle)
    framework = Framework(cuda, name)
    return register_mock(framework, "torch", framework.from_dlpack)


def jax(cuda, name="jax"):
    """It lets go of an import as soon as the array is dropped, as XLA does."""
    framework = Framework(cuda, name)
    for gpu in 0, 1:
        context = cuda.stream(LEGACY, gpu).context
        framework.streams[gpu] = cuda.create_stream(XLA_COMPUTE + gpu, context)
        cuda.create_stream(XLA_READY + gpu, context)

    def wrap(tensor):
        gpu = tensor.device.id
        capsule = tensor.__dlpack__(stream=XLA_READY + gpu, max_version=(1, 3))
        cuda.join(XLA_COMPUTE + gpu, XLA_READY + gpu)
        return framework.from_dlpack(capsule)

    return register_mock(framework, "jax", wrap)


class _CuPy(Framework):
    """Its kernels run on the current GPU, and a copy from another one waits for nothing there."""

    __version__ = "14.2.0"

    def __init__(self, cuda):
        super().__init__(cuda, "cupy")
        self.ndarray, self.current, self._handles = self.Array, None, iter(range(0xC0000, 2**32))
        cupy = self

        class Stream:
            """It is destroyed with its last reference."""

            def __init__(self, handle=None):
                self.is_own = handle is None
                self.ptr = cuda.create_stream(next(cupy._handles)) if self.is_own else handle

            def use(self):
                cupy.use(self)

            def __del__(self):
                if self.is_own:
                    cuda.destroy_stream(self.ptr)

        @contextlib.contextmanager
        def device(number):
            earlier, self.gpu = self.gpu, self.gpu if number is None else number
            try:
                yield
            finally:
                self.gpu = earlier

        Stream.null = Stream(0)
        self.use(Stream.null)
        self.module = types.SimpleNamespace(
            Stream=Stream,
            ExternalStream=type("ExternalStream", (Stream,), {}),
            Device=device,
            get_current_stream=lambda number: Stream.null if number else self.current,
            runtime=types.SimpleNamespace(
                is_hip=False, getDevice=lambda: self.gpu, getDeviceCount=lambda: 2
            ),
        )

    def use(self, stream):
        self.current, self.streams[0] = stream, stream.ptr or LEGACY

    def gpu_for(self, arrays):
        return self.gpu

    def compute(self, what, function, *operands, gpu=None):
        if what != "copy" and any(getattr(x, "gpu", self.gpu) != self.gpu for x in operands):
            self.cuda.findings.append(f"cupy's {what} runs on another GPU than its operand's")
        return super().compute(what, function, *operands)

    def as_module(self):
        return types.SimpleNamespace(
            __version__=self.__version__,
            cuda=self.module,
            asarray=lambda values, order, blocking: self.upload(values, self.gpu),
            empty=lambda shape, dtype: self.empty(shape, dtype, self.gpu),
            **{name: getattr(self, name) for name in ("from_dlpack", "ndarray", "stack", "where")},
        )


def _register_over(module, framework):
    real = type(BUILT_IN[framework.name])
    own = {"framework": module, "module": "numpy", "packages": (framework.package,)}
    db.register(type(real.__name__, (real,), {**own, "_wrap_check": None}))
    return framework


def cupy(cuda):
    framework = _CuPy(cuda)
    return _register_over(framework.as_module(), framework)


def warp(cuda, stream):
    """Only what an export needs. Its `__dlpack__` orders the legacy stream if it is given none."""
    framework = Framework(cuda, "warp", stream)
    device = types.SimpleNamespace(is_cpu=False, ordinal=0)
    device.stream = types.SimpleNamespace(cuda_stream=stream)
    array = framework.Array
    array.device, array.requires_grad = device, False
    array.ptr = property(lambda x: x.region.data)
    array.is_contiguous = True
    module = types.SimpleNamespace(
        __version__="1.20.1",
        array=array,
        indexedarray=type("indexedarray", (), {}),
        clone=None,
        to_dlpack=array.capsule,
        get_cuda_device=lambda number: device,
        get_cuda_device_count=lambda: 1,
    )
    return _register_over(module, framework)
