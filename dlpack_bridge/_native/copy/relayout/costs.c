// Estimates what each kernel would take. The weights were fitted to random layouts; only their
// ratios matter, and a poor estimate costs speed alone.
#include "engine.h"

// Of a box with these extents, about how many items one load of `width` bytes brings.
static float items_per_load(const relayout_plan *plan, const int *order, const float *extents,
                            int width) {
    float items = 1, room = (float)(width - plan->item);
    for (int i = 0; i < plan->axis_count; i++) {
        float stride = (float)magnitude(plan->axes[order[i]].src), extent = extents[order[i]];
        if (extent == 1 || stride > room) continue;
        while (i + 1 < plan->axis_count &&
               stride * extent == (float)magnitude(plan->axes[order[i + 1]].src)) {
            extent *= extents[order[++i]];
        }
        float fit = stride == 0 ? extent : lesser(extent, (float)(int)(room / stride) + 1);
        items *= extent / (float)(int64_t)(extent / fit + 0.99f);
        room -= (fit - 1) * stride;
    }
    return items;
}

float relayout_items_cost(const relayout_plan *plan) {
    return plan->item > 16 ? 0.4f : 0.22f;
}

float relayout_shuffle_cost(const relayout_shuffle *shuffle, int width) {
    const float inputs = (float)shuffle->inputs, outputs = (float)shuffle->outputs;
    return 0.05f + (width == MAX_WIDTH ? 0.06f : 0.09f) * (inputs + outputs) +
           0.025f * inputs * outputs;
}

relayout_choice relayout_best_gather(const relayout_plan *plan, const relayout_simd *simd,
                                     const int *order, int dense, float to_beat) {
    const relayout_axis *outermost = &plan->axes[dense - 1];
    relayout_choice best = {.cost = to_beat};
    for (; simd != NULL && plan->item <= 16; simd = simd->narrower) {
        const int width = simd->pick_width;
        if (simd->gather == NULL || outermost->extent * outermost->dst < width) continue;
        // The box that one vector of the result spans, on average.
        float extents[DLB_RELAYOUT_MAX_NDIM], items = (float)width / (float)plan->item,
                                              left = items;
        for (int i = 0; i < plan->axis_count; i++) {
            extents[i] = lesser(left, (float)plan->axes[i].extent);
            left /= extents[i];
        }
        // Building the picks of a load looks at every item of its vector.
        const float building = (8 + items) * GATHER_CELL_BYTES / (float)plan->nbytes;
        for (int load_width = width; load_width >= 16; load_width /= 4) {
            float per_load = (load_width == MAX_WIDTH ? 0.39f
                              : width == MAX_WIDTH    ? 0.33f
                                                      : 0.3f) +
                             building;
            float cost = per_load / items_per_load(plan, order, extents, load_width) + 0.2f / items;
            if (cost < best.cost)
                best = (relayout_choice){simd, dense, .load_width = load_width, .cost = cost};
        }
    }
    return best;
}

// The part of a band's slots that cells would fill.
static float slots_filled(const relayout_plan *plan, const int *order, int cell_axes, int width) {
    float extents[DLB_RELAYOUT_MAX_NDIM];
    for (int i = 0; i < plan->axis_count; i++) {
        extents[i] = i < cell_axes || plan->axes[i].src == 0 ? 1 : (float)plan->axes[i].extent;
    }
    return items_per_load(plan, order, extents, width) * (float)plan->item / (float)width;
}

static float transpose_cost(int64_t item, int width, int64_t cell_bytes, float filled) {
    const float rounds = item == 1 ? 4 : item == 2 ? 3 : item == 4 ? 2 : item == 8;
    // Empty slots are not stored, and the loop around a square counts where it has few vectors.
    const float per_vector = (width == MAX_WIDTH ? 0.5f + 0.18f * rounds : 0.35f + 0.12f * rounds) *
                                 (0.75f + 0.25f * filled) +
                             0.5f * (float)item / (float)width;
    // A short cell is written less well than a long one.
    const float per_cell = per_vector * (float)pieces_of(cell_bytes, width) / filled + 0.25f;
    return per_cell * (float)item / (float)cell_bytes;
}

relayout_choice relayout_best_transpose(const relayout_plan *plan, const relayout_simd *simd,
                                        const int *order, int dense, float to_beat) {
    const int64_t item = plan->item, most_bytes = items_for_cell(plan) * item;
    relayout_choice best = {.cost = to_beat};
    if (item > TRANSPOSE_MAX_ITEM || (item & (item - 1)) != 0) return best;
    for (; simd != NULL; simd = simd->narrower) {
        const int width = simd->width;
        if (simd->transpose == NULL || width == item) continue;
        int64_t bytes = item;
        for (int axes = 1; axes <= dense && axes < plan->axis_count && bytes < most_bytes; axes++) {
            bytes = smaller(bytes * plan->axes[axes - 1].extent, most_bytes);
            if (bytes < width || transpose_cost(item, width, bytes, 1) >= best.cost) continue;
            float filled = slots_filled(plan, order, axes, width),
                  cost = transpose_cost(item, width, bytes, filled);
            if (cost < best.cost)
                best = (relayout_choice){simd, axes, .slots_filled = filled, .cost = cost};
        }
    }
    return best;
}
