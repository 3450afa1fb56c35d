/* Pending(gpu, owner, stream, outlives_all): the work that still writes a CUDA tensor, and waiting
 * for it. */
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
    Gpu *gpu;          /* or NULL */
    PyObject *owner;   /* the Streams of the framework whose memory it is */
    Handle stream;     /* it may have been destroyed, once the call that named it has returned */
    bool is_home;      /* that stream is the one on which its owner works */
    bool may_be_stale; /* it outlives its import, and its owner may name the stream of a later write
                        */
    bool outlives_all; /* its release waits for the whole device */
    unsigned long thread;
    _Atomic State state;
    _Atomic Handle event;
    _Atomic bool is_pooled;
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

Pending *new_pending(Gpu *gpu, PyObject *owner, Handle ready_on, bool is_home, bool lasting) {
    Pending *pending = PyObject_New(Pending, &PendingType);
    if (!pending) return NULL;
    State state = !gpu ? FINISHED : ready_on && ready_on != NO_SYNC ? ON_STREAM : ANYWHERE;
    pending->gpu = (Gpu *)Py_XNewRef((PyObject *)gpu);
    pending->owner = Py_NewRef(owner);
    pending->stream = state == ON_STREAM ? ready_on : 0;
    pending->is_home = is_home;
    pending->may_be_stale = pending->outlives_all = false;
    pending->thread = ready_on == PER_THREAD_STREAM ? PyThread_get_thread_ident() : 0;
    atomic_init(&pending->state, state);
    atomic_init(&pending->event, 0);
    atomic_init(&pending->is_pooled, false);
    if (state == ON_STREAM && lasting && record(pending) < 0) Py_CLEAR(pending);
    return pending;
}

static bool is_its_stream(const Pending *pending, Handle stream) {
    return stream == pending->stream &&
           (!pending->thread || pending->thread == PyThread_get_thread_ident());
}

bool is_home_stream(const Pending *pending, Handle stream) {
    return pending->outlives_all || (stream && pending->is_home && is_its_stream(pending, stream));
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
    if (is_its_stream(pending, stream)) return 0;
    if (state == ON_STREAM && record(pending) < 0) return -1;
    if (pending->state == RECORDED) return 1;
    raise_error(HOOK_DEVICE_ERROR,
                "the tensor was imported while stream %p was capturing a CUDA graph, so nothing "
                "else can wait for it; stay on the capturing stream",
                (void *)pending->stream);
    return -1;
}

void follow_later_writes(Pending *pending) {
    pending->may_be_stale = pending->gpu != NULL;
}

/* Each GPU has its own default streams, under the same handles. With no stream, the host waits. */
static int order_after_later_writes(Gpu *gpu, Pending *pending, Handle stream) {
    Handle own = 0;
    PyObject *answer =
        PyObject_CallMethodOneArg((PyObject *)pending->gpu, names[NAME_stream_of], pending->owner);
    bool failed = !answer || (PyLong_Check(answer) && !convert_stream(answer, &own));
    Py_XDECREF(answer);
    if (failed || !own || (own == stream && gpu == pending->gpu)) return -failed;
    Event event;
    if (record_event(pending->gpu, own, &event) < 0) return -1;
    if (!event.handle) return 0; /* captured work has not run */
    int result = stream ? wait_unless_capturing(gpu, stream, event.handle)
                        : wait_on_host(pending->gpu, event.handle);
    release_event(pending->gpu, event);
    return result;
}

static int order_stream_of(Gpu *gpu, Pending *pending, Handle stream) {
    int found = find_event(pending, gpu == pending->gpu ? stream : 0);
    if (found < 0 || (found && wait_on_stream(gpu, stream, pending->event) < 0)) return -1;
    return pending->may_be_stale ? order_after_later_writes(gpu, pending, stream) : 0;
}

int order_stream(Pending *pending, Handle stream) {
    return order_stream_of(pending->gpu, pending, stream);
}

int order_host(Pending *pending) {
    int found = find_event(pending, 0);
    if (found < 0 || (found && wait_on_host(pending->gpu, pending->event) < 0)) return -1;
    if (found) pending->state = FINISHED;
    return pending->may_be_stale ? order_after_later_writes(pending->gpu, pending, 0) : 0;
}

static void pending_dealloc(PyObject *self) {
    Pending *pending = (Pending *)self;
    if (pending->event) release_event(pending->gpu, (Event){pending->event, pending->is_pooled});
    Py_XDECREF((PyObject *)pending->gpu);
    Py_DECREF(pending->owner);
    PyObject_Free(self);
}

static PyObject *pending_new(PyTypeObject *Py_UNUSED(type), PyObject *args,
                             PyObject *Py_UNUSED(kwargs)) {
    Gpu *gpu;
    PyObject *owner;
    Handle stream;
    int outlives_all = false;
    if (!PyArg_ParseTuple(args, "O&OO&|p", convert_gpu, &gpu, &owner, convert_stream, &stream,
                          &outlives_all)) {
        return NULL;
    }
    Pending *pending = new_pending(gpu, owner, stream, true, true);
    if (!pending) return NULL;
    pending->outlives_all = outlives_all;
    follow_later_writes(pending);
    return (PyObject *)pending;
}

/* order(stream, gpu=None): the stream is one of `gpu`, or by default of the tensor's own. */
static PyObject *pending_order(PyObject *self, PyObject *args) {
    Pending *pending = (Pending *)self;
    Handle stream;
    Gpu *gpu = NULL;
    if (!PyArg_ParseTuple(args, "O&|O&", convert_stream, &stream, convert_gpu, &gpu)) return NULL;
    if (stream == NO_SYNC) Py_RETURN_NONE;
    int result =
        order_stream_of(gpu ? gpu : pending->gpu, pending, stream ? stream : LEGACY_STREAM);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *pending_wait(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return order_host((Pending *)self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *pending_is_home(PyObject *self, PyObject *object) {
    Handle stream;
    if (!convert_stream(object, &stream)) return NULL;
    return PyBool_FromLong(is_home_stream((Pending *)self, stream));
}

static PyObject *get_is_finished(PyObject *self, void *Py_UNUSED(closure)) {
    const Pending *pending = (Pending *)self;
    return PyBool_FromLong(pending->state == FINISHED && !pending->may_be_stale);
}

static PyMethodDef methods[] = {
    {"order", pending_order, METH_VARARGS, NULL},
    {"wait", pending_wait, METH_NOARGS, NULL},
    {"is_home", pending_is_home, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"owner", T_OBJECT, offsetof(Pending, owner), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyGetSetDef attributes[] = {
    {"is_finished", get_is_finished, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

PyTypeObject PendingType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Pending",
    .tp_basicsize = sizeof(Pending),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = pending_new,
    .tp_dealloc = pending_dealloc,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = attributes,
};
