"""Running a plan, and telling `track_copies` what it copied."""

import math
from functools import partial
from typing import Any

from dlpack_bridge._convert.draft import Step
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._convert.targets import changed
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import IS_COPY, Deferred, materialised, view
from dlpack_bridge._native import MISMATCH_META, Tensor, import_part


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
    """Where a plan could add nothing, a deferred source is copied and goes on as any tensor."""
    deferred, options = source._context, reqs.options
    if isinstance(deferred, Deferred) and options.copy is not False:
        made, dtype = deferred.made, source.dtype
        keeps_dtype = reqs.dtype_for(dtype, narrows=deferred.narrows) is dtype
        if made is None:
            if keeps_dtype and reqs.find_mismatches(source) == MISMATCH_META:
                reqs.check(source)  # a refusal must come before it is computed
                made = view(materialised(source, partial(import_part, reqs)), add=IS_COPY)
        elif not (keeps_dtype or options.dtype):
            if reqs.adapter and not deferred.integers:
                reqs = changed(reqs, narrow=True)
            else:  # the planner checks that no integer is rounded
                made = None
        if made is not None:
            note_copy(made.nbytes, deferred.reason)
            return reqs.finish(made)
    return run(plan(source, reqs, owner), source, reqs)
