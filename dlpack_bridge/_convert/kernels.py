"""What an extension in C, C++ or Cython needs of its arguments, and where its results go."""

from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._convert import targets
from dlpack_bridge._convert.device_steps import Planner
from dlpack_bridge._convert.requirements import Requirements, make_options
from dlpack_bridge._model.contract import Contract
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DeviceError, LayoutError
from dlpack_bridge._model.layout import NAMED_ORDERS, check_non_overlapping, in_words
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.streams import UNKNOWN, Streams
from dlpack_bridge._model.views import meta_tensor
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._base import owner_of

_Dims = tuple[int, ...]
_ORDER_NAMES = {number: name for name, number in NAMED_ORDERS.items()}


def _decoded(pattern: _Dims | None, anything: int) -> list[Any] | None:
    marks = {anything: None, _native.DLB_ELLIPSIS: ...}
    return None if pattern is None else [marks.get(n, n) for n in pattern]


def for_kernel(
    order: int,
    dim_order: _Dims | None,
    shape: _Dims | None,
    strides: _Dims | None,
    dtypes: tuple[DType, ...],
    device: tuple[int, int],
    align: int,
    writable: bool,
) -> Requirements:
    """The arguments are the fields of a `dlb_contract`."""
    if order != _native.DLB_ORDER_ANY and (order not in _ORDER_NAMES or dim_order is not None):
        raise ValueError(f"a dlb_contract has a dlb_order or a dim_order, and found order {order}")
    device_type, device_id = device
    known = _native.device_info(device_type) if device_id == _native.DLB_ANY else None
    contract = Contract(
        _ORDER_NAMES.get(order, dim_order),  # type: ignore[arg-type]
        strides=_decoded(strides, _native.DLB_ANY_STRIDE),
        dtype=dtypes or None,
        shape=_decoded(shape, _native.DLB_ANY),
        device=None if not device_type else known[0] if known else device,
        align=align or None,
        writable=writable,
        reads_elements=True,
    )
    # The kernel is the consumer, and runs on the owner's stream, so no event is recorded.
    options = make_options(None, False if writable else None, None, UNKNOWN)
    # Compiled code relies on a bool being 0 or 1. What it writes is not read first.
    watched = 0 if writable else _native.MISMATCH_UNCLEAN_BOOLS
    return Requirements(options, contract=contract, watched=watched)


def copying(reqs: Requirements) -> Requirements:
    """For an input that partly overlaps an output."""
    if (found := reqs.cache.get("copying")) is None:
        options, watched = reqs.options._replace(copy=True), _native.MISMATCH_UNCLEAN_BOOLS
        found = reqs.cache["copying"] = Requirements(
            options, contract=reqs.contract, watched=watched
        )
    return found


def stream_for_kernel(tensor: Tensor, imported: Tensor, owner: Streams) -> tuple[int, Tensor]:
    """The current stream of the owner of `imported`, and it or its copy, which is ready there."""
    backend = backend_for(tensor.device.type)
    stream = backend.stream_of_owner(imported, owner)
    backend.order(tensor, stream)
    return stream or 0, backend.held_for(tensor, stream)


def caller_of(x: object, tensor: Tensor) -> object:
    """The `to` of `convert` that answers whoever passed `x`, and moves nothing to the host."""
    found = targets.like(x, tensor)
    if isinstance(found, targets.Like) and (tensor._on_host or isinstance(found.to, Adapter)):
        return found
    return "numpy" if tensor._on_host else Tensor


def empty_for_kernel(meta: Tensor, reqs: Requirements, answer: Requirements, stream: int) -> object:
    """For what C leaves to us: given strides, or a device. The framework's tensor, or a Tensor."""
    shape, dtype, strides = meta.shape, meta.dtype, reqs.copy_strides(meta)
    check_non_overlapping((shape, strides), "no fresh memory can have those strides")
    if meta._on_host:
        return _native.allocate(shape, strides, dtype, reqs.copy_alignment(meta))
    device = backend_for(meta.device.type).device_of_copy(meta.device)
    meta, target = meta_tensor(shape, dtype, strides=strides), answer.target
    if not meta.is_dense or min(strides, default=0) < 0:
        raise LayoutError(f"fresh memory on {device} is dense, unlike {in_words(meta.layout)}")
    if target and target.allocator and not target.lacks(dtype):
        return target.allocator(dtype, device)(shape, strides)
    try:
        work = Planner(answer).allocate(meta, device, Options(stream=stream or None))
    except DeviceError as error:
        raise DeviceError(
            f"cannot allocate on {device}; have the caller pass the output"
        ) from error
    return work.run(answer, meta)


def answer_from_device(tensor: Tensor, stream: int, answer: Requirements) -> Any:
    """The kernel has queued its work by now, and the caller's framework must wait for that."""
    backend = backend_for(tensor.device.type)
    return answer.convert(backend.adopt(tensor, stream or None, owner_of(tensor)))
