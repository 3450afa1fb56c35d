/* A Target: the one test of what a framework can share, and the hand-over itself. */
#include "conversion.h"

static int parse_alignments(PyObject *pairs, uint32_t *alignments) {
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(pairs); at++) {
        ElementType type;
        unsigned int alignment;
        if (!PyArg_Parse(PyTuple_GET_ITEM(pairs, at), "(O&I)", convert_element_type, &type,
                         &alignment)) {
            return -1;
        }
        if (type.dtype.lanes == 1) alignments[dtype_slot(type.dtype, type.padded)] = alignment;
    }
    return 0;
}

static PyObject *target_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"dtypes", "layouts",     "alignment", "ranks", "delivery", "legacy",
                               "table",  "frozen_type", "check",     "wrap",  NULL};
    PyObject *dtypes, *table;
    Target *target = new_record(type, args, kwargs);
    if (!target) return NULL;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "O!iI(ii)ipOO&O&O", keywords, &PyTuple_Type, &dtypes, &target->layouts,
            &target->alignment, &target->min_rank, &target->max_rank, &target->delivery,
            &target->legacy, &table, convert_optional, &target->frozen_type, convert_optional,
            &target->check, &target->wrap) ||
        parse_alignments(dtypes, target->alignments) < 0) {
        Py_DECREF(target);
        return NULL;
    }
    target->table = table_in(table);
    if (target->table && !target->table->managed_tensor_to_py_object_no_sync) target->table = NULL;
    return (PyObject *)target;
}

static bool takes_layout(int layouts, const Tensor *tensor) {
    dlb_layout layout = layout_of(tensor);
    switch (layouts) {
        case LAYOUTS_NON_NEGATIVE:
            return tensor->extent.low == 0;
        case LAYOUTS_GAPLESS:
            return tensor->extent.low == 0 && tensor->extent.high <= tensor->extent.nbytes;
        case LAYOUTS_DENSE:
            return dlb_is_dense(layout);
        case LAYOUTS_CONTIGUOUS:
            return dlb_matches(layout, DLB_ORDER_C);
        default:
            return true;
    }
}

static uint32_t listed_alignment(const Target *target, const Tensor *tensor) {
    return target->alignments[dtype_slot(tensor->view.dtype, tensor->flags & TENSOR_PADDED)];
}

uint64_t target_alignment(const Target *target, const Tensor *tensor) {
    uint64_t needed = Py_MAX(listed_alignment(target, tensor), target->alignment);
    /* One misaligned load on a GPU spoils the whole context. */
    uint64_t natural = is_on_host(tensor) || is_opaque(tensor) ? 1 : tensor->view.dtype.bits / 8;
    return Py_MAX(needed, natural);
}

unsigned target_mismatches(const Target *target, const Tensor *tensor) {
    const DLTensor *view = &tensor->view;
    unsigned found = 0;
    if (target->delivery == DELIVER_BARE_CAPSULE) return 0; /* it holds any valid tensor */
    if (!listed_alignment(target, tensor)) found |= MISMATCH_DTYPE;
    if (view->ndim < target->min_rank || view->ndim > target->max_rank) found |= MISMATCH_RANK;
    if (!takes_layout(target->layouts, tensor)) found |= MISMATCH_LAYOUT;
    if (!dlb_is_aligned(view, target_alignment(target, tensor))) found |= MISMATCH_ALIGNMENT;
    return found;
}

/* With no mismatch, a stride that the framework cannot take is one that is never used. */
static bool must_replace(const Target *target, const Tensor *tensor, int32_t axis) {
    int64_t stride = tensor->view.strides[axis], bytes;
    return (stride < 0 && target->layouts != LAYOUTS_ANY) ||
           dlb_multiply_overflows_(stride, (element_bits(tensor) + 7) / 8, &bytes) ||
           (target->layouts == LAYOUTS_CONTIGUOUS && tensor->extent.size == 0);
}

/* The same memory, described so that the framework takes it without complaint or copy. */
Tensor *fit_to_target(const Target *target, Tensor *tensor) {
    if (target->delivery >= DELIVER_NDARRAY) return (Tensor *)Py_NewRef(tensor);
    int32_t ndim = tensor->view.ndim;
    DLDevice device = tensor->view.device;
    bool relabel = is_on_host(tensor) && (device.device_type != kDLCPU || device.device_id != 0);
    /* Strides that are all small and positive, as nearly all are, need no closer look. */
    uint64_t all_bits = 0;
    for (int32_t axis = 0; axis < ndim; axis++) all_bits |= (uint64_t)tensor->view.strides[axis];
    bool restride = all_bits >> 40 || tensor->extent.size == 0;
    if (!relabel && !restride) return (Tensor *)Py_NewRef(tensor);
    Tensor *view = view_of(tensor);
    if (!view) return NULL;
    if (relabel) view->view.device = (DLDevice){kDLCPU, 0};
    int64_t row_major[DLB_MAX_NDIM];
    dlb_canonical_strides(ndim, view->view.shape, NULL, row_major);
    for (int32_t axis = 0; axis < ndim; axis++) {
        if (must_replace(target, tensor, axis)) view->view.strides[axis] = row_major[axis];
    }
    return view;
}

int check_for_target(const Target *target, Tensor *fitted) {
    if (target->delivery == DELIVER_NDARRAY && !numpy_dtype_of(fitted)) return -1;
    if (!target->check) return 0;
    PyObject *passed = PyObject_CallOneArg(target->check, (PyObject *)fitted);
    Py_XDECREF(passed);
    return passed ? 0 : -1;
}

/* DLPack does not say who owns the export if this fails, and a leak beats a double free. The
 * mismatches rule out every failure but lack of memory. */
static PyObject *hand_to_table(const DLPackExchangeAPI *table, Tensor *tensor) {
    void *result = NULL;
    Export *export = new_export(tensor, false, forwarded_flags(tensor));
    if (!export || table->managed_tensor_to_py_object_no_sync(&export->versioned, &result)) {
        return NULL;
    }
    return result;
}

/* A legacy consumer that asked a read-only Tensor for its capsule would be given a copy. */
static PyObject *producer_for(const Target *target, Tensor *tensor) {
    if (check_has_memory(tensor) < 0) return NULL;
    if (!target->legacy || !(tensor->flags & TENSOR_READ_ONLY)) return Py_NewRef(tensor);
    Tensor *view = view_of(tensor);
    if (view) view->flags &= ~(uint32_t)TENSOR_READ_ONLY;
    return (PyObject *)view;
}

PyObject *hand_to_target(const Target *target, Tensor *fitted) {
    uint32_t flags = forwarded_flags(fitted);
    if (target->delivery == DELIVER_NDARRAY) return ndarray_from_tensor(fitted);
    if (target->delivery == DELIVER_BARE_CAPSULE) {
        return new_capsule(fitted, target->legacy, flags | (fitted->flags & TENSOR_IS_COPY));
    }
    if (target->table && is_on_host(fitted)) return hand_to_table(target->table, fitted);
    PyObject *given = target->delivery == DELIVER_CAPSULE
                          ? new_capsule(fitted, target->legacy, flags)
                          : producer_for(target, fitted);
    if (!given) return NULL;
    PyObject *result = PyObject_CallOneArg(target->wrap, given);
    Py_DECREF(given);
    return result;
}

static PyObject *takes(PyObject *self, PyObject *args) {
    Tensor *tensor;
    if (!PyArg_ParseTuple(args, "O!", &TensorType, &tensor)) return NULL;
    return PyBool_FromLong(!target_mismatches((Target *)self, tensor));
}

static PyObject *deliver(PyObject *self, PyObject *args) {
    Tensor *tensor;
    if (!PyArg_ParseTuple(args, "O!", &TensorType, &tensor)) return NULL;
    Tensor *fitted = fit_to_target((Target *)self, tensor);
    PyObject *result = fitted ? hand_to_target((Target *)self, fitted) : NULL;
    Py_XDECREF(fitted);
    return result;
}

static PyMethodDef methods[] = {
    {"takes", takes, METH_VARARGS, NULL},
    {"deliver", deliver, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject TargetType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Target",
    .tp_basicsize = sizeof(Target),
    .tp_flags = RECORD_FLAGS,
    .tp_new = target_new,
    .tp_dealloc = dealloc_record,
    .tp_traverse = traverse_record,
    .tp_methods = methods,
};
