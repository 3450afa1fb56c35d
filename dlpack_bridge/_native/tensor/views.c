/* Another Tensor for the same memory. */
#include "../core.h"

Tensor *shallow_copy(const Tensor *base) {
    int32_t ndim = base->view.ndim;
    Tensor *copy = allocate_tensor(ndim);
    if (!copy) return NULL;
    copy->view = base->view;
    copy->view.shape = copy->dims;
    copy->view.strides = copy->dims + ndim;
    for (int32_t at = 0; at < 2 * ndim; at++) copy->dims[at] = base->dims[at];
    copy->extent = base->extent;
    copy->flags = base->flags;
    return copy;
}

int check_has_memory(const Tensor *tensor) {
    if (!(tensor->flags & TENSOR_NO_MEMORY)) return 0;
    raise_error(HOOK_BRIDGE_ERROR,
                "this tensor only describes memory that a plan has yet to get, so it cannot be "
                "read or exported");
    return -1;
}

void share_memory(Tensor *view, Tensor *base) {
    /* Going straight to what holds the memory keeps views of views from forming a chain. */
    PyObject *holder = base->release ? (PyObject *)base : base->owner;
    if (holder) set_owner(view, holder);
    view->context = Py_XNewRef(base->context);
    view->storage = base->storage;
    view->flags |= base->flags & TENSOR_NO_MEMORY;
}

/* A shallow copy of `base`, for the caller to adjust within the same memory before anyone sees it.
 */
Tensor *view_of(Tensor *base) {
    Tensor *view = shallow_copy(base);
    if (view) share_memory(view, base);
    return view;
}

Tensor *view_holding(Tensor *base, PyObject *other) {
    Tensor *view = shallow_copy(base);
    PyObject *both = view ? PyTuple_Pack(2, base, other) : NULL;
    if (!both) {
        Py_XDECREF(view);
        return NULL;
    }
    set_owner(view, both);
    Py_DECREF(both);
    view->context = Py_XNewRef(base->context);
    view->storage = base->storage;
    return view;
}

/* A copy is private only to the call that made it: whoever passes it on has seen it. */
Tensor *without_copy_flag(Tensor *tensor) {
    if (!(tensor->flags & TENSOR_IS_COPY)) return (Tensor *)Py_NewRef(tensor);
    Tensor *view = view_of(tensor);
    if (view) view->flags &= ~(uint32_t)TENSOR_IS_COPY;
    return view;
}

/* A view with another context. */
static PyObject *with_context(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *base;
    PyObject *context;
    if (!PyArg_ParseTuple(args, "O!O", &TensorType, &base, &context)) return NULL;
    Tensor *view = view_of(base);
    if (!view) return NULL;
    Py_XSETREF(view->context, context == Py_None ? NULL : Py_NewRef(context));
    return (PyObject *)view;
}

PyMethodDef view_functions[] = {
    {"with_context", with_context, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
