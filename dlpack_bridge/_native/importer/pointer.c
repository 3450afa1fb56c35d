/* from_pointer, and holding a tensor within memory whose size is known. */
#include "../conversion/conversion.h"

typedef struct {
    uintptr_t start;
    uint64_t nbytes;
    bool read_only;
} Block;

static int check_within(const Tensor *tensor, Block block, const char *holder) {
    uint64_t first = (uintptr_t)tensor->view.data + tensor->view.byte_offset - block.start;
    int64_t low = (int64_t)(first + (uint64_t)tensor->extent.low);
    int64_t high = (int64_t)(first + (uint64_t)tensor->extent.high);
    if (low == high || (low >= 0 && high > low && (uint64_t)high <= block.nbytes)) return 0;
    raise_error(HOOK_INVALID_TENSOR_ERROR,
                "shape, strides and offset reach bytes %lld to %lld, but %s is %llu",
                (long long)low, (long long)high, holder, (unsigned long long)block.nbytes);
    return -1;
}

/* From its lowest byte to its highest, whatever its layout. */
static Block block_of(ByteStrided memory) {
    Block block = {(uintptr_t)memory.data, (uint64_t)memory.itemsize, memory.read_only};
    for (int axis = 0; axis < memory.ndim; axis++) {
        if (memory.shape[axis] == 0) return (Block){0};
        uint64_t reach = dlb_magnitude_(memory.strides[axis]) * (uint64_t)(memory.shape[axis] - 1);
        block.nbytes += reach;
        if (memory.strides[axis] < 0) block.start -= (uintptr_t)reach;
    }
    return block;
}

/* What to hold for `owner`, and the host memory that it is known to have. NumPy offers no buffer
 * for some dtypes, and nor does a Tensor. */
static PyObject *hold_owner(PyObject *owner, Block *block) {
    if (is_ndarray(owner)) {
        *block = block_of(memory_of_ndarray(owner));
    } else if (Py_IS_TYPE(owner, &TensorType)) {
        const Tensor *tensor = (Tensor *)owner;
        if (check_readable(tensor) < 0) return NULL;
        if (is_on_host(tensor)) {
            *block = (Block){(uintptr_t)tensor->view.data + (uintptr_t)tensor->extent.low,
                             (uint64_t)(tensor->extent.high - tensor->extent.low),
                             tensor->flags & TENSOR_READ_ONLY};
        }
    } else {
        PyObject *view = exported_buffer(owner);
        if (!view) return PyErr_Occurred() ? NULL : Py_NewRef(owner);
        if (!PyMemoryView_GET_BUFFER(view)->suboffsets) {
            *block = block_of(memory_of_memoryview(view));
        }
        PyObject *both = PyTuple_Pack(2, owner, view);
        Py_DECREF(view);
        return both;
    }
    return Py_NewRef(owner);
}

/* A PyTorch tensor does not keep its bytes where they are, so its storage is watched. */
static int watch_owner(Tensor *tensor, PyObject *owner) {
    if (Py_IS_TYPE(owner, &TensorType)) {
        tensor->storage = ((Tensor *)owner)->storage;
        if (check_storage(tensor) == 0) return 0;
        PyErr_Clear(); /* the address is not the owner's */
        tensor->storage = NULL;
        return 0;
    }
    DispatchEntry *entry = dispatch_entry(owner);
    if (!entry) return -1;
    PyObject *storage = entry->storage.object ? ask(&entry->storage, owner) : NULL;
    PyErr_Clear(); /* it need not have one */
    if (storage && lies_within(tensor, entry, storage)) {
        also_keep(tensor, Py_NewRef(storage));
        watch_storage(tensor, entry, storage);
    }
    Py_XDECREF(storage);
    Py_DECREF(entry);
    return 0;
}

static int apply_owner(Tensor *tensor, uintptr_t address, PyObject *owner) {
    Block block = {0};
    PyObject *held = hold_owner(owner, &block);
    if (!held) return -1;
    set_owner(tensor, held);
    Py_DECREF(held);
    if (!is_ndarray(owner) && watch_owner(tensor, owner) < 0) return -1;
    if (!is_on_host(tensor) || address - block.start >= block.nbytes) return 0;
    if (block.read_only) tensor->flags |= TENSOR_READ_ONLY;
    return check_within(tensor, block, "the owner's size");
}

static int parse_nbytes(PyObject *object, uint64_t *nbytes) {
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (PyErr_Occurred()) return -1;
    *nbytes = overflow > 0 ? UINT64_MAX : (uint64_t)value;
    if (overflow > 0 || value >= 0) return 0;
    PyErr_Format(PyExc_ValueError, "nbytes is %S; it cannot be negative", object);
    return -1;
}

/* Python parses the dtype and the device, into an answer of six integers. */
static int parse_type_and_device(PyObject *const *both, ElementType *type, DLDevice *device) {
    long fields[6];
    PyObject *answer = expect_type(recall(HOOK_FROM_POINTER, both, 2, NULL), &PyTuple_Type);
    if (!answer) return -1;
    for (int at = 0; at < 6; at++) fields[at] = PyLong_AsLong(PyTuple_GET_ITEM(answer, at));
    Py_DECREF(answer);
    *type = (ElementType){{(uint8_t)fields[0], (uint8_t)fields[1], (uint16_t)fields[2]}, fields[3]};
    *device = (DLDevice){(DLDeviceType)fields[4], (int32_t)fields[5]};
    return 0;
}

PyDoc_STRVAR(
    from_pointer_doc,
    "from_pointer(address, shape, dtype, *, strides=None, byte_offset=0, device='cpu', owner=None, "
    "readonly=False, nbytes=None)\n--\n\n"
    "Describe the memory at `address` as a validated `Tensor`.\n\n"
    "Parameters\n----------\n"
    "address, shape, dtype, strides, byte_offset, device, readonly\n"
    "    The tensor's fields. `strides` count elements, and default to row-major.\n"
    "owner\n"
    "    Is kept alive. If it is a buffer it stays exported, and if it holds `address` its\n"
    "    size and read-only flag apply too.\n"
    "nbytes\n"
    "    Every element must lie within this many bytes of `address`.\n\n"
    "Examples\n--------\n"
    ">>> values = numpy.arange(4)\n"
    ">>> from_pointer(values.ctypes.data, (2,), values.dtype, strides=(2,), "
    "owner=values).tolist()\n"
    "[0, 2]");

static PyObject *from_pointer(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs,
                              PyObject *kwnames) {
    static const Signature signature = {
        "from_pointer",
        3,
        9,
        {NAME_address, NAME_shape, NAME_dtype, NAME_device, NAME_owner, NAME_strides,
         NAME_byte_offset, NAME_readonly, NAME_nbytes}};
    enum { ADDRESS, SHAPE, DTYPE, DEVICE, OWNER, STRIDES, BYTE_OFFSET, IS_READ_ONLY, NBYTES };
    PyObject *values[] = {NULL,    NULL, NULL,     names[NAME_cpu], Py_None,
                          Py_None, NULL, Py_False, Py_None};
    ElementType type;
    DLDevice device;
    uint64_t address, nbytes = 0;
    int read_only;
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0 ||
        (values[NBYTES] != Py_None && parse_nbytes(values[NBYTES], &nbytes) < 0) ||
        parse_type_and_device(values + DTYPE, &type, &device) < 0 ||
        (read_only = PyObject_IsTrue(values[IS_READ_ONLY])) < 0) {
        return NULL;
    }
    PyObject *fields[] = {values[ADDRESS], values[BYTE_OFFSET], values[SHAPE], values[STRIDES]};
    Tensor *tensor = tensor_from_fields(fields, type, device, &address);
    if (!tensor) return NULL;
    if (read_only) tensor->flags |= TENSOR_READ_ONLY;
    if ((values[NBYTES] != Py_None &&
         check_within(tensor, (Block){(uintptr_t)address, nbytes, false}, "nbytes") < 0) ||
        (values[OWNER] != Py_None && apply_owner(tensor, (uintptr_t)address, values[OWNER]) < 0)) {
        Py_DECREF(tensor);
        return NULL;
    }
    return with_no_stream(tensor);
}

PyObject *with_no_stream(Tensor *tensor) {
    if (!tensor || is_on_host(tensor)) return (PyObject *)tensor;
    return call_hook(HOOK_POINTER_ARRIVED, "(N)", tensor);
}

static PyObject *check_bounds(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *tensor;
    unsigned long long start, nbytes;
    const char *holder;
    if (!PyArg_ParseTuple(args, "O!KKs", &TensorType, &tensor, &start, &nbytes, &holder) ||
        check_within(tensor, (Block){(uintptr_t)start, nbytes, false}, holder) < 0) {
        return NULL;
    }
    Py_RETURN_NONE;
}

PyMethodDef pointer_functions[] = {
    {"from_pointer", DLB_METHOD(from_pointer), METH_FASTCALL | METH_KEYWORDS, from_pointer_doc},
    {"check_bounds", check_bounds, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
