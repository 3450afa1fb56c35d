/* A StreamPolicy: where one kind of call finds its streams, on one device. _cuda.py decides that
 * once. Only the frameworks' current streams are asked for at each call. */
#include "cuda.h"

struct StreamPolicy {
    Record record;
    Gpu *gpu; /* or NULL, with no driver */
    PyObject *device, *exporter, *owner;
    /* Functions of the device, or NULL. The user is whoever works on the consumer's stream. */
    PyObject *owners_stream, *consumers_stream, *users_stream, *users_keeper;
    Handle given;
    int orders_exports, exports_finished, is_lasting, is_delivered, unnamed;
};

static PyObject *policy_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"gpu",
                               "device",
                               "exporter",
                               "owner",
                               "owners_stream",
                               "consumers_stream",
                               "users_stream",
                               "users_keeper",
                               "given",
                               "orders_exports",
                               "exports_finished",
                               "is_lasting",
                               "is_delivered",
                               "unnamed",
                               NULL};
    StreamPolicy *policy = new_record(type, args, kwargs);
    if (policy &&
        !PyArg_ParseTupleAndKeywords(
            args, kwargs, "O&OOOO&O&O&OO&ppppi", keywords, convert_gpu, &policy->gpu,
            &policy->device, &policy->exporter, &policy->owner, convert_optional,
            &policy->owners_stream, convert_optional, &policy->consumers_stream, convert_optional,
            &policy->users_stream, &policy->users_keeper, convert_stream, &policy->given,
            &policy->orders_exports, &policy->exports_finished, &policy->is_lasting,
            &policy->is_delivered, &policy->unnamed)) {
        Py_CLEAR(policy);
    }
    return (PyObject *)policy;
}

typedef struct {
    Requirements *reqs;
    PyObject *exporter, *owner;
    DLDevice device;
} PolicyKey;

static PyObject *ask_for_policy(const void *asked) {
    const PolicyKey *question = asked;
    PyObject *answer =
        call_hook(HOOK_STREAM_POLICY, "((ii)OOO)", question->device.device_type,
                  question->device.device_id, question->exporter, question->owner, question->reqs);
    return expect_type(answer, &StreamPolicyType);
}

/* The answer holds both records, so their addresses are not reused while it is remembered. */
StreamPolicy *recall_stream_policy(Requirements *reqs, PyObject *exporter, PyObject *owner,
                                   DLDevice device) {
    PolicyKey question = {reqs, exporter, owner, device};
    int64_t words[] = {reqs->serial, (intptr_t)exporter, (intptr_t)owner, device.device_type,
                       device.device_id};
    return (StreamPolicy *)recall_words(HOOK_STREAM_POLICY, words, Py_ARRAY_LENGTH(words),
                                        ask_for_policy, &question);
}

/* Calls a framework's `current_stream`. An answer that is no integer counts as no stream. */
static int ask_for_stream(const StreamPolicy *policy, PyObject *current, Handle *stream) {
    *stream = 0;
    if (!current) return 0;
    PyObject *answer = PyObject_CallOneArg(current, policy->device);
    int result = answer && (!PyLong_Check(answer) || convert_stream(answer, stream)) ? 0 : -1;
    Py_XDECREF(answer);
    return result;
}

static int find_consumers_stream(const StreamPolicy *policy, Handle *stream) {
    *stream = policy->given;
    return *stream ? 0 : ask_for_stream(policy, policy->consumers_stream, stream);
}

/* A framework that names its stream is asked for that one, which it cannot refuse. */
PyObject *stream_for_producer(const StreamPolicy *policy) {
    if (!policy->orders_exports) Py_RETURN_NONE;
    Handle stream = policy->given == NO_SYNC ? NO_SYNC : 0;
    if (!stream && ask_for_stream(policy, policy->owners_stream, &stream) < 0) return NULL;
    if (!stream && find_consumers_stream(policy, &stream) < 0) return NULL;
    if (stream == NO_SYNC) return PyLong_FromLong(-1);
    return PyLong_FromUnsignedLongLong(stream ? stream : LEGACY_STREAM);
}

static bool has_pending(const Tensor *tensor) {
    return tensor->context && Py_IS_TYPE(tensor->context, &PendingType);
}

/* Steals `tensor`, which someone else may have seen. `is_home` is as in `is_home_stream`. */
static Tensor *with_pending(const StreamPolicy *policy, Tensor *tensor, Handle ready_on,
                            bool is_home) {
    Gpu *gpu = tensor->extent.size && !policy->exports_finished ? policy->gpu : NULL;
    Pending *pending = new_pending(gpu, policy->owner, ready_on, is_home, policy->is_lasting);
    if (pending && (Py_REFCNT(tensor) > 1 || tensor->weak_references)) {
        Py_SETREF(tensor, view_of(tensor));
    }
    if (pending && tensor) {
        Py_XSETREF(tensor->context, (PyObject *)pending);
        return tensor;
    }
    Py_XDECREF((PyObject *)pending);
    Py_XDECREF(tensor);
    return NULL;
}

/* Steals `tensor`, and makes it ready on the stream that was given, unless its delivery will. */
static Tensor *ordered(const StreamPolicy *policy, Tensor *tensor, Handle ready_on) {
    Handle stream = policy->given;
    if (!tensor || policy->is_delivered || !stream || stream == NO_SYNC || stream == ready_on) {
        return tensor;
    }
    if (order_stream((Pending *)tensor->context, stream) < 0) Py_CLEAR(tensor);
    return tensor;
}

static Tensor *receive_on(const StreamPolicy *policy, Tensor *tensor, Handle ready_on,
                          bool is_home) {
    tensor = ordered(policy, with_pending(policy, tensor, ready_on, is_home), ready_on);
    if (tensor && !policy->is_delivered && policy->owners_stream) {
        follow_later_writes((Pending *)tensor->context);
    }
    return tensor;
}

Tensor *receive(const StreamPolicy *policy, Tensor *tensor, PyObject *asked) {
    Handle stream = 0, own;
    if (PyLong_Check(asked)) convert_stream(asked, &stream);
    if (ask_for_stream(policy, policy->owners_stream, &own) < 0) {
        Py_DECREF(tensor);
        return NULL;
    }
    return receive_on(policy, tensor, stream, stream == own);
}

/* For an export that was given no stream. It is ready on its owner's current stream. */
Tensor *receive_unordered(const StreamPolicy *policy, Tensor *tensor) {
    Handle own;
    if (policy->exporter != policy->owner ||
        ask_for_stream(policy, policy->owners_stream, &own) < 0 ||
        (!own && policy->orders_exports)) {
        Py_DECREF(tensor);
        return NULL;
    }
    return receive_on(policy, tensor, policy->given == NO_SYNC ? 0 : own, true);
}

Tensor *receive_our_own(const StreamPolicy *policy, Tensor *tensor) {
    return has_pending(tensor) ? ordered(policy, tensor, 0) : receive_on(policy, tensor, 0, false);
}

/* Steals `tensor`. The consumer will drop it while its kernels are still queued on `stream`. A
 * handle that is no framework's current stream may be gone by then, so there the caller keeps it.
 */
static Py_NO_INLINE Tensor *outlasting_consumer(const StreamPolicy *policy, Tensor *tensor,
                                                Handle stream) {
    if (stream <= PER_THREAD_STREAM) {
        return held_for_stream(tensor, policy->gpu, stream, NULL, NULL, NULL);
    }
    Handle current = stream;
    bool failed = policy->given && ask_for_stream(policy, policy->users_stream, &current) < 0;
    if (!failed && current != stream) return tensor;
    PyObject *keeper = failed ? NULL : PyObject_CallOneArg(policy->users_keeper, policy->device);
    if (!keeper) {
        Py_DECREF(tensor);
        return NULL;
    }
    tensor = held_for_stream(tensor, policy->gpu, stream, keeper == Py_None ? NULL : keeper,
                             policy->users_stream, policy->device);
    Py_DECREF(keeper);
    return tensor;
}

/* The stream that now waits for the tensor, or 0 if none does. */
static int order_consumer(const StreamPolicy *policy, Pending *pending, Handle *stream) {
    if (find_consumers_stream(policy, stream) < 0) return -1;
    if (!*stream && policy->unnamed == UNNAMED_IS_HOST) return order_host(pending);
    if (!*stream && policy->unnamed == UNNAMED_IS_LEGACY) *stream = LEGACY_STREAM;
    if (*stream == NO_SYNC) *stream = 0;
    return *stream ? order_stream(pending, *stream) : 0;
}

/* order_consumer(reqs, tensor), as a step of a plan: the consumer waits for the tensor. */
static PyObject *policy_order_consumer(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2 || !Py_IS_TYPE(args[1], &TensorType)) {
        return PyErr_Format(PyExc_TypeError, "order_consumer needs requirements and a Tensor");
    }
    const StreamPolicy *policy = (StreamPolicy *)self;
    Handle stream;
    Tensor *tensor = (Tensor *)Py_NewRef(args[1]);
    if (!has_pending(tensor)) tensor = with_pending(policy, tensor, 0, false);
    if (tensor && order_consumer(policy, (Pending *)tensor->context, &stream) < 0) Py_CLEAR(tensor);
    if (tensor && stream && policy->gpu && tensor->extent.size &&
        !is_home_stream((Pending *)tensor->context, stream)) {
        tensor = outlasting_consumer(policy, tensor, stream);
    }
    return (PyObject *)tensor;
}

static PyObject *policy_stream_to_ask(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return stream_for_producer((StreamPolicy *)self);
}

static PyMethodDef methods[] = {
    {"order_consumer", DLB_METHOD(policy_order_consumer), METH_FASTCALL, NULL},
    {"stream_to_ask", policy_stream_to_ask, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject StreamPolicyType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.StreamPolicy",
    .tp_basicsize = sizeof(StreamPolicy),
    .tp_flags = RECORD_FLAGS,
    .tp_new = policy_new,
    .tp_dealloc = dealloc_record,
    .tp_traverse = traverse_record,
    .tp_methods = methods,
};
