"""Letting the one checker judge a tensor that cannot be imported, such as a tracer.

The checker needs numbers. So it is shown a meta tensor with the values that the tensor's symbols
have now, and with values that meet the contract wherever nothing is known.
"""

import contextlib
import functools
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._adapters.unstrided import unstrided
from dlpack_bridge._convert.requirements import LOOKING, Requirements
from dlpack_bridge._model.contract import Contract
from dlpack_bridge._model.device import CPU, parse_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._model.patterns import Pattern, at_rank
from dlpack_bridge._model.views import meta_tensor, view
from dlpack_bridge._native import Tensor

_ANY_DTYPE = DType("uint8")
_parsed = functools.lru_cache(maxsize=256, typed=True)(DType)
_ANY_EXTENT = 2  # an axis of extent 0 or 1 would meet every layout


def declared_dtype(x: Any) -> object:
    """As its framework names it. None if it names none."""
    if hasattr(x, "dtype"):
        return x.dtype
    found = unstrided(x)
    return (found and found.dtype) or getattr(x, "type", None)  # the second is Arrow's name for it


def dtype_of(x: Any, reqs: Requirements) -> DType:
    """DLPack has no dtype for text or random keys, which matters only if the call names one."""
    dtype = declared_dtype(x)
    try:
        return _parsed(dtype)
    except (TypeError, ValueError, DTypeError):
        if not isinstance(x, TensorMeta):  # a third party may name its dtypes in its own way
            with contextlib.suppress(BufferError):
                return LOOKING.import_source(x).dtype
        if required := reqs.options.dtype:
            raise DTypeError(f"cannot cast {dtype} to {required}; only numbers are cast") from None
        if reqs.contract and reqs.contract.keywords["dtype"]:
            raise DTypeError(f"found dtype {dtype}, which DLPack does not have") from None
        return _ANY_DTYPE


def scalar_of(x: Any, reqs: Requirements) -> Tensor:
    """A meta tensor that shows only the dtype, and that only if the call may cast."""
    return _scalar(dtype_of(x, reqs) if reqs.options.dtype or reqs.options.narrow else _ANY_DTYPE)


@functools.cache
def _scalar(dtype: DType) -> Tensor:
    return meta_tensor((), dtype, flags=0)


def meta_tensor_of(described: TensorMeta, reqs: Requirements, flags: int) -> Tensor:
    """Raises if the shape does not meet the contract, so that the message can show its symbols."""
    contract: Contract = reqs.contract or _NO_CONTRACT
    shape = described.shape if described.shape is not None else [None] * _a_rank_for(contract)
    strides: Any = described.strides and _numbers(described.strides, contract.strides, described)
    extents = [_ANY_EXTENT if n is None else n for n in _numbers(shape, contract.shape, described)]
    tensor = meta_tensor(
        extents,
        dtype_of(described, reqs),
        parse_device(described.device or contract.keywords["device"] or CPU),
        strides,
        flags,
    )
    if reqs.find_mismatches(tensor) & _native.MISMATCH_CONTRACT:
        error = contract.mismatch(tensor)
        if described.value_of is None:
            error.args = (str(error).replace(f"shape {tensor.shape}", f"shape {tuple(shape)}"),)
        raise error
    # With no address to test, only new memory is known to be aligned beyond its element.
    if contract.keywords["align"] and reqs.options.copy is not False:
        return view(tensor, shift=tensor.dtype.bits // 8)
    return tensor


def _a_rank_for(contract: Contract) -> int:
    """For a tensor whose rank is unknown until its graph runs."""
    pattern = contract.shape or contract.strides
    if pattern is None and isinstance(contract.order, tuple):
        pattern = contract.order
    rank = len(pattern or ())
    return max(rank, 3) if contract.order == "channels_last" else rank


def _numbers(values: Any, pattern: Pattern | None, described: TensorMeta) -> list[int | None]:
    required = at_rank(pattern or (...,), len(values))
    if len(required) != len(values):  # the checker will refuse the rank
        required = (None,) * len(values)
    return [_number(*pair, described) for pair in zip(values, required, strict=True)]


def _number(value: Any, required: object, described: TensorMeta) -> int | None:
    """One extent or stride as a number, or None if it has none and any would do."""
    if isinstance(value, int):
        return value
    # Comparing a symbol also tells its compiler that the trace depends on the answer.
    if isinstance(required, int) and (value is None or value == required):
        return required
    now = described.value_of(value) if described.value_of else None
    return required + 1 if now is None and isinstance(required, int) else now


_NO_CONTRACT = Contract()
