"""A PyTorch function that JAX traces must be pure. Each refusal is followed by its cure."""

import dataclasses
import functools
import random
import threading

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.layers import LAYERS, functional, state_in_jax
from tests.functions.sides import VALUES, jax, jnp, torch
from tests.support import need, run_child, since

X, nn = jnp.asarray(VALUES), torch.nn
RETURNS = pytest.mark.parametrize("returns", [None, lambda x: x], ids=["traced", "declared"])


def run(function, *arguments):
    return jax.block_until_ready(jax.jit(function)(*arguments))


def gradient(f):
    return jax.grad(lambda x: (f(x) ** 2).sum())


def assert_real(*tensors):
    assert {type(x) for x in tensors} <= {torch.Tensor, nn.Parameter}


TABLES = {
    "arange": lambda x: torch.arange(3.0, device=x.device).to(x.dtype),
    "type_as": lambda x: torch.arange(3).type_as(x),
    "new_ones": lambda x: x.new_ones(3).cumsum(0) - 1,
    "zeros_like": lambda x: torch.zeros_like(x[0]).add_(torch.tensor([0, 1, 2])),
    "numpy": lambda x: torch.from_numpy(np.arange(3, dtype="f")),
}


@RETURNS
@pytest.mark.parametrize("name", TABLES)
def test_a_table_that_is_built_on_the_first_call(name, returns):
    class Positions(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                assert x.isfinite().ndim == 2  # a check that later runs lack
                self.table = TABLES[name](x)
            return x * self.table

    module = Positions()
    found = run(gradient(db.wrap(module, "torch", returns=returns)), X)
    np.testing.assert_allclose(found, 2 * VALUES * [0, 1, 4], 1e-6)
    assert_real(module.table)
    assert module(torch.ones(1, 3)).tolist() == [[0, 1, 2]]


def test_a_cache_of_the_standard_library():
    table = functools.cache(lambda count: torch.arange(float(count)))
    f = db.wrap(lambda x: x + table(x.shape[-1]), "torch")
    np.testing.assert_array_equal(run(f, X), VALUES + [0, 1, 2])  # noqa: RUF005
    assert_real(table(3))


@RETURNS
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("counts", [True, False])
def test_batch_norm_in_training(returns, mode, counts):
    module = nn.BatchNorm1d(3)
    if not counts:  # only the operator whose schema hides its writes is left
        module.num_batches_tracked = None
    with pytest.raises(Exception, match=r"not its argument.*functional_call, and return it"):
        run(db.wrap(mode()(module.forward), "torch", returns=returns), X)
    assert module.running_mean.tolist() == [0, 0, 0]
    assert not module.num_batches_tracked


def test_batch_norm_with_its_state_passed_in_and_returned():
    module, oracle = nn.BatchNorm1d(3), nn.BatchNorm1d(3)

    def f(state, x):
        return torch.func.functional_call(module, state, x).square().sum(), state

    step = jax.jit(jax.grad(db.wrap(f, "torch"), 1, has_aux=True))
    state = state_in_jax(module)
    for _ in range(3):
        _, state = step(state, X)
        oracle(torch.tensor(VALUES))
    for name, x in oracle.state_dict().items():
        np.testing.assert_allclose(state[name], x, 1e-6)
    assert module.num_batches_tracked == 0


def test_plain_grad_runs_it_once_with_its_side_effects():
    module = nn.BatchNorm1d(3)
    f = db.wrap(lambda x: module(nn.functional.dropout(x)), "torch")
    for count, call in enumerate([f, gradient(f), jax.jacfwd(f), jax.jacrev(f)], 1):
        call(X)
        assert module.num_batches_tracked == count


WRITES = {
    "a view": lambda kept, x: kept[0].zero_(),
    "data": lambda kept, x: kept.data.mul_(2),
    "out": lambda kept, x: torch.add(x, 1, out=kept),
    "an item": lambda kept, x: kept.__setitem__(0, x[0]),
    "a list": lambda kept, x: torch._foreach_add_([x, kept], 1),
    "its shape": lambda kept, x: kept.t_(),
    "a renormalised embedding": lambda kept, x: nn.functional.embedding(
        torch.tensor([0]), kept, max_norm=0.1
    ),
}


@RETURNS
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_refused_before_it_is_made(name, returns):
    kept = torch.ones(2, 3)
    with pytest.raises(Exception, match="not its argument"):
        run(db.wrap(lambda x: (WRITES[name](kept, x), x)[1], "torch", returns=returns), X)
    assert kept.tolist() == [[1] * 3] * 2


def test_it_may_write_its_arguments_and_what_it_made():
    def f(x, other):
        buffer = torch.zeros(2, 3)
        buffer[0] = x.mul_(2)[1]
        return buffer.add_(other.add_(1))

    constant = torch.zeros(3)
    step = jax.jit(lambda x: db.wrap(f, "torch")(x, constant))
    for _ in range(2):
        np.testing.assert_array_equal(step(X), [2 * VALUES[1] + 1, [1, 1, 1]])
    assert not constant.any()


def test_a_write_to_an_argument_that_was_promised_against():
    with pytest.raises(db.BridgeError, match="drop assume_no_writes"):
        run(db.wrap(lambda x: x.zero_(), "torch", assume_no_writes=True), X)
    assert not run(db.wrap(lambda x: x.zero_(), "torch"), X).any()


def test_a_function_that_calls_backward():
    module = nn.Linear(3, 1)
    with pytest.raises(db.BridgeError, match=r"use torch\.autograd\.grad"):
        run(db.wrap(lambda x: module(x).sum().backward(), "torch"), X)
    assert module.weight.grad is module.bias.grad is None
    cured = db.wrap(lambda x: torch.autograd.grad(module(x).sum(), module.weight)[0], "torch")
    np.testing.assert_allclose(run(cured, X)[0], VALUES.sum(0), 1e-6)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    f = db.wrap(nn.Hardsigmoid(), "torch")
    with mode():
        found = gradient(f)(X), run(gradient(f), X), run(lambda x: jax.jvp(f, (x,), (x,))[1], X)
    np.testing.assert_allclose(found, [(VALUES + 3) / 18] * 2 + [VALUES / 6], 1e-5)


def test_a_run_that_is_kept_serves_only_its_own_gradient():
    runs = []
    cube = db.wrap(lambda x, n: runs.append(0) or x**3 * n.add_(1), "torch", returns=lambda x, n: x)
    f, n, ones = jax.jit(cube), jnp.ones(()), jnp.ones_like(X)
    for _ in range(3):
        pulls = [jax.vjp(lambda x: f(x, n), x)[1] for x in (X, 2 * X)]
        for pull, factor in zip([*pulls, pulls[1]], (6, 24, 24), strict=True):
            np.testing.assert_allclose(pull(ones)[0], factor * VALUES**2, 1e-5)
    step = jax.jit(jax.grad(lambda x: cube(x, n).sum()))
    counts = [(step(X).block_until_ready(), len(runs))[1] for _ in range(3)]
    assert counts[2] - counts[1] == 1


def test_a_write_in_the_backward_pass():
    total = torch.zeros(2, 3)

    def f(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(lambda cotangent: total.add_(cotangent))
        return y

    with pytest.raises(Exception, match="not its argument"):
        run(gradient(db.wrap(f, "torch")), X)
    assert not total.any()


@pytest.mark.parametrize("way", ["extended", "returned", "by another function"])
def test_a_cache_of_earlier_inputs(way):
    kept = [torch.ones(1, 3)]

    def extended(x):
        kept[0] = torch.cat([kept[0], x])
        return kept[0].sum(0)

    def swapped(x):
        kept[0], earlier = x[:1] * 2, kept[0]
        return earlier

    functions = {"extended": extended, "returned": swapped}
    if way not in functions:
        run(db.wrap(lambda x: kept.insert(0, x.sin()) or x, "torch"), X)
    with pytest.raises(db.BridgeError, match=r"earlier run.*as an argument, and return it"):
        run(db.wrap(functions.get(way, lambda x: x + kept[0]), "torch"), X)
    assert_real(*kept)
    if way == "extended":
        assert kept[0][0].tolist() == [1, 1, 1]  # what it held is not lost
    step = jax.jit(db.wrap(lambda cache, x: torch.cat([cache, x]), "torch"))
    assert step(step(X[:0], X), X).shape == (4, 3)


def test_a_tensor_may_be_kept_for_a_look():
    module, seen = nn.Linear(3, 2), {}
    module.register_forward_hook(lambda _, inputs, y: seen.update(y=y))
    jax.eval_shape(db.wrap(module, "torch"), X)
    assert_real(seen["y"])
    y = run(db.wrap(module, "torch"), X)
    assert seen["y"].tolist() == y.tolist()


def test_no_fake_tensor_stays_after_an_error():
    kept = []
    f = db.wrap(lambda x: kept.append(torch.linalg.cholesky(x @ x.T)) or x.sum().item(), "torch")
    with pytest.raises(db.BridgeError, match="returns="):
        run(f, X)
    assert_real(*kept)
    assert kept[0].shape == (2, 2)


def test_a_result_that_hides_tensors():
    class Cache:
        def __init__(self, k):
            self.layers = [{"k": k}]

    @dataclasses.dataclass
    class Visible:
        k: object

    with pytest.raises(db.BridgeError, match=r"returned a Cache.*in a dict or a dataclass"):
        run(lambda x: db.wrap(lambda x: (x, Cache(x * 2)), "torch")(x)[0], X)
    assert run(lambda x: db.wrap(lambda x: Visible(x * 2), "torch")(x).k, X)[0, 0] == 0.5


def test_a_lazy_module():
    module = nn.LazyLinear(2)
    f = db.wrap(lambda x: module(x), "torch")
    with pytest.raises(db.BridgeError, match="call it once outside the trace"):
        run(f, X)
    assert module.has_uninitialized_params()
    np.testing.assert_allclose(f(X), run(f, X), 1e-6)


@pytest.mark.parametrize("name", LAYERS)
def test_the_second_derivatives_of_a_common_layer(name):
    make, apply, in_jax = LAYERS[name]
    torch.manual_seed(0)
    module = make()
    state = state_in_jax(module)
    weights = {key: x for key, x in state.items() if "weight" in key}

    def derivatives(f):
        def loss(weights, x):
            return jnp.sin(f(state | weights, x)).sum()

        def slope(weights, x):
            return jax.jvp(loss, (weights, x), (weights, x))[1]

        def both(*point):
            return jax.grad(slope, (0, 1))(*point), jax.hessian(loss, 1)(*point)

        return jax.tree.leaves(run(both, weights, X.ravel()[:4] ** 2))

    found = derivatives(db.wrap(functional(module, apply), "torch"))
    for ours, theirs in zip(found, derivatives(in_jax), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-3, 1e-4)
    assert_real(apply(module, torch.ones(4)), *getattr(module, "_flat_weights", ()))


def test_assume_pure_drops_the_checks_from_the_calls():
    count = torch.zeros(())
    f = db.wrap(lambda x: x + 0 * count.add_(1), "torch", returns=lambda x: x, assume_pure=True)
    np.testing.assert_array_equal(run(gradient(f), X), 2 * X)
    assert count > 0


def test_a_compiled_function_is_checked_and_stays_compiled():
    since("torch", 2, 6)
    graphs, count = [], torch.zeros(())
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(1) or graph)
    np.testing.assert_allclose(run(db.wrap(compiled, "torch"), X), np.sin(VALUES), 1e-6)
    assert not graphs
    compiled(torch.ones(2))
    assert graphs
    with pytest.raises(db.BridgeError, match="not its argument"):
        run(db.wrap(torch.compile(lambda x: x * count.add_(1), backend="eager"), "torch"), X)


def test_one_traced_function_inside_another():
    inner = db.wrap(lambda x: x.sin().add_(1), "torch")
    middle = db.wrap(lambda x: jax.vmap(inner)(x * 2), "jax")
    outer = jax.vmap(db.wrap(lambda x: middle(x + 1) * x, "torch"))
    np.testing.assert_allclose(outer(X), (np.sin(2 * VALUES + 2) + 1) * VALUES, 1e-5)


# Random numbers

DRAWS = {
    "dropout": lambda x: nn.functional.dropout(x),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "in inference mode": lambda x: torch.inference_mode()(nn.Dropout())(torch.ones(64)) * 1 + x,
    "rand": lambda x: x * torch.rand(64),
    "rand_like": lambda x: x * torch.rand_like(x),
    "randn_like": lambda x: x * torch.randn_like(x),
    "randint_like": lambda x: x * torch.randint_like(x, 2, 9),
    "randperm": lambda x: x * torch.randperm(64),
    "multinomial": lambda x: x * torch.multinomial(x.detach(), 64, True),
    "rrelu": lambda x: nn.functional.rrelu(-x, training=True),
    "distribution": lambda x: torch.distributions.Gamma(x, 1.0, validate_args=False).sample() * x,
    "attention": lambda x: nn.functional.scaled_dot_product_attention(
        *[x.reshape(1, 1, 16, 4)] * 3, dropout_p=0.5
    ).ravel(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_come_from_the_key(name):
    f, x, state = db.wrap(DRAWS[name], "torch"), jnp.ones(64), torch.get_rng_state()
    with pytest.raises(db.BridgeError, match=r"wrapped\.with_key\(key\)"):
        run(f, x)
    first, second = jax.random.split(jax.random.key(0))
    keyed = jax.jit(lambda key: f.with_key(key)(x))
    assert keyed(first).tolist() == keyed(first).tolist() == f.with_key(first)(x).tolist()
    assert keyed(first).tolist() != keyed(second).tolist()
    slopes = gradient(f.with_key(first))
    np.testing.assert_allclose(run(slopes, x), slopes(x), 1e-5, 1e-6)
    assert torch.equal(torch.get_rng_state(), state)


def test_keyed_numbers_have_the_right_distribution():
    def f(x):
        mask = torch.native_dropout(x, 0.25, True)[0]
        return mask, torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 2, 4)

    found = db.wrap(f, "torch").with_key(jax.random.PRNGKey(3))(jnp.ones(40_000))
    np.testing.assert_allclose([x.mean() for x in found], [1, 0.5, 0, 2.5], atol=0.02)
    np.testing.assert_allclose([x.var() for x in found], [1 / 3, 1 / 12, 1, 0.25], atol=0.03)


def scanned(f):
    return lambda keys, x: jax.lax.scan(lambda _, pair: (None, f(*pair)), None, (keys, x))[1]


@RETURNS
@pytest.mark.parametrize("remat3", [False, True])
@pytest.mark.parametrize(
    "transform",
    [
        jax.vmap,
        scanned,
        lambda f: lambda *x: jax.lax.map(lambda pair: f(*pair), x),
        lambda f: jax.jit(jax.checkpoint(jax.vmap(f))),
        lambda f: scanned(jax.checkpoint(f)),
    ],
    ids=["vmap", "scan", "map", "checkpoint of vmap", "scan of checkpoint"],
)
def test_each_step_has_its_mask_and_the_gradient_of_it(transform, returns, remat3):
    if remat3 and not hasattr(jax.config, "jax_remat3"):
        pytest.skip("this JAX has one kind of checkpoint")
    f = db.wrap(nn.Dropout(0.5), "torch", returns=returns)
    keys, x = jax.random.split(jax.random.key(0), 4), jnp.ones((4, 64))
    if remat3:
        before = jax.config.jax_remat3
        jax.config.update("jax_remat3", True)
    try:
        y, pull = jax.vjp(functools.partial(transform(lambda key, x: f.with_key(key)(x)), keys), x)
        np.testing.assert_array_equal(pull(2 * x)[0], 2 * y)
    finally:
        if remat3:
            jax.config.update("jax_remat3", before)
    assert len({tuple(row.tolist()) for row in y}) == 4


def test_dropout_to_second_order():
    f = db.wrap(lambda x: nn.functional.dropout(x**3).sum(), "torch").with_key(jax.random.key(0))
    x = jnp.ones(64)
    value, first = jax.value_and_grad(f)(x)
    assert 0 < value == first.sum() / 3 < 128
    np.testing.assert_array_equal(run(jax.hessian(f), x).diagonal(), 2 * first)


def test_a_key_for_other_callers_and_for_none():
    f = db.wrap(lambda x=0: torch.rand(3) + x, "torch").with_key(jax.random.key(1))
    found = [f(), f(np.zeros(3, "f")), f(torch.zeros(3)), run(f)]
    assert isinstance(found[0], jax.Array)
    assert [type(x) for x in found[1:3]] == [np.ndarray, torch.Tensor]
    assert len({tuple(x.tolist()) for x in found}) == 1


def test_mistakes_with_a_key():
    f = db.wrap(torch.sin, "torch")
    with pytest.raises(TypeError, match="takes a JAX key"):
        f.with_key(3)
    with pytest.raises(ValueError, match="map over them with vmap"):
        f.with_key(jax.random.split(jax.random.key(0)))
    with pytest.raises(TypeError, match="pass it a key or a seed as an argument"):
        db.wrap(np.sin, "numpy").with_key(jax.random.key(0))


NOISE = {
    "torch": lambda x, own=torch.Generator(): torch.rand(x.shape, generator=own),  # noqa: B008
    "numpy": lambda x: torch.from_numpy(np.random.default_rng().random(x.shape, np.float32)),
    "tensor": lambda x: torch.tensor(np.random.default_rng().random(x.shape, np.float32)),
    "dlpack": lambda x: torch.from_dlpack(np.random.default_rng().random(x.shape, np.float32)),
    "random": lambda x: random.SystemRandom().random(),
    "view": lambda x, table=torch.ones(2**20): table[random.randrange(2**20)],  # noqa: B008
}


@RETURNS
@pytest.mark.parametrize("name", NOISE)
def test_another_generator_behind_a_mean_in_bfloat16(name, returns):
    def loss(x):
        return (x * NOISE[name](x)).mean().bfloat16().expand(x.shape).float()

    f, x = db.wrap(loss, "torch", returns=returns).with_key(jax.random.key(0)), jnp.ones(2**14)
    with pytest.raises(Exception, match="a generator of its own"):
        run(gradient(f), x)
    if returns is None:
        with pytest.raises(db.BridgeError, match="a generator of its own"):
            run(f, x)
    cured = db.wrap(lambda x, noise: (x * noise).sum(), "torch")
    noise = jax.random.uniform(jax.random.key(0), x.shape)
    np.testing.assert_array_equal(run(jax.grad(cured), x, noise), noise)


def test_pytorchs_own_checkpoint():
    checkpoint = functools.partial(need("torch.utils.checkpoint").checkpoint, use_reentrant=False)
    smooth = db.wrap(lambda x: checkpoint(lambda x: x.sin().mul_(2).exp(), x), "torch")
    expected = gradient(lambda x: jnp.exp(2 * jnp.sin(x)))(X)
    np.testing.assert_allclose(run(gradient(smooth), X), expected, 1e-5)
    key, layer = jax.random.key(0), lambda x: nn.functional.dropout(x).sin()
    noisy = gradient(db.wrap(lambda x: checkpoint(layer, x), "torch").with_key(key))
    for stage in jax.jit, lambda f: f:
        with pytest.raises(Exception, match=r"use jax\.checkpoint around the call"):
            jax.block_until_ready(stage(noisy)(X))
    cured = db.wrap(layer, "torch").with_key(key)
    np.testing.assert_allclose(run(gradient(jax.checkpoint(cured)), X), gradient(cured)(X), 1e-6)


def test_another_thread_draws_meanwhile():
    f, x = db.wrap(nn.Dropout(0.5), "torch"), jnp.ones(256)

    @jax.jit
    def step(key):
        y, pull = jax.vjp(f.with_key(key), x)
        return (pull(x)[0] == y).all()

    step(jax.random.key(0))
    stop, drawn = threading.Event(), []

    def draw():
        while not stop.wait(1e-5):
            drawn.append(torch.rand(()).item())

    torch.manual_seed(0)
    (thread := threading.Thread(target=draw)).start()
    try:
        assert all(step(jax.random.key(seed)) for seed in range(200))
    finally:
        stop.set(), thread.join()
    torch.manual_seed(0)
    assert len(drawn) > 10
    assert drawn == [torch.rand(()).item() for _ in drawn]


def test_a_script_that_ends_while_calls_are_pending():
    code = """
        import time, jax, torch
        f = db.wrap(lambda x: time.sleep(0.05) or x.sin(), "torch", returns=lambda x: x)
        # A call is put off only if its input is not ready.
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 60, lambda _, y: y + 0 * (y @ y), x))
        step, x = jax.jit(f), jax.numpy.ones((512, 512))
        step(slow(x)).block_until_ready()
        for _ in range(3):
            x = step(slow(x))
        print("sent")
    """
    assert run_child(code) == "sent"
