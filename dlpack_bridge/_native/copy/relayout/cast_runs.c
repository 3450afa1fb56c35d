// Casts values that follow one another on both sides.
#include "cast.h"
#include "prefetch.h"

enum {
    PREFETCH_DISTANCE = 4096,  // in bytes
    WRITE_BURST = 2048,        // the most bytes of the result to prefetch or to stream in one turn
};

// Shows the check ever more of the first group that fails it. Zeros, which always fit, are the
// rest.
NEVER_INLINE int64_t cast_first_misfit(const cast_job *job, const char *src, int64_t groups) {
    const int64_t size = job->rule->src_size;
    for (int64_t start = 0; start < groups * GROUP; start += GROUP) {
        if (all_fit(job, src + start * size, 1)) continue;
        char shown[GROUP * DLB_MAX_NUMBER_SIZE] = {0};
        for (int64_t at = 0; at < GROUP; at++) {
            memcpy(shown + at * size, src + (start + at) * size, (size_t)size);
            if (!all_fit(job, shown, 1)) return start + at;
        }
    }
    return 0;  // another thread has written to the source since
}

// The processor's own prefetcher falls behind a loop that does more than copy.
ALWAYS_INLINE void prefetch_ahead(const char *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) {
        prefetch_into_l1((uintptr_t)start + PREFETCH_DISTANCE + (uintptr_t)at);
    }
}

// A vector that straddles two lines costs double. So after its first group, a long run goes on from
// where a line starts, on the side with more bytes or the one that is streamed to.
ALWAYS_INLINE int64_t values_to_align(const cast_job *job, const char *dst, const char *src,
                                      int64_t count) {
    const dlb_cast_rule *rule = job->rule;
    if (count < TURN && !job->streams) return 0;
    if (dst != NULL && (job->streams || rule->dst_size >= rule->src_size)) {
        return bytes_to_boundary(dst, CACHE_LINE) / rule->dst_size;
    }
    return bytes_to_boundary(src, CACHE_LINE) / rule->src_size;
}

NEVER_INLINE int64_t cast_run(const cast_job *job, char *dst, const char *src, int64_t count) {
    const int64_t src_size = job->rule->src_size, dst_size = job->rule->dst_size;
    const int64_t lead = values_to_align(job, dst, src, count);
    // A straight run is prefetched only if it is too large for the cache. Its destination never is.
    const bool is_straight = has_long_runs(job), is_far = job->is_large && count >= TURN;
    // Where 8-byte values are checked in a pass of their own, each pass leaves the other's memory
    // idle, so both are prefetched. That starts early, as the run may be one column of a table.
    const bool alternates = is_straight && dst != NULL && job->rule->check != NO_CHECK &&
                            job->rule->suspect == 0 && src_size == 8 && dst_size == 8 &&
                            footprint_of(job) >= RELAYOUT_PREFETCH_BYTES / 4;
    const bool fetches_src = alternates || (is_far && is_straight && src_size >= dst_size &&
                                            footprint_of(job) >= RELAYOUT_STREAM_BYTES);
    const bool fetches_dst =
        (alternates || (is_far && !is_straight)) && dst != NULL && !job->streams;
    int64_t turn = TURN;
    if (fetches_src) turn = smaller(turn, PREFETCH_DISTANCE / src_size);
    if (fetches_dst || job->streams) turn = smaller(turn, WRITE_BURST / dst_size);
    _Alignas(CACHE_LINE) char stage[WRITE_BURST];
    for (int64_t done = 0, end; done < count; done = end) {
        const int64_t at = smaller(done, count - GROUP);  // the last group may overlap
        const int64_t groups = done < lead ? 1 : smaller(turn, count - at) / GROUP;
        end = done < lead ? lead : at + groups * GROUP;
        const char *values = src + at * src_size;
        char *results = job->streams ? stage : dst == NULL ? NULL : dst + at * dst_size;
        if (fetches_src) prefetch_ahead(values, turn * src_size);
        if (fetches_dst) prefetch_ahead(results, turn * dst_size);
        if (!take_turn(job, results, values, groups))
            return at + cast_first_misfit(job, values, groups);
        if (job->streams) {
            job->simd->stream(dst + done * dst_size, stage + (done - at) * dst_size,
                              (end - done) * dst_size);
        }
    }
    return DLB_ALL_FIT;
}
