"""JAX as the caller: callbacks, their buffers, and modules."""

import ctypes
import gc
import warnings

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.layers import square_with
from tests.functions.sides import VALUES, jax, jnp, torch, ways
from tests.support import need, run_child, since

X = jnp.asarray(VALUES)
STAGES = pytest.mark.parametrize("stage", [lambda f: f, jax.jit], ids=["eager", "jit"])


@pytest.fixture(autouse=True, params=["buffer_callback", "pure_callback"])
def callback(request, monkeypatch):
    callbacks = need("dlpack_bridge._wrap.jax_callbacks")
    if request.param == "pure_callback":
        monkeypatch.setattr(callbacks, "_buffer_callback", None)
    elif callbacks._buffer_callback is None:
        pytest.skip("this JAX has no buffer_callback")
    return request.param


def run(function, *arguments):
    return jax.block_until_ready(jax.jit(function)(*arguments))


@STAGES
def test_a_modules_parameters(stage):
    torch.manual_seed(0)
    layers = torch.nn.ReLU(inplace=True), torch.nn.Linear(3, 4), torch.nn.Tanh()
    module = torch.nn.Sequential(*layers)
    apply = db.wrap(lambda p, x: torch.func.functional_call(module, p, (x,)), "torch")
    parameters = db.convert_tree(dict(module.named_parameters()), "jax", detach=True)
    found, of_x = stage(jax.grad(lambda p, x: (apply(p, x) ** 2).sum(), (0, 1)))(parameters, X - 1)
    assert all(parameter.grad is None for parameter in module.parameters())
    x = torch.tensor(VALUES - 1, requires_grad=True)
    (module(x * 1) ** 2).sum().backward()
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(found[name], parameter.grad, 1e-5)
    np.testing.assert_allclose(of_x, x.grad, 1e-5)


def test_a_modules_own_parameters_are_read_at_each_call():
    module = torch.nn.Linear(3, 1, bias=False)
    f = db.wrap(module, "torch")
    on_a_constant = jax.jit(lambda: f(X))
    for weight in 1, 2:
        torch.nn.init.constant_(module.weight, weight)
        np.testing.assert_allclose(on_a_constant()[:, 0], weight * VALUES.sum(1), 1e-6)


def test_numpys_noise_under_checkpoint_is_drawn_once():
    noise = db.wrap(lambda x: np.random.rand(*x.shape).astype("f"), "numpy", returns=lambda x: x)
    y, pull = jax.vjp(jax.checkpoint(lambda x: x * noise(X)), jnp.ones_like(X))
    np.testing.assert_array_equal(pull(jnp.ones_like(X))[0], y)


def test_a_module_that_has_changed_since_the_forward_pass():
    module = torch.nn.Linear(3, 1)
    y, pull = jax.vjp(jax.jit(db.wrap(module, "torch")), X)
    jax.block_until_ready(y)
    torch.nn.init.ones_(module.weight)
    with pytest.raises(Exception, match="something that it uses has changed"):
        jax.block_until_ready(pull(y))


def test_a_layer_with_other_kernels_for_inference():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 3, 8, requires_grad=True)
    f = db.wrap(layer.requires_grad_(False), "torch", returns=lambda x: x)
    found = run(jax.grad(lambda x: (f(x) ** 3).sum()), jnp.asarray(x.detach().numpy()))
    np.testing.assert_allclose(found, torch.autograd.grad((layer(x) ** 3).sum(), x)[0], 1e-3, 1e-4)


@ways("jax", "jit")
def test_a_function_that_leaves_autograd(way):
    f = way.wrap(lambda x: torch.from_numpy(np.sin(x.detach().numpy())), returns=lambda x: x)
    with pytest.raises(Exception, match=r"no result of .* has a gradient in torch"):
        jax.block_until_ready(way.caller.grad(lambda x: f(x).sum())(X))


@ways("jax", "jit")
def test_a_function_that_is_only_once_differentiable(way):
    square = square_with(lambda x, seed: 2 * seed * x, torch.autograd.function.once_differentiable)
    f, grad = way.wrap(lambda x: square(x)), way.caller.grad
    first = grad(lambda x: f(x).sum())
    way.assert_same(first(X), 2 * X)
    with pytest.raises(Exception, match="only once differentiable"):
        jax.block_until_ready(grad(lambda x: first(x).sum())(X))


@pytest.mark.parametrize("when", ["traced", "run", "differentiated"])
def test_the_functions_own_exception(when):
    def f(x):
        if when != "differentiated" or x.requires_grad:
            raise KeyError("the pendulum broke")
        return x

    wrapped = db.wrap(f, "torch", returns=None if when == "traced" else lambda x: x)
    with pytest.raises(KeyError, match="the pendulum broke"):
        jax.grad(lambda x: wrapped(x).sum())(X)
    with pytest.raises(Exception, match="the pendulum broke"):
        run(jax.value_and_grad(lambda x: wrapped(x).sum()), X)


@pytest.mark.parametrize(
    ("function", "framework"),
    [
        (np.sin, "numpy"),
        (lambda x: x * x.sum().item(), "torch"),
        (lambda x: x[x > 1], "torch"),
        (lambda x: torch.from_numpy(x.numpy()), "torch"),
        (lambda x: x * ctypes.c_float.from_address(x.data_ptr()).value, "torch"),
        (lambda x: torch.from_numpy(np.from_dlpack(x)), "torch"),
        (lambda x: db.convert(db.convert(x, "numpy"), "torch"), "torch"),
    ],
)
def test_what_cannot_be_traced_asks_for_returns(function, framework):
    f = db.wrap(function, framework)
    assert isinstance(f(X), jax.Array)
    with pytest.raises(db.BridgeError, match="pass returns="):
        run(f, X)


def test_returns_takes_the_arguments_and_gives_any_examples():
    def returns(x, *, count):
        struct = jax.ShapeDtypeStruct((count,), np.int32)
        return {"rows": struct, "rest": (x[0], np.zeros((), np.float32), "text")}

    def f(x, *, count):
        return {"rest": [x[::-1][0], float(x.sum()), "text"], "rows": np.arange(count, dtype="i4")}

    wrapped, seen = db.wrap(f, "numpy", returns=returns), []

    def outer(x):
        found = wrapped(x, count=2)
        seen.append(found["rest"][2])
        return found["rows"], *found["rest"][:2]

    found = [x.tolist() for x in run(outer, X)]
    assert (found, seen) == ([[0, 1], VALUES[1].tolist(), VALUES.sum()], ["text"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x.T, 1), r"result\[0\]: found float32 of shape \(3, 2\), where returns="),
        (lambda x: (x.astype("f8"), 1), r"found float64 of shape \(2, 3\), .* gave float32"),
        (lambda x: (x, 2), "differs from what returns= gave: found 2 in the place of 1"),
        (lambda x: x, "found a ndarray in the place of one with"),
        (lambda x: (None, 1), r"result\[0\]: .*NoneType"),
    ],
)
def test_results_that_are_not_as_declared(function, message):
    f = db.wrap(function, "numpy", returns=lambda x: (x, 1))
    with pytest.raises(Exception, match=message):
        run(lambda x: f(x)[0], X)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "bfloat16", "float8_e5m2", "int4"])
def test_dtypes_and_strided_results(dtype):
    if dtype == "int4":
        since("jax", 0, 6)
    x = jnp.asarray([[0, 1, 1], [1, 0, 1]]).astype(dtype)
    found = run(db.wrap(lambda x: x.T[::-1], "numpy", returns=lambda x: x.T), x)
    assert (found.dtype, found.astype("f").tolist()) == (x.dtype, [[1, 1], [1, 0], [0, 1]])


@STAGES
@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_a_function_that_writes_never_changes_the_callers_array(stage, framework):
    def f(x):
        x *= 0
        return x

    x, wrapped = jnp.asarray(VALUES), db.wrap(f, framework, returns=lambda x: x)
    zeros, same = stage(lambda x: (wrapped(x), x + 0))(x)
    assert (zeros.any(), same.tolist()) == (False, VALUES.tolist())
    assert x.tolist() == VALUES.tolist()


@STAGES
def test_a_result_that_the_function_changes_later(stage):
    buffer = torch.zeros(64)
    promised = {"returns": lambda x: jnp.zeros(64), "assume_pure": True}
    f = stage(db.wrap(lambda x: buffer.add_(1), "torch", **promised))
    results = [jax.block_until_ready(f(X)) for _ in range(2)]
    assert [float(x[0]) for x in results] == [1, 2]


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_a_kept_argument_outlives_its_callback(framework, callback):
    code = f"""
        import jax, jax.numpy as jnp
        from dlpack_bridge._wrap import jax_callbacks as callbacks
        if {callback == "pure_callback"}:
            callbacks._buffer_callback = None
        kept = []
        f = db.wrap(lambda x: kept.append(x) or x, {framework!r}, returns=lambda x: x)
        step = jax.jit(lambda x: f(x * 2).sum())
        for value in range(4):
            step(jnp.full(2**24, value, "f")).block_until_ready()
        print([(float(x.min()), float(x.max())) for x in kept])
    """
    assert run_child(code) == "[(0.0, 0.0), (2.0, 2.0), (4.0, 4.0), (6.0, 6.0)]"


@STAGES
@pytest.mark.parametrize("promise", [False, True])
def test_inputs_are_shared_only_under_a_promise(stage, promise, callback):
    if stage is jax.jit and callback == "pure_callback":
        pytest.skip("JAX itself may copy")
    seen, x = [], jnp.ones(2**24)

    def f(x):
        seen.append(x.data_ptr())
        return x[:1] * 2

    wrapped = db.wrap(f, "torch", returns=lambda x: x[:1], assume_no_writes=promise)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert stage(wrapped)(x).tolist() == [2]
        assert stage(jax.grad(lambda x: wrapped(x)[0]))(x)[:2].tolist() == [2, 0]
    assert {address == x.unsafe_buffer_pointer() for address in seen} == {promise}


def test_a_broken_promise_is_reported_and_not_relied_on_again():
    kept = []
    f = db.wrap(lambda x: kept.append(x) or x, "torch", returns=lambda x: x, assume_no_writes=True)
    step = jax.jit(lambda x: f(x + 1))
    with pytest.warns(db.BridgeWarning, match="kept an input"):
        step(X).block_until_ready()
    step(X).block_until_ready(), step(X + 5).block_until_ready()
    assert kept[1].tolist() == (VALUES + 1).tolist()


def test_loops_conditions_and_ahead_of_time():
    f = db.wrap(torch.sin, "torch")

    def program(sin):
        def total(x):
            x = jax.lax.fori_loop(0, 3, lambda _, x: sin(x), x)
            return jax.lax.cond(x.sum() > 0, sin, jnp.cos, x).sum()

        return jax.jit(jax.grad(total)).lower(X).compile()(X)

    np.testing.assert_allclose(program(f), program(jnp.sin), 1e-5)


def test_no_tracer_leaks():
    f = db.wrap(lambda tree: tree["x"] * 2, "torch")
    with jax.checking_leaks():
        assert run(jax.grad(lambda x: f({"x": x}).sum()), X).tolist() == [[2] * 3] * 2


def test_a_tracer_behind_another_frameworks_tensor():
    f = db.wrap(torch.mul, "torch")
    np.testing.assert_array_equal(jax.grad(lambda x: f(VALUES, x).sum())(X), VALUES)


def test_sharded_arrays():
    since("jax", 0, 5)
    code = """
        import jax, torch
        mesh = jax.sharding.Mesh(jax.devices(), ["x"])
        rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        x = jax.device_put(jax.numpy.arange(4.0), rows)
        f = db.wrap(lambda x: torch.cumsum(x, 0), "torch")
        second = jax.device_put(jax.numpy.arange(4.0), jax.devices()[1])
        print(f(x), jax.jit(f)(x), jax.jit(jax.grad(lambda x: f(x).sum()))(x), f(second).device.id)
    """
    found = run_child(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    assert found == "[0. 1. 3. 6.] [0. 1. 3. 6.] [4. 3. 2. 1.] 1"


def test_each_shard_of_a_shard_map():
    since("jax", 0, 7)
    code = """
        import jax, torch
        from jax.sharding import PartitionSpec as P
        mesh = jax.sharding.Mesh(jax.devices(), ["x"])
        for f in db.wrap(lambda w, x: (w * x).sin(), "torch"), lambda w, x: jax.numpy.sin(w * x):
            summed = lambda w, x: jax.lax.psum(f(w, x).sum(), "x")
            loss = jax.shard_map(summed, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
            found = jax.jit(jax.value_and_grad(loss, (0, 1)))(0.5, jax.numpy.arange(4.0))
            print(np.hstack(jax.tree.leaves(found)).round(4))
    """
    found = run_child(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    wrapped, native = found.splitlines()
    assert wrapped == native


@STAGES
def test_a_python_number_as_the_primal(stage):
    f = db.wrap(torch.sin, "torch")
    found = [stage(derivative)(1.0) for derivative in (jax.grad(f), jax.grad(jax.grad(f)))]
    np.testing.assert_allclose(found, [np.cos(1), -np.sin(1)], 1e-6)


def test_a_training_loop_holds_nothing_of_its_earlier_steps():
    f = db.wrap(lambda x: torch.nn.functional.dropout(x).sum(), "torch").with_key(jax.random.key(0))
    steps = jax.grad(f), jax.vmap(jax.grad(f)), jax.jit(jax.grad(f))

    def tensors_after(count):
        for step in steps * count:
            step(X).block_until_ready()
        gc.collect()
        return sum(type(x) in (torch.Tensor, db.Tensor) for x in gc.get_objects())

    assert tensors_after(2) >= tensors_after(30)
