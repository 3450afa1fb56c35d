"""`batched` and `vjp`, and the uses of forward mode."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.layers import square_with
from tests.functions.sides import VALUES, jax, jnp, torch, ways, x64

MAPPING = ways("func", "jax", "jit")


def staged(way, f):
    return jax.jit(f) if type(way.caller).__name__ == "Jit" else f


def counted(function, shapes):
    def f(*arrays):
        if type(arrays[0]).__name__ not in ("FakeTensor", "DynamicJaxprTracer"):
            shapes.append(tuple(arrays[0].shape))
        return function(*arrays)

    return f


@MAPPING
def test_a_batched_function_is_called_once(way):
    shapes, vmap, x = [], way.caller.vmap, way.caller.array(np.ones((100, 100), "f"))
    f = db.wrap(counted(np.sin, shapes), "numpy", returns=lambda x: x, batched=True)
    way.assert_same(staged(way, vmap(vmap(f), 1))(x), way.caller.xp.sin(x))
    assert shapes == [(100, 100)]


def test_the_loop_runs_inside_one_callback():
    shapes = []
    f = jax.vmap(db.wrap(counted(np.sin, shapes), "numpy", returns=lambda x: x))
    assert [each.primitive.name for each in jax.make_jaxpr(f)(VALUES).eqns] == [
        "dlpack_bridge_callback"
    ]
    np.testing.assert_allclose(jax.jit(f)(VALUES), np.sin(VALUES), 1e-6)
    assert shapes == [(3,), (3,)]


@pytest.mark.parametrize("callee", ["numpy", "torch", "tensorflow", db.Tensor])
def test_each_element_gets_its_own_arguments_and_keeps_its_result(callee):
    buffer = np.zeros(3, "f")

    def f(x, shared):
        buffer[...] = db.convert(x, "numpy") + db.convert(shared, "numpy")
        if callee in ("numpy", "torch"):
            shared += 1
        return buffer

    wrapped = db.wrap(f, callee, returns=lambda x, shared: x)
    found = jax.jit(jax.vmap(wrapped, (0, None)))(VALUES, jnp.ones(3))
    np.testing.assert_array_equal(found, VALUES + 1)


SHAPES = {
    "shared weights": (lambda xp: lambda x, w: xp.tanh(x @ w), (3,), (3, 2)),
    "a shared row": (lambda xp: lambda x, w: x * w, (3,), (3,)),
    "a number and a row": (lambda xp: lambda x, w: x * w, (), (3,)),
    "a row and a matrix": (lambda xp: lambda x, w: x * w, (3,), (3, 3)),
    "a result of the shared input": (lambda xp: lambda x, w: (x * w, w * 2), (3,), (3,)),
}


@MAPPING
@pytest.mark.parametrize("name", SHAPES)
def test_a_batch_as_long_as_another_axis(way, name):
    write, element, shared = SHAPES[name]
    rng, side = np.random.default_rng(0), way.caller
    x, w = (side.array(rng.random(shape, np.float32)) for shape in ((3, *element), shared))

    def results(f):
        def loss(x, w):
            return sum((y**2).sum() for y in jax.tree.leaves(f(x, w)))

        each = [f, side.grad(loss), lambda x, w: side.grad(lambda w: loss(x, w))(w)]
        found = [side.vmap(g, (0, None))(x, w) for g in each]
        return found, side.grad(lambda w: side.vmap(loss, (0, None))(x, w).sum())(w)

    functions = way.pair(write, batched=True)
    way.assert_same(*(staged(way, lambda f=f: results(f))() for f in functions))


@MAPPING
def test_every_pair_and_derivatives_in_one_call(way):
    shapes, side = [], way.caller
    a, b = side.array(VALUES), side.array(np.float32(np.arange(12).reshape(4, 3)))

    def pairs(f):
        return side.vmap(side.vmap(f, (0, None)), (None, 0))(a, b)

    def slopes(f):
        return side.vmap(side.hessian(lambda x: f(x, x * x)))(b)

    def distance(x, y):
        return ((x - y) ** 2).sum(-1)

    f = way.wrap(counted(distance, shapes), batched=True)
    way.assert_same(staged(way, lambda: pairs(f))(), pairs(distance))
    assert shapes == [(4, 2, 3)]
    way.assert_same(staged(way, lambda: slopes(f))(), slopes(distance), 1e-4)


@MAPPING
def test_a_function_that_does_not_broadcast(way):
    x = way.caller.array(VALUES)

    def total(**keywords):
        f = db.wrap(np.sum, "numpy", returns=lambda x: x.sum(), **keywords)
        return jax.block_until_ready(staged(way, way.caller.vmap(f))(x))

    with pytest.raises(Exception, match="drop batched=True"):
        total(batched=True)
    way.assert_same(total(), x.sum(1))


def sine_and_cosine():
    """NumPy code, each of whose gradients is the other."""
    keywords = {"returns": lambda x, scale=1: x, "batched": True}

    def wrapped(function, slope):
        def vjp(cotangent, result, x, scale=1):
            return (cotangent * slope(x, scale),)

        return db.wrap(lambda x, scale=1: scale * function(x), "numpy", vjp=vjp, **keywords)

    sine = wrapped(np.sin, lambda x, scale: cosine(x, scale=scale))
    cosine = wrapped(np.cos, lambda x, scale: sine(x, scale=-scale))
    return sine, cosine


TRANSFORMS = {
    "grad": lambda side, f: side.grad(lambda x: (f(x) ** 2).sum()),
    "second order": lambda side, f: side.grad(
        lambda x: (side.grad(lambda x: f(x).sum())(x) ** 2).sum()
    ),
    "jvp": lambda side, f: lambda x: side.jvp(f, (x,), (x * x,)),
    "grad of vmap": lambda side, f: side.grad(lambda x: (side.vmap(f, 1)(x) ** 2).sum()),
    "vmap of grad": lambda side, f: side.vmap(side.grad(lambda x: f(x).sum())),
    "hessian": lambda side, f: side.hessian(lambda x: (f(x) ** 2).sum()),
    "jacfwd of jacfwd": lambda side, f: side.jacfwd(side.jacfwd(f)),
}


@ways("autograd", "func", "jax", "jit", "grad of jit")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_gradient_for_numpy_code(way, name):
    if type(way.caller).__name__ == "Autograd" and name == "vmap of grad":
        pytest.skip("PyTorch has no autograd.grad under vmap")
    sine, x = sine_and_cosine()[0], way.caller.array(VALUES)
    functions = lambda x: sine(x, scale=2), lambda x: 2 * way.caller.xp.sin(x)
    way.assert_same(*(staged(way, TRANSFORMS[name](way.caller, f))(x) for f in functions), 1e-4)


def test_gradcheck_of_a_given_gradient():
    x = torch.tensor(VALUES, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(sine_and_cosine()[0], x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(sine_and_cosine()[0], x, check_fwd_over_rev=True)


@ways("autograd", "func", "jax", "jit")
def test_trees_ties_constants_and_none(way):
    def f(tree, weights, rows, x):
        return {"y": tree["a"][0] * weights * x, "rows": rows}

    def vjp(cotangent, result, tree, weights, rows, x):
        assert all(isinstance(each, way.caller.type) for each in (result["y"], weights))
        seed = cotangent["y"] * weights
        return {"a": [seed * x, None], "b": None}, None, None, seed * tree["a"][0]

    returns = lambda tree, weights, rows, x: {"y": x, "rows": rows}  # noqa: E731
    wrapped, x = db.wrap(f, "numpy", returns=returns, vjp=vjp), way.caller.array(VALUES)
    rows = way.caller.array(np.int32([1]))

    def loss(x):
        return wrapped({"a": [x, x * 2], "b": x * 3}, VALUES, rows, x)["y"].sum()

    way.assert_same(way.caller.grad(loss)(x), 2 * x * x)


@ways("autograd", "func", "jax", "jit")
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_it_takes_the_place_of_the_frameworks_own_gradient(way, framework):
    f = db.wrap(lambda x: x.round(), framework, vjp=lambda cotangent, *_: cotangent)
    x = way.caller.array(VALUES)
    way.assert_same(way.caller.grad(lambda x: (f(x) ** 2).sum())(x), 2 * x.round())


@ways("autograd", "jax")
@pytest.mark.parametrize(
    ("vjp", "message"),
    [
        (lambda dy, y, x, w: (dy,), "for each of the 2 positional arguments"),
        (lambda dy, y, x, w: (dy.T, None), r"argument 0: found a gradient of shape \(3, 2\)"),
        (lambda dy, y, x, w: (dy, dy), "must give a list a gradient of the same structure"),
    ],
)
def test_a_gradient_that_does_not_fit(way, vjp, message):
    f = db.wrap(lambda x, w: x * w[0], "numpy", vjp=vjp)
    with pytest.raises(db.BridgeError, match=message):
        way.caller.grad(lambda x: f(x, [x * 2]).sum())(way.caller.array(VALUES))


@ways("autograd", "jax")
def test_a_keyword_argument_gets_no_silent_zero(way):
    def vjp(dy, y, x, *rest, w=None):
        return (dy * w,) if w is not None else (dy * rest[0], dy * x)

    f, x = db.wrap(lambda x, w: x * w, "numpy", vjp=vjp), way.caller.array(VALUES)
    with pytest.raises(db.BridgeError, match="keyword argument 'w'; pass it by position"):
        way.caller.grad(lambda x: f(x, w=x * 1).sum())(x)
    way.assert_same(way.caller.grad(lambda x: f(x, x * 1).sum())(x), 2 * x)


@ways("autograd", "func", "jax", "jit")
def test_forward_mode_without_a_gradient_is_no_silent_zero(way):
    def cut(dy, y, x):
        return db.wrap(np.multiply, "numpy", returns=lambda dy, _: dy)(dy, x)

    x = way.caller.array(VALUES)
    for vjp in None, cut:
        f = db.wrap(lambda x: x * x / 2, "numpy", returns=lambda x: x, vjp=vjp)
        with pytest.raises(db.BridgeError, match="vjp="):
            staged(way, lambda x, f=f: way.caller.jvp(f, (x,), (x,)))(x)
    way.assert_same(way.caller.grad(lambda x: f(x).sum())(x), x)


def test_forward_mode_when_only_one_gradient_leaves_autograd():
    def tangent(second):
        f = db.wrap(np.multiply, "numpy", vjp=lambda dy, y, a, b: (dy * b, second(dy * a)))
        return torch.func.jvp(lambda x: f(x * 1, x * 1), (x,), (x,))[1]

    x = torch.tensor(VALUES)
    with pytest.raises(db.BridgeError, match="leaves autograd"):
        tangent(torch.Tensor.detach)
    torch.testing.assert_close(tangent(lambda gradient: gradient), 2 * x * x)
    torch.testing.assert_close(tangent(lambda gradient: None), x * x)


@ways("jax", "jit")
def test_a_backward_pass_that_leaves_autograd(way):
    square = square_with(lambda x, seed: 2 * x.detach() * seed.detach())
    f = way.wrap(lambda x: square(x) + x)
    with pytest.raises(Exception, match="write its backward pass with PyTorch's operators"):
        jax.block_until_ready(staged(way, jax.jacfwd(f))(jnp.asarray(VALUES)))


def test_an_implicit_solver():
    """Backward Euler by Newton's method on a stiff system, and the gradient of its solution."""

    def solution(field, rate):
        def step(y, _):
            def residual(new):
                return new - y - 0.1 * field(new, rate)

            def newton(f, new):
                for _ in range(4):
                    new -= jnp.linalg.solve(jax.jacfwd(f)(new), f(new))
                return new

            def solve(linear, b):
                return jnp.linalg.solve(jax.jacfwd(linear)(b), b)

            return jax.lax.custom_root(residual, y, newton, solve), None

        return jax.lax.scan(step, jnp.array([1.0, 0.5]), length=3)[0].sum()

    def write(xp):
        return lambda y, rate: xp.stack([y[1], rate * (1 - y[0] ** 2) * y[1] - y[0]])

    def both(field):
        return jax.jit(jax.value_and_grad(lambda rate: solution(field, rate)))(20.0)

    with x64():
        np.testing.assert_allclose(both(db.wrap(write(torch), "torch")), both(write(jnp)), 1e-9)


def test_a_linear_function_can_be_transposed():
    matrix, x = torch.tensor(VALUES), jnp.ones(3)
    transposed = jax.linear_transpose(db.wrap(lambda x: matrix @ x, "torch"), x)
    np.testing.assert_allclose(transposed(jnp.ones(2))[0], VALUES.sum(0), 1e-6)


def test_a_vjp_under_vmap_inside_forward_mode():
    def vjp(dy, y, x, w):
        return product(dy, w), product(dy, x)

    def hessian_of(function):
        mapped = torch.func.vmap(function, (1, None))
        return torch.func.hessian(lambda x, w: mapped(x, w).square().sum(), (0, 1))(x, x[:, 0] + 1)

    product = db.wrap(np.multiply, "numpy", returns=lambda x, w: x, vjp=vjp)
    x = torch.arange(6.0).reshape(2, 3)
    torch.testing.assert_close(hessian_of(product), hessian_of(torch.mul))
