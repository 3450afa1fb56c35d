"""The one decision between sharing, copying and refusing. Nothing is moved here.

C examines a tensor for mismatches. The planner adds a step for each that it can remove, and goes on
with a meta tensor of what that step will give, so that every check sees what will be delivered.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._convert import framework_casts, steps
from dlpack_bridge._convert.reasons import refuse_bools, refuse_source, why_not_shared
from dlpack_bridge._convert.requirements import (
    COPY_WAS_ASKED_FOR,
    FIXED_BY_COPY,
    MISARRANGED,
    Requirements,
)
from dlpack_bridge._model import casting, ranges
from dlpack_bridge._model.device import CPU, Device, is_host
from dlpack_bridge._model.dtype import DType, spelled_out
from dlpack_bridge._model.errors import DeviceError, DTypeError, LayoutError
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.layout import check_non_overlapping
from dlpack_bridge._model.recoding import other_encoding, recode, recode_in_place, recoded_shape
from dlpack_bridge._model.views import Deferred, integers_of, is_meta, meta_tensor
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._moves import label_for, plan_move

Name: TypeAlias = Literal[
    "materialise", "move", "cast", "recode", "copy", "settle", "order", "deliver"
]

_NOT_AT_HAND = _native.MISMATCH_OFF_HOST | _native.MISMATCH_META | _native.MISMATCH_PEEKED
_PLANS_KEPT = 64


class Step(NamedTuple):
    name: Name
    run: Callable[[Requirements, Tensor], Any]
    reasons: Sequence[str] = ()  # why it copies
    caution: str | None = None  # how the values may still cause a refusal

    @property
    def makes_copy(self) -> bool:
        """A producer's copy is made already, and "settle" finds out only when it runs."""
        return bool(self.reasons) and self.name != "settle" and self.run is not steps.keep


def copy_reasons(planned: list[Step]) -> list[str]:
    return [reason for step in planned for reason in step.reasons]


def plan(source: Tensor, reqs: Requirements, owner: object = None) -> list[Step]:
    """The steps from `source`, the import of `owner`, to the result. Raises the refusal, if any."""
    found = reqs.find_mismatches(source)
    if found & _native.MISMATCH_CAST and not found & _NOT_AT_HAND and not source.is_copy:
        return _plan_cast(source, reqs, found)
    return _plan_anew(source, reqs, owner).steps


def order_step(source: Tensor, reqs: Requirements) -> Callable[[Requirements, Tensor], Any] | None:
    """For C, which replays the plan of a tensor whose only mismatch is that it has streams."""
    *before_delivery, _ = plan(source, reqs)
    return before_delivery[0].run if before_delivery else None


def _plan_cast(source: Tensor, reqs: Requirements, found: int) -> list[Step]:
    """A cast makes new memory, so a plan with no other work depends on no address."""
    dtypes = source.dtype, reqs.dtype_for(source.dtype)
    key = found, dtypes, source.shape, source.strides, source.__dlpack_device__()
    kept: tuple[list[Step], Tensor] | None = reqs.plans.get(key)
    if kept:
        reqs.check(kept[1])
        return kept[0]
    draft = _plan_anew(source, reqs, None)
    if [step.name for step in draft.steps] == ["cast", "deliver"]:
        if len(reqs.plans) >= _PLANS_KEPT:
            reqs.plans.clear()
        reqs.plans[key] = draft.steps, draft.tensor
    return draft.steps


def _plan_anew(source: Tensor, reqs: Requirements, owner: object) -> "_Draft":
    options, target = reqs.options, reqs.target
    if options.stream is not None:
        backend_for(source.device.type).stream_for(source.device, options)
    draft = _Draft(source, reqs)
    refuse_source(draft.found, source, reqs)
    label = target and label_for(
        options.device or source.device, target.name, target.devices, was_asked=bool(options.device)
    )
    draft.materialise()
    goal = draft.cast(owner) or options.device
    dtype = _choose_dtype(target, draft)
    if goal and goal != draft.tensor.device:
        draft.reach(goal)
    if dtype:
        draft.recode(target, dtype)
    if target and draft.found & (_native.MISMATCH_OFF_HOST | _native.MISMATCH_DTYPE):
        target.check_support(draft.tensor, options.stream)
    draft.copy()
    draft.refuse_order()
    reqs.check(draft.tensor)
    draft.deliver(label)
    if options.copy is False and (reasons := copy_reasons(draft.steps)):
        raise reqs.copy_forbidden(reasons)
    # A copy of pinned or managed memory is of the plain kind, as a framework is shown it anyway.
    made_on = draft.tensor.device
    strays = draft.found & _native.MISMATCH_CONTRACT or (options.device or made_on)[0] != made_on[0]
    if strays and (target is None or target.is_bare_capsule):
        raise DeviceError(
            f"{copy_reasons(draft.steps)[-1]}, but a copy would be on {made_on}, not on "
            f"{source.device} as asked; make it in the framework that owns the memory"
        )
    return draft


class _Draft:
    """The steps so far, the tensor that they will give, and its mismatches."""

    def __init__(self, source: Tensor, reqs: Requirements) -> None:
        self.reqs, self.tensor, self.found = reqs, source, reqs.find_mismatches(source)
        self.steps: list[Step] = []
        self.options = reqs.options  # for the next move
        self.is_foreign = False  # another library will make the memory, in a layout of its own
        self.is_moved_by_target = False

    def add(self, step: Step, result: Tensor) -> None:
        self.steps.append(step)
        self.tensor, self.found = result, self.reqs.find_mismatches(result)

    def materialise(self) -> None:
        if self.found & _native.MISMATCH_PEEKED:
            self.steps.append(Step("materialise", steps.consume))
        elif isinstance(deferred := self.tensor._context, Deferred):
            self.steps.append(
                Step("materialise", steps.materialise, [deferred.reason], deferred.caution)
            )
            self.is_foreign = True
        elif self.tensor.is_copy:
            self.steps.append(Step("materialise", steps.keep, ["its producer exported a copy"]))

    def cast(self, owner: object) -> Device | None:
        """Returns the device to go back to, if only the host could do it."""
        reqs, source = self.reqs, self.tensor
        narrows = isinstance(source._context, Deferred) and source._context.narrows
        if not (self.found & _native.MISMATCH_CAST or narrows):
            return None
        wanted = reqs.dtype_for(source.dtype, narrows=narrows)
        values, dtype = casting.value_type(source.dtype), casting.value_type(wanted)
        if dtype == values:
            return None
        casting.check_castable(source.dtype, wanted, source)
        reasons = [reqs.why_cast(source.dtype, wanted)]
        caution = ranges.caution(wanted) if ranges.may_refuse(values, dtype) else None
        backend = backend_for(source.device.type)
        home = backend.device_of_copy(source.device)
        goal = reqs.options.device or home
        if not (source._on_host or is_host(goal.type)):
            if values.bits >= 8 and framework_casts.can_cast(owner, dtype):
                step = Step("cast", partial(steps.cast_by_owner, owner, dtype), reasons, caution)
                strides = _native.nearest_dense_strides(source)
                self.add(step, meta_tensor(source.shape, dtype, home, strides))
                self.is_foreign = True
                return None
            self.move(CPU, f"nothing can cast it on {source.device}")
            if goal == home:
                self.options = backend.for_way_back(source, self.options)
        elif not source._on_host:
            self.move(CPU, None)
        meta = steps.meta_of_cast(dtype, reqs, self.tensor)
        run = partial(steps.cast, meta)
        if self.is_foreign:
            run = partial(steps.cast_foreign, dtype)
        if (integers := integers_of(source)) and not reqs.options.dtype:
            run = partial(steps.narrow_exactly, integers, dtype)
            caution = f"{caution}; {ranges.caution_of_integers(dtype)}"
        self.add(Step("cast", run, reasons, caution), meta)
        return goal

    def reach(self, device: Device) -> None:
        target = self.reqs.target
        self.is_moved_by_target = bool(target and target.moves_itself)
        if not self.is_moved_by_target:
            self.move(device, None if self.reqs.options.device else f"it goes back to {device}")
        elif not self.tensor._on_host:
            self.move(CPU, f"it goes to {device} by the host")

    def move(self, device: Device, reason: str | None) -> None:
        move, result, copies = plan_move(self.tensor, device, self.options)
        reason = reason or f"the tensor is on {self.tensor.device}, and {device} was asked for"
        self.is_foreign |= is_meta(result)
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
            meta_tensor(recoded_shape(tensor, dtype), dtype),
        )

    def copy(self) -> None:
        reqs, tensor, found = self.reqs, self.tensor, self.found
        if reqs.target and tensor.dtype in reqs.target.fallback.copied:
            found &= ~_native.MISMATCH_MUTABLE  # the target makes that copy itself
        refuse_bools(found, tensor, reqs)
        if not found & (FIXED_BY_COPY | _native.MISMATCH_RANK):
            self.steps += [Step("settle", steps.settle)] * self.is_foreign
            return
        reasons = why_not_shared(found, tensor, reqs) or [COPY_WAS_ASKED_FOR]
        backend, strides = backend_for(tensor.device.type), reqs.copy_strides(tensor)
        if reqs.terms.strides:
            check_non_overlapping((tensor.shape, strides), "no copy can have those strides")
        copy = meta_tensor(
            tensor.shape, tensor.dtype, backend.device_of_copy(tensor.device), strides
        )
        if self.is_foreign:
            return self.add(Step("settle", steps.settle, reasons), copy)
        # A device's owner is left to choose the layout, unless that is the mismatch.
        wanted = strides if found & MISARRANGED or tensor._on_host else None
        if reqs.options.copy is not False:  # which is the refusal to report
            backend.check_copy(tensor, wanted, reqs.options)
        self.add(Step("copy", partial(steps.copy, wanted), reasons), copy)

    def refuse_order(self) -> None:
        target, spec = self.reqs.target, self.reqs.options.order
        if not (target and spec):
            return
        if self.found & _native.MISMATCH_LAYOUT:
            raise LayoutError(
                f"{target.name} takes only {target.layouts} layouts, not {spec._order!r}"
            )
        if self.found & _native.MISMATCH_PERMUTED:
            raise LayoutError(f"{target.misreads_permuted}; drop order={spec._order!r}")

    def deliver(self, label: Device | None) -> None:
        target, fallback, reasons = self.reqs.target, None, []
        if target and label and not self.tensor._on_host:
            device, options = self.tensor.device, self.reqs.options
            order = backend_for(device.type).departure(
                device, options, orders_itself=target.orders_itself
            )
            if label != device:
                order = partial(steps.order_and_relabel, order, label)
            self.steps.append(Step("order", order))
        if target and self.found & _native.MISMATCH_DTYPE:
            fallback = target.fallback if self.tensor.dtype in target.fallback.dtypes else None
        if target and self.is_moved_by_target:
            reasons = [f"{target.name} moves it to {self.reqs.options.device}"]
        elif target and (target.copies or (fallback and self.tensor.dtype in fallback.copied)):
            what = self.tensor.dtype if fallback else "a tensor"
            reasons = [f"{target.name} takes {what} only by making its own copy"]
        self.steps.append(Step("deliver", partial(steps.deliver, fallback), reasons))


def _choose_dtype(target: Target | None, draft: _Draft) -> DType | None:
    """Another encoding of the same values, if the target needs one."""
    if target is None:
        asked = draft.reqs.options.dtype
        return None if asked == draft.tensor.dtype else asked
    if not draft.found & (_native.MISMATCH_DTYPE | _native.MISMATCH_PADDED):
        return None
    dtype = draft.tensor.dtype
    if draft.found & _native.MISMATCH_PADDED:
        if draft.reqs.options.copy and draft.tensor._on_host:
            return DType(dtype, padded=False)
        raise DTypeError(
            f"a legacy capsule cannot say that {dtype} is padded; ask for a versioned one, "
            "or pass copy=True to pack host memory"
        )
    accepted = target.dtypes | target.fallback.dtypes
    if dtype in accepted or (target.takes_vectors and dtype.lanes > 1 and not dtype.padded):
        return None
    if encoding := other_encoding(dtype, accepted):
        return encoding
    raise target.cannot_represent(dtype)
