"""A plain Paddle tensor that meets every keyword is its own result."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need


@pytest.fixture
def x():
    return need("paddle").to_tensor(np.arange(6, dtype="float32").reshape(2, 3))


@pytest.mark.parametrize("keywords", [{}, {"order": "C"}, {"dtype": "float32"}, {"copy": False}])
def test_it_comes_back_itself(x, keywords):
    assert db.convert(x, "paddle", **keywords) is x


@pytest.mark.parametrize("keywords", [{"copy": True}, {"order": "F"}, {"dtype": "float64"}])
def test_a_keyword_that_it_does_not_meet_gives_new_memory(x, keywords):
    result = db.convert(x, "paddle", **keywords)
    assert not db.overlaps(result, x)
    assert result.tolist() == x.tolist()


def test_one_with_a_gradient_is_still_detached(x):
    x.stop_gradient = False
    assert db.convert(x, "paddle", detach=True).stop_gradient
    assert not x.stop_gradient
