/* NumPy arrays in and out through NumPy's C API, which is several times faster than a capsule. */
#include "../core.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

/* Both directions cache Python's one dtype table. */
#define TYPE_NUMBERS (NPY_USERDEF + 128)
static _Atomic uint32_t known_types[TYPE_NUMBERS];
static _Atomic(PyObject *) descriptors[DTYPE_SLOTS];

int init_numpy(void) {
    return _import_array();
}

bool is_ndarray(PyObject *object) {
    return PyArray_Check(object);
}

bool holds_objects(PyObject *array) {
    return PyArray_ISOBJECT((PyArrayObject *)array);
}

bool is_usual_ndarray(PyObject *array) {
    return PyArray_ISBEHAVED_RO((PyArrayObject *)array);
}

static KnownType type_of(PyArray_Descr *descriptor) {
    bool cacheable = descriptor->type_num >= 0 && descriptor->type_num < TYPE_NUMBERS;
    KnownType known = {cacheable ? atomic_load(&known_types[descriptor->type_num]) : 0};
    if (known.word) return known;
    known = known_type(call_hook(HOOK_DTYPE_FROM_NUMPY, "(O)", descriptor));
    if (cacheable) atomic_store(&known_types[descriptor->type_num], known.word);
    return known;
}

ByteStrided memory_of_ndarray(PyObject *object) {
    PyArrayObject *array = (PyArrayObject *)object;
    return (ByteStrided){PyArray_DATA(array),
                         PyArray_NDIM(array),
                         (const Py_ssize_t *)PyArray_DIMS(array),
                         (const Py_ssize_t *)PyArray_STRIDES(array),
                         PyArray_ITEMSIZE(array),
                         !PyArray_ISWRITEABLE(array)};
}

Tensor *tensor_from_ndarray(PyObject *object) {
    PyArrayObject *array = (PyArrayObject *)object;
    KnownType type = type_of(PyArray_DESCR(array));
    if (!type.word || !PyArray_ISNOTSWAPPED(array)) return NULL;
    return tensor_from_byte_strided(memory_of_ndarray(object), type, object);
}

Tensor *copy_odd_ndarray(PyObject *object, Py_ssize_t most_bytes) {
    PyArrayObject *array = (PyArrayObject *)object;
    ByteStrided memory = memory_of_ndarray(object);
    Py_ssize_t nbytes = PyArray_NBYTES(array);
    if (!nbytes || nbytes > most_bytes || !PyArray_ISNUMBER(array)) return NULL;
    int64_t shape[DLB_MAX_NDIM], strides[DLB_MAX_NDIM];
    int32_t dim_order[DLB_MAX_NDIM];
    bool is_odd = PyArray_ISBYTESWAPPED(array);
    for (int axis = 0; axis < memory.ndim; axis++) {
        shape[axis] = memory.shape[axis];
        strides[axis] = memory.strides[axis];
        is_odd |= shape[axis] > 1 && strides[axis] % memory.itemsize;
    }
    KnownType known = type_of(PyArray_DESCR(array));
    if (!is_odd || !known.word) return NULL;
    dlb_layout layout = {memory.ndim, shape, strides};
    dlb_dim_order(layout, dim_order);
    dlb_canonical_strides(memory.ndim, shape, dim_order, strides);
    Tensor *copy = new_host_tensor(layout, (ElementType){{known.code, known.bits, 1}, false});
    PyObject *room = copy ? ndarray_from_tensor(copy) : NULL;
    if (!room || PyArray_CopyInto((PyArrayObject *)room, array) < 0) Py_CLEAR(copy);
    Py_XDECREF(room);
    return copy;
}

PyObject *numpy_dtype_of(Tensor *tensor) {
    int slot = dtype_slot(tensor->view.dtype, tensor->flags & TENSOR_PADDED);
    PyObject *descriptor = atomic_load(&descriptors[slot]);
    if (!descriptor) {
        descriptor = call_hook(HOOK_DTYPE_TO_NUMPY, "(N)",
                               PyObject_GetAttrString((PyObject *)tensor, "dtype"));
        if (descriptor) atomic_store(&descriptors[slot], descriptor);
    }
    return descriptor;
}

/* `tensor` is on the host, and its elements are whole bytes. */
PyObject *ndarray_from_tensor(Tensor *tensor) {
    npy_intp shape[DLB_MAX_NDIM], strides[DLB_MAX_NDIM];
    PyObject *descriptor = check_has_memory(tensor) < 0 ? NULL : numpy_dtype_of(tensor);
    if (!descriptor || hold_bytes(tensor, HOLD_OR_FREEZE) < 0) return NULL;
    for (int32_t axis = 0; axis < tensor->view.ndim; axis++) {
        shape[axis] = (npy_intp)tensor->view.shape[axis];
    }
    exported_byte_strides(tensor, strides);
    PyObject *array = PyArray_NewFromDescr(
        &PyArray_Type, (PyArray_Descr *)Py_NewRef(descriptor), tensor->view.ndim, shape, strides,
        host_address(tensor), tensor->flags & TENSOR_READ_ONLY ? 0 : NPY_ARRAY_WRITEABLE, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(tensor)) < 0) {
        Py_CLEAR(array);
    }
    return array;
}

static PyObject *to_ndarray(PyObject *Py_UNUSED(module), PyObject *object) {
    Tensor *tensor = (Tensor *)object;
    if (!Py_IS_TYPE(object, &TensorType) || !is_on_host(tensor) || element_bits(tensor) % 8) {
        return PyErr_Format(PyExc_TypeError, "expected a host Tensor of whole bytes");
    }
    return check_storage(tensor) < 0 ? NULL : ndarray_from_tensor(tensor);
}

static PyObject *address_of_ndarray(PyObject *Py_UNUSED(module), PyObject *array) {
    if (!is_ndarray(array)) return PyErr_Format(PyExc_TypeError, "expected a NumPy array");
    return PyLong_FromVoidPtr(PyArray_DATA((PyArrayObject *)array));
}

PyMethodDef numpy_functions[] = {
    {"address_of_ndarray", address_of_ndarray, METH_O, NULL},
    {"to_ndarray", to_ndarray, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
