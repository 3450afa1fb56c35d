/* A table of results by the view of memory that each was made from. */
#include "ties.h"

#include "blocks.h"

typedef struct {
    Tensor *tensor; /* the import, which keeps its address from being reused */
    PyObject *result;
    const void *framework; /* on a device, two frameworks may have it ready on different streams */
    uint64_t hash;
} Tie;

struct Ties {
    PyObject_HEAD
    size_t count, room;
    int bits;
    Tie *ties;
    uint32_t *slots; /* each is 0, or 1 more than the index of a tie */
};

Ties *new_ties(Py_ssize_t leaf_count) {
    if (leaf_count > INT32_MAX / 4) return (Ties *)PyErr_NoMemory();
    Ties *ties = PyObject_New(Ties, &TiesType);
    if (!ties) return NULL;
    ties->count = 0;
    ties->room = (size_t)leaf_count;
    for (ties->bits = 3; ((size_t)1 << ties->bits) < 4 * ties->room;) ties->bits++;
    ties->ties = new_block(ties->room, sizeof(Tie));
    ties->slots = ties->ties ? new_zeroed_block((size_t)1 << ties->bits, sizeof(uint32_t)) : NULL;
    if (!ties->slots) Py_CLEAR(ties);
    return ties;
}

static void dealloc_ties(PyObject *self) {
    Ties *ties = (Ties *)self;
    for (size_t at = 0; at < ties->count; at++) {
        Py_DECREF(ties->ties[at].result);
        Py_DECREF(ties->ties[at].tensor);
    }
    free_block(ties->ties);
    free_block(ties->slots);
    PyObject_Free(self);
}

PyTypeObject TiesType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Ties",
    .tp_basicsize = sizeof(Ties),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = dealloc_ties,
};

/* The layout counts too, as a tree may hold many views that start at one address. */
static uint64_t hash_of(const Tensor *tensor) {
    const uint64_t odd = 0x9E3779B97F4A7C15u;
    uint64_t hash = ((uintptr_t)tensor->view.data + tensor->view.byte_offset) * odd;
    for (int32_t at = 0; at < 2 * tensor->view.ndim; at++) {
        hash = ((hash << 32 | hash >> 32) ^ (uint64_t)tensor->dims[at]) * odd;
    }
    return hash;
}

static bool is_same_view(const Tensor *first, const Tensor *second) {
    const DLTensor *a = &first->view, *b = &second->view;
    return a->data == b->data && a->byte_offset == b->byte_offset && a->ndim == b->ndim &&
           first->flags == second->flags && !memcmp(&a->device, &b->device, sizeof a->device) &&
           !memcmp(&a->dtype, &b->dtype, sizeof a->dtype) &&
           !memcmp(first->dims, second->dims, 2 * (size_t)a->ndim * sizeof(int64_t));
}

PyObject *finish_once(Requirements *reqs, const DispatchEntry *entry, PyObject *source,
                      Tensor *tensor, Ties *ties) {
    if (!reqs->ties || !tensor->extent.size ||
        (tensor->flags & (TENSOR_NO_MEMORY | TENSOR_IS_COPY))) {
        return finish(reqs, source, tensor);
    }
    Tie tie = {tensor, NULL, is_on_host(tensor) ? NULL : entry->adapter, hash_of(tensor)};
    size_t at = (size_t)(tie.hash >> (64 - ties->bits)), mask = ((size_t)1 << ties->bits) - 1;
    for (; ties->slots[at]; at = (at + 1) & mask) {
        const Tie *earlier = &ties->ties[ties->slots[at] - 1];
        if (earlier->hash == tie.hash && earlier->framework == tie.framework &&
            is_same_view(earlier->tensor, tensor)) {
            return Py_NewRef(earlier->result);
        }
    }
    tie.result = finish(reqs, source, tensor);
    if (tie.result && ties->count < ties->room) {
        Py_INCREF(tensor);
        Py_INCREF(tie.result);
        ties->ties[ties->count++] = tie;
        ties->slots[at] = (uint32_t)ties->count;
    }
    return tie.result;
}
