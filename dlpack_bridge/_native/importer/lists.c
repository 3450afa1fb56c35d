/* Lists of numbers and of tensors. Whatever is unusual, or is to be refused, is left to Python. */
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

static int check_parts(PyObject *parts) {
    bool is_valid = PyTuple_Check(parts);
    for (Py_ssize_t at = 0; is_valid && at < PyTuple_GET_SIZE(parts); at++) {
        is_valid = Py_IS_TYPE(PyTuple_GET_ITEM(parts, at), &TensorType);
    }
    if (!is_valid) PyErr_SetString(PyExc_TypeError, "expected a tuple of Tensors");
    return is_valid ? 0 : -1;
}

static bool can_be_copied(const Tensor *destination, const Tensor *source) {
    return !(source->flags & TENSOR_NO_MEMORY) && !find_difference(destination, source);
}

/* The parts, less each one that is in host memory with the shape and dtype of the one before. */
static PyObject *unlike_parts(PyObject *Py_UNUSED(module), PyObject *parts) {
    PyObject *unlike = check_parts(parts) < 0 ? NULL : PyList_New(0);
    for (Py_ssize_t at = 0; unlike && at < PyTuple_GET_SIZE(parts); at++) {
        PyObject *part = PyTuple_GET_ITEM(parts, at);
        if (at && can_be_copied((Tensor *)PyTuple_GET_ITEM(parts, at - 1), (Tensor *)part)) {
            continue;
        }
        if (PyList_Append(unlike, part) < 0) Py_CLEAR(unlike);
    }
    return unlike;
}

/* Whether they are row-major pieces of one run of host memory, which nothing can move. */
static PyObject *lie_end_to_end(PyObject *Py_UNUSED(module), PyObject *parts) {
    if (check_parts(parts) < 0) return NULL;
    const Tensor *before = NULL;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(parts); at++) {
        const Tensor *part = (Tensor *)PyTuple_GET_ITEM(parts, at);
        if ((part->flags & (TENSOR_NO_MEMORY | TENSOR_IS_COPY)) || part->storage ||
            part->view.device.device_type != kDLCPU || part->view.dtype.bits < 8 ||
            !dlb_matches(layout_of(part), DLB_ORDER_C)) {
            Py_RETURN_FALSE;
        }
        if (before && (!dlb_dtype_equal(before->view.dtype, part->view.dtype) ||
                       (uintptr_t)host_address(before) + (uintptr_t)before->extent.nbytes !=
                           (uintptr_t)host_address(part))) {
            Py_RETURN_FALSE;
        }
        before = part;
    }
    return PyBool_FromLong(before != NULL);
}

static int fill_room(Filler *filler, const Tensor *part) {
    const Tensor *room = filler->room;
    if (can_be_copied(room, part)) return overwrite(room, part) < 0 ? -1 : 1;
    if (!filler->may_cast || (part->flags & TENSOR_NO_MEMORY) || !is_on_host(part) ||
        !can_cast(part->view.dtype, room->view.dtype)) {
        return 0;
    }
    const struct dlb_cast_rule *rule =
        cast_rule(part->view.dtype, room->view.dtype, filler->is_exact);
    if (!rule || check_storage(part) < 0) return -1;
    PyObject *refusal = find_hook(HOOK_DTYPE_ERROR);
    if (refusal && cast_values(rule, room, part) == 0) return 1;
    if (!refusal || !PyErr_ExceptionMatches(refusal)) return -1;
    PyErr_Clear(); /* Python judges it again, and knows the index in the whole tensor */
    filler->may_cast = false;
    return 0;
}

int fill_next(Filler *filler, const Tensor *part) {
    const Tensor *whole = filler->whole;
    if (part->extent.size > whole->extent.size - filler->start) {
        PyErr_Format(PyExc_ValueError, "%R has no room for %R", whole, part);
        return -1;
    }
    if (!filler->room || !same_shape(&filler->room->view, &part->view)) {
        DLTensor room = whole->view;
        room.ndim = part->view.ndim;
        room.shape = part->view.shape;
        room.strides = NULL;
        Py_XSETREF(filler->room, tensor_from_descriptor(&room, whole->flags & TENSOR_PADDED));
        if (!filler->room) return -1;
    }
    if (!part->extent.size && !(part->flags & TENSOR_NO_MEMORY)) return 1;
    filler->room->view.data =
        (char *)host_address(whole) + filler->start * (element_bits(whole) / 8);
    filler->start += part->extent.size;
    return fill_room(filler, part);
}

/* fill_parts(result, parts, is_exact): gives each part that the engine could not copy, with its
 * start. With `is_exact`, those include any that has an integer which a float might round. */
static PyObject *fill_parts(PyObject *Py_UNUSED(module), PyObject *args) {
    Filler filler = {.may_cast = true};
    PyObject *parts;
    if (!PyArg_ParseTuple(args, "O!Op", &TensorType, &filler.whole, &parts, &filler.is_exact) ||
        check_parts(parts) < 0 || check_readable(filler.whole) < 0) {
        return NULL;
    }
    const Tensor *whole = filler.whole;
    if (!is_on_host(whole) || element_bits(whole) % 8 || (whole->flags & TENSOR_READ_ONLY) ||
        (whole->extent.size && (!dlb_is_dense(layout_of(whole)) || whole->extent.low))) {
        return PyErr_Format(PyExc_ValueError, "%R cannot be filled", whole);
    }
    PyObject *others = PyList_New(0);
    for (Py_ssize_t at = 0; others && at < PyTuple_GET_SIZE(parts); at++) {
        PyObject *part = PyTuple_GET_ITEM(parts, at);
        long long start = filler.start;
        int is_filled = fill_next(&filler, (Tensor *)part);
        if (is_filled > 0) continue;
        PyObject *other = is_filled < 0 ? NULL : Py_BuildValue("(OL)", part, start);
        if (!other || PyList_Append(others, other) < 0) Py_CLEAR(others);
        Py_XDECREF(other);
    }
    Py_XDECREF(filler.room);
    return others;
}

PyMethodDef list_functions[] = {
    {"fill_parts", fill_parts, METH_VARARGS, NULL},
    {"lie_end_to_end", lie_end_to_end, METH_O, NULL},
    {"read_numbers", read_numbers, METH_O, NULL},
    {"unlike_parts", unlike_parts, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
