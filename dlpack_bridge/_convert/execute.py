"""Running a plan, and telling `track_copies` what it copied."""

import math
from typing import Any

from dlpack_bridge._convert.draft import Step
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.reasons import why_cast
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.casting import cast
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import IS_COPY, Deferred, materialised, view
from dlpack_bridge._native import MISMATCH_META, Tensor


def run(steps: list[Step], source: Any, reqs: Requirements, original: object = None) -> Any:
    result = source
    for step in steps:
        result = step.run(reqs, result, original) if step.takes_original else step.run(reqs, result)
        if step.reasons and not step.reports_itself:
            note_copy(_nbytes(result) if step.nbytes is None else step.nbytes, *step.reasons)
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
        and (made := _made_without_plan(source, deferred, reqs)) is not None
    ):
        return reqs.finish(made)
    return run(plan(source, reqs, owner), source, reqs, owner)


def _made_without_plan(source: Tensor, deferred: Deferred, reqs: Requirements) -> Tensor | None:
    """The copy of a deferred source, which then goes the way of any other tensor.

    None if the plan must come first, as it may refuse the source before it is computed.
    """
    options, made, dtype = reqs.options, deferred.made, source.dtype
    if options.copy is False:
        return None
    required = reqs.dtype_for(dtype, narrows=deferred.narrows)
    is_narrowed = required is not dtype and not options.dtype
    if made is None:
        if required is not dtype or reqs.find_mismatches(source) != MISMATCH_META:
            return None
        reqs.check(source)
        made = view(materialised(source, reqs.load), add=IS_COPY)
    elif is_narrowed and (deferred.integers or reqs.contract or not deferred.narrows):
        return None
    note_copy(made.nbytes, deferred.reason)
    if is_narrowed:
        made = cast(made, required)
        note_copy(made.nbytes, why_cast(dtype, required, reqs))
    return made
