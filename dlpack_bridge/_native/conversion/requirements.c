/* A Requirements: what one call asks of a tensor. Here are the tests and steps that Python's
 * planner uses, and the replay of its ordinary plans: deliver, or copy and deliver; and on a
 * device, order and deliver. */
#include "conversion.h"

static int convert_part(PyObject *object, PyTypeObject *type, void *out) {
    if (object == Py_None || PyObject_TypeCheck(object, type)) return convert_optional(object, out);
    PyErr_Format(PyExc_TypeError, "expected a %s or None", type->tp_name);
    return 0;
}

static _Atomic int64_t requirements_count;

static PyObject *reqs_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"target",     "contract",  "device",        "watched",
                               "replayed",   "asserted",  "may_discard",   "forbids_copy",
                               "has_stream", "stays_own", "target_copies", "ties",
                               "adapter",    "own_type",  "uncast",        NULL};
    PyObject *target, *contract, *uncast;
    Requirements *reqs = new_record(type, args, kwargs);
    if (!reqs) return NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOO&IIIipppppO&O&O", keywords, &target,
                                     &contract, convert_device, &reqs->device, &reqs->watched,
                                     &reqs->replayed, &reqs->asserted, &reqs->may_discard,
                                     &reqs->forbids_copy, &reqs->has_stream, &reqs->stays_own,
                                     &reqs->target_copies, &reqs->ties, convert_optional,
                                     &reqs->adapter, convert_optional, &reqs->own_type, &uncast) ||
        add_for_dtypes(uncast, 1, reqs->uncast) < 0 ||
        !convert_part(target, &TargetType, &reqs->target) ||
        !convert_part(contract, &ContractType, &reqs->contract)) {
        Py_CLEAR(reqs);
    }
    if (reqs) reqs->may_discard &= STATE_ALL;
    if (reqs) reqs->serial = atomic_fetch_add(&requirements_count, 1);
    return (PyObject *)reqs;
}

/* Those that few calls watch. */
static Py_NO_INLINE unsigned find_rare_mismatches(const Requirements *reqs, const Tensor *tensor) {
    unsigned found = MISMATCH_ALWAYS;
    if (!reqs->uncast[dtype_slot(tensor->view.dtype, tensor->flags & TENSOR_PADDED)]) {
        found |= MISMATCH_CAST;
    }
    if ((tensor->flags & (TENSOR_IS_COPY | TENSOR_READ_ONLY)) != TENSOR_IS_COPY) {
        found |= MISMATCH_SHARED;
    }
    if ((reqs->watched & MISMATCH_NOT_DENSE) && !dlb_is_dense(layout_of(tensor))) {
        found |= MISMATCH_NOT_DENSE;
    }
    if ((reqs->watched & MISMATCH_OVERLAP) && !dlb_is_non_overlapping(layout_of(tensor))) {
        found |= MISMATCH_OVERLAP;
    }
    return found;
}

unsigned find_mismatches(const Requirements *reqs, const Tensor *tensor) {
    unsigned found = tensor->flags & (TENSOR_READ_ONLY | TENSOR_PADDED | TENSOR_NO_MEMORY);
    if (found && tensor->extent.size == 0) found &= ~(unsigned)MISMATCH_READ_ONLY;
    if (!(tensor->flags & (TENSOR_IS_COPY | TENSOR_IMMUTABLE)) && tensor->extent.size) {
        found |= MISMATCH_MUTABLE;
    }
    if (!is_on_host(tensor)) found |= MISMATCH_OFF_HOST;
    if (memcmp(&tensor->view.device, &reqs->device, sizeof(DLDevice))) found |= MISMATCH_ELSEWHERE;
    if (reqs->watched & (MISMATCH_ALWAYS | MISMATCH_CAST | MISMATCH_SHARED | MISMATCH_NOT_DENSE |
                         MISMATCH_OVERLAP)) {
        found |= find_rare_mismatches(reqs, tensor);
    }
    if ((reqs->watched & MISMATCH_UNCLEAN_BOOLS) && has_unclean_bools(tensor)) {
        found |= MISMATCH_UNCLEAN_BOOLS;
    }
    if (reqs->target) found |= target_mismatches(reqs->target, tensor);
    if (reqs->contract) found |= contract_mismatches(reqs->contract, tensor);
    return found & reqs->watched;
}

/* A copy keeps the source's dim order where that is allowed. */
static void copy_strides(const Requirements *reqs, const Tensor *tensor, int64_t *strides) {
    if (reqs->contract && required_strides(reqs->contract, tensor, strides)) return;
    if (reqs->target && reqs->target->layouts == LAYOUTS_CONTIGUOUS) {
        dlb_canonical_strides(tensor->view.ndim, tensor->view.shape, NULL, strides);
    } else {
        nearest_dense_strides(tensor, strides);
    }
}

static uint64_t copy_alignment(const Requirements *reqs, const Tensor *tensor) {
    if (reqs->target) return target_alignment(reqs->target, tensor);
    return reqs->contract ? reqs->contract->terms.align : 0;
}

/* The view that is delivered, of a tensor that has no mismatch. */
static Tensor *fit(const Requirements *reqs, Tensor *tensor) {
    if (reqs->target && !reqs->contract) return fit_to_target(reqs->target, tensor);
    tensor = reqs->contract ? fit_to_contract(reqs->contract, tensor) : (Tensor *)Py_NewRef(tensor);
    if (tensor && reqs->target) Py_SETREF(tensor, fit_to_target(reqs->target, tensor));
    if (tensor && (reqs->asserted & ~tensor->flags) && is_opaque(tensor)) {
        Py_SETREF(tensor, view_of(tensor));
        if (tensor) tensor->flags |= reqs->asserted;
    }
    return tensor;
}

static bool has_check(const Requirements *reqs) {
    if (reqs->target) return reqs->target->check || reqs->target->delivery == DELIVER_NDARRAY;
    return reqs->contract && reqs->contract->names_repeat;
}

/* Raises for what no mismatch describes. */
static int check(const Requirements *reqs, Tensor *fitted) {
    if (!has_check(reqs)) return 0;
    if (reqs->target) return check_for_target(reqs->target, fitted);
    PyObject *extents = PyDict_New();
    int result = extents ? bind_names(reqs->contract, fitted, extents) : -1;
    Py_XDECREF(extents);
    return result;
}

/* Steals `fitted`. */
static PyObject *deliver(const Requirements *reqs, Tensor *fitted) {
    if (!fitted || !reqs->target) return (PyObject *)fitted;
    PyObject *result = hand_to_target(reqs->target, fitted);
    Py_DECREF(fitted);
    return result;
}

/* Steals `planned`. */
static int check_planned(const Requirements *reqs, Tensor *planned) {
    Tensor *fitted = planned ? fit(reqs, planned) : NULL;
    int result = fitted ? check(reqs, fitted) : -1;
    Py_XDECREF(fitted);
    Py_XDECREF(planned);
    return result;
}

/* Consumes a peeked capsule, makes a copy, or both. NULL with no exception: a copy would not do. */
static Py_NO_INLINE Tensor *replay(const Requirements *reqs, Tensor *tensor, unsigned found) {
    Tensor *copy = NULL;
    if (found != MISMATCH_PEEKED) {
        int64_t strides[DLB_MAX_NDIM];
        copy_strides(reqs, tensor, strides);
        if (!(copy = meta_of_copy(tensor, strides))) return NULL;
    }
    /* A check may keep what it is shown, so it is not shown the meta tensor that gets the memory.
     */
    if ((copy && find_mismatches(reqs, copy) != MISMATCH_META) ||
        (has_check(reqs) && check_planned(reqs, view_of(copy ? copy : tensor)) < 0)) {
        Py_XDECREF(copy);
        return NULL;
    }
    tensor = found & MISMATCH_PEEKED ? consume_peeked(tensor) : (Tensor *)Py_NewRef(tensor);
    if (!copy) return tensor;
    if (!tensor || make_copy(copy, tensor, copy_alignment(reqs, copy)) < 0) Py_CLEAR(copy);
    Py_XDECREF(tensor);
    return copy;
}

static PyObject *ask_for_order_step(const void *question) {
    PyObject *const *pair = question;
    return call_hook(HOOK_ORDER_STEP, "(OO)", pair[0], pair[1]);
}

/* With nothing to mend, the plan depends on the device alone. The check does not. */
static Py_NO_INLINE PyObject *order_and_deliver(Requirements *reqs, Tensor *tensor) {
    PyObject *question[] = {(PyObject *)tensor, (PyObject *)reqs};
    DLDevice device = tensor->view.device;
    int64_t words[] = {reqs->serial, device.device_type, device.device_id};
    PyObject *order =
        recall_words(HOOK_ORDER_STEP, words, Py_ARRAY_LENGTH(words), ask_for_order_step, question);
    Tensor *ready = order ? fit(reqs, tensor) : NULL;
    if (ready && check(reqs, ready) < 0) Py_CLEAR(ready);
    if (ready && order != Py_None) {
        PyObject *args[] = {(PyObject *)reqs, (PyObject *)ready};
        Py_SETREF(ready, expect_type(PyObject_Vectorcall(order, args, 2, NULL), &TensorType));
    }
    Py_XDECREF(order);
    if (!ready) return NULL;
    PyObject *result = deliver(reqs, ready);
    if (result || !failed_ordinarily()) return result;
    return call_hook(HOOK_DELIVERY_FAILED, "(OON)", reqs, tensor, take_exception());
}

/* A plain import reads nothing, so its storage is checked when the Tensor is used. */
static int check_for_use(const Requirements *reqs, const Tensor *tensor) {
    return tensor->storage && (reqs->target || reqs->contract) ? check_storage(tensor) : 0;
}

/* `tensor` is the import of `source`. */
PyObject *finish(Requirements *reqs, PyObject *source, Tensor *tensor) {
    /* A fresh import cannot have moved, so a hand-off need not ask for the storage's address. */
    bool is_handed_on = reqs->target && !Py_IS_TYPE(source, &TensorType);
    if (!(is_handed_on && storage_is_long_enough(tensor)) && check_for_use(reqs, tensor) < 0) {
        return NULL;
    }
    return finish_with_mismatches(reqs, source, tensor, find_mismatches(reqs, tensor));
}

/* Steals `result`, and gives it back once `track_copies` knows of the copies that it took. */
static DLB_RARE PyObject *note_replayed(Requirements *reqs, Tensor *tensor, unsigned found,
                                        PyObject *result) {
    PyObject *noted = result ? call_hook(HOOK_NOTE_REPLAYED, "(OOI)", tensor, reqs, found) : NULL;
    if (!noted) Py_CLEAR(result);
    Py_XDECREF(noted);
    return result;
}

/* The plan of a tensor with no mismatch. */
static PyObject *check_and_deliver(Requirements *reqs, PyObject *source, Tensor *tensor) {
    Tensor *fitted = fit(reqs, tensor);
    if (fitted && check(reqs, fitted) < 0) Py_CLEAR(fitted);
    /* An immutable tensor of the target's own type is the result, unless its strides change. */
    if (fitted && reqs->target && (PyObject *)Py_TYPE(source) == reqs->target->frozen_type &&
        tensor->extent.size > 1 && !(tensor->flags & TENSOR_IS_COPY)) {
        Py_DECREF(fitted);
        return Py_NewRef(source);
    }
    return deliver(reqs, fitted);
}

PyObject *finish_with_mismatches(Requirements *reqs, PyObject *source, Tensor *tensor,
                                 unsigned found) {
    PyObject *result;
    Tensor *ready;
    if (!found) {
        result = check_and_deliver(reqs, source, tensor);
        if (!reqs->target_copies) return result;
    } else if (!(found & ~(unsigned)(MISMATCH_OFF_HOST | MISMATCH_ALWAYS)) &&
               !(tensor->flags & TENSOR_IS_COPY)) {
        result = order_and_deliver(reqs, tensor);
    } else if (!(found & ~reqs->replayed) && (ready = replay(reqs, tensor, found))) {
        Py_SETREF(ready, fit(reqs, ready));
        result = deliver(reqs, ready);
    } else {
        return PyErr_Occurred() ? NULL : call_hook(HOOK_EXECUTE, "(OOO)", tensor, reqs, source);
    }
    return is_tracking() ? note_replayed(reqs, tensor, found, result) : result;
}

/* The tensor is ours already, so there is nothing to import. */
PyObject *finish_our_own(Requirements *reqs, Tensor *source) {
    Tensor *tensor = without_copy_flag(source);
    PyObject *result = tensor ? finish(reqs, (PyObject *)source, tensor) : NULL;
    Py_XDECREF(tensor);
    return result;
}

/* What tells one view of memory from another, as a key. */
static PyObject *identity_of(const Tensor *tensor, const DispatchEntry *entry) {
    const DLTensor *view = &tensor->view;
    /* On a device, two frameworks may have it ready on different streams. */
    uint64_t fields[5] = {(uintptr_t)view->data, view->byte_offset, 0, tensor->flags,
                          is_on_host(tensor) ? 0 : (uintptr_t)entry->adapter};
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
static Py_NO_INLINE PyObject *finish_once(Requirements *reqs, const DispatchEntry *entry,
                                          PyObject *source, Tensor *tensor, PyObject *tied) {
    if (!reqs->ties || !tensor->extent.size ||
        (tensor->flags & (TENSOR_NO_MEMORY | TENSOR_IS_COPY))) {
        return finish(reqs, source, tensor);
    }
    PyObject *key = identity_of(tensor, entry), *result = NULL;
    PyObject *earlier = key ? PyDict_GetItemWithError(tied, key) : NULL;
    if (earlier) {
        result = PySequence_GetItem(earlier, 0);
    } else if (!PyErr_Occurred() && (result = finish(reqs, source, tensor))) {
        PyObject *pair = PyTuple_Pack(2, result, tensor);
        if (!pair || PyDict_SetItem(tied, key, pair) < 0) Py_CLEAR(result);
        Py_XDECREF(pair);
    }
    Py_XDECREF(key);
    return result;
}

/* For a tensor that is the target's own already. NULL with no exception: it takes the usual way. */
static Py_NO_INLINE PyObject *convert_own(Requirements *reqs, const DispatchEntry *entry,
                                          PyObject *source) {
    int has_state = affirms(&entry->has_state, source);
    PyObject *kept = has_state > 0 ? call_hook(HOOK_CONVERT_OWN, "(OO)", source, reqs) : NULL;
    if (kept == Py_None) Py_CLEAR(kept);
    return kept;
}

/* For one whose import has just failed. That failure stands, unless it may stay as it is. */
static DLB_RARE PyObject *convert_refused(Requirements *reqs, PyObject *source) {
    if (!failed_ordinarily()) return NULL;
    PyObject *failure = take_exception();
    PyObject *kept = call_hook(HOOK_CONVERT_REFUSED, "(OO)", source, reqs);
    kept == Py_None ? restore_exception(failure) : Py_DECREF(failure);
    if (kept == Py_None) Py_CLEAR(kept);
    return kept;
}

static PyObject *convert_among(Requirements *reqs, PyObject *source, PyObject *tied);

/* Steals `entry`. */
static Py_NO_INLINE PyObject *convert_inner(Requirements *reqs, DispatchEntry *entry,
                                            PyObject *proxy, PyObject *tied) {
    PyObject *inner = PyObject_CallOneArg(entry->unwrap, proxy);
    PyObject *result = inner ? convert_among(reqs, inner, tied) : NULL;
    Py_XDECREF(inner);
    Py_DECREF(entry);
    return result;
}

static inline PyObject *convert_among(Requirements *reqs, PyObject *source, PyObject *tied) {
    if ((PyObject *)Py_TYPE(source) == reqs->own_type) return Py_NewRef(source);
    DispatchEntry *entry = dispatch_entry(source);
    if (!entry) return NULL;
    if (entry->is_proxy) return convert_inner(reqs, entry, source, tied);
    bool is_own = entry->has_state.object && entry->adapter == reqs->adapter;
    PyObject *result = is_own ? convert_own(reqs, entry, source) : NULL;
    bool is_settled = is_own && (result || PyErr_Occurred());
    Tensor *tensor = is_settled ? NULL : import_unless_followed(entry, source, reqs);
    if (tensor) {
        result =
            tied ? finish_once(reqs, entry, source, tensor, tied) : finish(reqs, source, tensor);
        Py_DECREF(tensor);
        if (result && is_written(reqs) && tell_of_write(entry, source) < 0) Py_CLEAR(result);
    } else if (!is_settled && !tied && entry->adapter == reqs->adapter) {
        result = convert_refused(reqs, source);
    }
    Py_DECREF(entry);
    return result;
}

DLB_FLATTEN PyObject *convert_source(Requirements *reqs, PyObject *source) {
    return convert_among(reqs, source, NULL);
}

static PyObject *reqs_convert(PyObject *self, PyObject *source) {
    return convert_source((Requirements *)self, source);
}

/* convert_once(x, tied): sources that are one view of one memory get one result. */
static DLB_FLATTEN PyObject *reqs_convert_once(PyObject *self, PyObject *const *args,
                                               Py_ssize_t nargs) {
    if (nargs != 2 || !PyDict_CheckExact(args[1])) {
        return PyErr_Format(PyExc_TypeError, "exchange_once needs a source and a dict");
    }
    return convert_among((Requirements *)self, args[0], args[1]);
}

static PyObject *reqs_import(PyObject *self, PyObject *source) {
    DispatchEntry *entry = dispatch_entry(source);
    Tensor *tensor = entry ? import_unless_followed(entry, source, (Requirements *)self) : NULL;
    Py_XDECREF(entry);
    return (PyObject *)tensor;
}

/* 1 if the contract takes the source as it is, 0 if Python must plan, or -1 on error. */
static int complies(const Requirements *reqs, const DispatchEntry *entry, Tensor *imported,
                    PyObject *extents) {
    if (check_for_use(reqs, imported) < 0) return -1;
    if ((imported->flags & TENSOR_IS_COPY) || find_mismatches(reqs, imported)) return 0;
    int shown = may_be_tracing(entry);
    if (shown) return shown < 0 ? -1 : 0;
    Tensor *fitted = fit_to_contract(reqs->contract, imported);
    if (!fitted) return -1;
    bool is_unchanged = fitted == imported;
    Py_DECREF(fitted);
    return !is_unchanged ? 0 : bind_names(reqs->contract, imported, extents) < 0 ? -1 : 1;
}

/* conform(x, extents, imports): `x` if it is a framework's own tensor and meets the contract. Or
 * else its import for Python to plan with, or None if it has none, as for a tracer or any other
 * source. The import is appended to `imports`, unless that is None. */
static PyObject *reqs_conform(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    Requirements *reqs = (Requirements *)self;
    if (nargs != 3 || !PyDict_CheckExact(args[1]) || !reqs->contract || reqs->target) {
        return PyErr_Format(PyExc_TypeError,
                            "conform needs a contract, a source, a dict and a list");
    }
    DispatchEntry *entry = dispatch_entry(args[0]);
    if (!entry) return NULL;
    Tensor *imported = entry->is_target ? import_along(entry, args[0], reqs) : NULL;
    PyObject *result = NULL;
    if (imported) {
        int answer = complies(reqs, entry, imported, args[1]);
        if (answer >= 0 && (args[2] == Py_None || !PyList_Append(args[2], (PyObject *)imported))) {
            result = Py_NewRef(answer ? args[0] : (PyObject *)imported);
        }
    } else if (!entry->is_target || (entry->has_state.object && failed_ordinarily())) {
        PyErr_Clear();
        result = Py_NewRef(Py_None);
    }
    Py_XDECREF(imported);
    Py_DECREF(entry);
    return result;
}

/* The planner's view. A contract's strides and names can be applied only at its own rank. */
static Tensor *tensor_for(const Requirements *reqs, PyObject *object) {
    Tensor *tensor = (Tensor *)object;
    if (Py_IS_TYPE(object, &TensorType) &&
        (!reqs->contract || dlb_rank_complies(tensor->view.ndim, &reqs->contract->terms))) {
        return tensor;
    }
    PyErr_Format(PyExc_TypeError, "expected a Tensor of the contract's rank");
    return NULL;
}

#define METHOD(name, expression)                                     \
    static PyObject *reqs_##name(PyObject *self, PyObject *object) { \
        const Requirements *reqs = (Requirements *)self;             \
        Tensor *tensor = tensor_for(reqs, object);                   \
        return tensor ? (PyObject *)(expression) : NULL;             \
    }

static PyObject *tuple_of_copy_strides(const Requirements *reqs, const Tensor *tensor) {
    int64_t strides[DLB_MAX_NDIM];
    copy_strides(reqs, tensor, strides);
    return tuple_of_dims(tensor->view.ndim, strides);
}

METHOD(copy_strides, tuple_of_copy_strides(reqs, tensor))
METHOD(copy_alignment, PyLong_FromUnsignedLongLong(copy_alignment(reqs, tensor)))
METHOD(fit, fit(reqs, tensor))
METHOD(check, check_planned(reqs, (Tensor *)Py_NewRef(tensor)) < 0 ? NULL : Py_NewRef(Py_None))
METHOD(deliver, check_readable(tensor) < 0 ? NULL : deliver(reqs, fit(reqs, tensor)))

static PyObject *reqs_find_mismatches(PyObject *self, PyObject *object) {
    if (!Py_IS_TYPE(object, &TensorType)) return PyErr_Format(PyExc_TypeError, "expected a Tensor");
    if (check_for_use((Requirements *)self, (Tensor *)object) < 0) return NULL;
    return PyLong_FromUnsignedLong(find_mismatches((Requirements *)self, (Tensor *)object));
}

static PyMethodDef methods[] = {
    {"convert_once", DLB_METHOD(reqs_convert_once), METH_FASTCALL, NULL},
    {"convert", reqs_convert, METH_O, NULL},
    {"conform", DLB_METHOD(reqs_conform), METH_FASTCALL, NULL},
    {"import_source", reqs_import, METH_O, NULL},
    {"find_mismatches", reqs_find_mismatches, METH_O, NULL},
    {"copy_strides", reqs_copy_strides, METH_O, NULL},
    {"copy_alignment", reqs_copy_alignment, METH_O, NULL},
    {"fit", reqs_fit, METH_O, NULL},
    {"check", reqs_check, METH_O, NULL},
    {"deliver", reqs_deliver, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"contract", T_OBJECT, offsetof(Requirements, contract), READONLY, NULL},
    {"may_discard", T_INT, offsetof(Requirements, may_discard), READONLY, NULL},
    {"adapter", T_OBJECT, offsetof(Requirements, adapter), READONLY, NULL},
    {"own_type", T_OBJECT, offsetof(Requirements, own_type), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject RequirementsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Requirements",
    .tp_basicsize = sizeof(Requirements),
    .tp_flags = RECORD_FLAGS | Py_TPFLAGS_BASETYPE,
    .tp_new = reqs_new,
    .tp_dealloc = dealloc_record,
    .tp_traverse = traverse_record,
    .tp_methods = methods,
    .tp_members = members,
};
