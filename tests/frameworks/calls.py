"""Calls of the bridge that several of these test modules make."""

import pytest

import dlpack_bridge as db


def values(x):
    return db.convert(x, "numpy").tolist()


def received(x, *order, **terms):
    """What a function that `accepts` these terms is given for `x`."""
    return db.accepts(x=db.Spec(*order, **terms))(lambda x: x)(x)


def assert_refused(x, message, error=db.BridgeError):
    with pytest.raises(error, match=message):
        db.from_dlpack(x)
    assert db.explain(x, "numpy").action == "refuse"
