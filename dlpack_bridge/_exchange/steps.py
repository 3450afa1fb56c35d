"""What each step of a plan does. The planner binds all but the need and the tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.records import Detour
from dlpack_bridge._exchange import owners
from dlpack_bridge._exchange.needs import COPY_WAS_ASKED_FOR, MENDED_BY_COPY, MISPLACED, Need
from dlpack_bridge._exchange.reasons import why_not_shared
from dlpack_bridge._model import casting
from dlpack_bridge._model.device import Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import LayoutError
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import IS_COPY, outline_of, realised, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import stacking
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._base import Departure


def apply(function: Callable[[Tensor], Tensor], need: Need, tensor: Tensor) -> Tensor:
    return function(tensor)


def keep(need: Need, tensor: Tensor) -> Tensor:
    return tensor


def consume(need: Need, peeked: Tensor) -> Tensor:
    return need.adopted(_native.consume(peeked))


def realise(need: Need, tensor: Tensor) -> Tensor:
    return view(realised(tensor, need.import_source), add=IS_COPY)


def outline_of_cast(dtype: DType, need: Need, tensor: Tensor) -> Tensor:
    """It is laid out as a copy would be, so that one pass does for both."""
    shape = casting.value_shape(tensor)
    nearest = _native.nearest_dense_strides(tensor) if shape == tensor.shape else None
    strides = need.copy_strides(outline_of(shape, dtype, strides=nearest))
    return outline_of(shape, dtype, strides=strides)


def cast(outline: Tensor, need: Need, tensor: Tensor) -> Tensor:
    return casting.cast(tensor, outline.dtype, outline.strides, need.copy_alignment(outline))


def cast_foreign(dtype: DType, need: Need, tensor: Tensor) -> Tensor:
    """For memory whose layout the plan could not foretell."""
    return cast(outline_of_cast(dtype, need, tensor), need, tensor)


def narrow_exactly(integers: Callable[[], Any], dtype: DType, need: Need, tensor: Tensor) -> Tensor:
    """For a list or a table that holds integers among its floats."""
    result = cast_foreign(dtype, need, tensor)
    stacking.check_narrowed(tensor, result, integers)
    return result


def cast_by_owner(x: object, dtype: DType, need: Need, tensor: Tensor) -> Tensor:
    detach = _native.route_of(x).source.operations.detach
    made = owners.cast(detach(x) if detach else x, tensor.dtype, dtype)
    return view(realised(need.import_source(made), need.import_source), add=IS_COPY)


def copy(strides: Sequence[int] | None, need: Need, tensor: Tensor) -> Tensor:
    backend = backend_for(tensor.device.type)
    result = backend.copy(tensor, strides, need.request, need.copy_alignment(tensor))
    found = need.examine(result)
    if found & _native.OBSTACLE_UNCLEAN_BOOLS:
        _native.clean_bools(result)
    if found := found & MISPLACED:  # a device's copy is made by another library
        raise LayoutError(f"after a copy, {why_not_shared(found, result, need)[0]}")
    return result


def settle(need: Need, tensor: Tensor) -> Tensor:
    """Hold memory that another library made to what the plan foretold of it."""
    if found := need.examine(tensor) & MENDED_BY_COPY:
        reasons = why_not_shared(found, tensor, need) or [COPY_WAS_ASKED_FOR]
        tensor = copy(need.copy_strides(tensor), need, tensor)
        note_copy(tensor.nbytes, *reasons)
    need.check(tensor)
    return tensor


def order_and_relabel(depart: Departure, label: Device, need: Need, tensor: Tensor) -> Tensor:
    """Make the consumer wait, and show it the device by the name that it knows."""
    return view(depart(need, tensor), device=label)


def deliver(detour: Detour | None, need: Need, tensor: Tensor) -> Any:
    try:
        return (
            detour.wrap(need.fit(tensor), need.request.stream) if detour else need.deliver(tensor)
        )
    except Exception as error:
        need.delivery_failed(tensor, error)
