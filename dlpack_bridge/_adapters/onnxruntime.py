"""ONNX Runtime's OrtValue. What its DLPack code lacks or mistakes crosses by its address."""

import ctypes
import gc
import sys
import weakref
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import REAL, Adapter
from dlpack_bridge._adapters.guards import Guard
from dlpack_bridge._adapters.operations import Operations, Unstrided
from dlpack_bridge._adapters.releases import importable, succeeds
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.target import Fallback, Target
from dlpack_bridge._adapters.unstrided import refusal
from dlpack_bridge._adapters.worker import Worker
from dlpack_bridge._loading import once
from dlpack_bridge._model.device import CPU, CPU_TYPE, Device, type_name
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError
from dlpack_bridge._model.private_names import Name, PrivateNames
from dlpack_bridge._model.views import READ_ONLY, view
from dlpack_bridge._native import Tensor

_NAMES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16",
    17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz",
    21: "uint4", 22: "int4", 23: "float4_e2m1fn", 24: "float8_e8m0fnu", 25: "uint2", 26: "int2",
}  # fmt: skip
_DTYPES = {number: DType(name) for number, name in _NAMES.items()}  # by ONNX's element type
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}
_BOOL, _UINT8 = DType("bool"), DType("uint8")


class Private(PrivateNames):
    framework, releases = "onnxruntime", "1.20 to 1.32"

    InnerValue = Name("onnxruntime.capi._pybind_state:OrtValue")  # what the public OrtValue wraps
    Vector = Name("onnxruntime.capi._pybind_state:OrtValueVector")
    # Attributes of the public OrtValue.
    inner = "_ortvalue"
    array = "_numpy_obj"


def _inner_of(x: Any) -> Any:
    is_public = isinstance(x, ADAPTER.framework.OrtValue)
    return Private.read(x, Private.inner) if is_public else x


def _sparse_in(x: Any) -> Any:
    """The SparseTensor that `x` is or holds, or None."""
    ort = ADAPTER.framework
    if isinstance(x, ort.SparseTensor):
        return x
    if not (x.has_value() and x.is_sparse_tensor()):
        return None
    return (x if isinstance(x, ort.OrtValue) else ort.OrtValue(x)).as_sparse_tensor()


def _unstrided(x: Any) -> Unstrided | None:
    """ONNX Runtime has no call that makes one dense, so the cure is SciPy's."""
    if (sparse := _sparse_in(x)) is None:
        return None
    value = (
        "tensor" if isinstance(x, ADAPTER.framework.OrtValue) else "onnxruntime.OrtValue(tensor)"
    )
    name = "tensor" if sparse is x else f"{value}.as_sparse_tensor()"
    form = sparse.format() if callable(sparse.format) else sparse.format
    if form.name == "ORT_SPARSE_CSRC":
        make, indices = "csr_array", "s.as_csrc_view().inner(), s.as_csrc_view().outer()"
    elif form.name != "ORT_SPARSE_COO":
        make = indices = ""
    elif sparse.as_coo_view().indices().ndim == 2:
        make, indices = "coo_array", "s.as_coo_view().indices().T"
    else:
        make = "coo_array"
        indices = "numpy.unravel_index(s.as_coo_view().indices(), s.dense_shape())"
    cure = f"scipy.sparse.{make}(((s := {name}).values(), {indices}), s.dense_shape()).toarray()"
    element = sparse.data_type().removeprefix("sparse_tensor(").removesuffix(")")
    element = {"float": "float32", "double": "float64"}.get(element, element)
    return Unstrided(
        "sparse, and only a dense tensor crosses",
        cure if make else f"an array that is filled from {name}.values()",
        dtype=DType(element) if element in _NAMES.values() else None,
    )


_SPARSE_OPERATIONS = Operations(
    has_state=lambda x: _sparse_in(x) is not None,
    unstrided=_unstrided,
    device_of=lambda x: (_sparse_in(x) or x).device_name().lower(),
)


def _exportable(x: Any) -> Any:
    if not x.is_tensor():
        if found := _unstrided(x):
            raise refusal(x, found)
        raise BridgeError(f"this OrtValue holds a {x.data_type()}; only a dense tensor crosses")
    if x.data_type() == "tensor(string)":
        raise DTypeError("DLPack has no dtype for strings")
    return x


def _held(inner: Any) -> Any:
    """A vector with its own C++ reference to the tensor, which nothing can rebind."""
    vector = Private.Vector()
    vector.push_back(inner)
    return vector


def outputs_of(binding: Any) -> list[Any]:
    """Those of an `IOBinding`, without their hold on that binding, the session and the inputs."""
    slots = binding.get_outputs_as_ortvaluevector()
    return [_held(slots[at])[0] for at in range(len(slots))]


def _export(x: Any) -> Tensor:
    dtype, inner = _DTYPES[_exportable(x).element_type()], _inner_of(x)
    if x.device_name().lower() == "cpu":
        # The output of a binding is only a slot in it, which a later call may empty or refill.
        owner = x, _held(inner)
        return _native.from_fields(x.data_ptr(), 0, x.shape(), None, dtype, CPU, 0, owner, None)
    if not hasattr(inner, "__dlpack__"):
        raise DeviceError("onnxruntime before 1.21 shares only host memory; pass value.numpy()")
    return view(_native.from_dlpack(inner.__dlpack__()), dtype=dtype)


def _is_over_read_only_array(x: Any) -> bool:
    """An OrtValue has no read-only flag, but it keeps the array that it was built from."""
    array = getattr(x, Private.array, x)
    if array is x:  # this release does not tell, so nobody may write
        return True
    if not isinstance(array, np.ndarray) or array.flags.writeable:
        return False
    return bool(array.ctypes.data == x.data_ptr())  # one that is not row-major was copied


def _reference_count(inner: Any) -> ctypes.c_int:
    """The live count of the C++ references to its tensor, which no call of ONNX Runtime gives.

    A pybind11 object starts with a pointer to its C++ value. An OrtValue starts with a shared_ptr,
    whose second word points to a control block. There the count follows the vtable pointer.
    """
    word = ctypes.sizeof(ctypes.c_void_p)
    value = ctypes.c_size_t.from_address(id(inner) + object.__basicsize__).value
    control_block = ctypes.c_size_t.from_address(value + word).value
    return ctypes.c_int.from_address(control_block + word)


class _Loan:
    """Keeps a Tensor alive for an OrtValue that was built over its address, and has no deleter.

    That is every value on onnxruntime 1.20, and those of float8 and sub-byte types before 1.32.
    Bindings, their outputs and the arrays of `numpy()` refer to the C++ tensor and outlive the
    Python object. So the loan ends only when its own reference to that tensor is the last.
    """

    def __init__(self, inner: Any, tensor: Tensor) -> None:
        self._tensor, self._count = tensor, _reference_count(inner)
        self._count_of_one = self._count.value  # libc++ counts from 0, the others from 1
        self._reference = _held(inner)
        if self._count.value != self._count_of_one + 1:
            raise BridgeError("this onnxruntime cannot keep shared memory alive; upgrade to 1.32")

    def has_ended(self) -> bool:
        return self._count.value == self._count_of_one


_open_loans: set[_Loan] = set()  # those whose Python object has gone


def _end_loans(*_: object) -> None:
    _open_loans.difference_update([loan for loan in _open_loans.copy() if loan.has_ended()])


def _outlast(loan: _Loan) -> None:
    """C++ does not say when it lets go, so ask whenever a value goes, and at each collection."""
    _open_loans.add(loan)
    _end_loans()
    if _open_loans and _end_loans not in gc.callbacks:
        gc.callbacks.append(_end_loans)


class OnnxRuntime(Adapter):
    name = "onnxruntime"
    dtypes = tuple(_DTYPES.values())
    alignment = 1
    ranks = (0, 64)
    devices = ("cuda",)
    takes = "capsule"
    _oldest = "1.20"
    _unclean_bools = "refuse"
    _orders_exports, _exports_finished = False, True  # a run waits for its outputs

    @once
    def _exports_truly(self) -> bool:
        """1.20 has no `__dlpack__`, and before 1.32 that exports a bool as a uint8."""
        value = self.framework.OrtValue.ortvalue_from_numpy(np.zeros(1, bool))
        return succeeds(lambda: _native.from_dlpack(value.__dlpack__()).dtype == _BOOL)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, (self.framework.OrtValue, Private.InnerValue or ()))

    def guards(self, cls: type) -> list[Guard]:
        empty = "this OrtValue is an empty optional, which has no data"  # exporting it would crash
        guards = [Guard(methodcaller("has_value"), empty, when="before", negate=True)]
        if issubclass(cls, self.framework.OrtValue):
            guards.append(
                Guard(_is_over_read_only_array, lambda x: view(_export(x), add=READ_ONLY))
            )
        return [*guards, Guard(lambda x: True, _exportable, when="failure")]

    def _as_source(self, cls: type) -> Source:
        export = None if self._exports_truly else _export
        return Source(
            export=export, exports_eagerly=True, takes_version=False, operations=_SPARSE_OPERATIONS
        )

    def _unstrided_operations(self, cls: type) -> Operations | None:
        return _SPARSE_OPERATIONS if issubclass(cls, self.framework.SparseTensor) else None

    def _as_target(self, target: Target) -> Target:
        wrapper = self.framework.OrtValue
        if not Private.InnerValue:
            public = getattr(wrapper, "from_dlpack", Private.InnerValue)
            taken = importable(target.dtypes, public) or target.dtypes
            return target._replace(wrap=public, dtypes=taken)
        if not hasattr(Private.InnerValue, "from_dlpack"):  # 1.20
            return target._replace(
                delivery=_native.DELIVER_TENSOR,
                wrap=self._over_array,
                dtypes=importable(target.dtypes, self._over_array),
                devices=frozenset([CPU_TYPE]),
            )
        # OrtValue.from_dlpack does just this, after asking whether it was given a capsule.
        from_capsule = Private.InnerValue.from_dlpack
        direct = importable(target.dtypes, lambda x: from_capsule(_native.capsule_of(x, True)))
        indirect = importable(target.dtypes - direct, self._fallback)
        return target._replace(
            wrap=lambda capsule: wrapper(from_capsule(capsule)),
            dtypes=direct,
            fallback=Fallback(indirect, self._fallback, host_only=indirect - {_BOOL}),
        )

    @once
    def _gpus_seen(self) -> int:
        return sys.maxsize if self.framework.get_device().startswith("GPU") else 0

    @once
    def _worker(self) -> Worker:
        return _Worker(self)

    def _fallback(self, tensor: Tensor, stream: object = None) -> Any:
        if tensor.dtype != _BOOL:
            return self._over_array(tensor)
        as_bytes = _native.capsule_of(view(tensor, dtype=_UINT8), True)
        inner = Private.InnerValue.from_dlpack(as_bytes, True)  # True: it is bool
        return self.framework.OrtValue(inner)

    def _over_array(self, tensor: Tensor) -> Any:
        # Only the address and the shape are taken from the array, which for a packed type is
        # longer than the memory. So it is the tensor that is kept.
        as_integers = view(tensor, dtype=DType(f"uint{max(tensor.dtype.bits, 8)}"))
        make = Private.InnerValue.ortvalue_from_numpy_with_onnx_type
        value = make(_native.to_ndarray(as_integers), _NUMBERS[tensor.dtype])
        weakref.finalize(value, _outlast, _Loan(value, tensor)).atexit = False
        return self.framework.OrtValue(value)


class _Worker(Worker):
    """It has no operations outside a session, and so only allocates and transfers."""

    copies = casts = False

    def has(self, dtype: DType) -> bool:
        return str(dtype) in REAL and super().has(dtype)

    def upload(self, tensor: Tensor, device: Device) -> Any:
        array, make = _native.to_ndarray(tensor), self.framework.OrtValue.ortvalue_from_numpy
        return make(array, type_name(device.type), device.id)

    def download(self, x: Any) -> object:
        return x.numpy()

    def empty(self, shape: Sequence[int], dtype: DType, device: Device) -> Any:
        make = self.framework.OrtValue.ortvalue_from_shape_and_type
        return make(list(shape), to_numpy(dtype).type, type_name(device.type), device.id)


ADAPTER = OnnxRuntime()
