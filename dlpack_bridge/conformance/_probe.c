// Calls into someone else's capsule, deleter or table, under conditions that Python cannot set up.
#include "_probe.h"

int to_pointer(PyObject *number, void *out) {
    *(void **)out = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static PyObject *open_capsule(PyObject *Py_UNUSED(module), PyObject *capsule) {
    if (!PyCapsule_CheckExact(capsule)) Py_RETURN_NONE;
    const char *name = PyCapsule_GetName(capsule);
    return Py_BuildValue("yN", name, PyLong_FromVoidPtr(PyCapsule_GetPointer(capsule, name)));
}

static PyObject *memory_at(PyObject *Py_UNUSED(module), PyObject *args) {
    void *address;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "O&n", to_pointer, &address, &size)) return NULL;
    return PyMemoryView_FromMemory(address, size, PyBUF_READ);
}

static PyObject *rename_capsule(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    void *name;
    if (!PyArg_ParseTuple(args, "OO&", &capsule, to_pointer, &name)) return NULL;
    return PyCapsule_SetName(capsule, name) ? NULL : Py_NewRef(Py_None);
}

typedef struct {
    Deleter deleter;
    void *managed;
    PyThread_type_lock done;
} Call;

static Call at_exit;

static void run(void *argument) {
    Call *call = argument;
    call->deleter(call->managed);
    if (call->done) PyThread_release_lock(call->done);
}

static void run_at_exit(void) {
    run(&at_exit);
}

static int run_on_thread(Call *call) {
    if (!(call->done = PyThread_allocate_lock())) return 0;
    PyThread_acquire_lock(call->done, WAIT_LOCK);
    int started = PyThread_start_new_thread(run, call) != PYTHREAD_INVALID_THREAD_ID;
    if (started) {
        Py_BEGIN_ALLOW_THREADS
        PyThread_acquire_lock(call->done, WAIT_LOCK);
        Py_END_ALLOW_THREADS
    }
    PyThread_release_lock(call->done);
    PyThread_free_lock(call->done);
    return started;
}

static void raise_marker(void) {
    PyErr_SetString(PyExc_ZeroDivisionError, "pending");
}

static PyObject *marker_survived(void) {
    int survived = PyErr_Occurred() == PyExc_ZeroDivisionError;
    PyErr_Clear();
    return PyBool_FromLong(survived);
}

static PyObject *call_deleter(PyObject *Py_UNUSED(module), PyObject *args) {
    Call call = {0};
    void *deleter;
    const char *how;
    if (!PyArg_ParseTuple(args, "O&O&s", to_pointer, &deleter, to_pointer, &call.managed, &how)) {
        return NULL;
    }
    call.deleter = (Deleter)(uintptr_t)deleter;
    if (!strcmp(how, "pending")) {
        raise_marker();
        run(&call);
        return marker_survived();
    }
    if (!strcmp(how, "thread")) {
        if (!run_on_thread(&call)) return PyErr_Format(PyExc_OSError, "cannot start a thread");
    } else if (!strcmp(how, "exit")) {
        at_exit = call;
        if (Py_AtExit(run_at_exit)) return PyErr_Format(PyExc_OSError, "no room for an exit hook");
    } else if (!strcmp(how, "released")) {
        Py_BEGIN_ALLOW_THREADS
        run(&call);
        Py_END_ALLOW_THREADS
    } else {
        run(&call);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_True);
}

static PyObject *clear_while_raising(PyObject *Py_UNUSED(module), PyObject *list) {
    if (!PyList_Check(list)) return PyErr_Format(PyExc_TypeError, "expected a list");
    raise_marker();
    PyList_SetSlice(list, 0, PY_SSIZE_T_MAX, NULL);
    return marker_survived();
}

// A slot's status and its exception are reported apart, since they may disagree.
static PyObject *with_exception(int status) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return Py_BuildValue("iN", status, value ? value : Py_NewRef(Py_None));
}

static PyObject *call_slot(PyObject *Py_UNUSED(module), PyObject *args) {
    void *slot, *in, *out;
    if (!PyArg_ParseTuple(args, "O&O&O&", to_pointer, &slot, to_pointer, &in, to_pointer, &out)) {
        return NULL;
    }
    return with_exception(((int (*)(void *, void *))(uintptr_t)slot)(in, out));
}

static PyObject *call_stream_slot(PyObject *Py_UNUSED(module), PyObject *args) {
    void *slot, *out;
    int type, id;
    if (!PyArg_ParseTuple(args, "O&iiO&", to_pointer, &slot, &type, &id, to_pointer, &out)) {
        return NULL;
    }
    return with_exception(((int (*)(int32_t, int32_t, void *))(uintptr_t)slot)(type, id, out));
}

static PyObject *steal_object(PyObject *Py_UNUSED(module), PyObject *address) {
    void *object;
    if (!to_pointer(address, &object)) return NULL;
    return object ? object : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"open_capsule", open_capsule, METH_O, NULL},
    {"memory_at", memory_at, METH_VARARGS, NULL},
    {"rename_capsule", rename_capsule, METH_VARARGS, NULL},
    {"call_deleter", call_deleter, METH_VARARGS, NULL},
    {"clear_while_raising", clear_while_raising, METH_O, NULL},
    {"call_slot", call_slot, METH_VARARGS, NULL},
    {"call_stream_slot", call_stream_slot, METH_VARARGS, NULL},
    {"steal_object", steal_object, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, add_forge},
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_probe", .m_methods = functions,
                                 .m_slots = slots};

PyMODINIT_FUNC PyInit__probe(void) {
    return PyModuleDef_Init(&definition);
}
