"""A keyword is met within a tensor's own framework, and what the tensor carries survives."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need

torch, jax, jnp = need("torch"), need("jax"), need("jax.numpy")

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")

VALUES = np.arange(6, dtype="f").reshape(2, 3)
MET = {"dtype": "float32", "order": "C", "narrow": True, "device": "cpu", "copy": False}
CHANGES = [{"dtype": "float16"}, {"order": "F"}, {"dtype": "float16", "order": "F", "copy": True}]


def torch_gradient(function):
    function(x := torch.tensor(VALUES, requires_grad=True)).square().sum().backward()
    return x.grad


def tensorflow_gradient(function):
    tf = need("tensorflow")
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(VALUES))
        loss = function(x) ** 2
    return tape.gradient(loss, x)


def paddle_gradient(function):
    x = need("paddle").to_tensor(VALUES, stop_gradient=False)
    (function(x).astype("float32") ** 2).sum().backward()
    return x.grad


def by_transform(grad, make):
    return lambda function: grad(lambda x: (function(x) ** 2).sum())(make(VALUES))


GRADIENTS = {
    "torch": torch_gradient,
    "torch.func": by_transform(torch.func.grad, torch.tensor),
    "jax": by_transform(jax.grad, jnp.array),
    "tensorflow": tensorflow_gradient,
    "paddle": paddle_gradient,
    "mlx": lambda f: by_transform(need("mlx.core").grad, need("mlx.core").array)(f),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradient_survives(name):
    def check(x, keywords):
        assert db.convert(x, x, **MET) is x
        assert db.explain(x, x, **MET).action == "share"
        result = db.convert(x, x, **keywords)
        assert db.DType(result.dtype) == keywords.get("dtype", "float32")
        assert db.explain(x, x, **keywords).action == ("share" if result is x else "copy")
        if name not in ("jax", "tensorflow"):  # which have no strides under a transform
            assert db.convert(result, x, order=keywords.get("order"), copy=False) is result
        with pytest.raises(db.DTypeError, match=r"2\.0 at index \(0, 2\)"):
            db.convert(x, x, dtype="bool")
        with pytest.raises(db.CopyRequiredError):
            db.convert(x, x, dtype="float16", copy=False)
        return result

    for keywords in CHANGES[: 1 if name == "tensorflow" else None]:
        gradient = GRADIENTS[name](lambda x, keywords=keywords: check(x, keywords))
        assert np.asarray(gradient).tolist() == (2 * VALUES).tolist()


def test_a_meta_tensor_has_no_values_to_check_and_a_batched_one_has():
    meta = db.convert(torch.empty(2, 3, device="meta"), "torch", dtype="int8", order="F")
    assert (meta.is_meta, meta.dtype, meta.stride()) == (True, torch.int8, (1, 2))
    with pytest.raises(db.DTypeError, match="300"):
        torch.vmap(lambda x: db.convert(x, "torch", dtype="int8"))(torch.tensor([1.0, 300]))


def test_a_dtype_that_the_framework_lacks_is_refused():
    weak = jnp.asarray(2.0)
    assert db.convert(weak, "jax", dtype="float64", narrow=True) is weak
    for x, dtype in (
        (weak, "float64"),
        (jax.random.key(0), "uint32"),
        (torch.ones(1, requires_grad=True), "float8_e3m4"),
    ):
        assert db.explain(x, x, dtype=dtype).action == "refuse"
        with pytest.raises(db.DTypeError):
            db.convert(x, x, dtype=dtype)


def test_a_mask_survives_and_what_it_hides_need_not_fit():
    masked = np.ma.array([[1e300, 2], [3, np.nan]], mask=[[1, 0], [0, 1]])
    result = db.convert(masked, "numpy", dtype="int8", order="F")
    assert (result.tolist(), result.strides) == ([[None, 2], [3, None]], (1, 2))
    with pytest.raises(db.DTypeError, match=r"2\.0 at index \(0, 1\)"):
        db.convert(masked, "numpy", dtype=bool)


def test_strings_come_back_themselves():
    words = np.array([["a", "b"], ["c", "d"]])
    others = need("tensorflow").constant(["a"]), need("pyarrow").array(["a"])
    for x in words, words.astype("S"), words.astype(object), *others:
        assert db.convert(x, x, order="C", narrow=True, copy=False) is x
        assert db.explain(x, x).action == "share"
        assert db.convert(x, x, copy=True) is not x
        for to, dtype in (x, "int8"), ("torch", None):
            with pytest.raises(db.DTypeError):
                db.convert(x, to, dtype=dtype)
    turned = db.convert(words, "numpy", order="F")
    assert (turned.flags.f_contiguous, turned.tolist()) == (True, words.tolist())
    assert db.explain(words, "numpy", order="F", copy=False).action == "refuse"
    with pytest.raises(db.DTypeError):
        db.convert(np.array([{}]), "numpy")


@pytest.mark.parametrize("shape", [(2, 3), (2, 1)])
def test_a_tensor_that_a_transform_does_not_follow_is_imported_inside_it(shape):
    constant, weights = torch.ones(shape), torch.ones(shape, requires_grad=True)

    def loss(x):
        assert db.convert(constant, "numpy").ctypes.data == constant.data_ptr()
        with pytest.raises(db.BridgeError, match="requires grad"):
            db.convert(weights, "numpy")
        return x.sum() * db.convert(weights, "numpy", detach=True).sum().item()

    assert torch.func.grad(loss)(torch.zeros(1)).item() == constant.numel()
