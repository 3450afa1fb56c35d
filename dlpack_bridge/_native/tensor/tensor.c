/* The Tensor type as Python sees it. */
#include "../core.h"

#define GETTER(name, expression)                                            \
    static PyObject *get_##name(PyObject *self, void *Py_UNUSED(closure)) { \
        const Tensor *tensor = (Tensor *)self;                              \
        return expression;                                                  \
    }

static bool strides_describe_storage(const Tensor *tensor, uint32_t asserted) {
    return !is_opaque(tensor) || (tensor->flags & asserted);
}

/* Python's readers ask for it several times in a call, so each dtype of one lane is kept. */
PyObject *dtype_object(DLDataType dtype, bool padded) {
    static _Atomic(PyObject *) known[DTYPE_SLOTS];
    bool is_kept = dtype.lanes == 1 && dlb_dtype_is_valid(dtype); /* a kernel may name any */
    _Atomic(PyObject *) *slot = &known[is_kept ? dtype_slot(dtype, padded) : 0];
    PyObject *found = is_kept ? atomic_load(slot) : NULL;
    if (found) return Py_NewRef(found);
    found = call_hook(HOOK_DTYPE, "(iiiO)", dtype.code, dtype.bits, dtype.lanes,
                      padded ? Py_True : Py_False);
    if (found && is_kept) atomic_store(slot, Py_NewRef(found));
    return found;
}

GETTER(shape, tuple_of_dims(tensor->view.ndim, tensor->view.shape))
GETTER(strides, tuple_of_dims(tensor->view.ndim, tensor->view.strides))
GETTER(ndim, PyLong_FromLong(tensor->view.ndim))
GETTER(size, PyLong_FromLongLong(tensor->extent.size))
GETTER(nbytes, PyLong_FromLongLong(tensor->extent.nbytes))
GETTER(dtype, dtype_object(tensor->view.dtype, tensor->flags &TENSOR_PADDED))
GETTER(device, call_hook(HOOK_DEVICE, "(ii)", (int)tensor->view.device.device_type,
                         tensor->view.device.device_id))
GETTER(data_ptr, PyLong_FromVoidPtr(tensor->view.data))
GETTER(byte_offset, PyLong_FromUnsignedLongLong(tensor->view.byte_offset))
GETTER(readonly, PyBool_FromLong(tensor->flags &TENSOR_READ_ONLY))
GETTER(is_copy, PyBool_FromLong(tensor->flags &TENSOR_IS_COPY))
GETTER(is_opaque, PyBool_FromLong(is_opaque(tensor)))
GETTER(is_non_overlapping,
       PyBool_FromLong(strides_describe_storage(tensor, TENSOR_ASSERTED_NON_OVERLAPPING) &&
                       dlb_is_non_overlapping(layout_of(tensor))))
GETTER(is_dense, PyBool_FromLong(strides_describe_storage(tensor, TENSOR_ASSERTED_DENSE) &&
                                 dlb_is_dense(layout_of(tensor))))
GETTER(layout, call_hook(HOOK_LAYOUT, "(NN)", tuple_of_dims(tensor->view.ndim, tensor->view.shape),
                         tuple_of_dims(tensor->view.ndim, tensor->view.strides)))
GETTER(cuda_array_interface, call_hook(HOOK_CUDA_ARRAY_INTERFACE, "(O)", tensor))
GETTER(flags, PyLong_FromUnsignedLong(tensor->flags))
GETTER(span, Py_BuildValue("(LL)", (long long)tensor->extent.low, (long long)tensor->extent.high))
GETTER(on_host, PyBool_FromLong(is_on_host(tensor)))
GETTER(is_row_major, PyBool_FromLong(dlb_matches(layout_of(tensor), DLB_ORDER_C)))
GETTER(context, Py_NewRef(tensor->context ? tensor->context : Py_None))

static PyObject *get_byte_strides(PyObject *self, void *Py_UNUSED(closure)) {
    const Tensor *tensor = (Tensor *)self;
    Py_ssize_t bytes[DLB_MAX_NDIM];
    int64_t strides[DLB_MAX_NDIM];
    exported_byte_strides(tensor, bytes);
    for (int32_t axis = 0; axis < tensor->view.ndim; axis++) strides[axis] = bytes[axis];
    return tuple_of_dims(tensor->view.ndim, strides);
}

static PyGetSetDef attributes[] = {
    {"shape", get_shape, NULL, "The extent of each axis.", NULL},
    {"strides", get_strides, NULL, "The step along each axis, in elements.", NULL},
    {"ndim", get_ndim, NULL, "The number of axes.", NULL},
    {"size", get_size, NULL, "The number of elements.", NULL},
    {"nbytes", get_nbytes, NULL, "The bytes that `size` elements occupy.", NULL},
    {"dtype", get_dtype, NULL, "The element type, a `DType`.", NULL},
    {"device", get_device, NULL, "Where the memory is, a `Device`.", NULL},
    {"data_ptr", get_data_ptr, NULL, "The first element's address, or an opaque handle.", NULL},
    {"byte_offset", get_byte_offset, NULL, "The offset into an opaque handle; else 0.", NULL},
    {"readonly", get_readonly, NULL, "Whether the memory must not be written.", NULL},
    {"is_copy", get_is_copy, NULL, "Whether this import made or was given a private copy.", NULL},
    {"is_opaque", get_is_opaque, NULL, "Whether `data_ptr` is a handle, not an address.", NULL},
    {"is_non_overlapping", get_is_non_overlapping, NULL,
     "Whether it is proven that no two indices name one element.", NULL},
    {"is_dense", get_is_dense, NULL, "Whether it is a permutation of a contiguous layout.", NULL},
    {"is_non_overlapping_and_dense", get_is_dense, NULL, "PyTorch's name for `is_dense`.", NULL},
    {"layout", get_layout, NULL, "The shape and strides as a `Layout`.", NULL},
    {"__cuda_array_interface__", get_cuda_array_interface, NULL,
     "Version 3 of the CUDA Array Interface, on CUDA only.", NULL},
    {"_flags", get_flags, NULL, NULL, NULL},
    {"_span", get_span, NULL, NULL, NULL},
    {"_on_host", get_on_host, NULL, NULL, NULL},
    {"_is_row_major", get_is_row_major, NULL, NULL, NULL},
    {"_context", get_context, NULL, NULL, NULL},
    {"_byte_strides", get_byte_strides, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

static PyObject *dlpack_device(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    DLDevice device = ((Tensor *)self)->view.device;
    return tuple_of_dims(2, (int64_t[]){device.device_type, device.device_id});
}

static PyObject *as_array(PyObject *self, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"dtype", "copy", NULL};
    PyObject *dtype = Py_None, *copy = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|OO", keywords, &dtype, &copy)) return NULL;
    return call_hook(HOOK_ARRAY, "(OOO)", self, dtype, copy);
}

static PyObject *reduce(PyObject *self, PyObject *protocol) {
    return call_hook(HOOK_REDUCE, "(OO)", self, protocol);
}

static PyObject *deep_copy(PyObject *self, PyObject *Py_UNUSED(memo)) {
    return call_hook(HOOK_DEEP_COPY, "(O)", self);
}

static PyObject *repr(PyObject *self) {
    return call_hook(HOOK_REPR, "(O)", self);
}

static PyObject *item(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return call_hook(HOOK_ITEM, "(O)", self);
}

static PyObject *to_list(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return call_hook(HOOK_TO_LIST, "(O)", self);
}

static PyObject *to_numpy(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return call_hook(HOOK_ARRAY, "(OOO)", self, Py_None, Py_None);
}

static PyObject *to_complex(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return call_hook(HOOK_AS_NUMBER, "(OO)", self, &PyComplex_Type);
}

static PyObject *to_int(PyObject *self) {
    return call_hook(HOOK_AS_NUMBER, "(OO)", self, &PyLong_Type);
}

static PyObject *to_float(PyObject *self) {
    return call_hook(HOOK_AS_NUMBER, "(OO)", self, &PyFloat_Type);
}

static int truth(PyObject *self) {
    PyObject *answer = call_hook(HOOK_AS_NUMBER, "(OO)", self, &PyBool_Type);
    Py_XDECREF(answer);
    return answer ? answer == Py_True : -1;
}

static PyObject *compare(PyObject *self, PyObject *other, int operation) {
    if (other == Py_None || Py_IS_TYPE(other, &TensorType)) Py_RETURN_NOTIMPLEMENTED;
    return call_hook(HOOK_COMPARE, "(OOi)", self, other, operation);
}

static Py_hash_t hash(PyObject *self) {
    return PyBaseObject_Type.tp_hash(self);
}

static Py_ssize_t length(PyObject *self) {
    const DLTensor *view = &((Tensor *)self)->view;
    if (view->ndim) return (Py_ssize_t)view->shape[0];
    PyErr_SetString(PyExc_TypeError, "a 0-d tensor has no len()");
    return -1;
}

static PyNumberMethods as_number = {.nb_bool = truth, .nb_int = to_int, .nb_float = to_float};
static PyMappingMethods as_sized = {.mp_length = length};

static PyMethodDef methods[] = {
    {"item", item, METH_NOARGS,
     "item($self, /)\n--\n\nThe value of the only element, as a Python number."},
    {"tolist", to_list, METH_NOARGS,
     "tolist($self, /)\n--\n\nThe values, as nested lists of Python numbers."},
    {"numpy", to_numpy, METH_NOARGS,
     "numpy($self, /)\n--\n\nA NumPy array, which shares the memory if it can."},
    {"__complex__", to_complex, METH_NOARGS, "__complex__($self, /)\n--\n\ncomplex(self)"},
    {"__dlpack__", DLB_METHOD(tensor_dlpack), METH_FASTCALL | METH_KEYWORDS,
     "__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)\n--\n\n"
     "Export a DLPack capsule. Shape (1,) leaves with strides (1,); no other stride changes."},
    {"__dlpack_device__", dlpack_device, METH_NOARGS,
     "__dlpack_device__($self, /)\n--\n\nThe device as a (type, id) pair."},
    {"__array__", DLB_METHOD(as_array), METH_VARARGS | METH_KEYWORDS,
     "__array__($self, /, dtype=None, copy=None)\n--\n\nA NumPy view of host memory."},
    {"__deepcopy__", deep_copy, METH_O,
     "__deepcopy__($self, memo, /)\n--\n\nA copy with the layout that a pickle would give."},
    {"__reduce_ex__", reduce, METH_O,
     "__reduce_ex__($self, protocol, /)\n--\n\nPickle with the layout; out of band from protocol "
     "5."},
    {NULL, NULL, 0, NULL},
};

PyTypeObject TensorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge.Tensor",
    .tp_doc =
        "An immutable, validated view of tensor memory that keeps its source alive.\n\n"
        "Get one from `from_dlpack`, `from_pointer` or `require`. It is a DLPack producer and, on\n"
        "the host, a buffer. It has no arithmetic and no indexing: `convert` it to a framework.\n\n"
        "Examples\n--------\n"
        ">>> from_dlpack(numpy.zeros((2, 3), \"int8\").T)\n"
        "Tensor(int8, shape=(3, 2), strides=(1, 3), device=cpu, column-major)",
    .tp_basicsize = sizeof(Tensor),
    .tp_itemsize = sizeof(int64_t),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = dealloc_tensor,
    .tp_traverse = traverse_tensor,
    .tp_weaklistoffset = offsetof(Tensor, weak_references),
    .tp_repr = repr,
    .tp_hash = hash,
    .tp_richcompare = compare,
    .tp_as_number = &as_number,
    .tp_as_mapping = &as_sized,
    .tp_getset = attributes,
    .tp_methods = methods,
    .tp_as_buffer = &tensor_buffer_procs,
};
