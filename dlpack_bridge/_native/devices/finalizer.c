/* Finalizer(calls, keep): when it goes, it calls each (function address, argument) in turn and then
 * lets go of `keep`. Driver resources are freed this way, without the GIL or cffi. */
#include "../core.h"

#ifndef _WIN32
#include <pthread.h>
#endif

#define CALL_LIMIT 4

/* A child may not use its parent's driver. Forks are counted, as `getpid` is a system call. */
static long fork_count;

#ifndef _WIN32
static void count_fork(void) {
    fork_count++;
}

static void start_counting(void) {
    pthread_atfork(NULL, NULL, count_fork);
}
#endif

long process_id(void) {
#ifndef _WIN32
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_counting);
#endif
    return fork_count;
}

typedef struct {
    PyObject_HEAD
    int count;
    long process;
    struct {
        unsigned long long function, argument;
    } calls[CALL_LIMIT];
    PyObject *keep;
} Finalizer;

static PyObject *finalizer_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *calls, *keep = NULL;
    if (!PyArg_ParseTuple(args, "O!|O", &PyTuple_Type, &calls, &keep)) return NULL;
    if (PyTuple_GET_SIZE(calls) > CALL_LIMIT) {
        return PyErr_Format(PyExc_ValueError, "a finalizer makes at most %d calls", CALL_LIMIT);
    }
    Finalizer *finalizer = (Finalizer *)type->tp_alloc(type, 0);
    if (!finalizer) return NULL;
    for (int at = 0; at < PyTuple_GET_SIZE(calls); at++) {
        if (!PyArg_Parse(PyTuple_GET_ITEM(calls, at), "(KK)", &finalizer->calls[at].function,
                         &finalizer->calls[at].argument)) {
            Py_DECREF(finalizer);
            return NULL;
        }
    }
    finalizer->count = (int)PyTuple_GET_SIZE(calls);
    finalizer->process = process_id();
    finalizer->keep = Py_XNewRef(keep);
    return (PyObject *)finalizer;
}

bool may_call_driver_of(long process) {
    return !Py_IsFinalizing() && process == process_id();
}

static void finalizer_dealloc(PyObject *self) {
    Finalizer *finalizer = (Finalizer *)self;
    if (may_call_driver_of(finalizer->process)) {
        Py_BEGIN_ALLOW_THREADS
        for (int at = 0; at < finalizer->count; at++) {
            int (*function)(void *) = (int (*)(void *))(uintptr_t)finalizer->calls[at].function;
            function((void *)(uintptr_t)finalizer->calls[at].argument);
        }
        Py_END_ALLOW_THREADS
    }
    Py_XDECREF(finalizer->keep);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject FinalizerType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Finalizer",
    .tp_basicsize = sizeof(Finalizer),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = finalizer_new,
    .tp_dealloc = finalizer_dealloc,
};
