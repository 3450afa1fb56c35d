"""`layer_norm(x, weight, bias, eps)` for NumPy, PyTorch and JAX, with its gradient."""

import dlpack_bridge as db
from layernorm import kernels

_ROWS, _VECTOR = db.Spec(shape=(..., "width")), db.Spec(shape=("width",))
_backward = db.wrap(
    kernels.layer_norm_backward, returns=lambda dy, x, weight, eps: (x, weight, weight)
)
layer_norm = db.wrap(
    kernels.layer_norm,
    inputs={"x": _ROWS, "weight": _VECTOR, "bias": _VECTOR},
    returns=lambda x, weight, bias, eps: x,
    batched=True,
    vjp=lambda dy, y, x, weight, bias, eps: (*_backward(dy, x, weight, eps), None),
)
