// The kernel that runs a relayout_shuffle. The including file supplies:
//   TARGET, WIDTH, vector, and CELLS, the cells that one vector holds (1 or 2),
//   load_cells and store_cells, which are given a place in the first and in the last of those,
//   picker and make_picker, a row of picks in the form that the processor wants, and pick.
#include "prefetch.h"

enum { CELLS_AHEAD = 32 };

TARGET ALWAYS_INLINE void shuffle_tile(const relayout_plan *plan, relayout_tile tile,
                                       relayout_tile next, const int inputs, const int outputs) {
    const relayout_shuffle *shuffle = &plan->shuffle;
    const int64_t last_cell = plan->cell_count - 1;
    picker pickers[SHUFFLE_MAX_VECTORS];
    const char *from[SHUFFLE_MAX_VECTORS];
    char *to[SHUFFLE_MAX_VECTORS];
    UNROLLED for (int i = 0; i < inputs; i++) from[i] = tile.src + shuffle->input_offset[i];
    UNROLLED for (int i = 0; i < outputs; i++) {
        to[i] = tile.dst + shuffle->output_offset[i];
        pickers[i] = make_picker(shuffle->picks[i]);
    }
    prefetcher ahead = prefetcher_for(plan, next, last_cell / CELLS + 1);
    // This kernel waits on memory even where a tile is too plain to have its lines listed.
    const bool fetch_ahead =
        plan->footprint >= RELAYOUT_PREFETCH_BYTES && plan->prefetch_count == 0;
    const relayout_offset distance = plan->cells[smaller(CELLS_AHEAD, last_cell)];
    for (int64_t cell = 0; cell <= last_cell; cell += CELLS) {
        const relayout_offset first = plan->cells[cell],
                              last = plan->cells[smaller(cell + CELLS - 1, last_cell)];
        vector loaded[SHUFFLE_MAX_VECTORS];
        prefetch_share(&ahead);
        UNROLLED for (int i = 0; i < inputs; i++) {
            if (fetch_ahead)
                prefetch_line((uintptr_t)(from[i] + first.src) + (uintptr_t)distance.src);
            loaded[i] = load_cells(from[i] + first.src, from[i] + last.src);
        }
        UNROLLED for (int i = 0; i < outputs; i++) {
            if (fetch_ahead)
                prefetch_line((uintptr_t)(to[i] + first.dst) + (uintptr_t)distance.dst);
            store_cells(to[i] + first.dst, to[i] + last.dst, pick(&pickers[i], loaded, inputs));
        }
    }
}

TARGET ALWAYS_INLINE void shuffle_from(const relayout_plan *plan, relayout_tile tile,
                                       relayout_tile next, const int inputs) {
    if (plan->shuffle.outputs == 1) {
        shuffle_tile(plan, tile, next, inputs, 1);
    } else if (plan->shuffle.outputs == 2) {
        shuffle_tile(plan, tile, next, inputs, 2);
    } else if (plan->shuffle.outputs == 3) {
        shuffle_tile(plan, tile, next, inputs, 3);
    } else {
        shuffle_tile(plan, tile, next, inputs, 4);
    }
}

TARGET static void shuffle_kernel(const relayout_plan *plan, relayout_tile tile,
                                  relayout_tile next) {
    if (plan->shuffle.inputs == 1) {
        shuffle_from(plan, tile, next, 1);
    } else if (plan->shuffle.inputs == 2) {
        shuffle_from(plan, tile, next, 2);
    } else if (plan->shuffle.inputs == 3) {
        shuffle_from(plan, tile, next, 3);
    } else {
        shuffle_from(plan, tile, next, 4);
    }
}
