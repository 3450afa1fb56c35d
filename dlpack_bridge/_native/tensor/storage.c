/* A storage that its framework can shrink, move or free while a tensor still describes it. */
#include "../conversion/conversion.h"
#include "../torch/torch.h"

static Py_NO_INLINE int ask_for_bytes(PyObject *storage, PyObject *get_address, size_t *start,
                                      size_t *size) {
    Py_ssize_t length = PyObject_Size(storage);
    Getter question;
    convert_getter(get_address, &question);
    PyObject *address = length < 0 ? NULL : ask(&question, storage);
    if (!address) return -1;
    *start = PyLong_AsSize_t(address);
    *size = (size_t)length;
    Py_DECREF(address);
    return *start == (size_t)-1 && PyErr_Occurred() ? -1 : 0;
}

static int find_bytes(PyObject *storage, PyObject *get_address, size_t *start, size_t *size) {
    if (find_torch_bytes(storage, start, size)) return 0;
    return ask_for_bytes(storage, get_address, start, size);
}

static size_t span_of(const Tensor *tensor) {
    return (size_t)(tensor->extent.high - tensor->extent.low);
}

static bool fits(const Tensor *tensor, size_t start, size_t size) {
    size_t offset = (uintptr_t)tensor->view.data + (uintptr_t)tensor->extent.low - start;
    return !span_of(tensor) || (offset <= size && span_of(tensor) <= size - offset);
}

bool lies_within(const Tensor *tensor, const DispatchEntry *entry, PyObject *storage) {
    size_t start, size;
    if (!entry->storage_address || is_opaque(tensor)) return false;
    if (find_bytes(storage, entry->storage_address, &start, &size) == 0) {
        return fits(tensor, start, size);
    }
    PyErr_Clear();
    return false;
}

void watch_storage(Tensor *tensor, const DispatchEntry *entry, PyObject *storage) {
    if (!tensor->extent.size || is_opaque(tensor)) return;
    tensor->own_storage =
        (Storage){storage, entry->storage_address, start_of_storage(storage), NULL};
    tensor->storage = &tensor->own_storage;
}

bool storage_is_long_enough(const Tensor *tensor) {
    size_t start, size;
    if (find_torch_bytes(tensor->storage->object, &start, &size)) return fits(tensor, start, size);
    Py_ssize_t length = PyObject_Size(tensor->storage->object);
    if (length < 0) PyErr_Clear(); /* the full check will say why */
    return length >= (Py_ssize_t)span_of(tensor);
}

int reject_moved_storage(void) {
    raise_error(HOOK_INVALID_TENSOR_ERROR,
                "the tensor's storage was resized or moved after its import; import it again");
    return -1;
}

int check_within_storage(const Tensor *tensor) {
    const Storage *storage = tensor->storage;
    size_t start, size;
    if (!storage->address) {
        return start_of_storage(storage->object) == storage->start ? 0 : reject_moved_storage();
    }
    if (find_bytes(storage->object, storage->address, &start, &size) < 0) return -1;
    if (fits(tensor, start, size)) return 0;
    raise_error(HOOK_INVALID_TENSOR_ERROR,
                "the tensor spans %zu bytes from %p, but its storage now has %zu bytes at %p: it "
                "was resized or moved; import a tensor that lies within it",
                span_of(tensor), (char *)tensor->view.data + tensor->extent.low, size,
                (void *)start);
    return -1;
}
