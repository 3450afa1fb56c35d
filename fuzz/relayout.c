// The relayout engine against an element-by-element copy, on every level that the machine has.
// Each buffer is exactly its tensor's span, so AddressSanitizer sees any access outside it.
#include "engine.h"
#include "strided.h"

enum { MAX_ELEMENTS = 1 << 15, MAX_BYTES = 1 << 17, MAX_LEVELS = 3, LONG_FUZZ = 20000 };

// For each level, every kernel that was reached, and whether it was while prefetching or streaming.
static struct {
    relayout_kernel *kernel;
    bool prefetching, streaming;
} reached[MAX_LEVELS][32];
static bool reached_seams[MAX_LEVELS];
static long copies;

static int place_of(int level, relayout_kernel *kernel) {
    int at = 0;
    while (reached[level][at].kernel != NULL && reached[level][at].kernel != kernel) at++;
    return at;
}

static void check_reached(int level, relayout_kernel *kernel, bool prefetches, bool streams) {
    if (kernel == NULL) return;
    int at = place_of(level, kernel);
    CHECK(reached[level][at].kernel == kernel);
    CHECK(reached[level][at].prefetching == prefetches);
    CHECK(reached[level][at].streaming == streams);
}

// A long run that missed a kernel would have passed without testing it.
static void check_all_reached(void) {
    for (int level = 0; copies >= LONG_FUZZ && dlb_relayout_set_level(level) == 0; level++) {
        const relayout_simd *simd = relayout_current_simd();
        check_reached(level, relayout_copy_items, true, false);
        check_reached(level, relayout_fill_by_doubling, false, false);
        check_reached(level, simd->fill, false, false);
        check_reached(level, simd->runs, true, true);
        check_reached(level, simd->shuffle, true, false);
        check_reached(level, simd->gather, true, false);
        check_reached(level, simd->transpose, true, true);
        CHECK(reached_seams[level] == (simd->transpose != NULL));
    }
}

static void note_kernel(int level, const dlb_copy *copy) {
    relayout_plan plan;
    if (!relayout_make_plan(&plan, copy, relayout_current_simd())) return;
    int at = place_of(level, plan.kernel);
    reached[level][at].kernel = plan.kernel;
    reached[level][at].prefetching |= plan.prefetch_count > 0;
    reached[level][at].streaming |= plan.stream;
    reached_seams[level] |= plan.row_bytes != 0;
}

// The harness's own loops are left unchecked: they would take most of the time.
__attribute__((no_sanitize("address", "undefined"))) static void copy_by_hand(const dlb_copy *copy,
                                                                              int axis, char *dst,
                                                                              const char *src) {
    for (int64_t i = 0; axis < copy->ndim && i < copy->shape[axis]; i++) {
        copy_by_hand(copy, axis + 1, dst + i * copy->dst_strides[axis],
                     src + i * copy->src_strides[axis]);
    }
    for (size_t i = 0; axis == copy->ndim && i < copy->itemsize; i++) {
        ((volatile char *)dst)[i] = src[i];
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int itemsizes[] = {1, 2, 4, 8, 16, 1, 2, 4, 3, 6, 12, 24, 64};
    input in = {data, size};
    if (copies++ == 0) atexit(check_all_reached);
    const int64_t itemsize = take_rarely(&in, 8) ? 1 + take_below(&in, 300)
                                                 : itemsizes[take_below(&in, COUNT_OF(itemsizes))];
    int64_t shape[MAX_RANK];
    dlb_copy copy = {.ndim = take_shape(&in, shape, smaller(MAX_ELEMENTS, MAX_BYTES / itemsize)),
                     .shape = shape,
                     .itemsize = (size_t)itemsize};
    placement from = take_placement(&in, copy.ndim, shape, itemsize, true);
    placement to = take_placement(&in, copy.ndim, shape, itemsize, false);
    if (from.span > MAX_SPAN || to.span > MAX_SPAN) return 0;

    // The destination starts anywhere in a cache line, and the bytes before it must not change.
    size_t lead = take_rarely(&in, 2) ? (size_t)take_below(&in, 64) : 0;
    size_t dst_bytes = lead + (size_t)to.span;
    char *src = malloc((size_t)from.span), *expected = malloc(dst_bytes);
    void *dst = NULL;
    CHECK(src != NULL && expected != NULL && posix_memalign(&dst, 64, dst_bytes) == 0);
    const char *background = noise() + MAX_SPAN - 64;
    memcpy(src, noise(), (size_t)from.span);
    memcpy(expected, background, dst_bytes);
    copy.src = src + from.first;
    copy.src_strides = from.strides;
    copy.dst = (char *)dst + lead + to.first;
    copy.dst_strides = to.strides;

    if (!is_empty(copy.ndim, shape)) copy_by_hand(&copy, 0, expected + lead + to.first, copy.src);
    for (int level = 0; dlb_relayout_set_level(level) == 0; level++) {
        memcpy(dst, background, dst_bytes);
        note_kernel(level, &copy);
        dlb_relayout(&copy);
        CHECK(memcmp(dst, expected, dst_bytes) == 0);
    }
    free(src);
    free(dst);
    free(expected);
    return 0;
}
