"""Arrow: a Tensor as the target, and also columns of numbers, lists or tensors as sources."""

from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import FLOATS, INTEGERS, Adapter
from dlpack_bridge._adapters.guards import Guard
from dlpack_bridge._adapters.operations import Operations, TensorMeta
from dlpack_bridge._adapters.releases import succeeds
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._loading import once
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import arrow


def _has_odd_strides(tensor: Any) -> bool:
    """Arrow's export would round them down to whole elements."""
    return not tensor.is_contiguous and any(s % tensor.type.byte_width for s in tensor.strides)


def _describe_text(x: Any) -> TensorMeta | None:
    is_text = str(x.type) in ("string", "large_string", "string_view")
    return TensorMeta((len(x),), x.type) if is_text else None


class Arrow(Adapter):
    name = "pyarrow"
    honours_read_only = True
    dtypes = (*INTEGERS, *FLOATS)
    layouts = "non_negative"
    alignment = 1
    ranks = (0, 64)
    capsule = "versioned"
    _oldest = "17"

    def owns(self, cls: type) -> bool:
        pa = self.framework
        return issubclass(
            cls, pa.Tensor | pa.Array | pa.ChunkedArray | pa.lib.FixedShapeTensorScalar
        )

    @once
    def _has_versions(self) -> bool:
        tensor = self.framework.Tensor.from_numpy(np.zeros(1))
        return succeeds(lambda: tensor.__dlpack__(max_version=(1, 0)))

    def guards(self, cls: type) -> list[Guard]:
        pa = self.framework
        if issubclass(cls, pa.Tensor) and self._has_versions:
            return [Guard(_has_odd_strides, pa.Tensor.to_numpy)]
        if issubclass(cls, pa.lib.IntegerArray | pa.lib.FloatingPointArray):
            nulls = pa.Array.null_count
            return [Guard(nulls, lambda x: arrow.refuse_nulls(x.null_count), when="before")]
        return []

    def _as_source(self, cls: type) -> Source:
        pa = self.framework
        operations = Operations(describe=_describe_text, copy=lambda x: x.take(np.arange(len(x))))
        source = Source(
            operations=operations,
            exports_eagerly=True,
            takes_version=self._has_versions,
            usual_device="cpu",
        )
        if issubclass(cls, pa.Tensor):
            # pyarrow 17 has no versioned capsule, and only that could say that it is read-only.
            return source if self._has_versions else source._replace(unwrap=pa.Tensor.to_numpy)
        if issubclass(cls, pa.lib.IntegerArray | pa.lib.FloatingPointArray):
            return source._replace(read_only=True)
        return source._replace(unwrap=self._unwrap_column)

    def _unwrap_column(self, x: Any) -> Tensor:
        is_row = isinstance(x, self.framework.lib.FixedShapeTensorScalar)
        try:
            return arrow.read(self._column_of(x) if is_row else x, is_one_row=is_row)
        except DTypeError:
            raise DTypeError(f"DLPack has no dtype for Arrow's {x.type}") from None

    def _column_of(self, row: Any) -> Any:
        """A column with just this row, over the same memory."""
        pa = self.framework
        arrow.refuse_nulls(not row.is_valid)
        values = row.value.values
        lists = (
            pa.FixedSizeListArray.from_arrays(values, len(values))
            if len(values)
            else pa.array([[]], row.type.storage_type)
        )
        return pa.ExtensionArray.from_storage(row.type, lists)

    def _as_target(self, target: Target) -> Target:
        tensor = self.framework.Tensor
        # pyarrow 17 has no `from_dlpack`.
        wrap = getattr(tensor, "from_dlpack", lambda x: tensor.from_numpy(_native.to_ndarray(x)))
        return target._replace(wrap=wrap, frozen_type=tensor)


ADAPTER = Arrow()
