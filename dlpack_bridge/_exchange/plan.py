"""The one decision between sharing, copying and refusing. Nothing is moved here.

C examines a tensor for obstacles. The planner adds a step for each that it can remove, and goes on
with an outline of what that step will give, so that every check sees what will be delivered.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._adapters.records import Target
from dlpack_bridge._exchange import owners, steps
from dlpack_bridge._exchange.needs import COPY_WAS_ASKED_FOR, MENDED_BY_COPY, MISARRANGED, Need
from dlpack_bridge._exchange.reasons import refuse_bools, refuse_source, why_not_shared
from dlpack_bridge._model import casting, ranges
from dlpack_bridge._model.device import CPU, Device, is_host
from dlpack_bridge._model.dtype import DType, spelled_out
from dlpack_bridge._model.errors import DeviceError, DTypeError, LayoutError
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.layout import check_non_overlapping
from dlpack_bridge._model.recoding import other_encoding, recode, recode_in_place, recoded_shape
from dlpack_bridge._model.views import Deferred, integers_of, is_outline, outline_of
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._moves import label_for, plan_move

Name: TypeAlias = Literal["realise", "move", "cast", "recode", "copy", "settle", "order", "deliver"]

_NOT_AT_HAND = _native.OBSTACLE_OFF_HOST | _native.OBSTACLE_OUTLINE | _native.OBSTACLE_PEEKED
_PLANS_KEPT = 64


class Step(NamedTuple):
    name: Name
    run: Callable[[Need, Tensor], Any]
    reasons: Sequence[str] = ()  # why it copies
    caution: str | None = None  # how the values may still cause a refusal

    @property
    def makes_copy(self) -> bool:
        """A producer's copy is made already, and "settle" finds out only when it runs."""
        return bool(self.reasons) and self.name != "settle" and self.run is not steps.keep


def copy_reasons(planned: list[Step]) -> list[str]:
    return [reason for step in planned for reason in step.reasons]


def plan(source: Tensor, need: Need, owner: object = None) -> list[Step]:
    """The steps from `source`, the import of `owner`, to the result. Raises the refusal, if any."""
    found = need.examine(source)
    if found & _native.OBSTACLE_CAST and not found & _NOT_AT_HAND and not source.is_copy:
        return _plan_cast(source, need, found)
    return _plan_anew(source, need, owner).steps


def order_step(source: Tensor, need: Need) -> Callable[[Need, Tensor], Any] | None:
    """For C, which replays the plan of a tensor whose only obstacle is that it has streams."""
    *before_delivery, _ = plan(source, need)
    return before_delivery[0].run if before_delivery else None


def _plan_cast(source: Tensor, need: Need, found: int) -> list[Step]:
    """A cast makes new memory, so a plan with no other work depends on no address."""
    dtypes = source.dtype, need.dtype_for(source.dtype)
    key = found, dtypes, source.shape, source.strides, source.__dlpack_device__()
    kept: tuple[list[Step], Tensor] | None = need.plans.get(key)
    if kept:
        need.check(kept[1])
        return kept[0]
    draft = _plan_anew(source, need, None)
    if [step.name for step in draft.steps] == ["cast", "deliver"]:
        if len(need.plans) >= _PLANS_KEPT:
            need.plans.clear()
        need.plans[key] = draft.steps, draft.tensor
    return draft.steps


def _plan_anew(source: Tensor, need: Need, owner: object) -> "_Draft":
    request, target = need.request, need.target
    if request.stream is not None:
        backend_for(source.device.type).stream_for(source.device, request)
    draft = _Draft(source, need)
    refuse_source(draft.found, source, need)
    label = target and label_for(
        request.device or source.device, target.name, target.devices, was_asked=bool(request.device)
    )
    draft.realise()
    goal = draft.cast(owner) or request.device
    dtype = _choose_dtype(target, draft)
    if goal and goal != draft.tensor.device:
        draft.reach(goal)
    if dtype:
        draft.recode(target, dtype)
    if target and draft.found & (_native.OBSTACLE_OFF_HOST | _native.OBSTACLE_DTYPE):
        target.check_support(draft.tensor, request.stream)
    draft.copy()
    draft.refuse_order()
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
    return draft


class _Draft:
    """The steps so far, the tensor that they will give, and its obstacles."""

    def __init__(self, source: Tensor, need: Need) -> None:
        self.need, self.tensor, self.found = need, source, need.examine(source)
        self.steps: list[Step] = []
        self.request = need.request  # for the next move
        self.is_foreign = False  # another library will make the memory, in a layout of its own
        self.is_moved_by_target = False

    def add(self, step: Step, result: Tensor) -> None:
        self.steps.append(step)
        self.tensor, self.found = result, self.need.examine(result)

    def realise(self) -> None:
        if self.found & _native.OBSTACLE_PEEKED:
            self.steps.append(Step("realise", steps.consume))
        elif isinstance(deferred := self.tensor._context, Deferred):
            self.steps.append(Step("realise", steps.realise, [deferred.reason], deferred.caution))
            self.is_foreign = True
        elif self.tensor.is_copy:
            self.steps.append(Step("realise", steps.keep, ["its producer exported a copy"]))

    def cast(self, owner: object) -> Device | None:
        """Returns the device to go back to, if only the host could do it."""
        need, source = self.need, self.tensor
        narrows = isinstance(source._context, Deferred) and source._context.narrows
        if not (self.found & _native.OBSTACLE_CAST or narrows):
            return None
        wanted = need.dtype_for(source.dtype, narrows=narrows)
        values, dtype = casting.value_type(source.dtype), casting.value_type(wanted)
        if dtype == values:
            return None
        casting.check_castable(source.dtype, wanted, source)
        reasons = [need.why_cast(source.dtype, wanted)]
        caution = ranges.caution(wanted) if ranges.may_refuse(values, dtype) else None
        backend = backend_for(source.device.type)
        home = backend.device_of_copy(source.device)
        goal = need.request.device or home
        if not (source._on_host or is_host(goal.type)):
            if values.bits >= 8 and owners.can_cast(owner, dtype):
                step = Step("cast", partial(steps.cast_by_owner, owner, dtype), reasons, caution)
                strides = _native.nearest_dense_strides(source)
                self.add(step, outline_of(source.shape, dtype, home, strides))
                self.is_foreign = True
                return None
            self.move(CPU, f"nothing can cast it on {source.device}")
            if goal == home:
                self.request = backend.for_way_back(source, self.request)
        elif not source._on_host:
            self.move(CPU, None)
        outline = steps.outline_of_cast(dtype, need, self.tensor)
        run = partial(steps.cast, outline)
        if self.is_foreign:
            run = partial(steps.cast_foreign, dtype)
        if (integers := integers_of(source)) and not need.keywords.dtype:
            run = partial(steps.narrow_exactly, integers, dtype)
            caution = f"{caution}; {ranges.caution_of_integers(dtype)}"
        self.add(Step("cast", run, reasons, caution), outline)
        return goal

    def reach(self, device: Device) -> None:
        target = self.need.target
        self.is_moved_by_target = bool(target and target.moves_itself)
        if not self.is_moved_by_target:
            self.move(device, None if self.need.request.device else f"it goes back to {device}")
        elif not self.tensor._on_host:
            self.move(CPU, f"it goes to {device} by the host")

    def move(self, device: Device, reason: str | None) -> None:
        move, result, copies = plan_move(self.tensor, device, self.request)
        reason = reason or f"the tensor is on {self.tensor.device}, and {device} was asked for"
        self.is_foreign |= is_outline(result)
        self.add(Step("move", partial(steps.apply, move), [reason] * copies), result)

    def recode(self, target: Target | None, dtype: DType) -> None:
        tensor, run = self.tensor, partial(recode, dtype=dtype)
        if (same_memory := recode_in_place(tensor, dtype)) is not None:
            return self.add(Step("recode", partial(steps.apply, run)), same_memory)
        taker = f"{target.name} takes" if target else "the call asks for"
        reason = f"{taker} {spelled_out(dtype)}, not {spelled_out(tensor.dtype)}"
        if not tensor._on_host:
            raise DTypeError(f'{reason}, and only host memory can be repacked; pass device="cpu"')
        if target and target.is_bare_capsule:  # it keeps its dim order, as any export does
            run = partial(copy_on_host, dtype=dtype)
        self.add(
            Step("recode", partial(steps.apply, run), [reason]),
            outline_of(recoded_shape(tensor, dtype), dtype),
        )

    def copy(self) -> None:
        need, tensor, found = self.need, self.tensor, self.found
        if need.target and tensor.dtype in need.target.detour.copied:
            found &= ~_native.OBSTACLE_MUTABLE  # the target makes that copy itself
        refuse_bools(found, tensor, need)
        if not found & (MENDED_BY_COPY | _native.OBSTACLE_RANK):
            self.steps += [Step("settle", steps.settle)] * self.is_foreign
            return
        reasons = why_not_shared(found, tensor, need) or [COPY_WAS_ASKED_FOR]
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

    def refuse_order(self) -> None:
        target, spec = self.need.target, self.need.keywords.order
        if not (target and spec):
            return
        if self.found & _native.OBSTACLE_LAYOUT:
            raise LayoutError(
                f"{target.name} takes only {target.layouts} layouts, not {spec._order!r}"
            )
        if self.found & _native.OBSTACLE_PERMUTED:
            raise LayoutError(f"{target.misreads_permuted}; drop order={spec._order!r}")

    def deliver(self, label: Device | None) -> None:
        target, detour, reasons = self.need.target, None, []
        if target and label and not self.tensor._on_host:
            device, request = self.tensor.device, self.need.request
            order = backend_for(device.type).departure(
                device, request, orders_itself=target.orders_itself
            )
            if label != device:
                order = partial(steps.order_and_relabel, order, label)
            self.steps.append(Step("order", order))
        if target and self.found & _native.OBSTACLE_DTYPE:
            detour = target.detour if self.tensor.dtype in target.detour.dtypes else None
        if target and self.is_moved_by_target:
            reasons = [f"{target.name} moves it to {self.need.request.device}"]
        elif target and (target.copies or (detour and self.tensor.dtype in detour.copied)):
            what = self.tensor.dtype if detour else "a tensor"
            reasons = [f"{target.name} takes {what} only by making its own copy"]
        self.steps.append(Step("deliver", partial(steps.deliver, detour), reasons))


def _choose_dtype(target: Target | None, draft: _Draft) -> DType | None:
    """Another encoding of the same values, if the target needs one."""
    if target is None:
        asked = draft.need.keywords.dtype
        return None if asked == draft.tensor.dtype else asked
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
    raise target.cannot_represent(dtype)
