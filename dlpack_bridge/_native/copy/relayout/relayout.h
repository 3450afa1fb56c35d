// The relayout engine: copies a host tensor from any strides to any strides. Free of Python.
#ifndef DLB_RELAYOUT_H
#define DLB_RELAYOUT_H

#include <stddef.h>
#include <stdint.h>

#define DLB_RELAYOUT_MAX_NDIM 64

// Strides count bytes. They may be negative or unaligned, and the source's may be zero.
// The stride of an axis of extent 1 is never read.
typedef struct {
    int32_t ndim;
    const int64_t *shape;
    size_t itemsize;
    char *dst;
    const int64_t *dst_strides;
    const char *src;
    const int64_t *src_strides;
} dlb_copy;

// The caller has validated both spans, and the destination overlaps neither itself nor the source.
// Reads nothing outside the source's span, and writes the destination's elements alone.
// Cannot fail, and may be called from many threads at once.
void dlb_relayout(const dlb_copy *copy);

// The same where elements share bytes on either side. Strides count elements, which are
// `value_bits` apart if packed, and that rounded up to bytes if padded. Padding is written as
// zeros.
typedef struct {
    int32_t ndim;
    const int64_t *shape;  // with no extent of 0
    int64_t value_bits, dst_bits, src_bits;
    char *dst;
    const int64_t *dst_strides;
    const char *src;
    const int64_t *src_strides;
} dlb_packed_copy;

void dlb_relayout_packed(const dlb_packed_copy *copy);

// How many threads one large copy may use. Zero restores the default, which is then at most `quota`
// unless that is zero too.
void dlb_relayout_set_threads(int count, int quota);
int dlb_relayout_threads(void);

// The instruction sets that this machine can run, lowest first; NULL past the end.
const char *dlb_relayout_level_name(int index);
// For tests: the default is the highest level. Returns 0 on success.
int dlb_relayout_set_level(int index);

// Memory for a result: 64-byte aligned, on huge pages when large. NULL only on failure.
void *dlb_buffer_alloc(size_t nbytes);
// Any thread may free a buffer. NULL is ignored.
void dlb_buffer_free(void *buffer);

#endif
