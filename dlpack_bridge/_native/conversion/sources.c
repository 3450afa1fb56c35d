/* From the caller's object to the result: whether it stays in its framework, or is imported. */
#include "../trees/ties.h"

/* For a tensor of the target's own framework. NULL with no exception: it is to be imported. */
static Py_NO_INLINE PyObject *convert_own(Requirements *reqs, const DispatchEntry *entry,
                                          PyObject *source) {
    int has_state = affirms(&entry->has_state, source);
    PyObject *kept = has_state > 0 ? call_hook(HOOK_CONVERT_OWN, "(OO)", source, reqs) : NULL;
    if (kept == Py_None) Py_CLEAR(kept);
    return kept;
}

/* For a tensor of the target's own framework whose import has just failed, such as an array of
 * text. That failure stands unless Python has a result. */
static DLB_RARE PyObject *convert_refused(Requirements *reqs, PyObject *source) {
    if (!failed_ordinarily()) return NULL;
    PyObject *failure = take_exception();
    PyObject *kept = call_hook(HOOK_CONVERT_REFUSED, "(OO)", source, reqs);
    kept == Py_None ? restore_exception(failure) : Py_DECREF(failure);
    if (kept == Py_None) Py_CLEAR(kept);
    return kept;
}

static PyObject *convert_among(Requirements *reqs, PyObject *source, Ties *tied);

/* For an object that only stands for a tensor, such as a Keras variable. Steals `entry`. */
static Py_NO_INLINE PyObject *convert_inner(Requirements *reqs, DispatchEntry *entry,
                                            PyObject *proxy, Ties *tied) {
    PyObject *inner = PyObject_CallOneArg(entry->unwrap, proxy);
    PyObject *result = inner ? convert_among(reqs, inner, tied) : NULL;
    Py_XDECREF(inner);
    Py_DECREF(entry);
    return result;
}

static inline PyObject *convert_among(Requirements *reqs, PyObject *source, Ties *tied) {
    if ((PyObject *)Py_TYPE(source) == reqs->own_type) return Py_NewRef(source);
    DispatchEntry *entry = dispatch_entry(source);
    if (!entry) return NULL;
    if (entry->is_proxy) return convert_inner(reqs, entry, source, tied);
    bool is_own = entry->has_state.object && entry->adapter == reqs->adapter;
    PyObject *result = is_own ? convert_own(reqs, entry, source) : NULL;
    bool is_settled = is_own && (result || PyErr_Occurred());
    Tensor *tensor = is_settled ? NULL : import_unless_followed(entry, source, reqs);
    if (tensor) {
        result =
            tied ? finish_once(reqs, entry, source, tensor, tied) : finish(reqs, source, tensor);
        Py_DECREF(tensor);
        if (result && is_written(reqs) && tell_of_write(entry, source) < 0) Py_CLEAR(result);
    } else if (!is_settled && !tied && entry->adapter == reqs->adapter) {
        result = convert_refused(reqs, source);
    }
    Py_DECREF(entry);
    return result;
}

DLB_FLATTEN PyObject *convert_source(Requirements *reqs, PyObject *source) {
    return convert_among(reqs, source, NULL);
}

PyObject *reqs_convert(PyObject *self, PyObject *source) {
    return convert_source((Requirements *)self, source);
}

DLB_FLATTEN PyObject *convert_leaf(Requirements *reqs, PyObject *source, Ties *ties) {
    return convert_among(reqs, source, ties);
}

/* convert_once(x, ties): sources that are one view of one memory get one result. */
PyObject *reqs_convert_once(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2 || !Py_IS_TYPE(args[1], &TiesType)) {
        return PyErr_Format(PyExc_TypeError, "convert_once needs a source and a tree's ties");
    }
    return convert_leaf((Requirements *)self, args[0], (Ties *)args[1]);
}

PyObject *reqs_import(PyObject *self, PyObject *source) {
    DispatchEntry *entry = dispatch_entry(source);
    Tensor *tensor = entry ? import_unless_followed(entry, source, (Requirements *)self) : NULL;
    Py_XDECREF(entry);
    return (PyObject *)tensor;
}

/* 1 if the contract takes the source as it is, 0 if Python must plan, or -1 on error. */
static int complies(const Requirements *reqs, const DispatchEntry *entry, Tensor *imported,
                    PyObject *extents) {
    if (check_for_use(reqs, imported) < 0) return -1;
    if ((imported->flags & TENSOR_IS_COPY) || find_mismatches(reqs, imported)) return 0;
    int shown = may_be_tracing(entry);
    if (shown) return shown < 0 ? -1 : 0;
    Tensor *fitted = fit_to_contract(reqs->contract, imported);
    if (!fitted) return -1;
    bool is_unchanged = fitted == imported;
    Py_DECREF(fitted);
    return !is_unchanged ? 0 : bind_names(reqs->contract, imported, extents) < 0 ? -1 : 1;
}

/* conform(x, extents, imports): `x` if it is a framework's own tensor and meets the contract. Or
 * else its import for Python to plan with, or None if it has none, as for a tracer or any other
 * source. The import is appended to `imports`, unless that is None. */
PyObject *reqs_conform(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    Requirements *reqs = (Requirements *)self;
    if (nargs != 3 || !PyDict_CheckExact(args[1]) || !reqs->contract || reqs->target) {
        return PyErr_Format(PyExc_TypeError,
                            "conform needs a contract, a source, a dict and a list");
    }
    DispatchEntry *entry = dispatch_entry(args[0]);
    if (!entry) return NULL;
    Tensor *imported = entry->is_target ? import_along(entry, args[0], reqs) : NULL;
    PyObject *result = NULL;
    if (imported) {
        int answer = complies(reqs, entry, imported, args[1]);
        if (answer >= 0 && (args[2] == Py_None || !PyList_Append(args[2], (PyObject *)imported))) {
            result = Py_NewRef(answer ? args[0] : (PyObject *)imported);
        }
    } else if (!entry->is_target || (entry->has_state.object && failed_ordinarily())) {
        PyErr_Clear();
        result = Py_NewRef(Py_None);
    }
    Py_XDECREF(imported);
    Py_DECREF(entry);
    return result;
}
