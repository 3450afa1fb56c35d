"""Train an Equinox model, with batch norm and dropout, as a torch.nn.Module."""

import equinox as eqx
import jax
import jax.numpy as jnp
import torch

import dlpack_bridge as db

STEPS, RATE = 101, 0.2


class Classifier(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    last: eqx.nn.Linear

    def __init__(self, key):
        one, two = jax.random.split(key)
        self.first, self.last = eqx.nn.Linear(2, 32, key=one), eqx.nn.Linear(32, 4, key=two)
        self.norm, self.dropout = eqx.nn.BatchNorm(32, "batch", mode="batch"), eqx.nn.Dropout(0.1)

    def __call__(self, point, state, key):
        hidden, state = self.norm(self.first(point), state)
        return self.last(self.dropout(jax.nn.relu(hidden), key=key)), state


def loss_of(model, state, key, points, labels):
    over_batch = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")
    logits, state = over_batch(points, state, jax.random.split(key, len(points)))
    return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean(), state


class InTorch(torch.nn.Module):
    def __init__(self, model, state):
        super().__init__()
        arrays, rest = eqx.partition(model, eqx.is_inexact_array)
        weights, treedef = jax.tree.flatten(arrays)
        self.weights = torch.nn.ParameterList(db.convert_tree(weights, "torch"))
        self.state = state
        loss = jax.jit(lambda w, *others: loss_of(eqx.combine(treedef.unflatten(w), rest), *others))
        self.loss = db.wrap(loss, "jax", narrow=True)

    def forward(self, key, points, labels):
        loss, state = self.loss([*self.weights], self.state, key, points, labels)
        self.state = db.convert_tree(state, "torch", detach=True)
        return loss


model, state = eqx.nn.make_with_state(Classifier)(jax.random.key(0))
keys = jax.random.split(jax.random.key(1), STEPS)
torch.manual_seed(0)
points = torch.randn(256, 2)
labels = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)  # the quadrant


def losses_in_torch():
    module = InTorch(model, state)
    optimiser = torch.optim.SGD(module.parameters(), lr=RATE)
    for key in keys:
        loss = module(key, points, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def losses_in_jax(model=model, state=state):
    """The same training, to compare with."""
    batch = db.convert_tree((points, labels), "jax", narrow=True)
    with_slopes = eqx.filter_jit(eqx.filter_value_and_grad(loss_of, has_aux=True))
    for key in keys:
        (loss, state), slopes = with_slopes(model, state, key, *batch)
        model = eqx.apply_updates(model, jax.tree.map(lambda slope: -RATE * slope, slopes))
        yield float(loss)


if __name__ == "__main__":
    bridged, alone = [*losses_in_torch()], [*losses_in_jax()]
    print("step  in PyTorch  JAX alone")
    for step in range(0, STEPS, 20):
        print(f"{step:4} {bridged[step]:11.6f} {alone[step]:10.6f}")
