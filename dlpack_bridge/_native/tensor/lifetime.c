/* Birth and death of tensors and of their exports. Every deleter call goes through here. */
#include "../copy/copy.h"

/* Spare tensors and exports have room for the common ranks. */
#define SPARE_NDIM 5
static Tensor *spares;
static int spare_count;

Tensor *allocate_tensor(int32_t ndim) {
    Tensor *tensor;
    if (ndim <= SPARE_NDIM && spares) {
        tensor = spares;
        spares = tensor->next_to_free;
        spare_count--;
        PyObject_Init((PyObject *)tensor, &TensorType);
    } else {
        tensor = PyObject_GC_NewVar(Tensor, &TensorType, 2 * Py_MAX(ndim, SPARE_NDIM));
        if (!tensor) return NULL;
    }
    tensor->view.ndim = ndim;
    tensor->view.shape = tensor->dims;
    tensor->view.strides = tensor->dims + ndim;
    tensor->owner = tensor->context = tensor->weak_references = NULL;
    tensor->storage = NULL;
    tensor->own_storage.bytes = NULL;
    tensor->release = NULL;
    return tensor;
}

/* Only an owner that the collector can see into could be part of a collectable cycle. */
void set_owner(Tensor *tensor, PyObject *owner) {
    tensor->owner = Py_NewRef(owner);
    if (PyType_IS_GC(Py_TYPE(owner))) PyObject_GC_Track(tensor);
}

void release_object(void *object) {
    Py_DECREF((PyObject *)object);
}

void also_keep(Tensor *tensor, PyObject *stolen) {
    tensor->resource = stolen;
    tensor->release = release_object;
}

/* There is no tp_clear, as for a tuple: a cycle must also pass through something mutable, and
 * breaking it there never leaves a tensor without its memory. */
int traverse_tensor(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Tensor *)self)->owner);
    Py_VISIT(((Tensor *)self)->context);
    return 0;
}

/* A foreign deleter may run Python code, which must neither see nor lose a pending exception. */
void call_deleter(void (*release)(void *), void *resource) {
    PyObject *type = NULL, *value = NULL, *traceback = NULL;
    if (PyErr_Occurred()) PyErr_Fetch(&type, &value, &traceback);
    release(resource);
    if (PyErr_Occurred()) PyErr_WriteUnraisable(NULL);
    if (type) PyErr_Restore(type, value, traceback);
}

void let_go_of_resource(Tensor *tensor) {
    if (tensor->release == release_object) {
        release_object(tensor->resource);
    } else if (has_own_buffer(tensor)) {
        tensor->release(tensor->resource);
    } else if (tensor->release) {
        call_deleter(tensor->release, tensor->resource);
    }
    tensor->release = NULL;
}

static void free_tensor(Tensor *tensor) {
    Py_XDECREF(tensor->context);
    if (tensor->own_storage.bytes) call_deleter(free_bytes, tensor->own_storage.bytes);
    let_go_of_resource(tensor);
    Py_XDECREF(tensor->owner);
    if (tensor->view.ndim <= SPARE_NDIM && spare_count < SPARE_LIMIT) {
        tensor->next_to_free = spares;
        spares = tensor;
        spare_count++;
    } else {
        PyObject_GC_Del(tensor);
    }
}

/* Freeing a tensor can free the one it came from, through any framework's deleters, and so on for
 * ever. Past a small depth the rest of the chain is queued for the deepest call to loop over. */
#define NESTING_LIMIT 8
static DLB_THREAD_LOCAL struct Nesting {
    int depth;
    Tensor *queue;
} thread_nesting;

/* As for most tensors, whose source lives on. Without a GIL, that could change at any moment. */
static bool frees_nothing_else(const Tensor *tensor) {
#ifdef Py_GIL_DISABLED
    (void)tensor;
    return false;
#else
    return !tensor->context && !tensor->own_storage.bytes &&
           (!tensor->owner || Py_REFCNT(tensor->owner) > 1) &&
           (!tensor->release || has_own_buffer(tensor) ||
            (tensor->release == release_object && Py_REFCNT((PyObject *)tensor->resource) > 1));
#endif
}

DLB_FLATTEN void dealloc_tensor(PyObject *self) {
    Tensor *tensor = (Tensor *)self;
    PyObject_GC_UnTrack(self);
    if (tensor->weak_references) PyObject_ClearWeakRefs(self);
    Storage *storage = &tensor->own_storage;
    if (storage->bytes && !give_up_share(storage->bytes)) storage->bytes = NULL;
    if (frees_nothing_else(tensor)) {
        free_tensor(tensor);
        return;
    }
    struct Nesting *nesting = &thread_nesting;
    tensor->next_to_free = nesting->queue;
    nesting->queue = tensor;
    if (nesting->depth == NESTING_LIMIT) return;
    nesting->depth++;
    while ((tensor = nesting->queue)) {
        nesting->queue = tensor->next_to_free;
        free_tensor(tensor);
    }
    nesting->depth--;
}

static Export *spare_export;

Export *allocate_export(Tensor *tensor) {
    free_orphans();
    size_t ndim = (size_t)Py_MAX(tensor->view.ndim, SPARE_NDIM);
    Export *export = spare_export;
    if (export && ndim == SPARE_NDIM) {
        spare_export = NULL;
    } else if (!(export = malloc(sizeof(Export) + 2 * ndim * sizeof(int64_t)))) {
        return (Export *)PyErr_NoMemory();
    }
    export->tensor = (Tensor *)Py_NewRef(tensor);
    return export;
}

void free_export(Export *export) {
    Tensor *tensor = export->tensor;
    if (SPARE_LIMIT && !spare_export) {
        spare_export = export;
    } else {
        free(export);
    }
    Py_DECREF(tensor);
}

/* What threads that Python does not know have let go of. Such a thread must not wait for the GIL,
 * whose holder may be waiting for it, so the main thread frees them, or the next export, kernel
 * call or StreamHold. */
static _Atomic(Orphan *) orphans;

void free_orphans(void) {
    if (!atomic_load_explicit(&orphans, memory_order_relaxed)) return;
    for (Orphan *next, *orphan = atomic_exchange(&orphans, NULL); orphan; orphan = next) {
        next = orphan->next;
        orphan->drop(orphan);
    }
}

static int free_orphans_when_asked(void *Py_UNUSED(nothing)) {
    free_orphans();
    return 0;
}

/* Python may be half gone, so what is let go of now is leaked. */
static bool is_too_late(void) {
    return Py_IsFinalizing() || !Py_IsInitialized();
}

void free_later(Orphan *orphan, void (*drop)(Orphan *)) {
    if (is_too_late()) return;
    Orphan *previous = atomic_load(&orphans);
    orphan->drop = drop;
    do {
        orphan->next = previous;
    } while (!atomic_compare_exchange_weak(&orphans, &previous, orphan));
    if (!previous) Py_AddPendingCall(free_orphans_when_asked, NULL);
}

void free_from_any_thread(Orphan *orphan, void (*drop)(Orphan *)) {
    PyThreadState *ours = is_too_late() ? NULL : PyGILState_GetThisThreadState();
    if (!ours) {
        free_later(orphan, drop);
        return;
    }
    bool detached = ours != PyThreadState_GetUnchecked();
    if (detached) PyEval_RestoreThread(ours);
    drop(orphan);
    if (detached) PyEval_SaveThread();
}

static void free_orphaned_export(Orphan *orphan) {
    free_export((Export *)((char *)orphan - offsetof(Export, orphan)));
}

void free_export_from_any_thread(Export *export) {
    free_from_any_thread(&export->orphan, free_orphaned_export);
}
