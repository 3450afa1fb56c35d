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

/* For a device with no number, such as "cuda". */
static Py_NO_INLINE PyObject *convert_here(Requirements *reqs, PyObject *source, Ties *tied) {
    Requirements *here = expect_type(PyObject_CallNoArgs(reqs->here), &RequirementsType);
    PyObject *result = here ? convert_among(here, source, tied) : NULL;
    Py_XDECREF(here);
    return result;
}

static inline PyObject *convert_among(Requirements *reqs, PyObject *source, Ties *tied) {
    if (reqs->here) return convert_here(reqs, source, tied);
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
