"""Plain formulas for the fused operators whose higher derivatives PyTorch lacks or gets wrong.

The gradients of attention and the hard sigmoid have no derivative. Those of the norms take a saved
statistic for a constant, which spoils the second derivative of weight norm and the third of the
others. Forward mode takes one more backward pass than its order, so it would meet these early.
Loaded once PyTorch is.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._wrap.callee import Tensors

torch: Any = sys.modules["torch"]

# From a reader of what a node has saved, to the node's inputs and the function of them.
Formula: TypeAlias = Callable[[Callable[[str], Any]], tuple[Tensors, Callable[..., Any]] | None]


def _attention(saved: Callable[[str], Any]) -> Any:
    def function(q: Any, k: Any, v: Any) -> Any:
        keywords = {"is_causal": saved("is_causal"), "scale": saved("scale")}
        is_grouped = q.shape[1] != k.shape[1]
        mask = saved("attn_mask")
        return Private.plain_attention(q, k, v, mask, enable_gqa=is_grouped, **keywords)[0]

    return [*map(saved, ("query", "key", "value"))], function


def _weight_norm(saved: Callable[[str], Any]) -> Any:
    axis = saved("dim")
    return (saved("v"), saved("g")), lambda v, g: v * g / torch.norm_except_dim(v, 2, axis)


def _normalised(x: Any, weight: Any, axes: Any, inverse_deviation: Any) -> Any:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = x - x.mean(axes, keepdim=True)
    variance = centred.square().mean(axes, keepdim=True)
    # Layer norm does not save its epsilon.
    epsilon = (inverse_deviation.reshape(variance.shape) ** -2 - variance).detach()
    return centred * (variance + epsilon).rsqrt() * (1 if weight is None else weight)


def _layer_norm(saved: Callable[[str], Any]) -> Any:
    axes = [*range(-len(saved("normalized_shape")), 0)]
    inputs = saved("input"), saved("weight")
    return inputs, lambda x, weight: _normalised(x, weight, axes, saved("result2"))


def _batch_norm(saved: Callable[[str], Any]) -> Any:
    def function(x: Any, weight: Any) -> Any:
        weight = None if weight is None else weight.reshape(-1, *[1] * (x.ndim - 2))
        return _normalised(x, weight, [0, *range(2, x.ndim)], saved("result2"))

    return ((saved("input"), saved("weight")), function) if saved("training") else None


def _hard_sigmoid(saved: Callable[[str], Any]) -> Any:
    return [saved("self")], lambda x: torch.nn.functional.relu6(x + 3) / 6


_FORMULAS: dict[str, Formula] = {
    "HardsigmoidBackward0": _hard_sigmoid,
    "ScaledDotProductFlashAttentionForCpuBackward0": _attention,
    "WeightNormInterfaceBackward0": _weight_norm,
    "NativeLayerNormBackward0": _layer_norm,
    "NativeBatchNormBackward0": _batch_norm,
    "CudnnBatchNormBackward0": _batch_norm,
}


def hook_for(node: Any) -> Callable[[Tensors, Tensors], Any] | None:
    """A hook that replaces the gradients that the node gives by those of its formula."""
    if (formula := _FORMULAS.get(node.name())) is None:
        return None

    def hook(gradients: Tensors, cotangents: Tensors) -> Any:
        found = formula(lambda name: Private.read(node, Private.saved + name))
        if found is None or cotangents[0] is None:
            return None
        inputs, function = found
        # The views keep the inputs apart, if one was computed from another.
        inputs = [x if x is None else x.view_as(x) for x in inputs]
        needed = [at for at in range(len(inputs)) if gradients[at] is not None]
        if not needed:
            return None
        result = function(*inputs)
        new = torch.autograd.grad(
            result, [inputs[at] for at in needed], cotangents[0].to(result), create_graph=True
        )
        return tuple((dict(enumerate(gradients)) | dict(zip(needed, new, strict=True))).values())

    return hook
