/* A second owner for the bytes of a PyTorch storage.
 *
 * `resize_` and `share_memory_` give a storage new bytes, and call the deleter of the old ones
 * whoever still uses them. So we put a deleter of our own in its place, which counts owners. It is
 * never taken out again. _adapters/torch/storage.py finds the words that this reads and writes. */
#include "torch.h"

typedef void (*Deleter)(void *context);

struct Bytes {
    _Atomic Py_ssize_t owners;
    Deleter deleter;
    void *context;
};

#define DELETER_LIMIT 4

/* Written once, before any dispatch entry to a PyTorch tensor exists. */
static struct {
    PyTypeObject *type;
    PyObject *freeze;
    bool is_known;
    Py_ssize_t handle;                 /* the word of the Python object that points to the rest */
    Py_ssize_t data, deleter, context; /* words of the StorageImpl */
    Deleter replaceable[DELETER_LIMIT];
} layout;

bool give_up_share(struct Bytes *bytes) {
    return atomic_fetch_sub_explicit(&bytes->owners, 1, memory_order_acq_rel) == 1;
}

void free_bytes(void *context) {
    struct Bytes *bytes = context;
    if (bytes->context) bytes->deleter(bytes->context);
    free(bytes);
}

/* PyTorch calls this, on any thread. */
static void release_bytes(void *bytes) {
    if (give_up_share(bytes)) free_bytes(bytes);
}

void **words_of_storage(PyObject *storage) {
    if (!layout.is_known || !is_instance(storage, layout.type)) return NULL;
    return ((void ***)storage)[layout.handle];
}

void *bytes_of(void **words) {
    return words[layout.data];
}

void *start_of_storage(PyObject *storage) {
    void **words = words_of_storage(storage);
    return words ? bytes_of(words) : NULL;
}

/* Other allocators recognise their memory by its deleter, as that of shared memory does. */
static bool is_replaceable(Deleter deleter) {
    for (int at = 0; at < DELETER_LIMIT && layout.replaceable[at]; at++) {
        if (deleter == layout.replaceable[at]) return true;
    }
    return false;
}

bool has_known_bytes(void **words) {
    Deleter deleter = *(Deleter *)&words[layout.deleter];
    return deleter == release_bytes || is_replaceable(deleter);
}

enum { HELD, NOT_COUNTABLE, MOVED, OUT_OF_MEMORY };

/* No Python runs in here, so the bytes that are counted are the ones that were imported. */
static int add_owner(Storage *storage, void **words) {
    if (storage->bytes) return HELD;
    if (words[layout.data] != storage->start) return MOVED;
    Deleter *deleter = (Deleter *)&words[layout.deleter];
    if (*deleter != release_bytes) {
        if (!is_replaceable(*deleter)) return NOT_COUNTABLE;
        struct Bytes *bytes = malloc(sizeof *bytes);
        if (!bytes) return OUT_OF_MEMORY;
        atomic_init(&bytes->owners, 1);
        bytes->deleter = *deleter;
        bytes->context = words[layout.context];
        words[layout.context] = bytes;
        *deleter = release_bytes;
    }
    storage->bytes = words[layout.context];
    _Atomic Py_ssize_t *owners = &storage->bytes->owners;
    if (atomic_load_explicit(owners, memory_order_acquire) == 1) {
        atomic_store_explicit(owners, 2, memory_order_relaxed); /* no sharer can be counting down */
    } else {
        atomic_fetch_add_explicit(owners, 1, memory_order_relaxed);
    }
    return HELD;
}

int hold_storage_bytes(Storage *storage, Hold how) {
    void **words = words_of_storage(storage->object);
    int outcome = NOT_COUNTABLE;
    if (words) {
        Py_BEGIN_CRITICAL_SECTION(storage->object);
        outcome = add_owner(storage, words);
        Py_END_CRITICAL_SECTION();
    }
    if (outcome == MOVED) return reject_moved_storage();
    if (outcome == OUT_OF_MEMORY) {
        PyErr_NoMemory();
        return -1;
    }
    if (outcome == HELD || how == HOLD_IF_COUNTABLE || !layout.freeze) return 0;
    PyObject *frozen = PyObject_CallOneArg(layout.freeze, storage->object);
    Py_XDECREF(frozen);
    return frozen ? 0 : -1;
}

/* describe_torch_storage(type, freeze, words or None, deleters) */
static PyObject *describe_torch_storage(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *type, *freeze, *words, *deleters;
    if (!PyArg_ParseTuple(args, "O!OOO!", &PyType_Type, &type, &freeze, &words, &PyTuple_Type,
                          &deleters)) {
        return NULL;
    }
    if (layout.type) Py_RETURN_NONE;
    if (words != Py_None && !PyArg_Parse(words, "(nnnn)", &layout.handle, &layout.data,
                                         &layout.deleter, &layout.context)) {
        return NULL;
    }
    for (Py_ssize_t at = 0; at < Py_MIN(PyTuple_GET_SIZE(deleters), DELETER_LIMIT); at++) {
        layout.replaceable[at] =
            (Deleter)(uintptr_t)PyLong_AsSize_t(PyTuple_GET_ITEM(deleters, at));
        if (PyErr_Occurred()) return NULL;
    }
    layout.type = (PyTypeObject *)Py_NewRef(type);
    layout.freeze = Py_NewRef(freeze);
    layout.is_known = words != Py_None;
    Py_RETURN_NONE;
}

/* For Python code that gives a tensor's address to a driver. */
static PyObject *hold_for_python(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *tensor;
    if (!PyArg_ParseTuple(args, "O!", &TensorType, &tensor) || check_readable(tensor) < 0 ||
        hold_bytes(tensor, HOLD_OR_FREEZE) < 0) {
        return NULL;
    }
    Py_RETURN_NONE;
}

PyMethodDef torch_bytes_functions[] = {
    {"describe_torch_storage", describe_torch_storage, METH_VARARGS, NULL},
    {"hold_bytes", hold_for_python, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
