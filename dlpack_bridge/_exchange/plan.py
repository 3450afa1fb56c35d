"""The one decision between sharing, copying and refusing. Nothing is moved here.

C examines a tensor for obstacles. The planner adds a step for each that it can remove, and goes on
with an outline of what that step will give, so that every check sees what will be delivered.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._adapters.records import Target
from dlpack_bridge._exchange import steps
from dlpack_bridge._exchange.needs import MENDED_BY_COPY, MISARRANGED, Need
from dlpack_bridge._exchange.reasons import hazard_of_sharing, refuse_source, why_not_shared
from dlpack_bridge._model.device import Device
from dlpack_bridge._model.dtype import DType, spelled_out
from dlpack_bridge._model.errors import DeviceError, DTypeError
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.layout import check_non_overlapping
from dlpack_bridge._model.recoding import other_encoding, recode, recode_in_place, recoded_shape
from dlpack_bridge._model.views import Deferred, is_outline, outline_of
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._moves import label_for, plan_move

Name: TypeAlias = Literal["warn", "realise", "move", "recode", "copy", "settle", "order", "deliver"]

_ONLY_A_DEVICE = _native.OBSTACLE_OFF_HOST | _native.OBSTACLE_ALWAYS
_PLANS_KEPT = 64


class Step(NamedTuple):
    name: Name
    run: Callable[[Need, Tensor], Any]
    reasons: Sequence[str] = ()  # why it copies; or, for "warn", the hazard


def copy_reasons(planned: list[Step]) -> list[str]:
    return [reason for step in planned if step.name != "warn" for reason in step.reasons]


def plan(source: Tensor, need: Need) -> list[Step]:
    """The steps from an imported `source` to the call's result. Raises the refusal, if any."""
    if need.examine(source) & ~_ONLY_A_DEVICE or source.is_copy:
        return _plan_anew(source, need)
    # With nothing to mend, the steps depend on the device alone. The check does not.
    planned: list[Step] | None = need.plans.get(device := source.__dlpack_device__())
    if planned is not None:
        need.check(source)
        return planned
    planned = _plan_anew(source, need)
    if len(need.plans) < _PLANS_KEPT:
        need.plans[device] = planned
    return planned


def _plan_anew(source: Tensor, need: Need) -> list[Step]:
    request, target = need.request, need.target
    if request.stream is not None:
        backend_for(source.device.type).stream_for(source.device, request)
    draft = _Draft(source, need)
    refuse_source(draft.found, source, need)
    label = target and label_for(request.device or source.device, target.name, target.devices)
    dtype = target and _choose_dtype(target, draft)
    draft.realise()
    if request.device and draft.found & _native.OBSTACLE_ELSEWHERE:
        draft.move(request.device)
    if target and dtype:
        draft.recode(target, dtype)
    if target and draft.found & (_native.OBSTACLE_OFF_HOST | _native.OBSTACLE_DTYPE):
        target.check_support(draft.tensor, request.stream)
    draft.copy()
    need.check(draft.tensor)
    draft.deliver(label)
    if request.copy is False and (reasons := copy_reasons(draft.steps)):
        raise need.copy_forbidden(reasons)
    # A copy of pinned or managed memory is of the plain kind, as a framework is shown it anyway.
    made_on = draft.tensor.device
    strays = draft.found & _native.OBSTACLE_BREACH or (request.device or made_on)[0] != made_on[0]
    if strays and (target is None or target.is_bare_capsule):
        raise DeviceError(
            f"{copy_reasons(draft.steps)[-1]}, but a copy would be on {made_on}, not on "
            f"{source.device} as asked; make it in the framework that owns the memory"
        )
    return draft.steps


class _Draft:
    """The steps so far, the tensor that they will give, and its obstacles."""

    def __init__(self, source: Tensor, need: Need) -> None:
        self.need, self.tensor, self.found = need, source, need.examine(source)
        self.steps: list[Step] = []
        self.is_foreign = False  # another library will make the memory, in a layout of its own

    def add(self, step: Step, result: Tensor) -> None:
        self.steps.append(step)
        self.tensor, self.found = result, self.need.examine(result)

    def realise(self) -> None:
        if self.found & _native.OBSTACLE_PEEKED:
            self.steps.append(Step("realise", steps.consume))
        elif isinstance(deferred := self.tensor._context, Deferred):
            self.steps.append(Step("realise", steps.realise, [deferred.reason]))
            self.is_foreign = True
        elif self.tensor.is_copy:
            self.steps.append(Step("realise", lambda _, x: x, ["its producer exported a copy"]))

    def move(self, device: Device) -> None:
        move, result, copies = plan_move(self.tensor, device, self.need.request)
        reason = f"the tensor is on {self.tensor.device}, and {device} was asked for"
        self.is_foreign |= is_outline(result)
        self.add(Step("move", partial(steps.apply, move), [reason] * copies), result)

    def recode(self, target: Target, dtype: DType) -> None:
        tensor, run = self.tensor, partial(recode, dtype=dtype)
        if (same_memory := recode_in_place(tensor, dtype)) is not None:
            return self.add(Step("recode", partial(steps.apply, run)), same_memory)
        reason = f"{target.name} takes {spelled_out(dtype)}, not {spelled_out(tensor.dtype)}"
        if not tensor._on_host:
            raise DTypeError(f'{reason}, and only host memory can be repacked; pass device="cpu"')
        if target.is_bare_capsule:  # it keeps its dim order, as any export does
            run = partial(copy_on_host, dtype=dtype)
        self.add(
            Step("recode", partial(steps.apply, run), [reason]),
            outline_of(recoded_shape(tensor, dtype), dtype),
        )

    def copy(self) -> None:
        need, tensor, found = self.need, self.tensor, self.found & ~self.need.hazards
        if not found & (MENDED_BY_COPY | _native.OBSTACLE_RANK):
            if hazards := self.found & need.hazards:
                hazard = hazard_of_sharing(hazards, tensor, need)
                self.steps.insert(0, Step("warn", partial(steps.warn, hazard), [hazard]))
            self.steps += [Step("settle", steps.settle)] * self.is_foreign
            return
        reasons = why_not_shared(found, tensor, need) or ["copy=True was passed"]
        backend, strides = backend_for(tensor.device.type), need.copy_strides(tensor)
        if need.terms.strides:
            check_non_overlapping((tensor.shape, strides), "no copy can have those strides")
        copy = outline_of(
            tensor.shape, tensor.dtype, backend.device_of_copy(tensor.device), strides
        )
        if self.is_foreign:
            return self.add(Step("settle", steps.settle, reasons), copy)
        # A device's owner is left to choose the layout, unless that is the obstacle.
        wanted = strides if found & MISARRANGED or tensor._on_host else None
        if need.request.copy is not False:  # which is the refusal to report
            backend.check_copy(tensor, wanted, need.request)
        self.add(Step("copy", partial(steps.copy, wanted), reasons), copy)

    def deliver(self, label: Device | None) -> None:
        target, detour, reasons = self.need.target, None, []
        if target and label and not self.tensor._on_host:
            order = partial(steps.order, self.tensor.device, label, not target.orders_itself)
            self.steps.append(Step("order", order))
        if target and self.found & _native.OBSTACLE_DTYPE:
            detour = target.detour if self.tensor.dtype in target.detour.dtypes else None
        if target and (target.copying_type or (detour and self.tensor.dtype in detour.copied)):
            what = self.tensor.dtype if detour else "a tensor"
            reasons = [f"{target.name} takes {what} only by making its own copy"]
        self.steps.append(Step("deliver", partial(steps.deliver, detour), reasons))


def _choose_dtype(target: Target, draft: _Draft) -> DType | None:
    """Another encoding of the same values, if the target needs one."""
    if not draft.found & (_native.OBSTACLE_DTYPE | _native.OBSTACLE_PADDED):
        return None
    dtype = draft.tensor.dtype
    if draft.found & _native.OBSTACLE_PADDED:
        if draft.need.request.copy and draft.tensor._on_host:
            return DType(dtype, padded=False)
        raise DTypeError(
            f"a legacy capsule cannot say that {dtype} is padded; ask for a versioned one, "
            "or pass copy=True to pack host memory"
        )
    accepted = target.dtypes | target.detour.dtypes
    if dtype in accepted or (target.takes_vectors and dtype.lanes > 1 and not dtype.padded):
        return None
    if encoding := other_encoding(dtype, accepted):
        return encoding
    raise DTypeError(
        f"{target.name} cannot represent {spelled_out(dtype)}, and values are never cast; "
        "cast the tensor to a dtype that it has"
    )
