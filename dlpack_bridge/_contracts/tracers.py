"""Contracts on tensors that have no memory to look at, such as tracers.

`torch.compile` traces `meet_described` itself, so that uses only plain Python and constants.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import RequiredLayout, TensorMeta
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._model import errors
from dlpack_bridge._model.device import parse_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DTypeError, LayoutError
from dlpack_bridge._model.layout import dim_order_of
from dlpack_bridge._model.patterns import at_rank
from dlpack_bridge._model.views import READ_ONLY, meta_tensor


def frozen(spec: Spec) -> bytes:
    """The terms as one constant. A compiler would take their numbers for variables."""
    return pickle.dumps({**spec._terms, "stream": None})


def required_layout(spec: Spec, rank: int) -> RequiredLayout:
    terms, order = spec._terms, spec._order
    strides = terms["strides"] and at_rank(terms["strides"], rank)
    return RequiredLayout(
        None if order is None else dim_order_of(order, rank),
        strides if strides and len(strides) == rank else None,
        order == "dense",
        terms["align"] or 0,
        spec._requirements.options.copy,
    )


def _in_words(error: Exception) -> tuple[str, str]:
    return type(error).__name__, str(error)


def _stand_in_dtype(spec: Spec, dtype: object) -> DType:
    try:
        return DType("uint8" if spec._terms["dtype"] is None else dtype)
    except (TypeError, ValueError):
        raise DTypeError(f"found dtype {dtype}, which DLPack does not have") from None


@functools.lru_cache(maxsize=1024)
def _cached_demands(
    terms: bytes, dtype: object, rank: int | None, device: str | None, read_only: bool
) -> tuple[Any, ...]:
    spec = Spec(**pickle.loads(terms))
    if rank is None:
        spec, rank = spec._with(order=None, strides=None, shape=None), 0
    reqs, shape = spec._requirements, at_rank(spec._terms["shape"] or (...,), rank)
    extents = [n if isinstance(n, int) else 1 for n in shape] if len(shape) == rank else [1] * rank
    try:
        # The contract judges a stand-in, which has every extent that is asked for.
        where = parse_device(device or spec._terms["device"] or "cpu")
        stand_in = meta_tensor(
            extents, _stand_in_dtype(spec, dtype), where, flags=READ_ONLY * read_only
        )
        if reqs.find_mismatches(stand_in) & _native.MISMATCH_CONTRACT:
            raise reqs.contract.mismatch(stand_in)
    except errors.BridgeError as error:
        return _in_words(error), None, None, None
    layout = spec._order or spec._terms["strides"]
    no_copy = reqs.copy_forbidden([f"found other strides than the needed {layout!r}"])
    return None, shape, tuple(required_layout(spec, rank)), _in_words(no_copy)


def _demands(
    terms: bytes, dtype: object, rank: int | None, device: str | None, read_only: bool
) -> tuple[Any, ...]:
    """The refusal, if any; the shape; the layout; and the refusal to make a copy."""
    return _cached_demands(terms, dtype, rank, device, read_only)


vars(_demands)["_dynamo_marked_constant"] = True  # torch.compiler.assume_constant_result


def meet_described(
    x: Any,
    description: TensorMeta,
    read_only: bool,
    arrange: Callable[[Any, RequiredLayout], Any],
    terms: bytes,
    extents: dict[str, Any],
    where: str = "",
) -> Any:
    """`x` under the `frozen` terms. An error's message starts with `where`."""
    shape = description.shape
    rank = None if shape is None else len(shape)
    refusal, needed, wanted, no_copy = _demands(
        terms, description.dtype, rank, description.device, read_only
    )
    if refusal is not None:
        raise getattr(errors, refusal[0])(where + refusal[1])
    for axis, found in enumerate(() if shape is None else shape):
        extent = needed[axis]
        if found is None or extent is None:
            continue
        if not isinstance(extent, str):
            if found != extent:
                raise LayoutError(f"{where}found extent {found} on axis {axis}, needed {extent}")
        elif extent not in extents:
            extents[extent] = found
        elif found != extents[extent]:
            raise LayoutError(
                f"{where}found {extent}={found} on axis {axis}, "
                f"needed {extent}={extents[extent]} as before"
            )
    result = arrange(x, RequiredLayout(*wanted))
    if result is None:
        raise getattr(errors, no_copy[0])(where + no_copy[1])
    return result
