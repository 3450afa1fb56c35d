"""The lists that the extension reads and stacks, with NumPy as the oracle."""

import gc
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlpack_bridge as db
from tests.support import need, run_child

NUMBERS = {
    "bool": st.booleans(),
    "int": st.integers(-(2**63), 2**63 - 1),
    "float": st.floats(),
    "whole": st.booleans() | st.integers(-(2**63), 2**63 - 1),
    "mixed": st.booleans() | st.integers(-(2**53), 2**53) | st.floats(),
}


@st.composite
def nested(draw, numbers):
    def build(shape):
        if not shape:
            return draw(numbers)
        return draw(st.sampled_from([list, tuple]))(build(shape[1:]) for _ in range(shape[0]))

    return build(draw(st.lists(st.integers(0, 3), max_size=3)))


@pytest.mark.parametrize("kind", NUMBERS)
@given(data=st.data())
def test_numbers_are_held_as_numpy_holds_them(kind, data):
    x = data.draw(nested(NUMBERS[kind]))
    found, expected = db.convert(x, "numpy"), np.array(x)
    if expected.dtype.kind == "i":  # NumPy 1 makes it int32 on Windows
        expected = expected.astype(np.int64)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("whole", [2**53 + 1, -(2**53) - 1, 2**63 - 1])
@pytest.mark.parametrize("place", [0, 1])
def test_an_integer_is_not_rounded_beside_a_float(whole, place):
    x = [0.5]
    x.insert(place, whole)
    with pytest.raises(db.DTypeError, match=rf"{whole} at index \({place},\)"):
        db.from_dlpack(x)


def test_an_integer_is_not_rounded_by_narrowing():
    need("jax")
    with pytest.raises(db.DTypeError, match=r"16777217 at index \(1, 0\)"):
        db.convert([[0.5, 1], [2**24 + 1, 2.0]], "jax")


@pytest.mark.parametrize("x", [[[1], [2, 3]], [[1, 2], [3]], [[1], 2], [1, [2]], [[1], [[2]]]])
def test_a_ragged_list_is_refused(x):
    with pytest.raises(db.LayoutError, match="ragged"):
        db.from_dlpack(x)


@pytest.mark.parametrize("x", [[0.1], [2**40], 0.1, 1j, range(2**40, 2**40 + 200)])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_capsule_keeps_all_64_bits(x, legacy):
    found = db.from_dlpack(db.to_dlpack(x, legacy=legacy))
    assert found.tolist() == np.array(x).tolist()


def test_each_call_gets_memory_of_its_own():
    x = [1.0, 2.0]
    db.convert(x, "numpy")[0] = 9
    assert db.convert(x, "numpy").tolist() == x == [1.0, 2.0]


@pytest.mark.parametrize(
    ("keywords", "count"),
    [({}, 1), ({"copy": True}, 1), ({"dtype": "float32"}, 2), ({"order": "F"}, 2)],
)
def test_the_copies_are_those_that_explain_gives(keywords, count):
    x = [[1.0, 2.0], [3.0, 4.0]]
    with db.track_copies() as copies:
        db.convert(x, "numpy", **keywords)
    assert (
        tuple(copy.reason for copy in copies) == db.explain(x, "numpy", **keywords).reasons[:count]
    )


def test_rows_that_repeat_are_not_written_out():
    printed = run_child("""
        pair = [[1.0] * 1000, [2.0] * 1000]
        x = [pair * 500, pair * 500] * 2000
        print(db.explain(x, "numpy").action)
    """)
    assert printed == "copy"


def test_reading_keeps_no_reference():
    row = [1.5, 2.5]
    before = sys.getrefcount(row)
    db.from_dlpack([row, row])
    with pytest.raises(db.LayoutError):
        db.from_dlpack([row, [1.0]])
    gc.collect()
    assert sys.getrefcount(row) == before


def test_a_list_that_another_thread_changes_is_read_or_refused():
    x, stop = [[1.0] * 50 for _ in range(4)], threading.Event()

    def change():
        while not stop.is_set():
            x[2] = [1] * 50
            x[3][:] = [True] * 50
            x[2] = [1.0] * 50

    thread = threading.Thread(target=change)
    thread.start()
    try:
        for _ in range(300):
            assert db.from_dlpack(x).tolist() == [[1] * 50] * 4
    finally:
        stop.set()
        thread.join()


def _variants(values):
    wide = np.repeat(values, 2, -1)
    return [
        values,
        np.asfortranarray(values),
        wide[..., ::2],
        values[::-1].copy()[::-1],
        values.astype(values.dtype.newbyteorder()),
        values.astype("int8"),
        values.tolist(),
    ]


@given(
    picks=st.lists(st.integers(0, 6), min_size=1, max_size=6),
    shape=st.sampled_from([(1,), (3,), (2, 3), (2, 0), (3, 1, 2)]),
)
def test_arrays_are_stacked_as_numpy_stacks_them(picks, shape):
    base = np.arange(np.prod(shape), dtype=float).reshape(shape)
    x = [_variants(base + number)[pick] for number, pick in enumerate(picks)]
    np.testing.assert_array_equal(db.convert(x, "numpy"), np.stack(x), strict=True)


@pytest.mark.parametrize("place", [1, 2, 4])
def test_one_odd_array_among_equal_ones_is_found(place):
    x = [np.zeros(3, "float32") for _ in range(5)]
    x[place] = np.full(3, 0.1)
    np.testing.assert_array_equal(db.convert(x, "numpy"), np.stack(x), strict=True)
    x[place] = np.zeros(4, "float32")
    with pytest.raises(db.LayoutError, match="ragged"):
        db.convert(x, "numpy")


def test_every_array_of_a_list_counts_for_overlaps():
    x = [np.zeros(3) for _ in range(3)]
    assert all(db.overlaps(x, item) for item in x)


@given(picks=st.lists(st.integers(0, 6), min_size=1, max_size=6))
def test_arrays_are_cast_as_they_are_stacked(picks):
    base = np.arange(6.0).reshape(2, 3)
    x = [_variants(base + number)[pick] for number, pick in enumerate(picks)]
    expected = np.stack(x).astype("float16")
    np.testing.assert_array_equal(db.convert(x, "numpy", dtype="float16"), expected, strict=True)


def test_the_first_misfit_among_arrays_is_given_by_its_index_in_the_whole():
    x = [np.zeros((2, 3)) for _ in range(4)]
    x[2][1, 0], x[3][0, 0] = 300, 400
    with pytest.raises(db.DTypeError, match=r"300.0 at index \(2, 1, 0\)"):
        db.convert(x, "numpy", dtype="uint8")


def test_an_array_of_integers_is_not_rounded_beside_floats():
    with pytest.raises(db.DTypeError, match=r"index \(2, 1\)"):
        db.from_dlpack([np.zeros(2), np.array([0, 1]), np.array([0, 2**53 + 1])])
