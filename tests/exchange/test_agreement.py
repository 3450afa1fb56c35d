"""Every spelling of a call gives one answer: NumPy, plain producers and registered adapters."""

import pytest

from tests.exchange import agreement


@pytest.mark.parametrize("holds", agreement.PROPERTIES, ids=lambda holds: holds.__name__)
def test_calls_agree(holds):
    agreement.check(holds, range(2000))
