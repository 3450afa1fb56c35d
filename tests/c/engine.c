// What random small copies cannot show: the choice of kernel, threads, small stacks and buffers.
#include <pthread.h>

#include "engine.h"
#include "input.h"

#define LIST(...) ((const int64_t[]){__VA_ARGS__})

// Into row-major order. The source's strides count elements.
static relayout_kernel *kernel_for(int64_t itemsize, int ndim, const int64_t *shape,
                                   const int64_t *strides) {
    static char memory[8 << 20];
    int64_t to[DLB_RELAYOUT_MAX_NDIM], from[DLB_RELAYOUT_MAX_NDIM], step = itemsize;
    for (int axis = ndim - 1; axis >= 0; step *= shape[axis--]) {
        to[axis] = step;
        from[axis] = strides[axis] * itemsize;
    }
    dlb_copy copy = {ndim, shape, (size_t)itemsize, memory, to, memory + sizeof memory / 2, from};
    relayout_plan plan;
    CHECK(relayout_make_plan(&plan, &copy, relayout_current_simd()));
    return plan.kernel;
}

// A common case that fell back to the scalar kernel would still be right, but several times slower.
static void common_cases_get_their_kernels(void) {
    const relayout_simd *simd = relayout_current_simd();
    for (int item = 1; item <= 4 && simd->transpose != NULL; item *= 2) {
        CHECK(kernel_for(item, 2, LIST(256, 192), LIST(1, 256)) == simd->transpose);
        CHECK(kernel_for(item, 8, LIST(4, 4, 4, 4, 4, 4, 4, 4),
                         LIST(1, 4, 16, 64, 256, 1024, 4096, 16384)) == simd->transpose);
        CHECK(kernel_for(item, 2, LIST(99, 999), LIST(1, 0)) == simd->fill);
    }
    for (int item = 1; item <= 2 && simd->shuffle != NULL; item *= 2) {
        for (int n = 2; n <= 4; n++) {
            CHECK(kernel_for(item, 2, LIST(n, 9999), LIST(1, n)) == simd->shuffle);
            CHECK(kernel_for(item, 2, LIST(9999, n), LIST(1, 9999)) == simd->shuffle);
            CHECK(kernel_for(item, 2, LIST(9999, n), LIST(n, -1)) == simd->shuffle);
            CHECK(kernel_for(item, 2, LIST(9999, n), LIST(1, 0)) == simd->shuffle);
            CHECK(kernel_for(item, 1, LIST(9999), LIST(n)) == simd->shuffle);
        }
        CHECK(kernel_for(item, 1, LIST(9999), LIST(-1)) == simd->shuffle);
    }
    CHECK(simd->gather == NULL || kernel_for(1, 2, LIST(99999, 6), LIST(1, 99999)) == simd->gather);
    CHECK(simd->runs == NULL || kernel_for(2, 2, LIST(99, 64), LIST(128, 1)) == simd->runs);
    CHECK(kernel_for(3, 2, LIST(9, 9999), LIST(1, 0)) == relayout_fill_by_doubling);
}

static void *transpose_a_large_matrix(void *unused) {
    enum { ROWS = 1201, COLS = 1403 };
    uint32_t *src = dlb_buffer_alloc(ROWS * COLS * 4), *dst = dlb_buffer_alloc(ROWS * COLS * 4);
    CHECK(src != NULL && dst != NULL);
    for (uint32_t i = 0; i < ROWS * COLS; i++) src[i] = i, dst[i] = ~0u;
    dlb_copy copy = {2,           LIST(ROWS, COLS), 4, (char *)dst, LIST(COLS * 4, 4),
                     (char *)src, LIST(4, ROWS * 4)};
    dlb_relayout(&copy);
    for (uint32_t i = 0; i < ROWS * COLS; i++) CHECK(dst[i] == i % COLS * ROWS + i / COLS);
    const dlb_cast_rule rule = dlb_make_cast_rule(DLB_U32, DLB_F32, NULL);
    dlb_cast cast = {&rule,         2,           LIST(ROWS, COLS), 1, (char *)dst,
                     LIST(COLS, 1), (char *)src, LIST(1, ROWS)};
    CHECK(dlb_run_cast(&cast) == DLB_ALL_FIT);
    for (uint32_t i = 0; i < ROWS * COLS; i++) {
        float value;
        memcpy(&value, &dst[i], sizeof value);
        CHECK(value == (float)(i % COLS * ROWS + i / COLS));
    }
    dlb_buffer_free(src);
    dlb_buffer_free(dst);
    return unused;
}

static void threaded_copies_run_side_by_side_on_small_stacks(void) {
    pthread_attr_t small_stack;
    pthread_t callers[3];
    CHECK(pthread_attr_init(&small_stack) == 0);
    CHECK(pthread_attr_setstacksize(&small_stack, 128 << 10) == 0);
    dlb_relayout_set_threads(3, 0);
    CHECK(dlb_relayout_threads() == 3);
    for (size_t i = 0; i < COUNT_OF(callers); i++) {
        CHECK(pthread_create(&callers[i], &small_stack, transpose_a_large_matrix, NULL) == 0);
    }
    for (size_t i = 0; i < COUNT_OF(callers); i++) CHECK(pthread_join(callers[i], NULL) == 0);
    dlb_relayout_set_threads(0, 1);
    CHECK(dlb_relayout_threads() == 1);
    dlb_relayout_set_threads(0, 0);
    CHECK(dlb_relayout_threads() >= 1 && dlb_relayout_threads() <= 8);
}

static void buffers_are_aligned_or_refused(void) {
    static const size_t sizes[] = {0, 1, 63, 4096, (4 << 20) + 1, 31 << 20};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        char *buffer = dlb_buffer_alloc(sizes[i]);
        CHECK(buffer != NULL && (uintptr_t)buffer % 64 == 0);
        memset(buffer, 1, sizes[i]);
        dlb_buffer_free(buffer);
    }
    CHECK(dlb_buffer_alloc(SIZE_MAX) == NULL && dlb_buffer_alloc(SIZE_MAX / 4) == NULL);
    dlb_buffer_free(NULL);
}

int main(void) {
    int level = 0;
    for (; dlb_relayout_set_level(level) == 0; level++) {
        common_cases_get_their_kernels();
        threaded_copies_run_side_by_side_on_small_stacks();
        printf(" %s", dlb_relayout_level_name(level));
    }
    CHECK(level > 0 && dlb_relayout_level_name(level) == NULL && dlb_relayout_set_level(-1) != 0);
    buffers_are_aligned_or_refused();
    return 0;
}
