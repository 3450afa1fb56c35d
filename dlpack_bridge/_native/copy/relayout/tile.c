// Cuts a copy into tiles and cells, and lists their offsets.
#include "engine.h"

// A piece of about `wanted`, in multiples of `unit`, such that pieces cover `whole` with little
// overlap.
static int64_t even_piece(int64_t whole, int64_t wanted, int64_t unit) {
    int64_t piece =
        smaller(pieces_of(pieces_of(whole, pieces_of(whole, wanted)), unit), wanted / unit) * unit;
    while (piece > unit && pieces_of(whole, piece) * piece - whole > whole / 8) piece -= unit;
    return piece;
}

void relayout_cut_cell(relayout_plan *plan, int axes, int64_t items, int width) {
    for (int i = 0; i < plan->axis_count; i++) {
        relayout_axis *axis = &plan->axes[i];
        if (i >= axes || items < 2) {
            axis->cell = 1;
        } else if (axis->extent <= items + items / 2) {
            axis->cell = axis->extent;
            items /= axis->extent;
        } else {
            int64_t unit = steps_to_align(axis->dst, width);
            axis->cell = even_piece(axis->extent, items, unit <= items ? unit : 1);
            items = 1;
        }
    }
}

// Repeats the first `count` offsets for each piece of `whole` along an axis. Returns the new count.
static int64_t repeat_along(relayout_offset *offsets, int64_t count, const relayout_axis *axis,
                            int64_t whole, int64_t piece) {
    if (whole == piece) return count;
    const int64_t pieces = pieces_of(whole, piece);
    const relayout_offset step = {piece * axis->dst, piece * axis->src};
    const relayout_offset last = {(whole - piece) * axis->dst, (whole - piece) * axis->src};
    for (relayout_offset *first = offsets; first < offsets + count; first++) {
        relayout_offset at = *first;
        first[(pieces - 1) * count] = (relayout_offset){at.dst + last.dst, at.src + last.src};
        for (int64_t i = 1; i < pieces - 1; i++) {
            first[i * count] = at = (relayout_offset){at.dst + step.dst, at.src + step.src};
        }
    }
    return pieces * count;
}

void relayout_list_items(relayout_plan *plan) {
    int64_t count = 1;
    plan->items[0] = (relayout_offset){0, 0};
    plan->cell_low = plan->cell_high = 0;
    for (const relayout_axis *axis = plan->axes; axis < plan->axes + plan->axis_count; axis++) {
        count = repeat_along(plan->items, count, axis, axis->cell, 1);
        plan->cell_low += smaller((axis->cell - 1) * axis->src, 0);
        plan->cell_high += larger((axis->cell - 1) * axis->src, 0);
    }
    plan->item_count = count;
    plan->straight_cells = count == plan->axes[0].cell;
    plan->dense_cells = plan->items[count - 1].dst == (count - 1) * plan->item;
}

// How far a tile reaches along an axis, on the side where that is less.
static int64_t reach(const relayout_plan *plan, const relayout_axis *axis) {
    return axis->tile * shorter_step(axis->dst, plan->in_order ? 0 : axis->src);
}

// Memory is fast in long runs, so the axis to double is the one that ends the shortest.
static void grow_tile(relayout_plan *plan, int64_t max_cells, int src_width) {
    int64_t cells = 1, cell_items = 1, all_cells = 1;
    for (int i = 0; i < plan->axis_count; i++) {
        plan->axes[i].tile = plan->axes[i].cell;
        cell_items *= plan->axes[i].cell;
        all_cells *= pieces_of(plan->axes[i].extent, plan->axes[i].cell);
    }
    int64_t fitting = RELAYOUT_TILE_BYTES / (cell_items * plan->item_room);
    max_cells = smaller(max_cells, larger(fitting, 2 * src_width / plan->item_room));
    if (all_cells <= max_cells) {
        for (int i = 0; i < plan->axis_count; i++) plan->axes[i].tile = plan->axes[i].extent;
    }
    for (;;) {
        relayout_axis *shortest = NULL;
        for (relayout_axis *axis = plan->axes; axis < plan->axes + plan->axis_count; axis++) {
            if (axis->tile == axis->extent) continue;
            if (shortest == NULL || reach(plan, axis) < reach(plan, shortest)) shortest = axis;
        }
        if (shortest == NULL) return;
        int64_t along = shortest->tile / shortest->cell, across = cells / along;
        int64_t whole = pieces_of(shortest->extent, shortest->cell);
        along = whole <= 3 * along && whole * across <= max_cells ? whole : 2 * along;
        if (along * across > max_cells) return;
        shortest->tile = smaller(along * shortest->cell, shortest->extent);
        cells = along * across;
    }
}

void relayout_cut_tile(relayout_plan *plan, int64_t max_cells, int src_width) {
    int order[DLB_RELAYOUT_MAX_NDIM];
    const relayout_axis *inner = plan->axes;
    const bool linear = inner->src == 0 || (inner->src == plan->item && inner->dst == plan->item);
    plan->in_order = plan->item * (linear ? inner->cell : 1) >= LONG_RUN;
    grow_tile(plan, max_cells, src_width);
    relayout_source_order(plan, order);
    plan->cells[0] = (relayout_offset){0, 0};
    plan->cell_count = 1;
    for (int i = 0; i < plan->axis_count; i++) {
        relayout_axis *axis = &plan->axes[plan->in_order ? i : order[i]];
        if (axis->tile < axis->extent) {
            int64_t unit =
                axis->cell > 1 ? axis->cell : steps_to_align(magnitude(axis->src), src_width);
            axis->tile = even_piece(axis->extent, axis->tile, smaller(unit, axis->tile));
        }
        plan->cell_count =
            repeat_along(plan->cells, plan->cell_count, axis, axis->tile, axis->cell);
    }
}

// Where every row of one side starts at the same place in a cache line, so can the tiles. Rows a
// power of two apart evict one another, and would otherwise fetch each line twice.
static void align_tiles(relayout_plan *plan, relayout_axis *axis, bool source) {
    int64_t steps = axis->tile * plan->item;
    for (const relayout_axis *other = plan->axes; other < plan->axes + plan->axis_count; other++) {
        if (other != axis) steps |= source ? other->src : other->dst;
    }
    if (steps % CACHE_LINE != 0 || axis->extent < 8 * axis->tile) return;
    axis->lead = (int64_t)((uintptr_t)(source ? plan->first.src : plan->first.dst) % CACHE_LINE) /
                 plan->item;
}

void relayout_order_walk(relayout_plan *plan) {
    for (relayout_axis *axis = plan->axes; axis < plan->axes + plan->axis_count; axis++) {
        if (axis->dst == plan->item || axis->src == plan->item) {
            align_tiles(plan, axis, axis->dst != plan->item);
        }
    }
    int kept = 0;
    for (int i = 0; i < plan->axis_count; i++) {
        relayout_axis axis = plan->axes[i];
        if (axis.tile == axis.extent) continue;
        int place = kept++;
        for (; place > 0 && reach(plan, &plan->axes[place - 1]) > reach(plan, &axis); place--) {
            plan->axes[place] = plan->axes[place - 1];
        }
        plan->axes[place] = axis;
    }
    plan->axis_count = kept;
}
