/* Replaying the planner's three commonest plans without calling Python: deliver; copy and deliver;
 * and, on a device, order the streams and deliver. Any other tensor goes to the planner. */
#include "conversion.h"

/* Consumes a peeked capsule, makes a copy, or both. Returns NULL with no exception if a copy would
 * still have a mismatch. */
static Py_NO_INLINE Tensor *replay(const Requirements *reqs, Tensor *tensor, unsigned found) {
    Tensor *copy = NULL;
    if (found != MISMATCH_PEEKED) {
        int64_t strides[DLB_MAX_NDIM];
        strides_of_copy(reqs, tensor, strides);
        if (!(copy = meta_of_copy(tensor, strides))) return NULL;
    }
    /* An adapter's check may keep its argument, so it gets a view, which never gains memory. */
    if ((copy && find_mismatches(reqs, copy) != MISMATCH_META) ||
        (has_check(reqs) && check_planned(reqs, view_of(copy ? copy : tensor)) < 0)) {
        Py_XDECREF(copy);
        return NULL;
    }
    tensor = found & MISMATCH_PEEKED ? consume_peeked(tensor) : (Tensor *)Py_NewRef(tensor);
    if (!copy) return tensor;
    if (!tensor || make_copy(copy, tensor, alignment_of_copy(reqs, copy)) < 0) Py_CLEAR(copy);
    Py_XDECREF(tensor);
    return copy;
}

static PyObject *ask_for_order_step(const void *question) {
    PyObject *const *pair = question;
    return call_hook(HOOK_ORDER_STEP, "(OO)", pair[0], pair[1]);
}

/* For a device tensor with no other mismatch. Its plan depends on the device alone, so the step
 * that orders it is remembered. The check still runs for each tensor. */
static Py_NO_INLINE PyObject *order_and_deliver(Requirements *reqs, Tensor *tensor) {
    PyObject *question[] = {(PyObject *)tensor, (PyObject *)reqs};
    DLDevice device = tensor->view.device;
    int64_t words[] = {reqs->serial, device.device_type, device.device_id};
    PyObject *order =
        recall_words(HOOK_ORDER_STEP, words, Py_ARRAY_LENGTH(words), ask_for_order_step, question);
    Tensor *ready = order ? final_view(reqs, tensor) : NULL;
    if (ready && check_final_view(reqs, ready) < 0) Py_CLEAR(ready);
    if (ready && order != Py_None) {
        PyObject *args[] = {(PyObject *)reqs, (PyObject *)ready};
        Py_SETREF(ready, expect_type(PyObject_Vectorcall(order, args, 2, NULL), &TensorType));
    }
    Py_XDECREF(order);
    if (!ready) return NULL;
    PyObject *result = deliver_view(reqs, ready);
    if (result || !failed_ordinarily()) return result;
    return explain_failure(HOOK_DELIVERY_FAILED, reqs, tensor);
}

/* Makes the result from `tensor`, which is the import of `source`. */
PyObject *finish(Requirements *reqs, PyObject *source, Tensor *tensor) {
    /* A storage cannot have moved since this very call imported it, so only its size is asked. */
    bool is_handed_on = reqs->target && !Py_IS_TYPE(source, &TensorType);
    if (tensor->storage && !(is_handed_on && storage_is_long_enough(tensor)) &&
        check_for_use(reqs, tensor) < 0) {
        return NULL;
    }
    return finish_with_mismatches(reqs, source, tensor, find_mismatches(reqs, tensor));
}

/* Steals `result`, and gives it back once `track_copies` knows of the copies that it took. */
static DLB_RARE PyObject *note_replayed(Requirements *reqs, Tensor *tensor, unsigned found,
                                        PyObject *result) {
    PyObject *noted = result ? call_hook(HOOK_NOTE_REPLAYED, "(OOI)", tensor, reqs, found) : NULL;
    if (!noted) Py_CLEAR(result);
    Py_XDECREF(noted);
    return result;
}

/* The plan of a tensor with no mismatch. */
static PyObject *check_and_deliver(Requirements *reqs, PyObject *source, Tensor *tensor) {
    Tensor *fitted = final_view(reqs, tensor);
    if (fitted && check_final_view(reqs, fitted) < 0) Py_CLEAR(fitted);
    /* An immutable tensor of the target's own type is the result, unless its strides change. */
    if (fitted && reqs->target && (PyObject *)Py_TYPE(source) == reqs->target->frozen_type &&
        tensor->extent.size > 1 && !(tensor->flags & TENSOR_IS_COPY)) {
        Py_DECREF(fitted);
        return Py_NewRef(source);
    }
    return deliver_view(reqs, fitted);
}

PyObject *finish_with_mismatches(Requirements *reqs, PyObject *source, Tensor *tensor,
                                 unsigned found) {
    PyObject *result;
    Tensor *ready;
    if (!found) {
        result = check_and_deliver(reqs, source, tensor);
        if (!reqs->target_copies) return result;
    } else if (!(found & ~(unsigned)(MISMATCH_OFF_HOST | MISMATCH_ALWAYS)) &&
               !(tensor->flags & TENSOR_IS_COPY)) {
        result = order_and_deliver(reqs, tensor);
    } else if (!(found & ~reqs->replayed) && (ready = replay(reqs, tensor, found))) {
        Py_SETREF(ready, final_view(reqs, ready));
        result = deliver_view(reqs, ready);
    } else {
        return PyErr_Occurred() ? NULL : call_hook(HOOK_EXECUTE, "(OOO)", tensor, reqs, source);
    }
    return is_tracking() ? note_replayed(reqs, tensor, found, result) : result;
}

/* The tensor is ours already, so there is nothing to import. */
PyObject *finish_our_own(Requirements *reqs, Tensor *source) {
    Tensor *tensor = without_copy_flag(source);
    PyObject *result = tensor ? finish(reqs, (PyObject *)source, tensor) : NULL;
    Py_XDECREF(tensor);
    return result;
}
