/* Ordering CUDA streams as a middleman: one event on import, for which each consumer waits.
 * Python loads the driver, and hands over the addresses of the few functions that run per call. */
#ifndef DLB_CUDA_STREAMS_H
#define DLB_CUDA_STREAMS_H

#include "../conversion/conversion.h"

/* A context, an event or a stream. Streams are numbered as in DLPack, with 0 for none. */
typedef uintptr_t Handle;
#define LEGACY_STREAM ((Handle)1)
#define PER_THREAD_STREAM ((Handle)2)
#define NO_SYNC ((Handle)(-1))

/* cuda_gpu.c. Each function returns 0, or -1 with an exception set. */
typedef struct Gpu Gpu;
typedef struct {
    Handle handle;
    bool is_pooled;
} Event;
/* The event stays empty if the stream is capturing: in a graph it would mean nothing outside. */
int record_event(Gpu *gpu, Handle stream, Event *event);
int wait_on_stream(Gpu *gpu, Handle stream, Handle event);
int wait_unless_capturing(Gpu *gpu, Handle stream, Handle event);
int wait_on_host(Gpu *gpu, Handle event);
/* `stream` is the one that is about to use the device's results. */
int wait_for_device(Gpu *gpu, Handle stream);
/* Has the driver call `function` once the stream's present work has run. With `may_be_idle` it
 * first asks whether there is any. Gives one of these outcomes, or -1. */
enum { CALL_QUEUED, STREAM_IDLE, STREAM_CAPTURING };
int call_after_work(Gpu *gpu, Handle stream, bool may_be_idle, void (*function)(void *),
                    void *argument);
/* The host waits for the stream. Gives one of the last two outcomes, or -1. */
int wait_for_stream(Gpu *gpu, Handle stream);
void release_event(Gpu *gpu, Event event);
bool may_call_driver(const Gpu *gpu);                 /* false at shutdown, and in a forked child */
int convert_gpu(PyObject *optional, void *gpu);       /* for "O&" */
int convert_stream(PyObject *optional, void *stream); /* for "O&" */

/* cuda_pending.c: a CUDA tensor's context, which is the work that still writes it. */
typedef struct Pending Pending;
/* With no `gpu` nothing is pending. Unless it is `lasting`, it is used within the present call
 * only, and may never need an event. */
Pending *new_pending(Gpu *gpu, PyObject *owner, Handle ready_on, bool is_home, bool lasting);
/* Whether the tensor's allocator reuses its memory only after the work on this stream. */
bool is_home_stream(const Pending *pending, Handle stream);
/* From now on, whoever waits for it also waits for the current stream of its owner. */
void follow_later_writes(Pending *pending);
int order_stream(Pending *pending, Handle stream);
int order_host(Pending *pending);

/* cuda_hold.c: a view whose memory outlives the work that `stream` has when the view is dropped.
 * Steals `tensor`. The stream must live as long as `keeper`. If that is NULL and `current` is not,
 * the stream is taken to be alive only while `current(device)` names it. */
Tensor *held_for_stream(Tensor *tensor, Gpu *gpu, Handle stream, PyObject *keeper,
                        PyObject *current, PyObject *device);

/* cuda_stream_policy.c: how one kind of call orders its tensors. */
/* Who waits if nobody names a stream: nobody yet, the legacy stream, or the host. */
enum { UNNAMED_IS_LEFT, UNNAMED_IS_LEGACY, UNNAMED_IS_HOST };
typedef struct StreamPolicy StreamPolicy;
static inline bool is_cuda(long device_type) {
    return device_type == kDLCUDA || device_type == kDLCUDAManaged;
}
/* `exporter` and `owner` are the `Streams` of two frameworks. */
StreamPolicy *recall_stream_policy(Requirements *reqs, PyObject *exporter, PyObject *owner,
                                   DLDevice device);
PyObject *stream_for_producer(const StreamPolicy *policy);
/* These three steal `tensor`. The second returns NULL with no exception if the producer must be
 * asked again, for a stream. */
Tensor *receive(const StreamPolicy *policy, Tensor *tensor, PyObject *asked);
Tensor *receive_unordered(const StreamPolicy *policy, Tensor *tensor);
Tensor *receive_our_own(const StreamPolicy *policy, Tensor *tensor);

extern PyTypeObject GpuType, PendingType, StreamHoldType, StreamPolicyType;

#endif
