/* StreamHold(gpu, stream, tensor): when it goes, it lets go of the tensor only after the work that
 * the stream has by then. An allocator knows nothing of other frameworks' streams, and reuses
 * memory at once.
 *
 * Nobody waits: the driver calls us back. That call may neither take the GIL nor call the driver,
 * so it only queues the object for Python to free. */
#include "cuda.h"

/* The host may run far ahead of the GPU, and no allocator can get back what we hold. Past this many
 * bytes, it waits for the stream instead. */
#define MOST_HELD ((int64_t)1 << 30)
static _Atomic int64_t held_bytes;

typedef struct {
    PyObject_HEAD
    Gpu *gpu;
    Handle stream;
    bool is_stand_in; /* it is the legacy stream, which waits for the one that was used */
    Tensor *kept;
    PyObject *keeper;           /* keeps the stream alive; or NULL */
    PyObject *current, *device; /* if set, the stream is alive only while `current` names it */
} StreamHold;

typedef struct {
    Orphan orphan;
    Tensor *kept;
    int64_t bytes;
} Release;

static void drop_release(Orphan *orphan) {
    Tensor *kept = ((Release *)orphan)->kept;
    free(orphan);
    Py_DECREF(kept);
}

static void when_work_has_run(void *release) {
    atomic_fetch_sub(&held_bytes, ((Release *)release)->bytes);
    free_later(release, drop_release);
}

static StreamHold *new_hold(Gpu *gpu, Handle stream, Tensor *kept) {
    StreamHold *hold = (StreamHold *)StreamHoldType.tp_alloc(&StreamHoldType, 0);
    if (!hold) return NULL;
    hold->gpu = (Gpu *)Py_NewRef((PyObject *)gpu);
    hold->stream = stream;
    hold->kept = (Tensor *)Py_NewRef(kept);
    return hold;
}

/* The legacy stream waits for every per-thread stream and every blocking one. */
static void use_legacy_stream(StreamHold *hold) {
    hold->stream = LEGACY_STREAM;
    hold->is_stand_in = true;
}

static void rule_out_destroyed_stream(StreamHold *hold) {
    Handle now = 0;
    PyObject *answer = PyObject_CallOneArg(hold->current, hold->device);
    if (answer && PyLong_Check(answer)) convert_stream(answer, &now);
    Py_XDECREF(answer);
    PyErr_Clear();
    if (now != hold->stream) use_legacy_stream(hold);
}

/* A capturing stream cannot be asked about its earlier work, so a new hold tries again later. */
static void postpone(const StreamHold *hold) {
    StreamHold *later = new_hold(hold->gpu, hold->stream, hold->kept);
    if (!later) return;
    later->is_stand_in = hold->is_stand_in;
    later->keeper = Py_XNewRef(hold->keeper);
    later->current = Py_XNewRef(hold->current);
    later->device = Py_XNewRef(hold->device);
    Py_XDECREF(PyObject_CallMethod((PyObject *)hold->gpu, "postpone", "N", later));
}

static void let_go_after_work(void *object) {
    StreamHold *hold = object;
    if (hold->current) rule_out_destroyed_stream(hold);
    Release *release = malloc(sizeof *release);
    Py_INCREF(hold->kept); /* if that failed, a leak beats a race */
    if (!release) return;
    int64_t bytes = hold->kept->extent.high - hold->kept->extent.low;
    *release = (Release){.kept = hold->kept, .bytes = bytes};
    bool is_full = atomic_fetch_add(&held_bytes, bytes) > MOST_HELD;
    int outcome = is_full ? wait_for_stream(hold->gpu, hold->stream)
                          : call_after_work(hold->gpu, hold->stream, !hold->is_stand_in,
                                            when_work_has_run, release);
    PyErr_Clear(); /* a broken context runs no more work */
    if (outcome == STREAM_CAPTURING) postpone(hold);
    if (outcome == CALL_QUEUED) return;
    atomic_fetch_sub(&held_bytes, bytes);
    drop_release(&release->orphan);
}

static void hold_dealloc(PyObject *self) {
    StreamHold *hold = (StreamHold *)self;
    if (may_call_driver(hold->gpu)) call_deleter(let_go_after_work, hold);
    Py_DECREF(hold->kept);
    Py_XDECREF(hold->keeper);
    Py_XDECREF(hold->current);
    Py_XDECREF(hold->device);
    Py_DECREF((PyObject *)hold->gpu);
    Py_TYPE(self)->tp_free(self);
}

Tensor *held_for_stream(Tensor *tensor, Gpu *gpu, Handle stream, PyObject *keeper,
                        PyObject *current, PyObject *device) {
    StreamHold *hold = new_hold(gpu, stream, tensor);
    Py_SETREF(tensor, hold ? view_of(tensor) : NULL);
    if (tensor) {
        hold->keeper = Py_XNewRef(keeper);
        hold->current = keeper ? NULL : Py_XNewRef(current);
        hold->device = Py_XNewRef(device);
        if (stream == PER_THREAD_STREAM) use_legacy_stream(hold); /* another thread may drop it */
        also_keep(tensor, Py_NewRef((PyObject *)hold));
    }
    Py_XDECREF((PyObject *)hold);
    return tensor;
}

static PyObject *hold_new(PyTypeObject *Py_UNUSED(type), PyObject *args,
                          PyObject *Py_UNUSED(kwargs)) {
    Gpu *gpu;
    Handle stream;
    Tensor *kept;
    if (!PyArg_ParseTuple(args, "O!O&O!", &GpuType, &gpu, convert_stream, &stream, &TensorType,
                          &kept)) {
        return NULL;
    }
    free_orphans(); /* the main thread may be blocked, and no export need follow */
    return (PyObject *)new_hold(gpu, stream, kept);
}

PyTypeObject StreamHoldType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.StreamHold",
    .tp_basicsize = sizeof(StreamHold),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = hold_new,
    .tp_dealloc = hold_dealloc,
};
