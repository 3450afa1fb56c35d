"""assert_close with check_dtype=False."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.comparison.test_assert_close import IMAGE, failure, raw
from tests.support import need

INTEGERS = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]
EDGES = [0, 2**11, 2**24, 2**31, 2**53, 2**60, 2**63, 2**64]


def unchecked(actual, expected, **options):
    return failure(actual, expected, check_dtype=False, **options)


def test_dtypes_are_checked_by_default_and_the_message_has_the_cure():
    assert "check_dtype=False" in failure(IMAGE, IMAGE.astype("f8"))
    assert unchecked(IMAGE, IMAGE.astype("f8")) is None


def test_the_verdict_is_pytorchs():
    torch = need("torch")
    names = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    names += ["complex64", "complex128"]
    verdicts = []
    for first, second in itertools.product([getattr(torch, name) for name in names], repeat=2):
        for gap in 0, 1e-8, 1e-6, 1e-4, 2**-10, 2**-7, 2**-4, 1:
            actual = torch.tensor([0, 1 + gap], dtype=torch.float64).to(first)
            expected = torch.tensor([0, 1]).to(second)
            try:
                torch.testing.assert_close(actual, expected, check_dtype=False)
                verdicts.append(True)
            except AssertionError:
                verdicts.append(False)
            assert (unchecked(actual, expected) is None) == verdicts[-1], (first, second, gap)
    assert {*verdicts} == {True, False}


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        (np.int64(2**24 + 1), np.float32(2**24), "1"),
        (np.int32(2**24 + 1), np.float32(2**24), "1"),
        (np.int16(2049), np.float16(2048), "1"),
        (np.int64(2**53 + 1), np.float64(2**53), "1"),
        (np.int64(-(2**53) - 1), np.complex64(-(2**53)), "1"),
        (np.int64(2**63 - 1), np.float64(2**63), "1"),
        (np.uint64(2**64 - 1), np.float32(2**64), "1"),
        (np.uint64(2**63), np.int64(2**63 - 1), "1"),
        (np.uint64(2**64 - 1), np.int64(-1), str(2**64)),
        (np.uint64(2**64 - 1), np.int8(-128), str(2**64 + 127)),
        (np.uint8(255), np.int8(-1), "256"),
        (np.uint8(2), np.True_, "1"),
        (np.complex64(1 + 2j), np.float64(1), "2"),
    ],
)
def test_promotion_hides_no_difference(first, second, difference):
    for pair in (first, second), (second, first):
        message = unchecked(*(np.array([0, x], x.dtype) for x in pair), rtol=0, atol=0)
        assert message.startswith("1 of 2 values")
        assert message.endswith(
            f"actual {pair[0]!s}, expected {pair[1]!s}, difference {difference}."
        )


@st.composite
def near(draw, dtype, centres):
    values = [centre + draw(st.integers(-3, 3)) for centre in centres]
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [min(max(x, int(info.min)), int(info.max)) for x in values]
    return np.array(values, dtype)


@settings(max_examples=400)
@given(st.data())
def test_the_verdict_is_that_of_exact_arithmetic(data):
    first = data.draw(st.sampled_from(INTEGERS))
    second = data.draw(st.sampled_from([*INTEGERS, "float32", "float64"]))
    edges = st.sampled_from([*EDGES, *(-x for x in EDGES)])
    centres = data.draw(st.lists(edges, min_size=1, max_size=5))
    arrays = [data.draw(near(dtype, centres)) for dtype in (first, second)]
    actual, expected = data.draw(st.permutations(arrays))
    rtol, atol = data.draw(
        st.sampled_from([(0, 0), (0, 1), (0, 2), (2.0**-60, 0), (0, 2**63), (0, 2**64), (1, 0)])
    )
    count = sum(
        abs(Fraction(a) - Fraction(e)) > atol + Fraction(rtol) * abs(Fraction(e))
        for a, e in zip(actual.tolist(), expected.tolist(), strict=True)
    )
    message = unchecked(actual, expected, rtol=rtol, atol=atol) or "0 "
    assert int(message.split()[0]) == count


def test_a_large_distance_is_exact_at_the_bound():
    assert unchecked(np.int64(2**60), np.float32(0), atol=2**60) is None
    assert "1 of 1" in unchecked(np.int64(2**60 + 1), np.float32(0), atol=2**60)


@pytest.mark.parametrize("integer", [1, 2**60 + 1])
@pytest.mark.parametrize("special", [math.nan, math.inf, complex(1, math.nan)])
def test_no_integer_matches_nan_or_infinity(integer, special):
    for pair in itertools.permutations([np.array(integer), np.array(special)]):
        assert "1 of 1" in unchecked(*pair, atol=math.inf, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float16", "complex128"])
def test_nan_and_infinity_match_across_dtypes(dtype):
    values = np.array([math.nan, math.inf, 1], "f4")
    assert unchecked(values, values.astype(dtype), equal_nan=True) is None
    assert "1 of 3" in unchecked(values, values.astype(dtype))


def test_the_worst_of_many_chunks_is_found():
    expected = 2**60 + 1024 * np.arange(50_000)
    actual = expected.astype("f8")
    assert unchecked(actual, expected, rtol=0, atol=0) is None
    expected[[3, 40_000, 49_000]] += [1, 3, 2]
    assert "index (40000,)" in unchecked(actual, expected, rtol=0, atol=0)


def test_sub_byte_and_vector_types():
    assert unchecked(raw([0xF1], "u1", "int4", (2,)), np.array([1.0, -1.0])) is None
    assert unchecked(raw(range(8), "f4", "float32x4", (2,)), np.arange(8).reshape(2, 4)) is None


def test_everything_else_is_still_checked():
    wide = IMAGE.astype("f8")
    assert unchecked({"x": [IMAGE]}, {"x": [wide]}) is None
    assert "At actual['x'][0]: 120 of 120" in unchecked({"x": [IMAGE]}, {"x": [wide + 1]})
    assert "Shapes differ" in unchecked(IMAGE, wide[0])
    assert "Layouts differ" in unchecked(IMAGE, np.asfortranarray(wide), check_layout=True)
    assert "were permuted" in unchecked(IMAGE.T, wide)
