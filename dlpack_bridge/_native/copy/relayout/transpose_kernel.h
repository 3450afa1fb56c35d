// The transposing kernel, written once for every vector width. The including file supplies:
//   TARGET, WIDTH, vector, load, store, stream_run,
//   zip_low and zip_high, which interleave items within each 16-byte lane, and
//   transpose_lanes, which transposes the lanes of WIDTH / 16 vectors.
#include "prefetch.h"

enum { LANES = WIDTH / 16 };

// Where the rows of a square go: each to its slot, or `pitch` bytes apart if there are no slots.
typedef struct {
    const int64_t *slots;
    int64_t pitch;
} row_places;

// WIDTH bytes on each side. Zipping the first half of n rows with the second rotates the bits of
// each item's (row, column) index by one, so log2(n) rounds exchange row and column.
TARGET ALWAYS_INLINE void transpose_square(char *dst, row_places places, const bool staged,
                                           const char *src, const relayout_offset *items,
                                           const int item) {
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
            int64_t slot = staged ? (lane * n + i) * places.pitch : places.slots[lane * n + i];
            if (staged || slot != EMPTY_SLOT) store(dst + slot, rows[lane]);
        }
    }
}

// The square that starts at item `first` of the cells of one band.
TARGET ALWAYS_INLINE void transpose_part(const relayout_plan *plan, char *dst, row_places places,
                                         const bool staged, const char *src, int64_t first,
                                         const int item) {
    const relayout_offset *items = plan->items + first;
    dst += first * item;
    KEEP_SUM(dst);
    KEEP_SUM(src);
    KEEP_SUM(items);
    transpose_square(dst, places, staged, src, items, item);
}

TARGET ALWAYS_INLINE void store_tile(const relayout_plan *plan, relayout_tile tile,
                                     relayout_tile next, const int item) {
    const int side = WIDTH / item, bands = plan->bands.count;
    const int64_t count = plan->item_count;
    prefetcher ahead = prefetcher_for(plan, next, bands * pieces_of(count, side));
    for (int band = 0; band < bands; band++) {
        const char *src = tile.src + plan->bands.src[band];
        const int64_t *slots = plan->bands.dst + band * side;
        for (int64_t at = 0; at < count; at += side) {
            prefetch_share(&ahead);
            transpose_part(plan, tile.dst, (row_places){slots, 0}, false, src,
                           smaller(at, count - side), item);
        }
    }
}

TARGET ALWAYS_INLINE void prefetch_if_partial(uintptr_t border) {
    if (border % CACHE_LINE != 0) prefetch_line(border);
}

// Goes through a buffer, since memory takes one long run faster than a line of each of many. The
// bands that share lines of the source go together.
TARGET ALWAYS_INLINE void stream_tile(const relayout_plan *plan, relayout_tile tile,
                                      relayout_tile next, char *stage, const int item) {
    const relayout_seams seams = relayout_seams_of(plan, tile);
    const int side = WIDTH / item, bands = plan->bands.count;
    const int64_t bytes = plan->item_count * item;
    const int64_t count = plan->item_count + (seams.after ? CACHE_LINE / item : 0);
    const int64_t pitch = whole_lines(count * item), line = CACHE_LINE / item;
    // At every width, the prefetches are spread evenly over the lines that are read and written.
    prefetcher ahead = prefetcher_for(
        plan, next, pieces_of(bands, CACHE_LINE / WIDTH) * (pieces_of(count, line) + line));
    for (int band = 0; band < bands; band += CACHE_LINE / WIDTH) {
        const int together = (int)smaller(CACHE_LINE / WIDTH, bands - band);
        const char *src[CACHE_LINE / WIDTH];
        UNROLLED for (int i = 0; i < CACHE_LINE / WIDTH; i++) {
            src[i] = tile.src + plan->bands.src[band + smaller(i, together - 1)];
        }
        for (int64_t at = 0; at < count; at += side) {
            if (at % line == 0) prefetch_share(&ahead);
            for (int i = 0; i < together; i++) {
                transpose_part(plan, stage + i * side * pitch, (row_places){NULL, pitch}, true,
                               src[i], smaller(at, count - side), item);
            }
        }
        for (int i = 0; i < together * side; i++) {
            const int64_t slot = plan->bands.dst[band * side + i];
            prefetch_share(&ahead);
            if (slot == EMPTY_SLOT) continue;
            char *dst = tile.dst + slot;
            int64_t begin = seams.before ? bytes_to_boundary(dst, CACHE_LINE) : 0;
            int64_t end = bytes + (seams.after ? bytes_to_boundary(dst + bytes, CACHE_LINE) : 0);
            if (plan->row_bytes == 0) {
                prefetch_if_partial((uintptr_t)(next.dst + slot));
                prefetch_if_partial((uintptr_t)(next.dst + slot + bytes));
            }
            stream_run(dst + begin, stage + i * pitch + begin, end - begin);
        }
    }
}

TARGET ALWAYS_INLINE void transpose_tile(const relayout_plan *plan, relayout_tile tile,
                                         relayout_tile next, char *stage, const int item) {
    if (plan->stream) {
        stream_tile(plan, tile, next, stage, item);
    } else {
        store_tile(plan, tile, next, item);
    }
}

TARGET static void transpose_kernel(const relayout_plan *plan, relayout_tile tile,
                                    relayout_tile next) {
    _Alignas(CACHE_LINE) char stage[STAGE_BYTES];
    if (plan->item == 1) {
        transpose_tile(plan, tile, next, stage, 1);
    } else if (plan->item == 2) {
        transpose_tile(plan, tile, next, stage, 2);
    } else if (plan->item == 4) {
        transpose_tile(plan, tile, next, stage, 4);
    } else if (plan->item == 8) {
        transpose_tile(plan, tile, next, stage, 8);
    } else {
        transpose_tile(plan, tile, next, stage, 16);
    }
}
