// 16-byte vectors. Every x86-64 processor has SSE2, so these need no check at run time.
#include "engine.h"

#ifdef RELAYOUT_X86
#define TARGET
#define WIDTH 16
typedef __m128i vector;

TARGET ALWAYS_INLINE vector load(const char *src) {
    return _mm_loadu_si128((const void *)src);
}

TARGET ALWAYS_INLINE void store(char *dst, vector value) {
    _mm_storeu_si128((void *)dst, value);
}

TARGET ALWAYS_INLINE void store_streaming(char *dst, vector value) {
    _mm_stream_si128((void *)dst, value);
}

TARGET ALWAYS_INLINE vector repeat_word(int64_t word) {
    return _mm_set1_epi64x(word);
}

TARGET ALWAYS_INLINE vector repeat_lane(const char *src) {
    return load(src);
}

TARGET ALWAYS_INLINE vector zip_low(vector a, vector b, int item) {
    if (item == 1) return _mm_unpacklo_epi8(a, b);
    if (item == 2) return _mm_unpacklo_epi16(a, b);
    return item == 4 ? _mm_unpacklo_epi32(a, b) : _mm_unpacklo_epi64(a, b);
}

TARGET ALWAYS_INLINE vector zip_high(vector a, vector b, int item) {
    if (item == 1) return _mm_unpackhi_epi8(a, b);
    if (item == 2) return _mm_unpackhi_epi16(a, b);
    return item == 4 ? _mm_unpackhi_epi32(a, b) : _mm_unpackhi_epi64(a, b);
}

TARGET ALWAYS_INLINE void transpose_lanes(vector *rows) {
    (void)rows;
}

#include "cast_kernel.h"
#include "fill_kernel.h"
#include "runs_kernel.h"
#include "transpose_kernel.h"

// SSE2 has no byte shuffle.
const relayout_simd relayout_simd_portable = {
    .width = WIDTH,
    .transpose = transpose_kernel,
    .runs = runs_kernel,
    .fill = fill_kernel,
    .stream = stream_kernel,
    .casts = &casts,
};
#endif
