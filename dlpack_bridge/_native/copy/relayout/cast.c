// The driver of casts: reduces the axes, and casts what is too small to be cut into blocks.
#include "cast.h"
#include "float_mode.h"

#ifndef RELAYOUT_SMALL_THRESHOLDS
#define FEW_VALUES TURN  // are gathered one by one in less time than a plan takes
#else
#define FEW_VALUES (2 * GROUP)
#endif

// The destination is dense, so its strides alone put the axes in order. False if it is empty.
static bool reduce_axes(cast_job *job, const dlb_cast *cast) {
    relayout_axis *axes = job->axes;
    const int64_t parts = cast->parts;
    for (int i = 0; i < cast->ndim; i++) {
        if (cast->shape[i] == 0) return false;
    }
    int count = 0;
    if (parts > 1) axes[count++] = (relayout_axis){.extent = parts, .dst = 1, .src = 1};
    for (int i = cast->ndim - 1; i >= 0; i--) {
        if (cast->shape[i] == 1) continue;
        const int64_t dst = cast->dst_strides[i] * parts, src = cast->src_strides[i] * parts;
        int place = count++;
        for (; place > 0 && axes[place - 1].dst > dst; place--) axes[place] = axes[place - 1];
        axes[place] = (relayout_axis){.extent = cast->shape[i], .dst = dst, .src = src};
    }
    if (count == 0) axes[count++] = (relayout_axis){.extent = 1, .dst = 1, .src = 1};
    job->count = axes[count - 1].extent * axes[count - 1].dst;
    job->axis_count = 1;
    for (int i = 1; i < count; i++) {
        relayout_axis *inner = &axes[job->axis_count - 1];
        if (axes[i].src == inner->extent * inner->src) {
            inner->extent *= axes[i].extent;
        } else {
            axes[job->axis_count++] = axes[i];
        }
    }
    return true;
}

ALWAYS_INLINE void gather(const cast_job *job, char *values, const int64_t size) {
    const relayout_axis *axes = job->axes;
    const int64_t extent = axes[0].extent, step = axes[0].src * size;
    int64_t index[DLB_RELAYOUT_MAX_NDIM];
    const char *row = job->src;
    for (int axis = 1, known = 1;; axis = 1) {
        for (int64_t i = 0; i < extent; i++, values += size) {
            memcpy(values, row + i * step, (size_t)size);
        }
        for (; axis < job->axis_count; axis++) {
            if (axis == known) index[known++] = 0;
            if (++index[axis] < axes[axis].extent) break;
            row -= (axes[axis].extent - 1) * axes[axis].src * size;
            index[axis] = 0;
        }
        if (axis == job->axis_count) return;
        row += axes[axis].src * size;
    }
}

ALWAYS_INLINE void gather_any(const cast_job *job, char *values) {
    const int size = job->rule->src_size;
    if (job->axis_count == 1 && job->axes[0].src == 1) {
        memcpy(values, job->src, (size_t)(job->count * size));
    } else if (size == 1) {
        gather(job, values, 1);
    } else if (size == 2) {
        gather(job, values, 2);
    } else if (size == 4) {
        gather(job, values, 4);
    } else {
        gather(job, values, 8);
    }
}

// They are padded to whole groups with zeros, which fit every type. Inlined, its buffers would lie
// on the stack beneath those of a large cast.
static NEVER_INLINE int64_t cast_few(const cast_job *job) {
    _Alignas(CACHE_LINE) char values[FEW_VALUES * DLB_MAX_NUMBER_SIZE];
    _Alignas(CACHE_LINE) char results[FEW_VALUES * DLB_MAX_NUMBER_SIZE];
    const int64_t groups = pieces_of(job->count, GROUP), group_bytes = GROUP * job->rule->src_size;
    memset(values + (groups - 1) * group_bytes, 0, (size_t)group_bytes);
    gather_any(job, values);
    if (!take_turn(job, results, values, groups)) return cast_first_misfit(job, values, groups);
    if (job->dst != NULL) memcpy(job->dst, results, (size_t)(job->count * job->rule->dst_size));
    return DLB_ALL_FIT;
}

NEVER_INLINE int64_t dlb_run_cast(const dlb_cast *cast) {
    cast_job job;
    job.rule = cast->rule;
    job.simd = relayout_current_simd();
    job.streams = false;
    job.dst = cast->dst;
    job.src = cast->src;
    if (!reduce_axes(&job, cast)) return DLB_ALL_FIT;
    job.is_large = footprint_of(&job) >= RELAYOUT_PREFETCH_BYTES;

    int64_t misfit;
    const float_mode mode = enter_default_mode();
    if (job.axis_count == 1 && has_long_runs(&job) && job.count <= RELAYOUT_TILE_BYTES) {
        misfit = cast_run(&job, job.dst, job.src, job.count);
    } else if (job.count <= FEW_VALUES) {
        misfit = cast_few(&job);
    } else {
        misfit = cast_in_blocks(&job);
    }
    restore_mode(mode);
    return misfit == DLB_ALL_FIT ? DLB_ALL_FIT : misfit / cast->parts;
}
