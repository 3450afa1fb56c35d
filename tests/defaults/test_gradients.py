"""A gradient or a trace that a result would cut is refused, and the error's cure works."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need, need_drjit, run_child

pytestmark = pytest.mark.filterwarnings(
    "error::dlpack_bridge.BridgeWarning", "ignore::DeprecationWarning"
)


class Proxy:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


DOORS = {
    "convert": lambda x: db.convert(x, "numpy"),
    "convert with a copy": lambda x: db.convert(x, "numpy", copy=True),
    "convert_tree": lambda x: db.convert_tree([x], "numpy"),
    "convert_tree with a dtype": lambda x: db.convert_tree([x], "numpy", dtype="float64"),
    "from_dlpack": db.from_dlpack,
    "to_dlpack": db.to_dlpack,
    "require": lambda x: db.require(x, "C"),
    "copyto": lambda x: db.copyto(np.empty(3, "f"), x),
    "dltensor": lambda x: db.abi.dltensor(x),
    "a list": lambda x: db.convert([x, x], "numpy"),
    "a list to accepts": lambda x: db.accepts(x=db.Spec())(lambda x: x)([x, x]),
}
each_door = pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
CURE = r"convert\(x, db\.Tensor, detach=True\)"


def assert_refused_until_cured(door, x, cause):
    with pytest.raises(db.BridgeError, match=f"{cause}.*{CURE}"):
        door(x)
    assert db.explain(x, "numpy").action == "refuse"
    assert db.explain(x, "numpy", detach=True).action == "share"
    door(db.convert(x, db.Tensor, detach=True))


def trace_with(tracer, function, x):
    if tracer == "jit":
        return need("torch").jit.trace(function, x, check_trace=False)
    return need("torch.fx.experimental.proxy_tensor").make_fx(function)(x)


@each_door
def test_a_tensor_that_requires_grad(door):
    assert_refused_until_cured(door, need("torch").ones(3, requires_grad=True), "requires grad")


@each_door
def test_a_dual_tensor(door):
    torch, forward_ad = need("torch"), need("torch.autograd.forward_ad")
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(3), torch.ones(3))
        assert_refused_until_cured(door, dual, "gradient")
        door(dual.detach())
        door(torch.ones(3))


@each_door
@pytest.mark.parametrize("tracer", ["jit", "fx"])
def test_a_pytorch_trace(door, tracer):
    torch = need("torch")
    constant, weight = torch.ones(3), torch.ones(3, requires_grad=True)

    def function(x):
        for traced in x, x * 2, torch.zeros(3):
            assert_refused_until_cured(door, traced, "tracing")
        door(constant)
        with torch.no_grad():
            door(weight)
        return x + constant

    traced = trace_with(tracer, function, torch.ones(3))
    assert traced(torch.zeros(3)).tolist() == [1, 1, 1]
    with torch.device("cpu"):  # a mode that traces nothing
        door(torch.ones(3))


@each_door
def test_a_watched_tensorflow_tensor(door):
    tf = need("tensorflow")
    x, variable = tf.ones(3), tf.Variable(tf.ones(3))
    with tf.GradientTape() as tape:
        door(x)
        tape.watch(x)
        for watched in x, x * 2, variable:
            assert_refused_until_cured(door, watched, "gradient")
        door(tf.stop_gradient(x))
        with tape.stop_recording():
            door(x)
    with tf.autodiff.ForwardAccumulator(x, x):
        assert_refused_until_cured(door, x * 2, "gradient")
    door(x)


@each_door
def test_an_array_under_an_mlx_transform(door):
    mx = need("mlx.core")
    constant = mx.ones(3)

    def function(x):
        for followed in x, x * 2:
            assert_refused_until_cured(door, followed, "gradient")
        door(constant * 2)
        assert db.convert(x.argmax(), "numpy") == 0
        return x.sum()

    assert mx.grad(function)(mx.ones(3)).tolist() == [1, 1, 1]
    assert mx.jvp(function, [constant + 0], [constant])[1][0] == 3
    door(constant)


@pytest.mark.parametrize(
    "prelude", ["", "import ctypes; ctypes.PyDLL = lambda path: 1 / path.size"]
)
def test_mlx_is_asked_even_if_its_first_import_is_inside_a_transform(prelude):
    need("mlx.core")
    code = f"""
        import mlx.core as mx
        {prelude}
        def function(x):
            print(db.explain(x, "numpy").action)
            return x.sum()
        mx.grad(function)(mx.ones(3))
        function(mx.ones(3))
        mx.grad(function)(mx.ones(3))
    """
    assert run_child(code).split() == ["refuse", "share", "refuse"]


def test_a_proxy_hides_no_gradient_and_takes_the_cure():
    torch, forward_ad = need("torch"), need("torch.autograd.forward_ad")
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(3), torch.ones(3))
        for x in dual, torch.ones(3, requires_grad=True):
            assert_refused_until_cured(db.from_dlpack, Proxy(x), "grad")
    with torch.no_grad():
        assert db.convert(Proxy(x), "numpy").tolist() == [1, 1, 1]


def test_the_forward_pass_of_a_custom_gradient_is_taken():
    torch, forward_ad = need("torch"), need("torch.autograd.forward_ad")

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return db.convert(db.convert(x, "numpy") * 2, "torch")

        backward = jvp = staticmethod(lambda context, slope: slope * 2)

    x = torch.ones(3, requires_grad=True)
    Double.apply(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    with forward_ad.dual_level():
        result = Double.apply(forward_ad.make_dual(torch.ones(3), torch.ones(3)))
        assert forward_ad.unpack_dual(result).tangent.tolist() == [2, 2, 2]
    traced = torch.jit.trace(lambda x: Double.apply(x), torch.ones(3))
    assert traced(torch.zeros(3)).tolist() == [0, 0, 0]


def test_the_forward_pass_of_a_paddle_layer_is_taken():
    paddle = need("paddle")

    class Double(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, x):
            return db.convert(db.convert(x, "numpy") * 2, "paddle")

        backward = staticmethod(lambda context, slope: slope * 2)

    x = paddle.to_tensor([1.0, 1, 1], stop_gradient=False)
    Double.apply(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    assert_refused_until_cured(db.from_dlpack, x, "requires grad")


def test_jax_and_tensorflow_serve_a_custom_gradient_and_constants():
    jax, tf = need("jax"), need("tensorflow")
    constant = jax.numpy.ones(3)
    assert jax.jit(lambda x: x + db.convert(constant, "numpy"))(1.0).tolist() == [2, 2, 2]

    @tf.custom_gradient
    def double(x):
        return db.convert(db.convert(x, "numpy", detach=True) * 2, x), lambda slope: slope * 2

    variable = tf.Variable(tf.ones(3))
    with tf.GradientTape() as tape:
        result = double(variable * 1)
    assert tape.gradient(result, variable).numpy().tolist() == [2, 2, 2]


@pytest.mark.parametrize("kind", ["dual", "jit", "fx", "tape", "mlx"])
def test_calls_that_only_read_take_them_all(kind, tmp_path):
    def read(x):
        db.save(tmp_path / "x", {"x": x})
        db.testing.assert_close(x, np.ones(3, "f"))
        assert db.overlaps(x, x)
        return x.sum() if kind == "mlx" else x + 1

    if kind == "dual":
        torch, forward_ad = need("torch"), need("torch.autograd.forward_ad")
        with forward_ad.dual_level():
            read(forward_ad.make_dual(torch.ones(3), torch.ones(3)))
    elif kind == "tape":
        with need("tensorflow").GradientTape():
            read(need("tensorflow").Variable([1.0, 1, 1]))
    elif kind == "mlx":
        need("mlx.core").grad(read)(need("mlx.core").ones(3))
    else:
        trace_with(kind, read, need("torch").ones(3))
    assert db.load(tmp_path / "x")["x"].tolist() == [1, 1, 1]


class Learned:
    """A tensor of a library that we do not know."""

    def __init__(self, requires_grad):
        self.values, self.requires_grad = np.ones(3, "f"), requires_grad


PROTOCOLS = {
    "__dlpack__": lambda self, **keywords: self.values.__dlpack__(**keywords),
    "__array__": lambda self, dtype=None, copy=None: self.values,
    "__array_interface__": property(lambda self: self.values.__array_interface__),
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_unknown_object_that_requires_grad(protocol):
    cls = type("Unknown", (Learned,), {protocol: PROTOCOLS[protocol]})
    for door in db.from_dlpack, DOORS["convert"], db.accepts(x=db.Spec("C"))(lambda x: x):
        assert_refused_until_cured(door, cls(True), "requires grad")
        assert door(cls(False)).tolist() == [1, 1, 1]


def test_a_column_named_requires_grad_is_only_a_column():
    frame = need("pandas").DataFrame({"requires_grad": [True, True]})
    assert db.convert(frame, "numpy").tolist() == [[True], [True]]


KERAS = """
    import keras
    layer = keras.layers.Dense(2, kernel_initializer="ones")
    layer.build((3,))
    kernel = layer.kernel
    doubled = db.accepts(x=db.Spec(ORDER, shape=(3, 2)))(lambda x: x * 2)
    assert db.convert(kernel, "numpy", detach=True).tolist() == [[1, 1]] * 3
    assert type(db.convert([1.0], kernel)) is type(db.convert([1.0], kernel.value))
    assert db.explain(kernel, "numpy").action == db.explain(kernel.value, "numpy").action
"""
ON_BACK_END = {
    "torch": """
    import torch
    assert db.convert(kernel, "torch") is kernel.value
    assert db.explain(kernel, "numpy").action == "refuse"
    (doubled(kernel).sum() + db.convert(kernel, "torch", dtype="float64").sum()).backward()
    assert kernel.value.grad.tolist() == [[3, 3]] * 3
    loss = (kernel.value * kernel.value).sum()
    with torch.no_grad():
        db.copyto(kernel, np.zeros((3, 2), "f"))
    try:
        loss.backward()
    except RuntimeError as error:
        print("inplace" in str(error) and not kernel.numpy().any())
    """,
    "tensorflow": """
    import tensorflow as tf
    with tf.GradientTape() as tape:
        assert db.explain(kernel, "numpy").action == "refuse"
        loss = doubled(kernel) + db.convert(kernel, "tensorflow")
    print(tape.gradient(loss, kernel).numpy().tolist() == [[3, 3]] * 3)
    """,
    "jax": """
    print(db.convert(kernel, "jax") is kernel.value and doubled(kernel).sum() == 12)
    """,
}


@pytest.mark.parametrize("back_end", ON_BACK_END)
def test_a_keras_variable_behaves_as_the_tensor_inside_it(back_end):
    need(back_end), need("tensorflow")  # which brings Keras
    code = KERAS.replace("ORDER", "'F'" if back_end == "torch" else "'C'") + ON_BACK_END[back_end]
    assert run_child(code, env={"KERAS_BACKEND": back_end}) == "True"


def test_a_drjit_array_with_gradients_on():
    need_drjit()
    code = """
        import drjit as dr
        from drjit.llvm.ad import Float, TensorXf
        for x in Float(1, 2, 3), TensorXf([1, 2, 3]):
            print(db.explain(x, "numpy").action)
            dr.enable_grad(x)
            print(db.explain(x, "numpy").action, db.convert(x, "numpy", detach=True).tolist())
    """
    assert run_child(code).splitlines() == ["share", "refuse [1.0, 2.0, 3.0]"] * 2
