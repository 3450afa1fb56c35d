/* A Contract: a Spec's dlb_contract, which the headers check, and its named extents. */
#include "conversion.h"

static int parse_axes(Contract *contract, PyObject *shape, PyObject *dim_order, PyObject *strides) {
    dlb_contract *terms = &contract->terms;
    if (shape != Py_None) {
        if (parse_dims(shape, "shape", &contract->shape) < 0) return -1;
        terms->shape = contract->shape.values;
    }
    if (strides != Py_None) {
        if (parse_dims(strides, "strides", &contract->strides) < 0) return -1;
        terms->strides = contract->strides.values;
    }
    if (dim_order != Py_None) {
        if (parse_dim_order(dim_order, terms->ndim, contract->dim_order) < 0) return -1;
        terms->dim_order = contract->dim_order;
    }
    return 0;
}

static int parse_dtypes(Contract *contract, PyObject *dtypes) {
    Py_ssize_t count = PyTuple_GET_SIZE(dtypes);
    if (!(contract->dtypes = PyMem_New(dlb_element_type, (size_t)count))) {
        PyErr_NoMemory();
        return -1;
    }
    for (Py_ssize_t at = 0; at < count; at++) {
        if (!convert_element_type(PyTuple_GET_ITEM(dtypes, at), &contract->dtypes[at])) return -1;
    }
    contract->terms.dtypes = contract->dtypes;
    contract->terms.dtype_count = (int32_t)count;
    return 0;
}

/* _model/contract.py has checked that the fields agree with each other. */
static int parse_contract(Contract *contract, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {
        "order", "ndim",     "shape",      "dim_order",    "strides",           "dtypes", "device",
        "align", "writable", "named_axes", "names_repeat", "naturally_aligned", NULL};
    dlb_contract *terms = &contract->terms;
    PyObject *shape, *dim_order, *strides, *dtypes;
    int order, ndim, writable, naturally_aligned;
    unsigned long long align;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "iiOOOO!O&KpO!pp", keywords, &order, &ndim, &shape, &dim_order, &strides,
            &PyTuple_Type, &dtypes, convert_device, &terms->device, &align, &writable,
            &PyTuple_Type, &contract->named_axes, &contract->names_repeat, &naturally_aligned) ||
        parse_dtypes(contract, dtypes) < 0) {
        return -1;
    }
    terms->order = (dlb_order)order;
    terms->ndim = ndim;
    terms->align = align;
    terms->writable = writable;
    terms->naturally_aligned = naturally_aligned;
    return parse_axes(contract, shape, dim_order, strides);
}

static PyObject *contract_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Contract *contract = new_record(type, args, kwargs);
    if (contract && parse_contract(contract, args, kwargs) < 0) Py_CLEAR(contract);
    return (PyObject *)contract;
}

static void contract_dealloc(PyObject *self) {
    PyMem_Free(((Contract *)self)->dtypes);
    dealloc_record(self);
}

unsigned contract_mismatches(const Contract *contract, const Tensor *tensor) {
    dlb_breach mismatch = dlb_find_breach(&tensor->view, tensor->flags, &contract->terms);
    if (!mismatch) return 0;
    return mismatch < DLB_BREACH_STRIDES ? MISMATCH_CONTRACT : MISMATCH_CONTRACT_LAYOUT;
}

/* The headers say what is wrong. A caller in Python is also told what to do. */
static const char *fix_for(dlb_breach mismatch) {
    switch (mismatch) {
        case DLB_BREACH_DTYPE:
            return "; a contract never casts, so cast it first";
        case DLB_BREACH_READ_ONLY:
            return "; pass a writable tensor (those of JAX, TensorFlow and MLX are read-only)";
        default:
            return "";
    }
}

dlb_status report_mismatch(const Contract *contract, const Tensor *tensor, dlb_error *error) {
    dlb_breach found = dlb_find_breach(&tensor->view, tensor->flags, &contract->terms);
    dlb_status status =
        dlb_report_breach_(&tensor->view, tensor->flags, &contract->terms, found, error);
    const char *fix = fix_for(found);
    if (status && strlen(error->message) + strlen(fix) < sizeof error->message) {
        strcat(error->message, fix);
    }
    return status;
}

/* The strides that the contract asks for, or false if it asks for none. A stride that it leaves
 * open is the tensor's own. The tensor's rank meets the contract. */
bool required_strides(const Contract *contract, const Tensor *tensor, int64_t *strides) {
    const dlb_contract *terms = &contract->terms;
    int32_t ndim = tensor->view.ndim, named[DLB_MAX_NDIM];
    if (terms->strides) {
        const int64_t *given = dlb_spell_out_(terms, terms->strides, ndim, DLB_ANY_STRIDE, strides);
        for (int32_t axis = 0; axis < ndim; axis++) {
            bool is_open = given[axis] == DLB_ANY_STRIDE;
            strides[axis] = is_open ? tensor->view.strides[axis] : given[axis];
        }
        return true;
    }
    if (!terms->dim_order && !dlb_named_dim_order(terms->order, ndim, named)) return false;
    dlb_canonical_strides(ndim, tensor->view.shape, terms->dim_order ? terms->dim_order : named,
                          strides);
    return true;
}

/* For a row-major meta tensor. The strides of an order are dense, so its span stays as it is. */
bool lay_out_in_order(const Contract *contract, Tensor *meta) {
    int64_t strides[DLB_MAX_NDIM];
    if (!required_strides(contract, meta, strides)) return false;
    memcpy(meta->view.strides, strides, (size_t)meta->view.ndim * sizeof *strides);
    return true;
}

/* A complying tensor can differ from the required strides only where they are never used. */
Tensor *fit_to_contract(const Contract *contract, Tensor *tensor) {
    int64_t strides[DLB_MAX_NDIM];
    size_t size = (size_t)tensor->view.ndim * sizeof *strides;
    bool uses_all = true;
    for (int32_t axis = 0; axis < tensor->view.ndim; axis++)
        uses_all &= tensor->view.shape[axis] > 1;
    if (uses_all || !required_strides(contract, tensor, strides) ||
        !memcmp(strides, tensor->view.strides, size)) {
        return (Tensor *)Py_NewRef(tensor);
    }
    Tensor *view = view_of(tensor);
    if (view) memcpy(view->view.strides, strides, size);
    return view;
}

/* Adds the named extents of the tuple `shape` to the dict `extents`, which they must agree with.
 * An extent may be a symbol, or None if it is unknown. The rank meets the contract. */
static int bind_names_of_shape(const Contract *contract, PyObject *shape, PyObject *extents) {
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(contract->named_axes); at++) {
        PyObject *pair = PyTuple_GET_ITEM(contract->named_axes, at);
        PyObject *name = PyTuple_GET_ITEM(pair, 1);
        Py_ssize_t axis = PyLong_AsSsize_t(PyTuple_GET_ITEM(pair, 0));
        if (axis < 0) axis += PyTuple_GET_SIZE(shape);
        PyObject *found = PyTuple_GetItem(shape, axis);
        if (found == Py_None) continue;
        PyObject *bound = found ? PyDict_SetDefault(extents, name, found) : NULL;
        int agrees = bound ? PyObject_RichCompareBool(bound, found, Py_EQ) : -1;
        if (!agrees) {
            raise_error(HOOK_LAYOUT_ERROR,
                        "found %S=%S on axis %zd of shape %S, needed %S=%S as before", name, found,
                        axis, shape, name, bound);
        }
        if (agrees <= 0) return -1;
    }
    return 0;
}

int bind_names(const Contract *contract, const Tensor *tensor, PyObject *extents) {
    if (!PyTuple_GET_SIZE(contract->named_axes)) return 0;
    PyObject *shape = tuple_of_dims(tensor->view.ndim, tensor->view.shape);
    int result = shape ? bind_names_of_shape(contract, shape, extents) : -1;
    Py_XDECREF(shape);
    return result;
}

static PyObject *contract_bind_names(PyObject *self, PyObject *args) {
    PyObject *shape, *extents;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &shape, &PyDict_Type, &extents) ||
        bind_names_of_shape((Contract *)self, shape, extents) < 0) {
        return NULL;
    }
    Py_RETURN_NONE;
}

/* The error for the first requirement that the tensor fails, or None. */
static PyObject *mismatch(PyObject *self, PyObject *args) {
    Tensor *tensor;
    dlb_error error;
    if (!PyArg_ParseTuple(args, "O!", &TensorType, &tensor)) return NULL;
    dlb_status status = report_mismatch((Contract *)self, tensor, &error);
    if (!status) Py_RETURN_NONE;
    return call_hook(error_for(status), "(s)", error.message);
}

static PyMethodDef methods[] = {
    {"bind_names", contract_bind_names, METH_VARARGS, NULL},
    {"mismatch", mismatch, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject ContractType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Contract",
    .tp_basicsize = sizeof(Contract),
    .tp_flags = RECORD_FLAGS | Py_TPFLAGS_BASETYPE,
    .tp_new = contract_new,
    .tp_dealloc = contract_dealloc,
    .tp_traverse = traverse_record,
    .tp_methods = methods,
};
