// Cuts a cast into equal *blocks*, which are boxes like the tiles of a copy. Where both sides have
// long runs, a block is a piece of one. Any other is first copied into a buffer in the order of the
// destination, by a plan that is made once for all blocks, and its runs are cast from there.
#include <stdatomic.h>

#include "cast.h"
#include "float_mode.h"
#include "prefetch.h"
#include "walk.h"

#ifndef RELAYOUT_SMALL_THRESHOLDS
#define BUFFER_BYTES (16 << 10)
#define PIECE_VALUES (32 << 10)
#else
#define BUFFER_BYTES (4 << 10)
#define PIECE_VALUES (2 << 10)
#endif

typedef struct {
    const cast_job *job;
    // For the walk: the strides count values in the destination, and bytes in the source.
    int axis_count;
    relayout_axis axes[DLB_RELAYOUT_MAX_NDIM];
    const relayout_plan *plan;  // fills the buffer, or NULL if there is no need
    int64_t run, run_count;
    int64_t runs[BUFFER_BYTES / GROUP];  // where they start in the destination, from the block
    _Atomic(int64_t) *misfit;            // the first that is known
} blocks;

// In bytes, on the side where that is less. The destination counts half, as each of its runs costs
// a call of a kernel.
static int64_t reach(const blocks *cut, const relayout_axis *axis) {
    return axis->tile * shorter_step(axis->dst * cut->job->rule->dst_size, 2 * axis->src);
}

// The shortest piece that takes no more of them to cover the axis, in whole vectors if it can.
static void even_out(relayout_axis *axis, int64_t least) {
    const int64_t even = pieces_of(axis->extent, pieces_of(axis->extent, axis->tile));
    const int64_t unit = axis->dst == 1 || axis->tile >= 4 * GROUP ? GROUP : 16;
    axis->tile = smaller(axis->tile, larger(pieces_of(even, unit) * unit, least));
}

// First makes a run of at least a group. Then doubles the axis that ends the shortest, as for a
// tile.
static void grow_block(blocks *cut) {
    relayout_axis *const end = cut->axes + cut->axis_count, *axis = cut->axes;
    int64_t least[DLB_RELAYOUT_MAX_NDIM], values = 1;
    for (int i = 0; axis < end; axis++, i++) {
        least[i] = smaller(pieces_of(GROUP, values), axis->extent);
        axis->tile = least[i] > 1 && axis->extent < 2 * least[i] ? axis->extent : least[i];
        values *= axis->tile;
    }
    for (;;) {
        relayout_axis *shortest = NULL;
        for (axis = cut->axes; axis < end; axis++) {
            if (axis->tile == axis->extent) continue;
            if (shortest == NULL || reach(cut, axis) < reach(cut, shortest)) shortest = axis;
        }
        if (shortest == NULL) return;
        // With short runs, the lines in flight on both sides need most of the L1 cache.
        const int64_t bytes = cut->axes[0].tile < TURN ? BUFFER_BYTES / 2 : BUFFER_BYTES;
        const int64_t room = bytes / cut->job->rule->src_size;
        const int64_t across = values / shortest->tile, most = room / across;
        const bool whole = shortest->extent <= smaller(3 * shortest->tile, most);
        if (!whole && 2 * shortest->tile > most) break;
        shortest->tile = whole ? shortest->extent : 2 * shortest->tile;
        values = across * shortest->tile;
    }
    for (int i = 0; i < cut->axis_count; i++) even_out(&cut->axes[i], least[i]);
}

static void list_runs(blocks *cut) {
    const relayout_axis *axis = cut->axes, *end = axis + cut->axis_count;
    for (cut->run = 1; axis < end && axis->dst == cut->run; axis++) cut->run *= axis->tile;
    cut->runs[0] = 0;
    for (cut->run_count = 1; axis < end; cut->run_count *= axis++->tile) {
        for (int64_t i = cut->run_count; i < cut->run_count * axis->tile; i++) {
            cut->runs[i] = cut->runs[i - cut->run_count] + axis->dst;
        }
    }
}

// `buffer` stands for that of any thread.
static void plan_filling(blocks *cut, relayout_plan *plan, char *buffer) {
    const cast_job *job = cut->job;
    int64_t shape[DLB_RELAYOUT_MAX_NDIM], to[DLB_RELAYOUT_MAX_NDIM], from[DLB_RELAYOUT_MAX_NDIM];
    int64_t step = job->rule->src_size;
    const char *src_end = job->src + step;
    for (int i = 0; i < cut->axis_count; step *= shape[i++]) {
        shape[i] = cut->axes[i].tile;
        to[i] = step;
        from[i] = cut->axes[i].src;
        src_end += larger((cut->axes[i].extent - 1) * from[i], 0);
    }
    const int64_t nbytes = smaller(job->count, RELAYOUT_STREAM_BYTES) * job->rule->src_size;
    const dlb_copy copy = {cut->axis_count, shape, job->rule->src_size, buffer, to, job->src, from};
    relayout_plan_block(plan, &copy, job->simd, nbytes, job->is_large);
    plan->src_end = src_end;
    cut->plan = plan;
}

// Keeps the axes along which there are several blocks, in the order of the source.
static int64_t order_walk(blocks *cut) {
    int64_t count = 1;
    int kept = 0;
    for (int i = 0; i < cut->axis_count; i++) {
        const relayout_axis axis = cut->axes[i];
        if (axis.tile == axis.extent) continue;
        count *= tiles_along(&axis);
        int place = kept++;
        for (; place > 0 && rank_of_stride(cut->axes[place - 1].src) > rank_of_stride(axis.src);
             place--) {
            cut->axes[place] = cut->axes[place - 1];
        }
        cut->axes[place] = axis;
    }
    cut->axis_count = kept;
    return count;
}

// Setting up cast_run would take as long as a few groups do. False if a value does not fit.
ALWAYS_INLINE bool cast_short_run(const cast_job *job, char *dst, const char *src, int64_t count) {
    const int64_t last = count - GROUP;
    if (!take_turn(job, dst, src, count / GROUP)) return false;
    return count % GROUP == 0 ||
           take_turn(job, dst + last * job->rule->dst_size, src + last * job->rule->src_size, 1);
}

// Returns the position of its first misfit in the destination.
static int64_t cast_block(const blocks *cut, char *buffer, relayout_offset at,
                          relayout_offset next) {
    const cast_job *job = cut->job;
    const int64_t run = cut->run, src_size = job->rule->src_size, dst_size = job->rule->dst_size;
    const bool is_short = job->dst != NULL && run < TURN && run * dst_size <= LIBC_RUN;
    const bool prefetches = job->is_large && is_short && cut->plan != NULL;
    const char *values = job->src + at.src;
    if (cut->plan != NULL) {
        relayout_copy_block(cut->plan, (relayout_tile){buffer, values}, next.src - at.src);
        values = buffer;
    }
    for (int64_t i = 0; i < cut->run_count; i++) {
        if (prefetches) {
            const char *later = job->dst + (next.dst + cut->runs[i]) * dst_size;
            for (int64_t byte = 0; byte < run * dst_size + CACHE_LINE - 1; byte += CACHE_LINE) {
                prefetch_line((uintptr_t)later + (uintptr_t)byte);
            }
        }
        const int64_t start = at.dst + cut->runs[i];
        char *results = job->dst == NULL ? NULL : job->dst + start * dst_size;
        const char *from = values + i * run * src_size;
        if (is_short && cast_short_run(job, results, from, run)) continue;
        const int64_t misfit = cast_run(job, results, from, run);
        if (misfit != DLB_ALL_FIT) return start + misfit;
    }
    return DLB_ALL_FIT;
}

// A block is skipped only if it starts after a known misfit. So the first is found in any order.
static void cast_blocks(const void *context, int64_t begin, int64_t end) {
    const blocks *cut = context;
    _Alignas(CACHE_LINE) char buffer[BUFFER_BYTES];
    const float_mode mode = enter_default_mode();
    cursor walk;
    seek(&walk, cut->axes, cut->axis_count, begin);
    for (int64_t index = begin; index < end; index++) {
        const relayout_offset at = walk.offset;
        if (index + 1 < end) advance(&walk, cut->axes, cut->axis_count);
        int64_t known = atomic_load_explicit(cut->misfit, memory_order_relaxed);
        if (at.dst > known) continue;
        const int64_t misfit = cast_block(cut, buffer, at, walk.offset);
        while (misfit < known && !atomic_compare_exchange_weak(cut->misfit, &known, misfit)) {
        }
    }
    restore_mode(mode);
    if (cut->job->streams) finish_streaming();
}

// Only long runs have few partial lines, and only an aligned destination has whole values in a
// line.
static bool should_stream(const cast_job *job, int64_t run) {
    const int64_t size = job->rule->dst_size;
    return job->simd->stream != NULL && job->dst != NULL &&
           (uintptr_t)job->dst % (uintptr_t)size == 0 && run * size > LIBC_RUN &&
           job->count * size >= RELAYOUT_STREAM_LINES_BYTES &&
           footprint_of(job) >= RELAYOUT_STREAM_BYTES;
}

NEVER_INLINE int64_t cast_in_blocks(cast_job *job) {
    _Atomic(int64_t) misfit = DLB_ALL_FIT;
    relayout_plan plan;
    blocks cut;
    cut.job = job;
    cut.plan = NULL;
    cut.misfit = &misfit;
    cut.axis_count = job->axis_count;
    for (int i = 0; i < cut.axis_count; i++) {
        cut.axes[i] = job->axes[i];
        cut.axes[i].src *= job->rule->src_size;
        cut.axes[i].tile = 1;
    }
    if (has_long_runs(job)) {
        cut.axes[0].tile = smaller(cut.axes[0].extent, PIECE_VALUES);
        even_out(&cut.axes[0], GROUP);
        cut.run = cut.axes[0].tile;
        cut.run_count = 1;
        cut.runs[0] = 0;
    } else {
        grow_block(&cut);
        list_runs(&cut);
        plan_filling(&cut, &plan, (char *)&plan);
    }
    job->streams = should_stream(job, cut.run);
    relayout_share_out(cast_blocks, &cut, order_walk(&cut), footprint_of(job) / 2);
    return atomic_load(&misfit);
}
