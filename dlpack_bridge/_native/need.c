/* A Need: what one call asks of a tensor. Here are the tests and steps that Python's planner uses,
 * and the replay of its two ordinary plans on the host: deliver, or copy and deliver. */
#include "exchange.h"

static int convert_part(PyObject *object, PyTypeObject *type, void *out) {
    if (object == Py_None || Py_IS_TYPE(object, type)) return convert_optional(object, out);
    PyErr_Format(PyExc_TypeError, "expected a %s or None", type->tp_name);
    return 0;
}

static PyObject *need_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"target",  "contract",     "device",   "watched",    "replayed",
                               "vouched", "forbids_copy", "detaches", "has_stream", "own_type",
                               NULL};
    PyObject *target, *contract;
    Need *need = new_record(type, args, kwargs);
    if (!need) return NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOO&IIIpppO&", keywords, &target, &contract,
                                     convert_device, &need->device, &need->watched, &need->replayed,
                                     &need->vouched, &need->forbids_copy, &need->detaches,
                                     &need->has_stream, convert_optional, &need->own_type) ||
        !convert_part(target, &TargetType, &need->target) ||
        !convert_part(contract, &ContractType, &need->contract)) {
        Py_CLEAR(need);
    }
    return (PyObject *)need;
}

/* Those that few calls watch. */
static Py_NO_INLINE unsigned examine_further(const Need *need, const Tensor *tensor) {
    unsigned found = OBSTACLE_ALWAYS;
    if ((tensor->flags & (TENSOR_IS_COPY | TENSOR_READ_ONLY)) != TENSOR_IS_COPY) {
        found |= OBSTACLE_SHARED;
    }
    if ((need->watched & OBSTACLE_NOT_DENSE) && !dlb_is_dense(layout_of(tensor))) {
        found |= OBSTACLE_NOT_DENSE;
    }
    if ((need->watched & OBSTACLE_OVERLAP) && !dlb_is_non_overlapping(layout_of(tensor))) {
        found |= OBSTACLE_OVERLAP;
    }
    return found;
}

static bool is_permuted(const Tensor *tensor) {
    dlb_layout layout = layout_of(tensor);
    return !dlb_matches(layout, DLB_ORDER_C) && dlb_is_dense(layout);
}

unsigned examine(const Need *need, const Tensor *tensor) {
    unsigned found = tensor->flags & (TENSOR_READ_ONLY | TENSOR_PADDED | TENSOR_NO_MEMORY);
    if (found && tensor->extent.size == 0) found &= ~(unsigned)OBSTACLE_READ_ONLY;
    if (!is_on_host(tensor)) found |= OBSTACLE_OFF_HOST;
    if (memcmp(&tensor->view.device, &need->device, sizeof(DLDevice))) found |= OBSTACLE_ELSEWHERE;
    if (need->watched &
        (OBSTACLE_ALWAYS | OBSTACLE_SHARED | OBSTACLE_NOT_DENSE | OBSTACLE_OVERLAP)) {
        found |= examine_further(need, tensor);
    }
    if ((need->watched & OBSTACLE_PERMUTED) && is_permuted(tensor)) found |= OBSTACLE_PERMUTED;
    if (need->target) found |= target_obstacles(need->target, tensor);
    if (need->contract) found |= contract_obstacles(need->contract, tensor);
    return found & need->watched;
}

/* A copy keeps the source's dim order where that is allowed. */
static void copy_strides(const Need *need, const Tensor *tensor, int64_t *strides) {
    if (need->contract && required_strides(need->contract, tensor, strides)) return;
    if ((need->target && need->target->layouts == LAYOUTS_CONTIGUOUS) ||
        (need->watched & OBSTACLE_PERMUTED)) {
        dlb_canonical_strides(tensor->view.ndim, tensor->view.shape, NULL, strides);
    } else {
        nearest_dense_strides(tensor, strides);
    }
}

static uint64_t copy_alignment(const Need *need, const Tensor *tensor) {
    if (need->target) return target_alignment(need->target, tensor);
    return need->contract ? need->contract->terms.align : 0;
}

/* The view that is delivered, of a tensor that has no obstacle. */
static Tensor *fit(const Need *need, Tensor *tensor) {
    if (need->target) return fit_to_target(need->target, tensor);
    tensor = need->contract ? fit_to_contract(need->contract, tensor) : (Tensor *)Py_NewRef(tensor);
    if (tensor && (need->vouched & ~tensor->flags) && is_opaque(tensor)) {
        Py_SETREF(tensor, view_of(tensor));
        if (tensor) tensor->flags |= need->vouched;
    }
    return tensor;
}

static bool has_check(const Need *need) {
    if (need->target) return need->target->check || need->target->delivery == DELIVER_NDARRAY;
    return need->contract && need->contract->names_repeat;
}

/* Raises for what no obstacle describes. */
static int check(const Need *need, Tensor *fitted) {
    if (!has_check(need)) return 0;
    if (need->target) return check_for_target(need->target, fitted);
    PyObject *extents = PyDict_New();
    int result = extents ? bind_names(need->contract, fitted, extents) : -1;
    Py_XDECREF(extents);
    return result;
}

/* Steals `fitted`. */
static PyObject *hand_over(const Need *need, Tensor *fitted) {
    if (!fitted || !need->target) return (PyObject *)fitted;
    PyObject *result = hand_to_target(need->target, fitted);
    Py_DECREF(fitted);
    return result;
}

/* Steals `planned`. */
static int rehearse(const Need *need, Tensor *planned) {
    Tensor *fitted = planned ? fit(need, planned) : NULL;
    int result = fitted ? check(need, fitted) : -1;
    Py_XDECREF(fitted);
    Py_XDECREF(planned);
    return result;
}

/* Consumes a peeked capsule, makes a copy, or both. NULL with no exception: a copy would not do. */
static Py_NO_INLINE Tensor *replay(const Need *need, Tensor *tensor, unsigned found) {
    Tensor *copy = NULL;
    if (found != OBSTACLE_PEEKED) {
        int64_t strides[DLB_MAX_NDIM];
        copy_strides(need, tensor, strides);
        if (!(copy = outline_of_copy(tensor, strides))) return NULL;
    }
    /* A check may keep what it is shown, so it is not shown the outline that gets the memory. */
    if ((copy && examine(need, copy) != OBSTACLE_OUTLINE) ||
        (has_check(need) && rehearse(need, view_of(copy ? copy : tensor)) < 0)) {
        Py_XDECREF(copy);
        return NULL;
    }
    tensor = found & OBSTACLE_PEEKED ? consume_peeked(tensor) : (Tensor *)Py_NewRef(tensor);
    if (!copy) return tensor;
    if (!tensor || make_copy(copy, tensor, copy_alignment(need, copy)) < 0) Py_CLEAR(copy);
    Py_XDECREF(tensor);
    return copy;
}

/* `tensor` is the import of `source`. */
PyObject *finish(Need *need, PyObject *source, Tensor *tensor) {
    unsigned found = examine(need, tensor);
    if (!found) {
        Tensor *fitted = fit(need, tensor);
        if (fitted && check(need, fitted) < 0) Py_CLEAR(fitted);
        /* A second wrapper would equal the first, unless the stride rule has work to do. */
        if (fitted && need->target && (PyObject *)Py_TYPE(source) == need->target->frozen_type &&
            tensor->extent.size > 1 && !(tensor->flags & TENSOR_IS_COPY)) {
            Py_DECREF(fitted);
            return Py_NewRef(source);
        }
        return hand_over(need, fitted);
    }
    Tensor *ready = found & ~need->replayed ? NULL : replay(need, tensor, found);
    if (!ready) return PyErr_Occurred() ? NULL : call_hook(HOOK_EXECUTE, "(OO)", tensor, need);
    Py_SETREF(ready, fit(need, ready));
    return hand_over(need, ready);
}

DLB_FLATTEN PyObject *exchange(Need *need, PyObject *source) {
    if ((PyObject *)Py_TYPE(source) == need->own_type) return Py_NewRef(source);
    Tensor *tensor = import_source(source, need);
    if (!tensor) return NULL;
    PyObject *result = finish(need, source, tensor);
    Py_DECREF(tensor);
    return result;
}

static PyObject *need_exchange(PyObject *self, PyObject *source) {
    return exchange((Need *)self, source);
}

static PyObject *need_import(PyObject *self, PyObject *source) {
    return (PyObject *)import_source(source, (Need *)self);
}

static bool is_unchanged(const Tensor *result, const Tensor *imported) {
    size_t size = (size_t)result->view.ndim * sizeof(int64_t);
    return !(result->flags & TENSOR_IS_COPY) &&
           !memcmp(result->view.strides, imported->view.strides, size);
}

/* conform(x, extents): a Tensor that meets the contract, or `x` if it is a framework's own and
 * already does. */
static PyObject *need_conform(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    Need *need = (Need *)self;
    if (nargs != 2 || !PyDict_CheckExact(args[1]) || !need->contract || need->target) {
        return PyErr_Format(PyExc_TypeError, "conform needs a contract, a source and a dict");
    }
    Route *route = route_of(args[0]);
    Tensor *imported = route ? import_along(route, args[0], need) : NULL;
    PyObject *result = imported ? expect_type(finish(need, args[0], imported), &TensorType) : NULL;
    if (result && bind_names(need->contract, (Tensor *)result, args[1]) < 0) Py_CLEAR(result);
    if (result && route->is_target && is_unchanged((Tensor *)result, imported)) {
        Py_SETREF(result, Py_NewRef(args[0]));
    }
    Py_XDECREF(imported);
    Py_XDECREF(route);
    return result;
}

/* The planner's view. A contract's strides and names can be applied only at its own rank. */
static Tensor *tensor_for(const Need *need, PyObject *object) {
    const dlb_contract *terms = need->contract ? &need->contract->terms : NULL;
    bool any_rank = !terms || !(terms->shape || terms->dim_order || terms->strides);
    Tensor *tensor = (Tensor *)object;
    if (Py_IS_TYPE(object, &TensorType) && (any_rank || terms->ndim == tensor->view.ndim)) {
        return tensor;
    }
    PyErr_Format(PyExc_TypeError, "expected a Tensor of the contract's rank");
    return NULL;
}

#define METHOD(name, expression)                                     \
    static PyObject *need_##name(PyObject *self, PyObject *object) { \
        const Need *need = (Need *)self;                             \
        Tensor *tensor = tensor_for(need, object);                   \
        return tensor ? (PyObject *)(expression) : NULL;             \
    }

static PyObject *tuple_of_copy_strides(const Need *need, const Tensor *tensor) {
    int64_t strides[DLB_MAX_NDIM];
    copy_strides(need, tensor, strides);
    return tuple_of_dims(tensor->view.ndim, strides);
}

METHOD(copy_strides, tuple_of_copy_strides(need, tensor))
METHOD(copy_alignment, PyLong_FromUnsignedLongLong(copy_alignment(need, tensor)))
METHOD(fit, fit(need, tensor))
METHOD(check, rehearse(need, (Tensor *)Py_NewRef(tensor)) < 0 ? NULL : Py_NewRef(Py_None))
METHOD(deliver, check_has_memory(tensor) < 0 ? NULL : hand_over(need, fit(need, tensor)))

static PyObject *need_examine(PyObject *self, PyObject *object) {
    if (!Py_IS_TYPE(object, &TensorType)) return PyErr_Format(PyExc_TypeError, "expected a Tensor");
    return PyLong_FromUnsignedLong(examine((Need *)self, (Tensor *)object));
}

static PyMethodDef methods[] = {
    {"exchange", need_exchange, METH_O, NULL},
    {"conform", DLB_METHOD(need_conform), METH_FASTCALL, NULL},
    {"import_source", need_import, METH_O, NULL},
    {"examine", need_examine, METH_O, NULL},
    {"copy_strides", need_copy_strides, METH_O, NULL},
    {"copy_alignment", need_copy_alignment, METH_O, NULL},
    {"fit", need_fit, METH_O, NULL},
    {"check", need_check, METH_O, NULL},
    {"deliver", need_deliver, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"contract", T_OBJECT, offsetof(Need, contract), READONLY, NULL},
    {"own_type", T_OBJECT, offsetof(Need, own_type), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject NeedType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Need",
    .tp_basicsize = sizeof(Need),
    .tp_flags = RECORD_FLAGS | Py_TPFLAGS_BASETYPE,
    .tp_new = need_new,
    .tp_dealloc = dealloc_record,
    .tp_traverse = traverse_record,
    .tp_methods = methods,
    .tp_members = members,
};
