/* A storage that its framework can shrink, move or free while a tensor still describes it. */
#include "exchange.h"

void watch_storage(Tensor *tensor, const Route *route, PyObject *storage) {
    if (!route->storage_address || !tensor->extent.size || is_opaque(tensor)) return;
    tensor->storage = (Storage){storage, route->storage_address, route->storage_size};
}

static int ask_number(PyObject *question, PyObject *storage, size_t *number) {
    PyObject *answer = ask(question, storage);
    if (!answer) return -1;
    *number = PyLong_AsSize_t(answer);
    Py_DECREF(answer);
    return *number == (size_t)-1 && PyErr_Occurred() ? -1 : 0;
}

int check_within_storage(const Tensor *tensor) {
    const Storage *storage = &tensor->storage;
    size_t start, size, span = (size_t)(tensor->extent.high - tensor->extent.low);
    if (ask_number(storage->address, storage->object, &start) < 0 ||
        ask_number(storage->size, storage->object, &size) < 0) {
        return -1;
    }
    size_t offset = (uintptr_t)tensor->view.data + (uintptr_t)tensor->extent.low - start;
    if (!span || (offset <= size && span <= size - offset)) return 0;
    raise_error(HOOK_INVALID_TENSOR_ERROR,
                "the tensor spans %zu bytes from %p, but its storage now has %zu bytes at %p: it "
                "was resized or moved; import a tensor that lies within it",
                span, (char *)tensor->view.data + tensor->extent.low, size, (void *)start);
    return -1;
}
