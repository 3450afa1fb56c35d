"""The classes, functions and models that rows need and cannot write in a line."""

import dataclasses
import functools
import pickle
from pathlib import Path
from typing import Any

import numpy as np

import dlpack_bridge as db


class Interface:
    def __init__(self, array: Any) -> None:
        self.array, self.__array_interface__ = array, array.__array_interface__


class Lending:
    def __init__(self, array: Any) -> None:
        self.array = array

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        return self.array.copy() if copy else self.array


class Copying(Lending):
    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        if copy is False:
            raise ValueError("it has only copies to give")
        return self.array.copy()


class Producer:
    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self, **keywords: Any) -> object:
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self) -> object:
        return self.array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream: object = None) -> object:
        return self.array.__dlpack__()


class ArraySubclass(np.ndarray):
    pass


@dataclasses.dataclass
class Pair:
    first: Any
    second: Any


@functools.cache
def tensor_subclass() -> type:
    import torch

    return type("TensorSubclass", (torch.Tensor,), {})


def unmasked(x: Any) -> Any:
    if np.ma.is_masked(x):
        raise ValueError("it has masked values")
    return x.data


def checked(x: Any, dtype: object) -> Any:
    if x.dtype != dtype or x.ndim != 2:
        raise TypeError("needs a float32 matrix")
    return x


@db.accepts(x=db.Spec(dtype="float32", shape=(None, None)))
def accepting(x: Any) -> Any:
    return x


@db.accepts(x=db.Spec("C"))
def arranging(x: Any) -> Any:
    return x


def evaluated(evaluate: Any, x: Any) -> Any:
    evaluate(x)
    return x


def with_copies(x: Any) -> Any:
    with db.track_copies():
        return db.convert(x, "numpy", copy=True)


def out_of_band(x: object) -> object:
    buffers: list[Any] = []
    return pickle.loads(pickle.dumps(x, 5, buffer_callback=buffers.append), buffers=buffers)


def managed(array: Any) -> Any:
    """A `DLManagedTensorVersioned *` with no deleter, and what it points to."""
    ffi = db.abi.ffi
    shape, data = ffi.new("int64_t[]", array.shape), ffi.from_buffer(array)
    fields = {"data": data, "device": (1, 0), "ndim": 2, "dtype": (2, 32, 1), "shape": shape}
    pointer = ffi.new("DLManagedTensorVersioned *", {"version": (1, 0), "dl_tensor": fields})
    return pointer, (shape, data)


def array_at(pointer: Any) -> Any:
    """The row-major float32 values of a `DLTensor *`."""
    ffi, shape = db.abi.ffi, tuple(pointer.shape[0 : pointer.ndim])
    memory = ffi.buffer(pointer.data, 4 * shape[0] * shape[1])
    return np.ndarray(shape, np.float32, memory)


def dltensor_by_hand(array: Any) -> Any:
    ffi = db.abi.ffi
    shape, data = ffi.new("int64_t[]", array.shape), ffi.from_buffer(array)
    fields = {"data": data, "device": (1, 0), "ndim": 2, "dtype": (2, 32, 1), "shape": shape}
    return ffi.new("DLTensor *", fields), shape, data


@functools.cache
def onnx_session() -> Any:
    import onnx.parser
    import onnxruntime

    graph = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        negate (float[n, m] x) => (float[n, m] y) { y = Neg(x) }
    """)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph.SerializeToString(), options)


def run_bound(session: Any, x: Any, out: Any) -> None:
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    session.run_with_iobinding(binding)


@functools.cache
def operators() -> tuple[Any, Any]:
    """The same operator twice: with its contract enforced, and with a kernel that sees to it."""
    import torch

    @db.integrations.torch.enforce(x=db.Spec("C"))
    @torch.library.custom_op("width::enforced", mutates_args=())
    def enforced(x: torch.Tensor) -> torch.Tensor:
        return -x

    @torch.library.custom_op("width::by_hand", mutates_args=())
    def by_hand(x: torch.Tensor) -> torch.Tensor:
        return -x.contiguous()

    return enforced, by_hand


@functools.cache
def _program(shape: tuple[int, ...]) -> bytes:
    import torch
    from executorch.exir import to_edge

    exported = torch.export.export(torch.nn.ReLU(), (torch.zeros(shape),))
    return to_edge(exported).to_executorch().buffer


def write_program(path: str, shape: tuple[int, ...]) -> None:
    Path(path).write_bytes(_program(shape))


@functools.cache
def jax_from_torch() -> tuple[Any, Any]:
    """A jitted function with its gradient: wrapped, and as an autograd function."""
    import jax
    import torch

    function = jax.jit(lambda x: x * x)
    pull = jax.jit(lambda x, gradient: jax.vjp(function, x)[1](gradient)[0])

    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Any) -> Any:
            context.x = jax.numpy.from_dlpack(x.detach())
            return torch.from_dlpack(function(context.x))

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return torch.from_dlpack(pull(context.x, jax.numpy.from_dlpack(gradient.contiguous())))

    return db.wrap(function, "jax"), ByHand.apply
