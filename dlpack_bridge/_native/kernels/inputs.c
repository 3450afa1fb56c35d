/* A kernel's argument takes the one path in two halves. The first only looks, so that a binder can
 * go on to another overload. The second consumes, copies and orders. */
#include "kernels.h"

/* Whether a framework is tracing depends on the thread, not on the tensor. This entry was found not
 * to be tracing after the latest import, so one check serves all the arguments of a call. */
static DLB_THREAD_LOCAL const DispatchEntry *quiet_entry;

static DLB_RARE dlb_verdict_ verdict_on_failure(void) {
    if (!failed_ordinarily()) return DLB_SUITS_; /* an interrupt must not be passed over */
    PyObject *failure = take_exception(), *no_such_dtype = find_hook(HOOK_DTYPE_ERROR);
    restore_exception(failure);
    return PyErr_ExceptionMatches(PyExc_TypeError) || PyErr_ExceptionMatches(no_such_dtype)
               ? DLB_OTHER_TYPE_
               : DLB_REFUSED_;
}

/* Raises for what no copy could fix. */
int check_argument(Held *held) {
    const Requirements *reqs = held->reqs;
    if (check_storage(held->tensor) < 0) return -1;
    held->found = find_mismatches(reqs, held->tensor);
    if (!(held->found & MISMATCH_CONTRACT)) return 0;
    dlb_error error;
    raise_status(report_mismatch(reqs->contract, held->tensor, &error), &error);
    return -1;
}

Held *import_argument(PyObject *source, Requirements *reqs) {
    DispatchEntry *entry = dispatch_entry(source);
    Held *held = hold(entry ? import_along(entry, source, reqs) : NULL, reqs);
    if (!held) {
        Py_XDECREF(entry);
        return NULL;
    }
    held->source = Py_NewRef(source);
    held->entry = entry;
    if (entry->state_check_count) quiet_entry = NULL;
    return held;
}

Held *inspect_argument(PyObject *source, Requirements *reqs, dlb_verdict_ *verdict) {
    Held *held = import_argument(source, reqs);
    if (held && check_argument(held) == 0) return held;
    if (held) drop_held(held);
    *verdict = verdict_on_failure();
    return NULL;
}

/* Python gives the stream, and a view whose memory outlives the kernel's work on it. */
static Py_NO_INLINE int find_stream(Held *held, Tensor *imported) {
    PyObject *stream, *view,
        *pair = call_hook(HOOK_STREAM_FOR_KERNEL, "(OOO)", held->tensor, imported,
                          held->entry->streams);
    if (pair && PyArg_ParseTuple(pair, "OO!", &stream, &TensorType, &view)) {
        held->visible.stream = PyLong_AsVoidPtr(stream);
        Py_SETREF(held->tensor, (Tensor *)Py_NewRef(view));
    }
    Py_XDECREF(pair);
    return PyErr_Occurred() ? -1 : 0;
}

int accept_argument(Held *held) {
    Tensor *imported = held->tensor;
    if (held->entry->state_check_count && held->entry != quiet_entry) {
        int shown = refuse_loss(held->entry, held->source, held->reqs);
        if (shown < 0) return -1;
        if (!shown) quiet_entry = held->entry;
    }
    PyObject *finished = finish_with_mismatches(held->reqs, held->source, imported, held->found);
    if (!finished) return -1;
    held->tensor = (Tensor *)finished; /* with no target, the result is a Tensor */
    bool failed = !is_on_host(held->tensor) && find_stream(held, imported) < 0;
    Py_DECREF(imported);
    /* The kernel may keep it. Most only borrow it, which is no reason to freeze a storage. */
    if (failed || hold_bytes(held->tensor, HOLD_IF_COUNTABLE) < 0) return -1;
    show_to_extension(held);
    return is_written(held->reqs) ? tell_of_write(held->entry, held->source) : 0;
}
