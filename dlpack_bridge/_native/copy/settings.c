/* The relayout engine's threads and SIMD level, for Python. */
#include "copy.h"
#include "relayout/relayout.h"

static PyObject *set_threads(PyObject *Py_UNUSED(module), PyObject *args) {
    int count, quota;
    if (!PyArg_ParseTuple(args, "ii", &count, &quota)) return NULL;
    dlb_relayout_set_threads(count, quota);
    Py_RETURN_NONE;
}

static PyObject *threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(dlb_relayout_threads());
}

static PyObject *simd_levels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *levels = PyList_New(0);
    for (int level = 0; levels && dlb_relayout_level_name(level); level++) {
        PyObject *name = PyUnicode_FromString(dlb_relayout_level_name(level));
        if (!name || PyList_Append(levels, name) < 0) Py_CLEAR(levels);
        Py_XDECREF(name);
    }
    return levels;
}

static PyObject *set_simd_level(PyObject *Py_UNUSED(module), PyObject *name) {
    const char *wanted = PyUnicode_AsUTF8(name);
    if (!wanted) return NULL;
    for (int level = 0; dlb_relayout_level_name(level); level++) {
        if (!strcmp(dlb_relayout_level_name(level), wanted) && !dlb_relayout_set_level(level)) {
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "this processor has no SIMD level %R", name);
}

PyMethodDef setting_functions[] = {
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {"threads", threads, METH_NOARGS, NULL},
    {"simd_levels", simd_levels, METH_NOARGS, NULL},
    {"set_simd_level", set_simd_level, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
