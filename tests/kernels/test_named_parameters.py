"""`accepts` and `wrap` on native functions, whose parameters `inspect.signature` cannot see."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.kernels.conftest import build_door

ROWS = np.zeros((2, 3), "f")
COLUMNS = db.Spec("F", dtype="float32")


@pytest.fixture(params=["accepts", "wrap"])
def under(request):
    if request.param == "accepts":
        return lambda function, **specs: db.accepts(**specs)(function)
    return lambda function, **specs: db.wrap(function, "numpy", inputs=specs)


@pytest.mark.parametrize("name", ["nanobind", "pybind11", "cython"])
def test_a_parameter_is_found_by_position_and_by_keyword(under, name, folder):
    second = under(build_door(name, folder).second, x=COLUMNS)
    assert second(ROWS, ROWS).flags.f_contiguous
    assert second(x=ROWS, first=ROWS, note="").flags.f_contiguous
    with pytest.raises(db.DTypeError, match=r"second\(\) argument 'x'"):
        second(ROWS, ROWS.astype("d"))
    assert under(build_door(name, folder).second, first=COLUMNS)(ROWS, ROWS) is ROWS


def test_a_cython_function_with_an_embedded_signature(under, folder):
    assert under(build_door("cython", folder).documented, x=COLUMNS)(ROWS, ROWS).flags.f_contiguous


def test_each_overload_has_its_own_positions(under, binder):
    overloaded = under(binder.overloaded, x=COLUMNS)
    for result in overloaded(ROWS), overloaded(2.0, ROWS), overloaded(2.0, x=ROWS):
        assert result.flags.f_contiguous


def test_overloads_that_only_types_tell_apart_need_a_keyword(under, binder):
    ambiguous = under(binder.ambiguous, x=COLUMNS)
    assert ambiguous(2.0, x=ROWS).flags.f_contiguous
    with pytest.raises(TypeError, match=r"overloads of .*ambiguous.*pass x by keyword"):
        ambiguous(2.0, ROWS)


def test_methods(under, binder):
    holder = binder.Holder()
    assert under(holder.method, x=COLUMNS)(ROWS, ROWS).flags.f_contiguous
    assert under(binder.Holder.method, x=COLUMNS)(holder, ROWS, ROWS).flags.f_contiguous


def test_one_decorator_over_another(under, binder):
    inner = db.accepts(first=db.Spec())(binder.second)
    assert under(inner, x=COLUMNS)(ROWS, ROWS).flags.f_contiguous


def test_a_name_that_the_function_lacks(under, binder):
    with pytest.raises(TypeError, match=r"parameter named y.*first, x, note"):
        under(binder.second, y=COLUMNS)


@pytest.mark.parametrize("name", ["nanobind", "pybind11", "cython", "c"])
def test_a_function_that_names_no_parameter(under, name, folder):
    door = build_door(name, folder)
    with pytest.raises(TypeError, match="does not name its parameters"):
        under(door.axpy if name == "c" else door.unnamed, x=COLUMNS)
