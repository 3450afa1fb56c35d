// The kernels of casts, written once for every level. Each is a loop without branches over whole
// groups, which the compiler turns into the vector instructions of the level. The including file
// supplies TARGET. If it defines HALF_LANES, it supplies widen_halves and narrow_to_halves too,
// which convert that many values between float16 and float32.
#include "cast.h"
#include "cast_values.h"

// Each test sets the top bit for a value that does not fit. They subtract, as SSE2 cannot compare
// 64-bit integers. The first is the borrow of (high - low) - (x - low). The others rely on floats
// of one sign being in the same order as their bits.
#define MISFIT_integers (~(high - low) & (x - low)) | ((~(high - low) | (x - low)) & (high - x))
#define MISFIT_bounded_floats ((high - x) & ~x) | ((low - x) & x)
#define MISFIT_unbounded_floats (high - (x & ~top)) & ((x & ~top) - infinity)
#define MISFIT_two_floats (0 - (x & ~top)) & ((0 - (x ^ high)) | x)

#define DEFINE_CHECK(name, bits)                                               \
    TARGET static bool check_##name##_##bits(const char *src, int64_t groups,  \
                                             const dlb_limits *limits) {       \
        typedef uint##bits##_t T;                                              \
        const T low = (T)limits->low, high = (T)limits->high;                  \
        const T infinity = (T)limits->infinity, top = (T)((T)1 << (bits - 1)); \
        (void)low, (void)infinity;                                             \
        T seen = 0, x;                                                         \
        VECTORISED for (int64_t i = 0; i < groups * GROUP; i++) {              \
            memcpy(&x, src + i * (bits / 8), sizeof x);                        \
            seen |= (T)(MISFIT_##name);                                        \
        }                                                                      \
        return !(seen & top);                                                  \
    }

#define DEFINE_CONVERSION(from, to, result)                                         \
    TARGET static void from##_to_##to(char *restrict dst, const char *restrict src, \
                                      int64_t groups) {                             \
        VECTORISED for (int64_t i = 0; i < groups * GROUP; i++) {                   \
            value_##from x;                                                         \
            memcpy(&x, src + i * (int64_t)sizeof x, sizeof x);                      \
            const value_##to y = (value_##to)(result);                              \
            memcpy(dst + i * (int64_t)sizeof y, &y, sizeof y);                      \
        }                                                                           \
    }

CHECKS(DEFINE_CHECK)
CONVERSIONS(DEFINE_CONVERSION)

#ifdef HALF_LANES
TARGET static void F16_to_F32(char *restrict dst, const char *restrict src, int64_t groups) {
    for (int64_t i = 0; i < groups * GROUP; i += HALF_LANES) widen_halves(dst + 4 * i, src + 2 * i);
}

TARGET static void F32_to_F16(char *restrict dst, const char *restrict src, int64_t groups) {
    for (int64_t i = 0; i < groups * GROUP; i += HALF_LANES) {
        narrow_to_halves(dst + 2 * i, src + 4 * i);
    }
}
#else
HALF_CONVERSIONS(DEFINE_CONVERSION)
#endif

#define LIST_CHECK(name, bits) check_##name##_##bits,
#define LIST_CONVERSION(from, to, result) from##_to_##to,
static const cast_kernels casts = {
    {NULL, CHECKS(LIST_CHECK)},
    {NULL, CONVERSIONS(LIST_CONVERSION) HALF_CONVERSIONS(LIST_CONVERSION)},
};
