/* The arguments of one call, held to their Specs. _contracts/binding.py says which Spec is whose,
 * and deals with each argument that does not comply as it is. */
#include "conversion.h"

/* What the arguments of one call share. */
typedef struct {
    PyObject *extents;    /* a dict of the named extents; NULL until one is needed */
    DispatchEntry *quiet; /* one that was found not to be tracing, or NULL */
} Call;

static PyObject *extents_of(Call *call) {
    return call->extents ? call->extents : (call->extents = PyDict_New());
}

/* 1 if the contract takes the source as it is, 0 if Python must plan, or -1 on error. */
static int complies(const Requirements *reqs, DispatchEntry *entry, Tensor *imported, Call *call) {
    if (check_for_use(reqs, imported) < 0) return -1;
    if ((imported->flags & TENSOR_IS_COPY) || find_mismatches(reqs, imported)) return 0;
    if (entry != call->quiet) {
        int shown = may_be_tracing(entry);
        if (shown) return shown < 0 ? -1 : 0;
        Py_XSETREF(call->quiet, (DispatchEntry *)Py_NewRef(entry));
    }
    Tensor *fitted = fit_to_contract(reqs->contract, imported);
    if (!fitted) return -1;
    bool is_unchanged = fitted == imported;
    Py_DECREF(fitted);
    if (!is_unchanged || !PyTuple_GET_SIZE(reqs->contract->named_axes)) return is_unchanged;
    return extents_of(call) && bind_names(reqs->contract, imported, call->extents) == 0 ? 1 : -1;
}

/* Likewise. Gives the source's import, or NULL if it has none, as for a tracer or a list. */
static DLB_FLATTEN int conform(Requirements *reqs, PyObject *source, Call *call,
                               Tensor **imported) {
    *imported = NULL;
    DispatchEntry *entry = dispatch_entry(source);
    if (!entry) return -1;
    int answer = -1;
    if (entry->is_target && (*imported = import_along(entry, source, reqs))) {
        answer = complies(reqs, entry, *imported, call);
    } else if (!entry->is_target || (entry->has_state.object && failed_ordinarily())) {
        PyErr_Clear();
        answer = 0;
    }
    Py_DECREF(entry);
    return answer;
}

static Requirements *as_contract(PyObject *object) {
    Requirements *reqs = (Requirements *)object;
    if (is_instance(object, &RequirementsType) && reqs->contract && !reqs->target) return reqs;
    PyErr_Format(PyExc_TypeError, "expected the requirements of a Spec");
    return NULL;
}

/* conform(requirements, x, extents): `x` if it is a framework's own tensor and meets the contract.
 * Or else its import for Python to plan with, or None. */
static PyObject *conform_one(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 3 || !PyDict_CheckExact(args[2])) {
        return PyErr_Format(PyExc_TypeError, "conform needs requirements, a source and a dict");
    }
    Tensor *imported = NULL;
    Call call = {args[2], NULL};
    Requirements *reqs = as_contract(args[0]);
    int answer = reqs ? conform(reqs, args[1], &call, &imported) : -1;
    PyObject *result = answer < 0 ? NULL
                       : answer   ? args[1]
                       : imported ? (PyObject *)imported
                                  : Py_None;
    Py_XINCREF(result);
    Py_XDECREF(imported);
    Py_XDECREF(call.quiet);
    return result;
}

/* The items of `_Check` and of `_Checks` in binding.py. */
enum { KEY, REQUIREMENTS, ARGUMENT };
enum { EACH, WRITES, HAS_EXCLUSIVE };

/* One call of `meet`. */
typedef struct {
    Call call;
    PyObject *binding, *args, *kwargs;
    bool has_own_args; /* they are a list that may be changed */
    /* If any argument is written: the imports that are read, those that are written, and the
     * arguments that are written. Otherwise NULL. */
    PyObject *memory[2], *written;
} Meeting;

static int replace_argument(Meeting *meeting, PyObject *key, PyObject *value) {
    if (!PyLong_CheckExact(key)) return PyDict_SetItem(meeting->kwargs, key, value);
    if (!meeting->has_own_args) Py_SETREF(meeting->args, PySequence_List(meeting->args));
    meeting->has_own_args = true;
    return meeting->args ? PyObject_SetItem(meeting->args, key, value) : -1;
}

static PyObject *or_none(void *object) {
    return object ? object : Py_None;
}

/* Whether a fresh tensor of its framework would lack nothing of it: 1, 0, or -1 on error. */
static int is_bare(const DispatchEntry *entry, PyObject *x) {
    if (!entry->is_plain_type) return 0;
    int has_more = entry->has_state.object ? affirms(&entry->has_state, x) : 0;
    if (!has_more && Py_TYPE(x)->tp_dictoffset) {
        PyObject *attributes = PyObject_GenericGetDict(x, NULL);
        has_more = attributes ? PyDict_GET_SIZE(attributes) > 0 : -1;
        Py_XDECREF(attributes);
    }
    return has_more < 0 ? -1 : !has_more;
}

/* Replays the owner's plan for a bare host tensor that a copy fixes: our engine makes the copy, and
 * its framework takes that. NULL with no exception: the planner is needed. */
static PyObject *copy_if_bare(Requirements *reqs, PyObject *x, Tensor *imported,
                              PyObject *extents) {
    unsigned found = find_mismatches(reqs, imported);
    DispatchEntry *entry = found && !(found & ~reqs->replayed) ? dispatch_entry(x) : NULL;
    PyObject *to = entry && is_bare(entry, x) > 0 ? usual_like(entry, x) : NULL;
    Requirements *back = to ? recall_requirements(HOOK_CONVERT, &to, 1, NULL) : NULL;
    PyObject *result = NULL;
    if (back && bind_names(reqs->contract, imported, extents) == 0) {
        PyObject *copy = finish_with_mismatches(reqs, x, imported, found);
        result = copy ? finish_our_own(back, (Tensor *)copy) : NULL;
        Py_XDECREF(copy);
    }
    Py_XDECREF(back);
    Py_XDECREF(to);
    Py_XDECREF(entry);
    return result;
}

static Py_NO_INLINE int fix(Meeting *meeting, PyObject *const *check, PyObject *x,
                            Tensor *imported) {
    Requirements *reqs = (Requirements *)check[REQUIREMENTS];
    PyObject *extents = extents_of(&meeting->call), *memory = meeting->memory[is_written(reqs)];
    PyObject *fixed = extents && imported ? copy_if_bare(reqs, x, imported, extents) : NULL;
    if (!fixed && !PyErr_Occurred()) {
        PyObject *args[] = {meeting->binding,         check[ARGUMENT], x,
                            or_none(imported),        extents,         or_none(memory),
                            or_none(meeting->written)};
        fixed = PyObject_VectorcallMethod(names[NAME_fix], args, Py_ARRAY_LENGTH(args), NULL);
    }
    int result = fixed ? replace_argument(meeting, check[KEY], fixed) : -1;
    Py_XDECREF(fixed);
    return result;
}

static int meet_one(Meeting *meeting, PyObject *const *check, PyObject *x) {
    Tensor *imported = NULL;
    Requirements *reqs = as_contract(check[REQUIREMENTS]);
    int answer = reqs ? conform(reqs, x, &meeting->call, &imported) : -1;
    if (answer >= 0 && imported && meeting->written &&
        (PyList_Append(meeting->memory[is_written(reqs)], (PyObject *)imported) < 0 ||
         (answer && is_written(reqs) && PyList_Append(meeting->written, x) < 0))) {
        answer = -1;
    }
    if (answer == 0) answer = fix(meeting, check, x, imported);
    Py_XDECREF(imported);
    return answer;
}

static PyObject *argument_at(const Meeting *meeting, PyObject *key) {
    if (!PyLong_CheckExact(key)) return PyObject_GetItem(meeting->kwargs, key);
    return PySequence_GetItem(meeting->args, PyLong_AsSsize_t(key));
}

static int meet_each(Meeting *meeting, PyObject *checks) {
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(checks); at++) {
        PyObject *check = PyTuple_GET_ITEM(checks, at);
        PyObject *x = argument_at(meeting, PyTuple_GET_ITEM(check, KEY));
        int result = !x             ? -1
                     : x == Py_None ? 0
                                    : meet_one(meeting, PySequence_Fast_ITEMS(check), x);
        Py_XDECREF(x);
        if (result < 0) {
            return tell_of_failure(meeting->binding, "locate", "(O)",
                                   PyTuple_GET_ITEM(check, ARGUMENT));
        }
    }
    return 0;
}

/* The checks that have waited until every known extent is bound. Their key is None. */
static int check_later(PyObject *extents) {
    PyObject *checks, *passed = Py_None;
    if (PyDict_GetItemRef(extents, Py_None, &checks) <= 0) return PyErr_Occurred() ? -1 : 0;
    for (Py_ssize_t at = 0; passed && at < PySequence_Size(checks); at++) {
        PyObject *check = PySequence_GetItem(checks, at);
        passed = check ? PyObject_CallOneArg(check, extents) : NULL;
        Py_XDECREF(check);
        Py_XDECREF(passed);
    }
    Py_DECREF(checks);
    return PyErr_Occurred() ? -1 : 0;
}

/* A quick test, before any search for a shared element. The lists hold Tensors. */
static bool any_spans_meet(PyObject *tensors, PyObject *others) {
    for (Py_ssize_t first = 0; first < PyList_GET_SIZE(tensors); first++) {
        for (Py_ssize_t second = 0; second < PyList_GET_SIZE(others); second++) {
            const Tensor *a = (Tensor *)PyList_GET_ITEM(tensors, first);
            const Tensor *b = (Tensor *)PyList_GET_ITEM(others, second);
            if (dlb_spans_meet_(&a->view, &a->extent, &b->view, &b->extent)) return true;
        }
    }
    return false;
}

static int prepare_writes(Meeting *meeting) {
    if (any_spans_meet(meeting->memory[0], meeting->memory[1])) {
        Py_SETREF(meeting->args,
                  PyObject_CallMethod(meeting->binding, "copy_overlapping", "OOO", meeting->written,
                                      meeting->args, meeting->kwargs));
        if (!meeting->args) return -1;
    }
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(meeting->written); at++) {
        if (tell_source_of_write(PyList_GET_ITEM(meeting->written, at)) < 0) return -1;
    }
    return 0;
}

/* The count of the positional arguments, in a tuple with the keywords if there are any. */
static PyObject *key_of_call(PyObject *args, PyObject *kwargs) {
    Py_ssize_t count = PyObject_Size(args), keywords = PyDict_GET_SIZE(kwargs), position = 0;
    PyObject *first = count < 0 ? NULL : PyLong_FromSsize_t(count), *keyword;
    if (!first || !keywords) return first;
    PyObject *key = PyTuple_New(1 + keywords);
    key ? PyTuple_SET_ITEM(key, 0, first) : Py_DECREF(first);
    for (Py_ssize_t at = 1; key && at <= keywords; at++) {
        PyTuple_SET_ITEM(
            key, at, Py_NewRef(PyDict_Next(kwargs, &position, &keyword, NULL) ? keyword : Py_None));
    }
    return key;
}

/* Python works them out once for each way of passing the arguments. */
static PyObject *checks_of_call(PyObject *binding, PyObject *args, PyObject *kwargs) {
    PyObject *key = key_of_call(args, kwargs), *checks = NULL;
    PyObject *cache = key ? PyObject_GetAttr(binding, names[NAME_cache]) : NULL;
    if (cache && PyDict_GetItemRef(cache, key, &checks) == 0) {
        checks = PyObject_CallMethod(binding, "checks", "OO", args, kwargs);
    }
    Py_XDECREF(cache);
    Py_XDECREF(key);
    return checks;
}

static Py_NO_INLINE int expect_writes(Meeting *meeting, bool has_exclusive) {
    if (has_exclusive) {
        PyObject *passed = PyObject_CallMethod(meeting->binding, "check_exclusive", "OO",
                                               meeting->args, meeting->kwargs);
        if (!passed) return -1;
        Py_DECREF(passed);
    }
    bool are_made = (meeting->memory[0] = PyList_New(0)) && (meeting->memory[1] = PyList_New(0)) &&
                    (meeting->written = PyList_New(0));
    return are_made ? 0 : -1;
}

static int meet_all(Meeting *meeting, PyObject *const *checks) {
    if (checks[WRITES] == Py_True && expect_writes(meeting, checks[HAS_EXCLUSIVE] == Py_True) < 0)
        return -1;
    if (meet_each(meeting, checks[EACH]) < 0) return -1;
    if (meeting->call.extents && check_later(meeting->call.extents) < 0) return -1;
    return meeting->written ? prepare_writes(meeting) : 0;
}

/* meet(binding, args, kwargs): returns the new `args`, and changes `kwargs` in place. */
static PyObject *meet(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 3 || !PyDict_Check(args[2])) {
        return PyErr_Format(PyExc_TypeError, "meet needs a binding, a sequence and a dict");
    }
    PyObject *checks = expect_type(checks_of_call(args[0], args[1], args[2]), &PyTuple_Type);
    if (!checks) return NULL;
    Meeting meeting = {.binding = args[0], .args = Py_NewRef(args[1]), .kwargs = args[2]};
    bool failed = meet_all(&meeting, PySequence_Fast_ITEMS(checks)) < 0;
    Py_DECREF(checks);
    if (failed) Py_CLEAR(meeting.args);
    Py_XDECREF(meeting.call.extents);
    Py_XDECREF(meeting.call.quiet);
    Py_XDECREF(meeting.memory[0]);
    Py_XDECREF(meeting.memory[1]);
    Py_XDECREF(meeting.written);
    return meeting.args;
}

PyMethodDef binding_functions[] = {
    {"conform", DLB_METHOD(conform_one), METH_FASTCALL, NULL},
    {"meet", DLB_METHOD(meet), METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
