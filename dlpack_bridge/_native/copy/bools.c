/* Bools whose byte is neither 0 nor 1. NumPy takes them for True; some frameworks add them up. */
#include "copy.h"

static bool run_is_unclean(const uint8_t *bytes, int64_t count, int64_t step) {
    uint8_t seen = 0;
    if (step == 1) {
        for (int64_t at = 0; at < count; at++) seen |= bytes[at]; /* this loop is vectorised */
    } else {
        for (int64_t at = 0; at < count; at++) seen |= bytes[at * step];
    }
    return seen > 1;
}

static void clean_run(uint8_t *bytes, int64_t count, int64_t step) {
    for (int64_t at = 0; at < count; at++) bytes[at * step] = bytes[at * step] != 0;
}

/* Goes through the runs in the order of memory, and through a broadcast only once. */
static bool visit(const Tensor *tensor, bool cleans) {
    int32_t order[DLB_MAX_NDIM], rank = 0;
    int64_t shape[DLB_MAX_NDIM + 1], steps[DLB_MAX_NDIM + 1], index[DLB_MAX_NDIM + 1] = {0};
    dlb_sort_axes_(layout_of(tensor), order);
    shape[0] = steps[0] = 1;
    for (int32_t at = tensor->view.ndim - 1; at >= 0; at--) {
        int64_t extent = tensor->view.shape[order[at]];
        if (extent == 1) continue;
        int64_t step = (int64_t)dlb_magnitude_(tensor->view.strides[order[at]]);
        if (shape[rank] == 1 && step) steps[rank] = step;
        if (step % steps[rank] == 0 && step / steps[rank] <= shape[rank]) {
            shape[rank] += step / steps[rank] * (extent - 1); /* together they leave no gap */
        } else {
            shape[++rank] = extent;
            steps[rank] = step;
        }
    }
    uint8_t *run = (uint8_t *)tensor->view.data + tensor->extent.low;
    for (;;) {
        if (cleans) {
            clean_run(run, shape[0], steps[0]);
        } else if (run_is_unclean(run, shape[0], steps[0])) {
            return true;
        }
        int32_t axis = 1;
        for (; axis <= rank && ++index[axis] == shape[axis]; axis++) {
            run -= steps[axis] * (shape[axis] - 1);
            index[axis] = 0;
        }
        if (axis > rank) return false;
        run += steps[axis];
    }
}

static bool holds_host_bools(const Tensor *tensor) {
    return tensor->view.dtype.code == kDLBool && tensor->view.dtype.lanes == 1 &&
           tensor->extent.size && is_on_host(tensor) && !(tensor->flags & TENSOR_META);
}

/* The GIL is kept, so that no other thread consumes a capsule that is only peeked at. */
bool has_unclean_bools(const Tensor *tensor) {
    return holds_host_bools(tensor) && visit(tensor, false);
}

void clean_bools(const Tensor *tensor) {
    if (has_unclean_bools(tensor)) visit(tensor, true);
}

static PyObject *clean(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *tensor;
    if (!PyArg_ParseTuple(args, "O!", &TensorType, &tensor) || check_readable(tensor) < 0) {
        return NULL;
    }
    if (tensor->flags & TENSOR_READ_ONLY) return PyErr_Format(PyExc_ValueError, "it is read-only");
    clean_bools(tensor);
    Py_RETURN_NONE;
}

PyMethodDef bool_functions[] = {
    {"clean_bools", clean, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
