/* A replica is a copy that keeps the layout, as far as that wastes nothing: for a pickle, a deep
 * copy or shared memory.
 *
 * A tensor with no gaps keeps its strides, even if it is reversed, broadcast or overlapping. Any
 * other gets the nearest dense ones, but a broadcast axis stays broadcast, as it may be huge. */
#include "copy.h"

/* Whether every bit from its lowest element to its highest is its own. */
static bool fills_its_span(const Tensor *tensor) {
    dlb_layout layout = layout_of(tensor);
    int64_t bits = element_bits(tensor);
    if (dlb_is_dense(layout)) return tensor->extent.size % 8 * bits % 8 == 0;
    if (bits % 8) return false;
    int32_t dim_order[DLB_MAX_NDIM];
    dlb_sort_axes_(layout, dim_order);
    uint64_t reach = 1;
    for (int32_t at = layout.ndim - 1; at >= 0; at--) {
        uint64_t stride = dlb_magnitude_(layout.strides[dim_order[at]]);
        uint64_t extent = (uint64_t)layout.shape[dim_order[at]];
        if (extent > 1 && stride > reach) return false;
        reach += stride * (extent - 1);
    }
    return true;
}

/* The next two give views that hold nothing, for the length of a copy. */
static Tensor *without_repeats(const Tensor *tensor) {
    int64_t shape[DLB_MAX_NDIM];
    DLTensor view = tensor->view;
    for (int32_t axis = 0; axis < view.ndim; axis++) {
        shape[axis] = view.strides[axis] ? view.shape[axis] : 1;
    }
    view.shape = shape;
    return tensor_from_descriptor(&view, tensor->flags & TENSOR_PADDED);
}

static Tensor *bytes_of_span(const Tensor *tensor) {
    int64_t size = tensor->extent.high - tensor->extent.low;
    char *lowest = (char *)tensor->view.data + tensor->extent.low;
    return tensor_from_descriptor(
        &(DLTensor){lowest, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &size, NULL, 0}, 0);
}

Tensor *meta_of_replica(const Tensor *source) {
    dlb_layout layout = layout_of(source);
    if (dlb_is_dense(layout) || fills_its_span(source)) return meta_of_copy(source, layout.strides);
    int64_t strides[DLB_MAX_NDIM];
    Tensor *distinct = without_repeats(source);
    if (!distinct) return NULL;
    nearest_dense_strides(distinct, strides);
    Py_DECREF(distinct);
    for (int32_t axis = 0; axis < layout.ndim; axis++) {
        if (!layout.strides[axis]) strides[axis] = 0;
    }
    return meta_of_copy(source, strides);
}

int fill_replica(const Tensor *replica, const Tensor *source) {
    if (dlb_is_dense(layout_of(source))) return fill_copy(replica, source);
    if (check_storage(source) < 0) return -1;
    Tensor *(*part_of)(const Tensor *) = fills_its_span(source) ? bytes_of_span : without_repeats;
    Tensor *to = part_of(replica), *from = to ? part_of(source) : NULL;
    int outcome = from ? fill_copy(to, from) : -1;
    Py_XDECREF(to);
    Py_XDECREF(from);
    return outcome;
}

static PyObject *replicate(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *source;
    if (!PyArg_ParseTuple(args, "O!", &TensorType, &source) || check_has_memory(source) < 0) {
        return NULL;
    }
    if (!is_on_host(source)) return PyErr_Format(PyExc_ValueError, "cannot read %R", source);
    Tensor *replica = meta_of_replica(source);
    if (replica && (give_memory(replica, 0) < 0 || fill_replica(replica, source) < 0)) {
        Py_CLEAR(replica);
    }
    return (PyObject *)replica;
}

static PyObject *fills_for_python(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *tensor;
    if (!PyArg_ParseTuple(args, "O!", &TensorType, &tensor)) return NULL;
    return PyBool_FromLong(fills_its_span(tensor));
}

PyMethodDef replica_functions[] = {
    {"replicate", replicate, METH_VARARGS, NULL},
    {"fills_its_span", fills_for_python, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
