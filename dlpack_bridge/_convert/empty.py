"""The plan of `empty`: fresh memory, in any framework. C remembers it for every shape."""

import operator
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.target import Allocator
from dlpack_bridge._convert import targets
from dlpack_bridge._convert.device_steps import Planner
from dlpack_bridge._convert.execute import execute
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.reasons import why_target_copies
from dlpack_bridge._convert.requirements import LOOKING, Requirements
from dlpack_bridge._model.casting import value_type
from dlpack_bridge._model.device import CPU_TYPE, Device, is_host
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DeviceError
from dlpack_bridge._model.layout import Layout, Order, parse_order
from dlpack_bridge._model.views import meta_tensor
from dlpack_bridge._native import Tensor


def plan_empty(
    to: object, dtype: object, order: Order, *, device: object = None, shared: object = False
) -> tuple[Requirements, Tensor, Allocator | None]:
    """The requirements, a meta tensor of the dtype, and the allocator unless that is the host's."""
    to = Tensor if to is None else to
    reqs = _native.requirements_of_convert(to, device=device, order=_dense_order(order))
    if reqs.options.variant:  # an Arrow array could not be filled
        reqs = targets.changed(reqs, variant=None)
    kind = DType("float32" if dtype is None else dtype)
    if reqs.target and kind.lanes == 1 and reqs.target.lacks(kind):
        kind = value_type(kind)
    if not isinstance(shared, bool):
        raise TypeError(f"shared must be True or False, not {shared!r}")
    if shared:
        return _in_shared_memory(reqs, kind), meta_tensor((), kind), None
    if reqs.here is None:
        return reqs, meta_tensor((), kind), _allocator(kind, reqs)
    on = cache(partial(_allocator, kind))
    return reqs, meta_tensor((), kind), lambda *layout: on(reqs.now())(*layout)  # type: ignore[misc]


def _in_shared_memory(reqs: Requirements, dtype: DType) -> Requirements:
    """The result must be that very memory, since writes to a copy would reach nobody."""
    target, where = reqs.target, reqs.options.device
    if where and where.type != CPU_TYPE:
        raise DeviceError(f'shared memory is on cpu, and not on {where}; pass device="cpu"')
    if target and (target.copies or dtype in target.fallback.copied):
        raise BridgeError(
            f"{why_target_copies(reqs, dtype)}, which would not be in shared memory; "
            "leave out like=, or pass the filled tensor to share"
        )
    return targets.changed(reqs, copy=False)


def _allocator(dtype: DType, reqs: Requirements) -> Allocator | None:
    target, where = reqs.target, reqs.options.device
    if target and target.allocator and not target.lacks(dtype):
        return target.allocator(dtype, reqs.options.given_device)
    if where and not is_host(where.type):
        return partial(_on_device, reqs, dtype, where)
    return None


def own_allocator(to: object, dtype: DType) -> Allocator | None:
    """That of the framework itself, on the device of `to`."""
    reqs = _native.requirements_of_convert(to)
    if not (target := reqs.target) or target.lacks(dtype):
        return None
    make = target.bare_allocator or target.allocator
    return make(dtype, reqs.options.given_device) if make else None


def _dense_order(order: Order) -> Order:
    parsed = parse_order(order)
    return "C" if parsed == "dense" else parsed  # type: ignore[return-value]


def _on_device(
    reqs: Requirements, dtype: DType, device: Device, shape: Sequence[int], strides: Sequence[int]
) -> Any:
    """None if the device cannot allocate, so that the memory is moved there from the host."""
    meta = meta_tensor(shape, dtype, strides=strides)
    plan(meta, reqs)  # which refuses what it must before anything is allocated
    work = Planner(reqs).allocate(meta, device, reqs.options)
    if work.job and work.job.gives_own_tensor(reqs):
        return work.job.own_tensor(reqs, meta)
    memory = work.run(reqs, meta)
    return None if memory is None else execute(memory, reqs)


def allocate(allocator: Allocator, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """As a hook, this is hidden from torch.compile, and so is all that it calls."""
    return allocator(shape, strides)


def extents(shape: Any) -> tuple[int, ...]:
    if isinstance(shape, Sequence):
        return tuple(shape)
    try:
        return (operator.index(shape),)
    except TypeError:
        if not hasattr(shape, "__iter__"):
            raise TypeError(f"a shape is an integer or a sequence of them, not {shape!r}") from None
        return tuple(shape)


def refuse_shape(shape: Any, order: Order, error: Exception) -> None:
    """Raises what a `Layout` says of them, unless `error` is to stand."""
    try:
        Layout.from_dim_order(extents(shape), _dense_order(order))
    except Exception as clearer:
        raise clearer from None


def dtype_of(like: Any) -> DType | None:
    if not isinstance(targets.like(like), targets.Like):
        return None
    description = _native.dispatch_entry(like).source.operations.describe(like)
    return DType(description.dtype) if description else LOOKING.import_source(like).dtype
