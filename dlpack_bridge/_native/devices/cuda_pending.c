/* Pending(gpu, owner, stream): the work that still writes a CUDA tensor, and waiting for it. */
#include "cuda.h"

typedef enum {
    FINISHED,
    ANYWHERE,  /* nobody knows its stream, so the whole device must be waited for */
    ON_STREAM, /* it is on `stream`, where no event has been needed yet */
    CAPTURED,  /* likewise, and no event can be recorded */
    RECORDED,
} State;

struct Pending {
    PyObject_HEAD
    Gpu *gpu;        /* or NULL */
    PyObject *owner; /* the Streams of the framework whose memory it is */
    Handle stream;   /* it may have been destroyed, once the call that named it has returned */
    unsigned long thread;
    _Atomic State state;
    _Atomic Handle event;
    _Atomic bool is_pooled;
    _Atomic(PyObject *) inputs; /* what the work still reads, or NULL */
};

static int record(Pending *pending) {
    Event event;
    Handle none = 0;
    if (record_event(pending->gpu, pending->stream, &event) < 0) return -1;
    if (event.handle && atomic_compare_exchange_strong(&pending->event, &none, event.handle)) {
        atomic_store_explicit(&pending->is_pooled, event.is_pooled, memory_order_relaxed);
    } else if (event.handle) {
        release_event(pending->gpu, event); /* another thread was first */
    }
    atomic_store_explicit(&pending->state, event.handle ? RECORDED : CAPTURED,
                          memory_order_release);
    return 0;
}

Pending *new_pending(Gpu *gpu, PyObject *owner, Handle ready_on, bool lasting) {
    Pending *pending = PyObject_GC_New(Pending, &PendingType);
    if (!pending) return NULL;
    State state = !gpu ? FINISHED : ready_on && ready_on != NO_SYNC ? ON_STREAM : ANYWHERE;
    pending->gpu = (Gpu *)Py_XNewRef((PyObject *)gpu);
    pending->owner = Py_NewRef(owner);
    pending->stream = state == ON_STREAM ? ready_on : 0;
    pending->thread = ready_on == PER_THREAD_STREAM ? PyThread_get_thread_ident() : 0;
    atomic_init(&pending->state, state);
    atomic_init(&pending->event, 0);
    atomic_init(&pending->is_pooled, false);
    atomic_init(&pending->inputs, NULL);
    if (state == ON_STREAM && lasting && record(pending) < 0) Py_CLEAR(pending);
    return pending;
}

static void drop_inputs(Pending *pending) {
    Py_XDECREF(atomic_exchange(&pending->inputs, NULL));
}

/* 1 if there is an event to wait for, 0 if no more waiting is needed, or -1 on error. */
static int find_event(Pending *pending, Handle stream) {
    State state = pending->state;
    if (state == ANYWHERE) {
        if (wait_for_device(pending->gpu, stream ? stream : LEGACY_STREAM) < 0) return -1;
        pending->state = FINISHED;
        return 0;
    }
    /* Once there is an event, equal handles prove nothing, as a handle may have been reused. */
    if (state == FINISHED || state == RECORDED) return state == RECORDED;
    bool is_its_thread = !pending->thread || pending->thread == PyThread_get_thread_ident();
    if (stream == pending->stream && is_its_thread) return 0;
    if (state == ON_STREAM && record(pending) < 0) return -1;
    if (pending->state == RECORDED) return 1;
    raise_error(HOOK_DEVICE_ERROR,
                "the tensor was imported while stream %p was capturing a CUDA graph, so nothing "
                "else can wait for it; stay on the capturing stream",
                (void *)pending->stream);
    return -1;
}

int order_stream(Pending *pending, Handle stream) {
    int found = find_event(pending, stream);
    if (found <= 0) return found;
    bool is_complete = false, *asked = pending->inputs ? &is_complete : NULL;
    if (wait_on_stream(pending->gpu, stream, pending->event, asked) < 0) return -1;
    if (is_complete) drop_inputs(pending);
    return 0;
}

int order_host(Pending *pending) {
    int found = find_event(pending, 0);
    if (found <= 0) return found;
    if (wait_on_host(pending->gpu, pending->event) < 0) return -1;
    pending->state = FINISHED;
    drop_inputs(pending);
    return 0;
}

/* The owner of the inputs may reuse their memory as soon as they are let go. */
static void outlast_the_work(void *object) {
    Pending *pending = object;
    if (pending->event && may_call_driver(pending->gpu)) wait_on_host(pending->gpu, pending->event);
    drop_inputs(pending);
}

static void pending_dealloc(PyObject *self) {
    Pending *pending = (Pending *)self;
    PyObject_GC_UnTrack(self);
    if (pending->inputs) call_deleter(outlast_the_work, pending);
    if (pending->event) release_event(pending->gpu, (Event){pending->event, pending->is_pooled});
    Py_XDECREF((PyObject *)pending->gpu);
    Py_DECREF(pending->owner);
    PyObject_GC_Del(self);
}

static int pending_traverse(PyObject *self, visitproc visit, void *arg) {
    PyObject *inputs = ((Pending *)self)->inputs;
    Py_VISIT(inputs);
    return 0;
}

static PyObject *pending_new(PyTypeObject *Py_UNUSED(type), PyObject *args,
                             PyObject *Py_UNUSED(kwargs)) {
    Gpu *gpu;
    PyObject *owner;
    Handle stream;
    if (!PyArg_ParseTuple(args, "O&OO&", convert_gpu, &gpu, &owner, convert_stream, &stream)) {
        return NULL;
    }
    return (PyObject *)new_pending(gpu, owner, stream, true);
}

static PyObject *pending_order(PyObject *self, PyObject *object) {
    Handle stream;
    if (!convert_stream(object, &stream)) return NULL;
    if (stream != NO_SYNC && order_stream((Pending *)self, stream ? stream : LEGACY_STREAM) < 0) {
        return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *pending_hold(PyObject *self, PyObject *inputs) {
    Py_XDECREF(atomic_exchange(&((Pending *)self)->inputs, Py_NewRef(inputs)));
    if (!PyObject_GC_IsTracked(self)) PyObject_GC_Track(self);
    Py_RETURN_NONE;
}

static PyObject *get_is_finished(PyObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(((Pending *)self)->state == FINISHED);
}

static PyObject *get_stream(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(((Pending *)self)->stream);
}

static PyMethodDef methods[] = {
    {"order", pending_order, METH_O, NULL},
    {"hold", pending_hold, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"owner", T_OBJECT, offsetof(Pending, owner), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyGetSetDef attributes[] = {
    {"is_finished", get_is_finished, NULL, NULL, NULL},
    {"stream", get_stream, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

PyTypeObject PendingType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Pending",
    .tp_basicsize = sizeof(Pending),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = pending_new,
    .tp_dealloc = pending_dealloc,
    .tp_traverse = pending_traverse,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = attributes,
};
