"""The autograd and tracing state of a PyTorch tensor. Loaded once PyTorch is."""

import sys
from collections.abc import Callable
from typing import Any

from dlpack_bridge._adapters.source import GRADIENT, TRACE, StateCheck, TracingState

torch: Any = sys.modules["torch"]
_forward_ad, _modes = torch.autograd.forward_ad, torch.utils._python_dispatch
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
unhooked = torch._C.DisableTorchFunctionSubclass


def _is_dual(x: Any) -> bool:
    if _forward_ad._current_level < 0 or x.layout is not torch.strided:
        return False
    with unhooked():
        return _forward_ad.unpack_dual(x).tangent is not None


def is_recorded(x: Any) -> bool:
    """Whether PyTorch would record an operation on it, other than by its plain autograd."""
    return bool(_is_dual(x) or torch._C._is_tracing() or is_making_fx())


def untraced(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For our own work on a tensor, which `torch.jit.trace` would record or refuse."""
    is_tracing = torch._C._is_tracing

    def call(x: Any) -> Any:
        if not is_tracing():
            return function(x)
        trace = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)
        try:
            return function(x)
        finally:
            torch._C._set_tracing_state(trace)

    return call


def _is_in_custom_forward() -> bool:
    """`torch.jit.trace` records such a call as a whole. Only it and inference turn this off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _is_traced(x: Any) -> bool:
    """Whether a trace will compute it anew. Any other tensor is a constant of that trace."""
    if is_making_fx():
        proxies = sys.modules["torch.fx.experimental.proxy_tensor"]
        return bool(proxies.has_proxy_slot(x, proxies.get_proxy_mode().tracer))
    trace = torch._C._get_tracing_state()
    if not trace or _is_in_custom_forward():
        return False
    try:
        return bool(torch._C._get_value_trace(x).node().kind() != "prim::Constant")
    except RuntimeError:  # the trace has not met it, and cannot take it in as a constant
        torch._C._set_tracing_state(trace)  # which that error has ended
        return False


def _state_of(x: Any) -> int:
    return (GRADIENT if _is_dual(x) else 0) | (TRACE if _is_traced(x) else 0)


def is_making_fx() -> bool:
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(_modes._is_in_torch_dispatch_mode and proxies and proxies.get_proxy_mode())


def is_beside_transform(x: Any) -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None and not is_transformed(x)


def outside_transforms() -> Any:
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def only_wraps(x: Any) -> bool:
    """Whether it is a subclass with no memory of its own. Its address is then its offset."""
    if type(x) is torch.Tensor or type(x).__dlpack__ is not torch.Tensor.__dlpack__:
        return False
    return bool(x.data_ptr() == x.storage_offset() * x.element_size() and x.numel())


def is_abstract(x: Any) -> bool:
    if x.is_meta or is_transformed(x) or torch._is_functional_tensor(x):
        return True
    if type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    if x.is_nested or x.layout is not torch.strided:
        return False
    functional = torch._subclasses.functional_tensor.FunctionalTensor
    return isinstance(x, torch._subclasses.FakeTensor | functional) or only_wraps(x)


TRACING = TracingState(
    (
        StateCheck(vars(_forward_ad), -1, ("_current_level",)),
        StateCheck(torch._C._is_tracing, False),
        StateCheck(vars(_modes), False, ("_is_in_torch_dispatch_mode",)),  # make_fx turns one on
    ),
    _state_of,
    "tensor.detach()",
)
