"""How the suite drives a library, and the descriptions of the libraries it knows."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt


@dataclass(frozen=True, kw_only=True)
class Library:
    """What the suite needs to know about a library. Any function may raise to refuse its input.

    Attributes:
        from_dlpack: imports a producer. Without it, the consumer rules are skipped.
        from_numpy: makes one of the library's own host arrays, keeping the strides if it can.
            Without it, the producer and table rules are skipped.
        to_numpy: gives an array's values as the library sees them. It is the oracle, so it should
            not go through DLPack.
        samples: makers of arrays that `from_numpy` cannot give, such as lazy views, by name.
    """

    name: str
    version: str = ""
    from_dlpack: Callable[..., Any] | None = None
    from_numpy: Callable[[npt.NDArray[Any]], Any] | None = None
    to_numpy: Callable[[Any], Any] = np.asarray
    samples: Mapping[str, Callable[[], Any]] = field(default_factory=dict)


class TargetError(ValueError):
    """The target cannot be loaded."""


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
    return {"from_dlpack": db.from_dlpack, "from_numpy": db.from_dlpack, "samples": samples}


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
        if x.dtype.is_floating:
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
}


def load(target: str) -> Library:
    """Import a target: a known name, or `module:object`."""
    if target in KNOWN:
        name, describe = KNOWN[target]
        module = importlib.import_module(name)
        return Library(name=target, version=getattr(module, "__version__", ""), **describe(module))
    name, colon, path = target.partition(":")
    if not colon:
        raise TargetError(f"{target!r} is not module:object, nor one of {', '.join(KNOWN)}")
    found: Any = importlib.import_module(name)
    for attribute in filter(None, path.split(".")):
        found = getattr(found, attribute)
    if isinstance(found, Library):
        if not (found.from_dlpack or found.from_numpy):
            raise TargetError(f"{target} has neither from_dlpack nor from_numpy: nothing to check")
        return found
    if not hasattr(found, "from_dlpack"):
        raise TargetError(f"{target} is {type(found)}, not a Library or a module with from_dlpack")
    return Library(
        name=target,
        version=str(getattr(found, "__version__", "")),
        from_dlpack=found.from_dlpack,
        from_numpy=getattr(found, "asarray", None),
    )
