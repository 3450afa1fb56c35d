"""The drivers of the frameworks that the matrix crosses. The suite can check each by name."""

import functools
import io
import pickle
from typing import Any

import numpy as np

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._driver import (
    Driver,
    Layout,
    Sample,
    can_be_forged,
    forge,
    pack,
    read_memory,
)
from dlpack_bridge.conformance._facts import bits_of
from dlpack_bridge.conformance._onnx_model import ONNX_TYPES, empty_model, unchanging_model
from dlpack_bridge.conformance._reader import inspect
from dlpack_bridge.conformance._values import Array, first_address, numpy_dtype

STANDARD = tuple(facts.STANDARD_DTYPES)
FLOAT8 = tuple(name for name in facts.EXTENDED_DTYPES if name.startswith("float8"))
SUB_BYTE = ("float4_e2m1fn", "int4", "uint4", "int2", "uint2")
DTYPES = (*STANDARD, "bfloat16", "complex32", *FLOAT8, *SUB_BYTE)  # those that any of them has
_REAL = tuple(name for name in STANDARD if "complex" not in name)


def _float8(*kinds: str) -> tuple[str, ...]:
    return tuple(f"float8_{kind}" for kind in kinds)


def _runs_forwards(layout: Layout) -> bool:
    return min(layout.strides, default=0) >= 0


def _is_fresh(layout: Layout) -> bool:
    """Whether it is laid out as a framework's own new allocations are."""
    return layout.is_plain and layout.is_row_major and not (layout.offset or layout.skew)


class NumPy(Driver):
    name = module = "numpy"
    dtypes = DTYPES

    def offers(self, layout: Layout, dtype: str) -> bool:
        return not layout.swapped or (dtype in STANDARD and bits_of(dtype) > 8)

    def use(self, x: Any) -> Any:
        return np.where(True, x, x)

    def duplicate(self, x: Any) -> Any:
        return x.copy("K")

    def overwrite(self, x: Any) -> None:
        if x.flags.writeable:
            super().overwrite(x)


class Torch(Driver):
    name = module = "torch"
    maker = "from_numpy"
    dtypes = (
        *(*STANDARD, "bfloat16", "complex32", *SUB_BYTE),
        *_float8("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"),
    )
    _PAIRS = "float4_e2m1fn"  # PyTorch holds two of these in each element

    def to_numpy(self, x: Any) -> Any:
        return x.numpy(force=True)

    def fields(self) -> dict[str, Any]:
        torch = self.api
        samples = {
            "conjugated": lambda: torch.tensor([1 + 2j]).conj(),
            "negated": lambda: torch.tensor([1 + 2j]).conj().imag,
            "requires-grad": lambda: torch.ones(3, requires_grad=True),
            "offset": lambda: torch.arange(6.0)[2:],
        }
        return {"samples": samples}

    def represents(self, shape: tuple[int, ...], dtype: str) -> bool:
        if dtype == self._PAIRS:
            return bool(shape) and shape[-1] % 2 == 0
        return dtype in self.dtypes

    def has(self, dtype: str) -> bool:
        return hasattr(self.api, f"{dtype}_x2" if dtype == self._PAIRS else dtype)

    def offers(self, layout: Layout, dtype: str) -> bool:
        fits = _is_fresh(layout) if dtype == self._PAIRS else _runs_forwards(layout)
        return fits and super().offers(layout, dtype)

    def make(self, sample: Sample) -> Any:
        torch, layout = self.api, sample.layout
        if sample.dtype == self._PAIRS:
            pairs = torch.from_numpy(pack(sample.memory, 4))[: layout.size // 2]
            shape = (*layout.shape[:-1], layout.shape[-1] // 2)
            return pairs.reshape(shape).view(torch.float4_e2m1fn_x2)
        dtype = getattr(torch, sample.dtype)
        flat = torch.frombuffer(sample.memory, dtype=dtype, offset=layout.skew, count=128)
        return flat.as_strided(layout.shape, layout.strides, layout.offset)

    def _numeric(self, x: Any) -> Any:
        """The sub-byte types have no kernels but `view`."""
        return x.view(self.api.uint8) if x.itemsize == 1 and x.dtype != self.api.bool else x

    def read(self, x: Any) -> Array:
        name = str(x.dtype).removeprefix("torch.")
        if name == f"{self._PAIRS}_x2":
            return read_memory(x.data_ptr(), x.shape, x.stride(), self._PAIRS, lanes=2)
        if name not in STANDARD:
            x = x.view(getattr(self.api, f"int{8 * x.itemsize}"))
        return np.asarray(x.numpy().view(numpy_dtype(name)))

    def use(self, x: Any) -> Any:
        if x.dtype == self.api.bool:
            return x | x
        if x.dtype == self.api.complex128:  # misalignment crashes `where`, but not arithmetic
            return self.api.where(x == x, x, x * 1)
        return (self._numeric(x) * 1).view(x.dtype)

    def duplicate(self, x: Any) -> Any:
        return self._numeric(x).clone().view(x.dtype)

    def overwrite(self, x: Any) -> None:
        self._numeric(x).zero_()


class Jax(Driver):
    name = module = "jax"
    importer = "numpy.from_dlpack"
    dtypes = (*STANDARD, "bfloat16", *FLOAT8, *SUB_BYTE)
    immutable = True

    def from_numpy(self, source: Array) -> Any:
        return self.api.device_put(source, self.api.devices("cpu")[0])

    def represents(self, shape: tuple[int, ...], dtype: str) -> bool:
        wide = dtype in ("int64", "uint64", "float64", "complex128")  # the grid leaves x64 off
        return dtype in self.dtypes and not wide

    def has(self, dtype: str) -> bool:
        return hasattr(self.api.numpy, dtype)

    def offers(self, layout: Layout, dtype: str) -> bool:
        permuted = layout.strides in ((1, 6), (24, 1, 8, 4)) and dtype not in SUB_BYTE
        return dtype in self.dtypes and (_is_fresh(layout) or permuted)

    def make(self, sample: Sample) -> Any:
        jax = self.api
        # JAX 0.4.35 has enable_x64 only in jax.experimental.
        with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
            if sample.layout.is_row_major:
                return self.from_numpy(sample.array).block_until_ready()
            permuted = self.take(forge(sample))
            if self.read(permuted).tobytes() != sample.array.tobytes():
                raise ValueError("this release misreads a permuted import")
            return permuted

    def use(self, x: Any) -> Any:
        if x.dtype.name in SUB_BYTE:  # JAX 0.4.35 can only cast them
            return x.astype("float32").astype(x.dtype)
        return self.api.lax.select(True, x, x)

    def duplicate(self, x: Any) -> Any:
        return self.api.device_put(x, may_alias=False)

    def address(self, x: Any) -> int:
        return int(x.unsafe_buffer_pointer())


class TensorFlow(Driver):
    name = module = "tensorflow"
    importer = "experimental.dlpack.from_dlpack"
    dtypes = (
        *(*STANDARD, "bfloat16", *SUB_BYTE),
        *_float8("e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz"),
    )
    immutable = True

    def take(self, x: Any, **keywords: Any) -> Any:
        return super().take(x.__dlpack__() if hasattr(x, "__dlpack__") else x, **keywords)

    def from_numpy(self, source: Array) -> Any:
        with self.api.device("CPU"):
            return self.api.constant(source)

    def to_numpy(self, x: Any) -> Any:
        if x.dtype.is_floating and x.shape.num_elements() < 2**20:
            self.api.add(x, x)  # Only an operation checks the alignment.
        return x.numpy()

    def has(self, dtype: str) -> bool:
        return hasattr(self.api, dtype) or hasattr(self.api.dtypes.experimental, dtype)

    def offers(self, layout: Layout, dtype: str) -> bool:
        return dtype in self.dtypes and _is_fresh(layout)

    def read(self, x: Any) -> Array:
        return np.asarray(x.numpy())

    def use(self, x: Any) -> Any:
        tf = self.api
        if x.dtype == tf.bool:
            return tf.logical_or(x, x)
        if x.dtype.name in (*STANDARD, "bfloat16"):
            return tf.raw_ops.AddV2(x=x, y=tf.zeros((), x.dtype))
        return tf.reshape(tf.reshape(x, [-1]), x.shape)

    def address(self, x: Any) -> int:
        return int(np.asarray(self.api.reshape(x, [-1])).ctypes.data)


class Mlx(Driver):
    name, module = "mlx", "mlx.core"
    maker = "array"
    dtypes = (*_REAL, "bfloat16", "complex64")

    def fields(self) -> dict[str, Any]:
        arange = functools.partial(self.api.arange, 6.0)
        return {"samples": {"offset": lambda: arange()[2:], "reversed": lambda: arange()[::-1]}}

    def offers(self, layout: Layout, dtype: str) -> bool:
        return super().offers(layout, dtype) and not layout.skew

    def make(self, sample: Sample) -> Any:
        mx, layout = self.api, sample.layout
        dtype = getattr(mx, "bool_" if sample.dtype == "bool" else sample.dtype)
        # MLX aligns to 8 bytes. A view that chance aligns to 64 would make verdicts vary.
        tried = []
        for _ in range(16):
            flat = mx.array(sample.memory).view(dtype)
            tried.append(mx.as_strided(flat, layout.shape, layout.strides, layout.offset))
            mx.eval(tried[-1])
            if not layout.size or self.address(tried[-1]) % 64:
                break
        return tried[-1]

    def read(self, x: Any) -> Array:
        if x.dtype == self.api.bfloat16:
            return np.array(x.reshape(-1).view(self.api.uint16)).view("bfloat16").reshape(x.shape)
        return np.array(x)

    def use(self, x: Any) -> Any:
        return x * self.api.ones((), x.dtype)

    def duplicate(self, x: Any) -> Any:
        return self.api.contiguous(x)

    def address(self, x: Any) -> int:
        mx = self.api
        return int(np.asarray(x.view(mx.uint16) if x.dtype == mx.bfloat16 else x).ctypes.data)


class Paddle(Driver):
    name = module = "paddle"
    reader = "numpy"
    dtypes = (
        *(name for name in STANDARD if name != "uint16"),
        *("bfloat16", *_float8("e4m3fn", "e5m2")),
    )

    def from_numpy(self, source: Array) -> Any:
        if source.dtype == np.uint16:
            raise TypeError("Paddle takes NumPy's uint16 to mean bfloat16")
        return self.api.to_tensor(source, place="cpu")

    def fields(self) -> dict[str, Any]:
        matrix = np.eye(2, 3, 1)
        return {"samples": {"transposed": lambda: self.from_numpy(matrix).transpose([1, 0])}}

    def load(self) -> str:
        self.api.disable_signal_handler()
        return super().load()

    def make(self, sample: Sample) -> Any:
        paddle, layout, width = self.api, sample.layout, sample.array.itemsize
        carrier = "complex128" if width == 16 else f"int{8 * width}"
        flat = np.frombuffer(sample.memory, carrier, 128, layout.skew)
        x = paddle.Tensor(flat, place=paddle.CPUPlace(), zero_copy=True)
        x = x.as_strided(layout.shape, layout.strides, layout.offset * width)
        return x.view(getattr(paddle, sample.dtype))

    def _dtype(self, x: Any) -> str:
        return str(x.dtype.name.lower())

    def read(self, x: Any) -> Array:
        return np.asarray(x.numpy().view(numpy_dtype(self._dtype(x))))

    def use(self, x: Any) -> Any:
        name = self._dtype(x)
        if name == "uint16":  # it has next to no kernels
            return pickle.loads(pickle.dumps(x))
        if name in ("uint32", "uint64"):
            return x.astype("int64").astype(x.dtype)
        if name in STANDARD and name != "float16":
            same = x + self.api.zeros([], x.dtype)
            return self.api.where(x == x, x, same) if "complex" in name else same
        return x.clone()

    def overwrite(self, x: Any) -> None:
        try:
            x.zero_()
        except RuntimeError:  # no kernel for this dtype, but a custom op may write
            super().overwrite(x)


class Warp(Driver):
    name = module = "warp"
    reader = "numpy"
    dtypes = (*_REAL, "bfloat16")

    def take(self, x: Any, **keywords: Any) -> Any:
        self.api.init()
        return super().take(x, **keywords)

    def from_numpy(self, source: Array) -> Any:
        dtype = self.api.dtype_from_numpy(source.dtype)
        layout = {"shape": source.shape, "strides": source.strides}
        array = self.api.array(ptr=source.ctypes.data, dtype=dtype, device="cpu", **layout)
        array.source = source  # Warp does not own memory that it is given by address.
        return array

    def represents(self, shape: tuple[int, ...], dtype: str) -> bool:
        return dtype in self.dtypes and 1 <= len(shape) <= 4

    def offers(self, layout: Layout, dtype: str) -> bool:
        return self.represents(layout.shape, dtype) and not (layout.swapped or layout.read_only)

    def read(self, x: Any) -> Array:
        return np.asarray(x.numpy().view(numpy_dtype(x.dtype.__name__)))

    def use(self, x: Any) -> Any:
        return self.api.clone(x)  # built in; any other kernel takes a second to compile

    def address(self, x: Any) -> int:
        return int(x.ptr)

    def overwrite(self, x: Any) -> None:
        x.zero_()


class Arrow(Driver):
    name = module = "pyarrow"
    importer = "Tensor.from_dlpack"
    maker = "Tensor.from_numpy"
    reader = "to_numpy"
    dtypes = tuple(name for name in _REAL if name != "bool")

    def fields(self) -> dict[str, Any]:
        return {"samples": {"sliced-array": lambda: self.api.array([1, 2, 3, 4])[1:]}}

    def offers(self, layout: Layout, dtype: str) -> bool:
        return dtype in self.dtypes and _runs_forwards(layout) and not layout.swapped

    def use(self, x: Any) -> Any:
        pa, stream = self.api, io.BytesIO()
        pa.ipc.write_tensor(x, pa.PythonFile(stream, "w"))
        return pa.ipc.read_tensor(pa.BufferReader(stream.getvalue()))

    def overwrite(self, x: Any) -> None:
        if x.to_numpy().flags.writeable:
            super().overwrite(x)


class OnnxRuntime(Driver):
    name = module = "onnxruntime"
    importer = "OrtValue.from_dlpack"
    maker = "OrtValue.ortvalue_from_numpy"
    reader = "numpy"
    dtypes = tuple(ONNX_TYPES.values())

    def _over(self, array: Array, dtype: str) -> Any:
        (number,) = (number for number, name in ONNX_TYPES.items() if name == dtype)
        return self.api.OrtValue.ortvalue_from_numpy_with_onnx_type(array, number)

    def has(self, dtype: str) -> bool:
        try:
            self._over(np.zeros(2, f"uint{max(bits_of(dtype), 8)}"), dtype)
        except RuntimeError:
            return False
        return True

    def offers(self, layout: Layout, dtype: str) -> bool:
        return dtype in self.dtypes and layout.is_row_major and can_be_forged(layout, dtype)

    def make(self, sample: Sample) -> Any:
        if (bits := bits_of(sample.dtype)) >= 8:
            return self._over(sample.array.view(f"uint{bits}"), sample.dtype)
        # It takes the shape from the array, and the packed values from the start of its memory.
        packed = pack(sample.array.view(np.uint8), bits)
        array = np.zeros(sample.layout.shape, np.uint8)
        array.reshape(-1)[: len(packed)] = packed
        return self._over(array, sample.dtype)

    def read(self, x: Any) -> Array:
        shape, dtype = x.shape(), ONNX_TYPES[x.element_type()]
        return read_memory(x.data_ptr(), shape, facts.row_major(shape), dtype)

    @functools.cache  # noqa: B019 - the one instance lives as long as the process
    def _session(self, element_type: int) -> tuple[Any, str]:
        options = self.api.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = self.api.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            return self.api.InferenceSession(unchanging_model(element_type), options), "y"
        except self.api.capi.onnxruntime_pybind11_state.NotImplemented:  # it has no such kernel
            return self.api.InferenceSession(empty_model(element_type), options), "x"

    def use(self, x: Any) -> Any:
        session, output = self._session(x.element_type())
        return session.run_with_ort_values([output], {"x": x})[0]


class TvmFfi(Driver):
    name = module = "tvm_ffi"
    maker = "from_dlpack"
    dtypes = DTYPES

    def to_numpy(self, x: Any) -> Any:
        return np.from_dlpack(x)  # It has no other way out.

    def offers(self, layout: Layout, dtype: str) -> bool:
        return can_be_forged(layout, dtype)

    def make(self, sample: Sample) -> Any:
        return self.take(forge(sample, byte_offset=True))

    def read(self, x: Any) -> Array:
        code, bits, lanes = inspect(x).dtype or (0, 0, 0)
        dtype = str(facts.dtype_name((code, bits, 1)))
        return read_memory(self.address(x), x.shape, x.strides, dtype, lanes)

    def use(self, x: Any) -> Any:
        return self.api.get_global_func("testing.echo")(x)  # it has calls, but no kernels

    def address(self, x: Any) -> int:
        return first_address(inspect(x))

    def overwrite(self, x: Any) -> None:
        if not inspect(x).flags & facts.READ_ONLY:
            super().overwrite(x)


FRAMEWORKS = {
    cls.name: cls()
    for cls in (NumPy, Torch, Jax, TensorFlow, Mlx, Paddle, Warp, Arrow, OnnxRuntime, TvmFfi)
}
