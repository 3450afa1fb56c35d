"""Tensors to and from C, through cffi."""

import gc

import cffi
import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged


def test_a_dltensor_keeps_its_memory_alive():
    forged = Forged(shape=(1,), strides=(3,), byte_offset=8, flags=1)
    pointer = db.abi.dltensor(forged)
    gc.collect()
    assert (pointer.ndim, pointer.shape[0], pointer.strides[0]) == (1, 1, 1)
    assert (int(db.abi.ffi.cast("uintptr_t", pointer.data)), forged.deleter_calls) == (
        forged.data + 8,
        0,
    )
    del pointer
    assert forged.deleter_calls == 1


def test_what_a_dltensor_cannot_say_is_refused():
    with pytest.raises(db.ReadOnlyError):
        db.abi.dltensor(b"ab", writable=True)
    with pytest.raises(db.DTypeError, match="padded"):
        db.abi.dltensor(Forged(dtype=(0, 4, 1), flags=4))


def test_an_empty_dltensor_has_no_address():
    assert db.abi.dltensor(np.zeros((0, 3))).data == db.abi.ffi.NULL


def test_a_kernel_that_edits_its_dltensor_harms_no_tensor():
    tensor = db.from_dlpack(np.zeros((2, 3)))
    pointer = db.abi.dltensor(tensor)
    pointer.shape[0] = 99
    assert tensor.shape == (2, 3)


def test_dlb_error_is_declared_for_those_who_include_it():
    ffi = cffi.FFI()
    ffi.include(db.abi.ffi)
    ffi.cdef("int kernel(const DLTensor *x, dlb_error *error);")
    assert len(ffi.new("dlb_error *").message) == db.abi.ffi.sizeof("dlb_error") == 256
    with pytest.raises(cffi.FFIError, match=r"multiple declarations of .*dlb_error"):
        ffi.cdef("typedef struct { char message[256]; } dlb_error;")


def test_an_unrelated_ffi_knows_none_of_our_types():
    assert db.abi.ffi.sizeof("dlb_error") == 256
    with pytest.raises(cffi.CDefError, match="cannot parse"):
        cffi.FFI().cdef("int kernel(dlb_error *error);")


def managed(forged):
    return db.abi.ffi.cast("DLManagedTensorVersioned *", forged._table_export())


def test_adopt_runs_the_deleter_once():
    forged = Forged(flags=1)
    tensor = db.abi.adopt(managed(forged))
    assert (np.asarray(tensor).ctypes.data, tensor.readonly) == (forged.data, True)
    assert forged.deleter_calls == 0
    del tensor
    assert forged.deleter_calls == 1


@pytest.mark.parametrize("spec", [{"ndim": -1}, {"version": (2, 0)}])
def test_adopt_deletes_what_it_refuses(spec):
    forged = Forged(**spec)
    with pytest.raises(db.InvalidTensorError):
        db.abi.adopt(managed(forged))
    assert forged.deleter_calls == 1


def test_adopt_checks_its_argument():
    with pytest.raises(db.InvalidTensorError, match="NULL"):
        db.abi.adopt(db.abi.ffi.NULL)
    for wrong in db.abi.ffi.new("DLTensor *"), "0x1000", True:
        with pytest.raises(TypeError, match="DLManagedTensorVersioned"):
            db.abi.adopt(wrong)
