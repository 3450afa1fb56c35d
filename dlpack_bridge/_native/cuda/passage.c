/* A Passage: where one kind of call finds its streams, on one device. `CudaBackend.passage` decides
 * that. Only the frameworks' current streams are asked for at each call.
 */
#include "streams.h"

struct Passage {
    Record record;
    Gpu *gpu; /* or NULL, with no driver */
    PyObject *device, *exporter, *owner;
    PyObject *owners_stream, *consumers_stream; /* functions of the device, or NULL */
    Handle given;
    int orders_exports, is_lasting, is_delivered, unnamed;
};

static PyObject *passage_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"gpu",           "device",           "exporter", "owner",
                               "owners_stream", "consumers_stream", "given",    "orders_exports",
                               "is_lasting",    "is_delivered",     "unnamed",  NULL};
    Passage *passage = new_record(type, args, kwargs);
    if (passage && !PyArg_ParseTupleAndKeywords(
                       args, kwargs, "O&OOOO&O&O&pppi", keywords, convert_gpu, &passage->gpu,
                       &passage->device, &passage->exporter, &passage->owner, convert_optional,
                       &passage->owners_stream, convert_optional, &passage->consumers_stream,
                       convert_stream, &passage->given, &passage->orders_exports,
                       &passage->is_lasting, &passage->is_delivered, &passage->unnamed)) {
        Py_CLEAR(passage);
    }
    return (PyObject *)passage;
}

typedef struct {
    Need *need;
    PyObject *exporter, *owner;
    DLDevice device;
} PassageQuestion;

static PyObject *ask_for_passage(const void *asked) {
    const PassageQuestion *question = asked;
    PyObject *answer =
        call_hook(HOOK_PASSAGE, "((ii)OOO)", question->device.device_type,
                  question->device.device_id, question->exporter, question->owner, question->need);
    return expect_type(answer, &PassageType);
}

/* The answer holds both records, so their addresses are not reused while it is remembered. */
Passage *recall_passage(Need *need, PyObject *exporter, PyObject *owner, DLDevice device) {
    PassageQuestion question = {need, exporter, owner, device};
    int64_t words[] = {need->serial, (intptr_t)exporter, (intptr_t)owner, device.device_type,
                       device.device_id};
    return (Passage *)recall_words(HOOK_PASSAGE, words, Py_ARRAY_LENGTH(words), ask_for_passage,
                                   &question);
}

/* What is no number of a stream counts as none. */
static int ask_for_stream(const Passage *passage, PyObject *current, Handle *stream) {
    *stream = 0;
    if (!current) return 0;
    PyObject *answer = PyObject_CallOneArg(current, passage->device);
    int result = answer && (!PyLong_Check(answer) || convert_stream(answer, stream)) ? 0 : -1;
    Py_XDECREF(answer);
    return result;
}

static int find_wanted(const Passage *passage, Handle *stream) {
    *stream = passage->given;
    return *stream ? 0 : ask_for_stream(passage, passage->consumers_stream, stream);
}

/* A framework that names its stream is asked for that one, which it cannot refuse. */
PyObject *stream_for_producer(const Passage *passage) {
    if (!passage->orders_exports) Py_RETURN_NONE;
    Handle stream = passage->given == NO_SYNC ? NO_SYNC : 0;
    if (!stream && ask_for_stream(passage, passage->owners_stream, &stream) < 0) return NULL;
    if (!stream && find_wanted(passage, &stream) < 0) return NULL;
    if (stream == NO_SYNC) return PyLong_FromLong(-1);
    return PyLong_FromUnsignedLongLong(stream ? stream : LEGACY_STREAM);
}

static bool has_pending(const Tensor *tensor) {
    return tensor->context && Py_IS_TYPE(tensor->context, &PendingType);
}

static Pending *pending_for(const Passage *passage, const Tensor *tensor, Handle ready_on) {
    Gpu *gpu = tensor->extent.size ? passage->gpu : NULL;
    return new_pending(gpu, passage->owner, ready_on, passage->is_lasting);
}

/* Steals `tensor`, which someone else may have seen. */
static Tensor *with_pending(const Passage *passage, Tensor *tensor, Handle ready_on) {
    Pending *pending = pending_for(passage, tensor, ready_on);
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
static Tensor *ordered(const Passage *passage, Tensor *tensor, Handle ready_on) {
    Handle stream = passage->given;
    if (!tensor || passage->is_delivered || !stream || stream == NO_SYNC || stream == ready_on) {
        return tensor;
    }
    if (order_stream((Pending *)tensor->context, stream) < 0) Py_CLEAR(tensor);
    return tensor;
}

static Tensor *receive_on(const Passage *passage, Tensor *tensor, Handle ready_on) {
    return ordered(passage, with_pending(passage, tensor, ready_on), ready_on);
}

Tensor *receive(const Passage *passage, Tensor *tensor, PyObject *asked) {
    Handle stream = 0;
    if (PyLong_Check(asked)) convert_stream(asked, &stream);
    return receive_on(passage, tensor, stream);
}

/* Only its owner knows where such an export is ready. */
Tensor *receive_unordered(const Passage *passage, Tensor *tensor) {
    Handle own;
    if (passage->exporter != passage->owner ||
        ask_for_stream(passage, passage->owners_stream, &own) < 0 ||
        (!own && passage->orders_exports)) {
        Py_DECREF(tensor);
        return NULL;
    }
    return receive_on(passage, tensor, passage->given == NO_SYNC ? 0 : own);
}

Tensor *receive_our_own(const Passage *passage, Tensor *tensor) {
    return has_pending(tensor) ? ordered(passage, tensor, 0) : receive_on(passage, tensor, 0);
}

static int order_consumer(const Passage *passage, Pending *pending) {
    Handle stream;
    if (find_wanted(passage, &stream) < 0) return -1;
    if (!stream && passage->unnamed == UNNAMED_IS_HOST) return order_host(pending);
    if (!stream && passage->unnamed == UNNAMED_IS_LEGACY) stream = LEGACY_STREAM;
    return stream && stream != NO_SYNC ? order_stream(pending, stream) : 0;
}

/* depart(need, tensor), as a step of a plan: the consumer waits for the tensor. */
static PyObject *passage_depart(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 2 || !Py_IS_TYPE(args[1], &TensorType)) {
        return PyErr_Format(PyExc_TypeError, "depart needs a need and a Tensor");
    }
    Tensor *tensor = (Tensor *)Py_NewRef(args[1]);
    if (!has_pending(tensor)) tensor = with_pending((Passage *)self, tensor, 0);
    if (tensor && order_consumer((Passage *)self, (Pending *)tensor->context) < 0) Py_CLEAR(tensor);
    return (PyObject *)tensor;
}

static PyObject *passage_stream_to_ask(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return stream_for_producer((Passage *)self);
}

static PyMethodDef methods[] = {
    {"depart", DLB_METHOD(passage_depart), METH_FASTCALL, NULL},
    {"stream_to_ask", passage_stream_to_ask, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject PassageType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Passage",
    .tp_basicsize = sizeof(Passage),
    .tp_flags = RECORD_FLAGS,
    .tp_new = passage_new,
    .tp_dealloc = dealloc_record,
    .tp_traverse = traverse_record,
    .tp_methods = methods,
};
