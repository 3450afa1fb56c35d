"""PyTorch's common layers, each beside the same layer written in JAX. Both map 4 values to 4."""

import warnings

import numpy as np

from tests.functions.sides import jax, jnp, torch

nn = torch.nn


def _recurrent(step):
    def in_jax(p, x):
        h = c = jnp.zeros(2)
        outputs = []
        for row in x.reshape(2, 2):
            given = p["weight_ih_l0"] @ row + p["bias_ih_l0"]
            h, c = step(given.reshape(-1, 2), p["weight_hh_l0"] @ h + p["bias_hh_l0"], h, c)
            outputs.append(h)
        return jnp.concatenate(outputs)

    return in_jax


def _lstm_step(given, own, h, c):
    i, f, g, o = given + own.reshape(-1, 2)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def _gru_step(given, own, h, c):
    own = own.reshape(-1, 2)
    r, z = jax.nn.sigmoid(given[:2] + own[:2])
    return (1 - z) * jnp.tanh(given[2] + r * own[2]) + z * h, c


def _attention(p, x):
    q, k, v = jnp.split(x.reshape(2, 2) @ p["in_proj_weight"].T + p["in_proj_bias"], 3, 1)
    mixed = jax.nn.softmax(q @ k.T / np.sqrt(2)) @ v
    return (mixed @ p["out_proj.weight"].T + p["out_proj.bias"]).ravel()


def _normalised(p, x):
    return ((x - x.mean()) / jnp.sqrt(x.var() + 1e-5) * p["weight"] + p["bias"]).ravel()


def _weight_norm(g, v):
    return lambda p, x: p[g] * p[v] / jnp.linalg.norm(p[v], axis=1, keepdims=True) @ x + p["bias"]


def _with_hooks():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return nn.utils.weight_norm(nn.Linear(4, 4))


def _plain(module, x):
    return module(x)


def _over_time(module, x):
    return module(x.reshape(1, 2, 2))[0].ravel()


def _attending(module, x):
    return module(*[x.reshape(1, 2, 2)] * 3, need_weights=False)[0].ravel()


_PARAMETRISED = "parametrizations.weight.original"
# How to make the module, how to call it, and the same in JAX from its state.
LAYERS = {
    "linear": (lambda: nn.Linear(4, 4), _plain, lambda p, x: p["weight"] @ x + p["bias"]),
    "layer norm": (lambda: nn.LayerNorm(4), _plain, _normalised),
    "convolution": (
        lambda: nn.Conv1d(1, 1, 3, padding=1),
        lambda module, x: module(x[None, None]).ravel(),
        lambda p, x: jnp.correlate(x, p["weight"].ravel(), "same") + p["bias"],
    ),
    "lstm": (lambda: nn.LSTM(2, 2, batch_first=True), _over_time, _recurrent(_lstm_step)),
    "gru": (lambda: nn.GRU(2, 2, batch_first=True), _over_time, _recurrent(_gru_step)),
    "attention": (lambda: nn.MultiheadAttention(2, 1, batch_first=True), _attending, _attention),
    "weight norm": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        _plain,
        _weight_norm(_PARAMETRISED + "0", _PARAMETRISED + "1"),
    ),
    "weight norm by hooks": (_with_hooks, _plain, _weight_norm("weight_g", "weight_v")),
    "batch norm": (
        lambda: nn.BatchNorm1d(1),
        lambda module, x: module(x[:, None]).ravel(),
        _normalised,
    ),
}


def state_in_jax(module):
    return {name: jnp.asarray(x.numpy().copy()) for name, x in module.state_dict().items()}


def functional(module, apply):
    """The module as a function of its state and its input."""

    def function(state, x):
        return apply(lambda *a, **k: torch.func.functional_call(module, state, a, k), x)

    return function


def square_with(gradient, decorate=lambda backward: backward):
    """A custom autograd function, whose backward pass is `gradient(x, cotangent)`."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        @decorate
        def backward(context, cotangent):
            return gradient(*context.saved_tensors, cotangent)

    return Square.apply
