"""Arrow: a Tensor as the target, and also columns of numbers, lists or tensors as sources."""

from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import FLOATS, INTEGERS, Adapter
from dlpack_bridge._adapters.records import BEFORE, Guard, Source, Target
from dlpack_bridge._adapters.releases import succeeds
from dlpack_bridge._loading import once
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError
from dlpack_bridge._model.views import defer


def _has_odd_strides(tensor: Any) -> bool:
    """Arrow's export would round them down to whole elements."""
    return not tensor.is_contiguous and any(s % tensor.type.byte_width for s in tensor.strides)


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

    def _as_source(self, cls: type) -> Source:
        pa = self.framework
        source = Source(exports_eagerly=True, takes_version=self._has_versions, takes_copy=False)
        if issubclass(cls, pa.Tensor):
            if not self._has_versions:  # so its capsule could not say that it is read-only
                return source._replace(unwrap=pa.Tensor.to_numpy)
            return source._replace(guards=(Guard(_has_odd_strides, pa.Tensor.to_numpy),))
        if issubclass(cls, pa.lib.IntegerArray | pa.lib.FloatingPointArray):
            nulls = Guard(pa.Array.null_count, self._values, BEFORE)
            return source._replace(guards=(nulls,), read_only=True)
        return source._replace(unwrap=self._unwrap_column)

    def _unwrap_column(self, x: Any) -> object:
        pa = self.framework
        stored, order, values = self._structure(x.type)
        if isinstance(x, pa.lib.FixedShapeTensorScalar):
            chunks = [x.value.values if x.is_valid else pa.nulls(1)]
        else:
            chunks = x.chunks if isinstance(x, pa.ChunkedArray) else [x]
            stored, order = [len(x), *stored], [0, *(axis + 1 for axis in order)]
        try:
            dtype = DType(values)
        except TypeError:
            raise DTypeError(f"DLPack has no dtype for Arrow's {values}") from None
        chunks = [self._values(chunk) for chunk in chunks if len(chunk)] or [pa.array([], values)]

        # Arrow's own to_tensor gets the strides wrong when three or more axes are permuted.
        def arranged() -> object:
            parts = [chunk.to_numpy(zero_copy_only=False) for chunk in chunks]
            flat = parts[0] if len(parts) == 1 else np.concatenate(parts)
            return flat.reshape(stored).transpose(order)

        if len(chunks) > 1:
            reason = f"the column has {len(chunks)} chunks"
        elif values == pa.bool_():
            reason = "Arrow packs booleans into bits"
        else:
            return chunks[0] if len(stored) == 1 else arranged()
        parts = [] if values == pa.bool_() else chunks
        return defer(reason, [stored[axis] for axis in order], dtype, arranged, parts=lambda: parts)

    def _structure(self, kind: Any) -> tuple[list[int], list[int], Any]:
        """Of one row: the shape as stored, the stored axis of each logical one, the value type."""
        pa = self.framework
        if isinstance(kind, pa.FixedShapeTensorType):
            return kind.shape, kind.permutation or [*range(len(kind.shape))], kind.value_type
        if isinstance(kind, pa.FixedSizeListType):
            stored, order, values = self._structure(kind.value_type)
            return [kind.list_size, *stored], [0, *(axis + 1 for axis in order)], values
        return [], [], kind

    def _values(self, array: Any) -> Any:
        """The flat array of values, with no null at any level."""
        pa = self.framework
        if array.null_count:
            raise BridgeError(
                f"the Arrow array has {array.null_count} null(s), whose mask would be lost; "
                "use fill_null or drop_null first"
            )
        if isinstance(array, pa.FixedShapeTensorArray):
            return self._values(array.storage)
        return self._values(array.flatten()) if isinstance(array, pa.FixedSizeListArray) else array

    def _as_target(self) -> Target:
        tensor = self.framework.Tensor
        wrap = getattr(tensor, "from_dlpack", lambda x: tensor.from_numpy(_native.to_ndarray(x)))
        return super()._as_target()._replace(wrap=wrap, frozen_type=tensor)


ADAPTER = Arrow()
