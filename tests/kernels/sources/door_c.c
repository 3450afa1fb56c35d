/* The kernels that every door offers, and two that take their contract from the caller. */
#include "elements.h"

static dlb_contract matrix_in, matrix_out, floats_in, floats_out, packed_in, anything;

static int run_axpy(float a, const dlb_tensor *x, const dlb_tensor *y, const dlb_tensor *out) {
    if (dlb_require_disjoint(out, x) < 0 || dlb_require_disjoint(out, y) < 0) return -1;
    for (int64_t at = 0; at < x->size; at++)
        *element(out, at) = a * *element(x, at) + *element(y, at);
    return 0;
}

static PyObject *answer(const dlb_tensor *stolen) {
    PyObject *result = stolen && !PyErr_Occurred() ? dlb_to_python(stolen) : NULL;
    dlb_release(stolen);
    return result;
}

static PyObject *axpy(PyObject *Py_UNUSED(module), PyObject *args) {
    float a;
    dlb_argument x = {&matrix_in, NULL}, y = {&matrix_in, NULL}, out = {&matrix_out, NULL};
    if (!PyArg_ParseTuple(args, "fO&O&O&", &a, dlb_parse, &x, dlb_parse, &y, dlb_parse, &out)) {
        return NULL;
    }
    int failed = run_axpy(a, x.tensor, y.tensor, out.tensor);
    dlb_release(x.tensor);
    dlb_release(y.tensor);
    dlb_release(out.tensor);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *axpy_new(PyObject *Py_UNUSED(module), PyObject *args) {
    float a;
    dlb_argument x = {&matrix_in, NULL}, y = {&matrix_in, NULL};
    if (!PyArg_ParseTuple(args, "fO&O&", &a, dlb_parse, &x, dlb_parse, &y)) return NULL;
    const dlb_tensor *out = dlb_empty(x.tensor, 2, x.tensor->dl.shape, &matrix_out);
    if (out) run_axpy(a, x.tensor, y.tensor, out);
    dlb_release(x.tensor);
    dlb_release(y.tensor);
    return answer(out);
}

static const dlb_tensor *empty_as(const dlb_tensor *x, const dlb_contract *contract) {
    return x ? dlb_empty(x, x->dl.ndim, x->dl.shape, contract) : NULL;
}

static PyObject *doubled(PyObject *Py_UNUSED(module), PyObject *source) {
    const dlb_tensor *x = dlb_import(source, &floats_in), *out = empty_as(x, &floats_out);
    for (int64_t at = 0; out && at < x->size; at++) *element(out, at) = 2 * *element(x, at);
    dlb_release(x);
    return answer(out);
}

static PyObject *count_into(PyObject *Py_UNUSED(module), PyObject *source) {
    const dlb_tensor *out = dlb_import(source, &floats_out);
    if (!out) return NULL;
    for (int64_t at = 0; at < out->size; at++) *element(out, at) = (float)at;
    dlb_release(out);
    Py_RETURN_NONE;
}

static PyObject *packed(PyObject *Py_UNUSED(module), PyObject *source) {
    return answer(dlb_import(source, &packed_in));
}

static PyObject *describe(PyObject *Py_UNUSED(module), PyObject *source) {
    const dlb_tensor *x = dlb_import(source, &anything);
    if (!x) return NULL;
    PyObject *fields = Py_BuildValue("NiN", PyLong_FromVoidPtr(x->dl.data),
                                     x->dl.device.device_type, PyLong_FromVoidPtr(x->stream));
    dlb_release(x);
    return fields;
}

static PyObject *empty_like(PyObject *Py_UNUSED(module), PyObject *source) {
    const dlb_tensor *x = dlb_import(source, &anything), *out = empty_as(x, &anything);
    dlb_release(x);
    return answer(out);
}

static PyObject *import_under(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source;
    unsigned long long contract;
    if (!PyArg_ParseTuple(args, "OK", &source, &contract)) return NULL;
    return answer(dlb_import(source, (const dlb_contract *)(uintptr_t)contract));
}

static PyObject *empty_under(PyObject *Py_UNUSED(module), PyObject *args) {
    dlb_argument x = {&anything, NULL};
    unsigned long long contract;
    if (!PyArg_ParseTuple(args, "O&K", dlb_parse, &x, &contract)) return NULL;
    const dlb_tensor *out = empty_as(x.tensor, (const dlb_contract *)(uintptr_t)contract);
    dlb_release(x.tensor);
    return answer(out);
}

static PyMethodDef functions[] = {
    {"axpy", axpy, METH_VARARGS, NULL},
    {"axpy_new", axpy_new, METH_VARARGS, NULL},
    {"doubled", doubled, METH_O, NULL},
    {"count_into", count_into, METH_O, NULL},
    {"packed", packed, METH_O, NULL},
    {"describe", describe, METH_O, NULL},
    {"empty_like", empty_like, METH_O, NULL},
    {"import_under", import_under, METH_VARARGS, NULL},
    {"empty_under", empty_under, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit_door_c(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "door_c",
                                     .m_methods = functions};
    const DLDataType float32 = {kDLFloat, 32, 1};
    matrix_in = dlb_host_contract(float32, 2, false);
    matrix_out = dlb_host_contract(float32, 2, true);
    floats_in = packed_in = dlb_host_contract(float32, DLB_ANY, false);
    floats_out = dlb_host_contract(float32, DLB_ANY, true);
    packed_in.order = DLB_ORDER_C;
    return PyModuleDef_Init(&definition);
}
