"""Train with the installed extension in PyTorch and in JAX, beside each one's own layer."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from layernorm import layer_norm

import dlpack_bridge as db

WIDTH, STEPS, RATE, EPS = 24, 30, 2.0, 1e-5
TOLERANCES = {"float32": 1e-4, "float64": 1e-10, "bfloat16": 0.05}
random = np.random.default_rng(0)
INPUTS = random.normal(size=(4, 16, 8))
TARGETS = np.tanh(INPUTS @ random.normal(size=(8, WIDTH))) * 2 + 1
START = random.normal(size=(8, WIDTH)), np.ones(WIDTH), np.zeros(WIDTH)


def loss_of(norm, parameters, inputs, targets):
    matrix, weight, bias = parameters
    return ((norm(inputs @ matrix, weight, bias, EPS) - targets) ** 2).mean()


def train_in_torch(norm, dtype):
    inputs, targets, *parameters = db.convert_tree(
        [INPUTS, TARGETS, *START], "torch", dtype=dtype, copy=True
    )
    optimiser, losses = torch.optim.SGD([x.requires_grad_() for x in parameters], RATE), []
    for _ in range(STEPS):
        optimiser.zero_grad()
        (loss := loss_of(norm, parameters, inputs, targets)).backward()
        optimiser.step()
        losses.append(loss.item())
    return losses, [x.detach() for x in parameters]


def train_in_jax(norm, dtype):
    inputs, targets, *parameters = db.convert_tree([INPUTS, TARGETS, *START], "jax", dtype=dtype)

    def step(parameters, _):
        loss, slopes = jax.value_and_grad(loss_of, 1)(norm, parameters, inputs, targets)
        return [x - RATE * slope for x, slope in zip(parameters, slopes, strict=True)], loss

    parameters, losses = jax.lax.scan(step, parameters, length=STEPS)
    return losses.tolist(), parameters


def norm_of_torch(x, weight, bias, eps):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps)


def norm_of_jax(x, weight, bias, eps):
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    return (jax.nn.standardize(wide, epsilon=eps) * weight + bias).astype(x.dtype)


jax.config.update("jax_enable_x64", True)
for name, train, own in (
    ("torch", train_in_torch, norm_of_torch),
    ("jax", train_in_jax, norm_of_jax),
):
    for dtype, tolerance in TOLERANCES.items():
        (losses, ours), (expected, theirs) = train(layer_norm, dtype), train(own, dtype)
        np.testing.assert_allclose(losses, expected, rtol=tolerance)
        db.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
        assert losses[-1] < losses[0] / 3
        print(
            f"{name}, {dtype}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, "
            f"and with its own layer to {expected[-1]:.3f}"
        )
