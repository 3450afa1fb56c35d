"""What each step of a plan does. The planner binds all but the need and the tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.records import Detour
from dlpack_bridge._exchange.needs import MENDED_BY_COPY, MISPLACED, Need
from dlpack_bridge._exchange.reasons import why_not_shared
from dlpack_bridge._model import errors
from dlpack_bridge._model.device import Device
from dlpack_bridge._model.errors import BridgeError, DeviceError, LayoutError
from dlpack_bridge._model.views import IS_COPY, Deferred, view
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for


def apply(function: Callable[[Tensor], Tensor], need: Need, tensor: Tensor) -> Tensor:
    return function(tensor)


def warn(hazard: str, need: Need, tensor: Tensor) -> Tensor:
    errors.warn(hazard)
    return tensor


def consume(need: Need, peeked: Tensor) -> Tensor:
    backend = backend_for(peeked.device.type)
    return backend.adopt(_native.consume(peeked), backend.stream_for(peeked.device, need.request))


def realise(need: Need, tensor: Tensor) -> Tensor:
    while isinstance(deferred := tensor._context, Deferred):
        try:
            made = deferred.make()
        except (BridgeError, MemoryError):
            raise
        except Exception as error:
            raise BridgeError(f"{deferred.reason}, and the copy failed: {error}") from error
        tensor = need.import_source(made)
    return view(tensor, add=IS_COPY)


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
    if need.examine(tensor) & MENDED_BY_COPY & ~need.hazards:
        tensor = copy(need.copy_strides(tensor), need, tensor)
    need.check(tensor)
    return tensor


def order(device: Device, label: Device, default: bool, need: Need, tensor: Tensor) -> Tensor:
    """Make the consumer's stream wait, and show it the device by the name that it knows."""
    backend = backend_for(label.type)
    backend.order(tensor, backend.stream_for(device, need.request), default=default)
    return tensor if label == device else view(tensor, device=label)


def deliver(detour: Detour | None, need: Need, tensor: Tensor) -> Any:
    try:
        return (
            detour.wrap(need.fit(tensor), need.request.stream) if detour else need.deliver(tensor)
        )
    except Exception as error:
        if tensor._on_host or not need.target or isinstance(error, BridgeError | MemoryError):
            raise
        # Most often the framework was built without support for the device.
        message = f"{need.target.name} cannot take memory on {tensor.device}: {error}"
        raise DeviceError(message) from error
