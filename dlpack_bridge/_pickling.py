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
from dlpack_bridge._model.views import IS_COPY, READ_ONLY, meta_tensor, span_of, view
from dlpack_bridge._native import Tensor

_IN_BAND = "a pickle before protocol 5 holds its own bytes"


def _replica(tensor: Tensor, reason: str) -> Tensor:
    copy = _native.replicate(tensor)
    low, high = copy._span
    note_copy(high - low, reason)
    return copy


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
    copy = _replica(tensor, "deepcopy was called")
    return view(copy, add=tensor._flags & READ_ONLY, remove=IS_COPY)


def reduce(tensor: Tensor, protocol: SupportsIndex) -> tuple[Any, ...]:
    _check_on_cpu(tensor)
    readonly = tensor.readonly
    if not _native.fills_its_span(tensor):
        tensor = _replica(tensor, "a pickle leaves out the gaps")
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
