/* A storage that its framework can shrink, move or free while a tensor still describes it. */
#include "exchange.h"

void watch_storage(Tensor *tensor, const Route *route, PyObject *storage) {
    if (!route->storage_address || !tensor->extent.size || is_opaque(tensor)) return;
    tensor->storage = (Storage){storage, route->storage_address};
}

int check_within_storage(const Tensor *tensor) {
    const Storage *storage = &tensor->storage;
    Py_ssize_t length = PyObject_Size(storage->object);
    Question question;
    convert_question(storage->address, &question);
    PyObject *address = length < 0 ? NULL : ask(&question, storage->object);
    if (!address) return -1;
    size_t start = PyLong_AsSize_t(address), size = (size_t)length;
    size_t span = (size_t)(tensor->extent.high - tensor->extent.low);
    Py_DECREF(address);
    if (start == (size_t)-1 && PyErr_Occurred()) return -1;
    size_t offset = (uintptr_t)tensor->view.data + (uintptr_t)tensor->extent.low - start;
    if (!span || (offset <= size && span <= size - offset)) return 0;
    raise_error(HOOK_INVALID_TENSOR_ERROR,
                "the tensor spans %zu bytes from %p, but its storage now has %zu bytes at %p: it "
                "was resized or moved; import a tensor that lies within it",
                span, (char *)tensor->view.data + tensor->extent.low, size, (void *)start);
    return -1;
}
