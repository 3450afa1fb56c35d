"""What each step of a plan does. The planner binds all but the need and the tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.target import Fallback
from dlpack_bridge._convert import framework_casts
from dlpack_bridge._convert.reasons import why_not_shared
from dlpack_bridge._convert.requirements import (
    COPY_WAS_ASKED_FOR,
    FIXED_BY_COPY,
    MISPLACED,
    Requirements,
)
from dlpack_bridge._model import casting
from dlpack_bridge._model.device import Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import LayoutError
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import IS_COPY, materialised, meta_tensor, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import stacking
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._base import Departure


def apply(function: Callable[[Tensor], Tensor], reqs: Requirements, tensor: Tensor) -> Tensor:
    return function(tensor)


def keep(reqs: Requirements, tensor: Tensor) -> Tensor:
    return tensor


def consume(reqs: Requirements, peeked: Tensor) -> Tensor:
    return reqs.adopted(_native.consume(peeked))


def materialise(reqs: Requirements, tensor: Tensor) -> Tensor:
    return view(materialised(tensor, reqs.import_source), add=IS_COPY)


def meta_of_cast(dtype: DType, reqs: Requirements, tensor: Tensor) -> Tensor:
    """It is laid out as a copy would be, so that one pass does for both."""
    shape = casting.value_shape(tensor)
    nearest = _native.nearest_dense_strides(tensor) if shape == tensor.shape else None
    strides = reqs.copy_strides(meta_tensor(shape, dtype, strides=nearest))
    return meta_tensor(shape, dtype, strides=strides)


def cast(meta: Tensor, reqs: Requirements, tensor: Tensor) -> Tensor:
    return casting.cast(tensor, meta.dtype, meta.strides, reqs.copy_alignment(meta))


def cast_foreign(dtype: DType, reqs: Requirements, tensor: Tensor) -> Tensor:
    """For memory whose layout the plan could not foretell."""
    return cast(meta_of_cast(dtype, reqs, tensor), reqs, tensor)


def narrow_exactly(
    integers: Callable[[], Any], dtype: DType, reqs: Requirements, tensor: Tensor
) -> Tensor:
    """For a list or a table that holds integers among its floats."""
    result = cast_foreign(dtype, reqs, tensor)
    stacking.check_narrowed(tensor, result, integers)
    return result


def cast_by_owner(x: object, dtype: DType, reqs: Requirements, tensor: Tensor) -> Tensor:
    detach = _native.dispatch_entry(x).source.operations.detach
    made = framework_casts.cast(detach(x) if detach else x, tensor.dtype, dtype)
    return view(materialised(reqs.import_source(made), reqs.import_source), add=IS_COPY)


def copy(strides: Sequence[int] | None, reqs: Requirements, tensor: Tensor) -> Tensor:
    backend = backend_for(tensor.device.type)
    result = backend.copy(tensor, strides, reqs.options, reqs.copy_alignment(tensor))
    found = reqs.find_mismatches(result)
    if found & _native.MISMATCH_UNCLEAN_BOOLS:
        _native.clean_bools(result)
    if found := found & MISPLACED:  # a device's copy is made by another library
        raise LayoutError(f"after a copy, {why_not_shared(found, result, reqs)[0]}")
    return result


def settle(reqs: Requirements, tensor: Tensor) -> Tensor:
    """Hold memory that another library made to what the plan foretold of it."""
    if found := reqs.find_mismatches(tensor) & FIXED_BY_COPY:
        reasons = why_not_shared(found, tensor, reqs) or [COPY_WAS_ASKED_FOR]
        tensor = copy(reqs.copy_strides(tensor), reqs, tensor)
        note_copy(tensor.nbytes, *reasons)
    reqs.check(tensor)
    return tensor


def order_and_relabel(
    depart: Departure, label: Device, reqs: Requirements, tensor: Tensor
) -> Tensor:
    """Make the consumer wait, and show it the device by the name that it knows."""
    return view(depart(reqs, tensor), device=label)


def deliver(fallback: Fallback | None, reqs: Requirements, tensor: Tensor) -> Any:
    try:
        return (
            fallback.wrap(reqs.fit(tensor), reqs.options.stream)
            if fallback
            else reqs.deliver(tensor)
        )
    except Exception as error:
        reqs.delivery_failed(tensor, error)
