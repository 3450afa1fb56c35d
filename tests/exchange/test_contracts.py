"""require, Spec and copyto."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.layouts import DTYPES, geometries, strided
from tests.support import aligned, element_strides, read_only, run_child


@settings(max_examples=500)
@given(geometries(), st.sampled_from(DTYPES), st.data())
def test_any_layout_meets_any_dim_order(geometry, dtype, data):
    array = strided(geometry, dtype)
    order = data.draw(st.permutations(range(array.ndim)))
    tensor = db.require(array, order)
    np.testing.assert_array_equal(np.asarray(tensor), array)
    canonical = np.empty([max(array.shape[axis], 1) for axis in order], dtype)
    assert tensor.strides == element_strides(canonical.transpose(np.argsort(order).tolist()))
    complies = array.transpose(order).flags.c_contiguous
    assert tensor.is_copy != complies
    assert (tensor.data_ptr == array.ctypes.data) == complies


@pytest.mark.parametrize(
    ("order", "shape", "strides"),
    [
        ("C", (2, 1, 4), (4, 4, 1)),
        ("F", (2, 1, 4), (1, 2, 2)),
        ("channels_last", (2, 3, 4), (12, 1, 3)),
        ("channels_last", (2, 1, 4, 5), (20, 1, 5, 1)),
        ("channels_last", (2, 3, 4, 5, 6), (360, 1, 90, 18, 3)),
    ],
)
@pytest.mark.parametrize("copy", [None, True])
def test_named_orders(order, shape, strides, copy):
    array = np.arange(np.prod(shape)).reshape(shape)
    tensor = db.require(array, order, copy=copy)
    assert (tensor.strides, np.asarray(tensor).tolist()) == (strides, array.tolist())
    assert not copy or tensor.is_copy


def test_dense_keeps_the_dim_order():
    array = np.zeros((4, 6)).T
    assert db.require(array, "dense").data_ptr == array.ctypes.data
    assert db.require(array[::2], "dense").strides == (1, 3)


@pytest.mark.parametrize("strides", [(8, 1), (1, 2), (-3, 1), (7, -2), (3, 2)])
def test_exact_strides(strides):
    array = np.arange(6.0).reshape(2, 3)
    tensor = db.require(array, strides=strides, align=256)
    assert (tensor.strides, tensor.data_ptr % 256) == (strides, 0)
    assert np.asarray(tensor).tolist() == array.tolist()
    assert db.require(tensor, strides=strides, copy=False).data_ptr == tensor.data_ptr


def test_alignment():
    array = aligned(np.arange(4.0), 8)
    assert not db.require(array, align=8).is_copy
    for align in 16, 4096:
        tensor = db.require(array, align=align)
        assert (tensor.data_ptr % align, np.asarray(tensor).tolist()) == (0, array.tolist())
    assert db.require(array, copy=True).data_ptr % 64 == 0


MATRIX = aligned(np.zeros((2, 3), np.float32), 4)


@pytest.mark.parametrize(
    ("x", "terms", "error", "words"),
    [
        (MATRIX, {"dtype": "int32"}, db.DTypeError, "found dtype float32, needed int32"),
        (MATRIX, {"device": "cuda"}, db.DeviceError, "found device cpu:0, needed cuda$"),
        (MATRIX, {"shape": (None, 4)}, db.LayoutError, r"found shape \(2, 3\), needed \(any, 4\)"),
        (MATRIX, {"shape": ()}, db.LayoutError, "found 2 dimensions, needed 0"),
        (MATRIX, {"shape": ("n", "n")}, db.LayoutError, "found n=3.*needed n=2"),
        (MATRIX, {"order": (0, 2, 1)}, db.LayoutError, "found 2 dimensions, needed 3"),
        (MATRIX, {"order": "channels_last"}, db.LayoutError, "3 to 5"),
        (MATRIX, {"strides": (1, 1)}, db.LayoutError, "no copy can have"),
        (MATRIX, {"strides": (2**63 - 1, 1)}, db.LayoutError, "overflows"),
        (MATRIX, {"order": "F", "copy": False}, db.CopyRequiredError, r"\(3, 1\), needed \(1, 2\)"),
        (MATRIX, {"align": 8, "copy": False}, db.CopyRequiredError, "8-byte alignment"),
        (MATRIX, {"order": "F", "writable": True}, db.LayoutError, "would be lost"),
        (MATRIX.astype(">f4"), {"writable": True}, db.LayoutError, "would be lost"),
        (read_only(MATRIX), {"writable": True}, db.ReadOnlyError, "read-only"),
        (Forged(strides=(0, 1)), {"writable": True}, db.LayoutError, "no overlap"),
        (Forged(device=(8, 0)), {"order": "F"}, db.DeviceError, "cannot rearrange"),
        (MATRIX, {"writable": True, "copy": True}, ValueError, "never copies"),
    ],
)
def test_contracts_that_cannot_be_met(x, terms, error, words):
    with pytest.raises(error, match=words):
        db.require(x, **terms)
    with pytest.raises(error, match=words):
        db.Spec(**terms).require(x)


@pytest.mark.parametrize(
    "terms",
    [
        {"order": "K"},
        {"order": (0, 2)},
        {"order": (1, 0), "shape": (3,)},
        {"order": "channels_last", "shape": (2, 3)},
        {"order": "C", "strides": (1, 2)},
        {"strides": (1,), "shape": (2, 3)},
        {"strides": (2**63,)},
        {"strides": (0,), "shape": (2,), "writable": True},
        {"shape": (-1,)},
        {"shape": (None,) * 65},
        {"align": 0},
        {"align": 24},
        {"dtype": "real"},
        {"device": "cuda:x"},
    ],
)
def test_a_contradictory_spec_fails_when_built(terms):
    with pytest.raises(ValueError, match=r"."):
        db.Spec(**terms)


def test_spec_pickles_and_prints():
    spec = pickle.loads(pickle.dumps(db.Spec("F", dtype="float32", shape=("n", 3))))
    assert repr(spec) == "Spec(order='F', dtype=DType('float32'), shape=('n', 3))"
    assert spec.require(MATRIX).strides == (1, 2)


def test_a_huge_broadcast_is_a_memory_error():
    code = """
        try:
            db.require(np.broadcast_to(np.zeros(1), (2**25, 2**25)), "C")
        except MemoryError as error:
            print(error)
    """
    assert "cannot allocate 9007199254740992 bytes" in run_child(code, timeout=60)


@settings(max_examples=500)
@given(geometries(), st.data())
def test_copyto_with_shared_memory(geometry, data):
    shape, strides = geometry
    memory, expected = np.arange(2400), np.arange(2400)
    other = data.draw(st.tuples(*[st.integers(-24, 24)] * len(shape)))
    shift = data.draw(st.integers(-30, 30))

    def at(base, first, steps):
        return np.ndarray(shape, base.dtype, base, 8 * first, [8 * step for step in steps])

    destination, source = at(memory, 500, strides), at(memory, 500 + shift, other)
    if np.unique(destination).size < destination.size:
        with pytest.raises(db.LayoutError, match=r"destination.*overlap"):
            db.copyto(destination, source)
    else:
        at(expected, 500, strides)[...] = source.copy()
        db.copyto(destination, source)
    np.testing.assert_array_equal(memory, expected)


def test_copyto_of_packed_values_leaves_their_neighbours():
    to = Forged(dtype=(1, 4, 1), shape=(3,), strides=(-2,), data_shift=2)
    source = Forged(dtype=(1, 4, 1), shape=(3,), strides=(1,))
    to.memory[:4], source.memory[:2] = 0xFF, (0x21, 0x43)
    db.copyto(to, source)
    assert to.memory[:4].tolist() == [0xF3, 0xF2, 0xF1, 0xFF]


@pytest.mark.parametrize(
    ("destination", "source", "error"),
    [
        (b"ab", b"cd", db.ReadOnlyError),
        (np.zeros(2), np.ones(3), db.LayoutError),
        (np.zeros(2), np.ones(2, "f"), db.DTypeError),
        (np.zeros((2, 3), "f"), Forged(device=(8, 0)), db.DeviceError),
        ([0.0], np.ones(1), db.LayoutError),
        ({}, np.ones(1), TypeError),
    ],
)
def test_copyto_refusals(destination, source, error):
    with pytest.raises(error):
        db.copyto(destination, source)


def test_thread_count():
    default = db.get_num_threads()
    db.set_num_threads(3)
    assert db.get_num_threads() == 3
    with pytest.raises(ValueError, match="1 to"):
        db.set_num_threads(0)
    db.set_num_threads(None)
    assert db.get_num_threads() == default
