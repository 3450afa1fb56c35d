// Lists the cache lines of a tile, for prefetching.
#include "engine.h"

// A tile on one side: runs of neighbouring lines, repeated along the axes that leave wider gaps.
typedef struct {
    int64_t start, run, runs;
    int axis_count;
    struct {
        int64_t extent, stride;
    } axes[DLB_RELAYOUT_MAX_NDIM];
} footprint;

static void add_axis(footprint *side, int64_t extent, int64_t stride) {
    side->start += smaller((extent - 1) * stride, 0);
    stride = magnitude(stride);
    if (stride <= side->run + CACHE_LINE) {
        side->run += (extent - 1) * stride;
    } else {
        side->runs *= extent;
        side->axes[side->axis_count].extent = extent;
        side->axes[side->axis_count++].stride = stride;
    }
}

// An offset in each line, as many as there is room for.
static int64_t list_lines(const footprint *side, int32_t *lines) {
    int64_t count = smaller(pieces_of(side->run - 1, CACHE_LINE) + 1, MAX_PREFETCHES);
    for (int64_t i = 0; i < count; i++)
        lines[i] = (int32_t)(side->start + smaller(i * CACHE_LINE, side->run - 1));
    for (int axis = 0; axis < side->axis_count; axis++) {
        int64_t each = count, stride = side->axes[axis].stride;
        count = smaller(each * side->axes[axis].extent, MAX_PREFETCHES);
        for (int64_t i = each; i < count; i++) lines[i] = (int32_t)(lines[i - each] + stride);
    }
    return count;
}

void relayout_list_lines(relayout_plan *plan) {
    if (plan->footprint < RELAYOUT_PREFETCH_BYTES) return;
    // While runs of several lines fit the last cache, the processor fetches them better by itself.
    if (plan->item >= 4 * CACHE_LINE && plan->footprint < RELAYOUT_STREAM_BYTES) return;
    int order[DLB_RELAYOUT_MAX_NDIM];
    relayout_source_order(plan, order);
    footprint dst = {.run = plan->item, .runs = 1}, src = dst;
    for (int i = 0; i < plan->axis_count; i++) {
        add_axis(&dst, plan->axes[i].tile, plan->axes[i].dst);
        const relayout_axis *axis = &plan->axes[order[i]];
        const bool seams = axis->extent * axis->dst == plan->row_bytes;
        add_axis(&src, axis->tile + (seams ? pieces_of(CACHE_LINE, axis->dst) : 0), axis->src);
    }
    // A shuffle goes straight along its runs, and the processor follows a few of those by itself.
    if (plan->shuffles && dst.runs + src.runs <= SHUFFLE_MAX_VECTORS + 1) return;

    int32_t read[MAX_PREFETCHES], written[MAX_PREFETCHES];
    int64_t reads = list_lines(&src, read);
    if (prefetches_source_alone(plan)) {
        plan->prefetch_count = pieces_of(reads, 2);
        for (int64_t i = 0; i < plan->prefetch_count; i++) {
            plan->lines[i] = (relayout_line_pair){read[2 * i], read[smaller(2 * i + 1, reads - 1)]};
        }
        return;
    }
    int64_t writes = list_lines(&dst, written);
    plan->prefetch_count = larger(writes, reads);
    for (int64_t i = 0; i < plan->prefetch_count; i++) {
        plan->lines[i] =
            (relayout_line_pair){written[smaller(i, writes - 1)], read[smaller(i, reads - 1)]};
    }
}
