/* A record is an object that Python builds from keywords, and that C then reads on every call. It
 * keeps those keywords' values in `held`, and its other references are borrowed from there. */
#ifndef DLB_RECORD_H
#define DLB_RECORD_H

#include "core.h"

typedef struct {
    PyObject_HEAD
    PyObject *held;
} Record;
#define RECORD_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC)

static inline void *new_record(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Record *record = (Record *)type->tp_alloc(type, 0);
    if (record && !(record->held = hold_arguments(args, kwargs))) Py_CLEAR(record);
    return record;
}

static inline int traverse_record(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Record *)self)->held);
    return 0;
}

static inline void dealloc_record(PyObject *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Record *)self)->held);
    Py_TYPE(self)->tp_free(self);
}

/* For "O&": None becomes NULL. */
static inline int convert_optional(PyObject *object, void *out) {
    *(PyObject **)out = object == Py_None ? NULL : object;
    return 1;
}

#endif
