"""TensorFlow. It imports misaligned memory without complaint, and aborts in the first op."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import STANDARD, Adapter, dtype_set
from dlpack_bridge._adapters.records import BEFORE, Detour, Guard, Source, Target
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._model.errors import BridgeError, DTypeError
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._request import Streams

_FLOAT8 = ("e4m3fn", "e5m2", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz")
# Its DLPack code and its bitcast lack these, so they cross as NumPy arrays.
_THROUGH_NUMPY = dtype_set(*(f"float8_{kind}" for kind in _FLOAT8)) | dtype_set(
    "float4_e2m1fn", "int4", "uint4", "int2", "uint2", padded=True
)
_HOST_ONLY = "tensorflow's DLPack code lacks {}, so it crosses only in host memory"


class TensorFlow(Adapter):
    name = "tensorflow"
    immutable = True
    dtypes = (*STANDARD, "bfloat16")
    ranks = (0, 64)
    devices = ("cuda",)
    takes = "capsule"
    _oldest = "2.18"

    def owns(self, cls: type) -> bool:
        tf = self.framework
        return issubclass(cls, tf.Tensor | tf.Variable | tf.__internal__.CompositeTensor)

    def _as_source(self, cls: type) -> Source:
        # Exporting a string or a resource handle aborts the process.
        exported = {self.framework.as_dtype(name).as_datatype_enum for name in self.dtypes}
        other_dtype = Guard(lambda x: x._datatype_enum() not in exported, self._as_array, BEFORE)
        return Source(
            (other_dtype,),
            unwrap=None if cls.__name__ == "EagerTensor" else self._as_eager,
            read_only=True,
            export=None
            if hasattr(cls, "__dlpack__")
            else self.framework.experimental.dlpack.to_dlpack,
            exports_eagerly=True,
            takes_version=False,
            takes_copy=False,
        )

    def _as_eager(self, x: Any) -> object:
        tf = self.framework
        if isinstance(x, tf.Variable):
            x = x.read_value()  # a later assignment leaves this one as it is
        elif type(x).__name__.endswith("WeakTensor"):
            x = x.to_tensor()
        if not isinstance(x, tf.Tensor):
            raise BridgeError(f"a {type(x).__name__} has no strided memory; make it dense first")
        if tf.is_symbolic_tensor(x):
            raise BridgeError("a symbolic tensor has no data; convert it outside tf.function")
        return x

    def _as_array(self, x: Any) -> object:
        tf = self.framework
        try:
            dtype = DType(x.dtype)
        except TypeError:
            raise DTypeError(f"DLPack has no dtype for {x.dtype!r}") from None
        if dtype not in _THROUGH_NUMPY:
            raise DTypeError(f"tensorflow cannot export {dtype}")
        if ":CPU:" not in x.backing_device:
            raise DTypeError(f"{_HOST_ONLY.format(dtype)}; pass tensor.numpy()")
        # With no axis, NumPy would be given a copy.
        with tf.init_scope(), tf.device(x.backing_device):
            return np.asarray(tf.reshape(x, [-1])).reshape(x.shape)

    def _as_target(self) -> Target:
        target = super()._as_target()
        return target._replace(
            wrap=self._importer(),
            detour=Detour(_THROUGH_NUMPY, self._wrap_array, copied=_THROUGH_NUMPY),
            check_support=self._supports,
            frozen_type=self.framework.__internal__.EagerTensor,
        )

    def _on_devices(self) -> Streams:
        return Streams(orders_exports=False)

    def _supports(self, tensor: Tensor, stream: object) -> None:
        dtype = tensor.dtype
        if dtype not in _THROUGH_NUMPY:
            return
        if not hasattr(self.framework.dtypes.experimental, str(dtype)):
            raise DTypeError(f"tensorflow {self.framework.__version__} has no {dtype}")
        if not tensor._on_host:
            raise DTypeError(f'{_HOST_ONLY.format(dtype)}; pass device="cpu"')
        to_numpy(dtype)

    def _importer(self) -> Callable[[Any], Any]:
        public: Callable[[Any], Any] = self.framework.experimental.dlpack.from_dlpack
        try:
            inner = importlib.import_module(public.__module__)
            context, from_capsule = inner.context.context, inner.pywrap_tfe.TFE_FromDlpackCapsule
            context()._context_handle  # noqa: B018
        except AttributeError:
            return public

        # Much of the public call's time goes into making sure of the context.
        def wrap(capsule: object) -> Any:
            handle = context()._context_handle
            return public(capsule) if handle is None else from_capsule(capsule, handle)

        return wrap

    def _wrap_array(self, tensor: Tensor, stream: object) -> Any:
        tf = self.framework
        with tf.init_scope(), tf.device("CPU:0"):
            return tf.constant(_native.to_ndarray(tensor))


ADAPTER = TensorFlow()
