"""A cast by the framework that owns a tensor. Its values get the checks that ours would."""

from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.records import Operations
from dlpack_bridge._exchange.needs import AS_IT_IS, LOOKING, Need
from dlpack_bridge._model import casting, ranges
from dlpack_bridge._model.device import CPU
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DTypeError, warn
from dlpack_bridge._native import Tensor

_ON_HOST = Need(AS_IT_IS.request._replace(device=CPU), leaves=_native.CARRIED_ALL)


def can_cast(x: object, dtype: DType) -> bool:
    route = _native.route_of(x)
    if route.adapter is None or route.source.operations.cast is None:
        return False
    return dtype.bits >= 8 and not route.adapter._target[0].lacks(dtype)


def unchecked(dtype: DType) -> str:
    return (
        f"the values of a traced tensor cannot be seen, so its cast to {dtype} is not checked; "
        "use the framework's own cast if that is meant"
    )


def shown(x: object, operations: Operations) -> tuple[Any, Tensor] | None:
    """A tensor of the framework's with the values of `x`, and its import. None for a tracer."""
    try:
        values = operations.values(x)
        return None if values is None else (values, LOOKING.import_source(values))
    except BufferError:
        return None


def _extremes_fit(values: Any, source: DType, dtype: DType, operations: Operations) -> bool:
    """If its least and greatest values fit, the rest need not be downloaded."""
    limits = ranges.limits_of(ranges.part_of(source), ranges.part_of(dtype))
    if not (limits and operations.extremes) or ranges.is_complex(source):
        return False
    try:
        extremes = _ON_HOST.exchange(operations.extremes(values))
    except (RuntimeError, TypeError, ValueError, BufferError):  # it has no kernel for that dtype
        return False
    least, most = _native.to_ndarray(extremes).astype(ranges.compared_as(source))
    return limits.surely_hold(least, most)


def cast(x: Any, source: DType, dtype: DType) -> Any:
    """`x` has the dtype `source`. Raises if a value does not fit."""
    route = _native.route_of(x)
    operations = route.source.operations
    assert operations.cast
    if ranges.may_refuse(casting.value_type(source), casting.value_type(dtype)):
        if (seen := shown(x, operations)) is None:
            warn(unchecked(dtype))
        elif seen[1]._on_host or not _extremes_fit(seen[0], source, dtype, operations):
            casting.check_values(_ON_HOST.exchange(seen[0]), dtype)
    try:
        return operations.cast(x, dtype)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        name, cause = route.adapter and route.adapter.name, str(error).partition("\n")[0]
        raise DTypeError(f"{name} cannot cast {source} to {dtype}: {cause}") from error
