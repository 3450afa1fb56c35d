"""The ways out that are no framework: capsules, the exchange table and the array protocols."""

import functools
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.registry import BUILT_IN
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._convert import requirements, targets
from dlpack_bridge._loading import loading
from dlpack_bridge._model.device import CUDA, CUDA_MANAGED, is_host, parse_device
from dlpack_bridge._model.dtype import scalar_types
from dlpack_bridge._model.errors import DeviceError, DTypeError, copy_required
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.streams import UNKNOWN
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for


def wants_legacy(max_version: object) -> bool:
    match max_version:
        case None:
            return True
        case tuple([int(major), int()]):
            return major < 1
    raise TypeError(f"max_version must be None or a (major, minor) tuple, not {max_version!r}")


@functools.cache
def _capsule(legacy: bool) -> tuple[Target, _native.Target]:
    unprotected = "a legacy capsule cannot protect read-only memory, as a versioned one can"
    target = Target("a capsule", _native.DELIVER_BARE_CAPSULE, legacy, unprotected)
    # It lacks no dtype, so a list is never narrowed for it.
    target = target._replace(dtypes=frozenset(scalar_types().values()))
    return target, target.compiled()


def requirements_for_capsule(
    legacy: bool, dl_device: object, copy: object, stream: object, *, is_strict: bool = False
) -> requirements.Requirements:
    where = None
    if dl_device is not None:
        if not (isinstance(dl_device, tuple) and len(dl_device) == 2):
            raise TypeError(f"dl_device must be None or a (type, id) tuple, not {dl_device!r}")
        try:
            where = parse_device(dl_device)
        except ValueError as error:
            raise DeviceError(f"cannot export to dl_device: {error}") from None
        backend_for(where.type).check_stream(stream, where)  # it belongs to that device
        stream = None if is_host(where.type) else stream
    # A legacy capsule has no flags in which to say either.
    watched = _native.MISMATCH_READ_ONLY | _native.MISMATCH_PADDED if legacy else 0
    options = requirements.make_options(where, copy, stream, UNKNOWN, Options(is_strict=is_strict))
    return requirements.Requirements(options, _capsule(legacy), watched=watched)


def ready_for_dltensor(tensor: Tensor, reqs: requirements.Requirements) -> Tensor:
    if tensor.dtype.padded:
        raise DTypeError(f"a DLTensor cannot say that {tensor.dtype} is padded; view it as uint8")
    backend_for(tensor.device.type).order(tensor, reqs.options.stream)
    return tensor


def order_for_table(tensor: Tensor) -> None:
    backend_for(tensor.device.type).order(tensor, None)


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    if tensor.device.type not in (CUDA, CUDA_MANAGED):
        raise AttributeError(f"a tensor on {tensor.device} has no __cuda_array_interface__")
    with loading():
        from dlpack_bridge.devices._cuda_interface import export_cuda_interface
    return export_cuda_interface(requirements.AS_IT_IS.import_source(tensor))


def as_array(tensor: Tensor, dtype: Any, copy: bool | None) -> Any:
    """`Tensor.__array__`, which owes a NumPy array whatever adapter is registered."""
    if not tensor._on_host:
        raise DeviceError(
            f"a NumPy array needs host memory, but the tensor is on {tensor.device}; "
            'copy it with convert(tensor, "numpy", device="cpu")'
        )
    array = _requirements_for_ndarray(requirements.check_copy_argument(copy)).convert(tensor)
    if dtype is None or array.dtype == dtype:
        return array
    reason = f"the tensor is {tensor.dtype}, and {dtype} was asked for"
    if copy is False:
        raise copy_required([reason])
    array = array.astype(dtype)
    note_copy(array.nbytes, reason)
    return array


@functools.cache
def _requirements_for_ndarray(copy: bool | None) -> requirements.Requirements:
    return targets.for_target(BUILT_IN["numpy"], Options(copy=copy))
