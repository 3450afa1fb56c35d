/* What import.c and at_once.c share. */
#ifndef DLB_AT_ONCE_H
#define DLB_AT_ONCE_H

#include "../conversion/conversion.h"

/* An adapter or a reader may give a meta tensor, whose context says how to make its memory. */
static inline bool is_deferred(const Tensor *tensor) {
    return (tensor->flags & TENSOR_META) && tensor->context;
}

/* NULL with no exception: the source is not to be copied yet, if at all. */
Py_NO_INLINE Tensor *copy_at_once(const DispatchEntry *entry, PyObject *source, Requirements *reqs);
/* For a part of another source, or of a file. It is never copied at once. */
Tensor *import_part(DispatchEntry *entry, PyObject *source, Requirements *reqs);

#endif
