"""The strategies give what they promise."""

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings

from dlpack_bridge.conformance import Forged, inspect, strategies

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def views_of_valid(spec):
    """What NumPy imports, and the same layout over the forged buffer."""
    forged = Forged(**spec | {"version": "legacy"})
    assert inspect(Forged(**spec)).problems == ()
    array = np.from_dlpack(forged)
    offset = forged.data + forged.byte_offset - forged.address
    # This constructor refuses a layout that leaves the buffer.
    return array, np.ndarray(array.shape, array.dtype, forged.memory, offset, array.strides)


@quick
@given(strategies.tensors(layouts=strategies.layouts(max_ndim=5, max_extent=5)))
def test_a_valid_tensor_lies_inside_its_buffer(spec):
    array, inside = views_of_valid(spec)
    assert inside.tobytes() == array.tobytes()


@quick
@given(strategies.malformed_tensors())
def test_a_malformed_tensor_has_a_problem(spec):
    assert inspect(Forged(**spec)).problems


@pytest.mark.parametrize(
    "kind",
    [
        lambda shape, strides: shape == (),
        lambda shape, strides: 0 in shape,
        lambda shape, strides: len(shape) == 2 and min(shape) > 1 and strides == (1, shape[0]),
        lambda shape, strides: len(shape) == 2 and min(shape) > 1 and 0 in strides,
        lambda shape, strides: len(shape) == 1 and shape[0] > 1 and strides[0] < 0,
    ],
    ids=["0-d", "empty", "column-major", "broadcast", "reversed"],
)
def test_layouts_reach_each_kind(kind):
    patient = settings(quick, max_examples=3000)
    assert kind(**find(strategies.layouts(), lambda layout: kind(**layout), settings=patient))


@settings(quick, max_examples=100)
@given(strategies.large_tensors())
def test_a_large_tensor_lies_inside_its_buffer_and_its_corners_differ_from_zero(spec):
    array, inside = views_of_valid(spec)
    assert array.dtype == bool or (inside[(0,) * array.ndim] and inside[(-1,) * array.ndim])


def strides_in_use(spec):
    return [s for n, s in zip(spec["shape"], spec["strides"], strict=True) if n > 1] or [0]


@pytest.mark.parametrize(
    "kind",
    [
        lambda spec: len(spec["shape"]) > 32,
        lambda spec: 2**16 < max(spec["shape"]) < 2**17,
        lambda spec: max(spec["shape"]) > 2**32,
        lambda spec: 2**31 < max(strides_in_use(spec)) < 2**32,
        lambda spec: min(strides_in_use(spec)) < -(2**32),
        lambda spec: spec.get("byte_offset", 0) >= 2**32 and spec.get("dtype") == (5, 128, 1),
    ],
    ids=["rank", "axis", "count", "stride", "negative", "offset"],
)
def test_large_tensors_reach_each_kind(kind):
    patient = settings(quick, max_examples=3000, phases=[Phase.generate])
    assert kind(find(strategies.large_tensors(), kind, settings=patient))


def test_extended_dtypes_come_only_on_request():
    found = find(strategies.dtypes(extended=True), lambda dtype: dtype[0] == 4, settings=quick)
    assert found == (4, 16, 1)

    @quick
    @given(strategies.dtypes())
    def numpy_has(dtype):
        assert np.from_dlpack(Forged(version="legacy", dtype=dtype)).itemsize * 8 == dtype[1]

    numpy_has()
