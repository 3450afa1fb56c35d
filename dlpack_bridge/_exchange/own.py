"""A tensor that is the target's already, and carries something that an import would lose.

Each keyword that it does not meet is met by the framework's own operations.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._adapters.records import Operations, Source
from dlpack_bridge._exchange import owners, targets
from dlpack_bridge._exchange.arguments import conform
from dlpack_bridge._exchange.execute import execute
from dlpack_bridge._exchange.needs import COPY_WAS_ASKED_FOR, LOOKING, Need
from dlpack_bridge._exchange.tracers import wanted_at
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


def is_own(x: object, need: Need) -> bool:
    route = _native.route_of(x)
    carries = route.source.operations.carries
    return bool(need.adapter and route.adapter is need.adapter and carries and carries(x))


def is_own_text(x: object, need: Need) -> bool:
    route = _native.route_of(x)
    return bool(route.adapter is need.adapter and route.source.operations.holds_text(x))


def keep(x: Any, need: Need) -> Any:
    """The result, or None if `x` must be imported."""
    planned = plan_own(x, need)
    if planned is None:
        placed = placed_like(x, need)
        return None if placed is need else execute(placed.import_source(x), placed, x)
    for operation in planned:
        x = operation.run(x)
        if operation.reason and not operation.notes_itself:
            note_copy(_nbytes(x), operation.reason)
    return x


def keep_refused(x: Any, need: Need) -> Any:
    return keep(x, need) if is_own_text(x, need) else None


def placed_like(x: object, need: Need) -> Need:
    """For one that is imported, where the framework would not put the result back by itself."""
    source = _native.route_of(x).source
    if need.keywords.device is None and source.forgets_device and source.device_as_target:
        return targets.changed(need, device=source.device_as_target(x))
    return need


def plan_own(x: Any, need: Need) -> list[Operation] | None:
    """The operations, or None if `x` must be imported. Raises the refusal, if any."""
    source, keywords = _native.route_of(x).source, need.keywords
    operations = source.operations
    if keywords.stream is not None:
        return None
    dtype = _dtype_of(x, need)
    wanted = dtype and need.dtype_for(dtype)
    casts = bool(dtype and wanted and casting.value_type(wanted) != casting.value_type(dtype))
    moves, rearranges = not _is_in_place(x, need, operations), not _is_in_order(x, need, source)
    changes = casts or moves or rearranges or keywords.copy
    if operations.is_plain(x) if changes else _is_misread(x, need):
        return None
    planned = [Operation(operations.keep)]
    if keywords.detach and operations.detach and not operations.is_plain(x):
        if (casts or rearranges) and not is_own(operations.detach(x), need):
            return None  # nothing is left to keep, and we do both in one pass
        planned.append(Operation(operations.detach))
    if (moves and not operations.move) or (casts and not operations.cast):
        return None
    if moves:
        planned.append(_move(x, need, operations))
    if casts and dtype and wanted:
        planned.append(_cast(x, dtype, wanted, need))
    if keywords.order and (rearranges or casts or moves):
        reason = f"it is not in the order {keywords.order._order!r}" if rearranges else None
        arrange = partial(_in_order, spec=keywords.order, operations=operations)
        planned.append(Operation(arrange, reason, notes_itself=not operations.holds_text(x)))
    reasons = [operation.reason for operation in planned if operation.reason]
    if reasons and keywords.copy is False:
        raise copy_required(reasons)
    if keywords.copy and not reasons:
        planned.insert(1 + bool(keywords.detach), Operation(operations.copy, COPY_WAS_ASKED_FOR))
    return planned


def _dtype_of(x: Any, need: Need) -> DType | None:
    """Its dtype, or None if no keyword is about that."""
    if not (need.keywords.dtype or need.keywords.narrow):
        return None
    try:
        return DType(x.dtype)
    except (TypeError, ValueError, AttributeError, DTypeError):
        if need.keywords.dtype is None:
            return None
        found = getattr(x, "dtype", None) or x.type
        raise DTypeError(
            f"cannot cast {found} to {need.keywords.dtype}; only numbers are cast"
        ) from None


def _nbytes(x: Any) -> int:
    try:
        return int(getattr(x, "nbytes", 0) or math.prod(x.shape) * DType(x.dtype).bits // 8)
    except (TypeError, ValueError, RuntimeError):  # its extents are symbols, or it holds text
        return 0


def _is_misread(x: Any, need: Need) -> bool:
    """Some releases hold a permuted tensor that they would not take, and get it wrong."""
    if not (need.target and need.target.misreads_own):
        return False
    if not _native.route_of(x).source.operations.is_plain(x) or x.ndim < 2:
        return False
    try:
        found = need.examine(LOOKING.import_source(x))
        return bool(found & (_native.OBSTACLE_PERMUTED | _native.OBSTACLE_LAYOUT))
    except BufferError:
        return False


def _is_foreign(need: Need) -> bool:
    """Whether the device is one that only the framework can name."""
    return bool(need.target and need.target.copies and not known_device(need.keywords.device))


def _is_in_place(x: Any, need: Need, operations: Operations) -> bool:
    if need.request.device is None or (device := operations.device_of(x)) is None:
        return True
    if _is_foreign(need):
        return device == need.keywords.device or str(device) == need.keywords.device
    return known_device(device) == need.request.device


def _move(x: Any, need: Need, operations: Operations) -> Operation:
    move = operations.move
    device = need.keywords.device if _is_foreign(need) else need.request.device
    assert move
    reason = f"the tensor is on {operations.device_of(x)}, and {device} was asked for"
    return Operation(lambda x: move(x, device), reason)


def _cast(x: Any, dtype: DType, wanted: DType, need: Need) -> Operation:
    assert need.target
    if need.target.lacks(casting.value_type(wanted)):
        raise need.target.cannot_represent(wanted)
    caution = owners.check_cast(x, dtype, wanted)
    run = partial(owners.cast, source=dtype, dtype=wanted)
    return Operation(run, need.why_cast(dtype, wanted), caution)


def _is_in_order(x: Any, need: Need, source: Source) -> bool:
    if (spec := need.keywords.order) is None:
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
    wanted = wanted_at(spec, x.ndim)
    if wanted.dim_order is None and not wanted.dense:
        raise LayoutError(f"an array of shape {x.shape} cannot have the order {spec._order!r}")
    if (result := operations.arrange(x, wanted)) is None:
        raise copy_required([f"it is not in the order {spec._order!r}"])
    return result
