"""An object array, and any other sequence, converts as a list does."""

import array
from collections import UserList, UserString, deque
from collections.abc import Sequence

import numpy as np
import pytest

import dlpack_bridge as db


class Lazy(Sequence):
    """It makes each row anew."""

    def __init__(self, items):
        self._items = items

    def __len__(self):
        return len(self._items)

    def __getitem__(self, at):
        item = self._items[at.__index__()]
        return Lazy(item) if isinstance(item, list) else item


def objects(items):
    result = np.empty(len(items), object)
    for at, item in enumerate(items):
        result[at] = objects(item) if isinstance(item, list) else item
    return result


KINDS = [deque, UserList, Lazy, objects]
ROW = np.arange(2, dtype="float32")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "x",
    [
        *([], [1, 2], [3.5, True], [np.int8(1), np.float16(2)], [[1, 2], [3, 4]], [[], []]),
        *([ROW, ROW + 1], [[ROW, ROW], [ROW + 1, ROW]], [ROW, [2, 3]], [array.array("b", [1])]),
    ],
    ids=repr,
)
def test_it_gives_what_numpy_makes_of_the_list(kind, x):
    np.testing.assert_array_equal(db.convert(kind(x), "numpy"), np.array(x), strict=True)
    np.testing.assert_array_equal(
        db.convert([kind(x)] * 2, "np", dtype="float16"), np.array([x] * 2, "f2"), strict=True
    )
    with pytest.raises(db.CopyRequiredError):
        db.convert(kind(x), "numpy", copy=False)


@pytest.mark.parametrize("kind", [list, *KINDS])
@pytest.mark.parametrize(
    ("x", "words"),
    [
        ([[1], [2], [3, 4], []], "row 2 is the first"),
        ([[[1], [2]], [[3], []], [[4]]], "row 1 is the first"),
        ([ROW, ROW, ROW[:1], None], "row 2 is the first"),
        ([[ROW, ROW], [ROW, ROW[:1]], [ROW]], "row 1 is the first"),
        ([[1], [None], [2, 3]], r"None at index \(1, 0\)"),
        ([1, "a"], r"'a' at index \(1,\)"),
        ([0.5, 2**53 + 1], "no exact float64"),
    ],
)
def test_the_first_faulty_row_is_named(kind, x, words):
    with pytest.raises(db.BridgeError, match=words):
        db.convert(kind(x), "numpy")


def test_an_object_array_keeps_its_axes():
    for shape in (), (2, 3), (0, 3), (2, 0, 2):
        values = np.arange(float(np.prod(shape))).reshape(shape).T
        np.testing.assert_array_equal(
            db.convert(values.astype(object), "numpy"), values, strict=True
        )
    with pytest.raises(db.BridgeError, match="mask"):
        db.convert(np.ma.array([1, 2], object, mask=[0, 1]), db.Tensor)


def test_a_write_to_an_object_array_is_refused_as_it_would_be_lost():
    for x in np.zeros(1, object), np.zeros((), object), objects([np.zeros(1)]):
        with pytest.raises(db.LayoutError, match="would be lost"):
            db.copyto(x, 1)


def test_a_sequence_that_has_no_end_or_lies_is_refused():
    ring, cell = deque(), objects([ROW, 0])
    ring.append(ring)
    cell[1] = cell
    liar = type("Liar", (Lazy,), {"__len__": lambda self: 10**6})([1.5])
    for x, words in (
        (ring, "holds itself"),
        (cell, "ragged"),
        (Lazy(range(2**40)), r"up to 2\*\*32"),
        (np.broadcast_to(np.zeros(1, object), 2**40), r"up to 2\*\*32"),
        ([liar], "other items than its length"),
    ):
        with pytest.raises(db.LayoutError, match=words):
            db.convert(x, "numpy")
    with pytest.raises(TypeError, match="found UserString"):
        db.convert(UserString("12"), "numpy")
