// The kernel for items of at least one vector: the heads of an attention tensor, the rows of a
// crop. The including file supplies TARGET, WIDTH, vector, load, store and store_streaming.
#include "prefetch.h"

// Only whole lines are streamed.
TARGET ALWAYS_INLINE void stream_run(char *dst, const char *src, int64_t bytes) {
    int64_t at = bytes_to_boundary(dst, CACHE_LINE);
    if (at > 0) memcpy(dst, src, (size_t)at);
    for (; at + CACHE_LINE <= bytes; at += CACHE_LINE) {
        UNROLLED for (int i = 0; i < CACHE_LINE; i += WIDTH) {
            store_streaming(dst + at + i, load(src + at + i));
        }
    }
    if (at < bytes) memcpy(dst + at, src + at, (size_t)(bytes - at));
}

#ifdef RELAYOUT_X86
TARGET static void stream_kernel(char *dst, const char *src, int64_t bytes) {
    stream_run(dst, src, bytes);
}
#endif

TARGET ALWAYS_INLINE void copy_run(char *dst, const char *src, int64_t bytes) {
    store(dst, load(src));
    // From here the stores are aligned, since one that straddles two lines costs double.
    int64_t at = bytes < 4 * WIDTH ? WIDTH : 1 + bytes_to_boundary(dst + 1, WIDTH);
    for (; at < bytes - WIDTH; at += WIDTH) store(dst + at, load(src + at));
    store(dst + bytes - WIDTH, load(src + bytes - WIDTH));
}

TARGET ALWAYS_INLINE void copy_runs(const relayout_plan *plan, relayout_tile tile,
                                    relayout_tile next, const bool stream) {
    const int64_t item = plan->item, count = plan->item_count, cells = plan->cell_count;
    prefetcher ahead = prefetcher_for(plan, next, cells * count);
    for (int64_t cell = 0; cell < cells; cell++) {
        char *dst = tile.dst + plan->cells[cell].dst;
        const char *src = tile.src + plan->cells[cell].src;
        for (const relayout_offset *at = plan->items; at < plan->items + count; at++) {
            prefetch_share(&ahead);
            if (stream) {
                stream_run(dst + at->dst, src + at->src, item);
            } else {
                copy_run(dst + at->dst, src + at->src, item);
            }
        }
    }
}

TARGET static void runs_kernel(const relayout_plan *plan, relayout_tile tile, relayout_tile next) {
    if (plan->stream) {
        copy_runs(plan, tile, next, true);
    } else {
        copy_runs(plan, tile, next, false);
    }
}
