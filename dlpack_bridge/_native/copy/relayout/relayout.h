// The relayout engine: copies or casts a host tensor, from any strides to any. Free of Python.
#ifndef DLB_RELAYOUT_H
#define DLB_RELAYOUT_H

#include <stdbool.h>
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

// The types of number that can be cast to one another.
// clang-format off
typedef enum {
    DLB_BOOL, DLB_I8, DLB_I16, DLB_I32, DLB_I64, DLB_U8, DLB_U16, DLB_U32, DLB_U64,
    DLB_F16, DLB_BF16, DLB_F32, DLB_F64, DLB_NUMBER_COUNT
} dlb_number;
// clang-format on
#define DLB_MAX_NUMBER_SIZE 8

// The values that a cast keeps, as bits of the source's type. Zero must be one of them.
typedef struct {
    uint64_t low, high;  // inclusive; for floats the first has its sign set, unless `only_bounds`
    uint64_t infinity;   // if infinities and NaN fit too, and then low is -high; or else 0
    bool only_bounds;    // no float fits but zero and `high`
} dlb_limits;

// How to cast one type to another, at any level.
typedef struct dlb_cast_rule {
    dlb_limits limits;
    uint64_t addend, suspect;  // of the screen; there is none if no bit is suspect
    uint8_t src_size, dst_size;
    uint8_t check, first, second;  // kernels
} dlb_cast_rule;

// The types differ. `limits` is NULL if every value fits.
dlb_cast_rule dlb_make_cast_rule(dlb_number from, dlb_number to, const dlb_limits *limits);

// Strides count elements. The source's may be any, and the destination's are dense and positive.
typedef struct {
    const dlb_cast_rule *rule;
    int32_t ndim;
    const int64_t *shape;
    int32_t parts;  // the values in an element: 2 if it is complex, or else 1
    char *dst;      // NULL only to check the values
    const int64_t *dst_strides;
    const char *src;
    const int64_t *src_strides;
} dlb_cast;

// Floats are rounded once to the nearest, or truncated on their way to an integer. Returns the
// least offset in the destination of an element that does not fit, which leaves the destination
// partly written, or DLB_ALL_FIT. The rest is as for dlb_relayout.
#define DLB_ALL_FIT INT64_MAX
int64_t dlb_run_cast(const dlb_cast *cast);

// How many threads one large copy may use. Zero restores the default, which is then at most `quota`
// unless that is zero too.
void dlb_relayout_set_threads(int count, int quota);
int dlb_relayout_threads(void);
// While this is set, the copies of the calling thread start no others.
void dlb_relayout_work_alone(bool is_alone);

// The instruction sets that this machine can run, lowest first; NULL past the end.
const char *dlb_relayout_level_name(int index);
// For tests: the default is the highest level. Returns 0 on success.
int dlb_relayout_set_level(int index);

// Memory for a result: 64-byte aligned, on huge pages when large. NULL only on failure.
void *dlb_buffer_alloc(size_t nbytes);
// Any thread may free a buffer. NULL is ignored.
void dlb_buffer_free(void *buffer);

#endif
