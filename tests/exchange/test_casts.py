"""`dtype`, `narrow` and `order`, on NumPy arrays and Tensors."""

import itertools
import math
import re
import tracemalloc
import warnings
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlpack_bridge as db
from tests.exchange import arithmetic
from tests.exchange.arithmetic import FLOATS, INTEGERS, PARTS, REFUSED, SCALE
from tests.support import aligned, element_strides, need, read_only

NAMES = [*INTEGERS, *FLOATS, *PARTS]


def numpy_type(name):
    """None if the installed ml_dtypes lacks it."""
    if name in np.sctypeDict:
        return np.dtype(name)
    try:
        return np.dtype(getattr(__import__("ml_dtypes"), name))
    except (ImportError, AttributeError):
        return None


def array_of(values, name):
    """Each of `values` is one of that dtype's own, so NumPy has nothing to round."""
    if name in PARTS:
        pairs = [part for value in values for part in (value, 1)]
        return array_of(pairs, PARTS[name]).view(numpy_type(name))
    if name in FLOATS:
        return np.array([*map(float, values)]).astype(numpy_type(name))
    return np.array([*map(int, values)], "u8" if name == "uint64" else "i8").astype(
        numpy_type(name)
    )


def exact(array, name):
    if name in PARTS:
        return exact(array.view(numpy_type(PARTS[name]))[::2].copy(), PARTS[name])
    plain = array.astype(
        np.float64 if name in FLOATS else np.int8 if array.dtype.kind == "V" else array.dtype
    )
    return [Fraction(x) if math.isfinite(x) else str(x) for x in plain.tolist()]


def agrees(found, value, needed, target):
    if target == SCALE and isinstance(
        value, Fraction
    ):  # with no digit to be even, a tie may go either way
        return abs(found - value) == abs(needed - value)
    return found == (str(needed) if isinstance(needed, float) else needed)


@pytest.mark.parametrize("source", NAMES)
def test_every_pair_of_dtypes_at_their_edges(source):
    if numpy_type(source) is None:
        pytest.skip(f"needs an ml_dtypes with {source}")
    for target in (name for name in NAMES if numpy_type(name) is not None and name != source):
        parts = PARTS.get(source, source), PARTS.get(target, target)
        values = arithmetic.edge_values(*parts)
        array = array_of(values, source)
        if source in PARTS and target not in PARTS:
            with pytest.raises(db.DTypeError, match=r"imaginary part of the value .* \(0,\)"):
                db.convert(array, "numpy", dtype=target)
            continue
        expected = [arithmetic.cast(value, parts[1]) for value in values]
        fitting = [at for at, result in enumerate(expected) if result is not REFUSED]
        with warnings.catch_warnings(action="error"):
            result = db.convert(array[fitting], "numpy", dtype=target)
        assert result.dtype == numpy_type(target)
        for at, found in zip(fitting, exact(result, target), strict=True):
            assert agrees(found, values[at], expected[at], target), (target, str(array[at]), found)
        for at in set(range(len(values))) - set(fitting):
            with pytest.raises(db.DTypeError, match=rf"index \({len(fitting)},\) .* {target},"):
                db.convert(array[[*fitting, at]], "numpy", dtype=target)
        says_so = "will be refused" in str(db.explain(array, "numpy", dtype=target))
        assert says_so == (len(fitting) < len(values)), target


@given(st.data())
def test_any_layout_is_cast_in_one_copy_and_a_misfit_is_found_by_its_index(data):
    shape = data.draw(
        st.lists(st.sampled_from([1, 2, 3, 70, 300]), max_size=4).filter(
            lambda s: math.prod(s) < 300_000
        )
    )
    steps = tuple(slice(None, None, data.draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape)
    source, target, misfit = data.draw(
        st.sampled_from(
            [
                ("i8", "i4", 2**40),
                ("f8", "f4", 1e300),
                (">f4", "i2", math.nan),
                ("c16", "c8", 1e300j),
            ]
        )
    )
    array = (np.arange(math.prod(shape)) % 30_000).astype(source).reshape(shape)
    array = array[(*steps, ...)].transpose(data.draw(st.permutations(range(len(shape)))))
    order = data.draw(st.sampled_from([None, "C", "F", "dense"]))
    with db.track_copies() as copies:
        result = db.convert(array, "numpy", dtype=np.dtype(target), order=order)
    np.testing.assert_array_equal(result, array.astype(target), strict=True)
    assert db.from_dlpack(result).layout.matches(order or "dense")
    assert len(copies) == 1 + (source[0] == ">")
    index = tuple(data.draw(st.integers(0, extent - 1)) for extent in array.shape)
    array[index] = misfit
    with pytest.raises(db.DTypeError, match=re.escape(f"{misfit} at index {index}")):
        db.convert(array, "numpy", dtype=np.dtype(target), order=order)


@pytest.mark.parametrize(
    ("source", "target", "misfits"),
    [
        ("int8", "uint8", [-1]),
        ("int16", "int8", [-129, 128]),
        ("uint32", "int32", [2**31]),
        ("int64", "int32", [-(2**31) - 1, 2**31, 2**32, -(2**63)]),
        ("float32", "float16", [65520, -65520]),
        ("float32", "bfloat16", [3.4e38, -3.4e38]),
    ],
)
def test_a_misfit_is_found_at_every_place_of_every_length(source, target, misfits):
    if numpy_type(target) is None:
        pytest.skip("needs ml_dtypes")
    for length in *range(1, 10), 131:
        for at, misfit in itertools.product(range(length), misfits):
            array = aligned(np.ones(length, source), length % 2)
            array[at] = misfit
            with pytest.raises(db.DTypeError, match=rf"index \({at},\)"):
                db.convert(array, "numpy", dtype=target)


def test_a_dtype_that_is_right_costs_no_copy():
    array = np.arange(6.0).reshape(2, 3).T
    for keywords in {"dtype": float}, {"narrow": True}, {"order": "F"}, {"order": "dense"}:
        assert db.convert(array, "numpy", copy=False, **keywords).ctypes.data == array.ctypes.data
        assert db.explain(array, "numpy", **keywords).action == "share"
    for keywords in {"dtype": "float32"}, {"order": "C"}:
        assert db.explain(array, "numpy", **keywords).action == "copy"
        assert db.explain(array, "numpy", copy=False, **keywords).action == "refuse"
        with pytest.raises(db.CopyRequiredError):
            db.convert(array, "numpy", copy=False, **keywords)


def test_a_cast_keeps_the_dim_order_and_is_private_and_writable():
    source = read_only(np.zeros((2, 3, 4, 5)).transpose(0, 3, 1, 2))
    with db.track_copies() as copies:
        result = db.convert(source, "numpy", dtype="float32", copy=True)
    assert element_strides(result) == element_strides(source)
    assert (result.flags.writeable, [copy.nbytes for copy in copies]) == (True, [480])


def test_order_is_that_of_require():
    array = np.zeros((2, 1, 4, 5), "f")
    for order in "C", "F", "channels_last", (3, 0, 1, 2):
        for dtype in None, "int8":
            result = db.convert(array, "numpy", order=order, dtype=dtype)
            assert element_strides(result) == db.require(array, order).strides
    for order, error in (
        ("channels_last", db.LayoutError),
        ((0, 1), db.LayoutError),
        ("K", ValueError),
    ):
        with pytest.raises(error):
            db.convert(np.zeros(3), "numpy", order=order)


def test_explain_tries_no_cast():
    plan = db.explain(np.array([300]), "numpy", dtype="uint8")
    assert plan == (
        "copy",
        (
            "the tensor is int64, and uint8 was asked for",
            "a value that does not fit uint8 will be refused",
        ),
    )
    assert db.explain(np.ones(1, "F"), "numpy", dtype="float32").action == "refuse"


def test_narrow_applies_only_to_what_the_target_lacks():
    methods = {"name": "small", "module": "numpy", "packages": ("no_such_package",)}
    db.register(type("Small", (db.Adapter,), {**methods, "dtypes": ("int32", "int64", "float32")}))
    assert db.convert(aligned([1]), "small", narrow=True).dtype == np.int64
    assert (
        db.convert([1.5], "small").dtype == db.convert(np.ones(1), "small", narrow=1).dtype == "f"
    )
    assert db.convert(np.ones(1, "i"), "small", dtype="float64", narrow=True).dtype == "f"
    with pytest.raises(db.DTypeError, match="narrow=True for float32"):
        db.convert(np.ones(1), "small")
    with pytest.raises(db.DTypeError, match="cannot represent float64"):
        db.convert([1], "small", dtype="float64")
    with pytest.raises(db.DTypeError, match=r"1e\+39 at index \(0,\)"):
        db.convert([1e39], "small")


def test_odd_tensors():
    unclean = np.array([0, 255, 2], "u1").view(bool)
    for name in "int8", "float32", "complex64":
        assert db.convert(unclean, "numpy", dtype=name).tolist() == [0, 1, 1]
    assert db.convert(np.zeros((0, 3)), "numpy", dtype="int8").shape == (0, 3)
    assert db.convert(aligned([1.5, 2], 1), "numpy", dtype="int8").tolist() == [1, 2]
    assert db.convert(np.broadcast_to(2, (3, 2)), "numpy", dtype=float).tolist() == [[2, 2]] * 3
    deep = db.from_pointer(unclean.ctypes.data, [1] * 64, "uint8", owner=unclean)
    assert db.convert(deep, db.Tensor, dtype="complex64").shape == (1,) * 64
    vectors = db.from_pointer(64, (0,), "float32x4")
    for x, dtype in (vectors, "float16"), (unclean, "float32x4"):
        with pytest.raises(db.DTypeError, match="no single number"):
            db.convert(x, db.Tensor, dtype=dtype)


def test_sub_byte_encodings():
    need("ml_dtypes")
    packed = db.convert([[1, -2, 3, 7]], db.Tensor, dtype="int4")
    assert (packed.dtype, packed.nbytes) == ("int4", 2)
    assert db.convert(packed, "numpy", dtype="float32").tolist() == [[1, -2, 3, 7]]
    if numpy_type("float4_e2m1fn") is not None:
        pairs = db.convert(np.array([[1.0, -2, 3, 6]]), db.Tensor, dtype="float4_e2m1fn_x2")
        assert pairs.shape == (1, 2)
        assert db.convert(pairs, "numpy", dtype="int8", order="F").tolist() == [[1, -2, 3, 6]]


def test_the_callers_floating_point_settings_do_not_matter():
    with np.errstate(all="raise"):
        assert db.convert(np.array([1e-300, np.nan]), "numpy", dtype="float32")[0] == 0
        assert np.geterr()["under"] == "raise"
    with np.errstate(all="ignore"), pytest.raises(db.DTypeError):
        db.convert(np.array([np.inf, 1e300]), "numpy", dtype="float32")


def test_no_temporary_grows_with_the_tensor():
    array = np.full((1024, 2048), np.inf).T
    tracemalloc.start()
    db.convert(array, "numpy", dtype="float16", order="C")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 8


def test_trees_take_the_keywords():
    weight = np.ones((2, 3))
    tree = {"a": weight, "tied": weight[:], "step": 3, "names": np.array(["x"]), "row": [1, 2]}
    result = db.convert_tree(tree, to=weight, dtype="float16", order="F", detach=True, narrow=True)
    assert (result["a"].dtype, result["a"].strides) == ("e", (2, 4))
    assert result["tied"] is result["a"]
    assert (result["step"], result["row"], result["names"] is tree["names"]) == (3, [1, 2], True)
    with pytest.raises(db.DTypeError, match=r"at obj\[0\]: the value -1 at index \(0,\)"):
        db.convert_tree([np.array([-1])], "numpy", dtype="uint8")
