/* What import.c and producer.c share. */
#ifndef DLB_PRODUCER_H
#define DLB_PRODUCER_H

#include "../devices/cuda.h"

/* One import, which may go through several sources: an adapter can put one in place of another. */
typedef struct {
    Requirements *reqs;
    const DispatchEntry *first; /* of the caller's own object, whose framework owns the memory */
    PyObject *unwrapper;        /* the adapter whose `unwrap` gave the present source, or NULL */
    int redirects;              /* how often the source has been replaced */
} Import;

static inline Tensor *tensor_from_hook(PyObject *result) {
    return expect_type(result, &TensorType);
}

static inline bool came_as_copy(const Tensor *tensor) {
    return (tensor->flags & (TENSOR_IS_COPY | TENSOR_META)) == TENSOR_IS_COPY;
}

/* By PyTorch's exported functions. NULL with no exception: it is no plain host tensor. */
Tensor *pull_from_torch(const DispatchEntry *entry, PyObject *source);
/* By the exchange table or the adapter's `export`. NULL with no exception: ask __dlpack__. */
Tensor *pull_quickly(const DispatchEntry *entry, PyObject *source, const Import *import);
/* By __dlpack__, on the right stream. */
Tensor *pull_from_producer(DispatchEntry *entry, PyObject *source, const Import *import);
/* Steals `view`, a memoryview. NULL gives NULL. */
Tensor *pull_buffer(PyObject *view);
/* Steals a tensor that is not on the host, and records the stream on which it is ready. */
Tensor *arrive_on_device(Tensor *tensor, const DispatchEntry *entry, PyObject *source,
                         PyObject *stream, const Import *import);

/* Likewise for any tensor, or NULL. */
static inline Tensor *arrive(Tensor *tensor, const DispatchEntry *entry, PyObject *source,
                             PyObject *stream, const Import *import) {
    if (!tensor || is_on_host(tensor)) return tensor;
    return arrive_on_device(tensor, entry, source, stream, import);
}

#endif
