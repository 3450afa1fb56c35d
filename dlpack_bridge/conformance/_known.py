"""The descriptions of the libraries that can be checked by name."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._library import Library
from dlpack_bridge.conformance._reader import inspect

_NUMBERS = [name for name in facts.STANDARD_DTYPES if name[0] in "fiu"]


def _importer(owner: Any) -> Any:
    """None for a release that cannot import, whose consumer rules are then skipped."""
    return getattr(owner, "from_dlpack", None)


def _dlpack_bridge(db: Any) -> dict[str, Any]:
    memory = np.arange(8.0)
    view = {"strides": (-2,), "byte_offset": 48, "owner": memory}
    samples = {
        "bytes": lambda: db.from_dlpack(b"read-only"),
        "pointer": lambda: db.from_pointer(memory.ctypes.data, (3,), "float64", **view),
    }
    holds = {"ranks": (0, 64), "dtypes": [*facts.DTYPES], "layouts": "any"}
    return {"from_dlpack": db.from_dlpack, "from_numpy": db.from_dlpack, "samples": samples} | holds


def _numpy(_: Any) -> dict[str, Any]:
    return {"from_dlpack": np.from_dlpack, "from_numpy": np.asarray}


def _torch(torch: Any) -> dict[str, Any]:
    return {
        "from_dlpack": torch.from_dlpack,
        "from_numpy": torch.from_numpy,
        "to_numpy": lambda x: x.numpy(force=True),
        "samples": {
            "conjugated": lambda: torch.tensor([1 + 2j]).conj(),
            "negated": lambda: torch.tensor([1 + 2j]).conj().imag,
            "requires-grad": lambda: torch.ones(3, requires_grad=True),
            "offset": lambda: torch.arange(6.0)[2:],
        },
    }


def _jax(jax: Any) -> dict[str, Any]:
    return {
        "from_dlpack": jax.dlpack.from_dlpack,
        "from_numpy": lambda source: jax.device_put(source, jax.devices("cpu")[0]),
    }


def _tensorflow(tf: Any) -> dict[str, Any]:
    def from_dlpack(x: Any) -> Any:
        return tf.experimental.dlpack.from_dlpack(x.__dlpack__() if hasattr(x, "__dlpack__") else x)

    def from_numpy(source: Any) -> Any:
        with tf.device("CPU"):
            return tf.constant(source)

    def to_numpy(x: Any) -> Any:
        if x.dtype.is_floating and x.shape.num_elements() < 2**20:
            tf.add(x, x)  # Only an operation checks the alignment.
        return x.numpy()

    return {"from_dlpack": from_dlpack, "from_numpy": from_numpy, "to_numpy": to_numpy}


def _mlx(mx: Any) -> dict[str, Any]:
    samples = {"offset": lambda: mx.arange(6.0)[2:], "reversed": lambda: mx.arange(6.0)[::-1]}
    return {"from_dlpack": _importer(mx), "from_numpy": mx.array, "samples": samples}


def _onnxruntime(ort: Any) -> dict[str, Any]:
    return {
        "from_dlpack": _importer(ort.OrtValue),
        "from_numpy": ort.OrtValue.ortvalue_from_numpy,
        "to_numpy": lambda x: x.numpy(),
    }


def _paddle(paddle: Any) -> dict[str, Any]:
    def from_numpy(source: Any) -> Any:
        if source.dtype == np.uint16:
            raise TypeError("Paddle takes NumPy's uint16 to mean bfloat16")
        return paddle.to_tensor(source, place="cpu")

    return {
        "from_dlpack": paddle.from_dlpack,
        "from_numpy": from_numpy,
        "to_numpy": lambda x: x.numpy(),
        "samples": {"transposed": lambda: from_numpy(np.eye(2, 3, 1)).transpose([1, 0])},
    }


def _pyarrow(pa: Any) -> dict[str, Any]:
    return {
        "from_dlpack": _importer(pa.Tensor),
        "from_numpy": pa.Tensor.from_numpy,
        "to_numpy": lambda x: x.to_numpy(),
        "samples": {"sliced-array": lambda: pa.array([1, 2, 3, 4])[1:]},
    }


def _tvm_ffi(tvm_ffi: Any) -> dict[str, Any]:
    return {
        "from_dlpack": tvm_ffi.from_dlpack,
        "from_numpy": tvm_ffi.from_dlpack,
        "to_numpy": np.from_dlpack,  # It has no other way out.
    }


def _warp(wp: Any) -> dict[str, Any]:
    def from_dlpack(x: Any) -> Any:
        wp.init()
        return wp.from_dlpack(x)

    def from_numpy(source: Any) -> Any:
        dtype = wp.dtype_from_numpy(source.dtype)
        layout = {"shape": source.shape, "strides": source.strides}
        array = wp.array(ptr=source.ctypes.data, dtype=dtype, device="cpu", **layout)
        array.source = source
        return array

    return {"from_dlpack": from_dlpack, "from_numpy": from_numpy, "to_numpy": lambda x: x.numpy()}


def _array_api_strict(xp: Any) -> dict[str, Any]:
    return {"from_dlpack": xp.from_dlpack, "from_numpy": xp.asarray}


def _drjit(dr: Any) -> dict[str, Any]:
    suffixes = {"float32": "f", "float64": "f64", "float16": "f16", "bool": "b"}
    for letter, prefix in ("i", "int"), ("u", "uint"):
        suffixes |= {f"{prefix}32": letter} | {f"{prefix}{n}": f"{letter}{n}" for n in (8, 64)}
    types = {name: getattr(dr.scalar, f"TensorX{suffix}") for name, suffix in suffixes.items()}

    def from_dlpack(x: Any) -> Any:
        """Dr.Jit imports through the constructor of the tensor class for the dtype."""
        dtype = inspect(x).dtype
        return types.get(facts.dtype_name(dtype or (0, 0, 0)) or "", types["float32"])(x)

    def from_numpy(source: Any) -> Any:
        return types[source.dtype.name](source)

    return {
        "from_dlpack": from_dlpack,
        "from_numpy": from_numpy,
        "dtypes": [*types],
        "layouts": "contiguous",
    }


def _nanoarrow(na: Any) -> dict[str, Any]:
    """In nanoarrow only a buffer can import, and only a buffer's view can export."""

    def from_numpy(source: Any) -> Any:
        if source.ndim != 1:
            raise ValueError("a nanoarrow buffer has one dimension")
        return na.c_buffer(source).view()

    def from_dlpack(x: Any) -> Any:
        return na.c_buffer(x).view()

    return {
        "from_dlpack": from_dlpack,
        "from_numpy": from_numpy,
        "ranks": (1, 1),
        "dtypes": _NUMBERS,
        "layouts": "contiguous",
    }


def _opencl(cl: Any) -> dict[str, Any]:
    arrays = importlib.import_module("pyopencl.array")
    queue = functools.cache(lambda: cl.CommandQueue(cl.create_some_context(interactive=False)))

    def to_numpy(x: Any) -> Any:
        """PyOpenCL's own `get` refuses a strided view."""
        memory = np.empty(x.base_data.size if x.size else x.offset, np.uint8)
        if x.size:
            cl.enqueue_copy(x.queue, memory, x.base_data, wait_for=x.events)
        return np.ndarray(x.shape, x.dtype, memory, x.offset, x.strides)

    return {"from_numpy": lambda source: arrays.to_device(queue(), source), "to_numpy": to_numpy}


# Target name to the module to import, and the fields of its Library.
KNOWN: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "dlpack_bridge": ("dlpack_bridge", _dlpack_bridge),
    "numpy": ("numpy", _numpy),
    "torch": ("torch", _torch),
    "jax": ("jax", _jax),
    "tensorflow": ("tensorflow", _tensorflow),
    "mlx": ("mlx.core", _mlx),
    "onnxruntime": ("onnxruntime", _onnxruntime),
    "paddle": ("paddle", _paddle),
    "pyarrow": ("pyarrow", _pyarrow),
    "tvm_ffi": ("tvm_ffi", _tvm_ffi),
    "warp": ("warp", _warp),
    "array_api_strict": ("array_api_strict", _array_api_strict),
    "drjit": ("drjit", _drjit),
    "nanoarrow": ("nanoarrow", _nanoarrow),
}


# The further libraries cannot be checked by name. They serve as the oracles of their adapters.
ORACLES = KNOWN | {
    "cupy": ("cupy", lambda cupy: {"from_numpy": cupy.asarray, "to_numpy": cupy.asnumpy}),
    "keras": ("keras", lambda keras: {"from_numpy": lambda a: keras.Variable(a, dtype=a.dtype)}),
    "opencl": ("pyopencl", _opencl),
    "pandas": ("pandas", lambda pd: {"from_numpy": lambda a: pd.Series(a, copy=False)}),
    "pillow": ("PIL.Image", lambda image: {"from_numpy": image.fromarray}),
}


def describe_known(name: str) -> Library:
    module_name, describe = ORACLES[name]
    module = importlib.import_module(module_name)
    return Library(name=name, version=getattr(module, "__version__", ""), **describe(module))
