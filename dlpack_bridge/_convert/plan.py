"""The one decision between sharing, copying and refusing. Nothing is moved here.

C finds a tensor's mismatches. The planner asks for a step that fixes each, and goes on with a meta
tensor of what that step will give, so that every check sees what will be delivered. The steps are
our engine's if the tensor is imported, and its own framework's if it stays there.
"""

from dlpack_bridge import _native
from dlpack_bridge._convert.draft import Draft, Step, copy_reasons
from dlpack_bridge._convert.engine_steps import EngineDraft
from dlpack_bridge._convert.reasons import why_cast, why_copied
from dlpack_bridge._convert.requirements import FIXED_BY_COPY, NOT_READABLE, Requirements
from dlpack_bridge._model.casting import value_type
from dlpack_bridge._model.device import CPU_TYPE
from dlpack_bridge._model.errors import CopyRequiredError, DTypeError, LayoutError
from dlpack_bridge._model.layout import check_dense, check_non_overlapping
from dlpack_bridge._model.patterns import completed_strides
from dlpack_bridge._model.views import Deferred, is_meta
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._base import owner_of


def complete(draft: Draft) -> list[Step]:
    """The steps from the draft's source to the result. Raises the refusal, if there is one."""
    reqs, source = draft.reqs, draft.tensor
    _refuse_source(draft)
    draft.start()
    narrows = isinstance(source._context, Deferred) and source._context.narrows
    if narrows or reqs.options.dtype or reqs.options.narrow:
        dtype = reqs.dtype_for(source.dtype, narrows=narrows)
        if value_type(dtype) != value_type(source.dtype):
            draft.cast(dtype, why_cast(source.dtype, dtype, reqs))
    draft.place()
    if draft.found & (FIXED_BY_COPY | _native.MISMATCH_RANK):
        _refuse_copy(draft)
        draft.copy(why_copied(draft.found, draft.tensor, reqs))
    else:
        draft.share()
    if reqs.target and reqs.contract and draft.found & _native.MISMATCH_LAYOUT:
        fault = f"{reqs.target.name} takes only {reqs.target.layouts} layouts"
        raise LayoutError(
            f"{reqs.target.why_row_major or fault}; drop order={reqs.contract.order!r}"
        )
    draft.finish()
    if reqs.options.copy is False and (reasons := copy_reasons(draft.steps)):
        raise reqs.copy_forbidden(reasons)
    return draft.steps


def _refuse_source(draft: Draft) -> None:
    """Raise for what was required of the source itself, which no step may fix."""
    tensor, advice = draft.tensor, 'require(x, "dense") makes a copy that has it'
    if draft.found & _native.MISMATCH_OVERLAP:
        check_non_overlapping((tensor.shape, tensor.strides), advice)
    if draft.found & _native.MISMATCH_NOT_DENSE:
        check_dense((tensor.shape, tensor.strides), advice)
    if draft.found & _native.MISMATCH_CONTRACT:
        raise draft.reqs.contract.mismatch(tensor)


def _refuse_copy(draft: Draft) -> None:
    """Raise if a copy would not help, or would lose writes."""
    tensor, found, reqs, target = draft.tensor, draft.found, draft.reqs, draft.reqs.target
    if target and found & _native.MISMATCH_RANK:
        fewest, most = target.ranks
        raise LayoutError(
            f"{target.name} takes {fewest} to {most} dimensions, found {tensor.ndim}; "
            "reshape it first"
        )
    if reqs.contract and reqs.contract.strides:
        strides = completed_strides(tensor.shape, reqs.contract.strides)
        check_non_overlapping((tensor.shape, strides), "no copy can have those strides")
    only_bools = found & FIXED_BY_COPY == _native.MISMATCH_UNCLEAN_BOOLS
    may_be_output = not (tensor.readonly or tensor.is_copy or reqs.options.assume_no_writes)
    if only_bools and may_be_output and target and target.unclean_bools == "refuse":
        kind = CopyRequiredError if reqs.options.copy is False else DTypeError
        raise kind(
            f"{why_copied(found, tensor, reqs)[0]}; pass copy=True for an input, "
            "or zero an output first"
        )


def plan(source: Tensor, reqs: Requirements, owner: object = None) -> list[Step]:
    """The plan for `source`, which is the import of `owner`."""
    if not source._on_host or (reqs.options.device and reqs.options.device.type != CPU_TYPE):
        return _plan_with_devices(source, reqs, owner)
    found = reqs.find_mismatches(source) if reqs.options.dtype or reqs.options.narrow else 0
    if not found & _native.MISMATCH_CAST or found & NOT_READABLE or source.is_copy:
        return complete(EngineDraft(source, reqs, owner))
    # A cast makes new memory, so a plan that only casts holds for any address, and is kept.
    dtypes = source.dtype, reqs.dtype_for(source.dtype)
    key = found, dtypes, source.shape, source.strides, source.__dlpack_device__()
    kept: tuple[list[Step], Tensor] | None = reqs.cache.get(key)
    if kept:
        reqs.check(kept[1])
        return kept[0]
    steps = complete(draft := EngineDraft(source, reqs, None))
    if [step.name for step in steps] == ["cast", "deliver"]:
        reqs.remember(key, (steps, draft.tensor))
    return steps


def _plan_with_devices(source: Tensor, reqs: Requirements, owner: object) -> list[Step]:
    """A plan whose work is all done by frameworks is kept, for tensors that are described alike."""
    owners = _native.dispatch_entry(owner).adapter, owner_of(source).adapter
    key = reqs.key_of(source), owners, reqs.options.narrow and reqs.dtype_for(source.dtype)
    kept: tuple[list[Step], Tensor] | None = reqs.cache.get(key)
    if kept:
        reqs.check(kept[1])
        return kept[0]
    steps = complete(draft := EngineDraft(source, reqs, owner))
    if draft.by_frameworks and is_meta(draft.tensor) and not is_meta(source):
        reqs.remember(key, (steps, draft.tensor))
    return steps
