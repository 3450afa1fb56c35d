/* A Need: what one call asks of a tensor. Here are the tests and steps that Python's planner uses,
 * and the replay of its ordinary plans: deliver, or copy and deliver; and on a device, order and
 * deliver. */
#include "exchange.h"

static int convert_part(PyObject *object, PyTypeObject *type, void *out) {
    if (object == Py_None || Py_IS_TYPE(object, type)) return convert_optional(object, out);
    PyErr_Format(PyExc_TypeError, "expected a %s or None", type->tp_name);
    return 0;
}

static _Atomic int64_t need_count;

static PyObject *need_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"target",  "contract", "device",       "watched",    "replayed",
                               "vouched", "leaves",   "forbids_copy", "has_stream", "stays_own",
                               "ties",    "adapter",  "own_type",     "keeps",      NULL};
    PyObject *target, *contract, *keeps;
    Need *need = new_record(type, args, kwargs);
    if (!need) return NULL;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "OOO&IIIippppO&O&O", keywords, &target, &contract, convert_device,
            &need->device, &need->watched, &need->replayed, &need->vouched, &need->leaves,
            &need->forbids_copy, &need->has_stream, &need->stays_own, &need->ties, convert_optional,
            &need->adapter, convert_optional, &need->own_type, &keeps) ||
        add_for_dtypes(keeps, 1, need->keeps) < 0 ||
        !convert_part(target, &TargetType, &need->target) ||
        !convert_part(contract, &ContractType, &need->contract)) {
        Py_CLEAR(need);
    }
    if (need) need->leaves &= CARRIED_ALL;
    if (need) need->serial = atomic_fetch_add(&need_count, 1);
    return (PyObject *)need;
}

/* Those that few calls watch. */
static Py_NO_INLINE unsigned examine_further(const Need *need, const Tensor *tensor) {
    unsigned found = OBSTACLE_ALWAYS | (is_tracking() ? OBSTACLE_TRACKED : 0);
    if (!need->keeps[dtype_slot(tensor->view.dtype, tensor->flags & TENSOR_PADDED)]) {
        found |= OBSTACLE_CAST;
    }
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
    if (!(tensor->flags & (TENSOR_IS_COPY | TENSOR_IMMUTABLE)) && tensor->extent.size) {
        found |= OBSTACLE_MUTABLE;
    }
    if (!is_on_host(tensor)) found |= OBSTACLE_OFF_HOST;
    if (memcmp(&tensor->view.device, &need->device, sizeof(DLDevice))) found |= OBSTACLE_ELSEWHERE;
    if (need->watched & (OBSTACLE_ALWAYS | OBSTACLE_TRACKED | OBSTACLE_CAST | OBSTACLE_SHARED |
                         OBSTACLE_NOT_DENSE | OBSTACLE_OVERLAP)) {
        found |= examine_further(need, tensor);
    }
    if ((need->watched & OBSTACLE_PERMUTED) && is_permuted(tensor)) found |= OBSTACLE_PERMUTED;
    if ((need->watched & OBSTACLE_UNCLEAN_BOOLS) && has_unclean_bools(tensor)) {
        found |= OBSTACLE_UNCLEAN_BOOLS;
    }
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
    if (need->target && !need->contract) return fit_to_target(need->target, tensor);
    tensor = need->contract ? fit_to_contract(need->contract, tensor) : (Tensor *)Py_NewRef(tensor);
    if (tensor && need->target) Py_SETREF(tensor, fit_to_target(need->target, tensor));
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

static PyObject *ask_for_order_step(const void *question) {
    PyObject *const *pair = question;
    return call_hook(HOOK_ORDER_STEP, "(OO)", pair[0], pair[1]);
}

/* With nothing to mend, the plan depends on the device alone. The check does not. */
static Py_NO_INLINE PyObject *order_and_deliver(Need *need, Tensor *tensor) {
    PyObject *question[] = {(PyObject *)tensor, (PyObject *)need};
    DLDevice device = tensor->view.device;
    int64_t words[] = {need->serial, device.device_type, device.device_id};
    PyObject *order =
        recall_words(HOOK_ORDER_STEP, words, Py_ARRAY_LENGTH(words), ask_for_order_step, question);
    Tensor *ready = order ? fit(need, tensor) : NULL;
    if (ready && check(need, ready) < 0) Py_CLEAR(ready);
    if (ready && order != Py_None) {
        PyObject *args[] = {(PyObject *)need, (PyObject *)ready};
        Py_SETREF(ready, expect_type(PyObject_Vectorcall(order, args, 2, NULL), &TensorType));
    }
    Py_XDECREF(order);
    if (!ready) return NULL;
    PyObject *result = hand_over(need, ready);
    if (result || !failed_ordinarily()) return result;
    return call_hook(HOOK_DELIVERY_FAILED, "(OON)", need, tensor, take_exception());
}

/* A plain import reads nothing, so its storage is checked when the Tensor is used. */
static int check_for_use(const Need *need, const Tensor *tensor) {
    return tensor->storage && (need->target || need->contract) ? check_storage(tensor) : 0;
}

/* `tensor` is the import of `source`. */
PyObject *finish(Need *need, PyObject *source, Tensor *tensor) {
    /* A fresh import cannot have moved, so a hand-off need not ask for the storage's address. */
    bool is_handed_on = need->target && !Py_IS_TYPE(source, &TensorType);
    if (!(is_handed_on && storage_is_long_enough(tensor)) && check_for_use(need, tensor) < 0) {
        return NULL;
    }
    return finish_examined(need, source, tensor, examine(need, tensor));
}

PyObject *finish_examined(Need *need, PyObject *source, Tensor *tensor, unsigned found) {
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
    bool is_copy = tensor->flags & TENSOR_IS_COPY;
    if (!(found & ~(unsigned)(OBSTACLE_OFF_HOST | OBSTACLE_ALWAYS)) && !is_copy && !is_tracking()) {
        return order_and_deliver(need, tensor);
    }
    Tensor *ready = found & ~need->replayed || is_tracking() ? NULL : replay(need, tensor, found);
    if (!ready)
        return PyErr_Occurred() ? NULL : call_hook(HOOK_EXECUTE, "(OOO)", tensor, need, source);
    Py_SETREF(ready, fit(need, ready));
    return hand_over(need, ready);
}

/* The tensor is ours already, so there is nothing to import. */
PyObject *finish_our_own(Need *need, Tensor *source) {
    Tensor *tensor = without_copy_flag(source);
    PyObject *result = tensor ? finish(need, (PyObject *)source, tensor) : NULL;
    Py_XDECREF(tensor);
    return result;
}

/* What tells one view of memory from another, as a key. */
static PyObject *identity_of(const Tensor *tensor, const Route *route) {
    const DLTensor *view = &tensor->view;
    /* On a device, two frameworks may have it ready on different streams. */
    uint64_t fields[5] = {(uintptr_t)view->data, view->byte_offset, 0, tensor->flags,
                          is_on_host(tensor) ? 0 : (uintptr_t)route->adapter};
    size_t dims = 2 * (size_t)view->ndim * sizeof(int64_t);
    memcpy(&fields[2], &view->device, sizeof view->device);
    fields[3] |= (uint64_t)(view->dtype.code | view->dtype.bits << 8) << 32;
    fields[3] |= (uint64_t)view->dtype.lanes << 48;
    PyObject *key = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(sizeof fields + dims));
    if (!key) return NULL;
    memcpy(PyBytes_AS_STRING(key), fields, sizeof fields);
    memcpy(PyBytes_AS_STRING(key) + sizeof fields, tensor->dims, dims);
    return key;
}

/* `tied` has each earlier result beside its import, which keeps the address from being reused. */
static Py_NO_INLINE PyObject *finish_once(Need *need, const Route *route, PyObject *source,
                                          Tensor *tensor, PyObject *tied) {
    if (!need->ties || !tensor->extent.size ||
        (tensor->flags & (TENSOR_NO_MEMORY | TENSOR_IS_COPY))) {
        return finish(need, source, tensor);
    }
    PyObject *key = identity_of(tensor, route), *result = NULL;
    PyObject *earlier = key ? PyDict_GetItemWithError(tied, key) : NULL;
    if (earlier) {
        result = PySequence_GetItem(earlier, 0);
    } else if (!PyErr_Occurred() && (result = finish(need, source, tensor))) {
        PyObject *pair = PyTuple_Pack(2, result, tensor);
        if (!pair || PyDict_SetItem(tied, key, pair) < 0) Py_CLEAR(result);
        Py_XDECREF(pair);
    }
    Py_XDECREF(key);
    return result;
}

/* For a tensor that is the target's own already. NULL with no exception: it takes the usual way. */
static Py_NO_INLINE PyObject *keep_own(Need *need, const Route *route, PyObject *source) {
    int carries = affirms(&route->carries, source);
    PyObject *kept = carries > 0 ? call_hook(HOOK_KEEP_OWN, "(OO)", source, need) : NULL;
    if (kept == Py_None) Py_CLEAR(kept);
    return kept;
}

/* For one whose import has just failed. That failure stands, unless it may stay as it is. */
static DLB_RARE PyObject *keep_refused(Need *need, PyObject *source) {
    if (!failed_ordinarily()) return NULL;
    PyObject *failure = take_exception();
    PyObject *kept = call_hook(HOOK_KEEP_REFUSED, "(OO)", source, need);
    kept == Py_None ? restore_exception(failure) : Py_DECREF(failure);
    if (kept == Py_None) Py_CLEAR(kept);
    return kept;
}

static PyObject *exchange_among(Need *need, PyObject *source, PyObject *tied);

/* Steals `route`. */
static Py_NO_INLINE PyObject *exchange_inner(Need *need, Route *route, PyObject *proxy,
                                             PyObject *tied) {
    PyObject *inner = PyObject_CallOneArg(route->unwrap, proxy);
    PyObject *result = inner ? exchange_among(need, inner, tied) : NULL;
    Py_XDECREF(inner);
    Py_DECREF(route);
    return result;
}

static inline PyObject *exchange_among(Need *need, PyObject *source, PyObject *tied) {
    if ((PyObject *)Py_TYPE(source) == need->own_type) return Py_NewRef(source);
    Route *route = route_of(source);
    if (!route) return NULL;
    if (route->is_proxy) return exchange_inner(need, route, source, tied);
    bool is_own = route->carries.object && route->adapter == need->adapter;
    PyObject *result = is_own ? keep_own(need, route, source) : NULL;
    bool is_settled = is_own && (result || PyErr_Occurred());
    Tensor *tensor = is_settled ? NULL : import_unless_followed(route, source, need);
    if (tensor) {
        result =
            tied ? finish_once(need, route, source, tensor, tied) : finish(need, source, tensor);
        Py_DECREF(tensor);
        if (result && is_written(need) && tell_of_write(route, source) < 0) Py_CLEAR(result);
    } else if (!is_settled && !tied && route->adapter == need->adapter) {
        result = keep_refused(need, source);
    }
    Py_DECREF(route);
    return result;
}

DLB_FLATTEN PyObject *exchange(Need *need, PyObject *source) {
    return exchange_among(need, source, NULL);
}

static PyObject *need_exchange(PyObject *self, PyObject *source) {
    return exchange((Need *)self, source);
}

/* exchange_once(x, tied): sources that are one view of one memory get one result. */
static DLB_FLATTEN PyObject *need_exchange_once(PyObject *self, PyObject *const *args,
                                                Py_ssize_t nargs) {
    if (nargs != 2 || !PyDict_CheckExact(args[1])) {
        return PyErr_Format(PyExc_TypeError, "exchange_once needs a source and a dict");
    }
    return exchange_among((Need *)self, args[0], args[1]);
}

static PyObject *need_import(PyObject *self, PyObject *source) {
    Route *route = route_of(source);
    Tensor *tensor = route ? import_unless_followed(route, source, (Need *)self) : NULL;
    Py_XDECREF(route);
    return (PyObject *)tensor;
}

/* 1 if the contract takes the source as it is, 0 if Python must plan, or -1 on error. */
static int complies(const Need *need, const Route *route, Tensor *imported, PyObject *extents) {
    if (check_for_use(need, imported) < 0) return -1;
    if ((imported->flags & TENSOR_IS_COPY) || examine(need, imported)) return 0;
    int shown = shows_sign(route);
    if (shown) return shown < 0 ? -1 : 0;
    Tensor *fitted = fit_to_contract(need->contract, imported);
    if (!fitted) return -1;
    bool is_unchanged = fitted == imported;
    Py_DECREF(fitted);
    return !is_unchanged ? 0 : bind_names(need->contract, imported, extents) < 0 ? -1 : 1;
}

/* conform(x, extents, imports): `x` if it is a framework's own tensor and meets the contract. Or
 * else its import for Python to plan with, or None if it has none, as for a tracer or any other
 * source. The import is appended to `imports`, unless that is None. */
static PyObject *need_conform(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    Need *need = (Need *)self;
    if (nargs != 3 || !PyDict_CheckExact(args[1]) || !need->contract || need->target) {
        return PyErr_Format(PyExc_TypeError,
                            "conform needs a contract, a source, a dict and a list");
    }
    Route *route = route_of(args[0]);
    if (!route) return NULL;
    Tensor *imported = route->is_target ? import_along(route, args[0], need) : NULL;
    PyObject *result = NULL;
    if (imported) {
        int answer = complies(need, route, imported, args[1]);
        if (answer >= 0 && (args[2] == Py_None || !PyList_Append(args[2], (PyObject *)imported))) {
            result = Py_NewRef(answer ? args[0] : (PyObject *)imported);
        }
    } else if (!route->is_target || (route->carries.object && failed_ordinarily())) {
        PyErr_Clear();
        result = Py_NewRef(Py_None);
    }
    Py_XDECREF(imported);
    Py_DECREF(route);
    return result;
}

/* The planner's view. A contract's strides and names can be applied only at its own rank. */
static Tensor *tensor_for(const Need *need, PyObject *object) {
    Tensor *tensor = (Tensor *)object;
    if (Py_IS_TYPE(object, &TensorType) &&
        (!need->contract || dlb_rank_complies(tensor->view.ndim, &need->contract->terms))) {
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
METHOD(deliver, check_readable(tensor) < 0 ? NULL : hand_over(need, fit(need, tensor)))

static PyObject *need_examine(PyObject *self, PyObject *object) {
    if (!Py_IS_TYPE(object, &TensorType)) return PyErr_Format(PyExc_TypeError, "expected a Tensor");
    if (check_for_use((Need *)self, (Tensor *)object) < 0) return NULL;
    return PyLong_FromUnsignedLong(examine((Need *)self, (Tensor *)object));
}

static PyObject *need_bind_names(PyObject *self, PyObject *args) {
    const Need *need = (Need *)self;
    PyObject *object, *extents;
    if (!PyArg_ParseTuple(args, "OO!", &object, &PyDict_Type, &extents)) return NULL;
    Tensor *tensor = tensor_for(need, object);
    if (!tensor || (need->contract && bind_names(need->contract, tensor, extents) < 0)) return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"bind_names", need_bind_names, METH_VARARGS, NULL},
    {"exchange_once", DLB_METHOD(need_exchange_once), METH_FASTCALL, NULL},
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
    {"leaves", T_INT, offsetof(Need, leaves), READONLY, NULL},
    {"adapter", T_OBJECT, offsetof(Need, adapter), READONLY, NULL},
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
