/* A declared kernel whose outputs are results, which are allocated like what `returns` gives.
 * _wrap/kernels/wrapped.py builds it, and words its refusals. */
#include "kernels.h"

typedef struct {
    Record record;
    PyObject *kernel, *returns, *owner;
    unsigned long long results; /* a bit for each parameter that is one */
    /* By the type of a tensor that may need no more than `run`: the `Shortcut` of its framework. */
    PyObject *shortcuts;
    Py_ssize_t argument_count, result_count;
    uint64_t tensors; /* a bit for each argument that is one */
} Runner;

/* The items of a `Shortcut`. */
enum { QUESTIONS, WITH_STATE };

static PyObject *runner_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"kernel", "results", "returns", "owner", "shortcuts", NULL};
    Runner *runner = new_record(type, args, kwargs);
    if (runner && !PyArg_ParseTupleAndKeywords(args, kwargs, "O!KOOO!", keywords, &KernelType,
                                               &runner->kernel, &runner->results, &runner->returns,
                                               &runner->owner, &PyDict_Type, &runner->shortcuts)) {
        Py_CLEAR(runner);
    }
    const dlb_overload_ *first = runner ? ((Kernel *)runner->kernel)->overloads[0] : NULL;
    for (int at = 0; first && at < first->count; at++) {
        uint64_t is_tensor = first->parameters[at].kind == DLB_TENSOR_;
        if (runner->results >> at & 1) {
            runner->result_count++;
        } else {
            runner->tensors |= is_tensor << runner->argument_count++;
        }
    }
    return (PyObject *)runner;
}

static bool is_tuple_of(PyObject *object, Py_ssize_t count) {
    if (PyTuple_Check(object) && PyTuple_GET_SIZE(object) == count) return true;
    PyErr_Format(PyExc_TypeError, "expected a tuple of %zd", count);
    return false;
}

static bool is_among(PyObject *object, PyObject *tuple) {
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(tuple); at++) {
        if (PyTuple_GET_ITEM(tuple, at) == object) return true;
    }
    return false;
}

/* examples(args): a tuple with one for each result. A list that is an argument is one tensor. */
static PyObject *examples(PyObject *self, PyObject *args) {
    const Runner *runner = (Runner *)self;
    if (!is_tuple_of(args, runner->argument_count)) return NULL;
    if (!runner->result_count) return PyTuple_New(0);
    PyObject *found = PyObject_Call(runner->returns, args, NULL);
    if (!found) {
        tell_of_failure(runner->owner, "blame_arguments", "(O)", args);
        return NULL;
    }
    bool are_several = (PyTuple_Check(found) || PyList_Check(found)) && !is_among(found, args);
    Py_SETREF(found, are_several ? PySequence_Tuple(found) : PyTuple_Pack(1, found));
    if (!found || PyTuple_GET_SIZE(found) == runner->result_count) return found;
    Py_XDECREF(PyObject_CallMethod(runner->owner, "refuse_count", "n", PyTuple_GET_SIZE(found)));
    Py_DECREF(found);
    return NULL;
}

/* run(args): the results, as a tuple. It refuses a tensor whose gradient or trace would be cut. */
static PyObject *run(PyObject *self, PyObject *args) {
    const Runner *runner = (Runner *)self;
    PyObject *found = examples(self, args);
    if (found) Py_SETREF(found, apply_kernel(runner->kernel, runner->results, args, found));
    return found;
}

/* run_for(args, examples) */
static PyObject *run_for(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    const Runner *runner = (Runner *)self;
    bool are_right = check_positional("run_for", nargs, 2, 2) == 0 &&
                     is_tuple_of(args[0], runner->argument_count) &&
                     is_tuple_of(args[1], runner->result_count);
    return are_right ? apply_kernel(runner->kernel, runner->results, args[0], args[1]) : NULL;
}

/* Borrowed, as none is ever removed. NULL with no exception: the arguments do not all have one. */
static PyObject *shortcut_for(const Runner *runner, PyObject *args) {
    PyObject *shortcut = NULL;
    for (Py_ssize_t at = 0; at < runner->argument_count; at++) {
        PyObject *x = PyTuple_GET_ITEM(args, at), *own;
        if (x == Py_None) continue;
        if (!(runner->tensors >> at & 1)) {
            if (!is_own_scalar(x)) return NULL;
        } else if (!(own = PyDict_GetItemWithError(runner->shortcuts, (PyObject *)Py_TYPE(x))) ||
                   (shortcut && own != shortcut)) {
            return NULL;
        } else {
            shortcut = own;
        }
    }
    return shortcut;
}

enum { UNFOLLOWED, HAS_STATE, WATCHED };

/* One of those three, or -1 on error. */
static int how_followed(const Runner *runner, PyObject *args, PyObject *questions) {
    int answer = 0, has_state = 0;
    for (Py_ssize_t at = 0; !answer && at < PyTuple_GET_SIZE(questions); at++) {
        PyObject *said = PyObject_CallNoArgs(PyTuple_GET_ITEM(questions, at));
        answer = said ? PyObject_IsTrue(said) : -1;
        Py_XDECREF(said);
    }
    bool is_first = true;
    for (Py_ssize_t at = 0; !answer && !has_state && at < runner->argument_count; at++) {
        PyObject *x = PyTuple_GET_ITEM(args, at);
        if (x == Py_None || !(runner->tensors >> at & 1)) continue;
        DispatchEntry *entry = dispatch_entry(x);
        if (!entry) return -1;
        if (is_first && entry->state_check_count) answer = may_be_tracing(entry);
        if (!answer && entry->has_state.object) has_state = affirms(&entry->has_state, x);
        is_first = false;
        Py_DECREF(entry);
    }
    return answer < 0 || has_state < 0 ? -1 : answer ? WATCHED : has_state;
}

/* try_run(args): the results by the arguments' shortcut, or None if that does not serve. */
static PyObject *try_run(PyObject *self, PyObject *args) {
    const Runner *runner = (Runner *)self;
    PyObject *shortcut =
        is_tuple_of(args, runner->argument_count) ? shortcut_for(runner, args) : NULL;
    if (!shortcut) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    switch (how_followed(runner, args, PyTuple_GET_ITEM(shortcut, QUESTIONS))) {
        case UNFOLLOWED:
            return run(self, args);
        case HAS_STATE:
            return PyObject_CallOneArg(PyTuple_GET_ITEM(shortcut, WITH_STATE), args);
        case WATCHED:
            Py_RETURN_NONE;
        default:
            return NULL;
    }
}

static PyMethodDef methods[] = {
    {"examples", examples, METH_O, NULL},
    {"run", run, METH_O, NULL},
    {"run_for", DLB_METHOD(run_for), METH_FASTCALL, NULL},
    {"try_run", try_run, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject RunnerType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Runner",
    .tp_basicsize = sizeof(Runner),
    .tp_flags = RECORD_FLAGS,
    .tp_new = runner_new,
    .tp_dealloc = dealloc_record,
    .tp_traverse = traverse_record,
    .tp_methods = methods,
};
