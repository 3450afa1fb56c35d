"""Copies in host memory, all made by the relayout engine."""

import operator
from collections.abc import Sequence

from dlpack_bridge import _native
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import Tensor
from dlpack_bridge._native.cpu_quota import quota_in_cpus

_MAX_THREADS = 1024


def copy_on_host(
    tensor: Tensor,
    strides: Sequence[int] | None = None,
    *,
    align: int = 0,
    dtype: DType | None = None,
    reason: str | None = None,
) -> Tensor:
    """A private, writable copy. `dtype` may differ from the tensor's only in its padding.

    `reason` is for `track_copies`. A step of a plan needs none, as it has its own.
    """
    if strides is None:
        strides = _native.nearest_dense_strides(tensor)
    copy = _native.allocate(tensor.shape, strides, dtype or tensor.dtype, align)
    _native.copy_into(copy, tensor)
    if reason:
        note_copy(copy.nbytes, reason)
    return copy


def row_major_copy(tensor: Tensor, dtype: DType | None = None, reason: str | None = None) -> Tensor:
    return copy_on_host(tensor, row_major(tensor.shape), dtype=dtype, reason=reason)


def set_num_threads(count: int | None) -> None:
    """Set how many threads a large copy may use.

    Parameters
    ----------
    count
        From 1 to 1024, or None for the default.

    Examples
    --------
    >>> set_num_threads(1)
    >>> get_num_threads()
    1
    >>> set_num_threads(None)
    """
    if count is not None and not 1 <= operator.index(count) <= _MAX_THREADS:
        raise ValueError(f"the number of threads must be 1 to {_MAX_THREADS} or None, not {count}")
    _native.set_threads(count or 0, quota_in_cpus())


def get_num_threads() -> int:
    """Return how many threads a large copy may use.

    Examples
    --------
    >>> get_num_threads() >= 1
    True
    """
    return _native.threads()
