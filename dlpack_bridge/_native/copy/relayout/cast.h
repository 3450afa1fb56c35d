// What the parts of a cast share.
//
// A cast is a check of the source's values and one or two conversions. Each has a kernel, which
// takes values that follow one another in memory, in whole *groups*. The kernels take turns on a
// few lines at a time, so memory is passed over once.
//
// Most conversions also *screen* what they read: they add a number to each integer, or to the bits
// of each float's magnitude, and return the OR of the sums. If that has none of the suspect bits,
// every value fits. So the exact check runs only near a misfit, an infinity or a NaN.
#ifndef DLB_RELAYOUT_CAST_H
#define DLB_RELAYOUT_CAST_H

#include "engine.h"

enum {
    GROUP = 64,         // values, so that even bytes fill the widest vector
    TURN = 16 * GROUP,  // values, which stay in the L1 cache from one kernel to the next
};

// F32_ODD is a float32 that was rounded to odd, so that rounding it again to 16 bits is exact.
enum { DLB_F32_ODD = DLB_NUMBER_COUNT };

// A float must be checked before it becomes an integer, or the result is undefined. Nothing can
// fail from bool or to float64, and a 16-bit float is quick to check.
#define SCREENS(from, to)    \
    ((int)(to) != DLB_F64 && \
     ((from) < DLB_F16 ? (from) != DLB_BOOL : (from) >= DLB_F32 && (int)(to) >= DLB_F16))

// clang-format off
// X(name, bits), where the name says how the limits are read.
#define FLOAT_CHECKS(X, name) X(name, 16) X(name, 32) X(name, 64)
#define CHECKS(X)                                                  \
    X(integers, 8) X(integers, 16) X(integers, 32) X(integers, 64) \
    FLOAT_CHECKS(X, bounded_floats) FLOAT_CHECKS(X, unbounded_floats) FLOAT_CHECKS(X, two_floats)

// X(from, to, the result for a value x that fits). A signed integer has the bits of an unsigned
// one, so it is listed only where the sign matters. A 16-bit float goes by way of float32.
#define FROM_BYTE(X, from, x) X(from, U16, x) FROM_SHORT(X, from, x)
#define FROM_SHORT(X, from, x) X(from, U32, x) X(from, U64, x) X(from, F32, x) X(from, F64, x)
#define FROM_INT(X, from) \
    X(from, U64, x) X(from, F32, x) X(from, F64, x) X(from, F32_ODD, odd_float(x))
#define FROM_LONG(X, from, sign)                                               \
    X(from, F64, double_of(x, sign)) X(from, F32, odd_double(x, sign))         \
    X(from, F32_ODD, odd_float(odd_double(x, sign)))
#define FROM_FLOAT(X, from)                                                    \
    X(from, U8, (int32_t)x) X(from, U16, (int32_t)x) X(from, I32, x) X(from, U32, x) \
    X(from, I64, x) X(from, U64, x)
#define CONVERSIONS(X)                                                         \
    X(BOOL, U8, x != 0) FROM_BYTE(X, BOOL, x != 0)                             \
    FROM_BYTE(X, I8, x) FROM_BYTE(X, U8, x) X(U8, U8, x)                       \
    FROM_SHORT(X, I16, x) FROM_SHORT(X, U16, x) X(U16, U8, x) X(U16, U16, x)   \
    FROM_INT(X, I32) FROM_INT(X, U32) X(U32, U8, x) X(U32, U16, x) X(U32, U32, x) \
    FROM_LONG(X, I64, SIGN_BIT) FROM_LONG(X, U64, 0)                           \
    X(U64, U8, x) X(U64, U16, x) X(U64, U32, x) X(U64, U64, x)                 \
    FROM_FLOAT(X, F32) X(F32, F64, x) X(F32, BF16, bfloat_of(x))               \
    FROM_FLOAT(X, F64) X(F64, F32, x) X(F64, F32_ODD, odd_float(x))            \
    X(BF16, F32, float_from_bits((uint32_t)x << 16))
// Compilers do not use a processor's own instructions for these, so a level may replace them.
#define HALF_CONVERSIONS(X) X(F16, F32, float_of_half(x)) X(F32, F16, half_of(x))

#define CHECK_INDEX(name, bits) CHECK_##name##_##bits,
#define CONVERSION_INDEX(from, to, result) CONVERT_##from##_TO_##to,
enum { NO_CHECK, CHECKS(CHECK_INDEX) CHECK_COUNT };
enum { NO_CONVERSION, CONVERSIONS(CONVERSION_INDEX) HALF_CONVERSIONS(CONVERSION_INDEX) CONVERSION_COUNT };
// clang-format on

// True if every value fits.
typedef bool cast_check(const char *src, int64_t groups, const dlb_limits *limits);
typedef uint64_t cast_conversion(char *restrict dst, const char *restrict src, int64_t groups,
                                 uint64_t addend);

typedef struct cast_kernels {
    cast_check *checks[CHECK_COUNT];
    cast_conversion *conversions[CONVERSION_COUNT];
} cast_kernels;

// A cast with its axes sorted and fused. The strides count values, and the first is innermost.
typedef struct {
    const dlb_cast_rule *rule;
    const relayout_simd *simd;
    char *dst;
    const char *src;
    int64_t count;
    bool is_large;  // enough to prefetch
    bool streams;   // the result is written past the cache, by way of a small buffer
    int axis_count;
    relayout_axis axes[DLB_RELAYOUT_MAX_NDIM];
} cast_job;

// About how many bytes of cache both sides would fill. The count is capped, so as not to overflow.
ALWAYS_INLINE int64_t footprint_of(const cast_job *job) {
    return smaller(job->count, INT64_MAX / 16) * (job->rule->src_size + job->rule->dst_size);
}

// Whether neighbours in the destination are neighbours in the source too, for so long that it pays
// to cast each run where it lies.
ALWAYS_INLINE bool has_long_runs(const cast_job *job) {
    const int64_t least = job->axis_count == 1 ? GROUP : 4 * GROUP;
    return job->axes[0].src == 1 && job->axes[0].extent >= least;
}

ALWAYS_INLINE bool all_fit(const cast_job *job, const char *src, int64_t groups) {
    return job->simd->casts->checks[job->rule->check](src, groups, &job->rule->limits);
}

// False if the screen found a suspect value.
ALWAYS_INLINE bool convert(const cast_job *job, char *dst, const char *src, int64_t groups) {
    const dlb_cast_rule *rule = job->rule;
    cast_conversion *const *conversions = job->simd->casts->conversions;
    _Alignas(CACHE_LINE) char floats[TURN * sizeof(float)];
    const bool twice = rule->second != NO_CONVERSION;
    const uint64_t seen = conversions[rule->first](twice ? floats : dst, src, groups, rule->addend);
    if (twice) conversions[rule->second](dst, floats, groups, 0);
    return !(seen & rule->suspect);
}

// For at most TURN values. False if one of them does not fit.
ALWAYS_INLINE bool take_turn(const cast_job *job, char *dst, const char *src, int64_t groups) {
    if (dst != NULL && job->rule->suspect != 0) {
        return convert(job, dst, src, groups) || all_fit(job, src, groups);
    }
    if (job->rule->check != NO_CHECK && !all_fit(job, src, groups)) return false;
    return dst == NULL || convert(job, dst, src, groups);
}

// cast_runs.c. A run is at least a group of values, which are neighbours on both sides.
// Returns the position of the first value that does not fit, or DLB_ALL_FIT. `dst` may be NULL.
int64_t cast_run(const cast_job *job, char *dst, const char *src, int64_t count);
int64_t cast_first_misfit(const cast_job *job, const char *src, int64_t groups);

// cast_blocks.c
int64_t cast_in_blocks(cast_job *job);

#endif
