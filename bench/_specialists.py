"""Libraries with transposes of their own. Each gives its ways to make one copy, on one thread.

`axes` of None reverses the last axis. What can be prepared is prepared outside the timed call.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Axes = tuple[int, ...] | None
Ways = list[Callable[[], object]]


def xla(base: NDArray[Any], axes: Axes) -> Ways:
    """A compiled transpose, and the separate one that takes in a strided host array."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)

    def view(array: Any) -> Any:
        return array.transpose(axes) if axes else array[..., ::-1]

    compiled, placed, strided = jax.jit(view), jax.device_put(base), view(base)
    return [
        lambda: compiled(placed).block_until_ready(),
        lambda: jax.device_put(strided).block_until_ready(),
    ]


def opencv(base: NDArray[Any], axes: Axes) -> Ways:
    import cv2

    cv2.setNumThreads(1)
    if axes is None:
        return [lambda: cv2.cvtColor(base, cv2.COLOR_BGR2RGB)]
    if base.dtype == np.float16:
        base = base.view(np.int16)
    planes = list(base)
    by_axes = {
        (1, 0): lambda: cv2.transpose(base),
        (2, 0, 1): lambda: cv2.split(base),
        (1, 2, 0): lambda: cv2.merge(planes),
    }
    return [by_axes.get(axes, lambda: cv2.transposeND(base, axes))]


def onnx_runtime(base: NDArray[Any], axes: Axes) -> Ways:
    import onnxruntime
    from onnx import helper

    if axes is None:
        order = helper.make_node("Constant", [], ["order"], value_ints=[2, 1, 0])
        nodes = [order, helper.make_node("Gather", ["x", "order"], ["y"], axis=-1)]
    else:
        nodes = [helper.make_node("Transpose", ["x"], ["y"], perm=axes)]
    element = helper.np_dtype_to_tensor_dtype(base.dtype)
    x, y = (
        helper.make_tensor_value_info(*io)
        for io in [("x", element, base.shape), ("y", element, None)]
    )
    graph = helper.make_graph(nodes, "copy", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [lambda: session.run(None, {"x": base})[0]]


class OneDnn:
    """Its reorder primitive, through the C interface of version 3. It has no negative strides."""

    CPU, IN_ORDER, SOURCE, DESTINATION = 1, 1, 1, 17
    # float16 passes for bfloat16, which has fast kernels on more processors.
    TYPES = (("float16", 2), ("float32", 3), ("uint8", 6))

    class Argument(ctypes.Structure):
        _fields_ = (("role", ctypes.c_int), ("memory", ctypes.c_void_p))

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.omp_set_num_threads(1)
        self._engine = self._make("engine_create", self.CPU, ctypes.c_size_t(0))
        self._stream = self._make("stream_create", self._engine, self.IN_ORDER)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"dnnl_{name}")(*arguments):
            raise RuntimeError(f"dnnl_{name} returned {status}")

    def _make(self, name: str, *arguments: object) -> ctypes.c_void_p:
        made = ctypes.c_void_p()
        self._call(name, ctypes.byref(made), *arguments)
        return made

    def _describe(self, array: NDArray[Any]) -> ctypes.c_void_p:
        dims = ctypes.c_int64 * 12
        strides = dims(*(stride // array.itemsize for stride in array.strides))
        kind = dict(self.TYPES)[array.dtype.name]
        return self._make(
            "memory_desc_create_with_strides", array.ndim, dims(*array.shape), kind, strides
        )

    def __call__(self, base: NDArray[Any], axes: Axes) -> Ways:
        if axes is None:
            return []
        source, engine = base.transpose(axes), self._engine
        read, written = self._describe(source), self._describe(source.copy())
        plan = self._make("reorder_primitive_desc_create", read, engine, written, engine, None)
        reorder = self._make("primitive_create", plan)
        memories = [
            self._make("memory_create", layout, engine, source.ctypes.data_as(ctypes.c_void_p))
            for layout in (read, written)
        ]
        arguments = (self.Argument * 2)((self.SOURCE, memories[0]), (self.DESTINATION, memories[1]))

        def run() -> object:
            room = np.empty(source.nbytes + 64, np.uint8)
            start = room.ctypes.data
            self._call("memory_set_data_handle", memories[1], ctypes.c_void_p(start + -start % 64))
            self._call("primitive_execute", reorder, self._stream, 2, arguments)
            return room[-start % 64 :][: source.nbytes]

        return [run]
