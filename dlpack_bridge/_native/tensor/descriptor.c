/* abi.dltensor: a DLTensor that cffi can point to, and that keeps its tensor alive meanwhile. */
#include "../conversion/conversion.h"

/* It has its own shape and strides, as any export has. */
typedef struct {
    PyObject_HEAD
    Export *export;
} Descriptor;

static void descriptor_dealloc(PyObject *self) {
    free_export(((Descriptor *)self)->export);
    PyObject_Free(self);
}

static int lend_bytes(PyObject *self, Py_buffer *view, int flags) {
    DLTensor *described = &((Descriptor *)self)->export->versioned.dl_tensor;
    return PyBuffer_FillInfo(view, self, described, sizeof *described, 0, flags);
}

PyTypeObject DescriptorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Descriptor",
    .tp_basicsize = sizeof(Descriptor),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = descriptor_dealloc,
    .tp_as_buffer = &(PyBufferProcs){lend_bytes, NULL},
};

static PyObject *describe(Tensor *tensor) {
    Export *export = check_storage(tensor) < 0 ? NULL : new_export(tensor, false, 0);
    Descriptor *descriptor = export ? PyObject_New(Descriptor, &DescriptorType) : NULL;
    if (descriptor) descriptor->export = export;
    if (export && !descriptor) free_export(export);
    return (PyObject *)descriptor;
}

/* Steals `descriptor`. */
static PyObject *point_to(PyObject *descriptor) {
    static _Atomic(PyObject *) known; /* it lives as long as the process */
    if (!descriptor) return NULL;
    PyObject *maker = atomic_load(&known), *pointer = NULL;
    if (!maker && (maker = call_hook(HOOK_POINTER_MAKER, "()"))) atomic_store(&known, maker);
    if (maker) {
        PyObject *args = PyTuple_Pack(2, PyTuple_GET_ITEM(maker, 1), descriptor);
        PyObject *from_buffer = PyTuple_GET_ITEM(maker, 0);
        if (args) pointer = Py_TYPE(from_buffer)->tp_call(from_buffer, args, NULL);
        Py_XDECREF(args);
    }
    Py_DECREF(descriptor);
    return pointer;
}

PyDoc_STRVAR(
    dltensor_doc,
    "dltensor(x, /, *, writable=False, stream=None)\n--\n\n"
    "Return a `DLTensor *` for `x`, which keeps the memory alive for as long as you hold it.\n\n"
    "Parameters\n----------\n"
    "x, stream\n"
    "    As in `convert`. With no stream, a device tensor is ready on the default one.\n"
    "writable\n"
    "    Say so if the function writes to it, as a `DLTensor` has no read-only flag.\n\n"
    "Examples\n--------\n"
    ">>> dltensor(numpy.zeros((2, 3))).ndim\n"
    "2");

static DLB_FLATTEN PyObject *dltensor(PyObject *Py_UNUSED(module), PyObject *const *args,
                                      Py_ssize_t nargs, PyObject *kwnames) {
    if (check_positional("dltensor", nargs, 1, 1) < 0) return NULL;
    Requirements *reqs = recall_requirements(HOOK_DLTENSOR, args + 1, 0, kwnames);
    Tensor *tensor = reqs ? (Tensor *)convert_source(reqs, args[0]) : NULL;
    if (tensor && (!is_on_host(tensor) || (tensor->flags & TENSOR_PADDED))) {
        tensor = expect_type(call_hook(HOOK_READY_FOR_DLTENSOR, "(NO)", tensor, reqs), &TensorType);
    }
    PyObject *pointer = tensor ? point_to(describe(tensor)) : NULL;
    Py_XDECREF(tensor);
    Py_XDECREF(reqs);
    return pointer;
}

PyMethodDef descriptor_functions[] = {
    {"dltensor", DLB_METHOD(dltensor), METH_FASTCALL | METH_KEYWORDS, dltensor_doc},
    {NULL, NULL, 0, NULL},
};
