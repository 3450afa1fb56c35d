"""The libraries that the suite knows by name, with drivers for those that the matrix leaves out."""

import functools
import importlib
from typing import Any

import numpy as np

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._driver import Driver
from dlpack_bridge.conformance._frameworks import FRAMEWORKS
from dlpack_bridge.conformance._reader import inspect
from dlpack_bridge.conformance._values import Array

_DRJIT_SUFFIXES = {
    "float32": "f", "float64": "f64", "float16": "f16", "bool": "b", "int32": "i", "int8": "i8",
    "int64": "i64", "uint32": "u", "uint8": "u8", "uint64": "u64",
}  # fmt: skip


class Bridge(Driver):
    name = module = "dlpack_bridge"
    maker = "from_dlpack"

    def fields(self) -> dict[str, Any]:
        db, memory = self.api, np.arange(8.0)
        view = {"strides": (-2,), "byte_offset": 48, "owner": memory}
        samples = {
            "bytes": lambda: db.from_dlpack(b"read-only"),
            "pointer": lambda: db.from_pointer(memory.ctypes.data, (3,), "float64", **view),
        }
        return {"samples": samples, "ranks": (0, 64), "dtypes": facts.DTYPES, "layouts": "any"}


class ArrayApiStrict(Driver):
    name = module = "array_api_strict"


class DrJit(Driver):
    """Dr.Jit has a tensor class for each dtype, whose constructor also imports."""

    name = module = "drjit"
    importer = "scalar.TensorXf"

    def take(self, x: Any, **keywords: Any) -> Any:
        dtype = str(facts.dtype_name(inspect(x).dtype or (0, 0, 0)))
        return self.function(f"scalar.TensorX{_DRJIT_SUFFIXES.get(dtype, 'f')}")(x, **keywords)

    def from_numpy(self, source: Array) -> Any:
        return self.function(f"scalar.TensorX{_DRJIT_SUFFIXES[source.dtype.name]}")(source)

    def fields(self) -> dict[str, Any]:
        return {"dtypes": _DRJIT_SUFFIXES, "layouts": "contiguous"}


class Nanoarrow(Driver):
    """In nanoarrow only a buffer can import, and only a buffer's view can export."""

    name = module = "nanoarrow"
    importer = "c_buffer"

    def take(self, x: Any, **keywords: Any) -> Any:
        return super().take(x, **keywords).view()

    def from_numpy(self, source: Array) -> Any:
        if source.ndim != 1:
            raise ValueError("a nanoarrow buffer has one dimension")
        return self.take(source)

    def fields(self) -> dict[str, Any]:
        numbers = [name for name in facts.STANDARD_DTYPES if name[0] in "fiu"]
        return {"ranks": (1, 1), "dtypes": numbers, "layouts": "contiguous"}


class CuPy(Driver):
    name = module = "cupy"

    def to_numpy(self, x: Any) -> Any:
        return self.api.asnumpy(x)


class Keras(Driver):
    name = module = "keras"

    def from_numpy(self, source: Array) -> Any:
        return self.api.Variable(source, dtype=source.dtype)


class OpenCl(Driver):
    name, module = "opencl", "pyopencl"

    @functools.cached_property
    def _queue(self) -> Any:
        return self.api.CommandQueue(self.api.create_some_context(interactive=False))

    def from_numpy(self, source: Array) -> Any:
        return importlib.import_module("pyopencl.array").to_device(self._queue, source)

    def to_numpy(self, x: Any) -> Any:
        """PyOpenCL's own `get` refuses a strided view."""
        memory = np.empty(x.base_data.size if x.size else x.offset, np.uint8)
        if x.size:
            self.api.enqueue_copy(x.queue, memory, x.base_data, wait_for=x.events)
        return np.ndarray(x.shape, x.dtype, memory, x.offset, x.strides)


class Pillow(Driver):
    name, module = "pillow", "PIL.Image"
    maker = "fromarray"


KNOWN = {
    driver.name: driver
    for driver in (Bridge(), *FRAMEWORKS.values(), ArrayApiStrict(), DrJit(), Nanoarrow())
}
# The further libraries cannot be checked by name. They serve as the oracles of their adapters.
ORACLES = KNOWN | {cls.name: cls() for cls in (CuPy, Keras, OpenCl, Pillow)}
