"""tvm-ffi, which holds any descriptor but forgets its flags."""

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.guards import Guard
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._model.device import types_by_name
from dlpack_bridge._model.dtype import scalar_types


class TvmFfi(Adapter):
    name = "tvm_ffi"
    requirement = "apache-tvm-ffi"
    dtypes = tuple(scalar_types())
    layouts = "any"
    alignment = 1
    ranks = (0, 64)
    devices = tuple(types_by_name())
    capsule = "versioned"
    takes = "capsule"
    _oldest = "0.1.16"
    _orders_exports = False

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Tensor)

    def guards(self, cls: type) -> list[Guard]:
        null = self.framework.Tensor.__new__(self.framework.Tensor)
        refusal = "this tvm_ffi tensor has no data: it was moved or never initialised"
        return [Guard(null.same_as, refusal, when="before")]

    def _as_source(self, cls: type) -> Source:
        return Source(exports_eagerly=True)

    def _as_target(self, target: Target) -> Target:
        # Given the Tensor, it uses our exchange table, which is quicker than a capsule.
        return target._replace(
            delivery=_native.DELIVER_TENSOR, wrap=self.framework.from_dlpack, takes_vectors=True
        )


ADAPTER = TvmFfi()
