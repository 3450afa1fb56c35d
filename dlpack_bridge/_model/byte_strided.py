"""Memory described as NumPy describes it: strides in bytes, and either byte order."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model.device import CPU, Device, is_host
from dlpack_bridge._model.dtype import DType, from_numpy
from dlpack_bridge._model.errors import DTypeError, InvalidTensorError, LayoutError
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.views import IS_COPY, READ_ONLY, defer, view
from dlpack_bridge._native import Tensor


def element_strides(
    shape: Sequence[int], byte_strides: Sequence[int], itemsize: int
) -> tuple[int, ...] | None:
    """Strides in elements, or None if one is fractional. That of an axis of extent 1 may be."""
    if len(shape) != len(byte_strides):
        raise InvalidTensorError(f"strides {byte_strides} do not fit shape {shape}")
    if math.gcd(*byte_strides) % itemsize == 0:
        return tuple([stride // itemsize for stride in byte_strides])
    strides = list(row_major(shape))
    for axis, stride in enumerate(byte_strides):
        if stride % itemsize == 0:
            strides[axis] = stride // itemsize
        elif shape[axis] > 1 and 0 not in shape:
            return None
    return tuple(strides)


def import_byte_strided(
    address: int,
    shape: Sequence[int],
    byte_strides: Sequence[int] | None,
    dtype: DType,
    *,
    owner: object,
    readonly: bool,
    swapped: bool = False,
    device: Device = CPU,
    check: Callable[[Tensor], None] = lambda memory: None,
) -> Tensor:
    """A view of the memory or, if DLPack cannot describe it, a meta tensor for a later copy.

    `check` is called with a tensor that spans the memory, to check its bounds.
    """
    shape = tuple(map(operator.index, shape))
    itemsize = _native.element_bits(dtype) // 8
    flags = READ_ONLY if readonly else 0
    if byte_strides is None:
        plain = _native.from_fields(address, 0, shape, None, dtype, device, flags, owner, None)
        if not swapped:
            check(plain)
            return plain
        byte_strides = [stride * itemsize for stride in plain.strides]
    byte_strides = tuple(map(operator.index, byte_strides))
    strides = element_strides(shape, byte_strides, itemsize)
    if strides is not None and (not swapped or 0 in shape):
        tensor = _native.from_fields(address, 0, shape, strides, dtype, device, flags, owner, None)
        check(tensor)
        return tensor

    odd_strides = f"byte strides {byte_strides} are not multiples of the {itemsize}-byte item size"
    if not is_host(device.type):
        if swapped:
            raise DTypeError(f"the bytes of a {device} array are not in native order")
        raise LayoutError(f"{odd_strides}; make a contiguous copy on {device} first")
    # As a tensor of bytes, with an axis for the parts of a complex number and one for their
    # bytes, any stride is whole, and running the last axis backwards swaps the byte order.
    parts = 2 if "complex" in str(dtype) else 1
    width = itemsize // parts
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    last = width - 1 if swapped else 0
    raw = _native.from_fields(
        address,
        last,
        [*(shape[axis] for axis in axes), parts, width],
        [*(byte_strides[axis] for axis in axes), width, -1 if swapped else 1],
        DType("uint8"),
        device,
        flags,
        owner,
        None,
    )
    check(raw)

    def make() -> Tensor:
        dense = _native.canonical_strides(shape, _native.dim_order((shape, byte_strides)))
        copy = copy_on_host(raw, [*(dense[axis] * itemsize for axis in axes), width, 1])
        return view(copy, geometry=(shape, dense), dtype=dtype, add=IS_COPY)

    reason = "DLPack has only the native byte order" if swapped else odd_strides
    return defer(reason, shape, dtype, make, parts=lambda: [raw])


def _as_array(buffer: memoryview) -> "np.ndarray[Any, Any]":
    try:
        array = np.asarray(buffer)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise DTypeError(f"cannot read a buffer of format {buffer.format!r}: {error}") from error
    return array.view(np.uint8) if buffer.format[-1:] == "c" else array


def dtype_of_buffer(buffer: memoryview) -> DType | None:
    """The dtype of every buffer of this format; None if such buffers need `import_array`."""
    array = _as_array(buffer)
    is_plain = array.dtype.isnative and array.shape == buffer.shape
    return from_numpy(array.dtype) if is_plain else None


def import_array(source: "np.ndarray[Any, Any] | memoryview") -> Tensor:
    """For an array or a buffer whose strides or format the extension cannot take as they are."""
    array = _as_array(source) if isinstance(source, memoryview) else np.asarray(source)
    return import_byte_strided(
        _native.address_of_ndarray(array),
        array.shape,
        array.strides,
        from_numpy(array.dtype),
        owner=(array, source),
        readonly=not array.flags.writeable,
        swapped=not array.dtype.isnative,
    )
