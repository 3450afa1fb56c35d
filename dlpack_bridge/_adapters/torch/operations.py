"""PyTorch's own operations, which keep a gradient or a trace. Loaded once PyTorch is.

`torch.compile` traces `meta_of` and `arranged`.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from dlpack_bridge._adapters.operations import Operations, Relayout, RequiredLayout, TensorMeta
from dlpack_bridge._adapters.torch.tracing import (
    is_abstract,
    is_jit_tracing,
    is_recorded,
    is_transformed,
    unhooked,
    unwrapped,
)
from dlpack_bridge._model import rounding
from dlpack_bridge._model.device import CPU_TYPE, CUDA, METAL, ONEAPI, ROCM, known_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DeviceError
from dlpack_bridge._model.patterns import completed_strides, undoing
from dlpack_bridge._native import Tensor

torch: Any = sys.modules["torch"]
_DEVICE_TYPES = {CUDA: "cuda", ROCM: "cuda", METAL: "mps", ONEAPI: "xpu"}


def _has_state(x: Any) -> bool:
    return bool(x.requires_grad or is_recorded(x) or is_abstract(x))


def meta_of(x: Any) -> TensorMeta:
    device = x.device
    known = f"cuda:{device.index}" if device.type == "cuda" and not torch.version.hip else None
    return TensorMeta(x.shape, x.dtype, "cpu" if device.type == "cpu" else known)


def _describe(x: Any) -> TensorMeta | None:
    is_strided = x.layout is torch.strided and not x.is_nested
    return meta_of(x) if is_strided and is_abstract(x) else None


def _has_strides(x: Any, strides: Any) -> bool:
    return all(
        needed is None or x.shape[axis] < 2 or x.stride(axis) == needed
        for axis, needed in enumerate(strides)
    )


def _permuted(x: Any, order: Any) -> Any:
    return x if list(order) == sorted(order) else x.permute(order)


def _complies(x: Any, wanted: RequiredLayout) -> bool:
    if wanted.dim_order is not None:
        return bool(_permuted(x, wanted.dim_order).is_contiguous())
    if wanted.strides is not None:
        return _has_strides(x, wanted.strides)
    return not wanted.dense or _has_strides(x, torch.empty_like(x).stride())


def arranged(x: Any, wanted: RequiredLayout, *, for_any_strides: bool = False) -> Any:
    """`for_any_strides` is for a trace that will also be run on inputs with other strides."""
    if wanted.copy is False:
        return x if _complies(x, wanted) else None
    # There is no address to test, but new memory is aligned.
    copies = wanted.copy or wanted.align > x.element_size()
    order = wanted.dim_order
    if not copies and not (for_any_strides and order is not None) and _complies(x, wanted):
        return x
    if order is not None:
        x = _permuted(x, order)
        x = x.clone(memory_format=torch.contiguous_format) if copies else x.contiguous()
        return _permuted(x, undoing(order))
    if wanted.strides is None:
        return x.clone()
    strides = completed_strides(x.shape, wanted.strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _keeping_gradient(x: Any) -> Any:
    """Even under `no_grad`, since the decorated function may turn grad mode on again."""
    is_cut = x.requires_grad and not torch.is_grad_enabled()
    return torch.enable_grad() if is_cut else contextlib.nullcontext()


def _like(x: Any, result: Any) -> Any:
    """`result` with the class and the attributes of `x`."""
    if result is None or result is x:
        return result
    if type(result) is torch.Tensor and type(x) is not torch.Tensor:
        result = result.as_subclass(type(x))
    for name, value in vars(x).items():
        vars(result).setdefault(name, value)
    return result


def _arrange(x: Any, wanted: RequiredLayout) -> Any:
    with _keeping_gradient(x):
        return _like(x, arranged(x, wanted, for_any_strides=is_jit_tracing()))


def _empty(x: Any, change: Relayout) -> Any:
    empty = x.new_empty_strided(x.shape, change.strides)
    if not change.align or empty.data_ptr() % change.align == 0:
        return empty
    flat = x.new_empty((empty.untyped_storage().nbytes() + change.align) // x.element_size())
    offset = -flat.data_ptr() % change.align // x.element_size()
    return flat.as_strided(x.shape, change.strides, offset)


def _relayout(x: Any, change: Relayout) -> Any:
    with unhooked(), _keeping_gradient(x):
        if min(change.strides, default=0) < 0:  # which torch does not have
            return x if change.is_view else change.make()
        if change.is_view:
            return _like(x, x.as_strided(x.shape, change.strides))
        if x.requires_grad or is_recorded(x):
            return _like(x, _empty(x, change).copy_(x))
        return _like(x, change.make())


def _own_device(device: object) -> Any:
    if (where := known_device(device)) is None:
        return device or "cpu"
    if where.type != CPU_TYPE and where.type not in _DEVICE_TYPES:
        raise DeviceError(f"torch cannot put a tensor on {where}")
    return "cpu" if where.type == CPU_TYPE else f"{_DEVICE_TYPES[where.type]}:{where.id}"


@contextlib.contextmanager
def _placing(device: object) -> Iterator[Any]:
    try:
        yield _own_device(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        if "allocate" in cause:
            raise MemoryError(cause) from error
        raise DeviceError(f"torch cannot put this tensor on {device}: {cause}") from error


def moved(x: Any, device: object) -> Any:
    with _placing(device) as own:
        return x.to(own)


def empty(meta: Tensor, device: object) -> Any:
    dtype = getattr(torch, str(meta.dtype))
    with _placing(device) as own:
        result = torch.empty_strided(meta.shape, meta.strides, dtype=dtype, device=own)
    return result.zero_() if dtype is torch.bool else result  # not every byte is a bool


def _nudged(x: Any, source: DType, target: DType) -> Any:
    if x.is_meta or not rounding.may_round_twice(source, target):
        return x
    if source == "uint32":  # which has no arithmetic
        x, source = x.long(), DType("int64")
    return rounding.nudged(x, source, target, torch.where, lambda x: x.detach())


def _values(x: Any) -> Any:
    while is_transformed(x):
        x = unwrapped(x)
    return torch.empty(0, dtype=x.dtype, device="cpu") if x.is_meta else x


OPERATIONS = Operations(
    has_state=_has_state,
    copy=lambda x: x.clone(),
    detach=lambda x: x.detach(),
    device_of=lambda x: x.device,
    move=moved,
    cast=lambda x, dtype: x.to(getattr(torch, str(dtype))),
    nudged=_nudged,
    values=_values,
    extremes=lambda x: torch.stack(torch.aminmax(x.detach())),
    relayout=_relayout,
    describe=_describe,
    arrange=_arrange,
)
