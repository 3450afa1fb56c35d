"""Every spelling of a call gives one answer, between the real frameworks."""

import functools

import numpy as np
import pytest

import dlpack_bridge as db
from tests.exchange import agreement
from tests.frameworks.natives import OTHERS, framework
from tests.support import need

need("ml_dtypes")
NAMES = ["torch", "jax", *OTHERS]
DTYPES = [*agreement.DTYPES, "uint16", "uint32", "bfloat16", "float8_e4m3fn"]


def native(name, array, adjust=lambda x: x):
    try:
        return agreement.again(adjust(db.convert(array, name)))
    except db.BridgeError:
        return None


def subclass(x):
    return x.as_subclass(type("Subclass", (type(x),), {}))


def negated(x):
    return need("torch")._neg_view(-x) if x.dtype.is_floating_point and x.itemsize > 1 else x


SOURCES = {
    "ndarray": agreement.again,
    **{name: functools.partial(native, name) for name in NAMES},
    "torch subclass": functools.partial(native, "torch", adjust=subclass),
    "negated torch": functools.partial(native, "torch", adjust=negated),
}


@pytest.mark.parametrize("holds", agreement.PROPERTIES, ids=lambda holds: holds.__name__)
def test_calls_agree(holds):
    readers = {"numpy": np.asarray, **{name: framework(name).read for name in NAMES}}
    agreement.check(holds, range(1500), SOURCES, readers, DTYPES)
