"""What C asks of the planner in order to replay its plans."""

from collections.abc import Callable
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.reasons import why_cast, why_copied, why_target_copies
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import Tensor


def order_step(source: Tensor, reqs: Requirements) -> Callable[[Requirements, Tensor], Any] | None:
    """The step, if any, that orders a device tensor with no other mismatch."""
    *before_delivery, _ = plan(source, reqs)
    return before_delivery[0].run if before_delivery else None


def cast_to(source: Tensor, reqs: Requirements) -> DType:
    return reqs.dtype_for(source.dtype)


def note_copies(source: Tensor, reqs: Requirements, found: int) -> None:
    """Tell `track_copies` of a plan that C has replayed for the mismatches `found`."""
    nbytes = source.nbytes
    if found & _native.MISMATCH_CAST:
        dtype = reqs.dtype_for(source.dtype)
        nbytes = source.size * dtype.bits // 8
        note_copy(nbytes, why_cast(source.dtype, dtype, reqs))
    elif reasons := why_copied(found, source, reqs):
        note_copy(nbytes, *reasons)
    if reqs.target and reqs.target.copies:
        note_copy(nbytes, why_target_copies(reqs))
