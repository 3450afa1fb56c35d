// Casts values that follow one another on both sides. A run that is no whole number of groups has
// its last group pulled back to overlap the one before.
#include "cast.h"

// So few values stay in the L1 cache from one kernel to the next.
enum { TURN = 16 * GROUP };

static bool all_fit(const cast_job *job, const char *src, int64_t groups) {
    return job->kernels->checks[job->rule->check](src, groups, &job->rule->limits);
}

// Shows the kernel ever more of the group, with zeros, which fit every type, for the rest.
static int64_t misfit_in_group(const cast_job *job, const char *src) {
    const int64_t size = job->rule->src_size;
    char shown[GROUP * DLB_MAX_NUMBER_SIZE] = {0};
    for (int64_t at = 0; at < GROUP; at++) {
        memcpy(shown + at * size, src + at * size, (size_t)size);
        if (!all_fit(job, shown, 1)) return at;
    }
    return DLB_ALL_FIT;
}

static NEVER_INLINE int64_t first_misfit(const cast_job *job, const char *src, int64_t count) {
    for (int64_t next = 0; next < count; next += GROUP) {
        const int64_t start = smaller(next, count - GROUP);
        const char *group = src + start * job->rule->src_size;
        const int64_t at = all_fit(job, group, 1) ? DLB_ALL_FIT : misfit_in_group(job, group);
        if (at != DLB_ALL_FIT) return start + at;
    }
    return DLB_ALL_FIT;  // another thread has written to the source
}

int64_t cast_check_run(const cast_job *job, const char *src, int64_t count) {
    if (job->rule->check == NO_CHECK) return DLB_ALL_FIT;
    const char *last = src + (count - GROUP) * job->rule->src_size;
    const bool fits =
        all_fit(job, src, count / GROUP) && (count % GROUP == 0 || all_fit(job, last, 1));
    return fits ? DLB_ALL_FIT : first_misfit(job, src, count);
}

static NEVER_INLINE void convert_twice(const cast_job *job, char *dst, const char *src,
                                       int64_t groups) {
    const dlb_cast_rule *rule = job->rule;
    _Alignas(CACHE_LINE) char floats[TURN * sizeof(float)];
    for (int64_t done = 0; done < groups; done += TURN / GROUP) {
        const int64_t some = smaller(TURN / GROUP, groups - done), at = done * GROUP;
        job->kernels->conversions[rule->first](floats, src + at * rule->src_size, some);
        job->kernels->conversions[rule->second](dst + at * rule->dst_size, floats, some);
    }
}

static void convert(const cast_job *job, char *dst, const char *src, int64_t groups) {
    if (job->rule->second == NO_CONVERSION) {
        job->kernels->conversions[job->rule->first](dst, src, groups);
    } else {
        convert_twice(job, dst, src, groups);
    }
}

void cast_convert_run(const cast_job *job, char *dst, const char *src, int64_t count) {
    const int64_t last = count - GROUP;
    convert(job, dst, src, count / GROUP);
    if (count % GROUP == 0) return;
    convert(job, dst + last * job->rule->dst_size, src + last * job->rule->src_size, 1);
}

int64_t cast_run(const cast_job *job, char *dst, const char *src, int64_t count) {
    const dlb_cast_rule *rule = job->rule;
    for (int64_t at = 0, some; at < count; at += some) {
        some = count - at < TURN + GROUP ? count - at : TURN;
        const char *values = src + at * rule->src_size;
        const int64_t misfit = cast_check_run(job, values, some);
        if (misfit != DLB_ALL_FIT) return at + misfit;
        if (dst != NULL) cast_convert_run(job, dst + at * rule->dst_size, values, some);
    }
    return DLB_ALL_FIT;
}
