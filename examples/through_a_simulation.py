"""Train a PyTorch network to throw a ball at a target, through a flight that JAX simulates."""

import jax
import jax.numpy as jnp
import torch

import dlpack_bridge as db

STEPS, SECONDS, DRAG, GRAVITY = 20, 0.05, 0.1, 9.81


@jax.jit
def flight_in_jax(velocity):
    """Where each ball is after one second."""

    def step(state, _):
        position, velocity = state
        speed = jnp.linalg.norm(velocity, axis=1, keepdims=True)
        velocity -= SECONDS * (DRAG * speed * velocity + jnp.array([0, GRAVITY]))
        return (position + SECONDS * velocity, velocity), None

    return jax.lax.scan(step, (jnp.zeros_like(velocity), velocity), length=STEPS)[0][0]


def flight_in_torch(velocity):
    """The same flight, to compare with."""
    position = torch.zeros_like(velocity)
    for _ in range(STEPS):
        speed = velocity.norm(dim=1, keepdim=True)
        velocity = velocity - SECONDS * (DRAG * speed * velocity + torch.tensor([0, GRAVITY]))
        position = position + SECONDS * velocity
    return position


def losses(flight):
    torch.manual_seed(0)
    targets = 1 + 2 * torch.rand(64, 2)
    thrower = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
    optimiser = torch.optim.SGD(thrower.parameters(), lr=0.05)
    for _ in range(201):
        loss = (flight(thrower(targets)) - targets).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


if __name__ == "__main__":
    bridged, alone = [*losses(db.wrap(flight_in_jax, "jax"))], [*losses(flight_in_torch)]
    print("step  through JAX  PyTorch alone")
    for step in range(0, len(alone), 25):
        print(f"{step:4} {bridged[step]:12.6f} {alone[step]:14.6f}")
