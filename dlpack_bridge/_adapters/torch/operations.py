"""PyTorch's own operations, which keep a gradient or a trace. Loaded once PyTorch is."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from dlpack_bridge._adapters.operations import Operations, Relayout, TensorMeta
from dlpack_bridge._adapters.target import Allocator
from dlpack_bridge._adapters.torch.devices import (
    PLACING_ERRORS,
    device_of,
    exported,
    is_on_other_device,
    moved,
    own_device,
)
from dlpack_bridge._adapters.torch.layouts import unstrided
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import (
    is_abstract,
    is_jit_tracing,
    is_recorded,
    is_transformed,
    unhooked,
    unwrapped,
)
from dlpack_bridge._adapters.worker import failure
from dlpack_bridge._model import rounding
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.patterns import undoing

torch: Any = sys.modules["torch"]
_TYPICAL_EXTENT = 64


def _has_state(x: Any) -> bool:
    if x.requires_grad or is_on_other_device(x):  # its back end may keep more than DLPack carries
        return True
    return bool(unstrided(x) or is_recorded(x) or is_abstract(x))


def _hint(symbol: Any) -> Any:
    """Unlike `int(symbol)`, this does not tie the trace to that value."""
    return symbol.node.hint


def _guess(symbol: Any) -> int:
    """A size that depends on data has no hint, so any one value for each variable must do."""
    expression = symbol.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _TYPICAL_EXTENT)))


def _describe(x: Any) -> TensorMeta | None:
    if x.layout is not torch.strided or x.is_nested:
        return None
    if not is_abstract(x):
        if is_on_other_device(x) and exported(x) is None:
            return TensorMeta(x.shape, x.dtype, str(device_of(x)), (), x.stride(), _hint)
        return None
    device = str(x.device) if x.is_cpu or (x.is_cuda and not torch.version.hip) else None
    has_hints = all(isinstance(n, int) or _hint(n) is not None for n in (*x.shape, *x.stride()))
    return TensorMeta(x.shape, x.dtype, device, (), x.stride(), _hint if has_hints else _guess)


def raw_bytes(x: Any) -> Any:
    """Its values in row-major order, as a flat tensor of bytes."""
    return x.detach().resolve_conj().resolve_neg().contiguous().reshape(-1).view(torch.uint8)


def _permuted(x: Any, order: Sequence[int]) -> Any:
    return x if list(order) == sorted(order) else x.permute(order)


def _cast(x: Any, dtype: DType, **keywords: object) -> Any:
    result = x.to(own := getattr(torch, str(dtype)), **keywords)
    if result.dtype is not own:
        raise TypeError(f"a {type(x).__name__} keeps its dtype when it is cast")
    return result


def _keeping_gradient(x: Any) -> Any:
    """Even under `no_grad`, since the decorated function may turn grad mode on again."""
    is_cut = x.requires_grad and not torch.is_grad_enabled()
    return torch.enable_grad() if is_cut else contextlib.nullcontext()


def _like(x: Any, result: Any) -> Any:
    """`result` with the class and the attributes of `x`."""
    if type(result) is torch.Tensor and type(x) is not torch.Tensor:
        result = result.as_subclass(type(x))
    for name, value in vars(x).items():
        vars(result).setdefault(name, value)
    return result


def _arrange(x: Any, order: Sequence[int], dtype: DType | None = None, copy: bool = False) -> Any:
    row_major = torch.contiguous_format
    if dtype:
        return _permuted(_cast(_permuted(x, order), dtype, memory_format=row_major), undoing(order))
    with _keeping_gradient(x):
        permuted = _permuted(x, order)
        result = permuted.clone(memory_format=row_major) if copy else permuted.contiguous()
        if result is permuted and not is_jit_tracing():
            return x
        return _like(x, _permuted(result, undoing(order)))


def _empty(x: Any, change: Relayout) -> Any:
    empty = x.new_empty_strided(x.shape, change.strides)
    if not change.align or empty.data_ptr() % change.align == 0:
        return empty
    flat = x.new_empty((empty.untyped_storage().nbytes() + change.align) // x.element_size())
    offset = -flat.data_ptr() % change.align // x.element_size()
    return flat.as_strided(x.shape, change.strides, offset)


def _relayout(x: Any, change: Relayout) -> Any:
    with unhooked(), _keeping_gradient(x):
        if change.by_engine and min(change.strides, default=0) < 0:  # which torch does not have
            return x if change.is_view else change.by_engine()
        if change.is_view:
            return _like(x, x.as_strided(x.shape, change.strides))
        if x.requires_grad or is_recorded(x) or not (x.is_cpu and change.by_engine):
            return _like(x, _empty(x, change).copy_(x))
        return _like(x, change.by_engine())


def allocator(kind: DType, device: object) -> Allocator:
    dtype, own, make = getattr(torch, str(kind)), own_device(device), torch.empty_strided

    def allocate(shape: Sequence[int], strides: Sequence[int]) -> Any:
        try:
            result = make(shape, strides, dtype=dtype, device=own)
        except PLACING_ERRORS as error:
            raise failure("torch", device, error) from error
        return result.zero_() if dtype is torch.bool else result  # not every byte is a bool

    return allocate


def bare_allocator(kind: DType, device: object) -> Allocator:
    """On the host it skips the dispatcher, as the code that Inductor writes does."""
    dtype, make = getattr(torch, str(kind)), Private.empty_on_host
    if not make or own_device(device).type != "cpu" or dtype is torch.bool:
        return allocator(kind, device)
    return lambda shape, strides: make(shape, strides, dtype)


def _nudged(x: Any, source: DType, target: DType) -> Any:
    if x.is_meta or not rounding.may_round_twice(source, target):
        return x
    if source == "uint32":  # which has no arithmetic
        x, source = x.long(), DType("int64")
    return rounding.nudged(x, source, target, torch.where, lambda x: x.detach())


def _extremes(x: Any) -> Any:
    x = x.detach()
    if x.is_floating_point() and x.element_size() == 1:  # it has no reductions for these
        x = x.float()
    elif x.dtype in (torch.uint16, torch.uint32):
        x = x.long()
    return torch.stack(torch.aminmax(x))


def _values(x: Any) -> Any:
    while is_transformed(x):
        x = unwrapped(x)
    return torch.empty(0, dtype=x.dtype, device="cpu") if x.is_meta else x


OPERATIONS = Operations(
    has_state=_has_state,
    unstrided=unstrided,
    copy=lambda x: x.clone(),
    detach=lambda x: x.detach(),
    device_of=lambda x: x.device,
    move=moved,
    cast=_cast,
    nudged=_nudged,
    values=_values,
    extremes=_extremes,
    where=torch.where,
    relayout=_relayout,
    describe=_describe,
    arrange=_arrange,
)
