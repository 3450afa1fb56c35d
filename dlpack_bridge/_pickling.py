"""Pickling a Tensor with its layout.

Stored pickles name this module and `rebuild_v1`, so neither may move or change its meaning. A new
encoding gets a new function beside it.
"""

import pickle
import sys
from typing import Any, SupportsIndex

from dlpack_bridge import _native
from dlpack_bridge._model.device import CPU, CPU_TYPE
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DeviceError, InvalidTensorError
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import (
    IS_COPY,
    READ_ONLY,
    meta_tensor,
    span_of,
    view,
    without_repeats,
)
from dlpack_bridge._native import Tensor

_IN_BAND = "a pickle before protocol 5 holds its own bytes"


def _fills_its_span(tensor: Tensor) -> bool:
    """Whether every bit from its lowest element to its highest is its own."""
    bits = _native.element_bits(tensor.dtype)
    if tensor.is_dense or bits % 8:
        return tensor.is_dense and tensor.size * bits % 8 == 0
    reach = 1
    for stride, extent in sorted(zip(map(abs, tensor.strides), tensor.shape, strict=True)):
        if extent > 1 and stride > reach:
            return False
        reach += stride * (extent - 1)
    return True


def _without_gaps(tensor: Tensor, reason: str) -> Tensor:
    """A dense copy. A broadcast axis is copied once and stays broadcast, as it may be huge."""
    if tensor.is_dense:
        return copy_on_host(tensor, tensor.strides, reason=reason)
    copy = copy_on_host(without_repeats(tensor), reason=reason)
    strides = [new if old else 0 for new, old in zip(copy.strides, tensor.strides, strict=True)]
    return view(copy, geometry=(tensor.shape, strides))


def _check_on_cpu(tensor: Tensor) -> None:
    if (
        tensor.__dlpack_device__()[0] != CPU_TYPE
    ):  # JAX numbers several devices in the one host memory
        raise DeviceError(
            f"only a tensor on cpu can be pickled, and this one is on {tensor.device}; "
            'move it first with from_dlpack(tensor, device="cpu")'
        )


def deep_copy(tensor: Tensor) -> Tensor:
    """What a pickle of it would give, in one copy."""
    _check_on_cpu(tensor)
    reason = "deepcopy was called"
    if tensor.is_dense or not _fills_its_span(tensor):
        copy = _without_gaps(tensor, reason)
    else:  # its elements may overlap
        span, geometry = (
            copy_on_host(span_of(tensor), reason=reason),
            (tensor.shape, tensor.strides),
        )
        copy = view(span, geometry=geometry, dtype=tensor.dtype, shift=-tensor._span[0])
    return view(copy, add=tensor._flags & READ_ONLY, remove=IS_COPY)


def reduce(tensor: Tensor, protocol: SupportsIndex) -> tuple[Any, ...]:
    _check_on_cpu(tensor)
    readonly = tensor.readonly
    if not _fills_its_span(tensor):
        tensor = _without_gaps(tensor, "a pickle leaves out the gaps")
    span, shared = span_of(tensor), int(protocol) >= 5
    if not shared:
        note_copy(span.nbytes, _IN_BAND)
    return rebuild_v1, (
        pickle.PickleBuffer(span) if shared else bytes(span),
        shared,
        str(tensor.dtype),
        tensor.dtype.padded,
        tensor.shape,
        tensor.strides,
        readonly,
        sys.byteorder,
    )


def rebuild_v1(
    span: Any,
    shared: bool,
    dtype_name: str,
    padded: bool,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    readonly: bool,
    byte_order: str,
) -> Tensor:
    """`span` holds the bytes from the lowest element to the highest: used in place if `shared`."""
    if byte_order != sys.byteorder:
        raise InvalidTensorError(
            f"the pickled tensor is {byte_order}-endian, and this machine is {sys.byteorder}-endian"
        )
    dtype, memory = DType(dtype_name, padded=padded), memoryview(span)
    if not memory.c_contiguous:
        raise InvalidTensorError("the buffer given for a pickled tensor is not contiguous")
    low, high = meta_tensor(shape, dtype, strides=strides)._span
    if high - low != memory.nbytes:
        raise InvalidTensorError(
            f"a pickled {dtype} tensor of shape {shape} and strides {strides} needs {high - low} "
            f"bytes, but its buffer has {memory.nbytes}; pass the buffers whole and in their order"
        )
    owner = _native.from_dlpack(memory.cast("B") if memory.nbytes else bytearray())
    readonly = readonly or (shared and memory.readonly)
    if not shared:
        owner = copy_on_host(owner, reason=_IN_BAND)
    flags = READ_ONLY if readonly else 0
    return _native.from_fields(
        owner.data_ptr - low, 0, shape, strides, dtype, CPU, flags, owner, None
    )
