// The kernels of casts, written once for every level. Each is a loop without branches over whole
// groups, which the compiler turns into the vector instructions of the level. The including file
// supplies TARGET. If it defines HALF_LANES, the float32 values in a vector, it also supplies
// widen_halves and narrow_to_halves, which convert so many, and screen_floats.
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

#define SCREENED(from, bits)                                                            \
    (bits_##from)(((bits) & (bits_##from) ~(bits_##from)0 >> (DLB_##from >= DLB_F16)) + \
                  (bits_##from)addend)

#define DEFINE_CONVERSION(from, to, result)                                             \
    TARGET static uint64_t from##_to_##to(char *restrict dst, const char *restrict src, \
                                          int64_t groups, uint64_t addend) {            \
        bits_##from seen = 0, bits;                                                     \
        value_##from x;                                                                 \
        VECTORISED for (int64_t i = 0; i < groups * GROUP; i++) {                       \
            memcpy(&bits, src + i * (int64_t)sizeof x, sizeof x);                       \
            memcpy(&x, &bits, sizeof x);                                                \
            if (SCREENS(DLB_##from, DLB_##to)) seen |= SCREENED(from, bits);            \
            const value_##to y = (value_##to)(result);                                  \
            memcpy(dst + i * (int64_t)sizeof y, &y, sizeof y);                          \
        }                                                                               \
        return seen;                                                                    \
    }

CHECKS(DEFINE_CHECK)
CONVERSIONS(DEFINE_CONVERSION)

#ifdef HALF_LANES
TARGET static uint64_t F16_to_F32(char *restrict dst, const char *restrict src, int64_t groups,
                                  uint64_t addend) {
    (void)addend;
    for (int64_t i = 0; i < groups * GROUP; i += HALF_LANES) widen_halves(dst + 4 * i, src + 2 * i);
    return 0;
}

TARGET static uint64_t F32_to_F16(char *restrict dst, const char *restrict src, int64_t groups,
                                  uint64_t addend) {
    const vector addends = repeat_word((int64_t)(addend << 32 | (uint32_t)addend));
    vector sums = zeros();
    for (int64_t i = 0; i < groups * GROUP; i += HALF_LANES) {
        const vector floats = load(src + 4 * i);
        sums = screen_floats(sums, floats, addends);
        narrow_to_halves(dst + 2 * i, floats);
    }
    uint32_t lanes[HALF_LANES], seen = 0;
    store((char *)lanes, sums);
    for (int i = 0; i < HALF_LANES; i++) seen |= lanes[i];
    return seen;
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
