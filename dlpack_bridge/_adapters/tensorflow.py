"""TensorFlow. It imports misaligned memory without complaint, and aborts in the first op."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters import tensorflow_composites
from dlpack_bridge._adapters.base import STANDARD, Adapter, dtype_set
from dlpack_bridge._adapters.guards import Gradient, Guard, TapeGradient
from dlpack_bridge._adapters.operations import Operations, Relayout, TensorMeta, Unstrided
from dlpack_bridge._adapters.releases import importable
from dlpack_bridge._adapters.source import Source, StateCheck
from dlpack_bridge._adapters.target import Fallback, Target
from dlpack_bridge._adapters.unstrided import refusal
from dlpack_bridge._adapters.worker import Worker
from dlpack_bridge._loading import once
from dlpack_bridge._model import rounding
from dlpack_bridge._model.device import CPU_TYPE, CUDA, Device
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError
from dlpack_bridge._model.private_names import Name, PrivateNames
from dlpack_bridge._native import Tensor

_FLOAT8 = ("e4m3fn", "e5m2", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz")
# Its DLPack code and its bitcast lack these, so they cross as NumPy arrays.
_THROUGH_NUMPY = dtype_set(*(f"float8_{kind}" for kind in _FLOAT8)) | dtype_set(
    "float4_e2m1fn", "int4", "uint4", "int2", "uint2", padded=True
)
_WEAK = "WeakTensor"  # how the names of those classes end


class Private(PrivateNames):
    framework, releases = "tensorflow", "2.18 to 2.22"

    # No public call says whether a tape watches a tensor.
    no_tape_is_open = Name("tensorflow.python.pywrap_tfe:TFE_Py_TapeSetIsEmpty")
    gradient_kinds = Name("tensorflow.python.pywrap_tfe:TFE_Py_TapeSetPossibleGradientTypes")
    # Public calls are used if these are gone.
    CompositeTensor = Name("tensorflow:__internal__.CompositeTensor")
    EagerTensor = Name("tensorflow:__internal__.EagerTensor")
    dtype_number = Name("tensorflow:__internal__.EagerTensor._datatype_enum")
    from_capsule = Name("tensorflow.python.pywrap_tfe:TFE_FromDlpackCapsule")
    context_variables = Name("tensorflow.python.eager.context:__dict__")
    context = "_context"  # one of those variables
    context_handle = "_context_handle"  # an attribute of it


def _is_weak(x: Any) -> bool:
    return type(x).__name__.endswith(_WEAK)


def _as_weak_as(x: Any, result: Any) -> Any:
    return x.from_tensor(result) if _is_weak(x) and not _is_weak(result) else result


def _strong(x: Any) -> Any:
    return x.to_tensor() if _is_weak(x) else _value_of(x)


def _value_of(x: Any) -> Any:
    """A later assignment to a variable leaves this as it is."""
    return x.read_value() if hasattr(type(x), "read_value") else x


def _name_of(device: Device) -> str:
    return f"{'CPU' if device.type == CPU_TYPE else 'GPU'}:{device.id}"


def _quantized(x: Any) -> Unstrided | None:
    if not x.dtype.is_quantized:
        return None
    return Unstrided(
        f"quantized, and DLPack has no dtype for {x.dtype!r}",
        "tf.quantization.dequantize(tensor, min_range, max_range)",
        tensorflow_composites.nbytes_of,
    )


class TensorFlow(Adapter):
    name = "tensorflow"
    immutable = True
    dtypes = (*STANDARD, "bfloat16")
    ranks = (0, 64)
    devices = ("cuda",)
    takes = "capsule"
    _oldest = "2.18"
    _unclean_bools = "copy"
    _drops_early = True
    _orders_exports, _exports_finished = False, True  # an export waits for its stream

    def owns(self, cls: type) -> bool:
        tf = self.framework
        public = tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices, tf.experimental.ExtensionType
        return issubclass(cls, (tf.Tensor, tf.Variable, Private.CompositeTensor or public))

    def _is_eager(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Tensor) and hasattr(cls, "numpy")

    def guards(self, cls: type) -> list[Guard]:
        if not self._is_eager(cls):
            return []
        # Exporting a string or a resource handle aborts the process.
        exported = {self.framework.as_dtype(name).as_datatype_enum for name in self.dtypes}
        number_of = Private.dtype_number or attrgetter("dtype.as_datatype_enum")
        return [Guard(lambda x: number_of(x) not in exported, self._as_array, when="before")]

    def gradient(self, cls: type) -> Gradient:
        no_tape = StateCheck(Private.no_tape_is_open or bool, True)  # bool() is False
        cure = "tf.stop_gradient(tensor)"
        return TapeGradient(self._is_watched, self._detach, cure=cure, no_tape=no_tape)

    @once
    def _operations(self) -> Operations:
        return Operations(
            has_state=lambda x: True,  # a tape may be watching any tensor
            is_plain=self._is_plain,
            unstrided=_quantized,
            keep=_value_of,
            copy=self._copy,
            detach=self._detach,
            device_of=self._device_of,
            move=self._move,
            cast=lambda x, dtype: self.framework.cast(_strong(x), str(dtype)),
            nudged=lambda x, source, target: rounding.nudged(
                _strong(x), source, target, self.framework.where, self.framework.stop_gradient
            ),
            extremes=self._extremes,
            where=self._where,
            relayout=self._relayout,
            describe=self._describe,
            check_when_run=self._check_when_run,
        )

    def _unstrided_operations(self, cls: type) -> Operations | None:
        if not self.owns(cls) or self._is_dense_class(cls):
            return None
        return tensorflow_composites.operations_for(cls, self._operations)

    def _as_source(self, cls: type) -> Source:
        to_dlpack = self.framework.experimental.dlpack.to_dlpack
        return Source(
            unwrap=None if self._is_eager(cls) else self._as_eager,
            operations=self._operations,
            usual_device="cpu",
            is_usual=lambda x: getattr(x, "device", "").endswith("CPU:0"),
            device_as_target=self._device_of,
            export=None if hasattr(cls, "__dlpack__") else to_dlpack,  # 2.18 has no method
            export_holds_memory=True,
            exports_eagerly=True,
            takes_version=False,
        )

    def _as_eager(self, x: Any) -> object:
        tf, x = self.framework, _strong(x)
        if tf.is_symbolic_tensor(x):
            raise BridgeError("a symbolic tensor has no data; convert it outside tf.function")
        return x

    def _is_watched(self, x: Any) -> bool:
        if Private.no_tape_is_open and Private.no_tape_is_open():
            return False
        return self.framework.executing_eagerly() and bool(Private.gradient_kinds([_strong(x)]))

    def _detach(self, x: Any) -> Any:
        return _as_weak_as(x, self.framework.stop_gradient(x))

    def _is_dense_class(self, cls: type) -> bool:
        tf = self.framework
        return issubclass(cls, tf.Tensor | tf.Variable) or cls.__name__.endswith(_WEAK)

    def _is_plain(self, x: Any) -> bool:
        if _is_weak(x) or not self.framework.executing_eagerly() or self._is_watched(x):
            return False
        return x.dtype.name in self.dtypes or x.dtype.name.startswith(("float", "int", "uint"))

    def _device_of(self, x: Any) -> str | None:
        return _strong(x).device if self.framework.executing_eagerly() else None

    def _move(self, x: Any, device: Device) -> Any:
        tf, name = self.framework, _name_of(device)
        known = [each.name for each in tf.config.list_logical_devices()]
        if device.type not in (CPU_TYPE, CUDA) or f"/device:{name}" not in known:
            raise DeviceError(f"this TensorFlow has no device {device}")
        with tf.device(name):
            return tf.identity(x)

    def _where(self, condition: Any, value: float, x: Any) -> Any:
        return self.framework.where(condition, self.framework.cast(value, x.dtype), x)

    def _extremes(self, x: Any) -> Any:
        tf, x = self.framework, _strong(x)
        if x.dtype.is_floating:  # its reductions need not pass on a NaN
            x = self._where(tf.math.is_nan(x), math.inf, x)
        return tf.stack([tf.reduce_min(x), tf.reduce_max(x)])

    def _describe(self, x: Any) -> TensorMeta | None:
        if self.framework.executing_eagerly() and x.dtype != "string":
            return None
        return TensorMeta(None if x.shape.rank is None else x.shape.as_list(), x.dtype)

    def _check_when_run(self, x: Any, pattern: Sequence[Any], extents: dict[str, Any]) -> None:
        tf, shape = self.framework, self.framework.shape(x, "int64")
        message = f"the contract needs shape {pattern}"
        if x.shape.rank is None:
            check_rank = (
                tf.debugging.assert_rank_at_least if ... in pattern else tf.debugging.assert_rank
            )
            check_rank(x, len(pattern) - (... in pattern), message=message)
        for at, needed in enumerate(pattern):
            axis = at - len(pattern) if ... in pattern[:at] else at
            if needed in (None, ...) or (x.shape.rank and x.shape[axis] is not None):
                continue
            extent = extents.setdefault(needed, shape[axis]) if isinstance(needed, str) else needed
            tf.debugging.assert_equal(shape[axis], tf.cast(extent, "int64"), message=message)

    def _copy(self, x: Any) -> Any:
        tf, x = self.framework, _value_of(x)
        if not tf.executing_eagerly() or x.dtype in (tf.string, tf.resource, tf.variant):
            return tf.identity(x)

        def copied() -> Any:
            if x.dtype.name in self.dtypes:
                return tf.raw_ops.DeepCopy(x=x)
            return tf.constant(x.numpy(), x.dtype)

        with tf.device(x.device):
            return _as_weak_as(x, self._with_gradient_of(x, copied))

    def _relayout(self, x: Any, change: Relayout) -> Any:
        if change.is_view:  # it has no strides to change
            return x
        return _as_weak_as(x, self._with_gradient_of(_value_of(x), change.by_engine))

    def _with_gradient_of(self, x: Any, make: Callable[[], Any]) -> Any:
        return self.framework.grad_pass_through(lambda x: make())(x)

    def _as_array(self, x: Any) -> object:
        tf = self.framework
        if found := _quantized(x):
            raise refusal(x, found, DTypeError)
        try:
            dtype = DType(x.dtype)
        except TypeError:
            raise DTypeError(f"DLPack has no dtype for {x.dtype!r}") from None
        if dtype not in _THROUGH_NUMPY:
            raise DTypeError(f"tensorflow cannot export {dtype}")
        if ":CPU:" not in x.backing_device:
            raise DTypeError(f"tensorflow exports {dtype} only from the host; pass tensor.numpy()")
        # NumPy would be given a copy of a tensor of rank 0, so it is flattened first.
        with tf.init_scope(), tf.device(x.backing_device):
            return np.asarray(tf.reshape(x, [-1])).reshape(x.shape)

    def _as_target(self, target: Target) -> Target:
        own = self.framework.dtypes.experimental
        held = importable(_THROUGH_NUMPY, lambda x: (getattr(own, str(x.dtype)), to_numpy(x.dtype)))
        return target._replace(
            wrap=self._importer(),
            unprotected="the memory is read-only, and a tf.Variable made from it would write "
            "through it (assume_no_writes=True shares it anyway)",
            fallback=Fallback(held, self._wrap_array, copied=held, host_only=held),
            frozen_type=Private.EagerTensor or None,
        )

    def _current_device(self, device_type: int) -> Callable[[], int]:
        return lambda: 0

    @once
    def _worker(self) -> Worker:
        return _Worker(self)

    @once
    def _gpus_seen(self) -> int:
        return len(self.framework.config.list_logical_devices("GPU"))

    def _importer(self) -> Callable[[Any], Any]:
        public: Callable[[Any], Any] = self.framework.experimental.dlpack.from_dlpack
        from_capsule, variables = Private.from_capsule, Private.context_variables
        context, attribute = Private.context, Private.context_handle
        if not (from_capsule and variables and context in variables):
            return public

        # Much of the public call's time goes into making sure of the context.
        def wrap(capsule: object) -> Any:
            handle = getattr(variables[context], attribute, None)
            return public(capsule) if handle is None else from_capsule(capsule, handle)

        return wrap

    def _wrap_array(self, tensor: Tensor, stream: object) -> Any:
        tf = self.framework
        with tf.init_scope(), tf.device("CPU:0"):
            return tf.constant(_native.to_ndarray(tensor))


class _Worker(Worker):
    host_alignment = TensorFlow.alignment
    _MOST_AXES = 8  # that it transposes

    def has(self, dtype: DType) -> bool:
        return dtype != "int32" and super().has(dtype)  # it keeps those in host memory

    def takes(self, tensor: Tensor) -> bool:
        return tensor.ndim <= self._MOST_AXES and super().takes(tensor)

    @contextlib.contextmanager
    def scope(self, device: Device, stream: int | None) -> Iterator[None]:
        with self.framework.init_scope(), self.framework.device(_name_of(device)):
            yield

    def copy(self, x: Any, axes: Sequence[int] | None, dtype: DType | None) -> Any:
        tf = self.framework
        if dtype:
            x = tf.cast(x, str(dtype))
        if axes:
            return tf.transpose(x, axes)
        return x if dtype else tf.raw_ops.Snapshot(input=x)

    def empty(self, shape: Sequence[int], dtype: DType, device: Device) -> Any:
        zeros = self.framework.zeros(shape, str(dtype))
        return zeros if shape else self.copy(zeros, None, None)  # it shares its scalar constants

    def wait(self, x: Any) -> None:
        self.framework.experimental.dlpack.to_dlpack(x)


ADAPTER = TensorFlow()
