"""The stride rule and the ways out, read back with cffi or by NumPy."""

import ctypes
import hashlib
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged, inspect
from tests.layouts import DTYPES, geometries, strided
from tests.support import element_strides, need, read_only

VERSIONED = {"max_version": (1, 3)}


@settings(max_examples=500)
@given(geometries(), st.sampled_from(DTYPES), st.booleans())
def test_round_trips_keep_values_pointer_and_strides(geometry, dtype, legacy):
    array = strided(geometry, dtype)
    tensor = db.from_dlpack(array)
    assert (tensor.shape, tensor.strides) == geometry
    strides = (1,) if array.shape == (1,) else geometry[1]
    capsule = db.to_dlpack(array, legacy=legacy)
    seen = inspect(capsule)
    assert (seen.shape, seen.strides, seen.problems) == (array.shape, strides, ())
    assert (seen.data, seen.byte_offset) == (array.ctypes.data if array.size else 0, 0)
    assert (seen.has_deleter, seen.has_manager_ctx, seen.version is None) == (True, True, legacy)
    for back in db.convert(capsule, "numpy"), np.from_dlpack(tensor), np.asarray(tensor):
        np.testing.assert_array_equal(back, array)
        assert back.dtype == array.dtype
        if array.size:
            assert (back.ctypes.data, element_strides(back)) == (array.ctypes.data, strides)


@settings(max_examples=300)
@given(geometries(least_stride=0), st.sampled_from(DTYPES))
def test_round_trips_through_pytorch(geometry, dtype):
    torch = need("torch")
    array = strided(geometry, dtype)
    tensor = db.convert(array, "torch", copy=False)
    strides = (1,) if array.shape == (1,) else geometry[1]
    assert (tensor.stride(), tensor.dtype) == (strides, getattr(torch, dtype))
    assert tensor.tolist() == array.tolist()
    seen = inspect(db.to_dlpack(tensor))
    assert (seen.strides, seen.data) == (strides, array.ctypes.data if array.size else 0)


@pytest.mark.parametrize(
    ("shape", "strides", "exported"),
    [
        ((1,), (3,), (1,)),
        ((1,), (0,), (1,)),
        ((1,), (-7,), (1,)),
        ((1024, 1), (1, 1024), (1, 1024)),
        ((1, 77), (77, 1), (77, 1)),
        ((1, 1), (5, 9), (5, 9)),
        ((0,), (3,), (3,)),
        ((1, 3), (2**63 - 1, 1), (2**63 - 1, 1)),
    ],
)
def test_the_stride_rule(shape, strides, exported):
    tensor = db.from_dlpack(Forged(shape=shape, strides=strides))
    assert tensor.strides == strides
    for capsule in tensor.__dlpack__(), tensor.__dlpack__(**VERSIONED), db.to_dlpack(tensor):
        assert (inspect(capsule).strides, inspect(capsule).data) == (
            exported,
            tensor.data_ptr if tensor.size else 0,
        )


@pytest.mark.parametrize(
    ("max_version", "version"),
    [(None, None), ((0, 8), None), ((1, 0), (1, 4)), ((2, 0), (1, 4)), ((2**70, 0), (1, 4))],
)
def test_version_negotiation(max_version, version):
    assert (
        inspect(db.from_dlpack(np.ones(2)).__dlpack__(max_version=max_version)).version == version
    )


def test_flags_are_forwarded_but_not_is_copied():
    tensor = db.from_dlpack(Forged(flags=7, dtype=(17, 4, 1)))
    assert inspect(tensor.__dlpack__(**VERSIONED)).flags == 5
    assert not db.from_dlpack(tensor).is_copy
    assert inspect(tensor.__dlpack__(**VERSIONED, copy=True)).flags == 6


def test_copy_keeps_dense_strides():
    array = np.arange(6.0).reshape(2, 1, 3).transpose(2, 1, 0)
    copy = np.from_dlpack(db.from_dlpack(db.to_dlpack(array, copy=True)))
    np.testing.assert_array_equal(copy, array)
    assert copy.strides == array.strides
    assert not np.shares_memory(copy, array)


def test_a_legacy_capsule_of_read_only_memory_is_a_copy():
    array = read_only(np.arange(4.0))
    tensor = db.from_dlpack(array)
    copy = db.convert(tensor.__dlpack__(), "numpy")
    assert copy.tolist() == array.tolist()
    assert not np.shares_memory(copy, array)
    with pytest.raises(db.CopyRequiredError, match="legacy capsule cannot protect"):
        tensor.__dlpack__(copy=False)


def test_a_legacy_capsule_cannot_be_padded():
    forged = Forged(flags=4, dtype=(1, 4, 1), shape=(3,))
    forged.memory[:3] = 1, 2, 3
    with pytest.raises(db.DTypeError, match="padded"):
        db.to_dlpack(forged, legacy=True)
    packed = db.to_dlpack(forged, legacy=True, copy=True)
    assert ctypes.string_at(inspect(packed).data, 2) == b"\x21\x03"


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"stream": 1}, ValueError),
        ({"stream": -1}, ValueError),
        ({"max_version": 1}, TypeError),
        ({"max_version": ("1", 0)}, TypeError),
        ({"copy": 1}, TypeError),
        ({"dl_device": "cpu"}, TypeError),
        ({"dl_device": (8, 0)}, db.DeviceError),
        ({"dl_device": (99, 0)}, db.DeviceError),
        ({"device": (1, 0)}, TypeError),
    ],
)
def test_bad_keywords(keywords, error):
    with pytest.raises(error):
        db.from_dlpack(np.ones(2)).__dlpack__(**keywords)


def test_pinned_memory_is_relabelled_without_a_copy():
    forged = Forged(device=(3, 0))
    tensor = db.from_dlpack(forged)
    assert inspect(tensor.__dlpack__(stream=7)).device == (3, 0)
    seen = inspect(tensor.__dlpack__(dl_device=(1, 0), copy=False, **VERSIONED))
    assert (seen.device, seen.data, seen.flags) == ((1, 0), forged.data, 0)
    assert db.convert(tensor, "numpy").ctypes.data == forged.data
    assert db.require(tensor, device="cpu").data_ptr == forged.data
    assert db.convert(tensor, need("torch")).data_ptr() == forged.data


def test_buffer_protocol():
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    view = memoryview(db.from_dlpack(array.T))
    assert (view.tolist(), view.strides, view.format) == (array.T.tolist(), (4, 12), "i")
    view[2, 1] = 9
    assert array[1, 2] == 9
    assert hashlib.md5(db.from_dlpack(array)).digest() == hashlib.md5(array).digest()
    with pytest.raises(db.LayoutError, match="require"):
        hashlib.md5(db.from_dlpack(array.T))
    with pytest.raises(db.DTypeError, match="bfloat16"):
        memoryview(db.from_dlpack(Forged(dtype=(4, 16, 1))))
    wild = db.from_dlpack(Forged(shape=(1, 3), strides=(2**63 - 1, 1)))
    assert memoryview(wild).strides == np.asarray(wild).strides == (4, 4)


def test_read_only_survives_every_way_out():
    tensor = db.from_dlpack(b"abcd")
    assert memoryview(tensor).readonly
    with pytest.raises(TypeError):
        io.BytesIO(b"wxyz").readinto(tensor)
    for array in np.asarray(tensor), db.convert(tensor, "numpy"):
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


@pytest.mark.parametrize("device", [(2, 0), (4, 1), (7, 0), (8, 0), (10, 0), (15, 0)])
@pytest.mark.parametrize("ask", [memoryview, np.asarray, lambda t: db.convert(t, "numpy")])
def test_host_code_never_touches_device_memory(device, ask):
    tensor = db.from_pointer(0xBAD0, (2, 3), "float32", device=device)
    with pytest.raises(db.DeviceError, match='device="cpu"'):
        ask(tensor)


def test_tvm_ffi_calls_take_our_table():
    tvm_ffi = need("tvm_ffi")
    array = np.arange(6.0).reshape(2, 3).T
    echoed = tvm_ffi.get_global_func("testing.echo")
    for source in array, read_only(array):
        back = db.from_dlpack(echoed(db.from_dlpack(source)))
        assert (back.data_ptr, back.strides) == (array.ctypes.data, (1, 3))
