"""Arrays of other libraries that carry a mask or a unit."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need


def with_astropy(mask):
    return need("astropy.utils.masked").Masked(np.arange(6.0).reshape(2, 3), mask)


def with_astropy_units(mask):
    return with_astropy(mask) * need("astropy.units").m


def with_pint(mask):
    return need("pint").Quantity(np.ma.masked_array(np.arange(6.0).reshape(2, 3), mask), "m")


HIDING = np.eye(2, 3, dtype=bool)


@pytest.mark.parametrize("make", [with_astropy, with_astropy_units, with_pint])
def test_hidden_values_never_arrive(make):
    with pytest.raises(db.BridgeError, match="lose its mask"):
        db.from_dlpack(make(HIDING))
    assert db.explain(make(HIDING), "torch").action == "refuse"
    assert db.from_dlpack(make(np.zeros_like(HIDING))).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_wrapper_is_refused_where_its_mask_could_not_come_back():
    for call in db.accepts(x=db.Spec())(lambda x: x), lambda x: db.convert(x, "numpy"):
        with pytest.raises(db.BridgeError, match="lose its mask"):
            call(with_pint(HIDING))


@pytest.mark.parametrize("make", [with_astropy, with_astropy_units])
def test_a_mask_and_a_unit_pass_through_accepts(make):
    x = make(HIDING)
    found = db.accepts(x=db.Spec("F"))(lambda x: x)(x)
    assert type(found) is type(x)
    assert found.flags.f_contiguous
    assert (found.unmasked == x.unmasked).all()
    assert (found.mask == HIDING).all()
    assert db.convert(x, "numpy") is x
