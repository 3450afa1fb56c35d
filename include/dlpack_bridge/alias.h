/* Whether two tensors share memory.
 *
 * Count a's elements up from its lowest and b's down from its highest. They share a byte (a bit, if
 * either is packed) exactly when steps along the axes of both, each from 0 to its extent - 1, add
 * up to the distance between those two ends, less at most the width of the two elements. That is
 * the equation of overlap.h with steps that are never negative, and the same search solves it. */
#ifndef DLPACK_BRIDGE_ALIAS_H
#define DLPACK_BRIDGE_ALIAS_H

#include "overlap.h"
#include "validate.h"

/* Whether equal offsets from their `data` are one place. Two handles are taken to be apart. */
static inline bool dlb_in_one_space_(const DLTensor *a, const DLTensor *b) {
    dlb_memory_kind first = dlb_memory_of(a->device), second = dlb_memory_of(b->device);
    bool one_device = a->device.device_type == b->device.device_type &&
                      a->device.device_id == b->device.device_id;
    if (first == DLB_MEMORY_OPAQUE || second == DLB_MEMORY_OPAQUE) {
        return one_device && a->data == b->data;
    }
    return one_device || (first == DLB_MEMORY_HOST && second == DLB_MEMORY_HOST) ||
           a->device.device_type == kDLCUDAManaged || b->device.device_type == kDLCUDAManaged;
}

static inline uint64_t dlb_position_(const DLTensor *tensor) {
    bool opaque = dlb_memory_of(tensor->device) == DLB_MEMORY_OPAQUE;
    return (opaque ? 0 : (uint64_t)(uintptr_t)tensor->data) + tensor->byte_offset;
}

/* Whether the bytes from each one's lowest to its highest meet, were they in one space. */
static inline bool dlb_spans_meet_(const DLTensor *a, const dlb_extent *a_extent, const DLTensor *b,
                                   const dlb_extent *b_extent) {
    uint64_t from = dlb_position_(a), to = dlb_position_(b);
    return a_extent->size && b_extent->size &&
           from + (uint64_t)a_extent->low < to + (uint64_t)b_extent->high &&
           to + (uint64_t)b_extent->low < from + (uint64_t)a_extent->high;
}

/* Keeps the terms in ascending order of stride. */
static inline void dlb_insert_term_(dlb_term_ *terms, int32_t *count, int64_t stride,
                                    int64_t last) {
    int32_t at = (*count)++;
    for (; at > 0 && terms[at - 1].stride > stride; at--) terms[at] = terms[at - 1];
    terms[at].stride = stride;
    terms[at].last = last;
}

/* Adds a term for each axis that moves, in units of which an element has `width`. Returns how far
 * the axes reach whose strides have the given sign. */
static inline int64_t dlb_add_axes_(dlb_layout layout, int64_t width, bool negative,
                                    dlb_term_ *terms, int32_t *count) {
    int64_t reach = 0;
    for (int32_t axis = 0; axis < layout.ndim; axis++) {
        int64_t stride, last = layout.shape[axis] - 1;
        if (last == 0 || layout.strides[axis] == 0) continue;
        stride = (int64_t)dlb_magnitude_(layout.strides[axis]) * width;
        dlb_insert_term_(terms, count, stride, last);
        if ((layout.strides[axis] < 0) == negative) reach += stride * last;
    }
    return reach;
}

/* Whether the terms can add up to between `distance - slack` and `distance`. */
static inline dlb_overlap dlb_find_sum_(dlb_search_ *search, int32_t count, int64_t distance,
                                        int64_t slack) {
    dlb_term_ *terms = search->terms;
    int64_t gcd = 0, reach = 0;
    int32_t kept = 0;
    if (distance <= slack) return DLB_OVERLAP_FOUND;
    if (count == 0) return DLB_OVERLAP_NONE;
    /* Only multiples of the gcd are reached, and most often that leaves no slack. */
    for (int32_t at = 0; at < count; at++) gcd = dlb_gcd_(terms[at].stride, gcd);
    if (distance % gcd > slack) return DLB_OVERLAP_NONE;
    for (int32_t at = 0; at < count; at++) terms[at].stride /= gcd;
    if ((slack = (slack - distance % gcd) / gcd)) dlb_insert_term_(terms, &count, 1, slack);
    distance /= gcd;
    gcd = 0;
    for (int32_t at = 0; at < count; at++) {
        int64_t stride = terms[at].stride, last = terms[at].last;
        dlb_term_ *term = &terms[kept ? kept - 1 : 0];
        if (kept && stride % term->stride == 0 && stride / term->stride - 1 <= term->last) {
            term->last += stride / term->stride * last; /* together they leave no gap */
        } else {
            dlb_term_ next = {0, last, stride, 0, reach, gcd, 0};
            terms[kept++] = next;
            gcd = dlb_gcd_(stride, gcd);
        }
        reach += stride * last;
    }
    search->budget = DLB_OVERLAP_BUDGET;
    search->axes = 0;
    if (dlb_cancels_(search, kept - 1, -distance)) return DLB_OVERLAP_FOUND;
    return search->budget < 0 ? DLB_OVERLAP_UNDECIDED : DLB_OVERLAP_NONE;
}

/* Whether any bit belongs to an element of each of two validated tensors. */
static inline dlb_overlap dlb_find_shared(const DLTensor *a, uint64_t a_flags, const DLTensor *b,
                                          uint64_t b_flags) {
    dlb_search_ search;
    dlb_extent a_extent, b_extent;
    int64_t scratch[DLB_MAX_NDIM], total, distance;
    int64_t a_bits = dlb_element_bits(a->dtype, a_flags);
    int64_t b_bits = dlb_element_bits(b->dtype, b_flags);
    int64_t unit = (a_bits | b_bits) & 7 ? 1 : 8;
    uint64_t from = dlb_position_(a), to = dlb_position_(b);
    int32_t count = 0;
    if (!dlb_in_one_space_(a, b) || dlb_validate(a, a_flags, &a_extent, NULL) ||
        dlb_validate(b, b_flags, &b_extent, NULL) || !dlb_spans_meet_(a, &a_extent, b, &b_extent)) {
        return DLB_OVERLAP_NONE;
    }
    /* Every sum below lies within twice the two spans. No real memory is too large for that. */
    if (dlb_add_overflows_(a_extent.high - a_extent.low, b_extent.high - b_extent.low, &total) ||
        total > INT64_MAX / 16) {
        return DLB_OVERLAP_UNDECIDED;
    }
    distance = (to >= from ? (int64_t)(to - from) : -(int64_t)(from - to)) * (8 / unit);
    distance += dlb_add_axes_(dlb_layout_of(a, scratch), a_bits / unit, true, search.terms, &count);
    distance +=
        dlb_add_axes_(dlb_layout_of(b, scratch), b_bits / unit, false, search.terms, &count);
    distance += b_bits / unit - 1;
    if (distance < 0) return DLB_OVERLAP_NONE;
    return dlb_find_sum_(&search, count, distance, (a_bits + b_bits) / unit - 2);
}

/* Whether each index names the same element in both, as when a kernel works in place. */
static inline bool dlb_is_same_view(const DLTensor *a, uint64_t a_flags, const DLTensor *b,
                                    uint64_t b_flags) {
    int64_t a_scratch[DLB_MAX_NDIM], b_scratch[DLB_MAX_NDIM];
    dlb_layout first = dlb_layout_of(a, a_scratch), second = dlb_layout_of(b, b_scratch);
    bool same = dlb_in_one_space_(a, b) && dlb_position_(a) == dlb_position_(b) &&
                dlb_dtype_equal(a->dtype, b->dtype) && a->ndim == b->ndim &&
                dlb_element_bits(a->dtype, a_flags) == dlb_element_bits(b->dtype, b_flags);
    for (int32_t axis = 0; same && axis < first.ndim; axis++) {
        same = first.shape[axis] == second.shape[axis] &&
               (first.shape[axis] <= 1 || first.strides[axis] == second.strides[axis]);
    }
    return same;
}

/* Whether `written` may be written while `other` is in use: they are apart, or the same view. */
static inline bool dlb_is_exclusive(const DLTensor *written, uint64_t written_flags,
                                    const DLTensor *other, uint64_t other_flags) {
    return dlb_find_shared(written, written_flags, other, other_flags) == DLB_OVERLAP_NONE ||
           dlb_is_same_view(written, written_flags, other, other_flags);
}

#endif
