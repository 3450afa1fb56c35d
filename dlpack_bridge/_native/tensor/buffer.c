/* The buffer protocol for host tensors. */
#include "../core.h"

/* An empty tensor may have NULL data, which Python's and NumPy's views take to mean "none". */
void *host_address(const Tensor *tensor) {
    static _Alignas(64) char nothing[1];
    return tensor->view.data ? tensor->view.data : nothing;
}

/* Validation bounds every stride that is used, so one that overflows as bytes can be replaced. */
void exported_byte_strides(const Tensor *tensor, Py_ssize_t *out) {
    const int64_t *strides = exported_strides(tensor);
    int64_t itemsize = element_bits(tensor) / 8, bytes;
    for (int32_t axis = 0; axis < tensor->view.ndim; axis++) {
        bool fits =
            !dlb_multiply_overflows_(strides[axis], itemsize, &bytes) && bytes == (Py_ssize_t)bytes;
        out[axis] = (Py_ssize_t)(fits ? bytes : itemsize);
    }
}

static const char *format_of(DLDataType dtype) {
    static const struct {
        DLDataType dtype;
        const char *format;
    } formats[] = {
        {{kDLBool, 8, 1}, "?"},
        {{kDLInt, 8, 1}, "b"},
        {{kDLInt, 16, 1}, "h"},
        {{kDLInt, 32, 1}, "i"},
        {{kDLInt, 64, 1}, sizeof(long) == 8 ? "l" : "q"},
        {{kDLUInt, 8, 1}, "B"},
        {{kDLUInt, 16, 1}, "H"},
        {{kDLUInt, 32, 1}, "I"},
        {{kDLUInt, 64, 1}, sizeof(long) == 8 ? "L" : "Q"},
        {{kDLFloat, 16, 1}, "e"},
        {{kDLFloat, 32, 1}, "f"},
        {{kDLFloat, 64, 1}, "d"},
        {{kDLComplex, 64, 1}, "Zf"},
        {{kDLComplex, 128, 1}, "Zd"},
    };
    for (size_t at = 0; at < sizeof formats / sizeof *formats; at++) {
        if (dlb_dtype_equal(formats[at].dtype, dtype)) return formats[at].format;
    }
    return NULL;
}

static bool asks_for(int options, int feature) {
    return (options & feature) == feature;
}

/* The contiguity that the request needs and the tensor lacks, or NULL. */
static const char *missing_contiguity(const Tensor *tensor, int options) {
    bool c = dlb_matches(layout_of(tensor), DLB_ORDER_C);
    bool f = dlb_matches(layout_of(tensor), DLB_ORDER_F);
    if (!c && (!asks_for(options, PyBUF_STRIDES) || asks_for(options, PyBUF_C_CONTIGUOUS))) {
        return "C";
    }
    if (!f && asks_for(options, PyBUF_F_CONTIGUOUS)) return "F";
    return !c && !f && asks_for(options, PyBUF_ANY_CONTIGUOUS) ? "C" : NULL;
}

static int check_request(const Tensor *tensor, int options) {
    char name[DLB_DTYPE_NAME_SIZE];
    const char *order = missing_contiguity(tensor, options);
    if (!is_on_host(tensor)) {
        raise_error(HOOK_DEVICE_ERROR,
                    "a buffer needs host memory, but the tensor is on %s:%d; copy it with "
                    "from_dlpack(tensor, device=\"cpu\")",
                    dlb_device_info_of(tensor->view.device.device_type)->name,
                    tensor->view.device.device_id);
    } else if (asks_for(options, PyBUF_WRITABLE) && (tensor->flags & TENSOR_READ_ONLY)) {
        raise_error(HOOK_READ_ONLY_ERROR,
                    "a writable buffer was asked of a read-only tensor; pass copy=True on import");
    } else if (element_bits(tensor) % 8 != 0 ||
               (asks_for(options, PyBUF_FORMAT) && !format_of(tensor->view.dtype))) {
        raise_error(HOOK_DTYPE_ERROR,
                    "the buffer protocol has no format for %s; use convert(tensor, \"numpy\")",
                    dlb_dtype_name(tensor->view.dtype, name));
    } else if (order) {
        raise_error(
            HOOK_LAYOUT_ERROR,
            "a contiguous buffer was asked of a strided tensor; use require(tensor, \"%s\")",
            order);
    } else {
        return 0;
    }
    return -1;
}

static int get_buffer(PyObject *self, Py_buffer *buffer, int options) {
    Tensor *tensor = (Tensor *)self;
    int32_t ndim = tensor->view.ndim;
    buffer->obj = NULL;
    if (check_readable(tensor) < 0 || check_request(tensor, options) < 0 ||
        hold_bytes(tensor, HOLD_OR_FREEZE) < 0) {
        return -1;
    }
    Py_ssize_t *dims = PyMem_New(Py_ssize_t, 2 * (size_t)ndim);
    if (!dims) {
        PyErr_NoMemory();
        return -1;
    }
    for (int32_t axis = 0; axis < ndim; axis++) dims[axis] = (Py_ssize_t)tensor->view.shape[axis];
    exported_byte_strides(tensor, dims + ndim);
    bool shaped = asks_for(options, PyBUF_ND);
    *buffer = (Py_buffer){
        .buf = host_address(tensor),
        .obj = Py_NewRef(self),
        .len = (Py_ssize_t)tensor->extent.nbytes,
        .itemsize = (Py_ssize_t)(element_bits(tensor) / 8),
        .readonly = (tensor->flags & TENSOR_READ_ONLY) != 0,
        .ndim = shaped ? ndim : 1,
        .format = asks_for(options, PyBUF_FORMAT) ? (char *)format_of(tensor->view.dtype) : NULL,
        .shape = shaped && ndim ? dims : NULL,
        .strides = asks_for(options, PyBUF_STRIDES) && ndim ? dims + ndim : NULL,
        .internal = dims,
    };
    return 0;
}

static void release_buffer(PyObject *Py_UNUSED(self), Py_buffer *buffer) {
    PyMem_Free(buffer->internal);
}

PyBufferProcs tensor_buffer_procs = {get_buffer, release_buffer};
