"""The flags and dim orders, against brute force and against PyTorch."""

import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.layouts import geometries
from tests.support import need


def offsets(shape, strides, order=None):
    order = range(len(shape)) if order is None else order
    steps = [[i * strides[axis] for i in range(shape[axis])] for axis in order]
    return [sum(parts) for parts in itertools.product(*steps)]


@settings(max_examples=1500)
@given(geometries())
def test_flags_match_brute_force(geometry):
    found = offsets(*geometry)
    tensor = db.from_dlpack(Forged(shape=geometry[0], strides=geometry[1], data_shift=2048))
    for subject in db.Layout(*geometry), tensor, tensor.layout:
        assert subject.is_non_overlapping == (len(set(found)) == len(found))
        assert subject.is_dense == (sorted(found) == list(range(len(found))))
        assert subject.is_non_overlapping_and_dense == subject.is_dense


@settings(max_examples=300)
@given(geometries())
def test_orders_match_brute_force(geometry):
    layout, ndim = db.Layout(*geometry), len(geometry[0])
    in_sequence = list(range(math.prod(geometry[0])))
    for order in itertools.permutations(range(ndim)):
        assert layout.matches(order) == (offsets(*geometry, order) == in_sequence)
    assert layout.matches(layout.dim_order) == layout.is_dense == layout.matches("dense")
    assert layout.is_f_contiguous == layout.matches(range(ndim)[::-1])


@settings(max_examples=600)
@given(geometries(least_stride=0))
def test_flags_match_pytorch(geometry):
    torch = need("torch")
    tensor = torch.zeros(4096).as_strided(*geometry)
    layout = db.from_dlpack(tensor).layout
    assert layout.is_dense == torch.ops.aten.is_non_overlapping_and_dense(tensor)
    assert layout.is_contiguous == tensor.is_contiguous()
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if tensor.ndim in formats and tensor.numel():
        assert layout.is_channels_last == tensor.is_contiguous(memory_format=formats[tensor.ndim])


@pytest.mark.parametrize(
    ("shape", "strides", "order"),
    [
        ((2, 3, 4, 5), (60, 1, 15, 3), (0, 2, 3, 1)),
        ((2, 1, 4, 5), (20, 1, 5, 1), (0, 1, 2, 3)),  # also channels-last: contiguous wins
        ((1, 3, 4, 5), (1, 1, 15, 3), (0, 2, 3, 1)),
        ((2, 3, 4), (12, 1, 3), (0, 2, 1)),
        ((3, 3), (1, 1), (0, 1)),
        ((3, 4), (1, -3), (1, 0)),
        ((2, 1, 3), (1, -(2**63), 2), (1, 2, 0)),
        ((), (), ()),
    ],
)
def test_dim_order(shape, strides, order):
    assert db.Layout(shape, strides).dim_order == order


def test_interleaved_axes_are_decided_at_any_size():
    million = 10**6
    assert db.Layout((million, million), (million + 1, million)).is_non_overlapping
    assert not db.Layout((million + 1, million + 2), (million + 1, million)).is_non_overlapping


def test_a_hard_layout_is_not_proven():
    # Their low bits make every subset sum distinct, which the search cannot see.
    high_bits = np.random.default_rng(0).integers(2**19, 2**20, 36)
    strides = [int(high) << 36 | 1 << axis for axis, high in enumerate(high_bits)]
    layout = db.Layout((2,) * len(strides), strides)
    assert not layout.is_non_overlapping
    tensor = db.from_pointer(4096, layout.shape, "uint8", strides=strides)
    with pytest.raises(db.LayoutError, match="budget"):
        db.from_dlpack(tensor, non_overlapping=True)


def test_layout_is_a_value():
    layout = db.Layout.from_dim_order([2, 1, 4, 5], (0, 2, 3, 1))
    assert layout == db.Layout((2, 1, 4, 5), (20, 1, 5, 1)) == pickle.loads(pickle.dumps(layout))
    assert layout == db.Layout.from_dim_order(layout.shape, "channels_last")
    assert len({layout, db.Layout(layout.shape, np.array(layout.strides))}) == 1
    assert layout != db.Layout(layout.shape, (20, 20, 5, 1))
    assert not layout.matches((1, 0))
    with pytest.raises(AttributeError):
        layout.shape = ()


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: db.Layout((2, 3), (1,)), ValueError, "differ in length"),
        (lambda: db.Layout((-1,), (1,)), ValueError, "negative"),
        (lambda: db.Layout((3,), (2**62,)), ValueError, "overflows"),
        (lambda: db.Layout((3,), (2**64,)), ValueError, "overflows"),
        (lambda: db.Layout((1,) * 65, (1,) * 65), ValueError, "at most 64"),
        (lambda: db.Layout((2.0,), (1,)), TypeError, "integer"),
        (lambda: db.Layout(3, 1), TypeError, "sequence"),
        (lambda: db.Layout.from_dim_order((2, 3), (0, 0)), ValueError, "permutation"),
        (lambda: db.Layout.from_dim_order((2, 3), "channels_last"), ValueError, "no dim order"),
        (lambda: db.Layout((2,), (1,)).matches("c"), ValueError, "unknown order"),
    ],
)
def test_bad_layouts(build, error, words):
    with pytest.raises(error, match=words):
        build()


@pytest.mark.parametrize(
    ("strides", "flag", "words"),
    [
        ((0, 1), "non_overlapping", "axis 0 overlaps"),
        ((1, 1), "non_overlapping", r"axes \(0, 1\) overlap"),
        ((6, 1), "dense", "axis 0 with stride 6 makes it gapped"),
        ((3, -1), "dense", "axis 1 with stride -1 makes it reversed"),
    ],
)
@pytest.mark.parametrize("copy", [None, True])
def test_flags_are_validated_on_import(strides, flag, words, copy):
    forged = Forged(strides=strides, data_shift=64)
    with pytest.raises(db.LayoutError, match=words):
        db.from_dlpack(forged, copy=copy, **{flag: True})
    assert db.from_dlpack(Forged(strides=(1, 2)), **{flag: True}).strides == (1, 2)


def test_an_opaque_tensor_has_no_flags_until_they_are_stated():
    forged = Forged(device=(8, 0), data=0xBAD, byte_offset=16)
    tensor = db.from_dlpack(forged)
    assert (tensor.is_opaque, tensor.data_ptr, tensor.byte_offset) == (True, 0xBAD, 16)
    assert not any(
        [tensor.is_dense, tensor.is_non_overlapping, tensor.is_non_overlapping_and_dense]
    )
    assert tensor.layout.is_dense
    stated = db.from_dlpack(forged, non_overlapping=True)
    assert (stated.is_non_overlapping, stated.is_dense) == (True, False)
    for stated in db.from_dlpack(tensor, dense=True), db.require(tensor, "C"):
        assert (stated.is_non_overlapping, stated.is_dense) == (True, True)
    assert not db.require(tensor, dtype="float32").is_dense
    with pytest.raises(db.LayoutError):
        db.from_dlpack(Forged(device=(8, 0), strides=(6, 1)), dense=True)
