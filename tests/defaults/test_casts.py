"""A cast gives the nearest value or raises, whichever library makes it."""

import contextlib
from fractions import Fraction

import numpy as np
import pytest

import dlpack_bridge as db
from tests.exchange import arithmetic
from tests.exchange.arithmetic import FLOATS, REFUSED
from tests.support import need, run_child

torch, jax, jnp, ml_dtypes = map(need, ("torch", "jax", "jax.numpy", "ml_dtypes"))

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")

SMALL = ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz"]
WIDE = ["float64", "float32", "int64", "uint64", "int32", "uint32", "int16"]


def hard_values(source, target):
    """An array of the values beside the target's midpoints that fit, and what they must become."""
    digits = FLOATS[target].digits
    midpoints = [
        sign * (2**digits + odd) * Fraction(2) ** (exponent - digits)
        for sign in (1, -1)
        for odd in (1, 3, 2**digits - 1)
        for exponent in (-9, 0, 6, 14, 24, 25, 30, 31, 37, 38, 39, 51, 52, 53, 62, 63)
    ]
    values = {value for mark in midpoints for value in arithmetic.neighbours(mark, source)}
    values |= {value for value in arithmetic.edge_values(source, target) if type(value) is Fraction}
    # JAX and TensorFlow flush what is subnormal in float32.
    values = sorted(value for value in values if value == 0 or abs(value) > 2**-125)
    values = [value for value in values if arithmetic.cast(value, target) is not REFUSED]
    array = np.array([*map(float if source in FLOATS else int, values)], source)
    return array, [float(arithmetic.cast(value, target)) for value in values]


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def by_torch(array, target):
    cast = torch.vmap(lambda x: db.convert(x, "torch", dtype=target))
    return cast(torch.from_numpy(array)).double()


def by_jax(array, target):
    weak = jax._src.lax.lax._convert_element_type(jnp.asarray(array), weak_type=True)
    return db.convert(weak, "jax", dtype=target)


def by_tensorflow(array, target):
    tf = need("tensorflow")
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(array))
        return db.convert(x, x, dtype=target).numpy()


def by_paddle(array, target):
    x = need("paddle").to_tensor(array, stop_gradient=False)
    return db.convert(x, x, dtype=target).astype("float32").numpy()


def by_mlx(array, target):
    mx = need("mlx.core")
    x = mx.array(array, getattr(mx, array.dtype.name))
    return db.convert(x, x, dtype=target).astype(mx.float32)


def by_masked_array(array, target):
    return db.convert(np.ma.array(array), "numpy", dtype=target).data


CASTS = {
    "numpy": (lambda array, target: db.convert(array, "numpy", dtype=target), WIDE, SMALL),
    "list": (lambda array, target: db.convert(array.tolist(), "numpy", dtype=target), WIDE, SMALL),
    "masked": (by_masked_array, WIDE, SMALL),
    "torch": (by_torch, [name for name in WIDE if name != "uint64"], SMALL),
    "jax": (by_jax, WIDE, SMALL),
    "tensorflow": (by_tensorflow, WIDE[:2], SMALL[:4]),
    "paddle": (by_paddle, ["float64", "float32", "int64", "int32"], SMALL[:4]),
    "mlx": (by_mlx, WIDE, SMALL[:2]),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", CASTS)
def test_every_value_becomes_the_nearest(name):
    cast, sources, targets = CASTS[name]
    for source in sources:
        for target in targets:
            array, expected = hard_values(source, target)
            found = np.asarray(cast(array, target)).astype("float64")
            assert found.tolist() == expected, (source, target)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", CASTS)
def test_infinity_nan_and_the_sign_of_zero_survive(name):
    array = np.array([np.inf, -np.inf, np.nan, -0.0, 0.0, -1e-300])
    for target in SMALL[:2]:
        found = np.asarray(CASTS[name][0](array, target)).astype("float64")
        assert str(found.tolist()) == "[inf, -inf, nan, -0.0, 0.0, -0.0]"


def torch_gradient(function, array):
    function(x := torch.tensor(array, requires_grad=True)).backward(torch.ones(len(array)))
    return x.grad


def tensorflow_gradient(function, array):
    tf = need("tensorflow")
    with tf.GradientTape() as tape:
        result = function(x := tf.Variable(array))
    return tape.gradient(result, x)


def paddle_gradient(function, array):
    x = need("paddle").to_tensor(array, stop_gradient=False)
    function(x).astype("float32").sum().backward()
    return x.grad


def mlx_gradient(function, array):
    mx = need("mlx.core")
    return mx.grad(lambda x: function(x).sum())(mx.array(array, mx.float64))


def jax_gradient(function, array):
    return jax.grad(lambda x: function(x).sum())(jnp.asarray(array))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "gradient", [torch_gradient, tensorflow_gradient, paddle_gradient, mlx_gradient, jax_gradient]
)
def test_the_nearest_value_keeps_its_gradient(gradient):
    def cast(x):
        result = db.convert(x, x, dtype="float16")
        assert [bool(result[0] == 65504), bool(result[1] == 1 + 2**-10)] == [True, True]
        return result

    array = np.array([65519.999, 1 + 2**-11 + 2**-40, np.inf, 0])
    assert np.asarray(gradient(cast, array)).tolist() == [1, 1, 1, 1]
    with pytest.raises(db.DTypeError, match=r"65520\.0 at index \(0,\)"):
        gradient(cast, np.array([65520.0]))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_each_part_of_a_complex_number_becomes_the_nearest():
    array, expected = hard_values("float64", "float16")
    x = torch.tensor(array + 1j * array[::-1], requires_grad=True)
    result = db.convert(x, "torch", dtype="complex32")
    assert result.requires_grad
    assert (result.real.tolist(), result.imag.tolist()) == (expected, expected[::-1])


def test_a_large_integer_in_a_list_is_rounded_once():
    for exponent in 60, 100:
        step = 2 ** (exponent - 23)
        above = 2**exponent + step // 2 + 1
        result = db.convert([above, -above, above - 2, 0.5], "numpy", dtype="float32")
        assert result.tolist() == [2**exponent + step, -(2**exponent) - step, 2**exponent, 0.5]
    rows = [np.array([2**60 + 2**36 + 1]), np.array([0.5])]
    assert db.convert(rows, "jax", dtype="float64", narrow=True)[0].item() == 2**60 + 2**37


def exported(function):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    return lambda x: torch.export.export(module, (x,), strict=False).module()(x)


def made_fx(function):
    return lambda x: need("torch.fx.experimental.proxy_tensor").make_fx(function)(x)(x)


TRACES = {
    "jax.jit": lambda: (jax.jit, jnp.array),
    "jax.vmap": lambda: (jax.vmap, jnp.array),
    "tf.function": lambda: (
        lambda function: need("tensorflow").function(function, autograph=False),
        need("tensorflow").constant,
    ),
    "mx.compile": lambda: (need("mlx.core").compile, need("mlx.core").array),
    "torch.export": lambda: (exported, torch.tensor),
    "make_fx": lambda: (made_fx, torch.tensor),
    "torch.jit.trace": lambda: (lambda f: lambda x: torch.jit.trace(f, x)(x), torch.tensor),
}


@pytest.mark.parametrize("name", TRACES)
@pytest.mark.parametrize(
    ("source", "target", "action"),
    [
        *(("float32", "float16", "copy"), ("float16", "float32", "copy")),
        *(("int8", "int32", "copy"), ("int32", "float32", "copy"), ("bool", "int8", "copy")),
        *(("float32", "int32", "refuse"), ("int32", "int8", "refuse"), ("int8", "uint8", "refuse")),
        *(("int32", "bool", "refuse"), ("float32", "bool", "refuse")),
        ("int32", "float16", "refuse"),
    ],
)
def test_a_tracer_is_cast_only_if_no_value_can_wrap(name, source, target, action):
    trace, make = TRACES[name]()
    actions = set()

    def cast(x):
        actions.add(db.explain(x, x, dtype=target).action)
        return db.convert(x, x, dtype=target)

    refusal = pytest.raises(db.DTypeError, match="use the framework's own cast")
    with refusal if action == "refuse" else contextlib.nullcontext():
        result = np.asarray(trace(cast)(make(np.array([0, 1], source))))
        np.testing.assert_array_equal(result, np.array([0, 1], target), strict=True)
    assert actions == {action}


def test_a_tracer_of_floats_is_cast_as_by_astype():
    def cast(x):
        assert "refused" not in str(db.explain(x, "jax", dtype="float16"))
        return db.convert(x, "jax", dtype="float16")

    x = jnp.array([1e6, 0.1])
    assert jax.jit(cast)(x).tolist() == x.astype("float16").tolist()


def test_narrow_under_jit():
    def add(x):
        ids = db.convert(np.array([1, 2]), "jax", narrow=True)
        return db.convert(x, "jax", dtype="int64", narrow=True) + ids

    x = jnp.array([3, 4])
    assert jax.jit(add)(x).tolist() == [4, 6]
    assert jax.jit(db.wrap(torch.argmax, "torch", narrow=True))(x) == 1


def test_a_sparse_tensor_is_not_cast_unchecked():
    x = torch.tensor([1e6]).to_sparse().requires_grad_()
    assert db.convert(x, "torch", dtype="float64").to_dense().tolist() == [1e6]
    with pytest.raises(db.DTypeError, match=r"stored values.*does not fit float16"):
        db.convert(x, "torch", dtype="float16")


def test_a_broadcast_is_not_scanned_to_its_end():
    printed = run_child(
        """
        import torch
        x = np.broadcast_to(np.complex64(1), (2**20, 2**20))
        print(db.explain(x, "numpy", dtype="float32").action)
        rows = torch.tensor([[1.0], [300]], requires_grad=True).expand(2, 2**40)
        for x, dtype in (x, "float32"), (rows, "int8"):
            try:
                db.convert(x, x, dtype=dtype)
            except db.DTypeError as error:
                print(error)
        """,
        timeout=120,
    )
    action, complex_refusal, misfit = printed.splitlines()
    assert action == "refuse"
    assert "imaginary part" in complex_refusal
    assert "300.0 at index (1, 0)" in misfit
