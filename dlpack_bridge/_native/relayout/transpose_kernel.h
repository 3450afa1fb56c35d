// The transposing kernel, written once for every vector width. The including file supplies:
//   TARGET, WIDTH, vector, load, store, store_streaming,
//   zip_low and zip_high, which interleave items within each 16-byte lane, and
//   transpose_lanes, which transposes the lanes of WIDTH / 16 vectors.
#include "prefetch.h"

enum { LANES = WIDTH / 16 };

// WIDTH bytes on each side. Zipping the first half of n rows with the second rotates the bits of
// each item's (row, column) index by one, so log2(n) rounds exchange row and column.
TARGET ALWAYS_INLINE void transpose_square(char *dst, const int64_t *slots, const char *src,
                                           const relayout_offset *items, const int item) {
    const int n = 16 / item, rounds = item == 1 ? 4 : item == 2 ? 3 : item == 4 ? 2 : item == 8;
    vector groups[LANES][16];
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        vector *rows = groups[lane], zipped[16];
        UNROLLED for (int i = 0; i < n; i++) rows[i] = load(src + items[lane * n + i].src);
        UNROLLED for (int round = 0; round < rounds; round++) {
            UNROLLED for (int i = 0; i < n / 2; i++) {
                zipped[2 * i] = zip_low(rows[i], rows[i + n / 2], item);
                zipped[2 * i + 1] = zip_high(rows[i], rows[i + n / 2], item);
            }
            UNROLLED for (int i = 0; i < n; i++) rows[i] = zipped[i];
        }
    }
    UNROLLED for (int i = 0; i < n; i++) {
        vector rows[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) rows[lane] = groups[lane][i];
        transpose_lanes(rows);
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            int64_t slot = slots[lane * n + i];
            if (slot != EMPTY_SLOT) store(dst + slot, rows[lane]);
        }
    }
}

TARGET ALWAYS_INLINE void transpose_tile(const relayout_plan *plan, relayout_tile tile,
                                         relayout_tile next, const int item) {
    const int side = WIDTH / item, bands = plan->bands.count;
    const int64_t count = plan->item_count;
    prefetcher ahead = prefetcher_for(plan, next, bands * pieces_of(count, side));
    for (int band = 0; band < bands; band++) {
        const char *src = tile.src + plan->bands.src[band];
        KEEP_SUM(src);
        const int64_t *slots = plan->bands.dst + band * side;
        for (int64_t next_item = 0; next_item < count; next_item += side) {
            int64_t first = smaller(next_item, count - side);
            prefetch_share(&ahead);
            char *dst = tile.dst + first * item;
            const relayout_offset *items = plan->items + first;
            KEEP_SUM(dst);
            KEEP_SUM(items);
            transpose_square(dst, slots, src, items, item);
        }
    }
}

TARGET static void transpose_kernel(const relayout_plan *plan, relayout_tile tile,
                                    relayout_tile next) {
    if (plan->item == 1) {
        transpose_tile(plan, tile, next, 1);
    } else if (plan->item == 2) {
        transpose_tile(plan, tile, next, 2);
    } else if (plan->item == 4) {
        transpose_tile(plan, tile, next, 4);
    } else if (plan->item == 8) {
        transpose_tile(plan, tile, next, 8);
    } else {
        transpose_tile(plan, tile, next, 16);
    }
}
