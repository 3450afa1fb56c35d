/* Memory whose strides count bytes, as in NumPy and the buffer protocol, to a Tensor. */
#include "../core.h"

KnownType known_type(PyObject *stolen_dtype) {
    KnownType known = {0};
    ElementType type;
    if (stolen_dtype && stolen_dtype != Py_None && convert_element_type(stolen_dtype, &type)) {
        known.code = type.dtype.code;
        known.bits = type.dtype.bits;
        known.flags = type.padded ? TENSOR_PADDED : 0;
        while (8 << known.shift < dlb_element_bits(type.dtype, known.flags)) known.shift++;
    }
    Py_XDECREF(stolen_dtype);
    return known;
}

Tensor *tensor_from_byte_strided(ByteStrided memory, KnownType type, PyObject *owner) {
    Tensor *tensor = allocate_tensor(memory.ndim);
    if (!tensor) return NULL;
    Py_ssize_t remainders = 0;
    DLTensor *view = &tensor->view;
    for (int axis = 0; axis < memory.ndim; axis++) {
        Py_ssize_t stride = memory.strides[axis];
        view->shape[axis] = memory.shape[axis];
        view->strides[axis] = Py_ARITHMETIC_RIGHT_SHIFT(Py_ssize_t, stride, type.shift);
        remainders |= stride;
    }
    if (remainders & ((1 << type.shift) - 1)) {
        Py_DECREF(tensor);
        return NULL;
    }
    view->data = memory.data;
    view->device = (DLDevice){kDLCPU, 0};
    view->dtype = (DLDataType){type.code, type.bits, 1};
    view->byte_offset = 0;
    set_owner(tensor, owner);
    return validate_tensor(tensor, type.flags | (memory.read_only ? TENSOR_READ_ONLY : 0));
}

/* A view of our own keeps the object from being closed or resized, and leaves the caller free to
 * release a memoryview that it passed. */
PyObject *exported_buffer(PyObject *object) {
    PyObject *view = PyObject_CheckBuffer(object) ? PyMemoryView_FromObject(object) : NULL;
    if (view || !PyErr_Occurred()) return view;
    if (PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear();
    } else if (PyErr_ExceptionMatches(PyExc_ValueError) ||
               PyErr_ExceptionMatches(PyExc_BufferError)) {
        PyObject *cause = take_exception();
        raise_error(HOOK_BRIDGE_ERROR, "%.100s has no buffer to give: %S", Py_TYPE(object)->tp_name,
                    cause);
        Py_DECREF(cause);
    }
    return NULL;
}

ByteStrided memory_of_memoryview(PyObject *view) {
    const Py_buffer *buffer = PyMemoryView_GET_BUFFER(view);
    return (ByteStrided){buffer->buf,     buffer->ndim,     buffer->shape,
                         buffer->strides, buffer->itemsize, buffer->readonly};
}

/* What Python made of each short format: its characters, then a KnownType in the low half. */
#define FORMAT_SLOTS 256
static _Atomic uint64_t known_formats[FORMAT_SLOTS];

static KnownType type_of_format(PyObject *view) {
    const char *format = PyMemoryView_GET_BUFFER(view)->format;
    uint32_t letters = 0;
    for (int at = 0; format[at]; at++) {
        if (at == sizeof letters) return (KnownType){0};
        letters = letters << 8 | (uint8_t)format[at];
    }
    _Atomic uint64_t *slot = &known_formats[letters * 2654435761u >> 24];
    uint64_t entry = atomic_load(slot);
    if (entry >> 32 == letters) return (KnownType){(uint32_t)entry};
    KnownType known = known_type(call_hook(HOOK_DTYPE_OF_BUFFER, "(O)", view));
    if (known.word) atomic_store(slot, (uint64_t)letters << 32 | known.word);
    return known;
}

Tensor *tensor_from_memoryview(PyObject *view) {
    if (PyMemoryView_GET_BUFFER(view)->suboffsets) return NULL;
    KnownType type = type_of_format(view);
    ByteStrided memory = memory_of_memoryview(view);
    if (!type.word || 1 << type.shift != memory.itemsize) return NULL;
    return tensor_from_byte_strided(memory, type, view);
}
