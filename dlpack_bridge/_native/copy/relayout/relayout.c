// The driver: plans a copy, and hands its tiles to the plan's kernel.
#include "engine.h"

// Starting a thread costs about as much as copying half of this.
#define BYTES_PER_THREAD ((int64_t)2 << 20)

enum { LEAST_REPEATS = 3 };  // of a block, for it to be copied rather than arranged again

// The position of one tile, counted like an odometer.
typedef struct {
    relayout_tile tile;
    int64_t at[DLB_RELAYOUT_MAX_NDIM];  // along each axis, before the tile is pulled within it
} cursor;

ALWAYS_INLINE int64_t pulled_within(const relayout_axis *axis, int64_t at) {
    return smaller(larger(at, 0), axis->extent - axis->tile);
}

ALWAYS_INLINE void move(cursor *walk, const relayout_plan *plan, int index, int64_t to) {
    const relayout_axis *axis = &plan->axes[index];
    int64_t steps = pulled_within(axis, to) - pulled_within(axis, walk->at[index]);
    walk->tile.dst += steps * axis->dst;
    walk->tile.src += steps * axis->src;
    walk->at[index] = to;
}

static void seek(cursor *walk, const relayout_plan *plan, int64_t tile) {
    walk->tile = plan->first;
    for (int i = 0; i < plan->axis_count; i++) {
        const relayout_axis *axis = &plan->axes[i];
        walk->at[i] = 0;
        move(walk, plan, i, tile % tiles_along(axis) * axis->tile - axis->lead);
        tile /= tiles_along(axis);
    }
}

ALWAYS_INLINE void advance(cursor *walk, const relayout_plan *plan) {
    for (int i = 0; i < plan->axis_count; i++) {
        const relayout_axis *axis = &plan->axes[i];
        int64_t to = walk->at[i] + axis->tile;
        move(walk, plan, i, to < axis->extent ? to : -axis->lead);
        if (to < axis->extent) return;
    }
}

static void copy_tiles(const void *context, int64_t begin, int64_t end) {
    const relayout_plan *plan = context;
    cursor walk;
    seek(&walk, plan, begin);
    for (int64_t index = begin; index < end; index++) {
        relayout_tile tile = walk.tile;
        if (index + 1 < end) advance(&walk, plan);
        plan->kernel(plan, tile, walk.tile);
    }
#ifdef RELAYOUT_X86
    // Streaming stores are not ordered with later ones, such as the release of a lock.
    if (plan->stream) _mm_sfence();
#endif
}

static void plan_and_copy(const dlb_copy *copy) {
    relayout_plan plan;
    if (!relayout_make_plan(&plan, copy, relayout_current_simd())) return;

    int64_t tiles = 1;
    for (int i = 0; i < plan.axis_count; i++) {
        tiles *= tiles_along(&plan.axes[i]);
    }
    int64_t threads = smaller(plan.nbytes / BYTES_PER_THREAD, tiles);
    if (threads > 1) threads = smaller(threads, dlb_relayout_threads());
    if (threads > 1) {
        relayout_in_parallel(copy_tiles, &plan, tiles, (int)threads);
    } else {
        copy_tiles(&plan, 0, tiles);
    }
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

void dlb_relayout(const dlb_copy *copy) {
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
