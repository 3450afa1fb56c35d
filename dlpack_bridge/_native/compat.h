/* What differs between Python versions and compilers. */
#ifndef DLB_COMPAT_H
#define DLB_COMPAT_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <structmember.h>

#if defined(_MSC_VER)
#define DLB_THREAD_LOCAL __declspec(thread)
#else
#define DLB_THREAD_LOCAL _Thread_local
#endif

/* The ordinary call is compiled as one function, which all that is marked rare stays out of. */
#if defined(__GNUC__)
#define DLB_FLATTEN __attribute__((flatten))
#define DLB_RARE __attribute__((cold, noinline))
#else
#define DLB_FLATTEN
#define DLB_RARE Py_NO_INLINE
#endif

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#define PyObject_GetOptionalAttr _PyObject_LookupAttr

static inline int PyDict_GetItemRef(PyObject *dict, PyObject *key, PyObject **value) {
    *value = Py_XNewRef(PyDict_GetItemWithError(dict, key));
    return *value ? 1 : PyErr_Occurred() ? -1 : 0;
}
#endif

static inline bool refers_to(PyObject *weak_reference, const void *object) {
#if PY_VERSION_HEX < 0x030D0000
    return PyWeakref_GET_OBJECT(weak_reference) == object;
#else
    PyObject *referent;
    PyWeakref_GetRef(weak_reference, &referent);
    Py_XDECREF(referent);
    return referent == object;
#endif
}

/* A method table stores every calling convention under one type. */
#define DLB_METHOD(function) ((PyCFunction)(void (*)(void))(function))

#endif
