"""Sets of dtypes, open shapes and strides, exclusive arguments and natural alignment."""

import pickle
import random

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import aligned

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")


def passed(x, *order, **terms):
    return db.accepts(x=db.Spec(*order, **terms))(lambda x: x)(x)


@pytest.mark.parametrize("kind", [set, frozenset, tuple, list])
def test_a_set_of_dtypes(kind):
    floats = kind(["float32", np.float64, db.DType("float16")])
    for dtype in "efd":
        assert not db.require(np.zeros(2, dtype), dtype=floats).is_copy
    with pytest.raises(db.DTypeError, match="found dtype int8, needed float16, float32 or float64"):
        db.require(np.zeros(2, "i1"), dtype=floats)
    with pytest.raises(ValueError, match="no dtypes"):
        db.Spec(dtype=kind())


def test_a_set_that_changes_is_read_again():
    allowed, x = {"float32"}, np.zeros(1, "f")
    db.require(x, dtype=allowed)
    allowed.symmetric_difference_update({"float32", "int8"})
    with pytest.raises(db.DTypeError):
        db.require(x, dtype=allowed)


def matches(pattern, values):
    """The oracle: a pattern without an ellipsis is compared place by place."""
    if ... not in pattern:
        same_length = len(pattern) == len(values)
        return same_length and all(p in (None, v) for p, v in zip(pattern, values, strict=True))
    at = pattern.index(...)
    return any(
        matches((*pattern[:at], *[None] * count, *pattern[at + 1 :]), values) for count in range(6)
    )


def drawn_pattern(draw, choices):
    pattern = [draw.choice(choices) for _ in range(draw.randint(0, 3))]
    if draw.random() < 0.7:
        pattern.insert(draw.randint(0, len(pattern)), ...)
    return tuple(pattern)


def test_open_shapes_and_strides_against_a_plain_matcher():
    draw, outcomes = random.Random(0), set()
    for _ in range(6000):
        shape = [draw.choice([2, 3]) for _ in range(draw.randint(0, 4))]
        array = np.arange(np.prod(shape), dtype="u1").reshape(shape)
        array = array.transpose(draw.sample(range(array.ndim), array.ndim))
        extents = drawn_pattern(draw, [None, None, 2, 3])
        strides = drawn_pattern(draw, [None, None, None, 1, 3, -1, 100])
        fits = matches(extents, array.shape)
        fits &= matches(tuple(s if s is ... else None for s in strides), array.shape)
        try:
            found = db.require(array, shape=extents, strides=strides)
        except (ValueError, db.LayoutError) as error:
            outcomes.add(type(error))
            assert not fits or given_ones_overlap(array, strides)
            continue
        outcomes.add(found.is_copy)
        assert fits
        assert matches(strides, found.strides)
        assert found.tolist() == array.tolist()
        assert found.is_copy != matches(strides, array.strides)
        assert found.is_non_overlapping
    assert outcomes == {ValueError, db.LayoutError, True, False}


def given_ones_overlap(array, strides):
    at = strides.index(...) if ... in strides else 0
    gap = [None] * (array.ndim - len(strides) + (... in strides))
    spelled = [s for s in (*strides[:at], *gap, *strides[at:]) if s is not ...]
    offsets = [0]
    for n, stride in zip(array.shape, spelled, strict=True):
        if stride is not None:
            offsets = [offset + index * stride for offset in offsets for index in range(n)]
    return len(set(offsets)) < len(offsets)


def test_rows_need_only_be_contiguous_themselves():
    rows, matrix = db.Spec(strides=(..., 1)), np.zeros((4, 6, 8), "f")
    for view in matrix[::-2, :, :5], matrix.transpose(1, 0, 2), matrix[0, 0]:
        assert passed(view, strides=(..., 1), writable=True) is view
    assert rows.require(matrix[..., ::2]).strides == (24, 4, 1)
    assert db.require(matrix[0], strides=(1, None)).strides == (1, 6)
    with pytest.raises(db.LayoutError, match=r"needed \(\.\.\., 1\); writes"):
        passed(matrix.T, strides=(..., 1), writable=True)
    with pytest.raises(db.LayoutError, match="found 0 dimensions, needed at least 1"):
        rows.require(np.zeros(()))


def test_names_on_both_sides_of_an_ellipsis():
    @db.accepts(a=db.Spec(shape=("n", ..., "k")), b=db.Spec("F", shape=(..., "k", "k")))
    def function(a, b):
        return b.flags.f_contiguous

    assert function(np.zeros((5, 1, 2)), np.zeros((7, 2, 2)))
    with pytest.raises(db.LayoutError, match="argument 'b': found k=3 on axis 1"):
        function(np.zeros((5, 2)), np.zeros((7, 3, 3)))
    with pytest.raises(db.LayoutError, match=r"found shape \(2, 4\), needed \(\.\.\., 3\)"):
        db.require(np.zeros((2, 4)), shape=(..., 3))


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"shape": (..., 2, ...)}, "more than one"),
        ({"strides": (..., ...)}, "more than one"),
        ({"shape": (..., 1, 2, 3), "order": (1, 0)}, "disagree"),
        ({"shape": (..., *[None] * 6), "order": "channels_last"}, "3 to 5"),
        ({"shape": (2, None), "strides": (0, ...), "writable": True}, "never writable"),
        ({"exclusive": True}, "add writable=True"),
    ],
)
def test_contradictory_terms(terms, words):
    with pytest.raises(ValueError, match=words):
        db.Spec(**terms)


def test_the_new_terms_pickle():
    spec = db.Spec(
        strides=(..., 1), dtype={"int8", "bool"}, shape=("n", ...), writable=True, exclusive=True
    )
    assert repr(pickle.loads(pickle.dumps(spec))) == repr(spec)
    assert "exclusive=True" in repr(spec)


@db.accepts(x=db.Spec("C"), out=db.Spec(writable=True, exclusive=True))
def add(x, y, *more, out, scale=1):
    return np.add(x, y, out=out)


def test_an_exclusive_argument_may_be_apart_or_the_very_same_view():
    values = np.arange(8.0)
    assert add(values[::2], 1, out=values[1::2]).tolist() == [1, 3, 5, 7]
    assert add(values, values[:], "text", None, out=values, scale=object()) is values
    assert add(values[:0], 0, out=values[1:1]).size == 0


def test_an_exclusive_argument_that_shares_an_element_is_refused():
    values, apart = np.arange(4.0), np.zeros(3)
    out = values[1:]
    for arguments, keywords, name in [
        ((values[:3], apart), {}, "'x'"),
        ((out[::-1], apart), {}, "'x'"),  # although a copy of it is what would be passed
        ((apart, values[:3]), {}, "'y'"),
        ((apart, apart, memoryview(values)), {}, "2"),
        ((apart, apart), {"scale": out.view("i8")}, "'scale'"),
    ]:
        with pytest.raises(db.LayoutError, match=f"'out': it shares memory with argument {name}"):
            add(*arguments, out=out, **keywords)
    assert values.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("dtype", "natural"), [("i2", 2), ("f8", 8), ("c8", 4), ("c16", 8)])
def test_a_dtype_implies_its_natural_alignment(dtype, natural):
    values = np.arange(4).astype(dtype)
    assert not db.require(aligned(values, natural), dtype=values.dtype).is_copy
    odd = aligned(values, natural // 2)
    assert not db.require(odd).is_copy
    assert not db.require(odd[:0], dtype=odd.dtype).is_copy
    copy = db.require(odd, dtype=odd.dtype)
    assert copy.data_ptr % natural == 0
    assert copy.tolist() == values.tolist()
    with pytest.raises(db.CopyRequiredError, match=f"{natural}-byte alignment"):
        db.require(odd, dtype=odd.dtype, copy=False)
    with pytest.raises(db.LayoutError, match=f"{natural}-byte alignment"):
        db.require(odd, dtype=odd.dtype, writable=True)
