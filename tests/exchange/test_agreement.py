"""Every spelling of a call gives one answer: NumPy, plain producers and registered adapters."""

import sys

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._convert import plan
from tests.exchange import agreement


@pytest.mark.parametrize("holds", agreement.PROPERTIES, ids=lambda holds: holds.__name__)
def test_calls_agree(holds):
    agreement.check(holds, range(2000))


@pytest.mark.parametrize("refused", [lambda array: None, agreement.SOURCES["failing"]])
def test_a_source_that_never_works_is_noticed(refused):
    sources = {"ndarray": agreement.again, "broken": refused}
    with pytest.raises(AssertionError, match="broken"):
        agreement.check(agreement.Trial.explain_foretells_convert, range(200), sources)


def test_tracking_runs_no_other_code():
    """The planner would be called if a tracked copy did not take the way of an untracked one."""
    array, out, called = np.ones((4, 6)), np.zeros((4, 6)), set()

    def copy():
        db.require(array, "F"), db.convert(array, "numpy", copy=True), db.copyto(out, array)

    copy()
    with db.track_copies() as copies:
        sys.setprofile(lambda frame, event, _: called.add(frame.f_globals["__name__"]))
        try:
            copy()
        finally:
            sys.setprofile(None)
    assert [each.nbytes for each in copies] == [192] * 3
    assert plan.__name__ not in called
