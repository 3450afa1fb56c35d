"""The engine's casts against exact arithmetic, on every SIMD level that the machine has."""

import importlib.util
import itertools
import math
import re
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlpack_bridge as db
from dlpack_bridge import _core
from dlpack_bridge._model import casting
from tests.exchange import arithmetic
from tests.exchange.arithmetic import FLOATS, INTEGERS, REFUSED
from tests.support import aligned, need, run_child

WHOLE = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
SERVED = [*WHOLE, "float16", "bfloat16", "float32", "float64"]
LEVELS = _core.simd_levels()


@pytest.fixture(autouse=True)
def default_settings():
    yield
    _core.set_simd_level(LEVELS[-1])
    db.set_num_threads(None)


def each_level():
    for level in LEVELS:
        _core.set_simd_level(level)
        yield level


def numpy_type(name):
    return np.dtype(need("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def served_targets(source):
    lacking = [] if importlib.util.find_spec("ml_dtypes") else ["bfloat16"]
    return [name for name in SERVED if name not in (source, *lacking)]


def bits_of(array):
    return array.view(f"u{array.itemsize}")


def decoded(bits, name):
    """The values of a 16-bit float, from its definition. A float64 holds each exactly."""
    form, size = FLOATS[name], bits.astype(np.int64) & 0x7FFF
    field, fraction = divmod(size, 2 ** (form.digits - 1))
    whole = np.where(field > 0, fraction + 2 ** (form.digits - 1), fraction)
    exponent = np.maximum(field, 1) + form.least_exponent - form.digits
    values = np.ldexp(whole.astype(np.float64), exponent.astype(np.int32))
    values = np.where(
        field == 0x7FFF >> (form.digits - 1), np.where(fraction, np.nan, np.inf), values
    )
    return np.where(bits >> 15, -values, values)


def finite_sizes(name):
    """In the order of their bits, and then the one that would come next."""
    sizes = decoded(np.arange(2**15), name)
    sizes = sizes[np.isfinite(sizes)]
    return np.append(sizes, 2 * sizes[-1] - sizes[-2])


def expected_of(values, name):
    """Which of these float64 values fit, and what they become. No step here rounds."""
    if name in INTEGERS:
        whole, (least, most) = np.trunc(values), INTEGERS[name]
        fits = (whole >= float(least)) & (whole < float(most + 1))
        return (fits & (whole == values) if name == "bool" else fits), whole + 0.0
    if FLOATS[name].digits > 16:  # the caller's values all are its own
        return np.ones(values.shape, bool), values
    sizes, size = finite_sizes(name), np.abs(values)
    midpoints = (sizes[:-1] + sizes[1:]) / 2
    below, above = (np.searchsorted(midpoints, size, side) for side in ("left", "right"))
    nearest = np.where(below % 2, above, below)  # they differ only at a tie
    rounded = np.where(np.isfinite(values), np.copysign(sizes[nearest], values), values)
    return (nearest < sizes.size - 1) | ~np.isfinite(values), rounded


def as_float64(array, name):
    with np.errstate(invalid="ignore"):
        return decoded(bits_of(array), name) if name.endswith("float16") else array.astype("f8")


def assert_refused(array, target, index, **keywords):
    with pytest.raises(db.DTypeError, match=re.escape(f"at index {index} does not fit {target}")):
        db.convert(array, "numpy", dtype=target, **keywords)


def check(array, values, target):
    """`values` are those of `array`."""
    fits, expected = expected_of(values, target)
    expected, misfits = expected[fits], np.flatnonzero(~fits)
    # Those at the ends of a range of misfits, and some of the others.
    is_end = (np.diff(misfits, prepend=-2) > 1) | (np.diff(misfits, append=-2) != 1)
    tried = {*misfits[is_end][:20], *misfits[is_end][-20:], *misfits[::4001]}
    for level in each_level():
        found = as_float64(db.convert(array[fits], "numpy", dtype=target), target)
        same = (bits_of(found) == bits_of(expected)) | (np.isnan(found) & np.isnan(expected))
        assert same.all(), (level, target, values[fits][~same][:5])
        for at in tried:
            among_zeros = np.zeros(200, array.dtype)
            among_zeros[at % 200] = array[at]
            assert_refused(among_zeros, target, (int(at % 200),))


@pytest.mark.parametrize("source", [name for name in SERVED if not name.endswith(("32", "64"))])
def test_every_value_of_8_or_16_bits(source):
    size = numpy_type(source).itemsize
    bits = np.arange(256**size).astype(f"u{size}")
    array = bits.view(numpy_type(source))
    values = (bits != 0).astype("f8") if source == "bool" else as_float64(array, source)
    for target in served_targets(source):
        check(array, values, target)


@pytest.mark.parametrize("target", ["float16", "bfloat16"])
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_both_sides_of_every_midpoint_of_a_16_bit_float(source, target):
    target = numpy_type(target).name
    sizes = finite_sizes(target)
    marks = bits_of(np.concatenate([sizes[1:-1], (sizes[:-1] + sizes[1:]) / 2]).astype(source))
    near = np.concatenate([marks - 1, marks, marks + 1]).view(source)
    array = np.concatenate([near, -near])
    check(array, array.astype("f8"), target)


def midpoints_among_integers(source, target):
    digits, (least, most) = FLOATS[target].digits, INTEGERS[source]
    ties = (2**digits + odd for odd in (1, 3, 2**digits - 1))
    near = (
        sign * (tie << shift) + step
        for tie, shift, sign, step in itertools.product(ties, range(64), (1, -1), (-1, 0, 1))
    )
    return [Fraction(value) for value in near if least <= value <= most]


@pytest.mark.parametrize("source", [name for name in SERVED if name.endswith(("32", "64"))])
def test_the_edges_of_the_wider_types(source):
    for target in served_targets(source):
        values = arithmetic.edge_values(source, target)
        if source in INTEGERS and target in FLOATS:
            values += midpoints_among_integers(source, target)
        array = np.array([*map(int if source in INTEGERS else float, values)], source)
        results = [arithmetic.cast(value, target) for value in values]
        fits = np.array([result is not REFUSED for result in results])
        exact = int if target in INTEGERS else float
        expected = [exact(result) for result in results if result is not REFUSED]
        for level in each_level():
            found = db.convert(array[fits], "numpy", dtype=numpy_type(target))
            found = as_float64(found, target) if target in FLOATS else found.astype(object)
            np.testing.assert_equal([exact(x) + 0 for x in found], expected, f"{level}, {target}")
            for misfit in array[~fits][:: 1 + (~fits).sum() // 20]:
                assert_refused(np.append(array[fits], misfit), target, (len(expected),))


@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32", "float64"])
def test_a_nan_has_the_same_bits_on_every_level(source):
    kind = numpy_type(source)
    infinity = int(bits_of(np.array([np.inf], kind))[0])
    payloads = [1 << bit for bit in range(FLOATS[source].digits - 1)]
    nans = np.array([infinity | payload for payload in payloads], f"u{kind.itemsize}").view(kind)
    for target in FLOATS.keys() & served_targets(source):
        results = [db.convert(nans, "numpy", dtype=numpy_type(target)) for _ in each_level()]
        assert np.isnan(as_float64(results[0], target)).all()
        assert len({result.tobytes() for result in results}) == 1


@given(st.data())
def test_the_first_misfit_in_the_results_order_is_reported_for_any_strides(data):
    extents = st.lists(st.sampled_from([0, 1, 2, 3, 3, 17, 64, 65, 300, 1100]), max_size=4)
    shape = data.draw(extents.filter(lambda shape: math.prod(filter(None, shape)) < 100_000))
    source, target, misfit = data.draw(
        st.sampled_from(
            [
                ("u1", "int8", 200),
                ("f2", "uint8", -1),
                ("i4", "float16", 70_000),
                ("f8", "float32", 1e300),
                ("c16", "complex64", 1e300j),
            ]
        )
    )
    base = np.arange(math.prod(shape)) % 127
    base = aligned(base.astype(source).reshape(shape), data.draw(st.integers(0, 9)))
    steps = [slice(None, None, data.draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape]
    stepped = base[(*steps, ...)]
    array = np.broadcast_to(stepped, (data.draw(st.sampled_from([1, 5])), *stepped.shape))
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    order = data.draw(st.sampled_from("CF"))
    for _ in each_level():
        result = db.convert(array, "numpy", dtype=target, order=order)
        np.testing.assert_array_equal(result, array.astype(target), strict=True)
    if not array.size:
        return
    for _ in range(3):
        stepped[tuple(data.draw(st.integers(0, n - 1)) for n in stepped.shape)] = misfit
    first = np.unravel_index((array == misfit).ravel(order).argmax(), array.shape, order)
    for _ in each_level():
        assert_refused(array, target, tuple(map(int, first)), order=order)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("source", "target", "shape", "axes"),
    [
        ("float64", "float32", (1201, 1403), (0, 1)),
        ("float64", "float32", (1201, 1403), (1, 0)),
        ("int8", "uint32", (1171, 1931, 3), (2, 0, 1)),  # which is streamed
    ],
)
def test_large_casts(source, target, shape, axes, threads):
    db.set_num_threads(threads)
    array = np.random.default_rng(0).integers(0, 128, shape, np.int8).astype(source)
    array = array.transpose(axes)
    expected = array.astype(target, order="C")
    for _ in each_level():
        assert np.array_equal(db.convert(array, "numpy", dtype=target, order="C"), expected)
    for position in array.size - 1, array.size // 2, array.shape[-1] + 1, array.shape[-1] - 1:
        index = tuple(map(int, np.unravel_index(position, array.shape)))
        array[index] = -1 if source == "int8" else 1e300
        for _ in each_level():
            assert_refused(array, target, index, order="C")


def test_a_tensor_with_no_axes():
    assert db.convert(np.array(2.5), "numpy", dtype="int8").tolist() == 2
    with pytest.raises(db.DTypeError, match=r"the value 300 at index \(\)"):
        db.convert(np.array(300), "numpy", dtype="int8")


def test_values_are_checked_in_the_order_of_memory_with_no_result():
    array = np.zeros((300, 200), "f").T
    casting.check_values(db.from_dlpack(array), db.DType("uint8"))
    array[0, 299] = array[199, 7] = -1
    with pytest.raises(db.DTypeError, match=r"-1.0 at index \(199, 7\)"):
        casting.check_values(db.from_dlpack(array), db.DType("uint8"))


def test_the_engine_refuses_a_destination_that_it_cannot_fill():
    floats, integers = np.zeros(8, "f"), np.zeros(8, "i")
    for result in integers[::-1], integers[:4], np.zeros(16, "i")[::2], floats.view("i"), floats:
        with pytest.raises(ValueError, match="cannot"):
            _core.cast_into(db.from_dlpack(result), db.from_dlpack(floats))
    with pytest.raises(db.DTypeError):
        db.copyto(integers, floats)


def test_subnormals_survive_flush_to_zero_which_is_left_on():
    need("torch")
    need("ml_dtypes")
    printed = run_child("""
        import numpy as np, torch
        import dlpack_bridge as db
        from dlpack_bridge import _core

        count = 3_000_000
        tiny = np.full(count, 3 * 2.0**-133)
        singles = np.full(count, 3 << 16, "u4").view("f4")
        torch.set_flush_denormal(True)
        db.set_num_threads(2)
        for level in _core.simd_levels():
            _core.set_simd_level(level)
            for part in slice(5), slice(None):
                for array, dtype, bits in [
                    (tiny, "float32", 3 << 16),
                    (tiny, "bfloat16", 3),
                    (singles, "bfloat16", 3),
                    (singles, "float64", tiny.view("u8")[0]),
                ]:
                    result = db.convert(array[part], "numpy", dtype=dtype)
                    assert (result.view(f"u{result.itemsize}") == bits).all(), (level, dtype)
            try:
                db.convert(singles, "numpy", dtype="bool")
            except db.DTypeError:
                continue
            raise AssertionError("a subnormal was taken for False")
        print(tiny[:1].astype("f4").view("u4")[0])
    """)
    assert printed == "0"
