"""The kinds of dtype that a Spec may name, and when two Specs are equal."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need

KINDS = [
    "bool",
    "signed integer",
    "unsigned integer",
    "integral",
    "real floating",
    "complex floating",
    "numeric",
]
NAMES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NAMES += ["bool", "float16", "float32", "float64", "complex64", "complex128"]
FLOATS = np.zeros((2, 3), "f4")
MEMORY = np.zeros(8, "c16")


def takes(dtype, x):
    try:
        db.require(x, dtype=dtype)
    except db.DTypeError:
        return False
    return True


def kinds_of(dtype):
    x = db.from_pointer(MEMORY.ctypes.data, (2,), dtype, owner=MEMORY)
    return [kind for kind in KINDS if takes(kind, x)]


@pytest.mark.parametrize("library", ["numpy", "array_api_strict"])
def test_a_kind_takes_what_isdtype_does(library):
    xp = need(library)
    if not hasattr(xp, "isdtype"):
        pytest.skip("needs NumPy 2")
    dtypes = [getattr(xp, name, None) for name in NAMES]
    mixed = [*itertools.combinations([*KINDS, xp.float32, xp.uint8], 2)]
    for dtype in [each for each in dtypes if each is not None]:
        x = xp.zeros(2, dtype=dtype)
        for kind in [*KINDS, *mixed]:
            assert takes(kind, x) == xp.isdtype(x.dtype, kind), (dtype, kind)


def test_small_types_have_the_kinds_that_jax_gives_them():
    jnp = need("jax.numpy")
    names = [name for name in dir(jnp) if name.startswith(("float8", "float6", "float4"))]
    for name in [*names, "bfloat16", "int4", "uint4"]:
        expected = [kind for kind in KINDS if jnp.isdtype(getattr(jnp, name), kind)]
        assert kinds_of(name) == expected  # packed
        assert kinds_of(getattr(jnp, name)) == expected  # padded


@pytest.mark.parametrize("name", ["complex32", "bcomplex32"])
def test_half_complex_types_are_complex(name):
    assert kinds_of(name) == ["complex floating", "numeric"]


@pytest.mark.parametrize("name", ["float32x4", "int8x2", "float4_e2m1fn_x2", "opaque64"])
def test_vectors_and_handles_have_no_kind(name):
    assert kinds_of(name) == []


@pytest.mark.parametrize(
    ("dtype", "needed", "shown"),
    [
        ("integral", "any integral dtype", "'integral'"),
        (["unsigned integer", "int8", "signed integer"], "any integral dtype", "'integral'"),
        (
            {np.float64, "complex floating", "bool"},
            "any complex floating dtype, float64 or bool",
            "('complex floating', DType('float64'), DType('bool'))",
        ),
    ],
)
def test_errors_and_reprs_name_the_kind(dtype, needed, shown):
    spec = pickle.loads(pickle.dumps(db.Spec(dtype=dtype)))
    assert repr(spec) == f"Spec(dtype={shown})"
    for call in spec.require, db.accepts(x=spec)(lambda x: x), lambda x: db.require(x, dtype=dtype):
        with pytest.raises(db.DTypeError, match=f"float32, needed {needed}; .* cast it first$"):
            call(FLOATS)
        assert call(FLOATS.astype("i2" if "int" in needed else "c8")).shape == (2, 3)


def test_a_kind_leaves_the_other_terms_alone():
    assert db.require(FLOATS, "F", dtype="numeric").strides == (1, 2)
    with pytest.raises(db.LayoutError, match=r"needed \(3, 3\)$"):
        db.require(FLOATS, dtype="numeric", shape=(3, 3))
    unaligned = np.zeros(17, "u1")[1:].view("f4")
    assert db.require(unaligned, dtype="real floating").data_ptr % 4 == 0


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("real_floating", "real floating"),
        ("Numeric", "numeric"),
        ("unsigned integers", "unsigned integer"),
        ("flaot32", "float32"),
    ],
)
def test_a_misspelt_kind_gets_a_suggestion(given, meant):
    with pytest.raises(ValueError, match=f"unknown dtype '{given}'; did you mean '{meant}'"):
        db.Spec(dtype=["bool", given])
    assert db.Spec(dtype=["bool", meant]).require(np.ones(1, bool)).dtype == "bool"


@pytest.mark.parametrize("given", ["floating", "integer", "float", ""])
def test_an_unknown_name_lists_the_kinds(given):
    with pytest.raises(ValueError, match="unknown dtype") as caught:
        db.Spec(dtype=given)
    assert all(repr(kind) in str(caught.value) for kind in KINDS)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize(
    "call",
    [
        lambda dtype: db.convert(FLOATS, "numpy", dtype=dtype),
        lambda dtype: db.convert_tree(FLOATS, "numpy", dtype=dtype),
        lambda dtype: db.empty(2, dtype),
    ],
)
def test_a_kind_is_refused_where_one_dtype_is_needed(call, kind):
    with pytest.raises(ValueError, match=f"'{kind}' is a kind of dtype") as caught:
        call(kind)
    assert takes(kind, call(str(caught.value).split("'")[-2]))


# The Specs of a row are equal, and those of two rows are not.
SPELLINGS = [
    [{}, {"writable": False}, {"shape": (...,)}, {"align": 1}],
    [{"dtype": each} for each in ("float32", np.float32, np.dtype("f4"), ["float32", np.float32])],
    [{"dtype": each} for each in (("int8", "bool"), [bool, np.int8], {"bool", db.DType("int8")})],
    [{"dtype": "integral"}, {"dtype": ("unsigned integer", "signed integer", "int8")}],
    [{"dtype": "numeric"}, {"dtype": ["real floating", "integral", "complex floating"]}],
    [{"dtype": ("numeric", "bool")}],
    [{"dtype": "int4"}],
    [{"dtype": db.DType("int4", padded=True)}],
    [{"shape": (2, "n")}, {"shape": [np.int64(2), "n"]}],
    [{"shape": (2, "m")}],
    [{"shape": (2, None)}],
    [{"shape": (2, ...)}],
    [{"shape": ()}, {"shape": []}],
    [{"order": (1, 0)}, {"order": [1, 0]}],
    [{"order": "C"}],
    [{"strides": (1, 0)}, {"strides": [1, 0]}],
    [{"strides": (..., 1), "shape": (2, 3)}, {"strides": (None, 1), "shape": (2, 3)}],
    [{"device": each} for each in ("cpu", "cpu:0", (1, 0), db.Device(1, 0))],
    [{"device": "cuda:0"}, {"device": [2, 0]}],
    [{"device": "cuda"}],
    [{"align": 64}, {"align": np.int32(64)}],
    [{"writable": True}, {"writable": 1}, {"writable": True, "copy": False}],
    [{"writable": True, "exclusive": True}],
    [{"copy": True}],
    [{"copy": False}],
    [{"stream": 1}],
    [{"stream": 2}],
]


def test_specs_are_equal_if_their_terms_are():
    specs = [(row, db.Spec(**terms)) for row, each in enumerate(SPELLINGS) for terms in each]
    for (row, spec), (other_row, other) in itertools.product(specs, repeat=2):
        assert (spec == other) == (row == other_row), (spec, other)
        assert (spec != other) == (row != other_row), (spec, other)
    assert len({spec for _, spec in specs}) == len(SPELLINGS)
    assert db.Spec("C") != "C"


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_spec_is_equal(clone):
    for terms in itertools.chain(*SPELLINGS):
        assert clone(db.Spec(**terms)) in {db.Spec(**terms)}


def test_a_stream_needs_no_hash_and_meets_only_its_own_type():
    class Stream:
        ptr = 7

        def __eq__(self, other):
            return self.ptr == other.ptr

    assert len({db.Spec(stream=Stream()), db.Spec(stream=Stream()), db.Spec()}) == 2


def test_overloads_agree_if_their_specs_are_equal():
    class Native:
        __nb_signature__ = (("def f(a: object)",), ("def f(b: object)",))
        __signature__ = 0  # so that inspect finds none

        def __call__(self, x):
            return x.strides

    assert db.accepts(a=db.Spec("F"), b=db.Spec("F"))(Native())(FLOATS) == (4, 8)
    with pytest.raises(TypeError, match="differ on which parameter"):
        db.accepts(a=db.Spec("F"), b=db.Spec("C"))(Native())(FLOATS)
