/* What a callee needs of a tensor, and whether a tensor gives it. */
#ifndef DLPACK_BRIDGE_CONTRACT_H
#define DLPACK_BRIDGE_CONTRACT_H

#include "overlap.h"
#include "validate.h"

#define DLB_ANY (-1)                   /* an extent, or a device id */
#define DLB_ANY_STRIDE (INT64_MIN + 1) /* -1 is a stride like any other */
#define DLB_ELLIPSIS INT64_MIN         /* in a shape or in strides, once: any number of any */

typedef struct {
    DLDataType dtype;
    bool padded; /* with a sub-byte dtype: one element to a byte */
} dlb_element_type;

/* A field left zero asks for nothing. */
typedef struct {
    dlb_order order;
    int32_t ndim;             /* the length of the three arrays below; checked if any is given */
    const int64_t *shape;     /* extents, DLB_ANY and DLB_ELLIPSIS */
    const int32_t *dim_order; /* a permutation of the axes */
    const int64_t *strides;   /* or DLB_ANY_STRIDE, DLB_ELLIPSIS; ignored where the extent is 1 */
    DLDataType dtype;
    bool padded;     /* with a sub-byte dtype: one element to a byte */
    DLDevice device; /* a device_id of DLB_ANY allows any */
    uint64_t align;  /* of the first element, in bytes: a power of two */
    bool writable;   /* not read-only, and not overlapping */
    bool naturally_aligned;
    int32_t dtype_count;
    const dlb_element_type *dtypes; /* any one of these, in the place of `dtype` and `padded` */
} dlb_contract;

/* In the order they are checked: those that no copy could mend come first. */
typedef enum {
    DLB_BREACH_NONE = 0,
    DLB_BREACH_DTYPE,
    DLB_BREACH_DEVICE,
    DLB_BREACH_RANK,
    DLB_BREACH_SHAPE,
    DLB_BREACH_READ_ONLY,
    DLB_BREACH_OVERLAP,
    DLB_BREACH_STRIDES,
    DLB_BREACH_ALIGNMENT,
    DLB_BREACH_NATURAL_ALIGNMENT,
} dlb_breach;

/* Where a contract's shape or strides have their ellipsis, or -1. */
static inline int32_t dlb_ellipsis_in_(const dlb_contract *contract, const int64_t *pattern) {
    for (int32_t at = 0; at < contract->ndim; at++) {
        if (pattern[at] == DLB_ELLIPSIS) return at;
    }
    return -1;
}

/* Whether its rank is only the least, which is one less than its `ndim`. */
static inline bool dlb_rank_is_open_(const dlb_contract *contract) {
    return !contract->dim_order &&
           (!contract->shape || dlb_ellipsis_in_(contract, contract->shape) >= 0) &&
           (!contract->strides || dlb_ellipsis_in_(contract, contract->strides) >= 0);
}

static inline bool dlb_rank_complies(int32_t ndim, const dlb_contract *contract) {
    if (contract->order == DLB_ORDER_CHANNELS_LAST && !dlb_has_channels_(ndim)) return false;
    return !(contract->shape || contract->dim_order || contract->strides) ||
           ndim == contract->ndim || (ndim >= contract->ndim - 1 && dlb_rank_is_open_(contract));
}

/* A contract's shape or strides at a rank that complies, with `any` for the ellipsis. */
static inline const int64_t *dlb_spell_out_(const dlb_contract *contract, const int64_t *pattern,
                                            int32_t ndim, int64_t any,
                                            int64_t scratch[DLB_MAX_NDIM]) {
    int32_t ellipsis = dlb_ellipsis_in_(contract, pattern), extra = ndim - contract->ndim;
    if (ellipsis < 0) return pattern;
    for (int32_t axis = 0; axis < ndim; axis++) {
        scratch[axis] = axis < ellipsis           ? pattern[axis]
                        : axis > ellipsis + extra ? pattern[axis - extra]
                                                  : any;
    }
    return scratch;
}

static inline bool dlb_has_type_(const DLTensor *tensor, uint64_t flags, DLDataType dtype,
                                 bool padded) {
    return dlb_dtype_equal(tensor->dtype, dtype) && dlb_dtype_is_padded(dtype, flags) == padded;
}

static inline bool dlb_dtype_complies_(const DLTensor *tensor, uint64_t flags,
                                       const dlb_contract *contract) {
    for (int32_t at = 0; at < contract->dtype_count; at++) {
        const dlb_element_type *type = &contract->dtypes[at];
        if (dlb_has_type_(tensor, flags, type->dtype, type->padded)) return true;
    }
    if (!contract->dtype.bits) return contract->dtype_count == 0;
    return dlb_has_type_(tensor, flags, contract->dtype, contract->padded);
}

static inline bool dlb_shape_complies_(dlb_layout layout, const dlb_contract *contract) {
    int64_t scratch[DLB_MAX_NDIM];
    const int64_t *shape = dlb_spell_out_(contract, contract->shape, layout.ndim, DLB_ANY, scratch);
    for (int32_t axis = 0; axis < layout.ndim; axis++) {
        if (shape[axis] != DLB_ANY && shape[axis] != layout.shape[axis]) return false;
    }
    return true;
}

/* A handle has no address, so only its offset can be tested. An empty tensor is always aligned. */
static inline bool dlb_is_aligned(const DLTensor *tensor, uint64_t align) {
    dlb_layout layout = {tensor->ndim, tensor->shape, tensor->strides};
    uint64_t first = tensor->byte_offset;
    if (dlb_memory_of(tensor->device) != DLB_MEMORY_OPAQUE) first += (uintptr_t)tensor->data;
    return align == 0 || (first & (align - 1)) == 0 || dlb_is_empty(layout);
}

static inline bool dlb_strides_comply_(dlb_layout layout, const dlb_contract *contract) {
    int64_t scratch[DLB_MAX_NDIM];
    const int64_t *strides = contract->strides;
    if (strides) strides = dlb_spell_out_(contract, strides, layout.ndim, DLB_ANY_STRIDE, scratch);
    for (int32_t axis = 0; strides && axis < layout.ndim; axis++) {
        if (layout.shape[axis] > 1 && strides[axis] != DLB_ANY_STRIDE &&
            layout.strides[axis] != strides[axis]) {
            return dlb_is_empty(layout);
        }
    }
    return dlb_matches(layout, contract->order) &&
           (!contract->dim_order || dlb_matches_dim_order(layout, contract->dim_order));
}

/* The first term of `contract` that a validated tensor fails. */
static inline dlb_breach dlb_find_breach(const DLTensor *tensor, uint64_t flags,
                                         const dlb_contract *contract) {
    int64_t scratch[DLB_MAX_NDIM];
    dlb_layout layout = dlb_layout_of(tensor, scratch);
    DLDevice device = contract->device;
    if (!dlb_dtype_complies_(tensor, flags, contract)) return DLB_BREACH_DTYPE;
    if (device.device_type == kDLCPU) { /* pinned memory is host memory too */
        if (dlb_memory_of(tensor->device) != DLB_MEMORY_HOST) return DLB_BREACH_DEVICE;
    } else if (device.device_type &&
               (tensor->device.device_type != device.device_type ||
                (device.device_id != DLB_ANY && tensor->device.device_id != device.device_id))) {
        return DLB_BREACH_DEVICE;
    }
    if (!dlb_rank_complies(layout.ndim, contract)) return DLB_BREACH_RANK;
    if (contract->shape && !dlb_shape_complies_(layout, contract)) return DLB_BREACH_SHAPE;
    if (contract->writable) {
        if (flags & DLPACK_FLAG_BITMASK_READ_ONLY) return DLB_BREACH_READ_ONLY;
        if (!dlb_is_non_overlapping(layout)) return DLB_BREACH_OVERLAP;
    }
    if (!dlb_strides_comply_(layout, contract)) return DLB_BREACH_STRIDES;
    if (!dlb_is_aligned(tensor, contract->align)) return DLB_BREACH_ALIGNMENT;
    if (contract->naturally_aligned &&
        !dlb_is_aligned(tensor, dlb_natural_alignment(tensor->dtype))) {
        return DLB_BREACH_NATURAL_ALIGNMENT;
    }
    return DLB_BREACH_NONE;
}

#endif
