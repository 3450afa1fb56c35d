"""Running a plan, or printing it."""

from types import ModuleType
from typing import Any, Literal, NamedTuple

from dlpack_bridge._exchange.carried import is_kept, losses
from dlpack_bridge._exchange.needs import Need
from dlpack_bridge._exchange.plan import Step, copy_reasons, plan
from dlpack_bridge._model.public import public
from dlpack_bridge._native import Tensor, need_of_convert


def run(steps: list[Step], source: Tensor, need: Need) -> Any:
    result: Any = source
    for step in steps:
        result = step.run(need, result)
    return result


def execute(source: Tensor, need: Need) -> Any:
    return run(plan(source, need), source, need)


@public
class Plan(NamedTuple):
    """What `convert` will do, and why."""

    action: Literal["share", "copy", "refuse"]
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.action}: {'; '.join(self.reasons)}"


def explain(
    x: object,
    to: str | ModuleType,
    /,
    *,
    device: str | tuple[int, int] | None = None,
    copy: bool | None = None,
    stream: object = None,
    assume_no_writes: bool = False,
) -> Plan:
    """Say what `convert` would do with these arguments. No data moves and no capsule is consumed.

    >>> explain(numpy.arange(3)[::-1], "torch").action
    'copy'
    """
    need = need_of_convert(
        to, device=device, copy=copy, stream=stream, assume_no_writes=assume_no_writes
    )
    assert need.target
    name = need.target.name
    if type(x) is need.own_type or is_kept(x, need):
        if copy:
            return Plan("copy", ("copy=True was passed",))
        return Plan("share", (f"it is {name}'s already, and keeps all that it carries",))
    try:
        tensor = need.import_source(x)
        steps = plan(tensor, need)
    except BufferError as refusal:
        return Plan("refuse", (str(refusal),))
    cautions = losses(x, need)
    cautions += [reason for step in steps if step.name == "warn" for reason in step.reasons]
    if (reasons := copy_reasons(steps)) or copy:
        return Plan("copy", (*(reasons or ["copy=True was passed"]), *cautions))
    if need.target.sharing_hazard and tensor.size and not tensor.readonly:
        cautions.insert(0, need.target.sharing_hazard)
    return Plan("share", (f"{name} can use this memory as it is", *cautions))
