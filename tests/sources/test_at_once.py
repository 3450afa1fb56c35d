"""The small sources that the importer copies before there is a plan, with NumPy as the oracle."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlpack_bridge as db
from tests.support import need, run_child

VALUES = np.arange(6, dtype="float32").reshape(2, 3)


def _field(values):
    records = np.zeros(values.shape, [("flag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


SOURCES = {
    "number": 1.5,
    "numbers": [[1, 2.5], [3, 4]],
    "range": range(5),
    "arrays": [VALUES, VALUES],
    "odd arrays": [VALUES, _field(VALUES)],
    "swapped": VALUES.astype(VALUES.dtype.newbyteorder()),
    "field": _field(VALUES),
}
each_source = pytest.mark.parametrize("x", SOURCES.values(), ids=SOURCES)


@each_source
def test_the_result_is_a_private_copy(x):
    tensor = db.from_dlpack(x)
    assert tensor.is_copy
    assert not tensor.readonly
    assert tensor.tolist() == np.array(x).tolist()


@each_source
def test_no_copy_is_made_where_it_is_forbidden(x):
    with db.track_copies() as copies:
        with pytest.raises(db.CopyRequiredError):
            db.from_dlpack(x, copy=False)
        with pytest.raises(db.LayoutError, match="would be lost"):
            db.require(x, writable=True)
        db.explain(x, "numpy")
    assert copies == []


@each_source
@pytest.mark.parametrize("keywords", [{}, {"copy": True}, {"dtype": "float16"}])
def test_the_copies_are_those_that_explain_gives(x, keywords):
    with db.track_copies() as copies:
        db.convert(x, "numpy", **keywords)
    reasons = db.explain(x, "numpy", **keywords).reasons
    assert [copy.reason for copy in copies] == [r for r in reasons if "refused" not in r]


@given(
    start=st.integers(-(2**63), 2**63 - 1) | st.sampled_from([0, -(2**63), 2**63 - 1]),
    step=(st.integers(-(2**64), 2**64) | st.integers(-3, 3)).filter(bool),
    length=st.integers(1, 300),
)
def test_a_range_has_its_own_numbers(start, step, length):
    x = range(start, max(min(start + step * length, 2**63), -(2**63) - 1), step)
    found = db.convert(x, "numpy")
    assert found.dtype == np.int64
    assert found.tolist() == list(x)


@given(
    dtype=st.sampled_from(["i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16"]),
    is_swapped=st.booleans(),
    order=st.permutations(range(3)),
    steps=st.tuples(*[st.sampled_from([1, -1, 2])] * 3),
    rows=st.sampled_from([3, 12_000]),
)
def test_an_odd_array_keeps_its_values_and_dim_order(dtype, is_swapped, order, steps, rows):
    values = np.arange(rows * 12).reshape(rows, 3, 4) % 1000
    values = (values * (1 + 2j) if "c" in dtype else values).astype(dtype)
    odd = values.astype(values.dtype.newbyteorder()) if is_swapped else _field(values)
    index = tuple(slice(None, None, step) for step in steps)
    found = db.convert(odd[index].transpose(order), "numpy")
    expected = values[index].transpose(order).copy("K")
    np.testing.assert_array_equal(found, expected, strict=True)
    assert found.strides == expected.strides


def test_an_odd_stride_that_is_never_taken_needs_no_copy():
    x = _field(VALUES)[:1, :1]
    assert np.shares_memory(db.convert(x, "numpy"), x)


def test_an_item_that_is_refused_is_named():
    x = [VALUES, np.ma.masked_array(VALUES, VALUES > 3)]
    with pytest.raises(db.BridgeError, match=r"item 1.*mask"):
        db.from_dlpack(x)


def test_a_row_of_numbers_keeps_its_integers_beside_an_array():
    need("jax")
    with pytest.raises(db.DTypeError, match=r"16777217 at index \(1, 0\)"):
        db.convert([np.zeros(2), [2**24 + 1, 0.5]], "jax")


def test_stacking_keeps_no_reference():
    item = np.zeros(3)
    before = sys.getrefcount(item)
    db.from_dlpack([item, item])
    db.from_dlpack([item, item.astype("int8")])
    assert sys.getrefcount(item) == before


def test_a_list_that_an_import_empties_is_read_as_it_was():
    printed = run_child("""
        class Emptying(np.ma.MaskedArray):
            @property
            def mask(self):
                x.clear()
                return False

        x = []
        x += [np.full(2, number).view(Emptying) for number in range(3)]
        print(db.from_dlpack(x).tolist())
    """)
    assert printed == "[[0, 0], [1, 1], [2, 2]]"
