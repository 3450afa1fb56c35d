"""Long lists of numbers, which are compared in bulk, get the verdict that each number would."""

import math

import pytest

from dlpack_bridge.testing import assert_close

PAIRS = [
    (1.0, 1.0 + 1e-9),
    (1.0, 1.001),
    (math.nan, math.nan),
    (math.inf, math.inf),
    (math.inf, -math.inf),
    (1e308, -1e308),
    (10**9, 10**9 + 1),
    (2**63 - 1, -(2**63)),
    (2**70, 2**70 + 1),
    (True, False),
    (True, 1),
    (1, 1.0),
]


def _is_close(actual, expected, keywords):
    try:
        assert_close(actual, expected, **keywords)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(("actual", "expected"), PAIRS)
@pytest.mark.parametrize("keywords", [{}, {"rtol": 0.01}, {"atol": 1}, {"equal_nan": True}])
@pytest.mark.parametrize("filler", [0, 0.0, False])
def test_a_number_in_a_long_list_has_its_own_verdict(actual, expected, keywords, filler):
    verdict = _is_close(actual, expected, keywords)
    flat = [[*[filler] * 39, x] for x in (actual, expected)]
    assert _is_close(*flat, keywords) == verdict
    nested = [[x[at : at + 2] for at in range(0, 40, 2)] for x in flat]
    assert _is_close(*nested, keywords) == verdict


def test_the_place_of_a_difference_is_given():
    expected = [[float(row), 1.0] for row in range(40)]
    actual = [list(row) for row in expected]
    actual[31][1] = 2.0
    with pytest.raises(AssertionError, match=r"At actual\[31\]\[1\]"):
        assert_close(actual, expected)


def test_lists_of_the_same_values_in_other_rows_differ():
    with pytest.raises(AssertionError, match="Lengths differ"):
        assert_close([[0.0] * 2] * 40, [[0.0] * 4] * 20)
