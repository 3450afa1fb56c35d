"""TensorFlow's sparse and ragged tensors, and its other composites of dense ones."""

import sys
from collections.abc import Callable
from typing import Any

from dlpack_bridge._adapters.operations import Operations, Unstrided


def nbytes_of(dense: Any) -> int:
    """0 if it is not known until a graph runs."""
    return int((dense.shape.num_elements() or 0) * dense.dtype.size)


def _map_slices(x: Any, function: Callable[[Any], Any]) -> Any:
    tf = sys.modules["tensorflow"]
    indices, places = tf.unique(x.indices)
    summed = tf.math.unsorted_segment_sum(x.values, places, tf.size(indices))
    return tf.IndexedSlices(function(summed), indices, x.dense_shape)


_SPARSE = Unstrided(
    "sparse",
    "tf.sparse.to_dense(tf.sparse.reorder(tensor))",
    lambda x: nbytes_of(x.values),
    lambda x, function: x.with_values(function(x.values)),
)
_RAGGED = Unstrided(
    "ragged",
    "tensor.to_tensor()",
    lambda x: nbytes_of(x.flat_values),
    lambda x, function: x.with_flat_values(function(x.flat_values)),
)
_SLICES = _SPARSE._replace(cure="tf.convert_to_tensor(tensor)", map_values=_map_slices)
_SLICES_OF_NO_SHAPE = _SLICES._replace(
    cure="tf.math.unsorted_segment_sum(tensor.values, tensor.indices, number_of_rows)"
)
_OTHER = Unstrided("a composite", "one of tf.nest.flatten(tensor, expand_composites=True)")


def operations_for(cls: type, dense: Operations) -> Operations:
    """`dense` are those of the tensors that it consists of."""
    tf = sys.modules["tensorflow"]

    def device_of(x: Any) -> object:
        parts = tf.nest.flatten(x, expand_composites=True)
        return dense.device_of(parts[0]) if parts else None

    def of_each_part(operation: Any) -> Callable[..., Any]:
        return lambda x, *more: tf.nest.map_structure(
            lambda part: part if part is None else operation(part, *more), x, expand_composites=True
        )

    def unstrided(x: Any) -> Unstrided:
        if isinstance(x, tf.IndexedSlices):
            return _SLICES_OF_NO_SHAPE if x.dense_shape is None else _SLICES
        if isinstance(x, tf.SparseTensor):
            return _SPARSE
        return _RAGGED if isinstance(x, tf.RaggedTensor) else _OTHER

    operations = Operations(
        unstrided=unstrided, detach=of_each_part(dense.detach), device_of=device_of
    )
    if not issubclass(cls, (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices)):
        return operations  # a part may be a handle, as of a dataset, whose copy would be no copy
    return operations._replace(copy=of_each_part(dense.copy), move=of_each_part(dense.move))
