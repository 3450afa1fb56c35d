/* Lists of numbers. Whatever is unusual, or is to be refused, is left to Python. */
#include "../copy/copy.h"

/* A small list can repeat its rows into a huge tensor, which must not be made before a call needs
 * it. So only this many items are read from rows that something else also refers to. */
#define SHARED_ITEM_LIMIT (1 << 20)
#define EXACT_IN_DOUBLES ((long long)1 << 53)

enum { HAS_BOOL = 1, HAS_INT = 2, HAS_LONG_INT = 4, HAS_FLOAT = 8 };

typedef struct {
    unsigned kinds;
    char *next; /* where a number goes, or NULL in the pass that only finds the kinds */
} Output;

typedef struct {
    int32_t ndim;
    int64_t shape[DLB_MAX_NDIM];
    int64_t shared_items;
    Output output;
} Walk;

/* A subclass may give other items than it holds. */
static bool is_row(PyObject *object) {
    return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

/* No Python code runs during a walk, so only another thread could change a list under it. */
static PyObject *held_still(PyObject *row) {
#ifdef Py_GIL_DISABLED
    return PySequence_Tuple(row);
#else
    return Py_NewRef(row);
#endif
}

static bool may_repeat(PyObject *row) {
#ifdef Py_GIL_DISABLED
    (void)row;
    return true; /* a count of references proves nothing there */
#else
    return Py_REFCNT(row) > 1;
#endif
}

static inline bool visit_number(Output *output, PyObject *number) {
    long long whole = 0;
    unsigned kind = HAS_FLOAT;
    if (PyLong_CheckExact(number)) {
        int overflow;
        whole = PyLong_AsLongLongAndOverflow(number, &overflow);
        if (overflow) return false;
        kind = whole > -EXACT_IN_DOUBLES && whole < EXACT_IN_DOUBLES ? HAS_INT : HAS_LONG_INT;
    } else if (PyBool_Check(number)) {
        whole = number == Py_True;
        kind = HAS_BOOL;
    } else if (!PyFloat_CheckExact(number)) {
        return false;
    }
    if (!output->next) {
        output->kinds |= kind;
    } else if (!(output->kinds & kind)) {
        return false;
    } else if (output->kinds == HAS_BOOL) {
        *output->next++ = (char)whole;
    } else if (output->kinds & HAS_FLOAT) {
        double value = kind == HAS_FLOAT ? PyFloat_AS_DOUBLE(number) : (double)whole;
        memcpy(output->next, &value, sizeof value);
        output->next += sizeof value;
    } else {
        memcpy(output->next, &whole, sizeof whole);
        output->next += sizeof whole;
    }
    return true;
}

/* False if `object` does not have the shape from `axis` on, or holds anything unusual. */
static bool visit(Walk *walk, PyObject *object, int32_t axis, bool is_shared) {
    if (axis == walk->ndim) return visit_number(&walk->output, object);
    PyObject *row = is_row(object) ? held_still(object) : NULL;
    if (!row) return false;
    Py_ssize_t length = PySequence_Fast_GET_SIZE(row);
    PyObject **items = PySequence_Fast_ITEMS(row);
    if (is_shared) walk->shared_items += length;
    bool is_plain = length == walk->shape[axis] && walk->shared_items <= SHARED_ITEM_LIMIT;
    if (axis + 1 == walk->ndim) {
        Output local = walk->output; /* a copy can stay in registers */
        for (Py_ssize_t at = 0; is_plain && at < length; at++) {
            is_plain = visit_number(&local, items[at]);
        }
        walk->output = local;
    } else {
        for (Py_ssize_t at = 0; is_plain && at < length; at++) {
            is_plain = visit(walk, items[at], axis + 1, is_shared || may_repeat(items[at]));
        }
    }
    Py_DECREF(row);
    return is_plain;
}

/* The shape along the first items. */
static bool find_shape(Walk *walk, PyObject *object) {
    if (!is_row(object)) return true;
    PyObject *row = walk->ndim < DLB_MAX_NDIM ? held_still(object) : NULL;
    if (!row) return false;
    Py_ssize_t length = PySequence_Fast_GET_SIZE(row);
    walk->shape[walk->ndim++] = length;
    bool is_found = length > 0 && find_shape(walk, PySequence_Fast_GET_ITEM(row, 0));
    Py_DECREF(row);
    return is_found;
}

Tensor *new_host_tensor(dlb_layout layout, ElementType type) {
    Tensor *tensor = meta_on_host(layout, type);
    if (tensor && give_memory(tensor, 0) < 0) Py_CLEAR(tensor);
    return tensor;
}

/* For a bool, int or float, or nested lists and tuples of them: the values as NumPy would hold
 * them, provided that each is surely exact. */
Tensor *tensor_from_numbers(PyObject *source, bool *is_mixed) {
    Walk walk = {0};
    if (!find_shape(&walk, source) || !visit(&walk, source, 0, false)) return NULL;
    unsigned kinds = walk.output.kinds;
    if ((kinds & HAS_FLOAT) && (kinds & HAS_LONG_INT)) return NULL;
    ElementType type = {{kinds & HAS_FLOAT ? kDLFloat : kDLInt, 64, 1}, false};
    if (kinds == HAS_BOOL) type.dtype = (DLDataType){kDLBool, 8, 1};
    Tensor *tensor = new_host_tensor((dlb_layout){walk.ndim, walk.shape, NULL}, type);
    if (!tensor) return NULL;
    walk.output.next = tensor->view.data;
    walk.shared_items = 0;
    if (!visit(&walk, source, 0, false)) Py_CLEAR(tensor);
    *is_mixed = (kinds & HAS_FLOAT) && kinds != HAS_FLOAT;
    return tensor;
}

static PyObject *read_numbers(PyObject *Py_UNUSED(module), PyObject *source) {
    bool is_mixed;
    Tensor *tensor = tensor_from_numbers(source, &is_mixed);
    if (!tensor) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return Py_BuildValue("(NO)", tensor, is_mixed ? Py_True : Py_False);
}

PyMethodDef list_functions[] = {
    {"read_numbers", read_numbers, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
