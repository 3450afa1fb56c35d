/* `empty`. Python plans for all but the shape, in _convert/empty.py. */
#include "../sharing/sharing.h"
#include "conversion.h"

enum { SHAPE, DTYPE, LIKE, ORDER, DEVICE, SHARED };
/* The items of a plan. */
enum { REQUIREMENTS, EXAMPLE, ALLOCATOR };

/* A usual tensor shows its dtype by an import. Python is asked about any other, such as a tracer.
 */
static PyObject *dtype_of(PyObject *like, DispatchEntry *usual) {
    Requirements *looking = usual ? (Requirements *)find_hook(HOOK_LOOKING) : NULL;
    Tensor *tensor = looking ? import_along(usual, like, looking) : NULL;
    if (tensor) {
        PyObject *dtype = dtype_object(tensor->view.dtype, tensor->flags & TENSOR_PADDED);
        Py_DECREF(tensor);
        return dtype;
    }
    if (usual && !failed_ordinarily()) return NULL;
    PyErr_Clear();
    return call_hook(HOOK_DTYPE_OF_LIKE, "(O)", like);
}

static Py_NO_INLINE PyObject *recall_with_keywords(PyObject *const *args) {
    PyObject *keywords = PyTuple_Pack(2, names[NAME_device], names[NAME_shared]);
    PyObject *plan = keywords ? recall(HOOK_PLAN_EMPTY, args, 3, keywords) : NULL;
    Py_XDECREF(keywords);
    return plan;
}

static PyObject *recall_plan(PyObject *const *values) {
    PyObject *like = values[LIKE], *to = NULL, *dtype = NULL, *plan = NULL;
    bool is_name = like == Py_None || names_a_target(like);
    DispatchEntry *entry = is_name ? NULL : dispatch_entry(like);
    if (is_name) to = Py_NewRef(like);
    if (entry) to = target_of(entry, like);
    if (to && (is_name || values[DTYPE] != Py_None)) {
        dtype = Py_NewRef(values[DTYPE]);
    } else if (to) {
        dtype = dtype_of(like, to == entry->like ? entry : NULL);
    }
    if (dtype) {
        PyObject *args[] = {to, dtype, values[ORDER], values[DEVICE], values[SHARED]};
        bool is_usual = values[DEVICE] == Py_None && values[SHARED] == Py_False;
        plan = is_usual ? recall(HOOK_PLAN_EMPTY, args, 3, NULL) : recall_with_keywords(args);
    }
    Py_XDECREF(entry);
    Py_XDECREF(to);
    Py_XDECREF(dtype);
    return plan;
}

static int parse_shape(PyObject *shape, Dims *dims) {
    if (PyTuple_Check(shape) || PyList_Check(shape)) return parse_dims(shape, "shape", dims);
    PyObject *extents =
        PyLong_CheckExact(shape) ? PyTuple_Pack(1, shape) : call_hook(HOOK_EXTENTS, "(O)", shape);
    int result = extents ? parse_dims(extents, "shape", dims) : -1;
    Py_XDECREF(extents);
    return result;
}

static Tensor *meta_in_order(PyObject *shape, const Contract *contract, const Tensor *example) {
    Dims dims;
    if (parse_shape(shape, &dims) < 0) return NULL;
    ElementType type = {example->view.dtype, example->flags & TENSOR_PADDED};
    Tensor *meta = meta_on_host((dlb_layout){dims.count, dims.values, NULL}, type);
    if (!meta || contract->terms.order == DLB_ORDER_C) return meta;
    if (!dlb_rank_complies(dims.count, &contract->terms) || !lay_out_in_order(contract, meta)) {
        Py_DECREF(meta);
        return raise_error(HOOK_LAYOUT_ERROR, "the order does not suit %d axes", (int)dims.count);
    }
    return meta;
}

static PyObject *from_the_host(Requirements *reqs, Tensor *tensor, bool is_shared) {
    uint64_t align = alignment_of_copy(reqs, tensor);
    if ((is_shared ? give_shared_memory(tensor, align) : give_memory(tensor, align)) < 0)
        return NULL;
    if (tensor->view.dtype.code == kDLBool || (tensor->flags & TENSOR_PADDED)) {
        memset(tensor->view.data, 0, (size_t)tensor->extent.high); /* not every byte is a value */
    }
    tensor->flags &= ~(uint32_t)TENSOR_IS_COPY;
    /* Nobody else has it, so it needs no copy for a framework whose tensors are immutable. */
    if (reqs->watched & MISMATCH_MUTABLE) tensor->flags |= TENSOR_IMMUTABLE;
    return finish(reqs, (PyObject *)tensor, tensor);
}

/* None if the memory is to come from the host. */
static Py_NO_INLINE PyObject *from_allocator(PyObject *allocator, const Tensor *meta) {
    PyObject *shape = tuple_of_dims(meta->view.ndim, meta->view.shape);
    PyObject *strides = shape ? tuple_of_dims(meta->view.ndim, meta->view.strides) : NULL;
    PyObject *args[] = {shape, strides};
    PyObject *result = !strides ? NULL
                       : frames_are_watched()
                           ? call_hook(HOOK_ALLOCATE, "(OOO)", allocator, shape, strides)
                           : PyObject_Vectorcall(allocator, args, 2, NULL);
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return result;
}

PyObject *empty_by_framework(PyObject *to, const Tensor *meta) {
    PyObject *dtype = dtype_object(meta->view.dtype, meta->flags & TENSOR_PADDED);
    PyObject *question[] = {to, dtype};
    PyObject *allocator = dtype ? recall(HOOK_OWN_ALLOCATOR, question, 2, NULL) : NULL;
    Py_XDECREF(dtype);
    if (allocator && allocator != Py_None) Py_SETREF(allocator, from_allocator(allocator, meta));
    return allocator;
}

static PyObject *run_plan(PyObject *const *plan, PyObject *const *values) {
    Requirements *reqs = (Requirements *)plan[REQUIREMENTS];
    Tensor *meta = meta_in_order(values[SHAPE], reqs->contract, (Tensor *)plan[EXAMPLE]);
    if (!meta) {
        return failed_ordinarily()
                   ? explain_failure(HOOK_REFUSE_SHAPE, values[SHAPE], values[ORDER])
                   : NULL;
    }
    PyObject *result =
        plan[ALLOCATOR] == Py_None ? Py_NewRef(Py_None) : from_allocator(plan[ALLOCATOR], meta);
    if (result == Py_None) Py_SETREF(result, from_the_host(reqs, meta, values[SHARED] == Py_True));
    Py_DECREF(meta);
    return result;
}

PyDoc_STRVAR(
    empty_doc,
    "empty(shape, dtype=None, *, like=None, order='C', device=None, shared=False)\n--\n\n"
    "Return a tensor that holds no values yet, with the framework, device and dtype of `like`.\n\n"
    "Parameters\n----------\n"
    "shape, dtype\n"
    "    Without a dtype from here or from `like`, it is float32.\n"
    "like\n"
    "    Anything that `convert` takes as its target. Without it the result is a `Tensor`.\n"
    "order, device\n"
    "    As in `convert`.\n"
    "shared\n"
    "    Puts it in shared memory, so that `share` need not copy it. This needs Linux.\n\n"
    "Examples\n--------\n"
    ">>> empty((2, 3), like=numpy.zeros(1, \"int8\"), order=\"F\").strides\n"
    "(1, 2)");

static DLB_FLATTEN PyObject *empty(PyObject *Py_UNUSED(module), PyObject *const *args,
                                   Py_ssize_t nargs, PyObject *kwnames) {
    static const Signature signature = {
        "empty", 2, 6, {NAME_shape, NAME_dtype, NAME_like, NAME_order, NAME_device, NAME_shared}};
    PyObject *values[] = {NULL, Py_None, Py_None, names[NAME_C], Py_None, Py_False};
    if (parse_arguments(&signature, args, nargs, kwnames, values) < 0) return NULL;
    PyObject *plan = recall_plan(values);
    PyObject *result = plan ? run_plan(PySequence_Fast_ITEMS(plan), values) : NULL;
    Py_XDECREF(plan);
    return result;
}

PyMethodDef empty_functions[] = {
    {"empty", DLB_METHOD(empty), METH_FASTCALL | METH_KEYWORDS, empty_doc},
    {NULL, NULL, 0, NULL},
};
