import collections
import dataclasses
import functools
import itertools
import math
import re
import sys
import tracemalloc
import types
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlpack_bridge as db
from dlpack_bridge.testing import assert_close
from tests.storage.samples import DTYPES, noise, views
from tests.support import need, run_child

IMAGE = np.arange(120, dtype="f4").reshape(2, 3, 4, 5)


def failure(actual, expected, **options):
    """The message, or None if they are close."""
    try:
        assert_close(actual, expected, **options)
    except AssertionError as error:
        return str(error)
    return None


def raw(values, storage, dtype, shape):
    array = np.array(values, storage)
    return db.from_pointer(array.ctypes.data, shape, dtype, owner=array)


def test_frameworks_and_layouts_do_not_matter():
    torch, jnp = need("torch"), need("jax.numpy")
    forms = [
        IMAGE,
        np.asfortranarray(IMAGE),
        IMAGE[::-1].copy()[::-1],
        torch.tensor(IMAGE).to(memory_format=torch.channels_last).requires_grad_(),
        jnp.asarray(IMAGE),
    ]
    for actual, expected in itertools.product(forms, repeat=2):
        assert failure(actual, expected) is None
        assert "120 of 120" in failure(actual, IMAGE + 1)


@given(array=views(), data=st.data())
def test_one_wrong_value_is_found_in_any_view(array, data):
    expected = array.copy()
    assert failure(array, expected) is None
    if array.size:
        index = tuple(data.draw(st.integers(0, extent - 1)) for extent in array.shape)
        expected[index] = array[index] == 0
        assert re.match(
            rf"1 of {array.size} .*\n.* index {re.escape(str(index))}:", failure(array, expected)
        )


def test_the_count_and_the_worst_index_cover_the_whole_tensor():
    expected = np.zeros((300, 400), "f4")
    actual = np.zeros_like(expected, order="F")
    actual[0, 1], actual[150, 7], actual[299, 399] = 1, -2.5, 2
    assert failure(actual, expected) == (
        "3 of 120000 values (0.0025%) differ by more than rtol=1.3e-06, atol=1e-05.\n"
        "The worst is at index (150, 7): actual -2.5, expected 0.0, difference 2.5."
    )
    actual[200, 0] = np.nan
    assert "index (200, 0): actual nan" in failure(actual, expected)


@settings(max_examples=400)
@given(
    dtype=st.sampled_from(["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]),
    value=st.sampled_from([0, 1e-6, 1, -3, 1000, np.inf, -np.inf, np.nan]),
    error=st.sampled_from([0, 1e-8, 1e-6, 3e-6, 1e-4, 3e-3, 1e-2, 0.1, np.inf]),
    relative=st.booleans(),
    equal_nan=st.booleans(),
)
def test_the_defaults_agree_with_torch(dtype, value, error, relative, equal_nan):
    torch = need("torch")
    moved = value * (1 + error) if relative else value + error
    actual, expected = (torch.tensor([x], dtype=getattr(torch, dtype)) for x in (moved, value))
    try:
        torch.testing.assert_close(actual, expected, equal_nan=equal_nan)
    except AssertionError:
        assert failure(actual, expected, equal_nan=equal_nan)
    else:
        assert failure(actual, expected, equal_nan=equal_nan) is None


def test_tolerances_scale_with_expected_and_never_admit_infinity():
    assert failure(np.float32(1), np.float32(2), rtol=0.5, atol=0) is None
    assert failure(np.float32(2), np.float32(1), rtol=0.5, atol=0)
    assert failure(np.float32(2), np.float32(1), atol=1) is None
    assert failure(np.float32(1), np.float32(np.inf), rtol=1)
    assert failure(np.float16(60000), np.float16(-60000), atol=120000) is None
    assert "equal_nan=True" in failure(np.float32(np.nan), np.float32(np.nan))


def test_integers_are_compared_exactly():
    assert "difference 1." in failure(np.int64(2**62 + 1), np.int64(2**62))
    assert failure(np.uint64(2**64 - 1), np.uint64(2**64 - 2), atol=1) is None
    assert "difference 255." in failure(np.int8(-128), np.int8(127), atol=254)
    assert failure(np.int64(-(2**63)), np.int64(2**63 - 1), atol=2)
    assert failure(np.uint8(3), np.uint8(4), atol=1) is None
    assert "actual True, expected False" in failure(np.True_, np.False_)
    assert failure(np.array([2], "u1").view(bool), np.array([True])) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=repr)
def test_every_dtype_is_compared(dtype):
    need("ml_dtypes")
    tensor = noise(dtype, (6, 8), (1, 7))
    assert failure(tensor, db.require(tensor, "C"), equal_nan=True) is None
    zeros = raw([0] * 48 * 16, "u1", dtype, (6, 8))
    assert "differ by more than" in failure(tensor, zeros, equal_nan=True)


@pytest.mark.parametrize(
    ("values", "storage", "dtype", "shape", "report"),
    [
        ([0xE0], "u1", "int4", (2,), "(1,): actual -2,"),
        ([0x0F], "u1", db.DType("int4", padded=True), (1,), "(0,): actual -1,"),
        ([0x70], "u1", "float4_e2m1fn_x2", (1,), "(1,): actual 6.0,"),
        ([0x3C], "u1", "float8_e4m3fn", (1,), "(0,): actual 1.5,"),
        ([0xC020], "u2", "bfloat16", (1,), "(0,): actual -2.5,"),
        ([1, 2], "f2", "complex32", (1,), "(0,): actual (1+2j),"),
        ([0x3F80, 0x4000], "u2", "bcomplex32", (1,), "(0,): actual (1+2j),"),
        ([0, 0, 0, 5], "f4", "float32x2", (2,), "(1, 1): actual 5.0,"),
    ],
)
def test_values_are_decoded(values, storage, dtype, shape, report):
    need("ml_dtypes")
    zeros = raw([0] * len(values), storage, dtype, shape)
    assert report in failure(raw(values, storage, dtype, shape), zeros)


def test_the_encodings_of_a_sub_byte_type_are_alike():
    padded = np.array([0.5, 1, 1.5, 6], need("ml_dtypes").float4_e2m1fn)
    assert failure(raw([0x21, 0x73], "u1", "float4_e2m1fn", (4,)), padded) is None
    assert failure(raw([0x21, 0x73], "u1", "float4_e2m1fn_x2", (2,)), padded) is None
    assert failure(raw([0x12, 0x73], "u1", "float4_e2m1fn", (4,)), padded)


def test_shapes_and_dtypes_must_agree():
    assert (
        failure(np.ones(3), np.ones((1, 3))) == "Shapes differ: actual is (3,), expected is (1, 3)."
    )
    assert "actual is float32, expected is float64" in failure(np.ones(3, "f4"), np.ones(3))


def test_layouts_are_compared_on_request():
    message = failure(np.asfortranarray(IMAGE), IMAGE, check_layout=True)
    assert re.fullmatch("Layouts differ: actual is column-major .* is contiguous .*", message)
    assert failure(IMAGE.copy(), IMAGE, check_layout=True) is None
    assert failure(IMAGE[..., ::2], IMAGE[..., ::2].copy(), check_layout=True)
    assert failure(np.ones((1, 5)), np.ones((5, 1)).T, check_layout=True) is None


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[1:])
def test_memory_in_another_dim_order_is_recognised(order):
    flattened = IMAGE.transpose(order).reshape(IMAGE.shape)
    assert f"memory of actual were read in dim order {order}" in failure(flattened, IMAGE)
    assert "would match under another dim order" in failure(IMAGE, flattened)
    assert "would match" in failure(np.asfortranarray(flattened), IMAGE)
    assert "would match" not in failure(flattened + 1, IMAGE)
    axes = tuple(np.argsort(order).tolist())
    assert f"permuted by {axes}" in failure(IMAGE.transpose(order), IMAGE)


def test_reordering_is_recognised_in_hard_cases():
    square = np.arange(9.0).reshape(3, 3)
    assert "dim order (0, 1) (contiguous) instead of (1, 0)" in failure(square.T, square)
    sparse = np.zeros((6,) * 5, "f4")
    sparse[0, 1, 2, 3, 4] = 1
    assert "would match" in failure(sparse.transpose(4, 2, 3, 0, 1).copy(), sparse)
    assert "would match" not in failure(2 * sparse, sparse)
    many_axes = np.arange(2**12).reshape((2,) * 12)
    assert "would match" not in failure(many_axes + 1, many_axes)


def test_bad_arguments_are_not_assertion_errors():
    with pytest.raises(TypeError, match=r"expected: .*found object"):
        assert_close(IMAGE, object())
    with pytest.raises(TypeError, match="rtol must be a number"):
        assert_close(IMAGE, IMAGE, rtol="1")
    for bad in (-1, np.nan):
        with pytest.raises(ValueError, match="atol must be 0 or more"):
            assert_close(IMAGE, IMAGE, atol=bad)


def test_nothing_optional_is_needed(tmp_path):
    path = tmp_path / "tensors.safetensors"
    code = f"""
        import pickle, sys
        sys.modules["ml_dtypes"] = sys.modules["safetensors"] = None
        bits = np.array([0x3F80, 0x4000], "u2")
        tensor = db.from_pointer(bits.ctypes.data, (2,), "bfloat16", owner=bits)
        db.save({str(path)!r}, {{"x": pickle.loads(pickle.dumps(tensor))}})
        db.testing.assert_close(db.load({str(path)!r})["x"], tensor)
        print("close")
    """
    assert run_child(code) == "close"


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
LARGEST = sys.float_info.max
nan, inf = math.nan, math.inf


def test_integers_past_53_bits():
    zero, top = np.int64(0), np.uint64(2**64 - 1)
    for atol in 2**53, 2.0**53, np.int64(2**53):
        assert "difference 9007199254740993." in failure(np.int64(2**53 + 1), zero, atol=atol)
    assert failure(np.int64(2**53 + 1), zero, atol=2**53 + 1) is None
    assert failure(np.int64(2**62 + 1), np.int64(2**61), rtol=1)
    assert failure(np.int64(2**62), np.int64(2**61), rtol=1) is None
    assert failure(np.int64(0), np.int64(-(2**63)), rtol=1) is None
    assert failure(np.int64(1), np.int64(-(2**63)), rtol=1)
    assert "Dtypes differ" in failure(np.int64(-1), top)
    assert f"difference {2**64}." in failure(-1, top, atol=2**64 - 1)
    assert failure(-(2**63), top, atol=2**64 + 2**63 - 1) is None
    assert "index (1,)" in failure(np.array([2**62, 2**62 + 1]), np.zeros(2, "i8"))


def test_a_difference_may_equal_the_bound_as_it_is_written():
    for kind in int, np.int32, float, np.float64:
        assert failure(kind(13), kind(10), rtol=0.3, atol=0) is None
        assert failure(kind(1_000_001), kind(1_000_000), rtol=1e-6, atol=0) is None
        assert failure(kind(14), kind(10), rtol=0.3, atol=0)


@pytest.mark.parametrize("kind", [int, np.int64])
def test_a_greater_difference_never_passes_where_a_smaller_one_fails(kind):
    bound = math.floor(Fraction(0.3) * 10**18)
    for distance in range(bound - 2, 3 * 10**17 + 2):
        message = failure(kind(10**18 + distance), kind(10**18), rtol=0.3)
        assert bool(message) == (distance > bound)


@settings(max_examples=500)
@given(dtype=st.sampled_from(INTEGERS), data=st.data())
def test_integers_agree_with_fractions(dtype, data):
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    integers = st.integers(least, most) | st.sampled_from([least, most, most // 2, most // 3])
    rtol = data.draw(st.floats(0, 3) | st.fractions(0, 3) | st.sampled_from([0, 1, 1e300]))
    atol = data.draw(
        st.integers(0, 2 * most) | st.floats(0, float(most)) | st.sampled_from([0, 10**400])
    )
    pairs, wrong = [], []
    for expected in data.draw(st.lists(integers, min_size=1, max_size=4)):
        bound = Fraction(atol) + Fraction(rtol) * abs(expected)
        written = Fraction(str(atol)) + Fraction(str(rtol)) * abs(expected)
        for sign, beyond in itertools.product((1, -1), (-1, 0, 1)):
            actual = min(max(expected + sign * (math.floor(bound) + beyond), least), most)
            distance = abs(actual - expected)
            is_wrong = distance > bound and (distance != written or distance > 2**53)
            assert bool(failure(actual, expected, rtol=rtol, atol=atol)) == is_wrong
            pairs.append((actual, expected))
            wrong += [distance] * is_wrong
    message = failure(*np.array(pairs, dtype).T, rtol=rtol, atol=atol)
    if wrong:
        assert re.match(rf"{len(wrong)} of .*\n.*difference {max(wrong)}\.", message)
    else:
        assert message is None


def root(square):
    scale = 2**1200
    return Fraction(math.isqrt(int(square * scale**2)), scale)


@settings(max_examples=600)
@given(dtype=st.sampled_from(["f2", "f4", "f8", "c8", "c16"]), data=st.data())
def test_floats_agree_with_fractions(dtype, data):
    info = np.finfo(dtype)
    top = float(info.max)
    part = st.floats(-top, top, width=info.bits) | st.sampled_from([top, -top, top / 2, 0.0])
    number = st.builds(complex, part, part) if dtype[0] == "c" else part
    actual, expected = data.draw(number), data.draw(number)
    rtol = data.draw(st.floats(0, 4) | st.sampled_from([0, 1e-300, 1e300]))
    atol = data.draw(st.floats(0, LARGEST) | st.sampled_from([0, LARGEST, 4 * 10**308]))
    (a, b), (c, d) = ((Fraction(x.real), Fraction(x.imag)) for x in (actual, expected))
    distance = root((a - c) ** 2 + (b - d) ** 2)
    bound = Fraction(atol) + Fraction(rtol) * root(c**2 + d**2)
    if abs(distance - bound) <= distance / 2**48 + Fraction(1, 2**1070):
        return  # float64's rounding decides
    for pair in (actual, expected), (np.array(actual, dtype), np.array(expected, dtype)):
        message = failure(*pair, rtol=rtol, atol=atol)
        assert bool(message) == (distance > bound)
        if message:
            reported = Fraction(re.search(r"difference (.*)\.", message)[1])
            assert abs(reported - distance) <= distance / 10**5 + Fraction(1, 2**1074)


@pytest.mark.parametrize("kind", [lambda x: x, np.array], ids=["numbers", "arrays"])
def test_nothing_overflows(kind):
    def compared(actual, expected, **options):
        return failure(kind(actual), kind(expected), **options)

    assert "difference 1.5e+308." in compared(1.5e308 + 0j, 1.5e308 + 1.5e308j)
    assert compared(1.5e308 + 1.49999999e308j, 1.5e308 + 1.5e308j) is None
    assert "difference 3.59539e+308." in compared(LARGEST, -LARGEST, rtol=1.9)
    assert compared(LARGEST, -LARGEST, rtol=2) is None
    assert compared(LARGEST, -LARGEST, atol=inf) is None
    assert compared(inf, 1.0, atol=inf)
    assert compared(1.0, 0.0, rtol=inf, atol=1) is compared(1, 0, rtol=inf, atol=1) is None
    assert compared(2.0, 0.0, rtol=inf, atol=1)
    assert compared(2, 0, rtol=inf, atol=1)


def test_the_worst_of_differences_that_overflow():
    actual = np.full(40_000, 1.5e308)
    actual[30_000] = LARGEST
    assert "index (30000,)" in failure(actual, -actual)


@pytest.mark.parametrize("kind", [complex, np.complex64, np.complex128])
@pytest.mark.parametrize("special", [nan, inf, -inf])
@pytest.mark.parametrize("order", [1, -1])
def test_each_part_of_a_complex_number_counts(kind, special, order):
    def compared(actual, expected, equal_nan=True):
        numbers = (kind(complex(*parts[::order])) for parts in (actual, expected))
        return failure(*numbers, equal_nan=equal_nan)

    assert compared((special, 1), (special, 2)).endswith("difference 1.")
    assert (
        compared((special, 1), (special, 1)) is compared((special, 1), (special, 1 + 1e-7)) is None
    )
    assert compared((special, 1), (1, special))
    assert compared((special, 1), (special, special))
    assert compared((special, inf), (special, -inf))
    assert bool(compared((special, 1), (special, 1), equal_nan=False)) == math.isnan(special)


def test_numbers():
    assert failure(0.1 + 0.2, 0.3) is failure(1, 1.0) is failure(True, 1) is failure(1j, 1j) is None
    assert failure(3, 4) == (
        "The values differ by more than rtol=0, atol=0: actual 3, expected 4, difference 1."
    )
    assert failure(10**5000 + 1, 10**5000).endswith("expected 1e+5000, difference 1.")
    assert failure(2**53 + 1, 2.0**53, rtol=0, atol=0.5)
    assert failure(2**53 + 1, 2.0**53, rtol=0, atol=1) is None
    assert failure(10**400, inf, atol=inf)
    assert failure(10**400, 1j, rtol=inf) is None
    assert failure(3 * 2**60, 2**62 * 1j, rtol=1, atol=2**60) is None
    assert failure(3 * 2**60, 2**62 * 1j, rtol=1, atol=2**60 - 1)
    assert "equal_nan=True" in failure(nan, nan)
    assert failure(nan, nan, equal_nan=True) is None


def test_a_number_takes_the_tolerances_of_the_tensor_beside_it():
    for tensor in np.float16(0.1), np.array(0.1, "f4"), db.from_dlpack(np.array(0.1)):
        assert failure(tensor, 0.1, check_layout=True) is failure(0.1, tensor) is None
        assert failure(tensor, 0.101)
    assert failure(np.uint8(44), 300)
    assert failure(np.float16(inf), 1e6)
    assert failure(np.int64(2**53 + 1), 2.0**53)
    assert failure(np.int8(3), 3.0) is failure(np.True_, True) is None
    assert failure(np.ones(1), 1) == "Shapes differ: actual is (1,), expected is ()."
    assert "Dtypes differ" in failure(np.float64(1), np.float32(1))


def test_numbers_and_gradients_in_a_tree():
    torch = need("torch")
    weight = torch.nn.Parameter(torch.ones(2))
    found = {"loss": (weight / 3).sum(), "half": torch.tensor(0.1).bfloat16(), "w": [weight]}
    assert failure(found, {"loss": 2 / 3, "half": 0.1, "w": [np.ones(2, "f4")]}) is None


@dataclasses.dataclass
class Output:
    logits: object
    label: object = "cat"


def test_trees_match_across_containers_of_one_family():
    actual = {"a": [IMAGE, 1], "b": Output(IMAGE), "c": None, "names": np.array(["a", "b"])}
    expected = collections.OrderedDict(
        names=np.array(["a", "b"], object),
        c=None,
        b=types.SimpleNamespace(label="cat", logits=IMAGE + 1e-6),
        a=(np.asfortranarray(IMAGE), 1),
    )
    assert failure(actual, expected) is None
    assert failure(actual, expected, check_layout=True).startswith("At actual['a'][0]: Layouts")
    assert failure(actual, expected, rtol=0, atol=0).startswith("At actual['b'].logits: ")


@pytest.mark.parametrize(
    ("actual", "expected", "fault"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "c": 3}, "only actual has ['a']; only expected has ['c']."),
        (Output(1), types.SimpleNamespace(logits=1), "Keys differ: only actual has .label."),
        ([1], [1, 2], "Lengths differ: actual has 1 item(s), expected has 2."),
        ({0: 1}, [1], "actual is of type dict, expected is of type list."),
        (np.ones(1), [1.0], "actual is of type ndarray, expected is of type list."),
        (None, 0, "Structures differ"),
        ("a", "b", "Values differ: actual is 'a', expected is 'b'."),
        (b"a", b"b", "Values differ"),
        (np.array(["a"]), np.array(["a", "a"]), "Values differ"),
        (np.datetime64("2020"), np.datetime64("2021"), "Values differ"),
        (np.ones(1, "f4"), np.ones(1), "Dtypes differ"),
        (1, 3, "difference 2."),
    ],
)
def test_a_difference_names_its_path(actual, expected, fault):
    message = failure({"x": [Output(actual)]}, {"x": [Output(expected)]}, atol=1)
    assert message.startswith("At actual['x'][0].logits: ")
    assert fault in message


def test_only_the_first_places_are_reported():
    lines = failure([*range(100)], [*range(1, 101)]).splitlines()
    assert [line[:12] for line in lines] == [*(f"At actual[{n}]" for n in range(5)), "They differ "]


def test_an_error_names_its_path():
    with pytest.raises(db.BridgeError, match=r"assert_close\(\) expected\['a'\]: .*mask"):
        assert_close({"a": np.ones(1)}, {"a": np.ma.masked_all(1)})
    with pytest.raises(TypeError, match=r"actual: .*found object"):
        assert_close(object(), object())


def test_a_buffer_is_a_tensor():
    assert failure(b"ab", np.array([97, 98], "u1")) is None
    assert failure([bytearray(b"a")], [np.array([98], "u1")], atol=1) is None


def test_shared_cyclic_and_deep_trees():
    def nested(depth, leaf):
        return functools.reduce(lambda inner, _: [inner, inner], range(depth), leaf)

    def looped(leaf):
        node = Output(leaf)
        node.label = [node]
        return node

    assert failure(nested(900, 1), nested(900, 1)) is failure(looped(1), looped(1)) is None
    assert failure(nested(900, 1), nested(900, 2)).count("At ") == 1
    assert failure(looped(1), looped(2)).count("At ") == 1
    too_many = sys.getrecursionlimit() + 1000
    with pytest.raises(ValueError, match="containers deep"):
        assert_close(nested(too_many, 1), nested(too_many, 1))


@pytest.mark.parametrize("value", [2**61, 1e308, complex(nan, 1)])
def test_memory_is_bounded(value):
    expected = np.full(2**20, value)
    actual = -expected
    tracemalloc.start()
    try:
        assert failure(actual, expected, rtol=1.5, equal_nan=True).startswith(f"{2**20} of")
        assert tracemalloc.get_traced_memory()[1] < expected.nbytes / 2
    finally:
        tracemalloc.stop()
