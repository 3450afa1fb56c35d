/* Replaying the planner's commonest plans without calling Python: deliver; copy or cast, and
 * deliver; and, on a device, order the streams and deliver. Any other tensor goes to the planner.
 */
#include "conversion.h"

typedef struct {
    Tensor *tensor;
    Requirements *reqs;
} Question;

/* The bytes of the DLDataType that the tensor must become, which may be its own. */
static PyObject *ask_for_cast(const void *question) {
    const Question *asked = question;
    ElementType type;
    PyObject *dtype = call_hook(HOOK_CAST_TO, "(OO)", asked->tensor, asked->reqs);
    bool is_parsed = dtype && convert_element_type(dtype, &type);
    Py_XDECREF(dtype);
    return is_parsed ? PyBytes_FromStringAndSize((char *)&type.dtype, sizeof type.dtype) : NULL;
}

static int find_cast(Requirements *reqs, Tensor *tensor, DLDataType *dtype) {
    Question question = {tensor, reqs};
    int64_t words[] = {reqs->serial, dtype_slot(tensor->view.dtype, false)};
    PyObject *answer =
        reqs->narrows_by_setting
            ? ask_for_cast(&question)
            : recall_words(HOOK_CAST_TO, words, Py_ARRAY_LENGTH(words), ask_for_cast, &question);
    if (!answer) return -1;
    memcpy(dtype, PyBytes_AS_STRING(answer), sizeof *dtype);
    Py_DECREF(answer);
    return 0;
}

/* A meta tensor of the copy. NULL with no exception: it would still have a mismatch. */
static Tensor *plan_copy(const Requirements *reqs, const Tensor *tensor, ElementType type) {
    int64_t strides[DLB_MAX_NDIM];
    strides_of_copy(reqs, tensor, strides);
    Tensor *copy = meta_on_host((dlb_layout){tensor->view.ndim, tensor->view.shape, strides}, type);
    if (copy && (find_mismatches(reqs, copy) & ~(unsigned)MISMATCH_CAST) != MISMATCH_META) {
        Py_CLEAR(copy);
    }
    return copy;
}

/* An adapter's check may keep its argument, so it gets a view, which never gains memory. */
static int check_before_copy(const Requirements *reqs, Tensor *planned) {
    bool may_be_kept = reqs->target && reqs->target->check;
    return check_planned(reqs, may_be_kept ? view_of(planned) : (Tensor *)Py_NewRef(planned));
}

/* Consumes a peeked capsule, makes a copy of that type, or both. Returns NULL with no exception if
 * the planner is needed after all. */
static Py_NO_INLINE DLB_FLATTEN Tensor *replay(const Requirements *reqs, Tensor *tensor,
                                               unsigned found, ElementType type) {
    Tensor *copy = NULL;
    if (found != MISMATCH_PEEKED && !(copy = plan_copy(reqs, tensor, type))) return NULL;
    if (has_check(reqs) && check_before_copy(reqs, copy ? copy : tensor) < 0) {
        Py_XDECREF(copy);
        return NULL;
    }
    tensor = found & MISMATCH_PEEKED ? consume_peeked(tensor) : (Tensor *)Py_NewRef(tensor);
    if (!copy) return tensor;
    if (tensor && reqs->for_sharing) {
        copy->context = (PyObject *)tensor;
        return copy;
    }
    if (!tensor || make_copy(copy, tensor, alignment_of_copy(reqs, copy)) < 0) Py_CLEAR(copy);
    Py_XDECREF(tensor);
    return copy;
}

static PyObject *ask_for_order_step(const void *question) {
    const Question *asked = question;
    return call_hook(HOOK_ORDER_STEP, "(OO)", asked->tensor, asked->reqs);
}

/* For a device tensor with no other mismatch. Its plan depends on the device alone, so the step
 * that orders it is remembered. The check still runs for each tensor. */
static Py_NO_INLINE PyObject *order_and_deliver(Requirements *reqs, Tensor *tensor) {
    Question question = {tensor, reqs};
    DLDevice device = tensor->view.device;
    int64_t words[] = {reqs->serial, device.device_type, device.device_id};
    PyObject *order =
        recall_words(HOOK_ORDER_STEP, words, Py_ARRAY_LENGTH(words), ask_for_order_step, &question);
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

/* Whether a source of the target's own type says all that `fitted`, the view of its import, does.
 */
static Py_NO_INLINE int is_its_own_result(const Requirements *reqs, PyObject *source,
                                          const Tensor *tensor, const Tensor *fitted) {
    size_t size = (size_t)tensor->view.ndim * sizeof(int64_t);
    if ((tensor->flags & TENSOR_IS_COPY) ||
        memcmp(exported_strides(fitted), tensor->view.strides, size)) {
        return 0;
    }
    if (!reqs->may_discard) return 1;
    /* The import may have left behind some state, as the caller asked. */
    DispatchEntry *entry = dispatch_entry(source);
    int has_state = !entry ? -1 : entry->has_state.object ? affirms(&entry->has_state, source) : 0;
    Py_XDECREF(entry);
    return has_state < 0 ? -1 : !has_state;
}

/* The plan of a tensor with no mismatch. */
static PyObject *check_and_deliver(Requirements *reqs, PyObject *source, Tensor *tensor) {
    Tensor *fitted = final_view(reqs, tensor);
    if (fitted && check_final_view(reqs, fitted) < 0) Py_CLEAR(fitted);
    bool is_own =
        fitted && reqs->target && (PyObject *)Py_TYPE(source) == reqs->target->frozen_type;
    int is_result = is_own ? is_its_own_result(reqs, source, tensor, fitted) : 0;
    if (!is_result) return deliver_view(reqs, fitted);
    Py_DECREF(fitted);
    return is_result < 0 ? NULL : Py_NewRef(source);
}

PyObject *finish_with_mismatches(Requirements *reqs, PyObject *source, Tensor *tensor,
                                 unsigned found) {
    PyObject *result;
    Tensor *ready;
    ElementType type = {tensor->view.dtype, tensor->flags & TENSOR_PADDED};
    unsigned replayed = reqs->replayed & ~(unsigned)MISMATCH_CAST;
    if ((found & MISMATCH_CAST) && !(found & MISMATCH_META) && type.dtype.bits >= 8 &&
        type.dtype.lanes == 1) {
        DLDataType cast;
        if (find_cast(reqs, tensor, &cast) < 0) return NULL;
        if (dlb_dtype_equal(cast, type.dtype)) {
            found &= ~(unsigned)MISMATCH_CAST;
        } else if ((reqs->replayed & MISMATCH_CAST) && can_cast(type.dtype, cast)) {
            type.dtype = cast;
            replayed |= MISMATCH_CAST | MISMATCH_DTYPE | MISMATCH_UNCLEAN_BOOLS;
        }
    }
    if (!found) {
        result = check_and_deliver(reqs, source, tensor);
        if (!reqs->target_copies) return result;
    } else if (!(found & ~(unsigned)(MISMATCH_OFF_HOST | MISMATCH_ALWAYS)) &&
               !(tensor->flags & TENSOR_IS_COPY)) {
        result = order_and_deliver(reqs, tensor);
    } else if (!(found & ~replayed) && (ready = replay(reqs, tensor, found, type))) {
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
