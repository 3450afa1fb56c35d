/* The importer: every source, for every caller and device, becomes a Tensor here. No data moves.
 * A bare capsule is only peeked at, and a source that needs a copy gives a meta tensor. */
#include "../devices/cuda.h"

#define REDIRECT_LIMIT 8

typedef struct {
    Requirements *reqs;
    const DispatchEntry
        *first;          /* that of the caller's own object, whose framework owns the memory */
    PyObject *unwrapper; /* the adapter that made the present source, or NULL */
    int redirects;
} Import;

/* The keywords of __dlpack__, in the order in which they are passed. */
enum { STREAM, MAX_VERSION, DL_DEVICE, COPY, KEYWORD_COUNT };
static PyObject *our_version, *keyword_names[1 << KEYWORD_COUNT];

int init_import(void) {
    const Name keywords[] = {NAME_stream, NAME_max_version, NAME_dl_device, NAME_copy};
    for (int set = 1; set < 1 << KEYWORD_COUNT; set++) {
        PyObject *chosen[KEYWORD_COUNT] = {0};
        Py_ssize_t count = 0;
        for (int at = 0; at < KEYWORD_COUNT; at++) {
            if (set >> at & 1) chosen[count++] = names[keywords[at]];
        }
        keyword_names[set] = PyTuple_Pack(count, chosen[0], chosen[1], chosen[2], chosen[3]);
        if (!keyword_names[set]) return -1;
    }
    our_version = Py_BuildValue("(ii)", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
    return our_version ? 0 : -1;
}

static Tensor *tensor_from_hook(PyObject *result) {
    return expect_type(result, &TensorType);
}

/* False for an interrupt or an exit, which must reach the caller whatever else could be tried. */
bool failed_ordinarily(void) {
    return PyErr_ExceptionMatches(PyExc_Exception);
}

/* Passes those of the first `count` values that are not None. */
static PyObject *call_dlpack(PyObject *producer, PyObject *const *values, int count) {
    PyObject *args[1 + KEYWORD_COUNT] = {producer};
    int set = 0, given = 0;
    for (int at = 0; at < count; at++) {
        if (values[at] == Py_None) continue;
        set |= 1 << at;
        args[++given] = values[at];
    }
    return PyObject_VectorcallMethod(names[NAME___dlpack__], args, 1, keyword_names[set]);
}

/* Steals `capsule`. */
static Tensor *take_capsule(PyObject *capsule) {
    Tensor *tensor = tensor_from_capsule(capsule);
    if (tensor) {
        Py_DECREF(capsule);
    } else {
        call_deleter(release_object, capsule);
    }
    return tensor;
}

/* An old producer is asked again with fewer keywords, and so may ignore `dl_device` and `copy`. The
 * stream is never dropped: without it the data might not be ready. */
static Tensor *negotiate(PyObject *producer, PyObject *const values[KEYWORD_COUNT]) {
    int count = KEYWORD_COUNT;
    PyObject *capsule;
    while (!(capsule = call_dlpack(producer, values, count))) {
        while (count > MAX_VERSION && values[count - 1] == Py_None) count--;
        if (count == MAX_VERSION || !(PyErr_ExceptionMatches(PyExc_TypeError) ||
                                      PyErr_ExceptionMatches(PyExc_NotImplementedError))) {
            return NULL;
        }
        PyErr_Clear();
        count = count > DL_DEVICE ? DL_DEVICE : MAX_VERSION;
    }
    return take_capsule(capsule);
}

/* Steals both. The export would keep the whole source alive, with its graph and its attributes. */
static Tensor *holding_only(Tensor *tensor, const DispatchEntry *entry, PyObject *storage) {
    let_go_of_resource(tensor);
    also_keep(tensor, storage);
    watch_storage(tensor, entry, storage);
    return tensor;
}

/* Steals `tensor`. Not every export keeps its memory alive, so its storage or source is held. */
static Py_NO_INLINE Tensor *holding(Tensor *tensor, const DispatchEntry *entry, PyObject *source) {
    if (!tensor || entry->export_holds_memory) return tensor;
    PyObject *storage = entry->storage.object ? ask(&entry->storage, source) : NULL;
    if (storage && lies_within(tensor, entry, storage)) return holding_only(tensor, entry, storage);
    if (!entry->storage.object || entry->may_export_elsewhere) {
        PyErr_Clear();
        Py_XDECREF(storage);
        set_owner(tensor, source);
        return tensor;
    }
    PyObject *both = storage ? Py_BuildValue("(ON)", source, storage) : NULL;
    if (both) set_owner(tensor, both);
    if (both) watch_storage(tensor, entry, storage);
    if (!both) Py_CLEAR(tensor);
    Py_XDECREF(both);
    return tensor;
}

/* A producer that packs a new buffer for each export need not say so. Two live exports show it. */
static Py_NO_INLINE Tensor *flag_if_repacked(Tensor *tensor, PyObject *source,
                                             PyObject *const values[KEYWORD_COUNT]) {
    if (!tensor->extent.size || (tensor->flags & TENSOR_IS_COPY)) return tensor;
    Tensor *again = negotiate(source, values);
    if (again && again->view.data != tensor->view.data) tensor->flags |= TENSOR_IS_COPY;
    if (!again && !failed_ordinarily()) Py_CLEAR(tensor);
    if (!again && tensor) PyErr_Clear(); /* it can be exported only once */
    Py_XDECREF(again);
    return tensor;
}

static Tensor *pull_capsule(const DispatchEntry *entry, PyObject *source, const Requirements *reqs,
                            PyObject *stream) {
    bool must_not_copy = entry->takes_copy && reqs->forbids_copy;
    PyObject *values[] = {stream, entry->takes_version ? our_version : Py_None, Py_None,
                          must_not_copy ? Py_False : Py_None};
    Tensor *tensor = negotiate(source, values);
    /* A versioned capsule has a flag for copies. That is believed, unless a write depends on it. */
    if (tensor && must_not_copy && (came_as_legacy(tensor) || is_written(reqs))) {
        tensor = flag_if_repacked(tensor, source, values);
    }
    return holding(tensor, entry, source);
}

/* With the storage held, the table need only lend its description. */
static Tensor *borrow_from_table(const DispatchEntry *entry, PyObject *source) {
    DLTensor lent;
    PyObject *storage = ask(&entry->storage, source);
    if (!storage) return NULL;
    bool failed = entry->table->dltensor_from_py_object_no_sync(source, &lent);
    Tensor *tensor = failed ? NULL : tensor_from_descriptor(&lent, 0);
    if (tensor) return holding_only(tensor, entry, storage);
    Py_DECREF(storage);
    return NULL;
}

static Tensor *pull_from_table(const DispatchEntry *entry, PyObject *source) {
    DLManagedTensorVersioned *managed = NULL;
    Tensor *tensor = NULL;
    if (entry->storage.object && entry->table->dltensor_from_py_object_no_sync) {
        tensor = borrow_from_table(entry, source);
    } else if (entry->table->managed_tensor_from_py_object_no_sync(source, &managed) == 0) {
        tensor = tensor_from_managed(managed);
        if (entry->storage.object) tensor = holding(tensor, entry, source);
    }
    if (tensor || PyErr_Occurred()) return tensor;
    return raise_error(HOOK_BRIDGE_ERROR, "the C exchange table of %.100s failed without a reason",
                       Py_TYPE(source)->tp_name);
}

/* An adapter's export gives a capsule, or a Tensor that holds the source. */
static Py_NO_INLINE Tensor *pull_export(const DispatchEntry *entry, PyObject *source) {
    PyObject *given = PyObject_CallOneArg(entry->export, source);
    if (!given || Py_IS_TYPE(given, &TensorType)) return (Tensor *)given;
    return holding(take_capsule(given), entry, source);
}

/* Steals `view`. */
static Py_NO_INLINE Tensor *pull_buffer(PyObject *view) {
    if (!view) return NULL;
    Tensor *tensor = tensor_from_memoryview(view);
    if (!tensor && !PyErr_Occurred()) {
        tensor = tensor_from_hook(call_hook(HOOK_IMPORT_BYTE_STRIDED, "(O)", view));
    }
    Py_DECREF(view);
    return tensor;
}

/* 1, 0, or -1 on error. An instance may have the method though its type has none. */
static int has_dlpack(const DispatchEntry *entry, PyObject *source) {
    if (entry->has_dlpack) return 1;
    PyObject *method;
    int found = PyObject_GetOptionalAttr(source, names[NAME___dlpack__], &method);
    Py_XDECREF(method);
    return found;
}

static bool came_as_copy(const Tensor *tensor) {
    return (tensor->flags & (TENSOR_IS_COPY | TENSOR_META)) == TENSOR_IS_COPY;
}

static bool is_forbidden_copy(const Tensor *tensor, const Requirements *reqs) {
    return reqs->forbids_copy && came_as_copy(tensor);
}

/* NULL with no exception: the tensor is on another kind of device. */
static StreamPolicy *stream_policy_of(const Tensor *tensor, const DispatchEntry *entry,
                                      const Import *import) {
    if (!is_cuda(tensor->view.device.device_type)) return NULL;
    return recall_stream_policy(import->reqs, entry->streams, import->first->streams,
                                tensor->view.device);
}

/* Steals a tensor that came with no stream asked. NULL with no exception: it must be asked for. */
static Py_NO_INLINE Tensor *accept_unordered(Tensor *tensor, const DispatchEntry *entry,
                                             const Import *import) {
    if (is_on_host(tensor)) return tensor;
    StreamPolicy *policy = stream_policy_of(tensor, entry, import);
    if (!policy) Py_CLEAR(tensor);
    if (policy) tensor = receive_unordered(policy, tensor);
    Py_XDECREF(policy);
    return tensor;
}

/* By the table, the adapter's export or the buffer, for a type whose __dlpack__ is slow, faulty or
 * missing. None orders streams. NULL with no exception: __dlpack__ must be asked, and has the last
 * word on any failure. */
static Py_NO_INLINE DLB_FLATTEN Tensor *pull_quickly(const DispatchEntry *entry, PyObject *source,
                                                     const Import *import) {
    Tensor *tensor = entry->table    ? pull_from_table(entry, source)
                     : entry->export ? pull_export(entry, source)
                                     : pull_buffer(PyMemoryView_FromObject(source));
    if (tensor && is_on_host(tensor) && !is_forbidden_copy(tensor, import->reqs)) return tensor;
    if (!tensor && (!PyErr_Occurred() || !failed_ordinarily())) return NULL;
    PyObject *failure = tensor ? NULL : take_exception();
    int can_ask = has_dlpack(entry, source);
    if (failure) {
        can_ask ? Py_DECREF(failure) : restore_exception(failure);
        return NULL;
    }
    if ((can_ask > 0 || (!can_ask && entry->export)) && !is_on_host(tensor)) {
        return accept_unordered(tensor, entry, import);
    }
    if (!can_ask && is_on_host(tensor)) return tensor;
    if (!can_ask) {
        raise_error(HOOK_DEVICE_ERROR,
                    "%.100s is on %s:%d and offers only the C exchange table, which does not "
                    "synchronise; it needs a __dlpack__ method",
                    Py_TYPE(source)->tp_name,
                    dlb_device_info_of(tensor->view.device.device_type)->name,
                    tensor->view.device.device_id);
    }
    Py_DECREF(tensor);
    return NULL;
}

/* Negative unless it is a plain number in range. */
static int32_t claimed(PyObject *claim, int at) {
    int overflow;
    bool is_pair = PyTuple_Check(claim) && PyTuple_GET_SIZE(claim) == 2;
    if (!is_pair || !PyLong_Check(PyTuple_GET_ITEM(claim, at))) return -1;
    long number = PyLong_AsLongAndOverflow(PyTuple_GET_ITEM(claim, at), &overflow);
    return number == (int32_t)number ? (int32_t)number : -1;
}

static PyObject *stream_for_claim(PyObject *claim, const DispatchEntry *entry,
                                  const Import *import) {
    int32_t type = claimed(claim, 0), id = type == kDLCPU ? 0 : claimed(claim, 1);
    PyObject *exporter = entry->streams, *owner = import->first->streams;
    if (type == kDLCPU) Py_RETURN_NONE;
    if (!is_cuda(type) || id < 0) {
        return call_hook(HOOK_STREAM_TO_ASK, "(OOOO)", claim, exporter, owner, import->reqs);
    }
    StreamPolicy *policy =
        recall_stream_policy(import->reqs, exporter, owner, (DLDevice){type, id});
    PyObject *stream = policy ? stream_for_producer(policy) : NULL;
    Py_XDECREF(policy);
    return stream;
}

/* Chosen by the device that the producer claims. The capsule has the last word. */
static PyObject *stream_to_ask(const DispatchEntry *entry, PyObject *source, const Import *import) {
    PyObject *method, *claim = PyObject_CallMethodNoArgs(source, names[NAME___dlpack_device__]);
    if (!claim) {
        if (!PyErr_ExceptionMatches(PyExc_AttributeError)) return NULL;
        PyObject *failure = take_exception();
        int found = PyObject_GetOptionalAttr(source, names[NAME___dlpack_device__], &method);
        Py_XDECREF(method);
        found > 0 ? restore_exception(failure) : Py_DECREF(failure);
        return found ? NULL : Py_NewRef(Py_None);
    }
    PyObject *stream = stream_for_claim(claim, entry, import);
    Py_DECREF(claim);
    return stream;
}

static Py_NO_INLINE Tensor *arrive_on_device(Tensor *tensor, const DispatchEntry *entry,
                                             PyObject *source, PyObject *stream,
                                             const Import *import) {
    StreamPolicy *policy =
        PyCapsule_CheckExact(source) ? NULL : stream_policy_of(tensor, entry, import);
    if (policy) {
        tensor = Py_IS_TYPE(source, &TensorType) ? receive_our_own(policy, tensor)
                                                 : receive(policy, tensor, stream);
        Py_DECREF(policy);
        return tensor;
    }
    PyObject *arrived =
        PyErr_Occurred() ? NULL : call_hook(HOOK_ARRIVED, "(OOO)", tensor, source, import->reqs);
    Py_DECREF(tensor);
    return tensor_from_hook(arrived);
}

/* Steals `tensor`. */
static Tensor *arrive(Tensor *tensor, const DispatchEntry *entry, PyObject *source,
                      PyObject *stream, const Import *import) {
    if (!tensor || is_on_host(tensor)) return tensor;
    return arrive_on_device(tensor, entry, source, stream, import);
}

static Py_NO_INLINE Tensor *pull_from_producer(const DispatchEntry *entry, PyObject *source,
                                               const Import *import) {
    if (entry->exports_eagerly && !entry->table && !entry->export && !import->reqs->has_stream) {
        Tensor *tensor = pull_capsule(entry, source, import->reqs, Py_None);
        if (tensor) tensor = accept_unordered(tensor, entry, import);
        if (tensor || PyErr_Occurred()) return tensor;
    }
    PyObject *stream = stream_to_ask(entry, source, import);
    if (!stream) return NULL;
    Tensor *tensor = pull_capsule(entry, source, import->reqs, stream);
    tensor = arrive(tensor, entry, source, stream, import);
    Py_DECREF(stream);
    return tensor;
}

/* NULL with no exception: the source has no such interface. */
static Py_NO_INLINE Tensor *pull_interface(Name name, Hook hook, PyObject *source,
                                           const Import *import) {
    PyObject *interface;
    if (PyObject_GetOptionalAttr(source, names[name], &interface) <= 0) return NULL;
    Tensor *tensor = NULL;
    if (interface != Py_None) {
        tensor = tensor_from_hook(
            call_hook(hook, "(OOOO)", source, interface, import->first->streams, import->reqs));
    }
    Py_DECREF(interface);
    return tensor;
}

static Tensor *pull_our_own(const DispatchEntry *entry, Tensor *tensor, const Import *import) {
    /* An adapter's meta tensor says how its memory is made. */
    bool deferred = import->redirects && (tensor->flags & TENSOR_META) && tensor->context;
    if (deferred) return (Tensor *)Py_NewRef(tensor);
    if (check_has_memory(tensor) < 0) return NULL;
    return arrive(without_copy_flag(tensor), entry, (PyObject *)tensor, Py_None, import);
}

static Tensor *redirect(const DispatchEntry *from, PyObject *source, Import *import);

/* The object whose own __dlpack__ this is, if not `source`. NULL with no exception if none. */
static PyObject *fronted_by(PyObject *source, PyObject *method) {
    PyObject *own, *inner = PyMethod_Check(method)      ? PyMethod_GET_SELF(method)
                            : PyCFunction_Check(method) ? PyCFunction_GET_SELF(method)
                                                        : NULL;
    if (!inner || inner == source ||
        PyObject_GetOptionalAttr(inner, names[NAME___dlpack__], &own) <= 0) {
        return NULL;
    }
    int same = PyObject_RichCompareBool(own, method, Py_EQ);
    Py_DECREF(own);
    return same > 0 ? Py_NewRef(inner) : NULL;
}

/* A proxy that forwards the method would hide its tensor from that framework's guards. */
static Py_NO_INLINE Tensor *pull_from_instance(const DispatchEntry *entry, PyObject *source,
                                               Import *import) {
    PyObject *method;
    if (PyObject_GetOptionalAttr(source, names[NAME___dlpack__], &method) <= 0) return NULL;
    PyObject *inner = fronted_by(source, method);
    Py_DECREF(method);
    DispatchEntry *inner_entry = inner ? dispatch_entry(inner) : NULL;
    bool is_known = inner_entry && inner_entry->adapter != Py_None;
    Py_XDECREF(inner_entry);
    if (!is_known) {
        Py_XDECREF(inner);
        return PyErr_Occurred() ? NULL : pull_from_producer(entry, source, import);
    }
    Tensor *tensor = redirect(entry, inner, import);
    if (tensor) Py_SETREF(tensor, view_holding(tensor, source)); /* it may own the memory */
    return tensor;
}

#define TRY(attempt)                                   \
    do {                                               \
        Tensor *pulled = attempt;                      \
        if (pulled || PyErr_Occurred()) return pulled; \
    } while (0)

/* The order of protocols. */
static Tensor *pull(const DispatchEntry *entry, PyObject *source, Import *import) {
    if (entry->is_ndarray) {
        TRY(tensor_from_ndarray(source));
        return tensor_from_hook(call_hook(HOOK_IMPORT_BYTE_STRIDED, "(O)", source));
    }
    if (Py_IS_TYPE(source, &TensorType)) return pull_our_own(entry, (Tensor *)source, import);
    if (PyCapsule_CheckExact(source)) {
        /* The caller's own must stay usable after a refusal. */
        if (!import->redirects) return peek_capsule(source);
        return arrive(tensor_from_capsule(source), entry, source, Py_None, import);
    }
    if (entry->table || entry->export || entry->lends_buffer)
        TRY(pull_quickly(entry, source, import));
    if (entry->has_dlpack) return pull_from_producer(entry, source, import);
    TRY(pull_from_instance(entry, source, import));
    TRY(pull_interface(NAME___cuda_array_interface__, HOOK_IMPORT_CUDA_INTERFACE, source, import));
    TRY(pull_buffer(exported_buffer(source)));
    TRY(pull_interface(NAME___array_interface__, HOOK_IMPORT_INTERFACE, source, import));
    return redirect(entry, call_hook(HOOK_STAND_IN, "(OO)", source, import->reqs), import);
}

static Tensor *follow(const DispatchEntry *entry, PyObject *source, Import *import);

/* Steals `source`, which stands in for another and has guards of its own. */
static Py_NO_INLINE Tensor *redirect(const DispatchEntry *from, PyObject *source, Import *import) {
    if (!source) return NULL;
    DispatchEntry *entry =
        ++import->redirects <= REDIRECT_LIMIT
            ? dispatch_entry(source)
            : raise_error(HOOK_BRIDGE_ERROR, "a source is wrapped more than %d times",
                          REDIRECT_LIMIT);
    Tensor *tensor = entry ? follow(entry, source, import) : NULL;
    /* A remedy's result is of the same framework, and says nothing of what follows the source. */
    if (tensor && entry->adapter != from->adapter && refuse_loss(entry, source, import->reqs) < 0) {
        Py_CLEAR(tensor);
    }
    Py_XDECREF(entry);
    Py_DECREF(source);
    return tensor;
}

static PyObject *apply_remedy(const Guard *guard, PyObject *source, int may_discard) {
    return PyObject_CallOneArg(guard->state & may_discard ? guard->detach : guard->remedy, source);
}

/* After a failure, another source to try. Otherwise the failure stands, unless a guard names it. */
static DLB_RARE PyObject *recover(const DispatchEntry *entry, PyObject *source, int may_discard) {
    if (!failed_ordinarily()) return NULL;
    PyObject *failure = take_exception();
    const Guard *guard = NULL;
    for (unsigned one = 1; one <= entry->all && !guard && !PyErr_Occurred(); one <<= 1) {
        if (find_objection(entry, one, source, NULL, &guard) < 0 && failed_ordinarily()) {
            PyErr_Clear();
        }
    }
    PyObject *other = guard ? apply_remedy(guard, source, may_discard) : NULL;
    if (other == source) Py_CLEAR(other);
    other || PyErr_Occurred() ? Py_DECREF(failure) : restore_exception(failure);
    return other;
}

/* Only the caller's own framework can keep what a source carries, and not one that it wraps. */
static bool is_inside_own(const DispatchEntry *entry, const Import *import) {
    return import->reqs->stays_own && entry->adapter != import->first->adapter;
}

static Tensor *pull_guarded(const DispatchEntry *entry, PyObject *source, Import *import) {
    const Guard *guard = NULL;
    bool stopped = entry->before && find_objection(entry, entry->before, source, NULL, &guard);
    Tensor *tensor = stopped ? NULL : pull(entry, source, import);
    if (!entry->all) return tensor;
    int may_discard = is_inside_own(entry, import) ? 0 : import->reqs->may_discard;
    if (tensor) {
        unsigned set = entry->after[dtype_slot(tensor->view.dtype, tensor->flags & TENSOR_PADDED)];
        set &= ~(unsigned)entry->about[may_discard]; /* the export has left it behind */
        if (!find_objection(entry, set, source, tensor, &guard)) return tensor;
        Py_DECREF(tensor);
    }
    return redirect(
        entry,
        guard ? apply_remedy(guard, source, may_discard) : recover(entry, source, may_discard),
        import);
}

/* Steals `inner`. */
static Py_NO_INLINE Tensor *follow_unwrapped(const DispatchEntry *entry, PyObject *inner,
                                             Import *import) {
    Tensor *tensor = redirect(entry, inner, import);
    if (!tensor || !entry->unwrap_copies) return tensor;
    Py_SETREF(tensor, view_of(tensor));
    if (tensor) tensor->flags |= TENSOR_IS_COPY;
    return tensor;
}

static Tensor *follow(const DispatchEntry *entry, PyObject *source, Import *import) {
    PyObject *inner = NULL;
    if (entry->unwrap && entry->adapter != import->unwrapper) {
        import->unwrapper = entry->adapter;
        if (!(inner = PyObject_CallOneArg(entry->unwrap, source))) return NULL;
        if (inner == source) Py_CLEAR(inner);
    }
    Tensor *tensor =
        inner ? follow_unwrapped(entry, inner, import) : pull_guarded(entry, source, import);
    if (!tensor || !(entry->flags & ~tensor->flags) || (tensor->flags & TENSOR_META)) {
        return tensor;
    }
    bool writes_itself = entry->rebinds && import->reqs->stays_own && !is_inside_own(entry, import);
    if (!writes_itself) {
        if (import->redirects) Py_SETREF(tensor, view_of(tensor)); /* it may be someone else's */
        if (tensor) tensor->flags |= entry->flags;
    }
    return tensor;
}

Tensor *import_along(DispatchEntry *entry, PyObject *source, Requirements *reqs) {
    Import import = {reqs, entry, NULL, 0};
    Tensor *tensor = follow(entry, source, &import);
    if (!tensor) {
        if (entry->adapter == Py_None || !failed_ordinarily()) return NULL;
        PyObject *failure = take_exception();
        return tensor_from_hook(
            call_hook(HOOK_EXPORT_FAILED, "(OON)", source, entry->adapter, failure));
    }
    /* A bare capsule is itself the source, however its memory came to be. */
    if (!came_as_copy(tensor) || PyCapsule_CheckExact(source)) return tensor;
    return tensor_from_hook(call_hook(HOOK_ARRIVED_AS_COPY, "(NOO)", tensor, source, reqs));
}

int refuse_loss(const DispatchEntry *entry, PyObject *source, Requirements *reqs) {
    const int recorded = STATE_GRADIENT | STATE_TRACE;
    int shown = entry->state_check_count && (reqs->may_discard & recorded) != recorded
                    ? may_be_tracing(entry)
                    : 0;
    if (!shown) return 0;
    PyObject *passed = shown > 0 ? call_hook(HOOK_REFUSE_LOSS, "(OO)", source, reqs) : NULL;
    Py_XDECREF(passed);
    return passed ? 1 : -1;
}

Tensor *import_unless_followed(DispatchEntry *entry, PyObject *source, Requirements *reqs) {
    Tensor *tensor = import_along(entry, source, reqs);
    if (tensor && refuse_loss(entry, source, reqs) < 0) Py_CLEAR(tensor);
    return tensor;
}

/* For a device that only its producer can work on. */
static PyObject *ask_producer(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *producer, *values[KEYWORD_COUNT] = {[MAX_VERSION] = our_version};
    if (!PyArg_ParseTuple(args, "OOOO", &producer, &values[STREAM], &values[DL_DEVICE],
                          &values[COPY])) {
        return NULL;
    }
    Tensor *tensor = negotiate(producer, values);
    if (tensor) set_owner(tensor, producer);
    return (PyObject *)tensor;
}

PyMethodDef import_functions[] = {
    {"ask_producer", ask_producer, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
