/* Asking a DLPack producer for its tensor. The two ways, pull_quickly and pull_from_producer, are
 * built from three parts: keeping the memory alive, calling __dlpack__, and ordering streams. */
#include "producer.h"

#include "../torch/torch.h"

/* Keeping the memory alive. */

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

/* Calling __dlpack__. */

/* The keywords of __dlpack__, in the order in which they are passed. */
enum { STREAM, MAX_VERSION, DL_DEVICE, COPY, KEYWORD_COUNT };
static PyObject *our_version;
static PyObject *keyword_names[1 << KEYWORD_COUNT]; /* a tuple for each set of keywords */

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

/* Steals `error`, with which `producer` rejected `max_version`. Building such an error can take far
 * longer than the export, so a type that would always raise it is remembered. */
static DLB_RARE int learn_from_rejection(DispatchEntry *entry, PyObject *producer,
                                         PyObject *error) {
    PyObject *answer = call_hook(HOOK_TYPE_REJECTS_VERSION, "(ON)", producer, error);
    if (!answer && !failed_ordinarily()) return -1;
    PyErr_Clear();
    entry->version = answer == Py_True ? VERSION_REJECTED : VERSION_ALWAYS;
    Py_XDECREF(answer);
    return 0;
}

/* An old producer is asked again with fewer keywords: first without `dl_device` and `copy`, and
 * then without `max_version`. The stream is never dropped, as the data might then not be ready. */
static Tensor *negotiate(DispatchEntry *entry, PyObject *producer,
                         PyObject *const values[KEYWORD_COUNT]) {
    PyObject *capsule;
    if (entry->version == VERSION_REJECTED) {
        if ((capsule = call_dlpack(producer, values, MAX_VERSION))) return take_capsule(capsule);
        if (!failed_ordinarily()) return NULL;
        PyErr_Clear(); /* it may be read-only, and have a versioned capsule after all */
    }
    int count = KEYWORD_COUNT;
    while (!(capsule = call_dlpack(producer, values, count))) {
        while (count > MAX_VERSION && values[count - 1] == Py_None) count--;
        if (count == MAX_VERSION || !(PyErr_ExceptionMatches(PyExc_TypeError) ||
                                      PyErr_ExceptionMatches(PyExc_NotImplementedError))) {
            return NULL;
        }
        count = count > DL_DEVICE ? DL_DEVICE : MAX_VERSION;
        if (count == MAX_VERSION && entry->version == VERSION_UNTRIED && entry->has_dlpack) {
            if (learn_from_rejection(entry, producer, take_exception()) < 0) return NULL;
        } else {
            PyErr_Clear();
        }
    }
    bool took_version = count > MAX_VERSION && values[MAX_VERSION] != Py_None;
    if (took_version && entry->version != VERSION_ALWAYS && entry->version != VERSION_NEVER) {
        entry->version = VERSION_ALWAYS;
    }
    return take_capsule(capsule);
}

/* A producer that packs a new buffer for each export need not say so. Two live exports show it. */
static Py_NO_INLINE Tensor *flag_if_repacked(Tensor *tensor, DispatchEntry *entry, PyObject *source,
                                             PyObject *const values[KEYWORD_COUNT]) {
    if (!tensor->extent.size || (tensor->flags & TENSOR_IS_COPY)) return tensor;
    Tensor *again = negotiate(entry, source, values);
    if (again && again->view.data != tensor->view.data) tensor->flags |= TENSOR_IS_COPY;
    if (!again && !failed_ordinarily()) Py_CLEAR(tensor);
    if (!again && tensor) PyErr_Clear(); /* it can be exported only once */
    Py_XDECREF(again);
    return tensor;
}

static Tensor *pull_capsule(DispatchEntry *entry, PyObject *source, const Requirements *reqs,
                            PyObject *stream) {
    bool must_not_copy = entry->export_may_copy && reqs->forbids_copy;
    PyObject *values[] = {stream, entry->version == VERSION_NEVER ? Py_None : our_version, Py_None,
                          must_not_copy ? Py_False : Py_None};
    Tensor *tensor = negotiate(entry, source, values);
    /* A versioned capsule has a flag for copies. That is believed, unless a write depends on it. */
    if (tensor && must_not_copy && (came_as_legacy(tensor) || is_written(reqs))) {
        tensor = flag_if_repacked(tensor, entry, source, values);
    }
    return holding(tensor, entry, source);
}

/* ask_producer(producer, stream, dl_device, copy): for a device that we have no driver for. */
static PyObject *ask_producer(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *producer, *values[KEYWORD_COUNT] = {[MAX_VERSION] = our_version};
    if (!PyArg_ParseTuple(args, "OOOO", &producer, &values[STREAM], &values[DL_DEVICE],
                          &values[COPY])) {
        return NULL;
    }
    DispatchEntry *entry = dispatch_entry(producer);
    Tensor *tensor = entry ? negotiate(entry, producer, values) : NULL;
    Py_XDECREF(entry);
    if (tensor) set_owner(tensor, producer);
    return (PyObject *)tensor;
}

PyMethodDef import_functions[] = {
    {"ask_producer", ask_producer, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

/* Ordering streams. */

/* NULL with no exception: the tensor is on another kind of device. */
static StreamPolicy *stream_policy_of(const Tensor *tensor, const DispatchEntry *entry,
                                      const Import *import) {
    if (!is_cuda(tensor->view.device.device_type)) return NULL;
    return recall_stream_policy(import->reqs, entry->streams, import->first->streams,
                                tensor->view.device);
}

/* Steals a tensor that was exported without a stream. NULL with no exception: it is on a device
 * where that will not do, so it must be exported again with one. */
static Py_NO_INLINE Tensor *accept_unordered(Tensor *tensor, const DispatchEntry *entry,
                                             const Import *import) {
    if (is_on_host(tensor)) return tensor;
    StreamPolicy *policy = stream_policy_of(tensor, entry, import);
    if (!policy) Py_CLEAR(tensor);
    if (policy) tensor = receive_unordered(policy, tensor);
    Py_XDECREF(policy);
    return tensor;
}

/* One number of `claim`, the answer of __dlpack_device__. Negative if it makes no sense. */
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

/* The `stream` to pass for the device that __dlpack_device__ names, or None with no such method. */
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

Py_NO_INLINE Tensor *arrive_on_device(Tensor *tensor, const DispatchEntry *entry, PyObject *source,
                                      PyObject *stream, const Import *import) {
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

/* The quick ways, for a type whose __dlpack__ is slow, faulty or missing. */

/* Steals `storage`. With that held, the source need only lend its description. NULL gives NULL. */
static Tensor *borrow(const DLTensor *lent, const DispatchEntry *entry, PyObject *storage) {
    Tensor *tensor = lent ? tensor_from_descriptor(lent, 0) : NULL;
    if (tensor) return holding_only(tensor, entry, storage);
    Py_DECREF(storage);
    return NULL;
}

static Tensor *borrow_from_table(const DispatchEntry *entry, PyObject *source) {
    DLTensor lent;
    PyObject *storage = ask(&entry->storage, source);
    if (!storage) return NULL;
    bool failed = entry->table->dltensor_from_py_object_no_sync(source, &lent);
    return borrow(failed ? NULL : &lent, entry, storage);
}

Tensor *pull_from_torch(const DispatchEntry *entry, PyObject *source) {
    DLTensor lent;
    PyObject *storage = has_plain_memory(source) ? ask(&entry->storage, source) : NULL;
    if (!storage) return NULL;
    return borrow(describe_torch_tensor(source, &lent) ? &lent : NULL, entry, storage);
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

Py_NO_INLINE Tensor *pull_buffer(PyObject *view) {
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

/* No quick way orders streams or can be told not to copy. So for a device tensor or a forbidden
 * copy, and after any failure, __dlpack__ decides if there is one. */
Py_NO_INLINE DLB_FLATTEN Tensor *pull_quickly(const DispatchEntry *entry, PyObject *source,
                                              const Import *import) {
    Tensor *tensor;
    if (entry->table) {
        tensor = pull_from_table(entry, source);
    } else if (entry->export == (PyObject *)&PyMemoryView_Type) {
        tensor = pull_buffer(PyMemoryView_FromObject(source));
    } else {
        tensor = pull_export(entry, source);
    }
    if (tensor && is_on_host(tensor) && !(import->reqs->forbids_copy && came_as_copy(tensor))) {
        return tensor;
    }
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

/* The standard way. */

Py_NO_INLINE Tensor *pull_from_producer(DispatchEntry *entry, PyObject *source,
                                        const Import *import) {
    /* Most tensors are on the host, and then need no call of __dlpack_device__. */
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
