"""Running a plan, and telling `track_copies` what it copied."""

import math
from typing import Any

from dlpack_bridge._convert.draft import Step
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import IS_COPY, Deferred, materialised, view
from dlpack_bridge._native import MISMATCH_META, Tensor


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
    deferred = source._context
    if (
        isinstance(deferred, Deferred)
        and (made := _made_at_once(source, deferred, reqs)) is not None
    ):
        note_copy(made.nbytes, deferred.reason)
        return reqs.finish(made)
    return run(plan(source, reqs, owner), source, reqs)


def _made_at_once(source: Tensor, deferred: Deferred, reqs: Requirements) -> Tensor | None:
    """The copy of a deferred source, which then goes the way of any other tensor.

    None if the plan must come first, to narrow it or to refuse it before it is computed.
    """
    options, dtype = reqs.options, source.dtype
    if options.copy is False:
        return None
    keeps_dtype = reqs.dtype_for(dtype, narrows=deferred.narrows) is dtype
    if deferred.made is not None:
        return deferred.made if keeps_dtype or options.dtype else None
    if not keeps_dtype or reqs.find_mismatches(source) != MISMATCH_META:
        return None
    reqs.check(source)
    return view(materialised(source, reqs.import_source), add=IS_COPY)
