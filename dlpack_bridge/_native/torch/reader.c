/* The importer's questions about a PyTorch tensor, put to the functions that its libraries export.
 *
 * No rule is here. Each question stands in for one that _adapters/torch/reader.py names, and passes
 * on to that one whatever it cannot answer. A C++ exception would kill the process, so a function
 * that can throw is called only once that is ruled out. Those of the C shim catch their own. */
#include "torch.h"

#include "../importer/importer.h"

/* An at::Tensor is one pointer, to the words of a TensorImpl. Functions take it by address. */
typedef void **const *Handle;
typedef int32_t (*Shim)(Handle tensor, void *answer); /* 0 on success */

#define SCALAR_TYPES 64
#define TORCH_CPU 0
#define TORCH_CUDA 1

/* Written once, before any dispatch entry to a PyTorch tensor exists. */
static struct {
    PyTypeObject *type;
    Py_ssize_t handle;           /* a word of the Python object */
    Py_ssize_t storage, version; /* words of the TensorImpl */
    Py_ssize_t size, object;     /* words of the StorageImpl; 0 if it owns no object */
    union {
        uintptr_t addresses[13]; /* in the order of `_EXPORTS` in reader.py */
        struct {
            const char *vtable;
            bool (*requires_grad)(void **impl);
            bool (*is_neg)(Handle), (*is_conj)(Handle), (*is_inference)(Handle);
            void (*bump_version)(Handle);
            void *const *(*tracing_state)(void);
            Shim dim, sizes, strides, dtype, device_type, data;
        };
    };
    DLDataType dtypes[SCALAR_TYPES]; /* those that it exports as they are; no bits for any other */
} torch;

/* NULL for anything but a tensor. */
static Handle handle_of(PyObject *x) {
    PyTypeObject *type = Py_TYPE(x);
    while (type != torch.type && (type = type->tp_base)) continue;
    Handle handle = type ? (Handle)x + torch.handle : NULL;
    return handle && *handle ? handle : NULL;
}

/* Sparse, nested, quantized and transformed tensors have a subclass of TensorImpl. */
static void **plain_storage_of(Handle handle) {
    if (!handle || (*handle)[0] != torch.vtable + 2 * sizeof(void *)) return NULL;
    void **storage = (*handle)[torch.storage];
    return storage && bytes_of(storage) ? storage : NULL;
}

bool has_plain_memory(PyObject *x) {
    return plain_storage_of(handle_of(x));
}

static bool find_dtype(Handle handle, DLDataType *dtype) {
    int32_t number;
    if (torch.dtype(handle, &number) || number < 0 || number >= SCALAR_TYPES) return false;
    *dtype = torch.dtypes[number];
    return dtype->bits;
}

static bool is_on_cpu(Handle handle) {
    int32_t type;
    return !torch.device_type(handle, &type) && type == TORCH_CPU;
}

bool describe_torch_tensor(PyObject *x, DLTensor *lent) {
    Handle handle = (Handle)x + torch.handle;
    int64_t ndim;
    if (!find_dtype(handle, &lent->dtype) || !is_on_cpu(handle) || torch.dim(handle, &ndim) ||
        ndim > DLB_MAX_NDIM || torch.sizes(handle, &lent->shape) ||
        torch.strides(handle, &lent->strides) || torch.data(handle, &lent->data)) {
        return false;
    }
    lent->ndim = (int32_t)ndim;
    lent->device = (DLDevice){kDLCPU, 0};
    lent->byte_offset = 0;
    return true;
}

bool find_torch_bytes(PyObject *storage, size_t *start, size_t *size) {
    void **words = torch.type ? words_of_storage(storage) : NULL;
    if (!words || !has_known_bytes(words)) return false;
    *start = (uintptr_t)bytes_of(words);
    *size = (uintptr_t)words[torch.size];
    return *size <= PY_SSIZE_T_MAX; /* a symbolic size is a tagged pointer */
}

/* The questions. The `self` of each is the Python question that it stands in for. */

static Py_NO_INLINE PyObject *ask_in_python(PyObject *question, PyObject *x) {
    Getter getter;
    convert_getter(question, &getter);
    return ask(&getter, x);
}

static PyObject *truth(bool answer) {
    return Py_NewRef(answer ? Py_True : Py_False);
}

static PyObject *requires_grad(PyObject *otherwise, PyObject *x) {
    Handle handle = handle_of(x);
    return handle ? truth(torch.requires_grad(*handle)) : ask_in_python(otherwise, x);
}

static PyObject *is_neg(PyObject *otherwise, PyObject *x) {
    Handle handle = handle_of(x);
    return handle ? truth(torch.is_neg(handle)) : ask_in_python(otherwise, x);
}

static PyObject *is_conj(PyObject *otherwise, PyObject *x) {
    Handle handle = handle_of(x);
    return handle ? truth(torch.is_conj(handle)) : ask_in_python(otherwise, x);
}

static PyObject *is_cpu(PyObject *otherwise, PyObject *x) {
    Handle handle = handle_of(x);
    return plain_storage_of(handle) ? truth(is_on_cpu(handle)) : ask_in_python(otherwise, x);
}

/* For a fault of PyTorch's own export, which a tensor that we describe does not go through. */
static PyObject *is_misexported(PyObject *otherwise, PyObject *x) {
    DLDataType dtype;
    Handle handle = handle_of(x);
    bool is_described = plain_storage_of(handle) && find_dtype(handle, &dtype) && is_on_cpu(handle);
    return is_described ? truth(false) : ask_in_python(otherwise, x);
}

static bool is_on_cpu_or_cuda(Handle handle) {
    int32_t type;
    return !torch.device_type(handle, &type) && (type == TORCH_CPU || type == TORCH_CUDA);
}

/* A tensor that has memory there has no state but its gradient, unless something is recording. */
static PyObject *has_state(PyObject *otherwise, PyObject *x) {
    Handle handle = handle_of(x);
    if (!plain_storage_of(handle) || !is_on_cpu_or_cuda(handle)) return ask_in_python(otherwise, x);
    if (torch.requires_grad(*handle)) return truth(true);
    DispatchEntry *entry = dispatch_entry(x);
    int is_tracing = entry ? may_be_tracing(entry) : -1;
    Py_XDECREF(entry);
    return is_tracing < 0 ? NULL : is_tracing ? ask_in_python(otherwise, x) : truth(false);
}

/* Python is asked for a storage that has no Python object yet, as making one can throw. */
static PyObject *storage(PyObject *otherwise, PyObject *x) {
    void **words = torch.object ? plain_storage_of(handle_of(x)) : NULL;
    PyObject *object = words ? words[torch.object] : NULL;
    return object ? Py_NewRef(object) : ask_in_python(otherwise, x);
}

/* An inference tensor has no counter, and gets none when its `data` is replaced by an ordinary
 * tensor. Raising the version of such a one would throw. */
static PyObject *increment_version(PyObject *otherwise, PyObject *x) {
    Handle handle = handle_of(x);
    if (!plain_storage_of(handle)) return ask_in_python(otherwise, x);
    if (torch.is_inference(handle)) Py_RETURN_NONE;
    if (!(*handle)[torch.version]) return ask_in_python(otherwise, x);
    torch.bump_version(handle);
    Py_RETURN_NONE;
}

static PyObject *is_jit_tracing(PyObject *Py_UNUSED(otherwise), PyObject *Py_UNUSED(nothing)) {
    return truth(*torch.tracing_state());
}

#define QUESTION(name) {#name, name, METH_O, NULL}
static PyMethodDef questions[] = {
    QUESTION(requires_grad),
    QUESTION(is_neg),
    QUESTION(is_conj),
    QUESTION(is_cpu),
    QUESTION(is_misexported),
    QUESTION(has_state),
    QUESTION(storage),
    QUESTION(increment_version),
    {"is_jit_tracing", is_jit_tracing, METH_NOARGS, NULL},
};

/* torch_question(name, otherwise) */
static PyObject *torch_question(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    PyObject *otherwise;
    if (!PyArg_ParseTuple(args, "sO", &name, &otherwise)) return NULL;
    for (size_t at = 0; torch.type && at < Py_ARRAY_LENGTH(questions); at++) {
        if (!strcmp(name, questions[at].ml_name)) return PyCFunction_New(&questions[at], otherwise);
    }
    return PyErr_Format(PyExc_LookupError, "PyTorch cannot be asked %s from C", name);
}

/* For the self-test: what the importer would be lent, as a Tensor that holds `x`. Or None. */
static PyObject *read_torch_tensor(PyObject *Py_UNUSED(module), PyObject *x) {
    DLTensor lent;
    if (!has_plain_memory(x) || !describe_torch_tensor(x, &lent)) Py_RETURN_NONE;
    Tensor *tensor = tensor_from_descriptor(&lent, 0);
    if (tensor) set_owner(tensor, x);
    return (PyObject *)tensor;
}

static int learn_dtype(PyObject *pair) {
    PyObject *sample;
    ElementType type;
    int32_t number;
    if (!PyArg_Parse(pair, "(OO&)", &sample, convert_element_type, &type)) return -1;
    if (has_plain_memory(sample) && !torch.dtype(handle_of(sample), &number) && number >= 0 &&
        number < SCALAR_TYPES) {
        torch.dtypes[number] = type.dtype;
    }
    return 0;
}

/* describe_torch(type, words, addresses, pairs of a tensor and its dtype), or with no arguments to
 * forget all that. */
static PyObject *describe_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *type, *addresses, *samples;
    torch.type = NULL;
    if (!PyTuple_GET_SIZE(args)) Py_RETURN_NONE;
    if (!PyArg_ParseTuple(args, "O!(nnnnn)O!O!", &PyType_Type, &type, &torch.handle, &torch.storage,
                          &torch.version, &torch.size, &torch.object, &PyTuple_Type, &addresses,
                          &PyTuple_Type, &samples)) {
        return NULL;
    }
    for (Py_ssize_t at = 0; at < (Py_ssize_t)Py_ARRAY_LENGTH(torch.addresses); at++) {
        PyObject *address = PyTuple_GetItem(addresses, at);
        if (address) torch.addresses[at] = PyLong_AsSize_t(address);
        if (PyErr_Occurred()) return NULL;
    }
    torch.type = (PyTypeObject *)Py_NewRef(type);
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(samples); at++) {
        if (learn_dtype(PyTuple_GET_ITEM(samples, at)) < 0) return NULL;
    }
    Py_RETURN_NONE;
}

PyMethodDef torch_reader_functions[] = {
    {"describe_torch", describe_torch, METH_VARARGS, NULL},
    {"torch_question", torch_question, METH_VARARGS, NULL},
    {"read_torch_tensor", read_torch_tensor, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
