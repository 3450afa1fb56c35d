"""Views of Tensors, and meta tensors: validated Tensors that have no memory."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from dlpack_bridge import _native
from dlpack_bridge._model.device import CPU, Device
from dlpack_bridge._model.dtype import DType, spelled_out
from dlpack_bridge._model.errors import BridgeError, DeviceError, InvalidTensorError
from dlpack_bridge._model.layout import one_word
from dlpack_bridge._native import Tensor

READ_ONLY, IS_COPY = _native.TENSOR_READ_ONLY, _native.TENSOR_IS_COPY
LINEAR = _native.TENSOR_ASSERTED_NON_OVERLAPPING | _native.TENSOR_ASSERTED_DENSE
META, IMMUTABLE = _native.TENSOR_META, _native.TENSOR_IMMUTABLE
_BYTE = DType("uint8")


def view(
    tensor: Tensor,
    *,
    geometry: tuple[Sequence[int], Sequence[int] | None] | None = None,
    dtype: DType | None = None,
    device: Device | None = None,
    shift: int = 0,
    add: int = 0,
    remove: int = 0,
) -> Tensor:
    """The same memory, described anew. The caller keeps the new description within it."""
    shape, strides = geometry or (tensor.shape, tensor.strides)
    return _native.from_fields(
        tensor.data_ptr + shift,
        tensor.byte_offset,
        shape,
        strides,
        dtype or tensor.dtype,
        device or tensor.__dlpack_device__(),
        tensor._flags & ~remove | add,
        tensor,
        None,
    )


def held_by(tensor: Tensor, holder: object) -> Tensor:
    """The same view with the same context, of memory that `holder` keeps alive."""
    fields = tensor.data_ptr, tensor.byte_offset, tensor.shape, tensor.strides, tensor.dtype
    return _native.from_fields(*fields, tensor.device, tensor._flags, holder, tensor._context)


def read_only(
    tensor: Tensor, owner: object, geometry: tuple[Sequence[int], Sequence[int]] | None = None
) -> Tensor:
    """A view from the start of `tensor`, of memory that `owner` keeps alive."""
    shape, strides = geometry or (tensor.shape, tensor.strides)
    address, offset, device = tensor.data_ptr, tensor.byte_offset, tensor.__dlpack_device__()
    return _native.from_fields(
        address, offset, shape, strides, tensor.dtype, device, READ_ONLY, owner, None
    )


def without_repeats(tensor: Tensor) -> Tensor:
    """Only the first element along each broadcast axis."""
    if 0 not in (strides := tensor.strides):
        return tensor
    shape = [n if stride else min(n, 1) for n, stride in zip(tensor.shape, strides, strict=True)]
    return view(tensor, geometry=(shape, strides))


def span_of(tensor: Tensor) -> Tensor:
    """Every byte from the lowest element to the highest, as a flat tensor. Not for handles."""
    low, high = tensor._span
    return view(tensor, geometry=((high - low,), None), dtype=_BYTE, shift=low)


def meta_tensor(
    shape: Sequence[int],
    dtype: DType,
    device: Device = CPU,
    strides: Sequence[int] | None = None,
    flags: int = IS_COPY,
    context: object = None,
) -> Tensor:
    """A validated tensor with no memory yet, such as a copy that is only planned."""
    middle = sys.maxsize + 1  # aligned to anything, and every valid span fits around it
    offset = 0
    if device != CPU and strides and min(strides) < 0:  # a handle starts at its lowest element
        offset = -meta_tensor(shape, dtype, strides=strides)._span[0]
    flags |= META
    return _native.from_fields(middle, offset, shape, strides, dtype, device, flags, None, context)


def is_meta(tensor: Tensor) -> bool:
    return bool(tensor._flags & META)


class Deferred(NamedTuple):
    """The context of a source that can be imported only through a copy, which is not made yet."""

    reason: str
    make: Callable[[], object]  # returns a source that holds the copy
    parts: Callable[[], Iterable[object]] = tuple  # returns sources of the memory that it has now
    caution: str | None = None  # how its values may still cause a refusal
    narrows: bool = False  # nobody chose its dtype, so it may take a target's narrower one
    # If it holds integers as floats: gives a mask of them, which broadcasts to its shape.
    integers: Callable[[], Any] | None = None
    made: Tensor | None = None  # the copy, if reading the source has made it already
    pieces: Sequence[Tensor] = ()  # if it is row-major, and only joins these tensors
    # For device memory that has no export: has its owner copy it to a device, and gives a source.
    fetch: Callable[[Device], object] | None = None


def defer(
    reason: str,
    shape: Sequence[int],
    dtype: DType,
    make: Callable[[], object],
    device: Device = CPU,
    parts: Callable[[], Iterable[object]] = tuple,
) -> Tensor:
    return meta_tensor(shape, dtype, device, context=Deferred(reason, make, parts))


def unexported(
    reason: str,
    shape: Sequence[int],
    dtype: DType,
    device: Device,
    fetch: Callable[[Device], object],
    parts: Callable[[], Iterable[object]] = tuple,
) -> Tensor:
    """A device tensor that only its owner can read. It is copied only if a device is named."""

    def refuse() -> NoReturn:
        raise DeviceError(f'{reason}; pass device="cpu" to download it')

    return meta_tensor(shape, dtype, device, context=Deferred(reason, refuse, parts, fetch=fetch))


def integers_of(tensor: Tensor) -> Callable[[], Any] | None:
    return deferred.integers if isinstance(deferred := tensor._context, Deferred) else None


def pieces_of(tensor: Tensor) -> Sequence[Tensor]:
    """Tensors that have its elements in turn. A join of joins then copies only once."""
    return (isinstance(deferred := tensor._context, Deferred) and deferred.pieces) or (tensor,)


def materialised(tensor: Tensor, load: Callable[[object], Tensor]) -> Tensor:
    """Make the copy, if it is the meta tensor of one. `load` is the importer."""
    meta = tensor
    while isinstance(deferred := tensor._context, Deferred):
        try:
            made = deferred.make()
        except (BridgeError, MemoryError):
            raise
        except Exception as error:
            raise BridgeError(f"{deferred.reason}, and the copy failed: {error}") from error
        tensor = load(made)
    if (tensor.shape, tensor.dtype) != (meta.shape, meta.dtype):
        raise InvalidTensorError(
            f"the source declares {meta.dtype} of shape {meta.shape}, but gave "
            f"{tensor.dtype} of shape {tensor.shape}; compute it first, and pass the result"
        )
    return tensor


def describe(tensor: Tensor) -> str:
    words = [one_word(tensor.layout)]
    if tensor.is_opaque:
        words.append("opaque")
    if tensor.readonly:
        words.append("read-only")
    return (
        f"Tensor({spelled_out(tensor.dtype)}, shape={tensor.shape}, strides={tensor.strides}, "
        f"device={tensor.device}, {', '.join(words)})"
    )
