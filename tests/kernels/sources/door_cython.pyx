"""The kernels that every door offers."""

cimport cython
from libc.stdint cimport int64_t, uintptr_t

from dlpack_bridge cimport *

cdef extern from "elements.h" nogil:
    float *element(const dlb_tensor *tensor, int64_t number)

cdef DLDataType float32 = DLDataType(kDLFloat, 32, 1)
cdef dlb_contract matrix_in = dlb_host_contract(float32, 2, False)
cdef dlb_contract matrix_out = dlb_host_contract(float32, 2, True)
cdef dlb_contract floats_in = dlb_host_contract(float32, DLB_ANY, False)
cdef dlb_contract floats_out = dlb_host_contract(float32, DLB_ANY, True)
cdef dlb_contract packed_in = floats_in
cdef dlb_contract anything
packed_in.order = DLB_ORDER_C


cdef int run_axpy(float a, Held x, Held y, Held out) except -1:
    cdef int64_t at
    dlb_require_disjoint(out.tensor, x.tensor)
    dlb_require_disjoint(out.tensor, y.tensor)
    with nogil:
        for at in range(x.tensor.size):
            element(out.tensor, at)[0] = a * element(x.tensor, at)[0] + element(y.tensor, at)[0]
    return 0


cdef class Held:
    cdef const dlb_tensor *tensor

    def __dealloc__(self):
        dlb_release(self.tensor)


cdef Held take(source, const dlb_contract *contract):
    cdef Held held = Held()
    held.tensor = dlb_import(source, contract)
    return held


cdef Held empty_as(Held x, const dlb_contract *contract):
    cdef Held held = Held()
    held.tensor = dlb_empty(x.tensor, x.tensor.dl.ndim, x.tensor.dl.shape, contract)
    return held


def axpy(float a, x, y, out):
    run_axpy(a, take(x, &matrix_in), take(y, &matrix_in), take(out, &matrix_out))


def axpy_new(float a, x, y):
    cdef Held first = take(x, &matrix_in), out = empty_as(first, &matrix_out)
    run_axpy(a, first, take(y, &matrix_in), out)
    return dlb_to_python(out.tensor)


def doubled(source):
    cdef Held x = take(source, &floats_in), out = empty_as(x, &floats_out)
    for at in range(x.tensor.size):
        element(out.tensor, at)[0] = 2 * element(x.tensor, at)[0]
    return dlb_to_python(out.tensor)


def count_into(source):
    cdef Held out = take(source, &floats_out)
    for at in range(out.tensor.size):
        element(out.tensor, at)[0] = at


def packed(source):
    cdef Held x = take(source, &packed_in)
    return dlb_to_python(x.tensor)


def describe(source):
    cdef Held x = take(source, &anything)
    return <uintptr_t>x.tensor.dl.data, <int>x.tensor.dl.device.device_type, <uintptr_t>x.tensor.stream


def empty_like(source):
    cdef Held out = empty_as(take(source, &anything), &anything)
    return dlb_to_python(out.tensor)


def second(first, x, *, str note="a, (b"):
    return x


@cython.binding(False)
@cython.embedsignature(True)
def documented(float[:, ::1] first, x, *, str note="a, (b"):
    return x


@cython.binding(False)
def unnamed(first, x):
    return x
