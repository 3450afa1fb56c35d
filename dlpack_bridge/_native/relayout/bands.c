// Sorts the cells of a tile into bands, for the transposing kernel.
#include "engine.h"

bool relayout_make_bands(relayout_plan *plan, int width) {
    relayout_bands *bands = &plan->bands;
    const relayout_offset *cells = plan->cells;
    const int64_t item = plan->item, slots = width / item;
    int64_t low = 0, high = 0;  // of the cells in the source
    for (const relayout_axis *axis = plan->axes; axis < plan->axes + plan->axis_count; axis++) {
        low += smaller((axis->tile - axis->cell) * axis->src, 0);
        high += larger((axis->tile - axis->cell) * axis->src, 0);
    }
    int shift = 0;
    while ((int64_t)1 << shift < item) shift++;

    bands->count = 0;
    for (int64_t i = 0; i < plan->cell_count; bands->count++) {
        int64_t beyond = larger(cells[i].src + width - (high + item), 0);
        int64_t start = cells[i].src - ((beyond + item - 1) & -item);
        if (start < low || (bands->count + 1) * slots > MAX_SLOTS) return false;
        int64_t *dst = bands->dst + bands->count * slots;
        bands->src[bands->count] = start;
        for (int64_t slot = 0; slot < slots; slot++) dst[slot] = EMPTY_SLOT;
        for (; i < plan->cell_count; i++) {
            int64_t at = cells[i].src - start;
            if (at < 0 || at >= width || (at & (item - 1)) || dst[at >> shift] != EMPTY_SLOT) break;
            dst[at >> shift] = cells[i].dst;
        }
    }
    return true;
}
