"""`convert` to a tensor's own framework: whether the tensor stays there, or is imported."""

from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._convert import abstract, targets
from dlpack_bridge._convert.draft import Step
from dlpack_bridge._convert.execute import run
from dlpack_bridge._convert.owner_steps import own_destination, plan_for_owner
from dlpack_bridge._convert.plan import complete
from dlpack_bridge._convert.requirements import FAILS_CONTRACT, Requirements
from dlpack_bridge._convert.unstrided_steps import UnstridedDraft
from dlpack_bridge._model.casting import value_type


def may_stay(x: object, reqs: Requirements) -> bool:
    """Whether it is the target's own, and has state that an import would lose or refuse."""
    entry = _native.dispatch_entry(x)
    if reqs.adapter is None or entry.adapter is not reqs.adapter:
        return False
    operations = entry.source.operations
    return bool((operations.has_state and operations.has_state(x)) or operations.describe(x))


def plan_to_stay(x: Any, reqs: Requirements) -> list[Step] | None:
    """None if `x` is better imported, or must be."""
    operations, options = _native.dispatch_entry(x).source.operations, reqs.options
    moves = options.device and own_destination(x, reqs) is not None
    may_cast, has_stream = options.dtype or options.narrow, options.stream is not None
    casts = changes = False
    # Any tensor can be kept or detached, even a sparse one, so those calls ask nothing more.
    if may_cast or moves or options.copy or has_stream or reqs.contract:
        if unstrided := operations.unstrided(x):
            return complete(UnstridedDraft(x, reqs, unstrided))
        casts = bool(may_cast and _needs_cast(x, reqs))
        if has_stream or (options.copy and not operations.copy):
            return None
        if (moves and not operations.move) or (casts and not operations.cast):
            return None
        changes = bool(casts or moves or options.copy)
    unchanged = [Step("keep", lambda _, x: keep(x))] if (keep := operations.keep) else []
    if not (changes or options.detach or reqs.contract):
        return None if operations.is_misread(x) else unchanged
    # With nothing to keep, our engine is quicker, and casts and rearranges in one pass.
    is_plain = operations.is_plain(x)
    if is_plain and (changes or operations.is_misread(x)):
        return None
    detach = operations.detach if options.detach else None
    if detach and (casts or reqs.contract) and not may_stay(detach(x), reqs):
        return None
    if is_plain and reqs.contract:
        layout_only = reqs.for_owner(None)
        found = layout_only.find_mismatches(layout_only.import_source(x))
        return None if found & FAILS_CONTRACT else unchanged
    if casts or moves or reqs.contract:
        return plan_for_owner(x, reqs)
    # A plan that only detaches or copies holds for every tensor that has the same operations.
    key = operations.keep, operations.detach, operations.copy, is_plain
    if (steps := reqs.cache.get(key)) is None:
        reqs.remember(key, steps := plan_for_owner(x, reqs))
    return steps


def _needs_cast(x: Any, reqs: Requirements) -> bool:
    dtype = abstract.dtype_of(x, reqs)
    return value_type(reqs.dtype_for(dtype)) != value_type(dtype)


def keeping_device(x: object, reqs: Requirements) -> Requirements:
    """JAX puts what it imports on its default device, so the array's own has to be named."""
    source = _native.dispatch_entry(x).source
    if reqs.options.given_device is None and source.forgets_device and source.device_as_target:
        return targets.changed(reqs, given_device=source.device_as_target(x))
    return reqs


def convert_own(x: Any, reqs: Requirements) -> Any:
    """For a tensor that has state. The result, or None if C is to import it as any other."""
    if (steps := plan_to_stay(x, reqs)) is not None:
        return run(steps, x, reqs)
    placed = keeping_device(x, reqs)
    return None if placed is reqs else placed.finish(placed.import_source(x), x)


def convert_refused(x: Any, reqs: Requirements) -> Any:
    """For one that could not be imported, such as an array of text. None if that refusal stands."""
    return convert_own(x, reqs) if may_stay(x, reqs) else None
