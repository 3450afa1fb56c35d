// The driver: plans a copy, and hands its tiles to the plan's kernel.
#include "walk.h"

enum { LEAST_REPEATS = 3 };  // of a block, for it to be copied rather than arranged again

ALWAYS_INLINE relayout_tile tile_at(relayout_tile first, relayout_offset offset) {
    return (relayout_tile){first.dst + offset.dst, first.src + offset.src};
}

static int64_t count_tiles(const relayout_plan *plan) {
    int64_t tiles = 1;
    for (int i = 0; i < plan->axis_count; i++) tiles *= tiles_along(&plan->axes[i]);
    return tiles;
}

// While it copies the last tile, the kernel prefetches `after`.
static void walk_tiles(const relayout_plan *plan, relayout_tile first, int64_t begin, int64_t end,
                       const relayout_tile *after) {
    cursor walk;
    seek(&walk, plan->axes, plan->axis_count, begin);
    for (int64_t index = begin; index + 1 < end; index++) {
        const relayout_tile tile = tile_at(first, walk.offset);
        advance(&walk, plan->axes, plan->axis_count);
        plan->kernel(plan, tile, tile_at(first, walk.offset));
    }
    const relayout_tile last = tile_at(first, walk.offset);
    plan->kernel(plan, last, after == NULL ? last : *after);
}

static void copy_tiles(const void *context, int64_t begin, int64_t end) {
    const relayout_plan *plan = context;
    walk_tiles(plan, plan->first, begin, end, NULL);
    if (plan->stream) finish_streaming();
}

void relayout_copy_block(const relayout_plan *plan, relayout_tile start, int64_t ahead) {
    const relayout_offset reversed = {plan->first.dst - plan->origin.dst,
                                      plan->first.src - plan->origin.src};
    const relayout_tile first = tile_at(start, reversed), after = {first.dst, first.src + ahead};
    walk_tiles(plan, first, 0, count_tiles(plan), &after);
}

static void plan_and_copy(const dlb_copy *copy) {
    relayout_plan plan;
    if (!relayout_make_plan(&plan, copy, relayout_current_simd())) return;
    relayout_share_out(copy_tiles, &plan, count_tiles(&plan), plan.nbytes);
}

// An axis that repeats a block of the result which takes work to arrange, or -1.
static int repeating_axis(const dlb_copy *copy) {
    int found = -1;
    for (int axis = 0; axis < copy->ndim; axis++) {
        if (copy->shape[axis] == 0) return -1;
        if (copy->shape[axis] < LEAST_REPEATS || copy->src_strides[axis] != 0) continue;
        if (found < 0 || copy->shape[axis] > copy->shape[found]) found = axis;
    }
    if (found < 0) return -1;
    const int64_t block = magnitude(copy->dst_strides[found]);
    int64_t filled = (int64_t)copy->itemsize, nbytes = filled;
    bool arranged = true;
    for (int axis = 0; axis < copy->ndim; axis++) {
        nbytes *= copy->shape[axis];
        if (copy->shape[axis] == 1 || magnitude(copy->dst_strides[axis]) >= block) continue;
        filled *= copy->shape[axis];
        arranged &= copy->src_strides[axis] == copy->dst_strides[axis];
    }
    const bool large = block >= CACHE_LINE && nbytes >= RELAYOUT_TILE_BYTES;
    return large && filled == block && !arranged ? found : -1;
}

NEVER_INLINE void dlb_relayout(const dlb_copy *copy) {
    const int axis = repeating_axis(copy);
    if (axis < 0) {
        plan_and_copy(copy);
        return;
    }
    // Each block is arranged once, and its repeats are copied from the result.
    int64_t shape[DLB_RELAYOUT_MAX_NDIM], strides[DLB_RELAYOUT_MAX_NDIM];
    for (int i = 0; i < copy->ndim; i++) {
        shape[i] = i == axis ? 1 : copy->shape[i];
        strides[i] = i == axis || shape[i] == 1 ? 0 : copy->dst_strides[i];
    }
    dlb_copy part = *copy;
    part.shape = shape;
    plan_and_copy(&part);
    shape[axis] = copy->shape[axis] - 1;
    part.dst += copy->dst_strides[axis];
    part.src = copy->dst;
    part.src_strides = strides;
    plan_and_copy(&part);
}
