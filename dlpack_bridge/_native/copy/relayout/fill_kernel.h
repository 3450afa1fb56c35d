// The kernel for cells that repeat one item of 1, 2, 4, 8 or 16 bytes, for at least a vector. The
// including file supplies TARGET, WIDTH, vector, store, repeat_word and repeat_lane.
#include "engine.h"

TARGET ALWAYS_INLINE vector repeat_item(const char *src, const int item) {
    if (item == 16) return repeat_lane(src);
    uint64_t word = 0;
    memcpy(&word, src, (size_t)item);
    return repeat_word((int64_t)(word * low_bits(1, 8 * item)));
}

TARGET ALWAYS_INLINE void fill_tile(const relayout_plan *plan, relayout_tile tile, const int item) {
    const int64_t last = plan->item_count * item - WIDTH;
    const relayout_offset *end = plan->cells + plan->cell_count;
    for (const relayout_offset *cell = plan->cells; cell < end; cell++) {
        char *dst = tile.dst + cell->dst;
        if (item == 1 && last >= LIBC_RUN) {
            memset(dst, tile.src[cell->src], (size_t)plan->item_count);
            continue;
        }
        const vector value = repeat_item(tile.src + cell->src, item);
        store(dst, value);
        // From here the stores are aligned, as nearly as whole items allow.
        int64_t at = WIDTH - (int64_t)((uintptr_t)dst % WIDTH) / item * item;
        for (; at + 3 * WIDTH < last; at += 4 * WIDTH) {
            UNROLLED for (int i = 0; i < 4; i++) store(dst + at + i * WIDTH, value);
        }
        for (; at < last; at += WIDTH) store(dst + at, value);
        store(dst + last, value);
    }
}

TARGET static void fill_kernel(const relayout_plan *plan, relayout_tile tile, relayout_tile next) {
    (void)next;
    if (plan->item == 1) {
        fill_tile(plan, tile, 1);
    } else if (plan->item == 2) {
        fill_tile(plan, tile, 2);
    } else if (plan->item == 4) {
        fill_tile(plan, tile, 4);
    } else if (plan->item == 8) {
        fill_tile(plan, tile, 8);
    } else {
        fill_tile(plan, tile, 16);
    }
}
