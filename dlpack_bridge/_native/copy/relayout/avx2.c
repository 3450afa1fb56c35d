// 32-byte vectors.
#include "engine.h"

#ifdef RELAYOUT_X86
#include <immintrin.h>

#define TARGET TARGET_FEATURES("avx2,f16c")
#define WIDTH 32
typedef __m256i vector;

TARGET ALWAYS_INLINE vector load(const char *src) {
    return _mm256_loadu_si256((const void *)src);
}

TARGET ALWAYS_INLINE void store(char *dst, vector value) {
    _mm256_storeu_si256((void *)dst, value);
}

TARGET ALWAYS_INLINE void store_streaming(char *dst, vector value) {
    _mm256_stream_si256((void *)dst, value);
}

TARGET ALWAYS_INLINE vector repeat_word(int64_t word) {
    return _mm256_set1_epi64x(word);
}

TARGET ALWAYS_INLINE vector repeat_lane(const char *src) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)src));
}

TARGET ALWAYS_INLINE vector zip_low(vector a, vector b, int item) {
    if (item == 1) return _mm256_unpacklo_epi8(a, b);
    if (item == 2) return _mm256_unpacklo_epi16(a, b);
    return item == 4 ? _mm256_unpacklo_epi32(a, b) : _mm256_unpacklo_epi64(a, b);
}

TARGET ALWAYS_INLINE vector zip_high(vector a, vector b, int item) {
    if (item == 1) return _mm256_unpackhi_epi8(a, b);
    if (item == 2) return _mm256_unpackhi_epi16(a, b);
    return item == 4 ? _mm256_unpackhi_epi32(a, b) : _mm256_unpackhi_epi64(a, b);
}

TARGET ALWAYS_INLINE void transpose_lanes(vector *rows) {
    vector low = _mm256_permute2x128_si256(rows[0], rows[1], 0x20);
    rows[1] = _mm256_permute2x128_si256(rows[0], rows[1], 0x31);
    rows[0] = low;
}

// A byte shuffle cannot cross lanes, so each lane holds a cell of its own.
#define CELLS 2

TARGET ALWAYS_INLINE vector load_cells(const char *first, const char *last) {
    vector low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)first));
    return _mm256_inserti128_si256(low, _mm_loadu_si128((const void *)last), 1);
}

TARGET ALWAYS_INLINE void store_cells(char *first, char *last, vector value) {
    _mm_storeu_si128((void *)first, _mm256_castsi256_si128(value));
    _mm_storeu_si128((void *)last, _mm256_extracti128_si256(value, 1));
}

TARGET ALWAYS_INLINE vector load_picks(const uint8_t *picks) {
    return repeat_lane((const char *)picks);
}

TARGET ALWAYS_INLINE vector pick_into(vector picked, vector picks, vector loaded) {
    return _mm256_or_si256(picked, _mm256_shuffle_epi8(loaded, picks));
}

TARGET ALWAYS_INLINE vector zeros(void) {
    return _mm256_setzero_si256();
}

typedef struct {
    vector from[SHUFFLE_MAX_VECTORS];
} picker;

TARGET ALWAYS_INLINE picker make_picker(const uint8_t *picks) {
    vector both = load_picks(picks);
    picker result;
    UNROLLED for (int i = 0; i < SHUFFLE_MAX_VECTORS; i++) {
        // Sets the top bit, which picks a zero, wherever the byte comes from another input.
        vector within = _mm256_sub_epi8(both, _mm256_set1_epi8((char)(16 * i)));
        result.from[i] = _mm256_adds_epu8(within, _mm256_set1_epi8(0x70));
    }
    return result;
}

TARGET ALWAYS_INLINE vector pick(const picker *picks, const vector *loaded, int inputs) {
    vector result = _mm256_shuffle_epi8(loaded[0], picks->from[0]);
    UNROLLED for (int i = 1; i < inputs; i++) {
        result = _mm256_or_si256(result, _mm256_shuffle_epi8(loaded[i], picks->from[i]));
    }
    return result;
}

#define HALF_LANES 8

TARGET ALWAYS_INLINE void widen_halves(char *dst, const char *src) {
    _mm256_storeu_ps((void *)dst, _mm256_cvtph_ps(_mm_loadu_si128((const void *)src)));
}

TARGET ALWAYS_INLINE void narrow_to_halves(char *dst, vector floats) {
    _mm_storeu_si128((void *)dst,
                     _mm256_cvtps_ph(_mm256_castsi256_ps(floats), _MM_FROUND_TO_NEAREST_INT));
}

TARGET ALWAYS_INLINE vector screen_floats(vector sums, vector floats, vector addends) {
    const vector sizes = _mm256_and_si256(floats, _mm256_set1_epi32(INT32_MAX));
    return _mm256_or_si256(sums, _mm256_add_epi32(sizes, addends));
}

#include "cast_kernel.h"
#include "fill_kernel.h"
#include "gather_kernel.h"
#include "runs_kernel.h"
#include "shuffle_kernel.h"
#include "transpose_kernel.h"

const relayout_simd relayout_simd_avx2 = {
    .width = WIDTH,
    .transpose = transpose_kernel,
    .runs = runs_kernel,
    .fill = fill_kernel,
    .pick_width = WIDTH / CELLS,
    .shuffle = shuffle_kernel,
    .gather = gather_kernel,
    .stream = stream_kernel,
    .casts = &casts,
    .narrower = &relayout_simd_portable,
};
#endif
