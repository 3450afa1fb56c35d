"""Arrow's tensors and columns."""

import math
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import FLOATS, INTEGERS, Adapter, dtype_set
from dlpack_bridge._adapters.guards import Guard
from dlpack_bridge._adapters.operations import Operations, TensorMeta, Unstrided
from dlpack_bridge._adapters.releases import succeeds
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.target import Fallback, Target
from dlpack_bridge._adapters.unstrided import derives_from
from dlpack_bridge._loading import once
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import LayoutError
from dlpack_bridge._model.options import Options
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import choice

_SPARSE_TYPES = "SparseCOOTensor", "SparseCSRMatrix", "SparseCSCMatrix", "SparseCSFTensor"


def _sparse(x: Any) -> Unstrided:
    return Unstrided("sparse", "tensor.to_tensor()", dtype=DType(x.type))


def _has_odd_strides(tensor: Any) -> bool:
    """Arrow's export would round them down to whole elements."""
    return not tensor.is_contiguous and any(s % tensor.type.byte_width for s in tensor.strides)


def _describe_text(x: Any) -> TensorMeta | None:
    is_text = str(x.type) in ("string", "large_string", "string_view")
    return TensorMeta((len(x),), x.type) if is_text else None


def _check_extents(tensor: Tensor) -> None:
    if max(tensor.shape[1:], default=0) >= 2**31:
        raise LayoutError(
            f"an Arrow list has under 2**31 items, and the shape is {tensor.shape}; reshape it"
        )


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
        return issubclass(cls, pa.Tensor) or choice.reader_for(cls).is_column

    @once
    def _has_versions(self) -> bool:
        tensor = self.framework.Tensor.from_numpy(np.zeros(1))
        return succeeds(lambda: tensor.__dlpack__(max_version=(1, 0)))

    def guards(self, cls: type) -> list[Guard]:
        pa = self.framework
        if issubclass(cls, pa.Tensor) and self._has_versions:
            return [Guard(_has_odd_strides, pa.Tensor.to_numpy)]
        if issubclass(cls, pa.lib.IntegerArray | pa.lib.FloatingPointArray):
            # The reader of columns words the refusal.
            return [Guard(pa.Array.null_count, lambda x: pa.chunked_array([x]), when="before")]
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
        return source._replace(reader=choice.reader_for(cls))

    def _unstrided_operations(self, cls: type) -> Operations | None:
        is_sparse = derives_from(cls, "pyarrow", *_SPARSE_TYPES)
        return Operations(unstrided=_sparse) if is_sparse else None

    def _as_target(self, target: Target) -> Target:
        tensor = self.framework.Tensor
        # pyarrow 17 has no `from_dlpack`.
        wrap = getattr(tensor, "from_dlpack", lambda x: tensor.from_numpy(_native.to_ndarray(x)))
        return target._replace(wrap=wrap, frozen_type=tensor)

    def _variant_of(self, cls: type, *, is_instance: bool) -> str | None:
        if not issubclass(cls, self.framework.Array | self.framework.ChunkedArray):
            return None
        return "answer" if is_instance else "array"

    def _target_for(self, target: Target, options: Options, order: object) -> Target:
        if not options.variant:
            return target
        bools = dtype_set("bool")  # Arrow packs them into bits
        return target._replace(
            name="an Arrow array",
            wrap=self._column_of,
            fallback=Fallback(bools, lambda tensor, stream: self._column_of(tensor), copied=bools),
            layouts="contiguous",
            # The answer to a column may be one number, such as its mean.
            ranks=(0 if options.variant == "answer" else 1, 32),
            check=_check_extents,
            frozen_type=None,
        )

    def _column_of(self, tensor: Tensor) -> Any:
        """Nested lists, since pandas flattens Arrow's tensor type when it reads Parquet."""
        pa, shape, values = self.framework, tensor.shape, _native.to_ndarray(tensor).reshape(-1)
        if not shape:
            return pa.Tensor.from_numpy(values.reshape(()))
        kind = pa.from_numpy_dtype(values.dtype)
        memory = np.packbits(values, bitorder="little") if values.dtype == bool else values
        column = pa.Array.from_buffers(kind, values.size, [None, pa.py_buffer(memory)])
        for axis in reversed(range(1, len(shape))):
            kind, count = pa.list_(column.type, shape[axis]), math.prod(shape[:axis])
            column = pa.Array.from_buffers(kind, count, [None], children=[column])
        return column


ADAPTER = Arrow()
