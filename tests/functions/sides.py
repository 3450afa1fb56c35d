"""PyTorch and JAX behind one set of names, so that a test can be written for both."""

import contextlib

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need

torch, jax = need("torch"), need("jax")
jnp = jax.numpy
VALUES = np.linspace(0.25, 1.5, 6, dtype=np.float32).reshape(2, 3)


class Torch:
    name, xp, type = "torch", torch, torch.Tensor
    grad, vmap, jacrev = map(staticmethod, (torch.func.grad, torch.vmap, torch.func.jacrev))
    jvp, jacfwd = staticmethod(torch.func.jvp), staticmethod(torch.func.jacfwd)
    hessian = staticmethod(torch.func.hessian)

    def array(self, values, dtype=None):
        x = torch.tensor(np.asarray(values))
        return x.to(getattr(torch, dtype)) if dtype else x

    def read(self, x):
        x = x.detach().resolve_conj()
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy()


class Autograd(Torch):
    def grad(self, function):
        def gradient(x, *rest, **keywords):
            leaves, structure = jax.tree.flatten(x)
            is_inner = any(leaf.requires_grad for leaf in leaves)
            leaves = [leaf if is_inner else leaf.detach().requires_grad_() for leaf in leaves]
            y = function(structure.unflatten(leaves), *rest, **keywords)
            found = torch.autograd.grad(y, leaves, create_graph=is_inner, materialize_grads=True)
            return structure.unflatten(found)

        return gradient


class Jax:
    name, xp, type = "jax", jnp, jax.Array
    grad, vmap, jacrev = map(staticmethod, (jax.grad, jax.vmap, jax.jacrev))
    jvp, jacfwd, hessian = map(staticmethod, (jax.jvp, jax.jacfwd, jax.hessian))

    def array(self, values, dtype=None):
        return jnp.asarray(values, dtype)

    def read(self, x):
        return np.asarray(x.astype("float32") if x.dtype == jnp.bfloat16 else x)


class Jit(Jax):
    def grad(self, function):
        return lambda x, *rest, **keywords: jax.jit(
            lambda x: jax.grad(function)(x, *rest, **keywords)
        )(x)


class GradOfJit(Jax):
    def grad(self, function):
        return lambda x, *rest, **keywords: jax.grad(
            jax.jit(lambda x: function(x, *rest, **keywords))
        )(x)


class Way:
    """A caller, and how it is given a function of the other framework."""

    def __init__(self, caller, jitted=False):
        self.caller, self.jitted = caller, jitted
        self.callee = Jax() if caller.name == "torch" else Torch()

    def wrap(self, function, **keywords):
        return db.wrap(jax.jit(function) if self.jitted else function, self.callee.name, **keywords)

    def pair(self, write, **keywords):
        """`write` makes the function for a namespace. Returns the wrapped and the native one."""
        return self.wrap(write(self.callee.xp), **keywords), write(self.caller.xp)

    def assert_same(self, found, expected, tolerance=1e-5):
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert isinstance(a, self.caller.type)
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            a, b = self.caller.read(a), self.caller.read(b)
            np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False)


WAYS = {
    "autograd": Way(Autograd()),
    "autograd of jitted": Way(Autograd(), jitted=True),
    "func": Way(Torch()),
    "func of jitted": Way(Torch(), jitted=True),
    "jax": Way(Jax()),
    "jit": Way(Jit()),
    "grad of jit": Way(GradOfJit()),
}


def ways(*names):
    names = names or WAYS
    return pytest.mark.parametrize("way", [WAYS[name] for name in names], ids=names)


@contextlib.contextmanager
def x64():
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)
