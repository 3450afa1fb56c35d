"""Running a plan."""

from typing import Any

from dlpack_bridge._convert.plan import Step, plan
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import Tensor


def run(steps: list[Step], source: Tensor, reqs: Requirements) -> Any:
    result: Any = source
    for step in steps:
        given, result = result, step.run(reqs, result)
        if step.makes_copy:
            note_copy((result if type(result) is Tensor else given).nbytes, *step.reasons)
    return result


def execute(source: Tensor, reqs: Requirements, owner: object = None) -> Any:
    return run(plan(source, reqs, owner), source, reqs)
