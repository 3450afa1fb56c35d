"""Wrapped functions under `torch.compile`, and in PyTorch's other traces."""

import collections
import contextlib
import dataclasses
import gc
import itertools
import sys
import types
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.sides import VALUES, jax, jnp, torch, ways
from tests.support import need, quick_inductor, release, run_child, since

BOTH = ways("func", "func of jitted")
BACKENDS = pytest.mark.parametrize("backend", ["eager", "aot_eager"])
X = torch.tensor(VALUES)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Settings:
    scale: object
    name: str


if release("torch") < (2, 9):  # an older compiler cannot list an object's attributes
    need("torch.utils._pytree").register_pytree_node(
        Settings, lambda x: ([x.scale], x.name), lambda parts, name: Settings(*parts, name)
    )


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **keywords):
    return torch.compile(function, fullgraph=True, backend=backend, **keywords)


def wave(xp):
    return lambda x: xp.sin(x) * x.sum()


def value_and_gradient(function):
    x = X.clone().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad((y**2).sum(), x)[0]


@BOTH
@BACKENDS
def test_forward_and_backward(way, backend):
    wrapped, native = way.pair(wave)
    way.assert_same(compiled(wrapped, backend)(X), native(X))
    found = value_and_gradient(compiled(lambda x: wrapped(x.T * 2).T + 1, backend))
    way.assert_same(found, value_and_gradient(lambda x: native(x.T * 2).T + 1))


@BOTH
@BACKENDS
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x: f(x).sum()),
        torch.vmap,
        lambda f: torch.vmap(torch.func.grad(lambda x: f(x).sum())),
        lambda f: torch.func.grad(lambda x: torch.vmap(f)(x).sum()),
    ],
    ids=["grad", "vmap", "vmap of grad", "grad of vmap"],
)
def test_around_a_transform(way, backend, transform):
    wrapped, native = way.pair(wave)
    way.assert_same(compiled(transform(wrapped), backend)(X), transform(native)(X))


@BACKENDS
def test_trees_and_other_arguments(backend):
    def f(pair, settings, *, count):
        y = pair.first["x"] * settings.scale + pair.second
        return {"y": Pair([y] * count, 1.5), "settings": Settings(y.sum(), settings.name), 3: None}

    wrapped = db.wrap(f, "jax")

    def outer(x, count, name):
        pair = Pair({"x": x}, VALUES)
        return wrapped(pair, Settings(x[0], name), count=count)

    run = compiled(outer, backend)
    for count, name in (1, "a"), (2, "b"):
        found, y = run(X, count, name), X * X[0] + X
        torch.testing.assert_close(found["y"].first, [y] * count)
        torch.testing.assert_close(found["settings"].scale, y.sum())
        assert (found["y"].second, found["settings"].name, found[3]) == (1.5, name, None)


@BOTH
@BACKENDS
@pytest.mark.parametrize("dynamic", [None, True])
def test_other_shapes_and_numbers(way, backend, dynamic):
    wrapped = way.wrap(lambda x, scale: jnp.tile(x, 2) * scale)
    run = compiled(lambda x, scale: wrapped(x, scale) + 1, backend, dynamic=dynamic)
    for size, scale in (2, 0.5), (3, 1.5), (5, 1.5), (5, 2.5), (5, 2), (5, 3), (2, 0.5):
        x = torch.arange(float(size))
        way.assert_same(run(x, scale), x.repeat(2) * scale + 1)


def test_functions_and_keys_as_arguments():
    since("torch", 2, 9)
    wrapped = db.wrap(lambda key, f, x: f(x) * jax.random.uniform(key), "jax")
    run = compiled(lambda key, f, x: wrapped(key, f, x))
    keys, functions = [jax.random.key(0), jax.random.key(1)], [lambda x, n=n: x**n for n in (2, 3)]
    for key, f in itertools.product(keys, functions):
        torch.testing.assert_close(run(key, f, X), f(X) * float(jax.random.uniform(key)))


def test_many_wrapped_functions_through_one_caller():
    run = compiled(lambda f, x: f(x))
    for offset in range(3):
        f = db.wrap(lambda x, offset=offset: x + offset, "jax")
        assert torch.equal(run(f, X), X + offset)
    for offset in range(10):
        f = db.wrap(lambda x, offset=offset: x + offset, "jax")
        assert torch.equal(compiled(f)(X), X + offset)


@BACKENDS
def test_numpy_code(backend):
    def f(x):
        return np.cumsum(x.T, 1), float(x.sum())

    with pytest.raises(Exception, match="for_want_of_returns"):
        compiled(db.wrap(f, "numpy"), backend)(X)
    run = compiled(db.wrap(f, "numpy", returns=lambda x: (x.T, x.sum())), backend)
    y, total = run(X.clone().requires_grad_())
    torch.testing.assert_close((y, total), (X.T.cumsum(1), X.sum()))
    with pytest.raises(db.BridgeError, match="gradients cross only between torch and jax"):
        y.sum().backward()


def test_results_that_are_not_as_declared():
    with pytest.raises(db.LayoutError, match=r"found float32 of shape \(3, 2\), where returns="):
        compiled(db.wrap(np.transpose, "numpy", returns=lambda x: x))(X)


def test_the_functions_own_exception():
    def f(x):
        raise KeyError("the pendulum broke")

    with pytest.raises(Exception, match="the pendulum broke"):
        compiled(db.wrap(f, "jax"))(X)
    with pytest.raises(Exception, match="the pendulum broke"):
        compiled(db.wrap(f, "jax", returns=lambda x: x))(X)


def test_a_private_generator_is_an_error():
    generator = np.random.default_rng(0)
    f = db.wrap(lambda x: x * generator.random(x.shape, np.float32), "jax")
    with pytest.raises(db.BridgeError, match="draws random numbers"):
        value_and_gradient(compiled(f))


@BACKENDS
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_inputs_hold(backend, framework):
    def first_in_memory(x):
        if framework == "torch":
            return x.as_strided((2,), (1,))
        return np.lib.stride_tricks.as_strided(x, (2,), (4,))

    spec = db.Spec("F", dtype="float32")
    f = db.wrap(first_in_memory, framework, inputs={"x": spec}, returns=lambda x: x[:, 0])
    assert torch.equal(compiled(f, backend)(X), X[:, 0])
    # An old compiler drops the message of an error that is raised in what it traces.
    is_mute = framework == "torch" and release("torch") < (2, 9)
    with pytest.raises(Exception, match="DTypeError" if is_mute else r"argument 'x': .*float32"):
        compiled(f, backend)(X.half())


class Batch(dict):
    pass


@dataclasses.dataclass
class Shifted:
    x: object

    def __post_init__(self):
        self.x = self.x + 1


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda x: Batch(x=x), lambda batch: batch["x"] if type(batch) is Batch else None),
        (Shifted, lambda shifted: shifted.x),
        (lambda x: types.SimpleNamespace(x=x), lambda names: names.x),
        (lambda x: [Pair({"x": x}, "text")], lambda items: items[0].first["x"]),
    ],
    ids=["dict subclass", "__post_init__", "namespace", "nested"],
)
def test_inputs_hold_in_the_containers_of_a_pytorch_function(make, read):
    f = db.wrap(lambda tree: read(tree).as_strided((6,), (1,)) + 0, "torch", inputs=db.Spec("F"))
    tree = make(X)
    assert torch.equal(torch.compile(f, backend="aot_eager")(tree), read(tree).T.flatten())


def test_a_pytorch_function_gets_its_other_arguments_as_they_are():
    f = db.wrap(lambda layer, act, x, dtype: act(layer(x)).to(dtype), "torch", inputs=db.Spec("F"))
    layer = torch.nn.Linear(3, 1)
    found = compiled(f)(layer, torch.sin, X, torch.float64)
    torch.testing.assert_close(found, layer(X).sin().double())


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_an_object_of_the_users_is_an_argument(framework):
    class Options:
        scale = 2

    f = db.wrap(lambda x, options: x * options.scale, framework)
    assert torch.equal(torch.compile(f, backend="aot_eager")(X, Options()), X * 2)


def test_a_pytorch_function_gets_its_device():
    f = db.wrap(lambda x: x.is_meta, "torch", device="meta")
    assert torch.compile(f, backend="eager")(X) is True


def test_the_error_of_fullgraph_names_the_container_and_the_cure():
    with pytest.raises(Exception, match=r"Batch.*register_pytree_node"):
        compiled(db.wrap(lambda batch: batch["x"], "jax"))(Batch(x=X))


def test_a_tensor_of_a_third_framework_is_not_frozen_into_the_graph():
    values = np.ones(3, "f")
    run = torch.compile(db.wrap(lambda x, y: x * y, "jax"), backend="aot_eager")
    other = db.from_dlpack(values)
    for factor in 1, 2:
        values[:] = factor
        assert torch.equal(run(X, other), X * factor)


def test_a_function_that_cannot_be_traced_breaks_the_graph():
    f = db.wrap(lambda x: x[x > 1], "jax")
    assert torch.equal(torch.compile(f, backend="aot_eager")(X), X[X > 1])


@BACKENDS
def test_numbers_among_the_results_with_dynamic_shapes(backend):
    f = db.wrap(lambda x, dtype: {7: x + 1, "rank": x.ndim, "rest": (2.5, dtype)}, "jax")
    found = compiled(lambda x: f(x, torch.int8), backend, dynamic=True)(X)
    assert torch.equal(found.pop(7), X + 1)
    assert found == {"rank": 2, "rest": (2.5, torch.int8)}


def test_a_graph_break_runs_it_as_usual():
    f = db.wrap(lambda x: x[x > 1], "numpy")
    assert torch.equal(torch.compile(lambda x: f(x * 1) * 2, backend="eager")(X), X[X > 1] * 2)
    assert isinstance(torch.compile(lambda x: f(x), backend="eager")(VALUES), np.ndarray)
    g = db.wrap(torch.sin, "torch")
    assert isinstance(torch.compile(lambda x: g(x), backend="eager")(jnp.ones(2)), jax.Array)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: db.convert(x, "torch", dtype="float64"),
        lambda x: db.convert(x.T, "numpy", order="C", dtype="float16"),
        lambda x: db.convert(x.detach().requires_grad_() * 2, "torch", dtype="float16"),
        lambda x: db.convert(x.flip(0).T[::2], "jax"),
        lambda x: db.convert((1j * x).conj(), "numpy"),
        lambda x: db.require(x.T, "C"),
    ],
    ids=["cast", "layout", "gradient", "jax", "lazy", "require"],
)
def test_a_conversion_breaks_the_graph(call):
    found, expected = torch.compile(lambda x: call(x + 1), backend="aot_eager")(X), call(X + 1)
    assert (type(found), found.dtype) == (type(expected), expected.dtype)
    assert found.tolist() == expected.tolist()


def test_a_refusal_in_compiled_code_does_not_wait_for_the_collector():
    @torch.compiler.disable(recursive=False)
    def refuse(x):
        with contextlib.suppress(db.BridgeError):
            db.convert(x, "torch")

    held = []
    run = torch.compile(lambda: refuse(held.pop()), backend="eager")
    gc.disable()
    try:
        for _ in range(2):  # the compiler itself keeps what it first sees
            held.append(np.array(["text"]))
            reference = weakref.ref(held[0])
            run()
        assert reference() is None
    finally:
        gc.enable()


def test_files_and_fresh_memory_break_the_graph(tmp_path):
    def run(x):
        db.save(path, {"x": x + 1})
        return db.empty(x.shape, like=x).copy_(torch.from_dlpack(db.load(path)["x"]))

    path = str(tmp_path / "x.safetensors")
    run(X)  # so that our modules are loaded
    torch._dynamo.utils.counters.clear()
    assert torch.equal(torch.compile(run, backend="aot_eager")(X), X + 1)
    assert torch._dynamo.utils.counters["frames"]["total"] < 20  # it compiled none of ours


def test_the_compiler_is_kept_out_even_if_its_module_has_another_name():
    code = """
        import torch
        from dlpack_bridge._adapters.torch.private import Private
        Private.dynamo += "_gone"
        cast = lambda x: db.convert_tree([x], "torch", dtype="float64")
        print(torch.compile(cast, backend="eager")(torch.ones(2))[0].dtype)
    """
    assert run_child(code) == "torch.float64"


def test_a_backward_pass_after_a_graph_break():
    f, x = db.wrap(jnp.sin, "jax"), X.clone().requires_grad_()
    y = f(x)
    torch.compile(lambda y: (y * 2).sum().backward(), backend="eager")(y)
    torch.testing.assert_close(x.grad, 2 * torch.cos(X))


@BOTH
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_gradient(way, strict):
    wrapped, native = way.pair(wave)

    class Model(torch.nn.Module):
        def forward(self, x):
            return wrapped(x) + 1

    program = torch.export.export(Model(), (X * 0,), strict=strict).module()
    way.assert_same(value_and_gradient(program), value_and_gradient(lambda x: native(x) + 1))


@BOTH
def test_older_tracers(way):
    wrapped, native = way.pair(wave)
    make_fx = need("torch.fx.experimental.proxy_tensor").make_fx
    way.assert_same(make_fx(lambda x: wrapped(x))(X * 0)(X), native(X))
    way.assert_same(torch.jit.trace(lambda x: wrapped(x), X * 0)(X), native(X))


def test_a_graph_from_another_process():
    db.wrap(jnp.sin, "jax")(X)
    with pytest.raises(db.BridgeError, match=r"calls sin\(\), .* wrapped in another process"):
        torch.ops.dlpack_bridge.call("sin-00000000-0", [X])


def test_inductor_from_a_cold_start():
    code = """
        import torch, jax
        buffer = np.zeros((3, 2), "f")
        def reuses(x):
            buffer[...] = x.T
            return buffer.T
        in_numpy = db.wrap(reuses, "numpy", returns=lambda x: x)
        in_jax = db.wrap(jax.jit(lambda x: jax.numpy.sin(x).T), "jax")
        f = lambda x: in_jax(x.T * 2) * (in_numpy(x.detach()) + in_numpy(x.detach() * 3))
        x = torch.rand(2, 3, requires_grad=True)
        torch.compile(f, fullgraph=True, options=OPTIONS)(x).sum().backward()
        print(torch.allclose(x.grad, 8 * x * torch.cos(2 * x), atol=1e-5))
    """
    code = code.replace("OPTIONS", str(quick_inductor()))
    assert run_child(code, env={"CONDA_PREFIX": sys.prefix}) == "True"  # conda's build needs it
