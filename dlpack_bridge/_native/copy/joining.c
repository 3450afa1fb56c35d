/* One tensor from parts: the chunks of a column, a table's columns or a list's items. */
#include "copy.h"
#include "relayout/engine.h"

static int check_parts(PyObject *parts) {
    bool is_valid = PyTuple_Check(parts);
    for (Py_ssize_t at = 0; is_valid && at < PyTuple_GET_SIZE(parts); at++) {
        is_valid = Py_IS_TYPE(PyTuple_GET_ITEM(parts, at), &TensorType);
    }
    if (!is_valid) PyErr_SetString(PyExc_TypeError, "expected a tuple of Tensors");
    return is_valid ? 0 : -1;
}

/* The parts, less each one that is in host memory with the shape and dtype of the one before. */
static PyObject *unlike_parts(PyObject *Py_UNUSED(module), PyObject *parts) {
    PyObject *unlike = check_parts(parts) < 0 ? NULL : PyList_New(0);
    for (Py_ssize_t at = 0; unlike && at < PyTuple_GET_SIZE(parts); at++) {
        PyObject *part = PyTuple_GET_ITEM(parts, at);
        if (at && !(((Tensor *)part)->flags & TENSOR_NO_MEMORY) &&
            !find_difference((Tensor *)PyTuple_GET_ITEM(parts, at - 1), (Tensor *)part)) {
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

/* Where a part goes in the whole, and how. */
typedef struct {
    const Tensor *part;
    const dlb_cast_rule *rule; /* NULL if it is only copied */
    int64_t start;             /* in elements */
    bool is_left;              /* to Python, which also words the refusal of a value */
} Piece;

static int place_next(Filler *filler, const Tensor *part, Piece *piece) {
    const Tensor *whole = filler->whole;
    if (part->extent.size > whole->extent.size - filler->start) {
        PyErr_Format(PyExc_ValueError, "%R has no room for %R", whole, part);
        return -1;
    }
    int difference = find_difference(whole, part);
    *piece = (Piece){part, NULL, filler->start,
                     (part->flags & TENSOR_NO_MEMORY) || difference == DIFFERENT_DEVICE};
    filler->start += part->extent.size;
    if (piece->is_left || difference != DIFFERENT_DTYPE || !part->extent.size) return 0;
    piece->is_left = !filler->may_cast || !can_cast(part->view.dtype, whole->view.dtype);
    if (piece->is_left) return 0;
    piece->rule = cast_rule(part->view.dtype, whole->view.dtype, filler->is_exact);
    return piece->rule ? 0 : -1;
}

/* It needs no GIL. */
static void put(const Tensor *whole, Piece *piece) {
    const Tensor *part = piece->part;
    if (piece->is_left || !part->extent.size) return;
    char *room = (char *)host_address(whole) + piece->start * (element_bits(whole) / 8);
    int64_t strides[DLB_MAX_NDIM];
    dlb_canonical_strides(part->view.ndim, part->view.shape, NULL, strides);
    if (piece->rule) {
        piece->is_left = first_misfit(piece->rule, room, strides, part) != DLB_ALL_FIT;
    } else {
        copy_whole_bytes(room, strides, part);
    }
}

int fill_next(Filler *filler, const Tensor *part) {
    Piece piece;
    if (place_next(filler, part, &piece) < 0 || check_storage(part) < 0) return -1;
    put(filler->whole, &piece);
    return !piece.is_left;
}

typedef struct {
    const Tensor *whole;
    Piece *pieces;
} Join;

static void put_pieces(const void *context, int64_t begin, int64_t end) {
    const Join *join = context;
    for (int64_t at = begin; at < end; at++) put(join->whole, &join->pieces[at]);
}

/* Threads share the parts, unless one is so large that the engine gives it threads of its own. */
static int put_all(const Join *join, Py_ssize_t count) {
    int64_t nbytes = 0, largest = 0, itemsize = element_bits(join->whole) / 8;
    for (const Piece *piece = join->pieces; piece < join->pieces + count; piece++) {
        if (piece->is_left) continue;
        if (check_storage(piece->part) < 0) return -1;
        int64_t moved = piece->part->extent.size * (element_bits(piece->part) / 8 + itemsize) / 2;
        nbytes += moved;
        largest = larger(largest, moved);
    }
    if (nbytes < RELEASE_GIL_BYTES) {
        put_pieces(join, 0, count);
        return 0;
    }
    Py_BEGIN_ALLOW_THREADS
    relayout_share_out(put_pieces, join, count, largest < 2 * BYTES_PER_THREAD ? nbytes : 0);
    Py_END_ALLOW_THREADS
    return 0;
}

static PyObject *left_to_python(const Piece *pieces, Py_ssize_t count) {
    PyObject *left = PyList_New(0);
    for (const Piece *piece = pieces; left && piece < pieces + count; piece++) {
        if (!piece->is_left) continue;
        PyObject *pair = Py_BuildValue("(OL)", piece->part, (long long)piece->start);
        if (!pair || PyList_Append(left, pair) < 0) Py_CLEAR(left);
        Py_XDECREF(pair);
    }
    return left;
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
    Py_ssize_t count = PyTuple_GET_SIZE(parts), at = 0;
    Piece *pieces = PyMem_New(Piece, (size_t)count);
    if (!pieces) return PyErr_NoMemory();
    for (; at < count; at++) {
        if (place_next(&filler, (Tensor *)PyTuple_GET_ITEM(parts, at), &pieces[at]) < 0) break;
    }
    bool is_filled = at == count && put_all(&(Join){whole, pieces}, count) == 0;
    PyObject *left = is_filled ? left_to_python(pieces, count) : NULL;
    PyMem_Free(pieces);
    return left;
}

PyMethodDef join_functions[] = {
    {"fill_parts", fill_parts, METH_VARARGS, NULL},
    {"lie_end_to_end", lie_end_to_end, METH_O, NULL},
    {"unlike_parts", unlike_parts, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
