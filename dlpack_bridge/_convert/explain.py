"""Printing the plan that `convert` would run."""

from typing import Literal, NamedTuple

from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._convert import same_framework, targets
from dlpack_bridge._convert.draft import Step, copy_reasons
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.reasons import COPY_WAS_ASKED_FOR
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.layout import Order
from dlpack_bridge._model.public import public
from dlpack_bridge._model.views import IMMUTABLE
from dlpack_bridge._native import Tensor, requirements_of_convert
from dlpack_bridge._sources.reading import Unread


@public
class Plan(NamedTuple):
    """What `convert` will do, and why."""

    action: Literal["share", "copy", "refuse"]
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.action}: {'; '.join(self.reasons)}"


@hidden_from_dynamo
def explain(
    x: object,
    /,
    to: object,
    *,
    device: object = None,
    copy: bool | None = None,
    stream: object = None,
    assume_no_writes: bool = False,
    dtype: object = None,
    narrow: bool = False,
    order: Order | None = None,
    detach: bool = False,
) -> Plan:
    """Say what `convert` would do with these arguments.

    No data moves, no capsule is consumed, no lazy source is computed and no cast is tried. If the
    values may still cause a refusal, a reason says so.

    Parameters
    ----------
    x, to, device, copy, stream, assume_no_writes, dtype, narrow, order, detach
        As in `convert`.

    Examples
    --------
    >>> explain(numpy.arange(3)[::-1], "torch").action
    'copy'
    """
    reqs = requirements_of_convert(
        to,
        device=device,
        copy=copy,
        stream=stream,
        assume_no_writes=assume_no_writes,
        dtype=dtype,
        narrow=narrow,
        order=order,
        detach=detach,
    ).now()
    x = targets.behind_proxy(x)
    try:
        if type(x) is reqs.own_type or same_framework.may_stay(x, reqs):
            if (steps := same_framework.plan_to_stay(x, reqs)) is not None:
                why_shared = f"it is {_name(reqs)}'s already, and keeps all that it carries"
                return _in_words(steps, copy_reasons(steps), why_shared)
            reqs = same_framework.keeping_device(x, reqs)
        return _of_import(x, reqs)
    except Unread as unknown:
        action: Literal["share", "copy"] = "share" if copy is False else "copy"
        fate = "it is shared if it comes in one piece" if unknown.may_share else "it is copied"
        return Plan(action, (f"{unknown}; then {fate}, unless what it gives is refused",))
    except BufferError as refusal:
        return Plan("refuse", (str(refusal),))


def _name(reqs: Requirements) -> str:
    return reqs.target.name if reqs.target else "a Tensor"


def _in_words(steps: list[Step], reasons: list[str], why_shared: str) -> Plan:
    cautions = dict.fromkeys(step.caution for step in steps if step.caution)
    return Plan("copy" if reasons else "share", (*(reasons or [why_shared]), *cautions))


def _of_import(x: object, reqs: Requirements) -> Plan:
    tensor, target = targets.changed(reqs, only_looks=True).import_source(x), reqs.target
    steps = plan(tensor, reqs, x)
    reasons = copy_reasons(steps)
    if target and not reasons and target.was_copied(tensor):
        reasons = [f"{target.name} has copied such a tensor before"]
        if reqs.options.copy is False:
            raise reqs.copy_forbidden(reasons)
    if reqs.options.copy and not reasons:  # a bare capsule may hold a copy already
        reasons = [COPY_WAS_ASKED_FOR]
    return _in_words(steps, reasons, _why_shared(tensor, reqs))


def _why_shared(tensor: Tensor, reqs: Requirements) -> str:
    reason = f"{_name(reqs)} can use this memory as it is"
    if not (reqs.target and reqs.target.immutable and tensor.size):
        return reason
    if tensor._flags & IMMUTABLE:
        return f"{reason}, and it can never change"
    promise = "copy=False" if reqs.options.copy is False else "assume_no_writes=True"
    return f"{reason}, and {promise} promises that nobody writes to it"
