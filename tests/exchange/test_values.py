"""A Tensor's values as Python's numbers."""

import operator
from fractions import Fraction

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")
ONE_VALUE = [
    *(np.bool_(False), np.bool_(True), np.uint8(55), np.int8(0), np.int64(-(2**63))),
    *(np.uint64(2**64 - 1), np.float16(0.5), np.float32(-0.0), np.float64(2.5)),
]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]


@pytest.mark.parametrize("scalar", ONE_VALUE, ids=repr)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_one_element_is_its_value(scalar, shape):
    tensor, value = db.from_dlpack(np.full(shape, scalar)), scalar.item()
    assert (tensor.item(), type(tensor.item())) == (value, type(value))
    for kind in bool, int, float, complex:
        assert kind(tensor) == kind(value)
    for number in value, 55, 0.5, 2**64, True, Fraction(5, 2), float("nan"):
        for compare in COMPARISONS:
            assert compare(tensor, number) is compare(value, number)
            assert compare(number, tensor) is compare(number, value)


def test_complex_and_narrow_values():
    tensor = db.from_dlpack(np.array(1j, "c8"))
    assert tensor
    assert tensor == 1j
    assert complex(tensor) == 1j
    with pytest.raises(TypeError):
        float(tensor)
    assert float(db.from_dlpack(np.array(1.5, need("ml_dtypes").bfloat16))) == 1.5
    nibbles = np.array([0x7F], "u1")
    packed = db.from_pointer(nibbles.ctypes.data, (2,), "int4", owner=nibbles)
    assert packed.tolist() == [-1, 7]


def on_a_device():
    return db.from_pointer(4096, (1,), "uint8", device="vulkan")


@pytest.mark.parametrize(
    "make", [lambda: db.from_dlpack(b"55"), lambda: db.from_dlpack(b""), on_a_device]
)
def test_without_one_value_on_the_host(make):
    tensor = make()
    for kind in bool, int, float, complex:
        with pytest.raises(TypeError, match="one value on the host"):
            kind(tensor)
    with pytest.raises(TypeError, match="one value on the host"):
        tensor == 55  # noqa: B015
    with pytest.raises(TypeError):
        tensor < 55  # noqa: B015
    with pytest.raises((ValueError, db.DeviceError)):
        tensor.item()


def test_all_else_is_by_identity():
    first, second = db.from_dlpack(b"a"), db.from_dlpack(b"a")
    assert first == first
    assert first != second
    assert first not in (None, "a", b"a", [97])
    assert {first: 1, second: 2}[first] == 1
    assert (db.from_dlpack(b"ab") == np.uint8(97)).tolist() == [True, False]


def test_lists_arrays_and_length():
    array = np.arange(6).reshape(2, 3).T[::-1]
    tensor = db.from_dlpack(array)
    assert (len(tensor), tensor.tolist()) == (3, array.tolist())
    assert tensor.numpy().__array_interface__ == array.__array_interface__
    assert not db.from_dlpack(b"a").numpy().flags.writeable
    with pytest.raises(TypeError, match="0-d"):
        len(db.from_dlpack(np.array(1)))
    with pytest.raises(db.DeviceError, match="host memory"):
        on_a_device().tolist()


def test_a_dtype_equals_its_name_unless_it_is_padded():
    assert db.from_dlpack(np.zeros(1, "f")).dtype == "float32" != db.DType("float64")
    assert {"int4": 1}[db.DType("int4")] == {db.DType("int4"): 1}["int4"]
    assert db.DType("int4", padded=True) not in {"int4", db.DType("int4")}
