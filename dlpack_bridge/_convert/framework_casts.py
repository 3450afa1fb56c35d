"""A cast by a framework. Its values get the checks that ours would."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import Operations
from dlpack_bridge._adapters.source import TRACE
from dlpack_bridge._adapters.worker import is_out_of_memory
from dlpack_bridge._convert.requirements import LOOKING, ON_HOST
from dlpack_bridge._model import casting, ranges
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._native import Tensor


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


def _extremes(values: Any, dtype: DType, operations: Operations) -> Any:
    assert operations.extremes
    extremes = ON_HOST.convert(operations.extremes(values))
    return _native.to_ndarray(extremes).astype(ranges.compared_as(dtype))


def _parts_fit(values: Any, source: DType, limits: ranges.Limits, operations: Operations) -> bool:
    """Whatever fits although it lies outside the bounds is replaced by 1, which every dtype has."""
    where = operations.where
    assert where
    if limits.only_bounds:
        return bool(np.all(_extremes(where(values == 0, 1.0, values), source, operations) == 1))
    extremes = _extremes(values, source, operations)
    if (limits.nan or limits.infinity) and not np.isfinite(extremes).all():
        if limits.infinity:
            values = where(abs(values) == math.inf, 1.0, values)
        if limits.nan:
            values = where(values != values, 1.0, values)
        extremes = _extremes(values, source, operations)
    return limits.surely_hold(*extremes)


def _surely_fit(values: Any, source: DType, dtype: DType, operations: Operations) -> bool:
    """If its least and greatest finite values fit, the rest need not be downloaded."""
    part = ranges.part_of(source)
    limits = ranges.limits_of(part, ranges.part_of(dtype))
    if not (limits and operations.extremes):
        return False
    try:
        parts = (values.real, values.imag) if ranges.is_complex(source) else (values,)
        return all(_parts_fit(each, part, limits, operations) for each in parts)
    except Exception:  # it has no kernel for that dtype, or there are no values
        return False


def cast(
    x: Any,
    source: DType,
    dtype: DType,
    operation: Callable[[Any], Any],
    imported: Tensor | None = None,
) -> Any:
    """Cast `x` from `source` by its framework's `operation`. Raises for a misfit.

    `imported` has the values of `x`, with its axes as the caller knows them.
    """
    entry = _native.dispatch_entry(x)
    operations = entry.source.operations
    seen = _shown(x, operations) if imported is None else (x, imported)
    if seen and _may_refuse(source, dtype):
        values, tensor = seen
        if tensor._on_host or not _surely_fit(values, source, dtype, operations):
            casting.check_values(ON_HOST.convert(values if imported is None else tensor), dtype)
    try:
        if seen:
            x = operations.nudged(x, casting.value_type(source), casting.value_type(dtype))
        return operation(x)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        if is_out_of_memory(error):
            raise
        name, cause = entry.adapter and entry.adapter.name, str(error).partition("\n")[0]
        raise DTypeError(f"{name} cannot cast {source} to {dtype}: {cause}") from error
