"""The arrays of `jax.experimental.sparse`. Each is a pytree of dense arrays, but one tensor."""

import sys
from collections.abc import Callable
from typing import Any

from dlpack_bridge._adapters.operations import Operations, Unstrided
from dlpack_bridge._adapters.unstrided import derives_from

_MODULE = "jax.experimental.sparse"


def _without_duplicates(x: Any) -> Any:
    """The count of stored values stays, as it must under `jit`."""
    sparse, jnp = sys.modules[_MODULE], sys.modules["jax.numpy"]
    if isinstance(x, sparse.BCOO | sparse.BCSR):
        return x if x.unique_indices else x.sum_duplicates(x.nse, remove_zeros=False)
    if isinstance(x, sparse.CSC):
        return _without_duplicates(x.T).T
    if isinstance(x, sparse.CSR):
        summed = _without_duplicates(sparse.BCSR((x.data, x.indices, x.indptr), shape=x.shape))
        return type(x)((summed.data, summed.indices, summed.indptr), shape=x.shape)
    summed = _without_duplicates(sparse.BCOO((x.data, jnp.stack([x.row, x.col], 1)), shape=x.shape))
    return type(x)((summed.data, *summed.indices.T), shape=x.shape)


def _map_values(x: Any, function: Callable[[Any], Any]) -> Any:
    (values, *indices), treedef = sys.modules["jax"].tree.flatten(_without_duplicates(x))
    # The indices are copied, as the result may be donated.
    return treedef.unflatten([function(values), *(each.copy() for each in indices)])


_SPARSE = Unstrided(
    "sparse", "tensor.todense()", lambda x: x.data.size * x.dtype.itemsize, _map_values
)


def operations_for(cls: type, dense: Operations) -> Operations | None:
    """`dense` are those of the arrays that it consists of."""
    if not derives_from(cls, _MODULE, "JAXSparse"):
        return None
    jax = sys.modules["jax"]

    def of_each_part(operation: Any) -> Callable[..., Any]:
        return lambda x, *more: jax.tree.map(lambda part: operation(part, *more), x)

    return Operations(
        unstrided=lambda x: _SPARSE,
        copy=of_each_part(dense.copy),
        detach=of_each_part(dense.detach),
        move=of_each_part(dense.move),
        # `jax.device_get` leaves NumPy's arrays in it.
        device_of=lambda x: dense.device_of(x.data) if isinstance(x.data, jax.Array) else "cpu",
    )
