"""Everything that the extension calls in Python, with its signature. C loads it on first use."""

from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from dlpack_bridge import _pickling
from dlpack_bridge._adapters import third_party
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert import (
    copyto,
    export,
    importing,
    kernels,
    plan,
    requirements,
    same_framework,
    targets,
    values,
)
from dlpack_bridge._convert import execute as executor
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._loading import load
from dlpack_bridge._model import byte_strided, device_names, errors, views
from dlpack_bridge._model import device as devices
from dlpack_bridge._model import dtype as dtypes
from dlpack_bridge._model.device import Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.layout import Layout
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.streams import Streams
from dlpack_bridge._native import DispatchEntry, StreamPolicy, Tensor

BridgeError = errors.BridgeError
DeviceError = errors.DeviceError
DTypeError = errors.DTypeError
InvalidTensorError = errors.InvalidTensorError
LayoutError = errors.LayoutError
ReadOnlyError = errors.ReadOnlyError

# Values, and a Tensor's own methods.
dtype: Callable[[int, int, int, bool], DType] = dtypes.from_fields
dtype_from_numpy: Callable[[np.dtype[Any]], DType] = dtypes.from_numpy
dtype_to_numpy: Callable[[DType], np.dtype[Any]] = dtypes.to_numpy
dtype_of_buffer: Callable[[memoryview], DType | None] = byte_strided.dtype_of_buffer
device: Callable[[int, int], Device] = devices.from_fields
layout: Callable[[tuple[int, ...], tuple[int, ...]], Layout] = Layout
describe: Callable[[Tensor], str] = views.describe
reduce: Callable[[Tensor, SupportsIndex], tuple[Any, ...]] = _pickling.reduce
as_array: Callable[[Tensor, Any, bool | None], Any] = export.as_array
item: Callable[[Tensor], Any] = values.item
to_list: Callable[[Tensor], Any] = values.to_list
as_number: Callable[[Tensor, type], Any] = values.as_number
compare: Callable[[Tensor, object, int], Any] = values.compare
cuda_array_interface: Callable[[Tensor], dict[str, Any]] = export.cuda_array_interface
order_for_table: Callable[[Tensor], None] = export.order_for_table

# Each call's requirements, from all its arguments but the source. C remembers them if each argument
# is constant. The functions bear the calls' names, which a misspelt keyword's error shows.
is_constant: Callable[[object], bool] = requirements.is_constant
canonical_device: Callable[[object], object] = device_names.canonical
like: Callable[[object], object] = targets.like
spec_require: Callable[[Requirements, object, object], Requirements] = requirements.overridden
copyto_destination: Requirements = copyto.DESTINATION
copyto_source: Requirements = requirements.AS_IT_IS


def from_dlpack(
    *,
    device: object = None,
    copy: object = None,
    stream: object = None,
    non_overlapping: object = False,
    dense: object = False,
) -> Requirements:
    return requirements.for_tensor(device, copy, stream, bool(non_overlapping), bool(dense))


def convert(
    to: object,
    *,
    device: object = None,
    copy: object = None,
    stream: object = None,
    assume_no_writes: object = False,
    dtype: object = None,
    narrow: object = False,
    order: object = None,
    detach: object = False,
) -> Requirements:
    wanted = None if dtype is None else DType(dtype)
    options = Options(
        given_device=device,
        copy=requirements.check_copy_argument(copy),
        stream=stream,
        assume_no_writes=bool(assume_no_writes),
        dtype=wanted,
        narrow=bool(narrow),
        detach=bool(detach),
    )
    return targets.for_convert(to, options, order)


def to_dlpack(
    *, legacy: object = False, copy: object = None, stream: object = None
) -> Requirements:
    return export.requirements_for_capsule(bool(legacy), None, copy, stream)


def __dlpack__(
    *,
    stream: object = None,
    max_version: object = None,
    dl_device: object = None,
    copy: object = None,
) -> Requirements:
    return export.requirements_for_capsule(
        export.wants_legacy(max_version), dl_device, copy, stream
    )


def require(
    order: Any = None,
    *,
    strides: Any = None,
    dtype: object = None,
    shape: Any = None,
    device: Any = None,
    align: Any = None,
    writable: Any = False,
    copy: Any = None,
    stream: object = None,
) -> Requirements:
    terms = {"strides": strides, "dtype": dtype, "shape": shape, "device": device, "align": align}
    return Spec(order, **terms, writable=writable, copy=copy, stream=stream)._requirements


def from_pointer(dtype: object, device: object, /) -> tuple[int, int, int, bool, int, int]:
    return *DType(dtype)._fields, *devices.parse_device(device)


def dltensor(*, writable: Any = False, stream: object = None) -> Requirements:
    return Spec(writable=writable, stream=stream)._requirements


ready_for_dltensor: Callable[[Tensor, Requirements], Tensor] = export.ready_for_dltensor


def pointer_maker() -> tuple[Callable[[object, object], Any], object]:
    """What `ffi.from_buffer` calls, and the type for it to make. Only this loads cffi."""
    ffi = load("dlpack_bridge._model.cdef").ffi
    return ffi._backend.from_buffer, ffi.typeof("DLTensor *")


# For extensions.
for_kernel: Callable[..., Requirements] = kernels.for_kernel
stream_for_kernel: Callable[[Tensor, Tensor, Streams], int] = kernels.stream_for_kernel
caller_of: Callable[[object, Tensor], object] = kernels.caller_of
empty_for_kernel: Callable[[Tensor, Requirements, Requirements, int], object] = (
    kernels.empty_for_kernel
)
answer_from_device: Callable[[Tensor, int, Requirements], Any] = kernels.answer_from_device

# The importer's questions. Of two frameworks, the first exports and the second owns the memory.
entry_for: Callable[[type], DispatchEntry] = importing.entry_for
type_rejects_version: Callable[[object, Exception], bool] = third_party.type_rejects_version
import_byte_strided: Callable[[Any], Tensor] = byte_strided.import_array
import_interface: Callable[[object, object, Streams, Requirements], Tensor] = importing.by_interface
import_cuda_interface: Callable[[object, object, Streams, Requirements], Tensor] = (
    importing.by_cuda_interface
)
stream_to_ask: Callable[[object, Streams, Streams, Requirements], object] = importing.stream_to_ask
stream_policy: Callable[[tuple[int, int], Streams, Streams, Requirements], StreamPolicy] = (
    importing.stream_policy
)
arrived: Callable[[Tensor, object, Requirements], Tensor] = importing.arrived
pointer_arrived: Callable[[Tensor], Tensor] = importing.pointer_arrived
stand_in: Callable[[object, Requirements], object] = importing.stand_in
arrived_as_copy: Callable[[Tensor, object, Requirements], Tensor] = importing.arrived_as_copy
export_failed: Callable[[object, Adapter, Exception], Any] = importing.export_failed

# For a source with autograd or tracing state.
refuse_loss: Callable[[object, Requirements], None] = importing.refuse_loss
convert_own: Callable[[object, Requirements], Any] = same_framework.convert_own
convert_refused: Callable[[object, Requirements], Any] = same_framework.convert_refused

# For the plan that C replays on a device.
order_step: Callable[[Tensor, Requirements], Callable[[Requirements, Tensor], Any] | None] = (
    plan.order_step
)
delivery_failed: Callable[[Requirements, Tensor, Exception], Any] = Requirements.delivery_failed

# What C has no plan to replay for.
execute: Callable[[Tensor, Requirements, object], Any] = executor.execute
prepare_copyto: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = copyto.prepared
rebind: Callable[[object, Tensor, Tensor], None] = copyto.rebind

# For `track_copies`.
note_replayed: Callable[[Tensor, Requirements, int], None] = executor.note_replayed
note_copyto: Callable[[Tensor, bool], None] = copyto.note
