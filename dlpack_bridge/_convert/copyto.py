"""What `copyto` needs of Python: its refusals, and the rarer ways to prepare its tensors."""

from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._convert.execute import execute, run
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.requirements import AS_IT_IS, Requirements, for_contract
from dlpack_bridge._model.contract import Contract
from dlpack_bridge._model.dtype import spelled_out
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError, LayoutError, located
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import Tensor

_WRITABLE = for_contract(Contract(writable=True), None, None)
DESTINATION = Requirements(_WRITABLE.options, contract=_WRITABLE.contract, stays_own=True)


def prepared(destination: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The two imports, consumed or materialised if need be. Raises unless they fit each other."""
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
    return run(to_destination, destination, DESTINATION), execute(source, AS_IT_IS)


def rebind(x: Any, destination: Tensor, source: Tensor) -> None:
    """Give `x`, whose import is `destination`, new memory in the same order."""
    if source.strides != destination.strides:
        strides = _native.nearest_dense_strides(destination)
        source = copy_on_host(source, strides, reason="copyto keeps its destination's order")
    give_values = _native.dispatch_entry(x).source.rebind
    assert give_values
    give_values(x, source)


def note(source: Tensor, went_aside: bool) -> None:
    if went_aside:
        note_copy(source.nbytes, "the source of copyto may overlap its destination")
    note_copy(source.nbytes, "copyto was called")
