/* The table that extensions call through, and the life of what they hold. */
#include "kernels.h"

static const dlb_api_ api;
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
    held->visible.api_ = &api;
    atomic_init(&held->references, 1);
    held->tensor = tensor;
    held->source = NULL;
    held->entry = NULL;
    held->reqs = reqs;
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

static const dlb_tensor *empty(const dlb_tensor *like, int32_t ndim, const int64_t *shape,
                               const dlb_contract *contract) {
    free_orphans();
    return (dlb_tensor *)make_empty((const Held *)like, ndim, shape, contract);
}

static PyObject *to_python(const dlb_tensor *tensor) {
    return answer_with((const Held *)tensor);
}

/* Reads only what never changes, so it needs no GIL. */
static dlb_status check_disjoint(const dlb_tensor *written, const dlb_tensor *other,
                                 dlb_error *error) {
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

static const dlb_api_ api = {
    .version = DLB_API_VERSION,
    .inspect = inspect,
    .accept = accept_inspected,
    .retain = retain,
    .release = release,
    .empty = empty,
    .to_python = to_python,
    .check_disjoint = check_disjoint,
    .set_error = set_error,
};

PyObject *new_api_capsule(void) {
    return PyCapsule_New((void *)&api, DLB_API_NAME_, NULL);
}
