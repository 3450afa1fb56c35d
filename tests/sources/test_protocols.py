"""Every kind of source that is not a framework's own tensor."""

import array as stdlib_array
import ctypes
import mmap
import sys
import types

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged, inspect
from tests.support import need, read_only, run_child


def values(x, **keywords):
    return np.from_dlpack(db.from_dlpack(db.from_dlpack(x, **keywords), copy=True)).tolist()


def interface(**fields):
    return types.SimpleNamespace(__array_interface__={"version": 3, **fields})


class StreamOnly:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0


def test_attributes():
    array = np.zeros((2, 4, 5, 3), np.float32).transpose(0, 3, 1, 2)
    tensor = db.from_dlpack(array)
    assert (tensor.ndim, tensor.size, tensor.nbytes) == (4, 120, 480)
    assert (tensor.device, str(tensor.device), tensor.__dlpack_device__()) == (
        (1, 0),
        "cpu",
        (1, 0),
    )
    assert repr(tensor) == (
        "Tensor(float32, shape=(2, 3, 4, 5), strides=(60, 1, 15, 3), device=cpu, channels-last)"
    )
    with pytest.raises(AttributeError):
        tensor.shape = ()
    with pytest.raises(TypeError):
        db.Tensor()


def test_old_producers_are_negotiated_with():
    array = np.arange(3.0)
    assert db.from_dlpack(StreamOnly(array), copy=False).data_ptr == array.ctypes.data
    copy = db.from_dlpack(StreamOnly(array), copy=True)
    array[:] = 9
    assert (copy.is_copy, values(copy)) == (True, [0, 1, 2])


def test_a_producer_needs_no_device_method():
    class Bare:
        def __dlpack__(self):
            return np.arange(3).__dlpack__()

    assert values(Bare()) == [0, 1, 2]


def test_copy_false_reaches_the_producer_and_is_enforced():
    forged = Forged()
    db.from_dlpack(forged, copy=False)
    assert forged.requests[-1]["copy"] is False
    for copying in Forged(flags=2), Forged.with_table()(flags=2):
        with pytest.raises(db.CopyRequiredError):
            db.from_dlpack(copying, copy=False)
    given = Forged(flags=2)
    assert db.from_dlpack(given, copy=True).data_ptr == given.data


def test_the_table_serves_host_tensors_of_its_own_type_only():
    with_table = Forged.with_table()
    host = with_table()
    db.from_dlpack(host)
    assert (host.table_calls, len(host.requests)) == (1, 0)
    device = with_table(device=(8, 0))
    db.from_dlpack(device)
    assert len(device.requests) == 1
    inherited = type("Subclass", (with_table,), {})()
    db.from_dlpack(inherited)
    assert (inherited.table_calls, len(inherited.requests)) == (0, 1)


def test_a_table_alone_is_a_source():
    table = vars(Forged.with_table())["__dlpack_c_exchange_api__"]

    class TableOnly:
        __dlpack_c_exchange_api__ = table

        def __init__(self, **spec):
            self._table_export = Forged(**spec)._table_export

    assert db.from_dlpack(TableOnly(), device="cpu").shape == (2, 3)
    with pytest.raises(db.DeviceError, match="does not synchronise"):
        db.from_dlpack(TableOnly(device=(2, 0)))


@pytest.mark.parametrize("x", [None, "text", {1}, {}, object(), np.ndarray])
def test_anything_else_is_a_type_error(x):
    with pytest.raises(TypeError):
        db.from_dlpack(x)


@pytest.mark.parametrize(
    ("source", "dtype", "expected", "readonly"),
    [
        (b"\x01\x02", "uint8", [1, 2], True),
        (b"", "uint8", [], True),
        (bytearray(b"\x01"), "uint8", [1], False),
        (memoryview(b"abcd")[::-2], "uint8", [100, 98], True),
        (memoryview(b"ab").cast("c"), "uint8", [97, 98], True),
        (stdlib_array.array("d", [1.5]), "float64", [1.5], False),
        ((ctypes.c_int16 * 2 * 2)((1, 2), (3, 4)), "int16", [[1, 2], [3, 4]], False),
        ((ctypes.c_int32.__ctype_be__ * 2)(1, 2), "int32", [1, 2], False),
        (np.float32(2.5), "float32", 2.5, True),
        (np.bool_(True), "bool", True, True),
        (np.array([1, 2], np.longlong), "int64", [1, 2], False),
        (np.arange(2.0).view(type("Subclass", (np.ndarray,), {})), "float64", [0, 1], False),
        (
            interface(shape=(2,), typestr="<i2", data=b"..\x01\0\x02\0", offset=2),
            "int16",
            [1, 2],
            True,
        ),
        (interface(shape=(2,), typestr=">i2", data=b"\0\x01\0\x02"), "int16", [1, 2], False),
    ],
)
def test_host_sources(source, dtype, expected, readonly):
    tensor = db.from_dlpack(source)
    assert (str(tensor.dtype), values(source), tensor.readonly) == (dtype, expected, readonly)


def test_array_interface_with_a_pointer_is_shared():
    array = np.arange(12.0).reshape(3, 4)[::-1, ::2]
    tensor = db.from_dlpack(interface(**array.__array_interface__))
    assert (tensor.data_ptr, tensor.strides) == (array.ctypes.data, (-4, 2))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"shape": (3,), "typestr": "<i2", "data": b"1234"}, "bytes 0 to 6"),
        ({"shape": (3,), "typestr": ">i2", "data": b"1234"}, "bytes 0 to 6"),
        ({"shape": (2,), "typestr": "<i2", "data": b"1234", "strides": (-2,)}, "bytes -2 to 2"),
        ({"shape": (2,), "typestr": "<i2", "data": b"1234", "strides": (3,)}, "bytes 0 to 5"),
        ({"shape": (2,), "typestr": "<i2", "data": b"1234", "strides": (2, 2)}, "do not fit"),
        ({"shape": (2,), "typestr": "<i2", "data": (0, False)}, "NULL"),
        ({"shape": (2,), "typestr": ">i2", "data": (0, False)}, "NULL"),
        ({"shape": (-2,), "typestr": "<i2", "data": b"1234"}, "negative"),
        ({"shape": (2,), "typestr": "nonsense", "data": b"1234"}, "nonsense"),
        ({"shape": (2,), "typestr": "|O", "data": b"1234"}, "no dtype"),
        ({"typestr": "<i2", "data": b"1234"}, "no 'shape'"),
        ({"shape": (2,), "typestr": "<i2", "data": b"1234", "mask": b"11"}, "mask"),
    ],
)
def test_bad_array_interfaces(fields, words):
    with pytest.raises(db.BridgeError, match=words):
        db.from_dlpack(interface(**fields))


def record_field(dtype):
    records = np.zeros((3, 4), [("tag", "u1"), ("value", dtype)])
    records["value"] = np.arange(12).reshape(3, 4)
    return records["value"]


@pytest.mark.parametrize(
    "array",
    [
        record_field("<f4"),
        record_field(">i8").T[::-1],
        np.arange(6, dtype=">f8").reshape(2, 3).T,
        (np.arange(3) * (1 + 2j)).astype(">c8"),
        np.array(7, ">u2"),
    ],
)
def test_what_dlpack_cannot_describe_is_copied(array):
    tensor = db.from_dlpack(array)
    assert (tensor.is_copy, tensor.is_dense, values(tensor)) == (True, True, array.tolist())
    assert db.explain(array, "numpy").action == "copy"
    with pytest.raises(db.CopyRequiredError, match=r"byte (order|strides)"):
        db.from_dlpack(array, copy=False)


def test_an_odd_stride_that_is_never_used_is_replaced():
    field = record_field("<f4")
    for array in field[:1, :1], field[:0], field[:, :1]:
        tensor = db.from_dlpack(array, copy=False)
        assert (tensor.data_ptr, values(tensor)) == (array.ctypes.data, array.tolist())


@pytest.mark.parametrize("dtype", ["U2", "S2", "M8[s]", "m8[s]", "i4,f4", "V4"])
def test_numpy_dtypes_that_dlpack_lacks(dtype):
    with pytest.raises(db.DTypeError, match="no dtype"):
        db.from_dlpack(np.zeros(2, dtype))


def test_a_masked_array_is_refused():
    with pytest.raises(db.BridgeError, match="mask"):
        db.from_dlpack(np.ma.array([1, 2], mask=[0, 1]))


def test_a_subclass_that_overrides_dlpack_is_honoured():
    class Doubled(np.ndarray):
        def __dlpack__(self, **keywords):
            return (2 * np.asarray(self)).__dlpack__(**keywords)

    assert values(np.arange(3).view(Doubled)) == [0, 2, 4]


@pytest.mark.parametrize(
    "hold",
    [
        db.from_dlpack,
        lambda m: db.from_dlpack(interface(shape=(4,), typestr="|u1", data=m)),
        lambda m: db.from_pointer(np.frombuffer(m, "u1").ctypes.data, (4,), "uint8", owner=m),
    ],
)
def test_a_mapping_cannot_be_closed_under_us(hold):
    mapping = mmap.mmap(-1, 4096)
    tensor = hold(mapping)
    with pytest.raises(BufferError):
        mapping.close()
    del tensor
    mapping.close()
    with pytest.raises(db.BridgeError, match="closed"):
        db.from_dlpack(mapping)


def test_from_pointer():
    array = np.arange(8, dtype=np.int16)
    before = sys.getrefcount(array)
    tensor = db.from_pointer(
        array.ctypes.data, (2, 2), np.int16, strides=(-2, 1), byte_offset=12, owner=array, nbytes=16
    )
    assert (values(tensor), tensor.data_ptr) == ([[6, 7], [4, 5]], array.ctypes.data + 12)
    assert sys.getrefcount(array) > before
    del tensor
    assert sys.getrefcount(array) == before
    assert db.from_pointer(array.ctypes.data, (8,), "int16", owner=read_only(array)).readonly
    assert inspect(db.from_pointer(array.ctypes.data, (8,), "int16", readonly=True)).flags == 1


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"nbytes": 15}, db.InvalidTensorError, "bytes 0 to 16, but nbytes is 15"),
        ({"nbytes": 16, "strides": (-1,)}, db.InvalidTensorError, "bytes -12 to 4"),
        ({"nbytes": 16, "byte_offset": 1}, db.InvalidTensorError, "bytes 1 to 17"),
        ({"dtype": "int4", "shape": (5,), "nbytes": 2}, db.InvalidTensorError, "bytes 0 to 3"),
        ({"address": 0}, db.InvalidTensorError, "NULL"),
        ({"address": -1}, db.InvalidTensorError, "address is -1"),
        ({"address": 2**64 - 8}, db.InvalidTensorError, "outside the address space"),
        ({"byte_offset": -4}, db.InvalidTensorError, "byte_offset is -4"),
        ({"byte_offset": 2**63}, db.InvalidTensorError, "byte_offset is 9223372036854775808"),
        ({"size": 4}, TypeError, "unexpected keyword argument 'size'"),
        ({"shape": (2**70,)}, db.InvalidTensorError, r"shape\[0\]"),
        ({"shape": (1,) * 65}, db.InvalidTensorError, "at most 64"),
        ({"strides": (1, 1)}, db.InvalidTensorError, "needs 1 entries"),
        ({"address": 1.0}, TypeError, "integer"),
        ({"dtype": "float24"}, ValueError, "unknown dtype"),
        ({"device": "gpu"}, ValueError, "unknown device"),
        ({"device": (99, 0)}, ValueError, "unknown device"),
        ({"nbytes": -1}, ValueError, "negative"),
    ],
)
def test_bad_pointers(keywords, error, words):
    with pytest.raises(error, match=words):
        db.from_pointer(**{"address": 4096, "shape": (4,), "dtype": "float32", **keywords})


OWNER_VIEWS = {
    "row-major": lambda array: array,
    "column-major": np.transpose,
    "permuted": lambda array: array.transpose(1, 2, 0),
    "reversed": lambda array: array[::-1, :, ::-1],
}


@pytest.mark.parametrize("kind", [np.asarray, memoryview, db.from_dlpack])
@pytest.mark.parametrize("layout", OWNER_VIEWS)
def test_an_owner_of_any_layout_bounds_and_protects_the_pointer(layout, kind):
    array = np.zeros((2, 3, 4), np.float32)
    view = OWNER_VIEWS[layout](array)
    for owner, readonly in (kind(view), False), (kind(read_only(view)), True):
        tensor = db.from_pointer(array.ctypes.data, (24,), "float32", owner=owner)
        assert tensor.readonly == readonly
        with pytest.raises(db.InvalidTensorError, match=r"bytes 4 to 100.*owner's size is 96"):
            db.from_pointer(array.ctypes.data + 4, (24,), "float32", owner=owner)
    elsewhere = np.zeros(99, np.float32)
    assert not db.from_pointer(elsewhere.ctypes.data, (99,), "float32", owner=owner).readonly


def test_an_owner_that_offers_no_buffer_counts_too():
    owner = read_only(np.zeros(2, "M8[s]"))
    assert db.from_pointer(owner.ctypes.data, (2,), "int64", owner=owner).readonly
    with pytest.raises(db.InvalidTensorError, match="owner's size is 16"):
        db.from_pointer(owner.ctypes.data, (3,), "int64", owner=owner)


def test_a_memoryview_can_be_released_while_its_import_lives():
    buffer = bytearray(b"ab")
    with memoryview(buffer) as view:
        tensor = db.from_dlpack(view)
    with pytest.raises(BufferError):
        buffer.clear()
    assert bytes(tensor) == b"ab"


def test_importing_the_package_loads_no_framework():
    loaded = run_child("""
        import sys
        db.convert(db.require(b"abc", "C", copy=True), "numpy")
        db.convert(np.float32(1), "numpy")
        print(*{name.partition(".")[0] for name in sys.modules})
    """).split()
    assert not {"torch", "jax", "cffi", "ml_dtypes", "PIL", "pyopencl", "pandas"} & set(loaded)


def test_dtypes():
    assert db.DType("float32") == db.DType(np.float32) == db.DType(np.dtype("f4"))
    assert db.DType("float32") != db.DType("float32x4")
    vector = db.DType("float4_e2m1fn_x2")
    assert (vector.code, vector.bits, vector.lanes, vector.padded) == (17, 4, 2, False)
    assert repr(db.DType("int4", padded=True)) == "DType('int4', padded=True)"
    with pytest.raises(ValueError, match="sub-byte"):
        db.DType("int8", padded=True)
    with pytest.raises(TypeError):
        db.DType(3)
    torch, jnp, ml_dtypes = need("torch"), need("jax.numpy"), need("ml_dtypes")
    assert {db.DType(each.bfloat16) for each in (torch, jnp, ml_dtypes)} == {db.DType("bfloat16")}
    assert db.DType(torch.float4_e2m1fn_x2) == vector
    assert db.DType(ml_dtypes.int4) == db.DType(torch.int4) == db.DType("int4", padded=True)
