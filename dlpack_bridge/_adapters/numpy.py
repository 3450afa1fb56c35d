"""NumPy, with ml_dtypes for the types that it lacks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters import sparse_arrays
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.guards import Guard, StateGuard
from dlpack_bridge._adapters.operations import Operations, Relayout, TensorMeta
from dlpack_bridge._adapters.source import MASK, Source
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._adapters.unstrided import derives_from
from dlpack_bridge._model import rounding
from dlpack_bridge._model.dtype import DType, scalar_types, to_numpy
from dlpack_bridge._model.patterns import undoing


def _as_read_only_array(scalar: Any) -> object:
    array = np.asarray(scalar)
    array.flags.writeable = False
    return array


def _is_masked(cls: type) -> bool:
    homes = {"numpy.ma": "MaskedArray", "astropy.utils.masked": "Masked"}
    return any(derives_from(cls, module, name) for module, name in homes.items())


def _unbroadcast(array: Any) -> Any:
    """Each of its values, without the repeats that a stride of 0 makes."""
    array = np.asarray(array)
    if 0 not in array.strides:
        return array
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def _hides_values(array: Any) -> bool:
    has_dtype = array.dtype.names is None  # a record is refused anyway
    return has_dtype and bool(_unbroadcast(array.mask).any())


def _in_own_class(array: Any, change: Relayout) -> Any:
    # The base's method makes it as NumPy makes any result, which a subclass's own might not.
    result = np.ndarray.__array_wrap__(array, change.by_engine())
    for name, value in getattr(array, "__dict__", {}).items():
        vars(result).setdefault(name, value)
    return result


def _cast_masked(array: Any, dtype: DType, order: str = "K") -> Any:
    with np.errstate(all="ignore"):  # a hidden value need not fit
        return array.astype(to_numpy(dtype), order=order)


def _nudged_masked(array: Any, source: DType, target: DType) -> Any:
    if not rounding.numpy_rounds_twice(source, target):
        return array
    result = array.copy(order="K")
    with np.errstate(all="ignore"):
        np.asarray(result)[...] = rounding.nudged(np.asarray(array), source, target, np.where)
    return result


def _describe_text(array: Any) -> TensorMeta | None:
    if array.dtype.kind == "O":
        items = _unbroadcast(array).flat
        is_text = array.size > 0 and all(isinstance(item, str | bytes) for item in items)
    else:
        is_text = array.dtype.kind in "SUT"
    if not is_text:
        return None
    strides = [stride // max(array.itemsize, 1) for stride in array.strides]
    return TensorMeta(array.shape, array.dtype, strides=strides)


def _arrange(
    array: Any, order: Sequence[int], dtype: DType | None = None, copy: bool = False
) -> Any:
    permuted = array.transpose(order)
    if not (dtype or copy) and permuted.flags.c_contiguous:
        return array
    result = _cast_masked(permuted, dtype, "C") if dtype else permuted.copy(order="C")
    return result.transpose(undoing(order))


class NumPy(Adapter):
    name = "numpy"
    honours_read_only = True
    dtypes = tuple(
        DType(dtype, padded=dtype.bits < 8)
        for name, dtype in scalar_types().items()
        if not name.startswith("opaque")
    )
    layouts = "any"
    alignment = 1
    ranks = (0, 32 if np.__version__.startswith("1.") else 64)
    capsule = "versioned"
    _sparse_packages = ("scipy", "sparse")

    def owns(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray | np.generic)

    def guards(self, cls: type) -> list[Guard]:
        if not _is_masked(cls):
            return []
        refusal = "a masked array would lose its mask; pass array.filled(value)"
        return [StateGuard(_hides_values, refusal, _state=MASK, _detach=np.asarray)]

    def _as_source(self, cls: type) -> Source:
        if issubclass(cls, np.generic):
            return Source(unwrap=_as_read_only_array, usual_device="cpu")
        operations = Operations(
            describe=_describe_text,
            copy=lambda array: array.copy(order="K"),
            relayout=_in_own_class,
            arrange=_arrange,
        )
        source = Source(operations=operations, usual_device="cpu", is_plain_type=cls is np.ndarray)
        if not _is_masked(cls):
            return source
        return source._replace(
            operations=source.operations._replace(
                has_state=lambda array: True,
                cast=_cast_masked,
                nudged=_nudged_masked,
                values=lambda array: array.filled(0),
            ),
        )

    def _unstrided_operations(self, cls: type) -> Operations | None:
        return sparse_arrays.of_numpy(cls)

    def _as_target(self, target: Target) -> Target:
        return target._replace(delivery=_native.DELIVER_NDARRAY)


ADAPTER = NumPy()
