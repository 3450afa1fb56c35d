"""Each deleter runs once, from any thread, at any depth, and never on a dying interpreter."""

import gc
import sys
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.support import run_child

# Consumes a capsule by hand, and gives the deleter with its argument.
TAKE = """
import ctypes, sys, time
from dlpack_bridge.abi import ffi
from dlpack_bridge.conformance import Forged
api = ctypes.pythonapi
api.PyCapsule_GetPointer.restype = ctypes.c_void_p
USED = b"used_dltensor_versioned"

def take(capsule):
    address = api.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor_versioned")
    api.PyCapsule_SetName(ctypes.py_object(capsule), USED)
    deleter = ffi.cast("DLManagedTensorVersioned *", address).deleter
    return ctypes.c_void_p(int(ffi.cast("uintptr_t", deleter))), ctypes.c_void_p(address)
"""
posix = pytest.mark.skipif(sys.platform != "linux", reason="calls the C library by name")


def test_the_source_lives_until_the_last_user_has_gone():
    forged = Forged()
    tensor = db.from_dlpack(forged)
    users = [
        tensor.__dlpack__(),
        np.from_dlpack(tensor),
        memoryview(tensor),
        db.convert(tensor, "numpy"),
        db.require(tensor, "C"),
        db.from_dlpack(db.to_dlpack(tensor)),
    ]
    del tensor
    while users:
        assert forged.deleter_calls == 0
        users.pop()
    assert forged.deleter_calls == 1


def test_a_copy_lets_go_of_its_source():
    forged = Forged()
    copy = db.from_dlpack(forged, copy=True)
    assert (forged.deleter_calls, copy.is_copy) == (1, True)


def test_one_reference_is_held():
    array = np.zeros(3)
    before = sys.getrefcount(array)
    tensor = db.from_dlpack(array)
    assert sys.getrefcount(array) == before + 1
    reference = weakref.ref(tensor)
    del tensor
    assert (sys.getrefcount(array), reference()) == (before, None)


@pytest.mark.parametrize("hold", [db.from_dlpack, db.to_dlpack])
def test_a_pending_exception_survives_the_deleter(hold):
    forged = Forged(deleter="clears-error")
    with pytest.raises(ZeroDivisionError):
        _ = [hold(forged), 1 / 0]
    assert forged.deleter_calls == 1


def test_a_cycle_through_the_owner_is_collected():
    class Owner:
        pass

    owner = Owner()
    owner.memory = np.zeros(4)
    owner.tensor = db.from_pointer(owner.memory.ctypes.data, (4,), "float64", owner=owner)
    capsule, reference = db.to_dlpack(owner.tensor), weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is not None
    del capsule
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "step",
    [
        "db.from_dlpack(x.__dlpack__(max_version=(1, 0)))",
        pytest.param(
            "db.from_dlpack(np.from_dlpack(x))",
            marks=pytest.mark.skipif(
                np.__version__ < "2", reason="its read-only imports get copied"
            ),
        ),
        "db.from_dlpack(db.convert(x, 'numpy'))",
    ],
)
def test_a_million_reimports_are_released_on_a_small_stack(step):
    code = f"""
        import threading
        from dlpack_bridge.conformance import Forged
        forged = Forged()
        def run():
            x = db.from_dlpack(forged)
            for _ in range(1_000_000):
                x = {step}
            print(forged.deleter_calls)
        threading.stack_size(256 * 1024)
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
        print(forged.deleter_calls)
    """
    assert run_child(code).split() == ["0", "1"]


@posix
def test_a_native_thread_can_delete_while_the_gil_holder_waits_for_it():
    code = """
libc = ctypes.PyDLL(None)  # keeps the GIL during calls
forged = Forged()
thread = ctypes.c_ulong()
libc.pthread_create(ctypes.byref(thread), None, *take(db.to_dlpack(forged)))
libc.pthread_join(thread, None)
time.sleep(0.05)
print(forged.deleter_calls)
"""
    assert run_child(TAKE + code, timeout=60) == "1"


def test_a_python_thread_can_delete_without_the_gil():
    code = """
forged = Forged()
deleter, managed = take(db.to_dlpack(forged))
ctypes.CFUNCTYPE(None, ctypes.c_void_p)(deleter.value)(managed)
print(forged.deleter_calls)
"""
    assert run_child(TAKE + code) == "1"


@posix
def test_a_deleter_leaks_once_the_interpreter_has_gone():
    code = """
class Loud(np.ndarray):
    def __del__(self):
        print("freed")
ctypes.CDLL(None).__cxa_atexit(*take(db.to_dlpack(np.zeros(3).view(Loud))), None)
print("end")
"""
    assert run_child(TAKE + code) == "end"
