"""Call the extension with NumPy, PyTorch and JAX tensors, once it is installed."""

import blend
import jax.numpy as jnp
import numpy as np
import torch

import dlpack_bridge as db

for framework in np, torch, jnp:
    x = framework.asarray([[0.0, 2.0], [4.0, 6.0]])
    result = blend.blend(x, x.T, 0.5)
    assert type(result) is type(x)
    assert result.tolist() == [[0, 3], [3, 6]]
    print(f"{framework.__name__}: {result.tolist()} as {result.dtype}")

square = torch.ones(2, 2)
for out in jnp.ones((2, 2)), torch.ones(2).expand(2, 2), square.T:
    try:
        blend.blend_into(square, square, 0.5, out)
    except db.BridgeError as refusal:
        print(f"{type(refusal).__name__}: {refusal}")
    else:
        raise AssertionError("the kernel wrote where it must not")
