"""Between the encodings of a sub-byte type: packed, padded, and pairs along the last axis."""

from collections.abc import Collection

from dlpack_bridge._model.dtype import DType, from_fields
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._model.host_copy import row_major_copy
from dlpack_bridge._model.views import view
from dlpack_bridge._native import Tensor


def _encodings(dtype: DType) -> tuple[DType, DType, DType]:
    code, bits = dtype.code, dtype.bits
    packed, padded = from_fields(code, bits, 1, False), from_fields(code, bits, 1, True)
    return packed, padded, from_fields(code, bits, 2, False)


def other_encoding(dtype: DType, accepted: Collection[DType]) -> DType | None:
    """An accepted dtype that holds the same values."""
    if dtype.bits >= 8:
        return None
    encodings = _encodings(dtype)[: 3 if dtype.bits == 4 else 2]
    if dtype not in encodings:
        return None
    return next((encoding for encoding in encodings if encoding in accepted), None)


def recoded_shape(tensor: Tensor, dtype: DType) -> tuple[int, ...]:
    """A shape that counts pairs has half the last extent of one that counts values."""
    shape = tensor.shape
    if tensor.dtype.lanes == dtype.lanes:
        return shape
    if tensor.dtype.lanes == 2:
        return (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    if not shape or shape[-1] % 2:
        raise DTypeError(
            f"{dtype} holds values in pairs, so the last extent must be even; found shape {shape}"
        )
    return (*shape[:-1], shape[-1] // 2)


def recode_in_place(tensor: Tensor, dtype: DType) -> Tensor | None:
    """Pairs and packed values are the same bits when the last axis is the innermost."""
    if tensor.dtype.padded or dtype.padded:
        return None
    shape, strides = recoded_shape(tensor, dtype), tensor.strides or (1,)
    if not tensor.size:
        return view(tensor, geometry=(shape, None), dtype=dtype)
    if strides[-1] != 1 and tensor.ndim and tensor.shape[-1] > 1:
        return None
    if dtype.lanes == 1:
        outer = [0 if abs(stride) >= 2**62 else 2 * stride for stride in strides[:-1]]
    elif any(stride % 2 and n > 1 for stride, n in zip(strides[:-1], shape[:-1], strict=True)):
        return None
    else:
        outer = [stride // 2 for stride in strides[:-1]]
    return view(tensor, geometry=(shape, (*outer, 1)), dtype=dtype)


def recode(tensor: Tensor, dtype: DType) -> Tensor:
    """`tensor` as `dtype`: a view if there is one, or else a row-major copy on the host."""
    if (same_memory := recode_in_place(tensor, dtype)) is not None:
        return same_memory
    packed = _encodings(dtype)[0]
    if tensor.dtype.lanes == 2:
        values = recode_in_place(tensor, packed)
        if values is None:
            values = recode(row_major_copy(tensor), packed)
        return values if dtype == packed else recode(values, dtype)
    if dtype.lanes == 2:
        return recode(row_major_copy(tensor, packed), dtype)
    return row_major_copy(tensor, dtype)
