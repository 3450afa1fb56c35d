// Kernels in plain C. Between them they can make any copy on any processor.
#include "prefetch.h"

// An item of `move` to twice `move` bytes takes two moves, which may overlap. Zero means memcpy.
ALWAYS_INLINE void copy_item(char *dst, const char *src, int64_t item, int move) {
    memcpy(dst, src, (size_t)(move == 0 ? item : move));
    if (move != 0 && item != move) memcpy(dst + item - move, src + item - move, (size_t)move);
}

// Copies `move` bytes of each item but the last, even where that is more than the item: the next
// item overwrites the excess.
ALWAYS_INLINE void copy_dense_cell(char *dst, const char *src, const relayout_offset *items,
                                   int64_t count, int64_t item, int move) {
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
        UNROLLED for (int k = 0; k < 4; k++)
            memcpy(dst + (i + k) * item, src + items[i + k].src, (size_t)move);
    }
    for (; i < count; i++) memcpy(dst + i * item, src + items[i].src, (size_t)move);
}

// `count` is a multiple of 4.
ALWAYS_INLINE void copy_straight_cell(char *dst, const char *src, relayout_offset step,
                                      int64_t count, int move) {
    for (int64_t i = 0; i < count; i += 4) {
        UNROLLED for (int k = 0; k < 4; k++)
            memcpy(dst + (i + k) * step.dst, src + (i + k) * step.src, (size_t)move);
    }
}

// The item has more than half of `move` bytes, and at most all. Zero means any size.
ALWAYS_INLINE void copy_items(const relayout_plan *plan, relayout_tile tile, relayout_tile next,
                              int64_t item, int move) {
    const relayout_offset *items = plan->items;
    const int64_t count = plan->item_count, cells = plan->cell_count;
    const bool dense = move != 0 && plan->dense_cells;
    const int64_t reach = plan->cell_high + move;
    prefetcher ahead = prefetcher_for(plan, next, cells);
    for (int64_t cell = 0; cell < cells; cell++) {
        char *dst = tile.dst + plan->cells[cell].dst;
        const char *src = tile.src + plan->cells[cell].src;
        prefetch_share(&ahead);
        int64_t done = 0;
        if (dense && (item == move || plan->src_end - src >= reach)) {
            done = count - (item != move);
            copy_dense_cell(dst, src, items, done, item, move);
        } else if (item == move && plan->straight_cells && count >= 4) {
            done = count - count % 4;
            copy_straight_cell(dst, src, items[1], done, move);
        }
        for (; done < count; done++) {
            copy_item(dst + items[done].dst, src + items[done].src, item,
                      item == move ? move : move / 2);
        }
    }
}

void relayout_copy_items(const relayout_plan *plan, relayout_tile tile, relayout_tile next) {
    const int64_t item = plan->item;
    if (item == 1) {
        copy_items(plan, tile, next, 1, 1);
    } else if (item == 2) {
        copy_items(plan, tile, next, 2, 2);
    } else if (item == 3) {
        copy_items(plan, tile, next, 3, 4);
    } else if (item == 4) {
        copy_items(plan, tile, next, 4, 4);
    } else if (item < 8) {
        copy_items(plan, tile, next, item, 8);
    } else if (item == 8) {
        copy_items(plan, tile, next, 8, 8);
    } else if (item < 16) {
        copy_items(plan, tile, next, item, 16);
    } else if (item == 16) {
        copy_items(plan, tile, next, 16, 16);
    } else if (item <= 32) {
        copy_items(plan, tile, next, item, 32);
    } else {
        copy_items(plan, tile, next, item, 0);
    }
}

// A cell repeats one item. Doubles what is already written, until that would outgrow the L1 cache.
void relayout_fill_by_doubling(const relayout_plan *plan, relayout_tile tile, relayout_tile next) {
    (void)next;
    const int64_t bytes = plan->item_count * plan->item;
    for (const relayout_offset *cell = plan->cells; cell < plan->cells + plan->cell_count; cell++) {
        char *dst = tile.dst + cell->dst;
        memcpy(dst, tile.src + cell->src, (size_t)plan->item);
        for (int64_t done = plan->item, block = done; done < bytes; done += block) {
            if (done <= 8192) block = done;
            memcpy(dst + done, dst, (size_t)smaller(block, bytes - done));
        }
    }
}
