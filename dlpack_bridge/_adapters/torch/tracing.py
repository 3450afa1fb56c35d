"""The autograd and tracing state of a PyTorch tensor. Loaded once PyTorch is."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from dlpack_bridge._adapters.source import GRADIENT, TRACE, StateCheck, TracingState
from dlpack_bridge._adapters.torch.private import Private

torch: Any = sys.modules["torch"]
_forward_ad = torch.autograd.forward_ad
_dispatch_variables = Private.dispatch_variables or {}
unhooked = torch.DisableTorchFunctionSubclass


def is_inexact(x: Any) -> bool:
    """Whether it could have a gradient."""
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def needs_gradient(tensors: Iterable[Any]) -> bool:
    return bool(torch.is_grad_enabled()) and any(x.requires_grad for x in tensors)


def hides_storage(x: Any) -> bool:
    """True of the wrappers that transforms make, and of lazy zeros. It is slow but public."""
    if x.layout is not torch.strided:
        return False
    try:
        x.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False


is_jit_tracing = Private.is_tracing or (lambda: Private.get_trace() is not None)
is_transformed = Private.is_transformed or hides_storage
is_transforming = Private.is_transforming or (lambda: Private.current_transform() is not None)
is_functional = Private.is_functional or hides_storage
unwrapped = Private.unwrapped or getattr(torch.func, "debug_unwrap", Private.unwrapped)


def untraced(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For our own work on a tensor, which `torch.jit.trace` would record or refuse."""

    def call(x: Any) -> Any:
        if not is_jit_tracing():
            return function(x)
        trace = Private.get_trace()
        Private.set_trace(None)
        try:
            return function(x)
        finally:
            Private.set_trace(trace)

    return call


@untraced
def _write_nothing(x: Any) -> None:
    """An in-place operation on an empty view raises the version that all views share."""
    with unhooked():
        if not x.is_inference():
            x.detach().as_strided((0,), (1,)).zero_()


def increment_version(x: Any) -> None:
    if Private.increment_version:
        Private.increment_version((x,))
    else:
        _write_nothing(x)


@untraced
def _has_tangent(x: Any) -> bool:
    if (is_enabled := Private.is_forward_grad_enabled) and not is_enabled():
        return False  # none shows then, and asking would fail under a dispatch mode
    with unhooked():  # PyTorch does not nest dual levels, so the only one is 0
        return x.layout is torch.strided and _forward_ad.unpack_dual(x, level=0).tangent is not None


def is_dual(x: Any) -> bool:
    level = getattr(_forward_ad, Private.dual_level, None)
    may_ask = not is_transformed(x) if level is None else level >= 0  # vmap would raise
    return may_ask and bool(_has_tangent(x))


def may_be_dual(tensors: Iterable[Any]) -> bool:
    level: int | None = getattr(_forward_ad, Private.dual_level, None)
    return any(map(is_dual, tensors)) if level is None else level >= 0


def fx_mode() -> Any:
    """The mode of the `make_fx` that is under way, or None."""
    if not _dispatch_variables.get(Private.in_dispatch_mode, True):
        return None
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies and proxies.get_proxy_mode()


def is_recorded(x: Any) -> bool:
    """Whether PyTorch would record an operation on it, other than by its plain autograd."""
    return bool(is_dual(x) or is_jit_tracing() or fx_mode())


def _is_in_custom_forward() -> bool:
    """Whether the `forward` of an autograd function is running, which a trace records as a whole.

    PyTorch turns forward gradients off only there and in inference mode.
    """
    return not (Private.is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def _is_traced(x: Any) -> bool:
    """Whether a trace will compute it anew. Any other tensor is a constant of that trace."""
    if mode := fx_mode():
        return bool(Private.has_proxy_slot(x, mode.tracer))
    if not is_jit_tracing() or _is_in_custom_forward():
        return False
    trace = Private.get_trace()
    try:
        return bool(Private.value_in_trace(x).node().kind() != "prim::Constant")
    except RuntimeError:  # the trace has not met it, and cannot take it in as a constant
        Private.set_trace(trace)  # the error has ended the trace
        return False


def _state_of(x: Any) -> int:
    return (GRADIENT if is_dual(x) else 0) | (TRACE if _is_traced(x) else 0)


def transform_names() -> set[str]:
    """Those of the transforms that are under way. It is empty if PyTorch does not tell."""
    stack = Private.transforms
    return {each.key().name for each in (stack and stack()) or ()}


def is_beside_transform(x: Any) -> bool:
    """Whether a transform is under way, and does not follow `x`."""
    if Private.current_transform:
        return Private.current_transform() is not None and not is_transformed(x)
    return bool(is_transformed(x.detach()) and not is_transformed(x))


def only_wraps(x: Any) -> bool:
    """Whether it is a subclass with no memory of its own. Its address is then its offset."""
    if type(x) is torch.Tensor or type(x).__dlpack__ is not torch.Tensor.__dlpack__:
        return False
    return bool(x.data_ptr() == x.storage_offset() * x.element_size() and x.numel())


def is_abstract(x: Any) -> bool:
    """Whether it has a shape and strides, but no memory that we could import."""
    if x.is_meta or is_transformed(x) or is_functional(x):
        return True
    if type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    if x.is_nested or x.layout is not torch.strided:
        return False
    return isinstance(x, (Private.FakeTensor, Private.FunctionalTensor)) or only_wraps(x)


def tracing_state(is_tracing: Callable[[], object]) -> TracingState:
    """A variable that is gone gives an unusual answer, so every import then asks `_state_of`."""
    checks = (
        StateCheck(vars(_forward_ad), -1, (Private.dual_level,)),
        StateCheck(is_tracing, False),
        StateCheck(_dispatch_variables, False, (Private.in_dispatch_mode,)),  # make_fx sets it
    )
    return TracingState(checks, _state_of, "tensor.detach()")
