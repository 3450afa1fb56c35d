"""Gradients between PyTorch and JAX. The oracle is the same function, written for the caller."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.sides import VALUES, jax, jnp, torch, ways, x64


def wave(xp):
    return lambda x: xp.sin(x) * x.sum()


@ways()
def test_first_and_second_order(way):
    grad, x = way.caller.grad, way.caller.array(VALUES)

    def first(f):
        return grad(lambda x: (f(x) ** 2).sum())

    def second(f):
        return grad(lambda x: (first(f)(x) ** 2).sum())

    wrapped, native = way.pair(wave)
    way.assert_same(wrapped(x), native(x))
    way.assert_same(first(wrapped)(x), first(native)(x))
    way.assert_same(second(wrapped)(x), second(native)(x), 1e-4)


@ways()
def test_the_second_derivative_of_a_linear_function_is_zero(way):
    grad, x = way.caller.grad, way.caller.array(VALUES)
    f = way.wrap(lambda x: (3 * x).sum())
    way.assert_same(grad(lambda x: (grad(f)(x) * x).sum())(x), 3 + 0 * x)


@ways()
def test_trees_integers_keywords_and_unused_parts(way):
    def write(xp):
        def f(params, rows, *, scale, mode, offset=0):
            y = params["w"][0][rows] * scale + params["b"] + offset
            return {"y": (xp.tanh(y) if mode else y,), "rows": rows + 1, "other": y * 2, "no": None}

        return f

    array = way.caller.array
    params = {"w": [array(VALUES)], "b": array(VALUES[0]), "unused": array(VALUES)}
    rows, function = array(np.int32([1, 1, 0])), write(way.callee.xp)
    wrapped = db.wrap(
        jax.jit(function, static_argnames="mode") if way.jitted else function, way.callee.name
    )
    native = write(way.caller.xp)

    def gradient(f, **keywords):
        return way.caller.grad(lambda p: (f(p, rows, **keywords)["y"][0] ** 2).sum())(params)

    for keywords in {"scale": 0.5, "mode": "tanh"}, {"scale": 2, "mode": "", "offset": params["b"]}:
        way.assert_same(wrapped(params, rows, **keywords), native(params, rows, **keywords))
        way.assert_same(gradient(wrapped, **keywords), gradient(native, **keywords))


@ways()
def test_only_an_unused_input_is_followed(way):
    x = way.caller.array(VALUES)
    f = way.wrap(lambda used, unused: used * 2)
    way.assert_same(way.caller.grad(lambda unused: f(x, unused).sum())(x + 1), 0 * x)


@ways()
def test_an_unused_result_with_an_infinite_slope(way):
    wrapped, _ = way.pair(lambda xp: lambda x: (x * 2, xp.sqrt(x)))
    x = way.caller.array(0 * VALUES)
    way.assert_same(way.caller.grad(lambda x: wrapped(x)[0].sum())(x), x + 2)


@ways()
def test_one_tensor_twice_and_an_input_as_a_result(way):
    def write(xp):
        return lambda a, b: (a, a * b, a)

    def gradient(f):
        return way.caller.grad(lambda x: sum((y**2).sum() for y in f(x, x)))(
            way.caller.array(VALUES)
        )

    way.assert_same(*map(gradient, way.pair(write)))


@ways()
@pytest.mark.parametrize("kinds", ["complex to complex", "real to complex", "complex to real"])
def test_complex_numbers(way, kinds):
    def write(xp):
        def f(z):
            w = xp.exp(z * (0.5 + 1j)) * xp.conj(z) + z**2
            return w.imag if kinds.endswith("real") else w

        return f

    grad, xp = way.caller.grad, way.caller.xp
    z = way.caller.array(VALUES if kinds.startswith("real") else VALUES + 1j * VALUES[::-1] ** 2)

    def first(f):
        return grad(lambda z: (xp.abs(f(z) + 1j) ** 2 + (f(z) * (2 + 3j)).real).sum())

    def second(f):
        return grad(lambda z: (first(f)(z) * (1 - 2j)).imag.sum())

    functions = way.pair(write)
    way.assert_same(*(first(f)(z) for f in functions), 1e-4)
    way.assert_same(*(second(f)(z) for f in functions), 1e-3)
    way.assert_same(*(way.caller.jvp(f, (z,), (z * z,)) for f in functions), 1e-4)


@ways()
def test_bfloat16(way):
    x = way.caller.array([[0.5, 1, 2], [3, 4, 1.5]], "bfloat16")
    functions = way.pair(lambda xp: lambda x: x * x)
    way.assert_same(*(way.caller.grad(lambda x, f=f: f(x).sum())(x) for f in functions), 0)


VIEWS = {
    "transposed": lambda xp, x: x.T,
    "broadcast": lambda xp, x: xp.broadcast_to(x[:1], (4, 3)),
    "stepped": lambda xp, x: x[:, ::2],
    "empty": lambda xp, x: x[:0],
    "scalar": lambda xp, x: x[1, 1],
}


@ways()
@pytest.mark.parametrize("view", VIEWS)
def test_layouts_of_inputs_and_cotangents(way, view):
    xp, x = way.caller.xp, way.caller.array(VALUES)

    def gradient(f):
        def loss(x):
            y, total = f(VIEWS[view](xp, x), x)
            weights = VIEWS[view](xp, x * 0 + way.caller.array(VALUES))
            turned = y.T * xp.cos(weights).T if y.ndim else y  # its cotangent is transposed
            return turned.sum() + total.sum()  # and this one's is broadcast

        return way.caller.grad(loss)(x)

    way.assert_same(*map(gradient, way.pair(lambda xp: lambda a, b: (a**3, b * a.sum()))))


COMPOSITIONS = {
    "vmap": lambda side, f: side.vmap(f),
    "vmap of vmap": lambda side, f: side.vmap(side.vmap(f, 0), 1),
    "vmap of grad": lambda side, f: side.vmap(side.grad(lambda x: f(x).sum())),
    "grad of vmap": lambda side, f: side.grad(lambda x: (side.vmap(f, 1)(x) ** 2).sum()),
    "jacrev": lambda side, f: side.jacrev(f),
    "jacrev of jacrev": lambda side, f: side.jacrev(side.jacrev(f)),
    "jvp": lambda side, f: lambda x: side.jvp(f, (x,), (x * x,)),
    "jacfwd": lambda side, f: side.jacfwd(f),
    "hessian": lambda side, f: side.hessian(lambda x: (f(x) ** 2).sum()),
    "jacfwd of jacfwd": lambda side, f: side.jacfwd(side.jacfwd(f)),
    "jacrev of jacfwd": lambda side, f: side.jacrev(side.jacfwd(f)),
    "jvp of vmap": lambda side, f: lambda x: side.jvp(side.vmap(f), (x,), (x * x,)),
    "vmap of jacfwd": lambda side, f: side.vmap(side.jacfwd(f)),
    "third order": lambda side, f: lambda x: side.grad(side.grad(side.grad(f)))(x[0, 0]),
}


@ways("func", "func of jitted", "jax", "jit")
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_compositions(way, name):
    x = way.caller.array(VALUES)
    stage = jax.jit if type(way.caller).__name__ == "Jit" else lambda f: f
    way.assert_same(*(stage(COMPOSITIONS[name](way.caller, f))(x) for f in way.pair(wave)), 1e-4)


@ways("func", "func of jitted", "jax")
def test_vmap_over_nothing(way):
    x = way.caller.array(VALUES[:0])
    way.assert_same(way.caller.vmap(way.wrap(lambda x: x[:2] * 2))(x), x[:, :2])


@ways("func", "func of jitted", "jax", "jit")
def test_gradients_of_shared_weights_under_vmap(way):
    side = way.caller
    w, x = side.array(VALUES[0]), side.array(VALUES)

    def gradients(f):
        each = side.vmap(side.grad(f), (None, 0))(w, x)
        return each, side.grad(lambda w: side.vmap(f, (None, 0))(w, x).sum())(w)

    way.assert_same(*map(gradients, way.pair(lambda xp: lambda w, x: xp.sin(w * x).sum())))


@pytest.mark.parametrize("stage", [lambda f: f, jax.jit], ids=["eager", "jitted"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck(stage, dtype):
    def f(a, b, rows):
        return jnp.sin(a @ b)[rows] * jnp.conj(a).sum(), jnp.abs(b) ** 2, rows * 2

    torch.manual_seed(0)
    a, b = (torch.randn(2, 2, dtype=dtype, requires_grad=True) for _ in range(2))
    with x64():
        wrapped, arguments = db.wrap(stage(f), "jax"), (a, b.T, torch.tensor([1]))
        assert torch.autograd.gradcheck(wrapped, arguments, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(
            wrapped, arguments, fast_mode=True, check_fwd_over_rev=True
        )


@pytest.mark.parametrize("stage", [lambda f: f, jax.jit], ids=["eager", "jitted"])
def test_gradcheck_through_jax_and_back_to_torch(stage):
    inner = db.wrap(lambda a: torch.sin(a) * a.sum(), "torch")
    x = torch.tensor([0.5, 1.0], dtype=torch.float64, requires_grad=True)
    with x64():
        wrapped = db.wrap(stage(lambda a: inner(a * a)), "jax")
        assert torch.autograd.gradcheck(wrapped, x, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(wrapped, x)


@ways("autograd", "autograd of jitted", "func", "func of jitted")
def test_narrowing_keeps_the_inputs_dtype_in_its_gradient(way):
    x = torch.tensor(VALUES).double()
    with pytest.raises(db.DTypeError, match=r"argument 0: .*narrow=True"):
        way.caller.grad(way.wrap(jnp.sum))(x)
    f = way.wrap(lambda x, rows: (x[rows] ** 2).sum(), narrow=True)
    way.assert_same(way.caller.grad(f)(x, torch.arange(2)), 2 * x)


@ways("jax", "jit")
def test_narrowing_results(way):
    def f(x):
        return (x.double() ** 2).sum(), x.argmax()

    x = jnp.asarray(VALUES)
    with pytest.raises(db.DTypeError, match=r"result\[0\]: .*narrow=True"):
        way.caller.grad(lambda x: way.wrap(f)(x)[0])(x)
    wrapped = way.wrap(f, narrow=True)
    way.assert_same(way.caller.grad(lambda x: wrapped(x)[0])(x), 2 * x)
    way.assert_same(jax.jit(wrapped)(x), ((x**2).sum(), x.argmax()))
    with pytest.raises(Exception, match="1099511627776"):
        jax.jit(way.wrap(lambda x: x.argmax() * 0 + 2**40, narrow=True))(x).block_until_ready()


@ways()
def test_a_tensor_of_a_third_framework_is_read_as_it_was(way):
    weights, x = VALUES.copy(), way.caller.array(VALUES)
    f = way.wrap(lambda x, weights: (x * weights).sum())

    def loss(x):
        y = f(x, weights)
        weights[...] = 0
        return y

    way.assert_same(way.caller.grad(loss)(x), x)


@ways("autograd", "func", "jax", "jit", "grad of jit")
def test_a_function_without_gradients_says_so(way):
    f = db.wrap(np.sin, "numpy", returns=lambda x: x)
    x = way.caller.array(VALUES)
    with pytest.raises(db.BridgeError, match=r"sin\(\) is written for numpy, and gradients cross"):
        way.caller.grad(lambda x: (f(x) + x).sum())(x)
    # Its result may still be used beside a gradient.
    constant = torch.Tensor.detach if way.caller.name == "torch" else jax.lax.stop_gradient
    found = way.caller.grad(lambda x: (constant(f(x)) * x).sum())(x)
    way.assert_same(found, way.caller.xp.sin(x))


@ways("autograd", "func", "jax")
@pytest.mark.parametrize("returns", [None, lambda x: x.sum()])
def test_a_python_number_is_no_silent_constant(way, returns):
    f = db.wrap(lambda x: float(x.sum()), "numpy", returns=returns)
    with pytest.raises(db.BridgeError, match="gradient"):
        way.caller.grad(lambda x: f(x) + x.sum())(way.caller.array(VALUES))


@ways("autograd", "func", "jax", "jit")
def test_a_private_generator_gives_the_true_gradient_or_an_error(way):
    generator, masks = np.random.default_rng(0), []

    def f(x):
        masks.append(generator.random(x.shape, np.float32))
        return (x * way.callee.array(masks[-1])).sum()

    wrapped, x = way.wrap(f, returns=lambda x: x.sum()), way.caller.array(VALUES)
    if type(way.caller).__name__ in ("Autograd", "Jax"):
        way.assert_same(way.caller.grad(wrapped)(x), way.caller.array(masks[0]))
        assert len(masks) == 1
    else:
        with pytest.raises(Exception, match="draws random numbers from a generator of its own"):
            jax.block_until_ready(way.caller.grad(wrapped)(x))
    grad = way.caller.grad
    with pytest.raises(Exception, match="draws random numbers from a generator of its own"):
        jax.block_until_ready(grad(lambda x: (grad(wrapped)(x) * x).sum())(x))
