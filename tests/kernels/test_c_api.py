"""The capsule's table, a missing package, and the contracts that only C can state."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from tests.kernels import building
from tests.support import aligned, run_child

ANY, ANY_STRIDE, ELLIPSIS = -1, 1 - 2**63, -(2**63)

# Extensions that were built long ago rely on these. Lines may be added, and none may change.
OFFSETS = {
    "dlb_api_": "version 0, inspect 8, accept 16, retain 24, release 32, empty 40, to_python 48, "
    "check_disjoint 56, set_error 64, view 72, adopt 80, define 88",
    "dlb_overload_": "name 0, doc 8, count 16, parameters 24, run 32",
    "dlb_parameter_": "name 0, kind 8, bits 12, is_optional 16, contract 24, annotation 32",
    "dlb_value_": "is_none 0, tensor 8, integer 16, real 24, text 32",
    "dlb_tensor": "dl 0, flags 48, size 56, stream 64, api_ 72",
    "dlb_contract": "order 0, ndim 4, shape 8, dim_order 16, strides 24, dtype 32, padded 36, "
    "device 40, align 48, writable 56, naturally_aligned 57, dtype_count 60, dtypes 64",
    "dlb_element_type": "dtype 0, padded 4",
}
SLOTS = {
    "inspect": "const dlb_tensor *(*)(PyObject *, const dlb_contract *, dlb_verdict_ *)",
    "accept": "int (*)(const dlb_tensor *)",
    "retain": "void (*)(const dlb_tensor *)",
    "release": "void (*)(const dlb_tensor *)",
    "empty": "const dlb_tensor *(*)(const dlb_tensor *, int32_t, const int64_t *, "
    "const dlb_contract *)",
    "to_python": "PyObject *(*)(const dlb_tensor *)",
    "check_disjoint": "dlb_status (*)(const dlb_tensor *, const dlb_tensor *, dlb_error *)",
    "set_error": "void (*)(dlb_status, const char *)",
    "view": "const dlb_tensor *(*)(const dlb_tensor *, const DLTensor *)",
    "adopt": "const dlb_tensor *(*)(const dlb_tensor *, DLManagedTensorVersioned *)",
    "define": "int (*)(PyObject *, const dlb_overload_ *)",
}
VALUES = (
    "DLB_API_VERSION >= 1 && sizeof(dlb_error) == 256 && sizeof(dlb_element_type) == 6",
    "sizeof(dlb_parameter_) == 40 && sizeof(dlb_value_) == 40 && DLB_TENSOR_ == 0",
    "DLB_BOOL_ == 1 && DLB_INT_ == 2 && DLB_UINT_ == 3 && DLB_FLOAT_ == 4 && DLB_TEXT_ == 5",
    "DLB_SUITS_ == 0 && DLB_REFUSED_ == 1 && DLB_OTHER_TYPE_ == 2",
    "DLB_INVALID_TENSOR == 1 && DLB_WRONG_LAYOUT == 2 && DLB_WRONG_DTYPE == 3",
    "DLB_WRONG_DEVICE == 4 && DLB_READ_ONLY == 5",
    "DLB_ORDER_C == 1 && DLB_ORDER_F == 2 && DLB_ORDER_CHANNELS_LAST == 3 && DLB_ORDER_DENSE == 4",
    "DLB_ANY == -1 && DLB_ANY_STRIDE == INT64_MIN + 1 && DLB_ELLIPSIS == INT64_MIN",
)


def test_the_table_only_ever_grows():
    facts = [
        f"offsetof({struct}, {field.replace(' ', ') == ')}"
        for struct, fields in OFFSETS.items()
        for field in fields.split(", ")
    ]
    facts += [f"_Generic(((dlb_api_ *)0)->{slot}, {kind}: 1)" for slot, kind in SLOTS.items()]
    asserted = "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in (*facts, *VALUES))
    flags = [*building.WARNINGS, building.LIMITED_API, "-pedantic", "-fsyntax-only", "-xc", "-"]
    source = f"#include <dlpack_bridge/python.h>\n{asserted}"
    subprocess.run([*building.compiler_for("a.c"), *flags], input=source, text=True, check=True)


OLD_TABLE = """
import ctypes
make = ctypes.pythonapi.PyCapsule_New
make.restype, version, name = ctypes.py_object, ctypes.c_uint32(0), b"dlpack_bridge._core._C_API"
db._core._C_API = make(ctypes.byref(version), name, None)
"""


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sys.modules['dlpack_bridge._core'] = None", "needs the package dlpack_bridge"),
        ("del db._core._C_API", "too old: this extension needs version 2"),
        (OLD_TABLE, "too old: this extension needs version 2"),
    ],
    ids=["missing", "no table", "old table"],
)
def test_a_missing_or_old_package_is_an_import_error(door, setting, message):
    """A module that declares a kernel finds out as it loads, and any other at its first call."""
    call = f"__import__({door.__name__!r}).doubled(np.ones(2, 'f'))"
    code = f"import sys\n{setting}\ntry: {call}\nexcept ImportError as error: print(error)"
    printed = run_child(code, env={"PYTHONPATH": str(Path(door.__file__).parent)})
    assert message in printed
    assert "pip install" in printed


class Contract(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("order", "ndim")),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("dim_order", ctypes.POINTER(ctypes.c_int32)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("dtype", ctypes.c_uint8 * 4),
        ("padded", ctypes.c_bool),
        ("device", ctypes.c_int32 * 2),
        ("align", ctypes.c_uint64),
        *((name, ctypes.c_bool) for name in ("writable", "naturally_aligned")),
        ("dtype_count", ctypes.c_int32),
        ("dtypes", ctypes.POINTER(ctypes.c_uint8)),
    )


CONTRACT = Contract()  # always at one address, so only its content can tell one from another


def under(function, x, **terms):
    kinds = dict(Contract._fields_)
    ctypes.memset(ctypes.byref(CONTRACT), 0, ctypes.sizeof(CONTRACT))
    for name, value in terms.items():
        is_array = isinstance(value, list)
        setattr(CONTRACT, name, (kinds[name]._type_ * len(value))(*value) if is_array else value)
    return function(x, ctypes.addressof(CONTRACT))


def block():
    return np.arange(48, dtype="f").reshape(2, 3, 8)[:, :, ::2]


@pytest.mark.parametrize(
    ("terms", "strides"),
    [
        ({"order": 2}, (1, 2, 6)),
        ({"order": 4}, (12, 4, 1)),
        ({"ndim": 3, "dim_order": [2, 0, 1]}, (3, 1, 6)),
        ({"ndim": 3, "dim_order": [1, 0, 2]}, (4, 8, 1)),
        ({"ndim": 3, "strides": [30, 10, 1]}, (30, 10, 1)),
        ({"ndim": 3, "strides": [ANY_STRIDE, 1, ANY_STRIDE]}, (12, 1, 3)),
        ({"ndim": 2, "strides": [ELLIPSIS, 1], "shape": [ELLIPSIS, 4]}, (12, 4, 1)),
    ],
)
def test_each_term_serves_an_input_and_fresh_memory(c_door, terms, strides):
    copy, fresh = (under(f, block(), **terms) for f in (c_door.import_under, c_door.empty_under))
    np.testing.assert_array_equal(copy, block())
    assert copy.strides == fresh.strides == tuple(4 * stride for stride in strides)
    assert (fresh.shape, fresh.dtype, fresh.flags.writeable) == (copy.shape, "f", True)


def test_a_set_of_dtypes(c_door):
    floats = {"dtype_count": 2, "dtypes": [2, 16, 1, 0, 0, 0, 2, 32, 1, 0, 0, 0]}
    assert under(c_door.empty_under, np.ones(2, "e"), **floats).dtype == "e"
    for function in c_door.import_under, c_door.empty_under:
        with pytest.raises(db.DTypeError, match="found dtype float64, needed float16 or float32"):
            under(function, np.ones(2), **floats)


def test_any_dtype_is_naturally_aligned(c_door):
    assert under(c_door.import_under, aligned(np.ones(2), 4)).ctypes.data % 8 == 0


@pytest.mark.parametrize(
    ("terms", "error", "message"),
    [
        ({"ndim": 65}, ValueError, "ndim 65"),
        ({"dtype_count": 1}, ValueError, "with no dtypes"),
        ({"order": 9}, ValueError, "order 9"),
        ({"align": 3}, ValueError, "power of two"),
        ({"ndim": 3, "dim_order": [0, 0, 1]}, ValueError, "permutation"),
        ({"ndim": 3, "shape": [ANY, -2, 4]}, ValueError, "impossible extent"),
        ({"dtype": (99, 8, 1, 0)}, db.DTypeError, "99"),
        ({"device": (99, ANY)}, ValueError, "99"),
        ({"device": (2, 1)}, db.DeviceError, "needed cuda:1"),
        ({"ndim": 3, "strides": [1, 1, 1]}, db.LayoutError, "can have those strides"),
        ({"ndim": 2, "dim_order": [1, 0]}, db.LayoutError, "found 3 dimensions, needed 2"),
    ],
)
def test_a_contract_that_cannot_be_met(c_door, terms, error, message):
    for function in c_door.import_under, c_door.empty_under:
        with pytest.raises(error, match=message):
            under(function, block(), **terms)


def test_more_contracts_than_are_remembered(c_door):
    for length in range(1500):
        x = np.ones(length, "u1")
        assert under(c_door.import_under, x, ndim=1, shape=[length]) is x
