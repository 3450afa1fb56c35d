// 64-byte vectors. Asking for VBMI also leaves out the early processors that AVX-512 slows down.
#include "engine.h"

#ifdef RELAYOUT_X86
#include <immintrin.h>

#define TARGET TARGET_FEATURES("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi")
#define WIDTH 64
typedef __m512i vector;

TARGET ALWAYS_INLINE vector load(const char *src) {
    return _mm512_loadu_si512((const void *)src);
}

TARGET ALWAYS_INLINE void store(char *dst, vector value) {
    _mm512_storeu_si512((void *)dst, value);
}

TARGET ALWAYS_INLINE void store_streaming(char *dst, vector value) {
    _mm512_stream_si512((void *)dst, value);
}

TARGET ALWAYS_INLINE vector repeat_word(int64_t word) {
    return _mm512_set1_epi64(word);
}

TARGET ALWAYS_INLINE vector repeat_lane(const char *src) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)src));
}

TARGET ALWAYS_INLINE vector zip_low(vector a, vector b, int item) {
    if (item == 1) return _mm512_unpacklo_epi8(a, b);
    if (item == 2) return _mm512_unpacklo_epi16(a, b);
    return item == 4 ? _mm512_unpacklo_epi32(a, b) : _mm512_unpacklo_epi64(a, b);
}

TARGET ALWAYS_INLINE vector zip_high(vector a, vector b, int item) {
    if (item == 1) return _mm512_unpackhi_epi8(a, b);
    if (item == 2) return _mm512_unpackhi_epi16(a, b);
    return item == 4 ? _mm512_unpackhi_epi32(a, b) : _mm512_unpackhi_epi64(a, b);
}

TARGET ALWAYS_INLINE void transpose_lanes(vector *rows) {
    enum { EVEN = 0x88, ODD = 0xdd };
    vector even01 = _mm512_shuffle_i32x4(rows[0], rows[1], EVEN);
    vector odd01 = _mm512_shuffle_i32x4(rows[0], rows[1], ODD);
    vector even23 = _mm512_shuffle_i32x4(rows[2], rows[3], EVEN);
    vector odd23 = _mm512_shuffle_i32x4(rows[2], rows[3], ODD);
    rows[0] = _mm512_shuffle_i32x4(even01, even23, EVEN);
    rows[1] = _mm512_shuffle_i32x4(odd01, odd23, EVEN);
    rows[2] = _mm512_shuffle_i32x4(even01, even23, ODD);
    rows[3] = _mm512_shuffle_i32x4(odd01, odd23, ODD);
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
    return load((const char *)picks);
}

TARGET ALWAYS_INLINE vector pick_into(vector picked, vector picks, vector loaded) {
    __mmask64 wanted = _mm512_testn_epi8_mask(picks, _mm512_set1_epi8((char)NOT_PICKED));
    return _mm512_mask_permutexvar_epi8(picked, wanted, picks, loaded);
}

TARGET ALWAYS_INLINE vector zeros(void) {
    return _mm512_setzero_si512();
}

typedef struct {
    vector index;
    __mmask64 from_second_pair;
} picker;

TARGET ALWAYS_INLINE picker make_picker(const uint8_t *picks) {
    vector index = load_picks(picks);
    picker result = {index, _mm512_movepi8_mask(index)};
    return result;
}

TARGET ALWAYS_INLINE vector pick(const picker *picks, const vector *loaded, int inputs) {
    if (inputs == 1) return _mm512_permutexvar_epi8(picks->index, loaded[0]);
    vector first = _mm512_permutex2var_epi8(loaded[0], picks->index, loaded[1]);
    if (inputs == 2) return first;
    if (inputs == 3) {
        return _mm512_mask_permutexvar_epi8(first, picks->from_second_pair, picks->index,
                                            loaded[2]);
    }
    vector second = _mm512_permutex2var_epi8(loaded[2], picks->index, loaded[3]);
    return _mm512_mask_blend_epi8(picks->from_second_pair, first, second);
}

#define HALF_LANES 16

TARGET ALWAYS_INLINE void widen_halves(char *dst, const char *src) {
    _mm512_storeu_ps((void *)dst, _mm512_cvtph_ps(_mm256_loadu_si256((const void *)src)));
}

TARGET ALWAYS_INLINE void narrow_to_halves(char *dst, vector floats) {
    _mm256_storeu_si256((void *)dst,
                        _mm512_cvtps_ph(_mm512_castsi512_ps(floats), _MM_FROUND_TO_NEAREST_INT));
}

TARGET ALWAYS_INLINE vector screen_floats(vector sums, vector floats, vector addends) {
    const vector sizes = _mm512_and_si512(floats, _mm512_set1_epi32(INT32_MAX));
    return _mm512_or_si512(sums, _mm512_add_epi32(sizes, addends));
}

#include "cast_kernel.h"
#include "fill_kernel.h"
#include "gather_kernel.h"
#include "runs_kernel.h"
#include "shuffle_kernel.h"
#include "transpose_kernel.h"

const relayout_simd relayout_simd_avx512 = {
    .width = WIDTH,
    .transpose = transpose_kernel,
    .runs = runs_kernel,
    .fill = fill_kernel,
    .pick_width = WIDTH,
    .shuffle = shuffle_kernel,
    .gather = gather_kernel,
    .stream = stream_kernel,
    .casts = &casts,
    .narrower = &relayout_simd_avx2,
};
#endif
