// The kernel that runs a relayout_gather. The including file supplies what shuffle_kernel.h needs
// to load and store cells, and repeat_lane, zeros, load_picks and pick_into.
#include "prefetch.h"

// Several cells go side by side, to share each look at the tables.
enum { GATHER_VECTORS = 4 / CELLS, GATHER_WIDTH = WIDTH / CELLS };

TARGET ALWAYS_INLINE void gather_tile(const relayout_plan *plan, relayout_tile tile,
                                      relayout_tile next, const bool narrow) {
    const relayout_gather *gather = &plan->gather;
    const int outputs = gather->outputs;
    const int64_t last_cell = plan->cell_count - 1;
    const int64_t last_output = plan->item_count * plan->item - GATHER_WIDTH;
    prefetcher ahead = prefetcher_for(plan, next, (last_cell / 4 + 1) * outputs);
    for (int64_t first = 0; first <= last_cell; first += 4) {
        char *dst[4];
        const char *src[4];
        char padded[4][GATHER_WIDTH];
        UNROLLED for (int i = 0; i < 4; i++) {
            relayout_offset cell = plan->cells[smaller(first + i, last_cell)];
            dst[i] = tile.dst + cell.dst;
            src[i] = tile.src + cell.src;
            if (plan->src_end - src[i] < gather->reach)
                src[i] = relayout_set_aside(plan, src[i], padded[i]);
            KEEP_SUM(src[i]);
        }
        const int64_t *offset = gather->load_offset;
        const uint8_t *row = gather->picks;
        for (int64_t output = 0; output < outputs; output++) {
            vector picked[GATHER_VECTORS];
            prefetch_share(&ahead);
            UNROLLED for (int i = 0; i < GATHER_VECTORS; i++) picked[i] = zeros();
            for (const int64_t *end = gather->load_offset + gather->loads_end[output]; offset < end;
                 row += GATHER_WIDTH) {
                const int64_t from = *offset++;
                const vector picks = load_picks(row);
                UNROLLED for (int i = 0; i < GATHER_VECTORS; i++) {
                    const char *at = src[i * CELLS] + from,
                               *last_at = src[i * CELLS + CELLS - 1] + from;
                    vector loaded = narrow ? repeat_lane(at) : load_cells(at, last_at);
                    picked[i] = pick_into(picked[i], picks, loaded);
                }
            }
            const int64_t to = smaller(output * GATHER_WIDTH, last_output);
            UNROLLED for (int i = 0; i < GATHER_VECTORS; i++) {
                store_cells(dst[i * CELLS] + to, dst[i * CELLS + CELLS - 1] + to, picked[i]);
            }
        }
    }
}

TARGET static void gather_kernel(const relayout_plan *plan, relayout_tile tile,
                                 relayout_tile next) {
    if (GATHER_WIDTH > 16 && plan->gather.load_width == 16) {
        gather_tile(plan, tile, next, true);
    } else {
        gather_tile(plan, tile, next, false);
    }
}
