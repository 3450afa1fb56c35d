"""PyTorch as the caller: in-place changes, shared memory, and jitted functions."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.sides import VALUES, jax, jnp, torch, ways
from tests.support import aligned, need

EAGER = ways("autograd", "autograd of jitted")


def leaf(values=VALUES):
    return torch.tensor(values, requires_grad=True)


@EAGER
def test_an_input_that_is_changed_before_the_backward_pass(way):
    x = leaf() * 1
    y = way.wrap(lambda x: x * x)(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@EAGER
@pytest.mark.parametrize("size", [4, 2**16])
def test_a_result_may_be_changed_in_place(way, size):
    constant = jnp.ones(size)
    f = way.wrap(lambda x: (y := jnp.exp(x), y, x, constant))
    x = torch.from_numpy(aligned(np.zeros(size, "f"))).requires_grad_()
    results = f(x)
    for y in results:
        y.mul_(3)
    assert [y[0].item() for y in results] == [3, 3, 0, 3]
    (first,) = torch.autograd.grad(results[0].sum() + results[2].sum(), x, retain_graph=True)
    assert (first.min(), first.max(), x.max(), constant.max()) == (6, 6, 0, 1)
    (first,) = torch.autograd.grad(results[0].sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].unique().tolist() == [3]


@EAGER
def test_large_inputs_are_not_copied(way):
    x = torch.ones(2**24, requires_grad=True)
    f = way.wrap(lambda x: (x * x).sum())
    with db.track_copies() as copies:
        f(x).backward()
    large = [copy for copy in copies if copy.nbytes > 64]
    assert (len(large), x.grad.max()) == (0 if way.jitted else 1, 2)  # that is the gradient
    seen = []
    db.wrap(lambda x: seen.append(x.unsafe_buffer_pointer()), "jax")(x.detach())
    assert seen == [x.data_ptr()]


@EAGER
def test_a_second_backward_pass(way):
    x = leaf()
    y = way.wrap(lambda x: (x * x).sum())(x)
    y.backward(retain_graph=True)
    y.backward()
    assert torch.equal(x.grad, 4 * x)
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()


@EAGER
def test_the_backward_pass_frees_what_was_kept(way):
    f, x = way.wrap(lambda x: jnp.sin(x * 2).sum()), leaf(np.ones((7, 11), "f"))
    gc.collect()
    losses = [f(x) for _ in range(5)]
    alive = [sum(a.shape == (7, 11) for a in jax.live_arrays())]
    for loss in losses:
        loss.backward()
    gc.collect()
    alive.append(sum(a.shape == (7, 11) for a in jax.live_arrays()))
    assert (alive[0] >= 5, alive[1]) == (True, 0)


@EAGER
def test_modes_and_checkpoints(way):
    f, x = way.wrap(jnp.sin), leaf()
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert not f(x).requires_grad
    for is_reentrant in False, True:
        x.grad = None
        checkpoint = need("torch.utils.checkpoint").checkpoint
        checkpoint(lambda x: f(x * 2), x, use_reentrant=is_reentrant).sum().backward()
        way.assert_same(x.grad, 2 * torch.cos(2 * x))


@EAGER
def test_a_pullback_that_outlives_its_transform(way):
    x = torch.tensor(VALUES)
    _, pull = torch.func.vjp(way.wrap(jnp.sin), x)
    way.assert_same(pull(x)[0], x * torch.cos(x))


@EAGER
def test_batched_cotangents(way):
    x = leaf(VALUES[0])
    y = way.wrap(jnp.sin)(x)
    rows = torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0])(torch.eye(3))
    way.assert_same(rows, torch.diag(torch.cos(x)))
    with pytest.raises(db.BridgeError, match=r"is_grads_batched.*torch\.func"):
        torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)


def test_python_control_flow_on_values():
    f, x = db.wrap(lambda x: x**2 if x.sum() > 0 else -x, "jax"), leaf()
    (f(x).sum() + f(-x).sum()).backward()
    torch.testing.assert_close(x.grad, 2 * x + 1)


@EAGER
def test_what_simulations_use(way):
    odeint = need("jax.experimental.ode").odeint

    @jax.custom_vjp
    def doubled(x):
        return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1] * 2), (0, x))[1]

    doubled.defvjp(lambda x: (doubled(x), None), lambda _, gradient: (2 * gradient,))

    def simulate(rate):
        decayed = odeint(lambda y, t, rate: -rate * y, jnp.ones(3), jnp.arange(2.0), rate)[1]
        step = jax.checkpoint(lambda x, _: (doubled(jax.nn.relu(x)), None))
        return jax.lax.scan(step, decayed, length=2)[0].sum()

    rate = leaf(VALUES[0])
    way.wrap(simulate)(rate).backward()
    way.assert_same(rate.grad, -4 * torch.exp(-rate), 1e-4)


def test_a_jitted_function_is_traced_once_for_new_numbers_keys_and_nodes():
    @jax.tree_util.register_pytree_node_class
    @dataclasses.dataclass
    class State:
        x: object

        def tree_flatten(self):
            return (self.x,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    def step(key, state, shift, power):
        traces.append(power)
        return State(state.x**power * jax.random.uniform(key, state.x.shape) + shift)

    traces, x = [], leaf()
    f = db.wrap(jax.jit(step, static_argnums=3), "jax")
    for seed in range(4):
        x.grad, key, power = None, jax.random.key(seed), 1 + seed // 2
        y = f(key, State(x), seed / 2, power).x
        y.sum().backward()
        noise = torch.tensor(np.asarray(jax.random.uniform(key, x.shape)))
        torch.testing.assert_close(y, x**power * noise + seed / 2)
        torch.testing.assert_close(x.grad, power * x ** (power - 1) * noise)
    assert traces == [1, 2]


def test_a_jitted_function_whose_results_depend_on_the_shapes():
    f = db.wrap(jax.jit(lambda x: [*x]), "jax")
    assert [len(f(torch.ones(n, requires_grad=True))) for n in (2, 3, 2)] == [2, 3, 2]


def test_a_jitted_function_holds_none_of_the_callers_tensors():
    f, x = db.wrap(jax.jit(lambda tree: tree["x"] * 2), "jax"), leaf()
    f({"x": x}).sum().backward()
    gone = weakref.ref(x)
    del x
    gc.collect()
    assert gone() is None


def test_a_jitted_function_that_calls_back_for_random_numbers():
    dropout = db.wrap(torch.nn.Dropout(0.5), "torch")
    f = db.wrap(jax.jit(lambda key, x: dropout.with_key(key)(x)), "jax")
    key, x = jax.random.key(0), torch.ones(64, requires_grad=True)
    y = f(key, x)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert torch.equal(torch.func.grad(lambda x: f(key, x).sum())(x.detach()), y)


def test_a_donated_argument_stays_the_callers():
    f, x = db.wrap(jax.jit(lambda x: x + 1, donate_argnums=0), "jax"), torch.zeros(64)
    assert (f(x).min(), f(x).max(), x.max()) == (1, 1, 0)


def test_a_tensor_that_autograd_follows_is_not_written():
    def f(x):
        x *= 2
        return x

    wrapped, plain = db.wrap(f, "numpy"), torch.ones(2)
    assert wrapped(plain).tolist() == plain.tolist() == [2, 2]
    with pytest.raises(ValueError, match="read-only"):
        wrapped(torch.exp(leaf()))


def test_meta_tensors():
    y = db.wrap(lambda x: x.sum(0) > 0, "jax")(torch.empty(2, 3, device="meta"))
    assert (y.shape, y.dtype, y.is_meta) == ((3,), torch.bool, True)
