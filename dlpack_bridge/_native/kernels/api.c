/* The table that extensions call through, and the life of what they hold. */
#include "kernels.h"

static Held *spares; /* linked through their orphans */
static int spare_count;

static Held *held_by(Orphan *orphan) {
    return orphan ? (Held *)((char *)orphan - offsetof(Held, orphan)) : NULL;
}

Held *hold(Tensor *tensor, Requirements *reqs) {
    Held *held = tensor ? spares : NULL;
    if (held) {
        spares = held_by(held->orphan.next);
        spare_count--;
    } else if (!tensor || !(held = PyMem_Malloc(sizeof *held))) {
        if (tensor) PyErr_NoMemory();
        Py_XDECREF(tensor);
        Py_DECREF(reqs);
        return NULL;
    }
    held->visible.stream = NULL;
    held->visible.api_ = &kernel_api;
    atomic_init(&held->references, 1);
    held->tensor = tensor;
    held->source = NULL;
    held->entry = NULL;
    held->reqs = reqs;
    held->is_fresh = held->has_view = false;
    return held;
}

void show_to_extension(Held *held) {
    describe_for_export(held->tensor, &held->visible.dl);
    held->visible.flags = held->tensor->flags & DLB_KNOWN_FLAGS;
    held->visible.size = held->tensor->extent.size;
}

void drop_held(Held *held) {
    Py_DECREF(held->tensor);
    Py_XDECREF(held->source);
    Py_XDECREF(held->entry);
    Py_DECREF(held->reqs);
    if (spare_count < SPARE_LIMIT) {
        held->orphan.next = spares ? &spares->orphan : NULL;
        spares = held;
        spare_count++;
    } else {
        PyMem_Free(held);
    }
}

static void drop_orphan(Orphan *orphan) {
    drop_held(held_by(orphan));
}

static void retain(const dlb_tensor *tensor) {
    atomic_fetch_add_explicit(&((Held *)tensor)->references, 1, memory_order_relaxed);
}

static DLB_FLATTEN void release(const dlb_tensor *tensor) {
    Held *held = (Held *)tensor;
    /* Nobody can retain what only we hold, so the last holder need not count down. */
    if (atomic_load_explicit(&held->references, memory_order_acquire) == 1 ||
        atomic_fetch_sub_explicit(&held->references, 1, memory_order_acq_rel) == 1) {
        free_from_any_thread(&held->orphan, drop_orphan);
    }
}

static DLB_FLATTEN const dlb_tensor *inspect(PyObject *source, const dlb_contract *contract,
                                             dlb_verdict_ *verdict) {
    free_orphans();
    *verdict = DLB_SUITS_; /* a fault of the contract is no reason to try another overload */
    Requirements *reqs = requirements_of_contract(contract, contract->writable);
    return reqs ? (dlb_tensor *)inspect_argument(source, reqs, verdict) : NULL;
}

static DLB_FLATTEN int accept_inspected(const dlb_tensor *inspected) {
    return accept_argument((Held *)inspected);
}

/* A new reference. What XLA has lent becomes a Tensor, which serves only within that call. */
static Held *as_held(const dlb_tensor *tensor) {
    free_orphans();
    if (!tensor || tensor->api_ == &kernel_api) return (Held *)dlb_retain(tensor);
    PyObject *to = (PyObject *)&TensorType;
    Requirements *reqs = recall_requirements(HOOK_CONVERT, &to, 1, NULL);
    Held *held = reqs ? hold(tensor_from_descriptor(&tensor->dl, tensor->flags), reqs) : NULL;
    if (held) show_to_extension(held), held->visible.stream = tensor->stream;
    return held;
}

static const dlb_tensor *empty(const dlb_tensor *like, int32_t ndim, const int64_t *shape,
                               const dlb_contract *contract) {
    Held *own = as_held(like), *made = like && !own ? NULL : make_empty(own, ndim, shape, contract);
    dlb_release((dlb_tensor *)own);
    return (dlb_tensor *)made;
}

static const dlb_tensor *view(const dlb_tensor *base, const DLTensor *layout) {
    if (!base) return raise_error(HOOK_BRIDGE_ERROR, "a view needs a tensor, and found NULL");
    Held *own = as_held(base), *made = own ? make_view(own, layout) : NULL;
    dlb_release((dlb_tensor *)own);
    return (dlb_tensor *)made;
}

static const dlb_tensor *adopt(const dlb_tensor *like, DLManagedTensorVersioned *managed) {
    Tensor *tensor = tensor_from_managed(managed);
    Held *own = tensor ? as_held(like) : NULL;
    Held *made = !tensor || (like && !own) ? NULL : hold_beside(own, tensor);
    dlb_release((dlb_tensor *)own);
    Py_XDECREF(tensor);
    return (dlb_tensor *)made;
}

static PyObject *to_python(const dlb_tensor *tensor) {
    return answer_with((const Held *)tensor);
}

/* Reads only what never changes, so it needs no GIL. */
static dlb_status check_disjoint(const dlb_tensor *written, const dlb_tensor *other,
                                 dlb_error *error) {
    if (other->api_ != &kernel_api) return other->api_->check_disjoint(written, other, error);
    const Tensor *a = ((const Held *)written)->tensor, *b = ((const Held *)other)->tensor;
    if (!dlb_spans_meet_(&a->view, &a->extent, &b->view, &b->extent)) return DLB_OK;
    return dlb_check_exclusive(&a->view, written->flags, &b->view, other->flags, error);
}

static void set_error(dlb_status status, const char *message) {
    dlb_error error;
    if (status <= DLB_OK || status > DLB_READ_ONLY) {
        raise_error(HOOK_BRIDGE_ERROR, "%.255s", message);
        return;
    }
    snprintf(error.message, sizeof error.message, "%s", message);
    raise_status(status, &error);
}

const dlb_api_ kernel_api = {
    .version = DLB_API_VERSION,
    .inspect = inspect,
    .accept = accept_inspected,
    .retain = retain,
    .release = release,
    .empty = empty,
    .to_python = to_python,
    .check_disjoint = check_disjoint,
    .set_error = set_error,
    .view = view,
    .adopt = adopt,
    .define = define_overload,
};

PyObject *new_api_capsule(void) {
    return PyCapsule_New((void *)&kernel_api, DLB_API_NAME_, NULL);
}
