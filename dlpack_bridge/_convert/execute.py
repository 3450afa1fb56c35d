"""Running a plan, and telling `track_copies` what it copied."""

import math
from typing import Any

from dlpack_bridge._convert.draft import Step
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.reasons import why_copied, why_target_copies
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import Tensor


def run(steps: list[Step], source: Any, reqs: Requirements) -> Any:
    result = source
    for step in steps:
        given, result = result, step.run(reqs, result)
        if step.reasons and not step.reports_itself:
            is_delivered = type(given) is Tensor and type(result) is not Tensor
            note_copy(_nbytes(given if is_delivered else result), *step.reasons)
    return result


def _nbytes(x: Any) -> int:
    try:
        return int(getattr(x, "nbytes", 0) or math.prod(x.shape) * DType(x.dtype).bits // 8)
    except (TypeError, ValueError, RuntimeError):  # its extents are symbols, or it holds text
        return 0


def execute(source: Tensor, reqs: Requirements, owner: object = None) -> Any:
    return run(plan(source, reqs, owner), source, reqs)


def note_replayed(source: Tensor, reqs: Requirements, found: int) -> None:
    """Report the copies of a plan that C has replayed for the mismatches `found`."""
    if reasons := why_copied(found, source, reqs):
        note_copy(source.nbytes, *reasons)
    if reqs.target and reqs.target.copies:
        note_copy(source.nbytes, why_target_copies(reqs))
