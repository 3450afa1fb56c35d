"""`accepts` hands an argument on in its own framework's type."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.frameworks.calls import received
from tests.frameworks.natives import OTHERS, assert_holds, framework, make
from tests.support import need


@pytest.mark.parametrize("name", OTHERS)
def test_a_tensor_that_complies_is_passed_itself(name):
    x, _ = make(name)
    assert received(x, "C", dtype="float32", shape=(6, 8)) is x
    with pytest.raises(db.DTypeError, match="argument 'x'"):
        received(x, dtype="int8")


@pytest.mark.parametrize("name", ["mlx", "paddle", "warp", "pyarrow", "tvm_ffi"])
@pytest.mark.parametrize(
    ("layout", "order", "strides"), [("stepped", "C", (8, 1)), ("contiguous", "F", (1, 6))]
)
def test_another_layout_is_copied_into_the_same_type(name, layout, order, strides):
    x, values = make(name, layout)
    result = received(x, order)
    assert type(result) is type(x)
    assert db.from_dlpack(result).strides == strides
    assert_holds(name, result, values)


@pytest.mark.parametrize("name", ["tensorflow", "onnxruntime"])
def test_a_layout_that_the_framework_cannot_hold(name):
    with pytest.raises(db.LayoutError, match=f"{name} cannot hold"):
        received(make(name)[0], "F")


@pytest.mark.parametrize("name", ["paddle", "warp", "pyarrow", "tvm_ffi"])
def test_an_output_with_other_unused_strides_stays_in_place(name):
    x, _ = make(name, "one-column")
    result = received(x, "C", writable=True)
    assert framework(name).address(result) == framework(name).address(x)
    assert db.from_dlpack(result).strides == (1, 1)


def test_immutable_tensors_are_no_outputs():
    for x in make("tensorflow")[0], need("pyarrow").array([1]), need("pandas").Series([1]):
        with pytest.raises(db.ReadOnlyError):
            received(x, writable=True)


@pytest.mark.parametrize("shape", [(2, 3), (1, 3)])
def test_paddle_keeps_autograd(shape):
    paddle = need("paddle")
    leaf = paddle.ones(shape)
    leaf.stop_gradient = False
    weights = np.arange(np.prod(shape), dtype="f").reshape(shape)
    result = received(leaf.T, "C")
    assert result.strides == [shape[0], 1]
    (result * paddle.to_tensor(weights.T)).sum().backward()
    assert leaf.grad.tolist() == weights.tolist()


def test_warp_keeps_its_gradient_or_refuses():
    wp = need("warp")
    x = wp.zeros((2, 3), requires_grad=True, device="cpu")
    assert received(x, "C") is x
    with pytest.raises(db.BridgeError, match="requires grad"):
        received(x, "F")


def test_warp_keeps_a_vector_dtype():
    wp = need("warp")
    points = np.arange(12, dtype="f").reshape(4, 3)
    x = wp.array(points, dtype=wp.vec3, device="cpu")
    assert received(x, "C", shape=(4, 3)) is x
    result = received(x[::2], "C")
    assert (result.dtype, result.shape, result.is_contiguous) == (wp.vec3, (2,), True)
    assert result.numpy().tolist() == points[::2].tolist()
    with pytest.raises(db.LayoutError, match="components of a vector"):
        received(x, "F")
    with pytest.raises(db.BridgeError, match="indexed array"):
        received(x[wp.array([1], dtype=int, device="cpu")], "C")


def test_a_source_that_is_no_target_arrives_as_a_tensor():
    for x in need("pandas").Series([1, 2]), need("PIL.Image").new("L", (2, 2)):
        assert isinstance(received(x, "C"), db.Tensor)
