"""Fit the parameters of a PyTorch module under jax.jit(jax.grad(...))."""

import jax
import jax.numpy as jnp
import torch

import dlpack_bridge as db

STEPS, RATE = 201, 0.1

torch.manual_seed(0)
module = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
inputs = torch.linspace(-2, 2, 64)[:, None]
targets = torch.sin(2 * inputs)


def losses_in_jax():
    apply = db.wrap(lambda weights, x: torch.func.functional_call(module, weights, x), "torch")
    weights, x, y = db.convert_tree((module.state_dict(), inputs, targets), "jax")

    def loss(weights):
        return jnp.mean((apply(weights, x) - y) ** 2)

    measure, gradient = jax.jit(loss), jax.jit(jax.grad(loss))
    for _ in range(STEPS):
        yield float(measure(weights))
        weights = jax.tree.map(lambda w, slope: w - RATE * slope, weights, gradient(weights))


def losses_in_torch():
    """The same fit, to compare with."""
    optimiser = torch.optim.SGD(module.parameters(), lr=RATE)
    for _ in range(STEPS):
        loss = (module(inputs) - targets).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


if __name__ == "__main__":
    bridged, alone = [*losses_in_jax()], [*losses_in_torch()]
    print("step  under JAX  PyTorch alone")
    for step in range(0, STEPS, 25):
        print(f"{step:4} {bridged[step]:10.6f} {alone[step]:14.6f}")
