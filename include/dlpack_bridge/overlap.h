/* Whether two indices of a layout name one element.
 *
 * They do exactly when their difference d solves
 *
 *     d[0] * s[0] + ... + d[k] * s[k] = 0,    |d[i]| < extent[i],    d not all zero.
 *
 * Signs of strides do not matter, so s holds their magnitudes, ascending. Axes below i can cancel
 * at most reach[i] = sum over j < i of (extent[j] - 1) * s[j], and only multiples of their gcd.
 * The search takes each axis in turn as the highest with d > 0 and works down, trying only the d
 * that leave something the lower axes could cancel. Where s[i] > reach[i], as in every slice or
 * permutation of a dense tensor, there is no such d and nothing is searched. The general problem
 * is NP-complete, hence the budget.
 *
 * No sum overflows: each is bounded by the layout's validated span. */
#ifndef DLPACK_BRIDGE_OVERLAP_H
#define DLPACK_BRIDGE_OVERLAP_H

#include "layout.h"

#define DLB_OVERLAP_BUDGET (1 << 20)

typedef enum {
    DLB_OVERLAP_NONE = 0,
    DLB_OVERLAP_FOUND,
    DLB_OVERLAP_UNDECIDED, /* the budget ran out */
} dlb_overlap;

typedef struct {
    int64_t first, last, stride; /* the range of d, and s */
    int64_t least, reach, gcd;   /* of the sums of the axes below */
    int32_t axis;
} dlb_term_;

typedef struct {
    dlb_term_ terms[2 * DLB_MAX_NDIM + 1]; /* alias.h has two layouts, and their slack */
    int64_t budget;
    uint64_t axes;
} dlb_search_;

static inline int64_t dlb_gcd_(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static inline int64_t dlb_floor_divide_(int64_t a, int64_t positive) {
    return a / positive - (a % positive < 0);
}

/* Whether terms 0..at can cancel `sum`. With sum 0, term `at` must take a positive step. */
static inline bool dlb_cancels_(dlb_search_ *search, int32_t at, int64_t sum) {
    const dlb_term_ *term = &search->terms[at];
    int64_t d = -dlb_floor_divide_(term->reach + sum, term->stride);
    int64_t last = dlb_floor_divide_(-term->least - sum, term->stride);
    int64_t period = at ? term->gcd / dlb_gcd_(term->gcd, term->stride) : 1;
    if (last > term->last) last = term->last;
    if (d < term->first) d = term->first;
    if (sum == 0) d = period;
    while (d <= last && --search->budget >= 0) {
        int64_t rest = sum + d * term->stride;
        bool divisible = at == 0 || rest % term->gcd == 0;
        if (rest == 0 || (at > 0 && divisible && dlb_cancels_(search, at - 1, rest))) {
            if (d != 0) search->axes |= (uint64_t)1 << term->axis;
            return true;
        }
        if (dlb_add_overflows_(d, divisible ? period : 1, &d)) break;
    }
    return false;
}

/* If `axes` is not NULL it receives a bit for each axis that takes part in the overlap found. */
static inline dlb_overlap dlb_find_overlap(dlb_layout layout, uint64_t *axes) {
    dlb_search_ search;
    int32_t dim_order[DLB_MAX_NDIM], count = 0;
    int64_t reach = 0, gcd = 0;
    bool found = false;
    search.budget = DLB_OVERLAP_BUDGET;
    search.axes = 0;
    if (axes) *axes = 0;
    if (dlb_is_empty(layout) || dlb_matches_dim_order(layout, NULL)) return DLB_OVERLAP_NONE;
    dlb_sort_axes_(layout, dim_order);
    for (int32_t at = layout.ndim - 1; at >= 0 && !found && search.budget >= 0; at--) {
        int32_t axis = dim_order[at];
        dlb_term_ *term = &search.terms[count];
        if (layout.shape[axis] == 1) continue;
        term->last = layout.shape[axis] - 1;
        term->first = -term->last;
        term->stride = (int64_t)dlb_magnitude_(layout.strides[axis]);
        term->least = -reach;
        term->reach = reach;
        term->gcd = gcd;
        term->axis = axis;
        if (term->stride == 0) {
            search.axes = (uint64_t)1 << axis;
            found = true;
        } else if (term->stride <= reach) {
            found = dlb_cancels_(&search, count, 0);
        }
        reach += term->last * term->stride;
        gcd = dlb_gcd_(term->stride, gcd);
        count++;
    }
    if (axes) *axes = search.axes;
    if (found) return DLB_OVERLAP_FOUND;
    return search.budget < 0 ? DLB_OVERLAP_UNDECIDED : DLB_OVERLAP_NONE;
}

/* True only when proven. */
static inline bool dlb_is_non_overlapping(dlb_layout layout) {
    return dlb_find_overlap(layout, NULL) == DLB_OVERLAP_NONE;
}

#endif
