"""A tensor that is the target's already, and carries something that an import would lose.

Each keyword that it does not meet is met by the framework's own operations.
"""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import Operations
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._contracts.conform import conform
from dlpack_bridge._contracts.tracers import required_layout
from dlpack_bridge._convert import framework_casts, targets
from dlpack_bridge._convert.execute import execute
from dlpack_bridge._convert.requirements import COPY_WAS_ASKED_FOR, LOOKING, Requirements
from dlpack_bridge._model import casting
from dlpack_bridge._model.device import known_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import CopyRequiredError, DTypeError, LayoutError, copy_required
from dlpack_bridge._model.tracking import note_copy


class Operation(NamedTuple):
    run: Callable[[Any], Any]
    reason: str | None = None  # why it copies
    caution: str | None = None
    notes_itself: bool = False


def is_own(x: object, reqs: Requirements) -> bool:
    entry = _native.dispatch_entry(x)
    has_state = entry.source.operations.has_state
    return bool(reqs.adapter and entry.adapter is reqs.adapter and has_state and has_state(x))


def is_own_text(x: object, reqs: Requirements) -> bool:
    entry = _native.dispatch_entry(x)
    return bool(entry.adapter is reqs.adapter and entry.source.operations.holds_text(x))


def keep(x: Any, reqs: Requirements) -> Any:
    """The result, or None if `x` must be imported."""
    planned = plan_own(x, reqs)
    if planned is None:
        placed = placed_like(x, reqs)
        return None if placed is reqs else execute(placed.import_source(x), placed, x)
    for operation in planned:
        x = operation.run(x)
        if operation.reason and not operation.notes_itself:
            note_copy(_nbytes(x), operation.reason)
    return x


def keep_refused(x: Any, reqs: Requirements) -> Any:
    return keep(x, reqs) if is_own_text(x, reqs) else None


def placed_like(x: object, reqs: Requirements) -> Requirements:
    """For one that is imported, where the framework would not put the result back by itself."""
    source = _native.dispatch_entry(x).source
    if reqs.options.given_device is None and source.forgets_device and source.device_as_target:
        return targets.changed(reqs, given_device=source.device_as_target(x))
    return reqs


def plan_own(x: Any, reqs: Requirements) -> list[Operation] | None:
    """The operations, or None if `x` must be imported. Raises the refusal, if any."""
    source, options = _native.dispatch_entry(x).source, reqs.options
    operations = source.operations
    if options.stream is not None:
        return None
    dtype = _dtype_of(x, reqs)
    wanted = dtype and reqs.dtype_for(dtype)
    casts = bool(dtype and wanted and casting.value_type(wanted) != casting.value_type(dtype))
    moves, rearranges = not _is_in_place(x, reqs, operations), not _is_in_order(x, reqs, source)
    changes = casts or moves or rearranges or options.copy
    if operations.is_plain(x) if changes else _is_misread(x, reqs):
        return None
    planned = [Operation(operations.keep)]
    if options.detach and operations.detach and not operations.is_plain(x):
        if (casts or rearranges) and not is_own(operations.detach(x), reqs):
            return None  # nothing is left to keep, and we do both in one pass
        planned.append(Operation(operations.detach))
    if (moves and not operations.move) or (casts and not operations.cast):
        return None
    if moves:
        planned.append(_move(x, reqs, operations))
    if casts and dtype and wanted:
        planned.append(_cast(x, dtype, wanted, reqs))
    if options.order and (rearranges or casts or moves):
        reason = f"it is not in the order {options.order._order!r}" if rearranges else None
        arrange = partial(_in_order, spec=options.order, operations=operations)
        planned.append(Operation(arrange, reason, notes_itself=not operations.holds_text(x)))
    reasons = [operation.reason for operation in planned if operation.reason]
    if reasons and options.copy is False:
        raise copy_required(reasons)
    if options.copy and not reasons:
        planned.insert(1 + bool(options.detach), Operation(operations.copy, COPY_WAS_ASKED_FOR))
    return planned


def _dtype_of(x: Any, reqs: Requirements) -> DType | None:
    """Its dtype, or None if no keyword is about that."""
    if not (reqs.options.dtype or reqs.options.narrow):
        return None
    try:
        return DType(x.dtype)
    except (TypeError, ValueError, AttributeError, DTypeError):
        with contextlib.suppress(BufferError):  # a third party's tensor need not have a `dtype`
            return LOOKING.import_source(x).dtype
        if reqs.options.dtype is None:
            return None
        found = getattr(x, "dtype", None) or x.type
        raise DTypeError(
            f"cannot cast {found} to {reqs.options.dtype}; only numbers are cast"
        ) from None


def _nbytes(x: Any) -> int:
    try:
        return int(getattr(x, "nbytes", 0) or math.prod(x.shape) * DType(x.dtype).bits // 8)
    except (TypeError, ValueError, RuntimeError):  # its extents are symbols, or it holds text
        return 0
    except AttributeError:  # a third party's tensor need not have a `shape`
        return LOOKING.import_source(x).nbytes


def _is_misread(x: Any, reqs: Requirements) -> bool:
    """Some releases hold a permuted tensor that they would not take, and get it wrong."""
    if not (reqs.target and reqs.target.misreads_own):
        return False
    if not _native.dispatch_entry(x).source.operations.is_plain(x) or x.ndim < 2:
        return False
    try:
        found = reqs.find_mismatches(LOOKING.import_source(x))
        return bool(found & (_native.MISMATCH_PERMUTED | _native.MISMATCH_LAYOUT))
    except BufferError:
        return False


def _is_foreign(reqs: Requirements) -> bool:
    """Whether the device is one that only the framework can name."""
    return bool(reqs.target and reqs.target.copies and not known_device(reqs.options.given_device))


def _is_in_place(x: Any, reqs: Requirements, operations: Operations) -> bool:
    if reqs.options.device is None or (device := operations.device_of(x)) is None:
        return True
    if _is_foreign(reqs):
        return device == reqs.options.given_device or str(device) == reqs.options.given_device
    return known_device(device) == reqs.options.device


def _move(x: Any, reqs: Requirements, operations: Operations) -> Operation:
    move = operations.move
    device = reqs.options.given_device if _is_foreign(reqs) else reqs.options.device
    assert move
    reason = f"the tensor is on {operations.device_of(x)}, and {device} was asked for"
    return Operation(lambda x: move(x, device), reason)


def _cast(x: Any, dtype: DType, wanted: DType, reqs: Requirements) -> Operation:
    assert reqs.target
    if reqs.target.lacks(casting.value_type(wanted)):
        raise reqs.target.cannot_represent(wanted)
    caution = framework_casts.check_cast(x, dtype, wanted)
    run = partial(framework_casts.cast, source=dtype, dtype=wanted)
    return Operation(run, reqs.why_cast(dtype, wanted), caution)


def _is_in_order(x: Any, reqs: Requirements, source: Source) -> bool:
    if (spec := reqs.options.order) is None:
        return True
    try:
        _in_order(x, spec._with(copy=False), source.operations)
    except CopyRequiredError:
        return False
    return True


def _in_order(x: Any, spec: Any, operations: Operations) -> Any:
    if not operations.holds_text(x):
        return conform(x, spec, {})
    if operations.arrange is None:
        return x
    wanted = required_layout(spec, x.ndim)
    if wanted.dim_order is None and not wanted.dense:
        raise LayoutError(f"an array of shape {x.shape} cannot have the order {spec._order!r}")
    if (result := operations.arrange(x, wanted)) is None:
        raise copy_required([f"it is not in the order {spec._order!r}"])
    return result
