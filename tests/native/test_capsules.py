"""Forged capsules that the importer must take or refuse, with deleter calls counted."""

import ctypes
import math
import re

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged, inspect

REJECTED = {
    "ndim_negative": ({"ndim": -1}, "ndim is -1"),
    "ndim_huge": ({"ndim": 2**31 - 1}, "ndim is 2147483647"),
    "shape_null": ({"shape": None, "ndim": 2}, "shape is NULL"),
    "extent_negative": ({"shape": (-2, 3)}, "shape[0] is -2"),
    "numel_overflow": ({"shape": (2**32, 2**32), "strides": (2**32, 1)}, "shape[1] is 4294967296"),
    "nbytes_overflow": (
        {"shape": (2**62,), "strides": (1,)},
        "shape has 4611686018427387904 elements",
    ),
    "stride_extent_overflow": (
        {"shape": (5,), "strides": (2**62,)},
        "strides[0] is 4611686018427387904",
    ),
    "stride_int64_min": (
        {"shape": (2,), "strides": (-(2**63),)},
        "strides[0] is -9223372036854775808",
    ),
    "byte_offset_wrap": (
        {"byte_offset": 2**64 - 64, "data_shift": 256},
        "byte_offset is 18446744073709551552",
    ),
    "byte_offset_unsigned": ({"byte_offset": 2**63}, "byte_offset is 9223372036854775808"),
    "byte_offset_last": ({"byte_offset": 2**63 - 8}, "byte_offset is 9223372036854775800"),
    "byte_offset_empty": ({"byte_offset": 2**63, "shape": (0,)}, "byte_offset is"),
    "data_null": ({"data": None}, "data is NULL"),
    "dtype_code_unknown": ({"dtype": (200, 32, 1)}, "code 200"),
    "bits_0": ({"dtype": (0, 0, 1)}, "bits 0"),
    "float_bits_24": ({"dtype": (2, 24, 1)}, "bits 24"),
    "fp8_bits_16": ({"dtype": (10, 16, 1)}, "code 10, bits 16"),
    "fp4_bits_8": ({"dtype": (17, 8, 1)}, "code 17, bits 8"),
    "bool_bits_32": ({"dtype": (6, 32, 1)}, "code 6, bits 32"),
    "device_unknown": ({"device": (99, 0)}, "device type is 99"),
    "device_id_negative": ({"device": (1, -1)}, "device id is -1"),
    "major_2": ({"version": (2, 0)}, "version is 2.0"),
    "flags_unknown": ({"version": (1, 99), "flags": 2**40}, "flags is 1099511627776"),
    "name_wrong": ({"name": "something_else"}, "name is 'something_else'"),
    "name_used_versioned": (
        {"version": (1, 3), "name": "used_dltensor_versioned"},
        "already consumed",
    ),
    "ndim_65": ({"shape": (1,) * 64 + (2,), "strides": (2,) * 64 + (1,)}, "ndim is 65"),
    "lanes_0": ({"dtype": (2, 32, 0)}, "lanes 0"),
    "major_0": ({"version": (0, 8)}, "version is 0.8"),
    "stride_bytes_overflow": ({"shape": (2, 2), "strides": (1, 2**61)}, "strides[1] is"),
    "below_address_0": ({"shape": (2,), "strides": (-(2**55),)}, "outside the address space"),
    "before_handle": ({"device": (4, 0), "shape": (2,), "strides": (-1,)}, "strides reach"),
    "empty_overflow": ({"shape": (0, 2**40, 2**40), "strides": None}, "shape[2] is"),
}
ACCEPTED = {
    "strides_null_v1_2": {"version": (1, 2), "strides": None},
    "plain": {},
    "legacy": {"version": "legacy"},
    "version_1_0": {"version": (1, 0)},
    "minor_future": {"version": (1, 99)},
    "strides_null_legacy": {"version": "legacy", "strides": None},
    "strides_null_v1_1": {"version": (1, 1), "strides": None},
    "flag_read_only": {"version": (1, 3), "flags": 1},
    "flag_is_copied": {"version": (1, 3), "flags": 2},
    "deleter_null": {"deleter": False},
    "byte_offset": {"byte_offset": 64},
    "column_major": {"strides": (1, 2)},
    "strides_gapped": {"strides": (12, 2)},
    "strides_negative": {"shape": (4,), "strides": (-1,), "data_shift": 256},
    "strides_zero": {"strides": (0, 1)},
    "strides_overlap": {"shape": (3, 3), "strides": (1, 1)},
    "extent_1_wild_stride": {"shape": (1, 3), "strides": (2**63 - 1, 1)},
    "zero_d": {"shape": (), "strides": ()},
    "empty_null_data": {"shape": (0, 3), "data": None},
    "empty_real_data": {"shape": (0, 3)},
    "ndim_64": {"shape": (1,) * 63 + (2,), "strides": (2,) * 63 + (1,)},
    "data_misaligned": {"data": "misaligned"},
    "int64": {"dtype": (0, 64, 1)},
    "bool": {"dtype": (6, 8, 1), "fill": "bool"},
    "complex64": {"dtype": (5, 64, 1)},
    "bfloat16": {"dtype": (4, 16, 1), "shape": (8,), "strides": (1,)},
    "fp8_e4m3fn": {"dtype": (10, 8, 1), "shape": (8,), "strides": (1,)},
    "lanes_4": {"dtype": (2, 32, 4), "shape": (8,), "strides": (1,)},
    "fp4_x2": {"dtype": (17, 4, 2), "shape": (8,), "strides": (1,)},
    "fp4_packed": {"dtype": (17, 4, 1), "shape": (8,), "strides": (1,)},
    "int4_packed": {"dtype": (0, 4, 1), "shape": (8,), "strides": (1,)},
    "fp4_padded": {
        "version": (1, 3),
        "flags": 4,
        "dtype": (17, 4, 1),
        "shape": (8,),
        "strides": (1,),
    },
    "manager_ctx_null": {"manager_ctx": False},
    "empty_wild_strides": {"shape": (0, 2), "strides": (2**63 - 1, -(2**63))},
}
ROUTES = {
    "capsule": lambda spec: (forged := Forged(**spec), forged.capsule()),
    "producer": lambda spec: (forged := Forged(**spec), forged),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", REJECTED)
def test_rejected(case, route):
    spec, words = REJECTED[case]
    forged, source = ROUTES[route](spec)
    with pytest.raises(db.InvalidTensorError, match=re.escape(words)):
        db.from_dlpack(source)
    if route == "capsule":
        assert forged.deleter_calls == 0
        assert inspect(source).name == spec.get("name", "dltensor_versioned")
    del source
    # A capsule's destructor runs the deleter only under an unused DLPack name.
    assert forged.deleter_calls == ("name" not in spec)


@pytest.mark.parametrize("case", [case for case in REJECTED if "name" not in REJECTED[case][0]])
def test_rejected_from_the_table(case):
    spec, words = REJECTED[case]
    forged = Forged.with_table()(**spec)
    with pytest.raises(db.InvalidTensorError, match=re.escape(words)):
        db.from_dlpack(forged)
    assert forged.table_calls == 1
    assert forged.deleter_calls == forged.table_calls + len(forged.requests)


def test_producer_returns_no_capsule():
    with pytest.raises(db.InvalidTensorError, match="returned a NoneType"):
        db.from_dlpack(Forged(returns="none"))


def test_producers_own_error_reaches_the_caller():
    with pytest.raises(BufferError, match="the forged producer refuses") as caught:
        db.from_dlpack(Forged(returns="raise"))
    assert caught.type is BufferError


def elements(forged, strides):
    """Each element's bits in row-major order, read from the forge's own buffer."""
    _, bits, lanes = forged.dtype
    width = 8 if forged.flags & 4 else bits * lanes
    memory = np.unpackbits(forged.memory, bitorder="little")
    first = 8 * (forged.data + forged.byte_offset - forged.address)
    moving = [(n, step) for n, step in zip(forged.shape, strides, strict=True) if n != 1]
    starts = (
        first + width * sum(i * step for i, (_, step) in zip(index, moving, strict=True))
        for index in np.ndindex(*(n for n, _ in moving))
    )
    return [bit for start in starts for bit in memory[start : start + width]]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted(case, route):
    forged, source = ROUTES[route](ACCEPTED[case])
    tensor = db.from_dlpack(source)
    strides = (3, 1) if forged.strides is None else forged.strides
    assert (tensor.shape, tensor.strides) == (forged.shape, strides)
    assert (tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes) == forged.dtype
    assert (tensor.data_ptr, tensor.byte_offset) == (forged.data + forged.byte_offset, 0)
    assert tensor.readonly + 2 * tensor.is_copy + 4 * tensor.dtype.padded == forged.flags
    assert tensor.size == math.prod(forged.shape)

    expected = np.packbits(np.array(elements(forged, strides), np.uint8), bitorder="little")
    copy = db.require(tensor, "C", copy=True)
    assert tensor.nbytes == expected.size
    assert ctypes.string_at(copy.data_ptr, copy.nbytes) == expected.tobytes()

    del source
    assert forged.deleter_calls == 0
    del tensor
    assert forged.deleter_calls == (case != "deleter_null")


@pytest.mark.parametrize("version", [(1, 3), "legacy"])
def test_a_capsule_is_imported_once(version):
    forged = Forged(version=version)
    capsule = forged.capsule()
    tensor = db.from_dlpack(capsule)
    assert inspect(capsule).name.startswith("used_dltensor")
    with pytest.raises(db.InvalidTensorError, match="already consumed"):
        db.from_dlpack(capsule)
    del tensor, capsule
    assert forged.deleter_calls == 1


@pytest.mark.parametrize(
    "refused",
    [
        lambda capsule: db.from_dlpack(capsule, dense=True),
        lambda capsule: db.from_dlpack(capsule, stream=5),
        lambda capsule: db.from_dlpack(capsule, device="metal"),
        lambda capsule: db.convert(capsule, "jax", copy=False),
        lambda capsule: db.convert(capsule, "nowhere"),
        lambda capsule: db.require(capsule, dtype="int8"),
        lambda capsule: db.to_dlpack(capsule, legacy=True, copy=False),
        lambda capsule: db.copyto(np.zeros(9), capsule),
        lambda capsule: db.copyto(capsule, np.zeros((2, 3), "f")),
    ],
)
def test_a_refusal_leaves_the_capsule_usable(refused):
    forged = Forged(strides=(12, 2), flags=1)
    capsule = forged.capsule()
    with pytest.raises((db.BridgeError, ValueError, ImportError)):
        refused(capsule)
    assert forged.deleter_calls == 0
    assert db.from_dlpack(capsule).strides == (12, 2)
    assert forged.deleter_calls == 1
