"""A decorated function means what the bare one does, in NumPy, JAX, TensorFlow, MLX and Paddle."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.frameworks.calls import received
from tests.frameworks.cases import cases
from tests.frameworks.natives import jax_with_permuted_arrays
from tests.support import element_strides, need, run_child

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")
ROW_MAJOR = ("C", "dense", "rows", None)


def both(case, weights, view=None):
    """The decorated function and the bare one, each of the case's base."""

    def bare(x):
        return x * x * x * weights

    view = view or case.view
    return [lambda base, f=f: f(view(base)) for f in (case.decorated(bare), bare)]


class Labelled(np.ndarray):
    """It has no `__array_finalize__`, so NumPy itself would drop its attributes."""


def labelled(array):
    array = array.view(Labelled)
    array.label = "kept"
    return array


def masked(array):
    return np.ma.masked_array(array, array > 0, fill_value=7)


@pytest.mark.parametrize("dress", [labelled, masked])
def test_an_array_keeps_its_class_and_attributes(dress):
    for case in cases(100, 0):
        x = dress(case.view(case.base))
        found = case.decorated(lambda x: x)(x)
        assert (type(found), found.tolist()) == (type(x), x.tolist())
        for name in "label", "fill_value":
            assert getattr(found, name, None) == getattr(x, name, None)
        case.assert_laid_out(found.shape, element_strides(found))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_still_multiplies_as_one():
    square = db.accepts(x=db.Spec("C"))(lambda x: x * x)
    assert square(np.matrix([[1, 2], [3, 4]]).T).tolist() == [[7, 15], [10, 22]]


JAX_TRANSFORMS = {
    "eager": lambda jax, f, x: f(x),
    "jit": lambda jax, f, x: jax.jit(f)(x),
    "grad": lambda jax, f, x: jax.grad(lambda x: f(x).sum())(x),
    "jvp": lambda jax, f, x: jax.jvp(f, (x,), (x + 1,))[1],
    "vmap": lambda jax, f, x: jax.vmap(f)(jax.numpy.stack([x, x + 1])),
}


@pytest.mark.parametrize("name", JAX_TRANSFORMS)
def test_jax_results_and_gradients(name):
    jax = need("jax")
    every_order = name != "eager" or jax_with_permuted_arrays() == "is right"
    for case in cases(10, name) if every_order else cases(10, name, orders=ROW_MAJOR):
        found, expected = (
            JAX_TRANSFORMS[name](jax, f, jax.numpy.asarray(case.base))
            for f in both(case, case.weights)
        )
        assert found.tolist() == expected.tolist(), case


def test_terms_are_checked_on_a_jax_tracer():
    jax = need("jax")
    x = np.ones((2, 3), "f")
    assert (
        jax.jit(lambda x: received(x, dtype="float32", shape=(..., 3), device="cpu"))(x).sum() == 6
    )
    for terms, error in [
        ({"dtype": {"int8", "int16"}}, db.DTypeError),
        ({"shape": (3, None)}, db.LayoutError),
        ({"shape": ("n", "n")}, db.LayoutError),
        ({"writable": True}, db.ReadOnlyError),
    ]:
        with pytest.raises(error, match="argument 'x'"):
            jax.jit(lambda x, terms=terms: received(x, **terms))(x)
    with pytest.raises(db.DTypeError, match="key"):
        jax.jit(lambda key: received(key, dtype="uint32"))(jax.random.key(0))


def test_jax_keeps_its_placement_and_weak_type():
    need("jax")
    code = f"""
        import jax, jax.numpy as jnp
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from tests.frameworks.calls import received

        def place(x):
            return x.sharding, x.weak_type, [shard.index for shard in x.addressable_shards]

        mesh, values = Mesh(jax.devices(), ["d"]), np.arange(24, dtype="f").reshape(4, 6)
        second = jax.devices()[1]
        arrays = [jax.device_put(values, NamedSharding(mesh, how)) for how in (P("d"), P())]
        arrays += [jax.device_put(values, second), jnp.asarray(values), jnp.full((4, 6), 2.0)]
        for x in arrays:
            assert received(x, dtype="float32", shape=(4, 6), device="cpu") is received(x, "C") is x
            copy = received(x, copy=True)
            assert place(copy) == place(x) and copy.committed == x.committed
            assert (copy + 0).tolist() == x.tolist() and not db.overlaps(copy, x)
            if {jax_with_permuted_arrays() == "is right"}:
                columns = received(x, "F")
                assert place(columns) == place(x) and (columns + 0).tolist() == x.tolist()
                assert db.from_dlpack(columns.addressable_data(0)).strides[0] == 1
            for terms in {{"shape": (2, 6)}}, {{"dtype": "int8"}}, {{"device": "cuda"}}:
                try:
                    received(x, **terms)
                except db.BridgeError:
                    print("refused")
    """
    printed = run_child(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    assert printed.split() == ["refused"] * 15


def tape(tf, f, x):
    with tf.GradientTape() as recorder:
        recorder.watch(x)
        y = f(x)
    return recorder.gradient(y, x)


def accumulator(tf, f, x):
    with tf.autodiff.ForwardAccumulator(x, x + 1) as recorder:
        y = f(x)
    return recorder.jvp(y)


TF_TRANSFORMS = {
    "eager": lambda tf, f, x: f(x),
    "tape": tape,
    "accumulator": accumulator,
    "function": lambda tf, f, x: tape(tf, tf.function(f), x),
    "vectorized_map": lambda tf, f, x: tf.vectorized_map(f, tf.stack([x, x + 1])),
}


@pytest.mark.parametrize("name", TF_TRANSFORMS)
def test_tensorflow_results_and_gradients(name):
    tf = need("tensorflow")
    for case in cases(12, name, orders=ROW_MAJOR):
        functions = both(case, case.weights, lambda x, c=case: tf.transpose(x, c.order)[c.index])
        found, expected = (TF_TRANSFORMS[name](tf, f, tf.constant(case.base)) for f in functions)
        assert found.numpy().tolist() == expected.numpy().tolist(), case


@pytest.mark.parametrize("terms", [{"order": "F"}, {"copy": True}, {"align": 4096}])
def test_a_tensorflow_column_and_variable_keep_their_gradient(terms):
    tf = need("tensorflow")
    for x in tf.ones((3, 1)), tf.Variable(tf.ones((3, 1))):
        assert tape(tf, lambda x: received(x, **terms) * 2 + x, x).numpy().tolist() == [[3]] * 3


def test_tf_function_checks_terms_and_still_converts_control_flow(caplog):
    tf = need("tensorflow")

    @db.accepts(x=db.Spec("C", dtype="float32", shape=("n", 2)), y=db.Spec(shape=("n",)))
    def sign(x, y):
        if tf.reduce_sum(x) > 0:
            return y
        return -y

    assert tf.function(sign)(-tf.ones((1, 2)), tf.ones(1)).numpy() == -1
    for shapes in ([None, 2], [None]), (None, None):
        loose = tf.function(sign, input_signature=[tf.TensorSpec(shape) for shape in shapes])
        assert loose(tf.ones((1, 2)), tf.ones(1)).numpy() == 1
    with pytest.raises(db.DTypeError, match="argument 'x'"):
        tf.function(sign)(tf.ones((1, 2), "int32"), tf.ones(1))
    with pytest.raises(db.LayoutError, match="argument 'y'"):
        tf.function(sign)(tf.ones((1, 2)), tf.ones(3))
    assert "could not transform" not in caplog.text


def mlx_cases(seed):
    """Its allocator gives no more than the natural alignment."""
    return [case for case in cases(70, seed) if "align" not in case.terms]


MLX_TRANSFORMS = {
    "eager": lambda mx, f, x: f(x),
    "grad": lambda mx, f, x: mx.grad(lambda x: f(x).sum())(x),
    "jvp": lambda mx, f, x: mx.jvp(f, [x], [x + 1])[1][0],
    "vmap": lambda mx, f, x: mx.vmap(f)(mx.stack([x, x + 1])),
}


@pytest.mark.parametrize("name", MLX_TRANSFORMS)
def test_mlx_results_and_gradients(name):
    mx = need("mlx.core")
    for case in mlx_cases(name):
        found, expected = (
            MLX_TRANSFORMS[name](mx, f, mx.array(case.base))
            for f in both(case, mx.array(case.weights))
        )
        assert found.tolist() == expected.tolist(), case


def test_mlx_gets_its_order_and_its_checks():
    mx = need("mlx.core")
    for case in mlx_cases(3):
        found = np.asarray(case.decorated(lambda x: x)(case.view(mx.array(case.base))))
        case.assert_laid_out(found.shape, element_strides(found))
    compiled = mx.compile(lambda x: received(x.T, "C", dtype="float32", shape=(3, 2)))
    for start in 0, 6:
        x = mx.arange(start, start + 6.0).reshape(2, 3)
        assert compiled(x).tolist() == x.T.tolist()
    with pytest.raises(db.LayoutError, match="argument 'x'"):
        compiled(mx.ones((2, 2)))


def test_paddle_results_and_gradients():
    paddle = need("paddle")
    for case in cases(30, 4):
        gradients = []
        for f in both(case, paddle.to_tensor(case.weights)):
            x = paddle.to_tensor(case.base, stop_gradient=False)
            gradients.append(paddle.grad(f(x).sum(), x)[0].tolist())
        assert gradients[0] == gradients[1], case


@pytest.mark.parametrize("declared", [None, (None, None)])
def test_an_extent_that_tensorflow_learns_late_is_checked_when_it_runs(declared):
    tf = need("tensorflow")

    @db.accepts(x=db.Spec(shape=(..., "n", 3)), y=db.Spec(shape=("n", None)))
    def scaled(x, y):
        return x * y

    signature = [tf.TensorSpec(declared)]
    both = tf.function(scaled, input_signature=signature * 2)
    constant = tf.ones((2, 1))
    one = tf.function(lambda x: scaled(x, constant), input_signature=signature)
    assert both(tf.ones((2, 3)), constant).shape == one(tf.ones((2, 3))).shape == (2, 3)
    for shape in (1, 3), (2, 1):  # either would broadcast
        for call in one, lambda x: both(x, constant):
            with pytest.raises(tf.errors.InvalidArgumentError, match="needs shape"):
                call(tf.ones(shape))
