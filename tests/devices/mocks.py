"""Frameworks and tensors that claim to be on a GPU."""

import ctypes

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged, inspect

A, B = 0xA000, 0xB000


def on_gpu(**spec):
    return Forged(**{"device": (2, 0), **spec})


class OnStreamB(db.Adapter):
    name, module, packages = "on_stream_b", "numpy", ("no_such_package",)
    devices, takes, layouts = ("cuda",), "capsule", "any"

    def current_stream(self, device):
        return B

    def wrap(self, source):
        return inspect(source)


class GpuArray(Forged):
    __module__ = "gpu_arrays"


def framework(name, **attributes):
    defaults = {"name": name, "capsule": "versioned"}
    db.register(type(name, (OnStreamB,), {**defaults, **attributes}))


def working_on(stream):
    return {"current_stream": lambda self, device: stream}


def _slot_of_our_table(name, *parameters):
    ffi, get_pointer = db.abi.ffi, ctypes.pythonapi.PyCapsule_GetPointer
    get_pointer.restype = ctypes.c_void_p
    capsule = ctypes.py_object(db.Tensor.__dlpack_c_exchange_api__)
    table = ffi.cast("DLPackExchangeAPI *", get_pointer(capsule, b"dlpack_exchange_api"))
    address = int(ffi.cast("uintptr_t", getattr(table, name)))
    return ctypes.PYFUNCTYPE(ctypes.c_int, *parameters, ctypes.c_void_p)(address)


def exported_by_table(tensor):
    """The address of a managed tensor."""
    export = _slot_of_our_table("managed_tensor_from_py_object_no_sync", ctypes.py_object)
    managed = ctypes.c_void_p()
    assert export(tensor, ctypes.byref(managed)) == 0
    return managed.value


def imported_by_table(managed):
    load = _slot_of_our_table("managed_tensor_to_py_object_no_sync", ctypes.c_void_p)
    made = ctypes.py_object()
    assert load(managed, ctypes.byref(made)) == 0
    tensor = made.value
    ctypes.pythonapi.Py_DecRef(made)
    return tensor
