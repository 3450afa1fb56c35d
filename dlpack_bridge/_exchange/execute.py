"""Running a plan."""

from typing import Any

from dlpack_bridge._exchange.needs import Need
from dlpack_bridge._exchange.plan import Step, plan
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import Tensor


def run(steps: list[Step], source: Tensor, need: Need) -> Any:
    result: Any = source
    for step in steps:
        given, result = result, step.run(need, result)
        if step.makes_copy:
            note_copy((result if type(result) is Tensor else given).nbytes, *step.reasons)
    return result


def execute(source: Tensor, need: Need, owner: object = None) -> Any:
    return run(plan(source, need, owner), source, need)
