"""What a .pte file declares about its methods. Every private ExecuTorch name is in this file."""

import importlib
import importlib.metadata
from collections.abc import Callable
from typing import Any, NamedTuple

from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import InvalidTensorError
from dlpack_bridge._model.layout import Layout
from dlpack_bridge._text import printable

INSTALL = "pip install torch==2.13.0 executorch==1.4.1"

# The codes are part of the file format (scalar_type.fbs).
_DTYPES = {
    0: "uint8",
    1: "int8",
    2: "int16",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    7: "float64",
    8: "complex32",
    9: "complex64",
    10: "complex128",
    11: "bool",
    15: "bfloat16",
    23: "float8_e5m2",
    24: "float8_e4m3fn",
    25: "float8_e5m2fnuz",
    26: "float8_e4m3fnuz",
    27: "uint16",
    28: "uint32",
    29: "uint64",
}
_SCALAR_FIELDS = {"Int": "int_val", "Double": "double_val", "Bool": "bool_val"}
_TENSOR_FIELDS = {"scalar_type", "sizes", "dim_order", "shape_dynamism", "allocation_info"}
_STATIC = 0

Scalar = bool | int | float | None


class DeclaredTensor(NamedTuple):
    dtype: DType
    sizes: tuple[int, ...]  # upper bounds, if dynamic
    dim_order: tuple[int, ...]
    dynamic: bool


class DeclaredScalar(NamedTuple):
    value: Scalar  # an input's is fixed by the export


Declared = DeclaredTensor | DeclaredScalar


class Signature(NamedTuple):
    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    arenas: int
    has_delegate: bool
    problem: str | None  # why the Python runtime cannot run this method correctly


def release() -> str:
    try:
        return importlib.metadata.version("executorch")
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def _deserializer() -> Callable[[memoryview], Any]:
    """The public metadata has no dim order, so it comes from ExecuTorch's private file reader."""
    try:
        reader = importlib.import_module("executorch.exir._serialize._program")
        schema = importlib.import_module("executorch.exir.schema")
        missing = _TENSOR_FIELDS - schema.Tensor.__dataclass_fields__.keys()
        missing |= {"program"} - reader.PTEFile.__dataclass_fields__.keys()
        missing |= {"delegates"} - schema.ExecutionPlan.__dataclass_fields__.keys()
        if missing:
            raise AttributeError(f"its schema has no {', '.join(sorted(missing))}")
        deserialize: Callable[[memoryview], Any] = reader.deserialize_pte_binary
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"cannot read dim orders with executorch {release()} ({error}), and a guess could "
            f"give wrong results; install a supported release: {INSTALL}"
        ) from error
    return deserialize


def _declared(value: Any) -> Declared | str:
    """Returns words for an error message if the Python runtime cannot take or return the value."""
    kind = type(value).__name__
    if kind == "Null":
        return DeclaredScalar(None)
    if kind in _SCALAR_FIELDS:
        scalar = getattr(value, _SCALAR_FIELDS[kind])
        return DeclaredScalar(float(scalar) if kind == "Double" else scalar)  # "inf" is a string
    if kind != "Tensor":
        return f"a {kind}, and only tensors, numbers and None can be passed"
    if value.scalar_type not in _DTYPES:
        return f"a tensor of {value.scalar_type!r}, for which DLPack has no dtype"
    sizes, dim_order = tuple(map(int, value.sizes)), tuple(map(int, value.dim_order))
    Layout.from_dim_order(sizes, dim_order)  # validates both
    dtype = DType(_DTYPES[value.scalar_type])
    return DeclaredTensor(dtype, sizes, dim_order, value.shape_dynamism != _STATIC)


def _signature(plan: Any) -> Signature:
    problems = []
    sides: dict[str, list[Declared]] = {"input": [], "output": []}
    for side, indices in (("input", plan.inputs), ("output", plan.outputs)):
        for position, index in enumerate(indices):
            if not 0 <= index < len(plan.values):
                raise ValueError(f"{side} {position} is value {index} of {len(plan.values)}")
            declared = _declared(plan.values[index].val)
            if isinstance(declared, str):
                problems.append(f"{side} {position} is {declared}")
            else:
                sides[side].append(declared)
    for position, index in enumerate(plan.inputs):
        # The runtime points such a value at a fresh output buffer, and the input is lost.
        if index in plan.outputs and not getattr(plan.values[index].val, "allocation_info", True):
            problems.append(
                f"input {position} is returned or mutated but has no planned memory, so "
                "ExecuTorch's Python runtime would ignore its values; export it with "
                "alloc_graph_input=True"
            )
    arenas = len(plan.non_const_buffer_sizes[1:])  # the first entry is reserved
    inputs, outputs = map(tuple, sides.values())
    return Signature(inputs, outputs, arenas, bool(plan.delegates), next(iter(problems), None))


def label(method: str) -> str:
    """For messages. The name comes from a file, so its control characters are escaped."""
    return f"{printable(method)}()"


def corrupt(path: str, fault: object) -> InvalidTensorError:
    return InvalidTensorError(f"{path} is not a valid ExecuTorch program: {fault}; export it again")


def read_signatures(data: bytes, path: str) -> dict[str, Signature]:
    deserialize = _deserializer()
    if data[4:6] != b"ET":
        raise corrupt(path, f"found the identifier {data[4:8]!r}, needed one like b'ET12'")
    try:
        # A view, because the reader slices out every weight.
        plans = deserialize(memoryview(data)).program.execution_plan
        return {plan.name: _signature(plan) for plan in plans}
    except MemoryError:
        raise
    except Exception as error:  # a damaged flatbuffer can raise anything
        raise corrupt(path, f"it is truncated or damaged ({error})") from error
