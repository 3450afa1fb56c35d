"""Writing one tensor's values into another. C does it alone when neither has a mismatch."""

from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.execute import execute, run
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.requirements import AS_IT_IS, Requirements
from dlpack_bridge._model.dtype import spelled_out
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError, LayoutError, located
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import Tensor

_WRITABLE = Spec(writable=True)._requirements
DESTINATION = Requirements(_WRITABLE.options, terms=_WRITABLE.terms, stays_own=True)


def plan_and_copy(x: Any, destination: Tensor, source: Tensor) -> None:
    """`destination` is the import of `x`."""
    try:
        to_destination = plan(destination, DESTINATION)
    except BridgeError as error:
        located(error, "copyto() destination")
        raise
    match _native.difference(destination, source):
        case _native.DIFFERENT_DEVICE:
            raise DeviceError(
                f"copyto works in host memory, found {source.device} to {destination.device}; "
                'use the framework\'s own copy, or from_dlpack(source, device="cpu")'
            )
        case _native.DIFFERENT_DTYPE:
            raise DTypeError(
                f"copyto never casts: the source is {spelled_out(source.dtype)} and the "
                f"destination {spelled_out(destination.dtype)}"
            )
        case _native.DIFFERENT_SHAPE:
            raise LayoutError(
                f"found source shape {source.shape}, needed shape {destination.shape}"
            )
    destination, source = run(to_destination, destination, DESTINATION), execute(source, AS_IT_IS)
    entry = _native.dispatch_entry(x)
    known = entry.source
    if known.rebind is None:
        if _native.copy_into(destination, source):
            note_copy(source.nbytes, "the source of copyto may overlap its destination")
        note_copy(source.nbytes, "copyto was called")
        if entry.adapter and entry.adapter._unclean_bools != "share":
            _native.clean_bools(destination)
        _native.tell_of_write(x)
    elif source.strides == destination.strides:
        known.rebind(x, source)
    else:
        strides = _native.nearest_dense_strides(destination)
        ordered = copy_on_host(source, strides, reason="copyto keeps its destination's order")
        known.rebind(x, ordered)
