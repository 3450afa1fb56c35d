/* The importer: every source, for every caller and device, becomes a Tensor here. A bare capsule is
 * only peeked at, and a source that needs a copy gives a meta tensor, unless at_once.c takes it.
 *
 * The functions stand in the order in which an import goes through them:
 *   import_along  tries at_once.c, or turns the outcome of the rest into a result or an error
 *   follow        adds the flags that the source's framework leaves out of its exports
 *   pull_guarded  asks the type's guards, before and after the export
 *   unwrap        lets the adapter put another source in this one's place
 *   pull          tries each protocol; producer.c speaks DLPack
 *   redirect      starts again at `follow`, with the source that an adapter or a guard gave */
#include "at_once.h"
#include "producer.h"

/* Enough for each guard of a type to apply once, with an `unwrap` each time. */
#define REDIRECT_LIMIT 100

static Tensor *follow(DispatchEntry *entry, PyObject *source, Import *import);
static Tensor *pull_guarded(DispatchEntry *entry, PyObject *source, Import *import);
static Tensor *unwrap(DispatchEntry *entry, PyObject *source, Import *import);
static Tensor *pull(DispatchEntry *entry, PyObject *source, Import *import);
static Tensor *redirect(const DispatchEntry *from, PyObject *source, Import *import);

/* False for an interrupt or an exit, which must reach the caller whatever else could be tried. */
bool failed_ordinarily(void) {
    return PyErr_ExceptionMatches(PyExc_Exception);
}

Tensor *import_unless_followed(DispatchEntry *entry, PyObject *source, Requirements *reqs) {
    Tensor *tensor = import_along(entry, source, reqs);
    if (tensor && refuse_loss(entry, source, reqs) < 0) Py_CLEAR(tensor);
    return tensor;
}

int refuse_loss(const DispatchEntry *entry, PyObject *source, Requirements *reqs) {
    const int recorded = STATE_GRADIENT | STATE_TRACE;
    if (!entry->state_check_count || (reqs->may_discard & recorded) == recorded) return 0;
    int is_tracing = may_be_tracing(entry);
    if (is_tracing <= 0) return is_tracing;
    PyObject *passed = call_hook(HOOK_REFUSE_LOSS, "(OO)", source, reqs);
    Py_XDECREF(passed);
    return passed ? 1 : -1;
}

static Tensor *import_as_it_is(DispatchEntry *entry, PyObject *source, Requirements *reqs) {
    Import import = {reqs, entry, NULL, 0};
    Tensor *tensor = follow(entry, source, &import);
    if (!tensor) {
        if (entry->adapter == Py_None || !failed_ordinarily()) return NULL;
        return explain_failure(HOOK_EXPORT_FAILED, source, entry->adapter);
    }
    /* A copy is reported, or refused. That in a bare capsule was made before this call. */
    if (!came_as_copy(tensor) || PyCapsule_CheckExact(source)) return tensor;
    return tensor_from_hook(call_hook(HOOK_ARRIVED_AS_COPY, "(NOO)", tensor, source, reqs));
}

Tensor *import_along(DispatchEntry *entry, PyObject *source, Requirements *reqs) {
    if (entry->is_ndarray ? !is_usual_ndarray(source) : !entry->has_dlpack) {
        Tensor *copy = entry->all || entry->unwrap ? NULL : copy_at_once(entry, source, reqs);
        if (copy || PyErr_Occurred()) return copy;
    }
    return import_as_it_is(entry, source, reqs);
}

Tensor *import_part(DispatchEntry *entry, PyObject *source, Requirements *reqs) {
    Tensor *tensor = import_as_it_is(entry, source, reqs);
    if (tensor && refuse_loss(entry, source, reqs) < 0) Py_CLEAR(tensor);
    return tensor;
}

/* A call that leaves the source in its framework, as `accepts` does, keeps its gradient. It would
 * not keep that of another framework's tensor which the source wraps. This is true for those. */
static bool is_inside_own(const DispatchEntry *entry, const Import *import) {
    return import->reqs->stays_own && entry->adapter != import->first->adapter;
}

static Tensor *follow(DispatchEntry *entry, PyObject *source, Import *import) {
    Tensor *tensor = pull_guarded(entry, source, import);
    if (!tensor || !(entry->flags & ~tensor->flags) || (tensor->flags & TENSOR_META)) {
        return tensor;
    }
    /* No read-only flag is needed if the framework makes the write, as MLX does for `copyto`. */
    if (entry->rebinds && import->reqs->stays_own && !is_inside_own(entry, import)) return tensor;
    if (import->redirects) Py_SETREF(tensor, view_of(tensor)); /* someone else may hold it */
    if (tensor) tensor->flags |= entry->flags;
    return tensor;
}

/* Steals `tensor`, which may be NULL. */
static Py_NO_INLINE Tensor *flag_as_copy(Tensor *tensor) {
    if (tensor) Py_SETREF(tensor, view_of(tensor));
    if (tensor) tensor->flags |= TENSOR_IS_COPY;
    return tensor;
}

/* The source to import in place of one to which `guard` objects. */
static PyObject *apply_remedy(const Guard *guard, PyObject *source, int may_discard) {
    if (guard->state & may_discard) return PyObject_CallOneArg(guard->detach, source);
    if (PyUnicode_Check(guard->remedy)) return raise_error(HOOK_BRIDGE_ERROR, "%U", guard->remedy);
    return PyObject_CallOneArg(guard->remedy, source);
}

/* After a failure, every guard is asked whether it knows the cause. Gives another source to try, or
 * raises: the guard's error if it has one, and otherwise that failure. */
static DLB_RARE PyObject *recover(const DispatchEntry *entry, PyObject *source, int may_discard,
                                  const Guard **guard) {
    if (!failed_ordinarily()) return NULL;
    PyObject *failure = take_exception();
    for (GuardSet one = 1; one <= entry->all && !*guard && !PyErr_Occurred(); one <<= 1) {
        if (find_objection(entry, one, source, NULL, guard) < 0 && failed_ordinarily()) {
            PyErr_Clear(); /* a test need not work on a tensor that cannot be exported */
        }
    }
    PyObject *other = *guard ? apply_remedy(*guard, source, may_discard) : NULL;
    if (other == source) Py_CLEAR(other);
    other || PyErr_Occurred() ? Py_DECREF(failure) : restore_exception(failure);
    return other;
}

static Tensor *pull_guarded(DispatchEntry *entry, PyObject *source, Import *import) {
    const Guard *guard = NULL;
    Tensor *tensor = NULL;
    if (!entry->before || !find_objection(entry, entry->before, source, NULL, &guard)) {
        tensor = entry->unwrap ? unwrap(entry, source, import) : pull(entry, source, import);
    }
    if (!entry->all) return tensor;
    int may_discard = is_inside_own(entry, import) ? 0 : import->reqs->may_discard;
    if (tensor) {
        GuardSet set = entry->after[dtype_slot(tensor->view.dtype, tensor->flags & TENSOR_PADDED)];
        set &= ~entry->about[may_discard]; /* the export has dropped what may be dropped */
        if (!find_objection(entry, set, source, tensor, &guard)) return tensor;
        Py_DECREF(tensor);
    }
    PyObject *other = guard ? apply_remedy(guard, source, may_discard)
                            : recover(entry, source, may_discard, &guard);
    if (!other) return NULL;
    tensor = redirect(entry, other, import);
    return guard->copies ? flag_as_copy(tensor) : tensor;
}

/* An adapter is not asked to unwrap what it has just unwrapped, which may be of the same type. */
static Py_NO_INLINE Tensor *unwrap(DispatchEntry *entry, PyObject *source, Import *import) {
    if (entry->adapter == import->unwrapper) return pull(entry, source, import);
    PyObject *inner = PyObject_CallOneArg(entry->unwrap, source);
    if (inner == source) {
        Py_DECREF(inner);
        return pull(entry, source, import);
    }
    PyObject *outer = import->unwrapper;
    import->unwrapper = entry->adapter;
    Tensor *tensor = redirect(entry, inner, import);
    import->unwrapper = outer;
    return entry->unwrap_copies ? flag_as_copy(tensor) : tensor;
}

static Tensor *pull_our_own(const DispatchEntry *entry, Tensor *tensor, const Import *import) {
    if (import->redirects && is_deferred(tensor)) return (Tensor *)Py_NewRef(tensor);
    if (check_has_memory(tensor) < 0) return NULL;
    return arrive(without_copy_flag(tensor), entry, (PyObject *)tensor, Py_None, import);
}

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

/* For an object that has __dlpack__ although its type does not. If it only forwards the method of a
 * known tensor, that tensor is imported, so that its framework's guards apply. */
static Py_NO_INLINE Tensor *pull_from_instance(DispatchEntry *entry, PyObject *source,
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

/* Python reads a frame, a column, and a source that speaks no protocol for memory. */
static Py_NO_INLINE Tensor *pull_stand_in(DispatchEntry *entry, PyObject *source, Import *import) {
    PyObject *args[] = {source, (PyObject *)import->reqs};
    PyObject *stand_in = entry->read ? PyObject_Vectorcall(entry->read, args, 2, NULL)
                                     : call_hook(HOOK_STAND_IN, "(OO)", source, import->reqs);
    return redirect(entry, stand_in, import);
}

/* A protocol that the source does not speak gives NULL with no exception. */
#define TRY(attempt)                                   \
    do {                                               \
        Tensor *pulled = attempt;                      \
        if (pulled || PyErr_Occurred()) return pulled; \
    } while (0)

/* The order of protocols. */
static Tensor *pull(DispatchEntry *entry, PyObject *source, Import *import) {
    if (entry->is_ndarray) {
        if (holds_objects(source)) return pull_stand_in(entry, source, import);
        TRY(tensor_from_ndarray(source));
        return tensor_from_hook(call_hook(HOOK_IMPORT_BYTE_STRIDED, "(O)", source));
    }
    if (Py_IS_TYPE(source, &TensorType)) return pull_our_own(entry, (Tensor *)source, import);
    if (PyCapsule_CheckExact(source)) {
        /* The caller's own capsule must stay usable after a refusal, so it is consumed later. */
        if (!import->redirects) return peek_capsule(source);
        return arrive(tensor_from_capsule(source), entry, source, Py_None, import);
    }
    if (entry->is_read_in_c) TRY(pull_from_torch(entry, source));
    if (entry->read) return pull_stand_in(entry, source, import);
    if (entry->table || entry->export) TRY(pull_quickly(entry, source, import));
    if (entry->has_dlpack) return pull_from_producer(entry, source, import);
    TRY(pull_from_instance(entry, source, import));
    TRY(pull_interface(NAME___cuda_array_interface__, HOOK_IMPORT_CUDA_INTERFACE, source, import));
    TRY(pull_buffer(exported_buffer(source)));
    TRY(pull_interface(NAME___array_interface__, HOOK_IMPORT_INTERFACE, source, import));
    return pull_stand_in(entry, source, import);
}

/* Steals `source`, which stands in for a source of the entry `from`. NULL gives NULL. */
static Py_NO_INLINE Tensor *redirect(const DispatchEntry *from, PyObject *source, Import *import) {
    if (!source) return NULL;
    DispatchEntry *entry = NULL;
    if (++import->redirects <= REDIRECT_LIMIT) {
        entry = dispatch_entry(source);
    } else {
        raise_error(HOOK_BRIDGE_ERROR,
                    "a source is wrapped more than %d times, or a guard still objects to what its "
                    "remedy returns",
                    REDIRECT_LIMIT);
    }
    Tensor *tensor = entry ? follow(entry, source, import) : NULL;
    /* Another framework's tensor may be on a tape of its own. For the caller's framework, it is the
     * caller's object that counts, and not what a remedy has made of it. */
    if (tensor && entry->adapter != from->adapter && refuse_loss(entry, source, import->reqs) < 0) {
        Py_CLEAR(tensor);
    }
    Py_XDECREF(entry);
    Py_DECREF(source);
    return tensor;
}
