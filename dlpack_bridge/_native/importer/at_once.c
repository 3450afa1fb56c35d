/* Sources that can only be copied, and whose copy costs less than a plan for it. The importer makes
 * that copy at once, and it then goes the way of any other tensor.
 *
 * Nothing is refused here. NULL with no exception leaves the source to its reader in Python. */
#include "at_once.h"

/* The call may yet be refused, so this bounds the work that is then lost. */
#define MOST_BYTES (256 * 1024)

/* What `terms_at_once` says of a call. */
typedef struct {
    int widest;       /* 0 if no copy may be made, or on error */
    ElementType type; /* it has no bits unless the call casts */
} Terms;

static PyObject *ask_for_terms(const void *reqs) {
    Terms terms = {0};
    PyObject *dtype, *answer = call_hook(HOOK_TERMS_AT_ONCE, "(O)", reqs);
    bool is_parsed = answer && PyArg_ParseTuple(answer, "iO", &terms.widest, &dtype) &&
                     (dtype == Py_None || convert_element_type(dtype, &terms.type));
    Py_XDECREF(answer);
    return is_parsed ? PyBytes_FromStringAndSize((char *)&terms, sizeof terms) : NULL;
}

static Terms terms_of(const Requirements *reqs) {
    Terms terms = {0};
    if (reqs->stays_own) return terms;
    PyObject *answer = recall_words(HOOK_TERMS_AT_ONCE, &reqs->serial, 1, ask_for_terms, reqs);
    if (answer) memcpy(&terms, PyBytes_AS_STRING(answer), sizeof terms);
    Py_XDECREF(answer);
    return terms;
}

static bool read_bound(PyObject *range, Name name, int64_t *value) {
    int overflow = 1;
    PyObject *number = PyObject_GetAttr(range, names[name]);
    if (number) *value = PyLong_AsLongLongAndOverflow(number, &overflow);
    Py_XDECREF(number);
    return !overflow;
}

static Tensor *copy_range(PyObject *range) {
    int64_t start = 0, stop = 0, step = 0;
    if (!read_bound(range, NAME_start, &start) || !read_bound(range, NAME_stop, &stop) ||
        !read_bound(range, NAME_step, &step)) {
        return NULL;
    }
    int64_t length = PyObject_Size(range);
    if (length < 0) PyErr_Clear(); /* it overflows */
    if (length <= 0 || length > MOST_BYTES / 8) return NULL;
    ElementType type = {{kDLInt, 64, 1}, false};
    Tensor *copy = new_host_tensor((dlb_layout){1, &length, NULL}, type);
    if (!copy) return NULL;
    /* Unsigned, as the number after the last may not fit. */
    uint64_t *values = copy->view.data, next = (uint64_t)start, count = (uint64_t)length;
    for (uint64_t at = 0; at < count; at++, next += (uint64_t)step) values[at] = next;
    return copy;
}

/* Only for a kind of item that Python can import again, at no cost and with the same outcome. */
static Tensor *import_item(PyObject *item, Requirements *reqs) {
    DispatchEntry *entry = dispatch_entry(item);
    bool is_plain =
        entry && (entry->is_ndarray || entry->is_read_in_c || Py_IS_TYPE(item, &TensorType));
    Tensor *part = is_plain ? import_part(entry, item, reqs) : NULL;
    Py_XDECREF(entry);
    return part;
}

/* The room for `count` tensors like `part`. */
static Tensor *allocate_stack(const Tensor *part, Py_ssize_t count, Terms terms) {
    const DLTensor *view = &part->view;
    DLDataType dtype = terms.type.dtype.bits ? terms.type.dtype : view->dtype;
    if (!part->extent.size || view->ndim == DLB_MAX_NDIM || dtype.lanes > 1 || dtype.bits < 8 ||
        dtype.bits > terms.widest || part->extent.size > MOST_BYTES / count / (dtype.bits / 8)) {
        return NULL;
    }
    int64_t shape[DLB_MAX_NDIM] = {count};
    memcpy(shape + 1, view->shape, (size_t)view->ndim * sizeof *shape);
    return new_host_tensor((dlb_layout){view->ndim + 1, shape, NULL}, (ElementType){dtype, false});
}

static bool is_item_of(const Tensor *stack, const Tensor *part) {
    const DLTensor item = {.ndim = stack->view.ndim - 1, .shape = stack->view.shape + 1};
    return same_shape(&item, &part->view);
}

/* For a list of tensors that are all in host memory, with one shape and, unless the
 * call casts, one dtype. */
static Tensor *copy_tensors(PyObject *list, Requirements *reqs, Terms terms) {
    PyObject *items = PySequence_Tuple(list); /* an import may run code that changes the list */
    Py_ssize_t count = items ? PyTuple_GET_SIZE(items) : 0, at = 0;
    Filler filler = {.may_cast = terms.type.dtype.bits != 0};
    for (; at < count; at++) {
        Tensor *part = import_item(PyTuple_GET_ITEM(items, at), reqs);
        if (part && at == 0) filler.whole = allocate_stack(part, count, terms);
        bool is_copied =
            part && filler.whole && is_item_of(filler.whole, part) && fill_next(&filler, part) > 0;
        Py_XDECREF(part);
        if (!is_copied) break;
    }
    if (at < count) Py_CLEAR(filler.whole);
    Py_XDECREF(items);
    return filler.whole;
}

/* A short table is copied by its own library, if its reader finds the result right. */
static Tensor *copy_table(const DispatchEntry *entry, PyObject *table, Terms terms) {
    PyObject *matrix = PyObject_CallFunction(entry->copy_at_once, "Oi", table, terms.widest);
    Tensor *copy = matrix && is_ndarray(matrix) ? tensor_from_ndarray(matrix) : NULL;
    Py_XDECREF(matrix);
    if (copy && (copy->flags & TENSOR_READ_ONLY)) Py_CLEAR(copy); /* then it is no copy */
    if (copy) copy->flags |= TENSOR_IS_COPY;
    return copy;
}

Tensor *copy_at_once(const DispatchEntry *entry, PyObject *source, Requirements *reqs) {
    bool is_list = PyList_CheckExact(source) || PyTuple_CheckExact(source), is_mixed;
    bool is_number =
        PyFloat_CheckExact(source) || PyLong_CheckExact(source) || PyBool_Check(source);
    bool is_builtin = is_list || is_number || PyRange_Check(source);
    if (!is_builtin && !is_ndarray(source) && !entry->copy_at_once) return NULL;
    Terms terms = terms_of(reqs);
    if (!terms.widest) return NULL;
    Tensor *copy = NULL;
    if (entry->copy_at_once) {
        copy = copy_table(entry, source, terms);
    } else if (is_ndarray(source)) {
        copy = copy_odd_ndarray(source, MOST_BYTES);
    } else if (terms.widest >= 64) {
        copy = PyRange_Check(source) ? copy_range(source) : tensor_from_numbers(source, &is_mixed);
    }
    if (!copy && is_list && !PyErr_Occurred()) copy = copy_tensors(source, reqs, terms);
    if (!copy && PyErr_Occurred() && failed_ordinarily()) PyErr_Clear(); /* the reader words it */
    if (!copy || !is_tracking()) return copy;
    return expect_type(call_hook(HOOK_NOTE_AT_ONCE, "(NO)", copy, source), &TensorType);
}

/* import_part(reqs, x) */
static PyObject *import_for_python(PyObject *Py_UNUSED(module), PyObject *const *args,
                                   Py_ssize_t nargs) {
    if (nargs != 2 || !is_instance(args[0], &RequirementsType)) {
        return PyErr_Format(PyExc_TypeError, "import_part needs requirements and a source");
    }
    const Tensor *given = Py_IS_TYPE(args[1], &TensorType) ? (Tensor *)args[1] : NULL;
    if (given && is_deferred(given)) return Py_NewRef(args[1]);
    DispatchEntry *entry = dispatch_entry(args[1]);
    Tensor *part = entry ? import_part(entry, args[1], (Requirements *)args[0]) : NULL;
    Py_XDECREF(entry);
    return (PyObject *)part;
}

PyMethodDef part_functions[] = {
    {"import_part", DLB_METHOD(import_for_python), METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
