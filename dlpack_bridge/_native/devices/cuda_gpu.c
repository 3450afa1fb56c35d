/* Gpu(functions): the driver calls that order one device's streams, and its pool of events.
 * devices/_cuda_gpu.py derives from it, and has the methods that are called from C. */
#include "cuda.h"

enum { INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_READY = 600, CAPTURE_IMPLICIT = 906 };
enum { EVENT_DISABLE_TIMING = 2, CAPTURE_MODE_RELAXED = 2 };

#define FUNCTIONS(X)                                        \
    X(cuCtxGetCurrent, (Handle *))                          \
    X(cuCtxGetDevice, (int *))                              \
    X(cuCtxPushCurrent_v2, (Handle))                        \
    X(cuCtxPopCurrent_v2, (Handle *))                       \
    X(cuCtxSynchronize, (void))                             \
    X(cuThreadExchangeStreamCaptureMode, (int *))           \
    X(cuStreamGetCtx, (Handle, Handle *))                   \
    X(cuStreamIsCapturing, (Handle, int *))                 \
    X(cuStreamSynchronize, (Handle))                        \
    X(cuStreamQuery, (Handle))                              \
    X(cuLaunchHostFunc, (Handle, void (*)(void *), void *)) \
    X(cuStreamWaitEvent, (Handle, Handle, unsigned))        \
    X(cuEventCreate, (Handle *, unsigned))                  \
    X(cuEventRecord, (Handle, Handle))                      \
    X(cuEventQuery, (Handle))                               \
    X(cuEventSynchronize, (Handle))                         \
    X(cuEventDestroy_v2, (Handle))

#define POOL_SIZE 1024

struct Gpu {
    PyObject_HEAD
#define FIELD(name, parameters) int(*name) parameters;
    FUNCTIONS(FIELD)
    _Atomic Handle primary;  /* its context, or 0 until that is needed */
    _Atomic bool is_watched; /* Python wants to hear of each stream that is not capturing */
    long process;
    /* Whoever finds the pool in use does without it, so a fork can leave no lock held. */
    _Atomic bool is_in_use;
    int spare_count;
    Handle spares[POOL_SIZE];
};

bool may_call_driver(const Gpu *gpu) {
    return may_call_driver_of(gpu->process);
}

static Handle take_spare(Gpu *gpu) {
    if (atomic_exchange(&gpu->is_in_use, true)) return 0;
    Handle event = gpu->spare_count ? gpu->spares[--gpu->spare_count] : 0;
    atomic_store_explicit(&gpu->is_in_use, false, memory_order_release);
    return event;
}

/* A wait that is queued already is not affected when the event is recorded again. */
static bool keep_as_spare(Gpu *gpu, Event event) {
    if (!event.is_pooled || atomic_exchange(&gpu->is_in_use, true)) return false;
    bool has_room = gpu->spare_count < POOL_SIZE;
    if (has_room) gpu->spares[gpu->spare_count++] = event.handle;
    atomic_store_explicit(&gpu->is_in_use, false, memory_order_release);
    return has_room;
}

void release_event(Gpu *gpu, Event event) {
    if (keep_as_spare(gpu, event) || !may_call_driver(gpu)) return;
    Py_BEGIN_ALLOW_THREADS
    gpu->cuEventDestroy_v2(event.handle);
    Py_END_ALLOW_THREADS
}

/* Some driver calls about one stream. They run without the GIL, as any of them may block. */
typedef struct {
    Gpu *gpu;
    Handle stream;
    Event event;
    bool may_be_idle;
    void (*function)(void *), *argument;
    Handle context; /* the stream's, once that is current */
    bool was_asked, is_capturing, is_complete, is_queued;
    int status; /* of the first call that failed, */
    const char *failed;
} Job;

static bool succeeded(Job *job, const char *name, int status) {
    if (status && !job->status) {
        job->status = status;
        job->failed = name;
    }
    return !status;
}
#define CALL(job, name, arguments) succeeded(job, #name, job->gpu->name arguments)

static void act_in_context(Job *job, void (*act)(Job *)) {
    Handle current;
    job->status = 0;
    job->context = job->gpu->primary;
    if (job->stream > PER_THREAD_STREAM && !CALL(job, cuStreamGetCtx, (job->stream, &job->context)))
        return;
    if (!CALL(job, cuCtxGetCurrent, (&current))) return;
    bool pushes = current != job->context;
    if (pushes && !CALL(job, cuCtxPushCurrent_v2, (job->context))) return;
    act(job);
    if (pushes) CALL(job, cuCtxPopCurrent_v2, (&current));
}

/* Steals `result`. */
static int status_of(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static DLB_RARE int find_context(Gpu *gpu) {
    PyObject *context = PyObject_CallMethod((PyObject *)gpu, "find_context", NULL);
    if (context) gpu->primary = (Handle)PyLong_AsVoidPtr(context);
    return status_of(context);
}

/* A handle says which stream it is by itself, so its context is made current only if the driver
 * turns out to need that. A default stream is that of whichever context is current. */
static int run_quietly(Job *job, void (*act)(Job *)) {
    if (!job->gpu->primary && find_context(job->gpu) < 0) return -1;
    bool is_default = job->stream <= PER_THREAD_STREAM;
    Py_BEGIN_ALLOW_THREADS
    if (!is_default) act(job);
    if (is_default || job->status == INVALID_CONTEXT || job->status == INVALID_HANDLE) {
        act_in_context(job, act);
    }
    Py_END_ALLOW_THREADS
    if (!job->status) return 0;
    return status_of(
        PyObject_CallMethod((PyObject *)job->gpu, "fail", "si", job->failed, job->status));
}

static int run(Job *job, void (*act)(Job *)) {
    if (run_quietly(job, act) < 0) return -1;
    if (!job->is_capturing && !(job->was_asked && job->gpu->is_watched)) return 0;
    return status_of(PyObject_CallMethod((PyObject *)job->gpu, "saw", "KO",
                                         (unsigned long long)job->stream,
                                         job->is_capturing ? Py_True : Py_False));
}

/* The legacy stream cannot be used while a blocking stream is capturing. */
static void ask_about_capture(Job *job) {
    int capture = 0, status = job->gpu->cuStreamIsCapturing(job->stream, &capture);
    bool is_implicit = status == CAPTURE_IMPLICIT;
    job->was_asked = is_implicit || succeeded(job, "cuStreamIsCapturing", status);
    job->is_capturing = job->was_asked && (is_implicit || capture);
}

static bool is_outside_capture(Job *job) {
    ask_about_capture(job);
    return job->was_asked && !job->is_capturing;
}

/* Asks about an event or a stream, or waits for it. In any other mode, that would spoil a capture
 * on another stream. */
static void look_at(Job *job, const char *name, int (*look)(Handle), Handle handle) {
    int mode = CAPTURE_MODE_RELAXED;
    if (!CALL(job, cuThreadExchangeStreamCaptureMode, (&mode))) return;
    int status = look(handle);
    job->is_complete = status != NOT_READY && succeeded(job, name, status);
    CALL(job, cuThreadExchangeStreamCaptureMode, (&mode));
}
#define LOOK(job, name, handle) look_at(job, #name, job->gpu->name, handle)

/* An event must share its stream's context. Only the primary one is sure to outlive the pool. */
static void record(Job *job) {
    Gpu *gpu = job->gpu;
    Event event = {0, !job->context || job->context == gpu->primary};
    if (event.is_pooled) event.handle = take_spare(gpu);
    if (!event.handle && !job->context) {
        job->status = INVALID_CONTEXT;
    } else if (event.handle || CALL(job, cuEventCreate, (&event.handle, EVENT_DISABLE_TIMING))) {
        if (is_outside_capture(job) && CALL(job, cuEventRecord, (event.handle, job->stream))) {
            job->event = event;
        } else if (!keep_as_spare(gpu, event)) {
            gpu->cuEventDestroy_v2(event.handle);
        }
    }
}

int record_event(Gpu *gpu, Handle stream, Event *event) {
    Job job = {.gpu = gpu, .stream = stream};
    int result = run(&job, record);
    if (result < 0 && job.event.handle) release_event(gpu, job.event);
    *event = job.event;
    return result;
}

static void queue_wait_outside_capture(Job *job) {
    if (is_outside_capture(job)) CALL(job, cuStreamWaitEvent, (job->stream, job->event.handle, 0));
}

int wait_unless_capturing(Gpu *gpu, Handle stream, Handle event) {
    Job job = {.gpu = gpu, .stream = stream, .event = {.handle = event}};
    return run(&job, queue_wait_outside_capture);
}

static void queue_wait(Job *job) {
    queue_wait_outside_capture(job);
    if (!job->status && job->is_capturing) LOOK(job, cuEventQuery, job->event.handle);
}

int wait_on_stream(Gpu *gpu, Handle stream, Handle event) {
    Job job = {.gpu = gpu, .stream = stream, .event = {.handle = event}};
    if (run(&job, queue_wait) < 0) return -1;
    if (!job.is_capturing || job.is_complete) return 0;
    raise_error(HOOK_DEVICE_ERROR,
                "stream %p is capturing a CUDA graph, which cannot wait for work outside it; "
                "synchronise before the capture begins",
                (void *)stream);
    return -1;
}

static void await_event(Job *job) {
    LOOK(job, cuEventSynchronize, job->event.handle);
}

int wait_on_host(Gpu *gpu, Handle event) {
    Job job = {.gpu = gpu, .stream = LEGACY_STREAM, .event = {.handle = event}};
    return run(&job, await_event);
}

static void await_context(Job *job) {
    CALL(job, cuCtxSynchronize, ());
}

int wait_for_device(Gpu *gpu, Handle stream) {
    Job asking = {.gpu = gpu, .stream = stream}, waiting = {.gpu = gpu, .stream = LEGACY_STREAM};
    if (run(&asking, ask_about_capture) < 0) return -1;
    if (!asking.is_capturing) return run(&waiting, await_context);
    raise_error(HOOK_DEVICE_ERROR,
                "cannot wait for a tensor whose stream is unknown while stream %p is capturing a "
                "CUDA graph",
                (void *)stream);
    return -1;
}

/* In a capture the call would become a node of the graph, and be made at each replay. */
static void queue_call(Job *job) {
    if (!is_outside_capture(job)) return;
    if (job->may_be_idle) LOOK(job, cuStreamQuery, job->stream);
    if (job->status || job->is_complete) return;
    job->is_queued = CALL(job, cuLaunchHostFunc, (job->stream, job->function, job->argument));
}

int call_after_work(Gpu *gpu, Handle stream, bool may_be_idle, void (*function)(void *),
                    void *argument) {
    Job job = {.gpu = gpu,
               .stream = stream,
               .may_be_idle = may_be_idle,
               .function = function,
               .argument = argument};
    int result = run_quietly(&job, queue_call);
    if (job.is_queued) return CALL_QUEUED;
    return result < 0 ? -1 : job.is_capturing ? STREAM_CAPTURING : STREAM_IDLE;
}

static void await_stream(Job *job) {
    if (is_outside_capture(job)) LOOK(job, cuStreamSynchronize, job->stream);
}

int wait_for_stream(Gpu *gpu, Handle stream) {
    Job job = {.gpu = gpu, .stream = stream};
    if (run_quietly(&job, await_stream) < 0) return -1;
    return job.is_capturing ? STREAM_CAPTURING : STREAM_IDLE;
}

int convert_gpu(PyObject *optional, void *gpu) {
    if (optional == Py_None || PyObject_TypeCheck(optional, &GpuType)) {
        return convert_optional(optional, gpu);
    }
    PyErr_Format(PyExc_TypeError, "expected a Gpu or None");
    return 0;
}

int convert_stream(PyObject *optional, void *stream) {
    *(Handle *)stream = optional == Py_None ? 0 : (Handle)PyLong_AsUnsignedLongLongMask(optional);
    if (optional != Py_None && !*(Handle *)stream) *(Handle *)stream = LEGACY_STREAM;
    return !PyErr_Occurred();
}

static uintptr_t address_of(PyObject *functions, const char *name) {
    PyObject *address = PyErr_Occurred() ? NULL : PyObject_CallFunction(functions, "s", name);
    uintptr_t found = address ? (uintptr_t)PyLong_AsVoidPtr(address) : 0;
    Py_XDECREF(address);
    return found;
}

/* `functions` gives the address for a name. */
static PyObject *gpu_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *functions;
    Gpu *gpu = PyArg_ParseTuple(args, "O", &functions) ? (Gpu *)type->tp_alloc(type, 0) : NULL;
    if (!gpu) return NULL;
#define LOAD(name, parameters) gpu->name = (int(*) parameters)address_of(functions, #name);
    FUNCTIONS(LOAD)
    gpu->process = process_id();
    if (PyErr_Occurred()) Py_CLEAR(gpu);
    return (PyObject *)gpu;
}

static PyObject *gpu_is_capturing(PyObject *self, PyObject *stream) {
    Job job = {.gpu = (Gpu *)self};
    if (!convert_stream(stream, &job.stream) || run_quietly(&job, ask_about_capture) < 0)
        return NULL;
    return PyBool_FromLong(job.is_capturing);
}

static PyObject *gpu_is_usable(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(may_call_driver((Gpu *)self));
}

/* As in the CUDA runtime, that of this thread's context, or else the first. Any Gpu can say. */
static PyObject *gpu_threads_device(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    int number;
    return PyLong_FromLong(((Gpu *)self)->cuCtxGetDevice(&number) ? 0 : number);
}

static PyObject *gpu_watch(PyObject *self, PyObject *flag) {
    ((Gpu *)self)->is_watched = flag == Py_True;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"is_capturing", gpu_is_capturing, METH_O, NULL},
    {"is_usable", gpu_is_usable, METH_NOARGS, NULL},
    {"threads_device", gpu_threads_device, METH_NOARGS, NULL},
    {"watch", gpu_watch, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

/* Its spare events last as long as the process. */
PyTypeObject GpuType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Gpu",
    .tp_basicsize = sizeof(Gpu),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = gpu_new,
    .tp_methods = methods,
};
