"""ONNX Runtime's OrtValue."""

from operator import methodcaller
from typing import Any

from dlpack_bridge._adapters.base import FLOAT8_COMMON, REAL, Adapter
from dlpack_bridge._adapters.records import BEFORE, ON_FAILURE, Guard, Source, Target
from dlpack_bridge._model.errors import BridgeError, DTypeError
from dlpack_bridge.devices._request import Streams

_PACKED = ("float4_e2m1fn", "int4", "uint4", "int2", "uint2")


def _refuse_empty(x: object) -> object:
    raise BridgeError("this OrtValue is an empty optional, which has no data")


class OnnxRuntime(Adapter):
    name = "onnxruntime"
    dtypes = (*REAL, "bfloat16", *FLOAT8_COMMON, *_PACKED)
    alignment = 1
    ranks = (0, 64)
    devices = ("cuda",)
    takes = "capsule"

    def _as_source(self, cls: type) -> Source:
        guards = (
            Guard(methodcaller("has_value"), _refuse_empty, BEFORE, unless=True),  # it would crash
            Guard(None, self._exportable, ON_FAILURE),
        )
        return Source(guards, exports_eagerly=True, takes_version=False, takes_copy=False)

    def _exportable(self, x: Any) -> object:
        if not x.is_tensor():
            raise BridgeError(f"this OrtValue holds a {x.data_type()}; only a dense tensor crosses")
        if x.data_type() == "tensor(string)":
            raise DTypeError("DLPack has no dtype for strings")
        return x

    def _as_target(self) -> Target:
        # OrtValue.from_dlpack does just this, after asking whether it was given a capsule.
        wrapper, inner = self.framework.OrtValue, self.framework.capi._pybind_state.OrtValue
        from_capsule = inner.from_dlpack
        return super()._as_target()._replace(wrap=lambda capsule: wrapper(from_capsule(capsule)))

    def _on_devices(self) -> Streams:
        return Streams(orders_exports=False)


ADAPTER = OnnxRuntime()
