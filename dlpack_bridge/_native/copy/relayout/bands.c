// Sorts the cells of a tile into bands, for the transposing kernel, and prepares to stream them.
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

static bool cells_are_whole_lines(const relayout_plan *plan) {
    int64_t steps = plan->item_count * plan->item | bytes_to_boundary(plan->first.dst, CACHE_LINE);
    for (const relayout_axis *axis = plan->axes; axis < plan->axes + plan->axis_count; axis++) {
        if (axis->cell < axis->extent) steps |= axis->cell * axis->dst | axis->extent * axis->dst;
    }
    return steps % CACHE_LINE == 0;
}

// All the cells of a tile must lie at the same place in their rows.
static bool try_seams(relayout_plan *plan) {
    const relayout_axis *cut = plan->axes, *end = plan->axes + plan->axis_count;
    const int64_t count = plan->item_count, more = CACHE_LINE / plan->item;
    while (cut < end && cut->cell == cut->extent) cut++;
    if (cut == end || cut->cell == 1 || cut->tile != cut->cell || count + more > MAX_CELL_ITEMS)
        return false;
    const int64_t row_bytes = cut->extent * cut->dst;
    for (const relayout_axis *axis = cut + 1; axis < end; axis++) {
        if (axis->dst % row_bytes != 0) return false;
    }
    for (int64_t i = 0; i < more; i++) {
        plan->items[count + i].src = plan->items[i].src + cut->cell * cut->src;
    }
    plan->row_bytes = row_bytes;
    return true;
}

void relayout_try_streaming(relayout_plan *plan) {
    const int64_t bytes = plan->item_count * plan->item;
    const int64_t staged = (whole_lines(bytes) + CACHE_LINE) * (CACHE_LINE / plan->item);
    if (plan->footprint < RELAYOUT_STREAM_LINES_BYTES) return;
    // With a broadcast there is little reading for the writes to compete with.
    if (plan->footprint < 2 * plan->nbytes) return;
    if (bytes < 2 * CACHE_LINE || staged > STAGE_BYTES) return;
    // Partial lines must be read all the same, so with them only long cells of larger copies gain.
    plan->stream = cells_are_whole_lines(plan) || try_seams(plan) ||
                   (plan->footprint >= RELAYOUT_STREAM_BYTES && bytes >= CELL_BYTES * 3 / 4);
}

relayout_seams relayout_seams_of(const relayout_plan *plan, relayout_tile tile) {
    const int64_t row_bytes = plan->row_bytes;
    if (row_bytes == 0) return (relayout_seams){false, false};
    const int64_t at = ((tile.dst - plan->first.dst) % row_bytes + row_bytes) % row_bytes;
    return (relayout_seams){at > 0, at + plan->item_count * plan->item + CACHE_LINE <= row_bytes};
}
