"""The object that `wrap` returns, in copies, pickles and classes."""

import copy
import functools
import pickle
import pickletools

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.sides import VALUES, jax, jnp, torch
from tests.support import run_child, since

X = torch.tensor(VALUES)
DUPLICATES = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)


@functools.partial(db.wrap, framework="numpy")
def decorated(x):
    return -x


def scaled(self, x):
    assert not isinstance(x, torch.Tensor)
    return x * 2


class Defined(torch.nn.Module):
    @functools.partial(db.wrap, framework="jax")
    def forward(self, x):
        return scaled(self, x)


class Patched(torch.nn.Module):
    pass


Patched.forward = db.wrap(scaled, "jax")


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1, bias=False).requires_grad_(False)
        self.of_layer, self.of_method = db.wrap(self.layer, "torch"), db.wrap(self.method, "torch")

    def method(self, x):
        return self.layer(x)


@DUPLICATES
@pytest.mark.parametrize("framework", ["jax", jnp, jnp.ones(1)], ids=["name", "module", "array"])
def test_a_duplicate_keeps_every_argument(duplicate, framework):
    inputs = db.Spec(shape=(2, 3))
    f = db.wrap(abs, framework, inputs=inputs, returns=torch.empty_like, narrow=True)
    f(X)  # which fills its caches
    g = duplicate(f)
    assert g(-X.double()).tolist() == VALUES.tolist()
    assert torch.equal(torch.compile(g, fullgraph=True, backend="eager")(-X), X)
    with pytest.raises(db.LayoutError, match="argument 'x'"):
        g(X.T)


@DUPLICATES
def test_a_duplicate_of_a_module_calls_its_own_layers(duplicate):
    original = Holder()
    twin = duplicate(original)
    original.layer.weight.fill_(1), twin.layer.weight.fill_(0)
    assert original.of_layer(VALUES).all()
    assert not twin.of_layer(VALUES).any()
    assert not twin.of_method(VALUES).any()
    assert duplicate(original.of_method)(VALUES).all()


def test_a_deep_copy_needs_nothing_to_be_picklable():
    f = db.wrap(jax.jit(lambda x: -x), jnp, device=jax.devices("cpu")[0])
    assert torch.equal(copy.deepcopy(f)(X), -X)


def test_a_pickle_names_nothing_private_and_opens_in_another_process():
    stream = pickle.dumps(db.wrap(np.negative, np, inputs=db.Spec("C")))
    words = {word for _, word, _ in pickletools.genops(stream) if isinstance(word, str)}
    assert {word for word in words if "dlpack_bridge" in word} == {"dlpack_bridge"}
    assert run_child(f"import pickle; print(pickle.loads({stream!r})(np.ones(1)))") == "[-1.]"


def test_one_that_took_its_functions_name_is_pickled_by_that_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert torch.equal(pickle.loads(pickle.dumps(Defined().forward))(X), 2 * X)


@pytest.mark.parametrize("model", [Defined, Patched])
def test_a_method_is_compiled_and_exported(model):
    assert torch.equal(model()(X), 2 * X)
    since("torch", 2, 9)  # `self` is an argument
    assert torch.equal(torch.compile(model(), fullgraph=True, backend="eager")(X), 2 * X)
    assert torch.equal(torch.export.export(model(), (X,), strict=False).module()(X), 2 * X)


def test_it_is_an_argument_of_another_under_the_compiler():
    since("torch", 2, 9)
    apply, inner = db.wrap(lambda f, x: f(x), "jax"), db.wrap(jnp.negative, "jax")
    run = torch.compile(lambda x: apply(inner, x), fullgraph=True, backend="eager")
    assert torch.equal(run(X), -X)


def test_a_decorator_around_it_is_not_lost_to_the_compiler():
    f = db.wrap(jnp.negative, "jax")
    outer = functools.wraps(f)(lambda x: f(x) + 1)
    assert torch.equal(torch.compile(outer, fullgraph=True, backend="eager")(X), 1 - X)
