"""Train a PyTorch network, with batch norm and dropout, under jax.jit."""

import copy

import jax
import torch

import dlpack_bridge as db

STEPS, RATE = 101, 0.2

torch.manual_seed(0)
nn = torch.nn
network = nn.Sequential(
    nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4)
)
points = torch.randn(256, 2)
labels = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)  # the quadrant
keys = jax.random.split(jax.random.key(0), STEPS)


def losses_in_jax():
    def loss_of(weights, state, points, labels):
        """Batch norm updates its copy of the state, which comes back as a result."""
        logits = torch.func.functional_call(network, (weights, state), points)
        return nn.functional.cross_entropy(logits, labels.long()), state

    wrapped = db.wrap(loss_of, "torch")

    @jax.jit
    def step(key, weights, state, *batch):
        with_slopes = jax.value_and_grad(wrapped.with_key(key), has_aux=True)
        (loss, state), slopes = with_slopes(weights, state, *batch)
        return loss, jax.tree.map(lambda w, slope: w - RATE * slope, weights, slopes), state

    start = dict(network.named_parameters()), dict(network.named_buffers()), points, labels
    weights, state, *batch = db.convert_tree(start, "jax", detach=True, narrow=True)
    for key in keys:
        loss, weights, state = step(key, weights, state, *batch)
        yield float(loss)


def losses_in_torch():
    """The same training, to compare with. The keys only give it the same dropout masks."""
    twin = copy.deepcopy(network)
    optimiser = torch.optim.SGD(twin.parameters(), lr=RATE)
    for key in keys:
        mask = db.wrap(twin[3], "torch").with_key(key)(torch.ones(len(points), 32))
        loss = nn.functional.cross_entropy(twin[4](twin[:3](points) * mask), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


if __name__ == "__main__":
    bridged, alone = [*losses_in_jax()], [*losses_in_torch()]
    print("step  under JAX  PyTorch alone")
    for step in range(0, STEPS, 20):
        print(f"{step:4} {bridged[step]:10.6f} {alone[step]:14.6f}")
