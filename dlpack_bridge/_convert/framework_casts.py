"""A cast by the framework that owns a tensor. Its values get the checks that ours would."""

import functools
from collections.abc import Sequence
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import Operations
from dlpack_bridge._adapters.source import TRACE
from dlpack_bridge._convert.requirements import AS_IT_IS, LOOKING, Requirements
from dlpack_bridge._model import casting, ranges
from dlpack_bridge._model.device import CPU
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._native import Tensor

_ON_HOST = Requirements(AS_IT_IS.options._replace(device=CPU), may_discard=_native.STATE_ALL)


def can_cast(x: object, dtype: DType) -> bool:
    entry = _native.dispatch_entry(x)
    if entry.adapter is None or entry.source.operations.cast is None:
        return False
    return dtype.bits >= 8 and not entry.adapter._target[0].lacks(dtype)


@functools.lru_cache(maxsize=1024)
def _may_refuse(source: DType, dtype: DType) -> bool:
    return ranges.may_refuse(casting.value_type(source), casting.value_type(dtype))


def _shown(x: object, operations: Operations) -> tuple[Any, Tensor] | None:
    """A tensor of the framework's with the values of `x`, and its import. None for a tracer."""
    try:
        values = operations.values(x)
        return None if values is None else (values, LOOKING.import_source(values))
    except BufferError:
        return None


def check_cast(x: object, source: DType, dtype: DType) -> str | None:
    """Raise for what no value can change. Returns how the values may still cause a refusal."""
    known = _native.dispatch_entry(x).source
    seen = _shown(x, known.operations)
    casting.check_castable(source, dtype, seen and seen[1])
    if not _may_refuse(source, dtype):
        return None
    is_between_floats = not (ranges.is_integer(source) or ranges.is_integer(dtype))
    if seen:
        # A trace may show the values of this run, but it will be run on others.
        if is_between_floats or not known.tracing.state_of(x) & TRACE:
            return ranges.caution(dtype)
    elif is_between_floats and known.operations.describe(x):
        return None  # a tracer's cast is `astype`
    raise DTypeError(
        f"{dtype} does not hold every {source}, and the values of a traced tensor "
        "cannot be checked; use the framework's own cast, which checks nothing"
    )


def _extremes_fit(values: Any, source: DType, dtype: DType, operations: Operations) -> bool:
    """If its least and greatest values fit, the rest need not be downloaded."""
    limits = ranges.limits_of(ranges.part_of(source), ranges.part_of(dtype))
    if not (limits and operations.extremes) or ranges.is_complex(source):
        return False
    try:
        extremes = _ON_HOST.convert(operations.extremes(values))
    except (RuntimeError, TypeError, ValueError, BufferError):  # it has no kernel for that dtype
        return False
    least, most = _native.to_ndarray(extremes).astype(ranges.compared_as(source))
    return limits.surely_hold(least, most)


def cast(x: Any, source: DType, dtype: DType, order: Sequence[int] | None = None) -> Any:
    """Cast `x` from `source`, into a dim `order` if one is given. Raises for a misfit."""
    entry = _native.dispatch_entry(x)
    operations = entry.source.operations
    assert operations.cast
    seen = _shown(x, operations)
    if seen and _may_refuse(source, dtype):
        values, imported = seen
        if imported._on_host or not _extremes_fit(values, source, dtype, operations):
            casting.check_values(_ON_HOST.convert(values), dtype)
    try:
        if seen:
            x = operations.nudged(x, casting.value_type(source), casting.value_type(dtype))
        if order is not None and operations.arrange:
            return operations.arrange(x, order, dtype)
        return operations.cast(x, dtype)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        name, cause = entry.adapter and entry.adapter.name, str(error).partition("\n")[0]
        raise DTypeError(f"{name} cannot cast {source} to {dtype}: {cause}") from error
