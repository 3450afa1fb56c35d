"""Capsules and structs by hand, for libraries that are made to be wrong."""

import ctypes

from dlpack_bridge.abi import ffi

KEPT = []
POINTER, OBJECT, TEXT = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p


def api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


get_pointer = api("PyCapsule_GetPointer", POINTER, OBJECT, TEXT)
get_name = api("PyCapsule_GetName", TEXT, OBJECT)
set_name = api("PyCapsule_SetName", ctypes.c_int, OBJECT, TEXT)
set_destructor = api("PyCapsule_SetDestructor", ctypes.c_int, OBJECT, POINTER)
new_capsule = api("PyCapsule_New", OBJECT, POINTER, TEXT, POINTER)
# Stand-ins for C code that needs the GIL without taking it, and that drops a pending exception.
NEEDS_GIL = ctypes.cast(ctypes.pythonapi.PyThreadState_Get, POINTER).value
CLEARS_ERROR = ctypes.cast(ctypes.pythonapi.PyErr_Clear, POINTER).value


def keep(thing):
    KEPT.append(thing)
    return thing


def address(pointer):
    return int(ffi.cast("uintptr_t", pointer))


def callback(signature, function):
    return ffi.cast("void *", keep(ffi.callback(signature, function)))


def struct(capsule):
    kind = "DLManagedTensor *" if get_name(capsule) == b"dltensor" else "DLManagedTensorVersioned *"
    return ffi.cast(kind, get_pointer(capsule, get_name(capsule)))
