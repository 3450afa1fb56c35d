"""The forge and the reader, with NumPy's importer and exporter as the oracle."""

import gc
import mmap
import sys
from pathlib import Path

import numpy as np
import pytest

from dlpack_bridge.conformance import Forged, inspect

numpy_2 = pytest.mark.skipif(np.__version__ < "2.1", reason="needs versioned capsules")


@pytest.mark.parametrize("version", ["legacy", pytest.param((1, 3), marks=numpy_2)])
def test_numpy_sees_the_forged_fields(version):
    forged = Forged(version=version, dtype=(0, 16, 1), strides=(-1, 4), data_shift=6, byte_offset=2)
    array = np.from_dlpack(forged)
    assert (array.dtype, array.shape, array.strides) == (np.int16, (2, 3), (-2, 8))
    assert array.ctypes.data == forged.address + 8
    assert array[1, 2] == forged.memory.view(np.int16)[4 - 1 + 8]
    assert forged.address % 256 == 0
    assert forged.deleter_calls == 0
    del array
    assert forged.deleter_calls == 1


@pytest.mark.parametrize(
    ("spec", "calls"),
    [({}, 1), ({"version": "legacy"}, 1), ({"deleter": False}, 0), ({"name": "used_dltensor"}, 0)],
)
def test_the_destructor_deletes_only_an_unused_capsule(spec, calls):
    forged = Forged(**spec)
    forged.capsule()
    assert forged.deleter_calls == calls


@pytest.mark.parametrize("deleter", [True, False])
def test_memory_outlives_the_producer(deleter):
    forged = Forged(version="legacy", deleter=deleter)
    array, expected = np.from_dlpack(forged), forged.memory[:24].tobytes()
    del forged
    gc.collect()
    for other in [Forged() for _ in range(20)]:
        other.memory[:] = 0
    assert array.tobytes() == expected


@pytest.mark.parametrize("deleter", [True, "clears-error"])
def test_the_destructor_keeps_a_pending_exception(deleter):
    forged = Forged(deleter=deleter)
    with pytest.raises(ZeroDivisionError):
        _ = [forged.capsule(), 1 / 0]
    assert forged.deleter_calls == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_sparse_buffer_costs_only_the_pages_of_its_elements():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident()
    forged = Forged(version="legacy", shape=(3,), strides=(2**33,), nbytes=2**37, sparse=True)
    values = np.from_dlpack(forged)
    assert (len({*values.tolist()} - {0}), forged.memory[4:4096].any()) == (3, False)
    assert resident() - before < 2**24
    with pytest.raises(ValueError, match="must lie inside its 4096 bytes"):
        Forged(shape=(3,), strides=(-1,), sparse=True)


def test_bad_keywords_are_named():
    with pytest.raises(ValueError, match="data is 'bufer'"):
        Forged(data="bufer")
    with pytest.raises(OverflowError):
        Forged(shape=(2**63,))
    with pytest.raises(ValueError, match="no slot is named"):
        Forged.with_table(missing=["allocator"])


def test_tvm_ffi_imports_through_the_forged_table():
    tvm_ffi = pytest.importorskip("tvm_ffi")
    forged = Forged.with_table()(shape=(4, 2))
    tensor = tvm_ffi.from_dlpack(forged)
    assert (tuple(tensor.shape), forged.table_calls, len(forged.requests)) == ((4, 2), 1, 0)
    del tensor
    assert forged.deleter_calls == 1


@numpy_2
def test_inspect_reads_numpy():
    array = np.zeros((4, 6), np.int16)[::-1, ::2]
    array.flags.writeable = False
    seen = inspect(array)
    assert (seen.name, seen.version[0], seen.flags) == ("dltensor_versioned", 1, 1)
    assert (seen.device, seen.dtype, seen.ndim) == ((1, 0), (0, 16, 1), 2)
    assert (seen.shape, seen.strides, seen.problems) == ((4, 3), (-6, 2), ())
    assert seen.data + seen.byte_offset == array.ctypes.data
    assert "flags        0x1 read-only\n" in str(seen)
    assert "dtype        (0, 16, 1) int16\n" in str(seen)


def test_inspect_does_not_consume():
    forged = Forged(version="legacy", strides=None, manager_ctx=False)
    capsule = forged.capsule()
    seen = inspect(capsule)
    assert (seen.version, seen.strides, seen.problems) == (None, None, ())
    assert (seen.has_deleter, seen.has_manager_ctx) == (True, False)
    assert (inspect(capsule), forged.deleter_calls) == (seen, 0)
    with pytest.raises(TypeError, match="found <class 'int'>"):
        inspect(3)


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ({"ndim": -1}, "ndim -1 is negative"),
        ({"ndim": 2**31 - 1}, "is over 64"),
        ({"ndim": 100}, "is over 64"),
        ({"shape": None, "ndim": 2}, "shape is NULL"),
        ({"shape": (-2, 3)}, "negative extent"),
        ({"shape": (2**32, 2**32)}, "overflows"),
        ({"shape": (2**62,)}, "overflows"),
        ({"shape": (2,), "strides": (-(2**63),)}, "span more bytes"),
        ({"byte_offset": 2**64 - 64}, "wrap around"),
        ({"byte_offset": 2**63}, "outside any buffer"),
        ({"device": (4, 0), "strides": (-3, 1)}, "outside any buffer"),
        ({"data": None}, "data is NULL"),
        ({"version": (1, 2), "strides": None}, "strides is NULL"),
        ({"dtype": (200, 32, 1)}, "code 200"),
        ({"dtype": (17, 8, 1)}, "8 bits"),
        ({"dtype": (2, 32, 0)}, "0 lanes"),
        ({"device": (99, 0)}, "type 99"),
        ({"device": (1, -1)}, "id -1"),
        ({"version": (2, 0)}, "Major version 2"),
        ({"flags": 1 << 40}, "0x10000000000"),
        ({"name": "other"}, "'other' is not"),
        ({"name": "used_dltensor_versioned"}, "already been consumed"),
        ({"returns": "none"}, "not a capsule"),
    ],
)
def test_inspect_names_the_problem(spec, problem):
    seen = inspect(Forged(**spec))
    assert len(seen.problems) == 1
    assert problem in seen.problems[0]
    assert seen.problems[0] in str(seen)
