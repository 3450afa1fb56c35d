// Chooses the kernel that should copy fastest, and the cell that it needs.
#include "engine.h"

enum {
    LINEAR_CELL_BYTES = 256 << 10,  // a cell that is copied in order is just a share of the work
    LONG_FILL_BYTES = 128,
    FEW_ITEMS = 768,  // are copied before the tables of a vector kernel are built
    SHORT_CELL = 8,
};

// The leading axes whose items follow one another in the destination.
static int dense_axes(const relayout_plan *plan) {
    int count = 0;
    for (int64_t bytes = plan->item; count < plan->axis_count && plan->axes[count].dst == bytes;) {
        bytes *= plan->axes[count++].extent;
    }
    return count;
}

// The first axis alone makes the cell, and the kernel needs no list of its items.
static void plan_linear(relayout_plan *plan, relayout_kernel *kernel) {
    plan->kernel = kernel;
    relayout_cut_cell(plan, 1, LINEAR_CELL_BYTES / plan->item, CACHE_LINE);
    plan->item_count = plan->axes[0].cell;
    relayout_cut_tile(plan, MAX_CELLS, 1);
}

// Cuts long items as if their bytes were an axis. Each piece is then the one item of its cell.
static void plan_pieces(relayout_plan *plan, const relayout_simd *simd) {
    // memcpy sees one piece at a time, so it cannot tell that a copy is worth streaming.
    plan->stream =
        plan->footprint >= RELAYOUT_STREAM_BYTES && plan->axis_count > 0 && simd->runs != NULL;
    memmove(plan->axes + 1, plan->axes, (size_t)plan->axis_count++ * sizeof *plan->axes);
    plan->axes[0] = (relayout_axis){.extent = plan->item, .dst = 1, .src = 1};
    plan->item = plan->item_room = 1;
    plan_linear(plan, plan->stream ? simd->runs : relayout_copy_items);
    plan->item = plan->axes[0].cell;
    plan->axes[0].cell = 1;
    relayout_list_items(plan);
}

static bool try_fill(relayout_plan *plan, const relayout_simd *simd, int64_t least_bytes) {
    const int64_t item = plan->item, bytes = plan->axes[0].extent * item;
    if (plan->axes[0].src != 0 || plan->axes[0].dst != item || bytes < least_bytes) return false;
    // In a short cell, wide stores would mostly straddle lines.
    while (simd->narrower != NULL && 4 * simd->width > bytes && bytes % simd->width != 0) {
        simd = simd->narrower;
    }
    if (simd->fill != NULL && 16 % item == 0) {
        plan_linear(plan, simd->fill);
    } else if (item < 2 * LONG_RUN && bytes >= larger(4 * LONG_RUN, 16 * item)) {
        plan_linear(plan, relayout_fill_by_doubling);
    } else {
        return false;
    }
    return true;
}

// The axes [first, first + count) as the channels of pixels that lie along axis `along`.
static relayout_pixels pixels_of(relayout_plan *plan, int first, int count, int along) {
    return (relayout_pixels){plan->item, &plan->axes[along], &plan->axes[first], count, false,
                             false};
}

static bool try_pixels(relayout_plan *plan, const relayout_simd *simd, relayout_pixels pixels,
                       float to_beat) {
    int64_t items = pixels.along->extent;
    for (int i = 0; i < pixels.channel_count; i++) items *= pixels.channels[i].extent;
    for (; simd != NULL; simd = simd->narrower) {
        if (simd->shuffle == NULL || 2 * plan->item > simd->pick_width) continue;
        int64_t group = relayout_make_shuffle(&plan->shuffle, &pixels, simd->pick_width);
        if (group == 0) continue;
        float cells = (float)pieces_of(pixels.along->extent, group);
        if (relayout_shuffle_cost(&plan->shuffle, simd->pick_width) * cells >=
            to_beat * (float)items)
            continue;
        plan->kernel = simd->shuffle;
        plan->shuffles = true;
        pixels.along->cell = group;
        for (int i = 0; i < pixels.channel_count; i++)
            pixels.channels[i].cell = pixels.channels[i].extent;
        relayout_cut_tile(plan, MAX_CELLS, 1);
        return true;
    }
    return false;
}

static bool try_shuffle(relayout_plan *plan, const relayout_simd *simd, int dense, int source_inner,
                        float to_beat) {
    relayout_pixels to_planes = pixels_of(plan, source_inner, 1, 0),
                    from_planes = pixels_of(plan, 0, 1, 1);
    to_planes.dst_planar = from_planes.src_planar = true;
    if (source_inner != 0 && try_pixels(plan, simd, to_planes, to_beat)) return true;
    // The largest pixel is tried first, as it leaves the longest rows. A batch of small matrices
    // has two channel axes, a channel flip has one, and a reversal or a step slice has none.
    for (int along = dense - 1; along >= 0; along--) {
        if (plan->axes[along].dst > MAX_WIDTH) continue;
        if (source_inner <= along &&
            try_pixels(plan, simd, pixels_of(plan, 0, along, along), to_beat))
            return true;
        if (along == 1 && try_pixels(plan, simd, from_planes, to_beat)) return true;
    }
    return false;
}

static bool try_gather(relayout_plan *plan, relayout_choice gather) {
    const int width = gather.simd->pick_width;
    plan->kernel = gather.simd->gather;
    relayout_cut_cell(plan, gather.cell_axes, GATHER_CELL_BYTES / plan->item, width);
    relayout_list_items(plan);
    if (!relayout_make_gather(plan, width, gather.load_width)) return false;
    relayout_cut_tile(plan, MAX_CELLS, 1);
    return true;
}

static bool try_transpose(relayout_plan *plan, relayout_choice transpose) {
    const int width = transpose.simd->width;
    plan->kernel = transpose.simd->transpose;
    relayout_cut_cell(plan, transpose.cell_axes, items_for_cell(plan), width);
    relayout_list_items(plan);
    if (plan->item_count * plan->item < width) return false;
    // Bands are filled in the order of rising addresses.
    for (int i = transpose.cell_axes; i < plan->axis_count; i++) {
        if (plan->axes[i].src < 0) relayout_reverse_axis(plan, &plan->axes[i]);
    }
    relayout_cut_tile(plan, (int64_t)(MAX_CELLS * transpose.slots_filled), width);
    if (relayout_make_bands(plan, width)) {
        relayout_try_streaming(plan);
        return true;
    }
    for (int i = transpose.cell_axes; i < plan->axis_count; i++) {
        if (plan->axes[i].dst < 0) relayout_reverse_axis(plan, &plan->axes[i]);
    }
    return false;
}

// The kernels that rearrange several items within a vector, if one should beat moving each alone.
static bool try_permuting(relayout_plan *plan, const relayout_simd *simd, int dense) {
    if (dense == 0 || plan->item > MAX_WIDTH / 2 || plan->nbytes < FEW_ITEMS * plan->item)
        return false;
    int order[DLB_RELAYOUT_MAX_NDIM];
    relayout_source_order(plan, order);
    // Nearly every one of the widest stores straddles two lines, which so few items do not repay.
    if (simd->width == MAX_WIDTH && 4 * plan->item >= MAX_WIDTH) simd = simd->narrower;
    // A choice rests on estimates. Where its tables cannot be built, narrower vectors may fit.
    for (; simd != NULL; simd = simd->narrower) {
        const relayout_choice transpose =
            relayout_best_transpose(plan, simd, order, dense, relayout_items_cost(plan));
        const relayout_choice gather =
            relayout_best_gather(plan, simd, order, dense, transpose.cost);
        if (try_shuffle(plan, simd, dense, order[0], gather.cost) ||
            (gather.simd != NULL && try_gather(plan, gather)) ||
            (transpose.simd != NULL && try_transpose(plan, transpose)))
            return true;
        if (gather.simd == NULL && transpose.simd == NULL) break;
        relayout_cut_cell(plan, 0, 1, 1);
    }
    return false;
}

static bool writes_whole_lines(const relayout_plan *plan) {
    int64_t steps = plan->item | bytes_to_boundary(plan->first.dst, CACHE_LINE);
    for (int i = 0; i < plan->axis_count; i++) steps |= plan->axes[i].dst;
    return steps % CACHE_LINE == 0;
}

static void plan_items(relayout_plan *plan, const relayout_simd *simd, int dense) {
    while (simd != NULL && (simd->runs == NULL || simd->width > plan->item)) simd = simd->narrower;
    const bool runs = simd != NULL && plan->item > MAX_WIDTH / 2;
    plan->kernel = runs ? simd->runs : relayout_copy_items;
    plan->stream = runs && plan->footprint >= RELAYOUT_STREAM_BYTES &&
                   (plan->item >= LONG_RUN || writes_whole_lines(plan));
    // A cell without gaps is faster, unless it is so short that it is all overhead.
    const bool long_enough =
        dense > 0 &&
        plan->axes[dense - 1].extent * plan->axes[dense - 1].dst >= SHORT_CELL * plan->item;
    const int64_t items =
        smaller(larger(items_for_cell(plan), 2 * SHORT_CELL), 8 * LONG_RUN / plan->item);
    relayout_cut_cell(plan, long_enough ? dense : plan->axis_count, items, 1);
    relayout_list_items(plan);
    relayout_cut_tile(plan, MAX_CELLS, 1);
}

static void plan_cells(relayout_plan *plan, const relayout_simd *simd) {
    if (try_fill(plan, simd, LONG_FILL_BYTES)) return;
    const int dense = dense_axes(plan);
    if (!try_permuting(plan, simd, dense)) {
        if (try_fill(plan, simd, 16)) return;
        plan_items(plan, simd, dense);
    }
    relayout_list_lines(plan);
}

static void plan_tiles(relayout_plan *plan, const relayout_simd *simd) {
    plan->stream = plan->shuffles = false;
    plan->prefetch_count = plan->row_bytes = 0;
    if (plan->axis_count == 0 || plan->item >= LIBC_RUN) {
        plan_pieces(plan, simd);
    } else {
        plan_cells(plan, simd);
    }
    relayout_order_walk(plan);
}

bool relayout_make_plan(relayout_plan *plan, const dlb_copy *copy, const relayout_simd *simd) {
    // An empty tensor's other extents may have any product, so look for the zero first.
    for (int i = 0; i < copy->ndim; i++) {
        if (copy->shape[i] == 0) return false;
    }
    relayout_reduce_axes(plan, copy);
    plan->buffered = false;
    plan_tiles(plan, simd);
    return true;
}

void relayout_plan_block(relayout_plan *plan, const dlb_copy *block, const relayout_simd *simd,
                         int64_t nbytes, bool prefetches) {
    relayout_reduce_axes(plan, block);
    plan->buffered = true;
    plan->nbytes = nbytes;  // over which the cost of the tables is spread
    plan->footprint = prefetches ? RELAYOUT_PREFETCH_BYTES : 0;  // too little to stream
    plan_tiles(plan, simd);
}
