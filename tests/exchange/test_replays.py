"""Calls that C replays give what the planner would, and run no Python."""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._convert.execute import execute
from tests.support import aligned, python_calls_of, read_only

VALUES = np.arange(24.0).reshape(2, 3, 4)
SOURCES = {
    "plain": VALUES,
    "permuted": VALUES.transpose(2, 0, 1),
    "reversed": VALUES[:, ::-1, ::2],
    "broadcast": np.broadcast_to(VALUES[0, 0], (2, 3, 4)),
    "misaligned": aligned(VALUES, 1),
    "read-only": read_only(VALUES),
    "empty": VALUES[:0],
    "unit axes": VALUES[:1, :, :1],
}
KEYWORDS = [{}, {"order": "C"}, {"order": "F"}, {"order": (1, 0, 2)}, {"copy": True}]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("keywords", KEYWORDS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
def test_a_cast_is_replayed_as_planned(source, keywords, dtype):
    x, keywords = SOURCES[source], {"dtype": dtype, **keywords}
    assert python_calls_of(db.convert, x, "numpy", **keywords) == []
    reqs = db._native.requirements_of_convert("numpy", **keywords)
    with db.track_copies() as by_planner:
        planned = execute(reqs.import_source(x), reqs)
    with db.track_copies() as by_replay:
        replayed = db.convert(x, "numpy", **keywords)
    np.testing.assert_array_equal(replayed, x.astype(dtype), strict=True)
    assert replayed.strides == planned.strides
    assert [copy[:2] for copy in by_replay] == [copy[:2] for copy in by_planner]


def test_one_call_casts_each_dtype_by_its_own_rule():
    for _ in range(2):
        for dtype in "float64", "int64", "float32", "bool", "uint16":
            found = db.convert(np.ones(2, dtype), "numpy", dtype="float32")
            np.testing.assert_array_equal(found, np.ones(2, "f"), strict=True)
        with pytest.raises(db.DTypeError, match="imaginary"):
            db.convert(np.ones(2, complex), "numpy", dtype="float32")
        with pytest.raises(db.CopyRequiredError):
            db.convert(np.ones(2), "numpy", dtype="float32", copy=False)
        with pytest.raises(db.DTypeError, match=r"1e\+300 at index \(1,\)"):
            db.convert(np.array([1, 1e300]), "numpy", dtype="float32")


@pytest.mark.parametrize("shape", [5, (), (2, 3), [4, 0, 1], (2, 1, 3, 5)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_empty_is_planned_once_for_all_shapes(shape, order):
    like = np.zeros(1, "int16")
    assert python_calls_of(db.empty, shape, like=like, order=order) == []
    found, expected = db.empty(shape, like=like, order=order), np.empty(shape, "int16", order)
    assert (found.shape, found.dtype, found.flags.writeable) == (expected.shape, "int16", True)
    assert found.strides == expected.strides or not found.size


@pytest.mark.parametrize("shape", [np.int64(3), np.array([3]), range(3, 4), (np.uint8(3),)])
def test_empty_takes_any_spelling_of_a_shape(shape):
    assert db.empty(shape).shape == db.empty(shape=shape, dtype=None).shape == (3,)


@pytest.mark.parametrize(
    ("shape", "order", "error", "message"),
    [
        ((2, -1), "C", ValueError, "negative"),
        ((2.0,), "C", TypeError, "integer"),
        (None, "C", TypeError, "a shape is an integer or a sequence"),
        ((2, 3), "channels_last", ValueError, "gives no dim order"),
        ((2, 3), (0, 1, 2), ValueError, "gives no dim order"),
        ((2**31, 2**27), "C", MemoryError, "cannot allocate"),
    ],
)
def test_empty_names_what_is_wrong(shape, order, error, message):
    with pytest.raises(error, match=message):
        db.empty(shape, order=order)


def test_fresh_bools_are_valid_even_in_memory_that_was_used():
    for count in 7, 3000:
        db.empty(count, "uint8", like="numpy").fill(0xAB)
        assert db.empty(count, "bool", like="numpy").view("uint8").max() <= 1


def test_accepts_runs_only_its_wrapper_for_arrays_that_comply_or_are_copied():
    rows = db.Spec("C", shape=("n", None))

    @db.accepts(x=rows, out=db.Spec(writable=True), more=rows)
    def function(x, *more, out=None):
        pass

    x, out = np.zeros((2, 3)), np.zeros(2)
    for first in x, np.asfortranarray(x):
        calls = python_calls_of(function, first, x, None, out=out)
        assert [name for name in calls if name != "is_dynamo_compiling"] == ["call", "function"]
