"""The narrow types, against bit patterns written out here. The grid crosses them with layouts."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.frameworks.natives import dtype_or_skip, framework
from tests.support import need, since


@pytest.mark.parametrize(
    ("dtype", "values", "packed"),
    [
        ("int4", [1, -2, 7, -8, 3], [0xE1, 0x87, 0x03]),
        ("uint4", [1, 14, 7, 8, 3], [0xE1, 0x87, 0x03]),
        ("int2", [1, -2, -1, 0, 1], [0b00111001, 0b01]),
        ("float4_e2m1fn", [0.5, -4, 6, 1, 1.5], [0xE1, 0x27, 0x03]),
    ],
)
@pytest.mark.parametrize("name", ["onnxruntime", "tvm_ffi"])
def test_sub_byte_values_are_packed_and_unpacked(name, dtype, values, packed):
    source = np.array(values, dtype_or_skip(dtype))
    if not framework(name).has(dtype):
        pytest.skip(f"this {name} has no {dtype}")
    with pytest.raises(db.CopyRequiredError, match="packed"):
        db.convert(source, name, copy=False)
    result = db.convert(source, name)
    stored = db.from_pointer(result.data_ptr(), [len(packed)], "uint8", owner=result)
    assert np.asarray(stored).tolist() == packed
    assert db.convert(result, "numpy").tolist() == values


def test_torch_pairs_and_packed_float4_are_the_same_memory():
    since("torch", 2, 8), since("onnxruntime", 1, 24)
    torch = need("torch")
    pairs = torch.tensor([[0xE1, 0x27]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    value = db.convert(pairs, "onnxruntime", copy=False)
    assert (value.shape(), value.data_type()) == ([1, 4], "tensor(float4e2m1)")
    back = db.convert(value, torch, copy=False)
    assert (back.shape, back.dtype, back.data_ptr()) == (pairs.shape, pairs.dtype, pairs.data_ptr())


@pytest.mark.parametrize("name", ["tensorflow", "mlx", "paddle"])
def test_the_target_computes_with_bfloat16(name):
    target = framework(name).api
    x = db.convert(np.array([1.5, -(2.0**100)], need("ml_dtypes").bfloat16), name)
    widened = target.cast(x, "float32") if name != "mlx" else x.astype(target.float32)
    assert np.array(widened).tolist() == [1.5, -(2.0**100)]


@pytest.mark.parametrize("name", ["tensorflow", "paddle"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_the_target_computes_with_float8(name, dtype):
    target = framework(name).api
    x = db.convert(np.array([1.5, -448], getattr(need("ml_dtypes"), dtype)), name)
    assert target.cast(x, "float32").numpy().tolist() == [1.5, -448]


def test_tensorflow_lends_its_narrow_types_read_only():
    tf = need("tensorflow")
    x = tf.cast([1.5, 2.0], tf.dtypes.experimental.float8_e5m2)
    tensor = db.from_dlpack(x, copy=False)
    assert (tensor.readonly, tensor.data_ptr) == (True, np.asarray(x).ctypes.data)
    inside = tf.function(lambda: tf.cast(db.convert(db.from_dlpack(x), tf), tf.float32))
    assert inside().numpy().tolist() == [1.5, 2.0]
