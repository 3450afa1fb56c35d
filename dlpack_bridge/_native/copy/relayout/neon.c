// 16-byte vectors. Every 64-bit Arm processor has NEON, so these need no check at run time.
#include "engine.h"

#ifdef RELAYOUT_NEON
#include <arm_neon.h>

#define TARGET
#define WIDTH 16
typedef uint8x16_t vector;

TARGET ALWAYS_INLINE vector load(const char *src) {
    return vld1q_u8((const uint8_t *)src);
}

TARGET ALWAYS_INLINE void store(char *dst, vector value) {
    vst1q_u8((uint8_t *)dst, value);
}

// Arm cores notice runs of whole lines by themselves.
TARGET ALWAYS_INLINE void store_streaming(char *dst, vector value) {
    store(dst, value);
}

TARGET ALWAYS_INLINE vector repeat_word(int64_t word) {
    return vreinterpretq_u8_s64(vdupq_n_s64(word));
}

TARGET ALWAYS_INLINE vector repeat_lane(const char *src) {
    return load(src);
}

#define ZIP(half, type, a, b) \
    vreinterpretq_u8_##type(  \
        vzip##half##q_##type(vreinterpretq_##type##_u8(a), vreinterpretq_##type##_u8(b)))

TARGET ALWAYS_INLINE vector zip_low(vector a, vector b, int item) {
    if (item == 1) return vzip1q_u8(a, b);
    if (item == 2) return ZIP(1, u16, a, b);
    return item == 4 ? ZIP(1, u32, a, b) : ZIP(1, u64, a, b);
}

TARGET ALWAYS_INLINE vector zip_high(vector a, vector b, int item) {
    if (item == 1) return vzip2q_u8(a, b);
    if (item == 2) return ZIP(2, u16, a, b);
    return item == 4 ? ZIP(2, u32, a, b) : ZIP(2, u64, a, b);
}

TARGET ALWAYS_INLINE void transpose_lanes(vector *rows) {
    (void)rows;
}

#define CELLS 1

TARGET ALWAYS_INLINE vector load_cells(const char *first, const char *last) {
    (void)last;
    return load(first);
}

TARGET ALWAYS_INLINE void store_cells(char *first, char *last, vector value) {
    (void)last;
    store(first, value);
}

TARGET ALWAYS_INLINE vector load_picks(const uint8_t *picks) {
    return vld1q_u8(picks);
}

TARGET ALWAYS_INLINE vector pick_into(vector picked, vector picks, vector loaded) {
    return vqtbx1q_u8(picked, loaded, picks);
}

TARGET ALWAYS_INLINE vector zeros(void) {
    return vdupq_n_u8(0);
}

typedef vector picker;

TARGET ALWAYS_INLINE picker make_picker(const uint8_t *picks) {
    return load_picks(picks);
}

TARGET ALWAYS_INLINE vector pick(const picker *picks, const vector *loaded, int inputs) {
    if (inputs == 1) return vqtbl1q_u8(loaded[0], *picks);
    if (inputs == 2) {
        uint8x16x2_t table = {{loaded[0], loaded[1]}};
        return vqtbl2q_u8(table, *picks);
    }
    if (inputs == 3) {
        uint8x16x3_t table = {{loaded[0], loaded[1], loaded[2]}};
        return vqtbl3q_u8(table, *picks);
    }
    uint8x16x4_t table = {{loaded[0], loaded[1], loaded[2], loaded[3]}};
    return vqtbl4q_u8(table, *picks);
}

#define HALF_LANES 4

TARGET ALWAYS_INLINE void widen_halves(char *dst, const char *src) {
    const float16x4_t halves = vreinterpret_f16_u8(vld1_u8((const uint8_t *)src));
    store(dst, vreinterpretq_u8_f32(vcvt_f32_f16(halves)));
}

TARGET ALWAYS_INLINE void narrow_to_halves(char *dst, vector floats) {
    const float16x4_t halves = vcvt_f16_f32(vreinterpretq_f32_u8(floats));
    vst1_u8((uint8_t *)dst, vreinterpret_u8_f16(halves));
}

TARGET ALWAYS_INLINE vector screen_floats(vector sums, vector floats, vector addends) {
    const uint32x4_t sizes = vandq_u32(vreinterpretq_u32_u8(floats), vdupq_n_u32(INT32_MAX));
    return vorrq_u8(sums, vreinterpretq_u8_u32(vaddq_u32(sizes, vreinterpretq_u32_u8(addends))));
}

#include "cast_kernel.h"
#include "fill_kernel.h"
#include "gather_kernel.h"
#include "runs_kernel.h"
#include "shuffle_kernel.h"
#include "transpose_kernel.h"

const relayout_simd relayout_simd_portable = {
    .width = WIDTH,
    .transpose = transpose_kernel,
    .runs = runs_kernel,
    .fill = fill_kernel,
    .pick_width = WIDTH,
    .shuffle = shuffle_kernel,
    .gather = gather_kernel,
    .casts = &casts,
};
#endif
