/* The validator. Everything else in these headers expects a tensor that has passed it. */
#ifndef DLPACK_BRIDGE_VALIDATE_H
#define DLPACK_BRIDGE_VALIDATE_H

#include "device.h"
#include "dtype.h"

#define DLB_KNOWN_FLAGS                                                         \
    ((uint64_t)(DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED | \
                DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED))

#define DLB_INVALID_(error, ...) DLB_FAIL_(error, DLB_INVALID_TENSOR, __VA_ARGS__)

typedef struct {
    int64_t size;      /* elements */
    int64_t nbytes;    /* that `size` elements occupy */
    int64_t low, high; /* all elements lie in bytes [low, high), counted from the first */
} dlb_extent;

/* The part of dlb_validate that makes `shape` safe to read. */
static inline dlb_status dlb_validate_rank(const DLTensor *tensor, dlb_error *error) {
    if (tensor->ndim < 0 || tensor->ndim > DLB_MAX_NDIM) {
        return DLB_INVALID_(error, "ndim is %d; it must be 0 to %d", (int)tensor->ndim,
                            DLB_MAX_NDIM);
    }
    if (tensor->ndim > 0 && !tensor->shape) {
        return DLB_INVALID_(error, "shape is NULL, but ndim is %d", (int)tensor->ndim);
    }
    return DLB_OK;
}

/* Rounds up. `count` is not negative. */
static inline bool dlb_bytes_overflow_(int64_t count, int64_t element_bits, int64_t *bytes) {
    int64_t bits;
    if ((element_bits & 7) == 0) return dlb_multiply_overflows_(count, element_bits >> 3, bytes);
    if (dlb_multiply_overflows_(count, element_bits, &bits)) return true;
    *bytes = bits / 8 + (bits % 8 != 0);
    return false;
}

/* Extents of 0 count as 1 for overflow, so that contiguous strides exist for every valid shape. */
static inline dlb_status dlb_measure_shape_(int32_t ndim, const int64_t *shape,
                                            int64_t element_bits, dlb_extent *extent,
                                            dlb_error *error) {
    int64_t size = 1, nbytes;
    bool empty = false;
    for (int32_t axis = 0; axis < ndim; axis++) {
        if (shape[axis] > 0) {
            if (dlb_multiply_overflows_(size, shape[axis], &size)) {
                return DLB_INVALID_(error, "shape[%d] is %lld, which overflows the element count",
                                    (int)axis, (long long)shape[axis]);
            }
        } else if (shape[axis] == 0) {
            empty = true;
        } else {
            return DLB_INVALID_(error, "shape[%d] is %lld; an extent cannot be negative", (int)axis,
                                (long long)shape[axis]);
        }
    }
    if (dlb_bytes_overflow_(size, element_bits, &nbytes)) {
        return DLB_INVALID_(error, "shape has %lld elements of %lld bits, which overflows nbytes",
                            (long long)size, (long long)element_bits);
    }
    extent->size = empty ? 0 : size;
    extent->nbytes = extent->high = empty ? 0 : nbytes;
    extent->low = 0;
    return DLB_OK;
}

static inline dlb_status dlb_measure_strides_(int32_t ndim, const int64_t *shape,
                                              const int64_t *strides, int64_t element_bits,
                                              dlb_extent *extent, dlb_error *error) {
    int64_t span = 1, behind = 0, low, high, total;
    int32_t widest = 0;
    for (int32_t axis = 0; axis < ndim; axis++) {
        /* Signed by the stride, so that INT64_MIN is never negated. */
        int64_t steps = strides[axis] < 0 ? 1 - shape[axis] : shape[axis] - 1, reach;
        if (dlb_multiply_overflows_(steps, strides[axis], &reach) ||
            dlb_add_overflows_(span, reach, &span)) {
            return DLB_INVALID_(error, "strides[%d] is %lld, which overflows over %lld elements",
                                (int)axis, (long long)strides[axis], (long long)shape[axis]);
        }
        if (strides[axis] < 0) behind += reach;
    }
    if (!dlb_bytes_overflow_(behind, element_bits, &low) &&
        !dlb_bytes_overflow_(span - behind, element_bits, &high) &&
        !dlb_add_overflows_(low, high, &total)) {
        extent->low = -low;
        extent->high = high;
        return DLB_OK;
    }
    for (int32_t axis = 1; axis < ndim; axis++) {
        if (dlb_magnitude_(strides[axis]) * (uint64_t)(shape[axis] - 1) >
            dlb_magnitude_(strides[widest]) * (uint64_t)(shape[widest] - 1)) {
            widest = axis;
        }
    }
    return DLB_INVALID_(error, "strides[%d] is %lld, which overflows as bytes over %lld elements",
                        (int)widest, (long long)strides[widest], (long long)shape[widest]);
}

static inline dlb_status dlb_validate_address_(const DLTensor *tensor, const dlb_extent *extent,
                                               dlb_error *error) {
    /* A handle's offsets start at 0, whatever its value. */
    bool opaque = dlb_memory_of(tensor->device) == DLB_MEMORY_OPAQUE;
    uint64_t base = opaque ? 0 : (uintptr_t)tensor->data;
    uint64_t limit = opaque ? (uint64_t)INT64_MAX : (uint64_t)UINTPTR_MAX;
    uint64_t first = base + tensor->byte_offset;
    if (!tensor->data && extent->size > 0) {
        return DLB_INVALID_(error, "data is NULL, but there are %lld elements",
                            (long long)extent->size);
    }
    /* No allocation is so large that a signed offset cannot reach its end. */
    if (tensor->byte_offset > limit - base ||
        tensor->byte_offset > (uint64_t)(INT64_MAX - extent->high)) {
        return DLB_INVALID_(error, "byte_offset is %llu, which wraps the address space",
                            (unsigned long long)tensor->byte_offset);
    }
    if ((uint64_t)-extent->low > first || (uint64_t)extent->high > limit - first) {
        return DLB_INVALID_(error,
                            "strides reach bytes %lld to %lld from data %p with byte_offset %llu, "
                            "outside the address space",
                            (long long)extent->low, (long long)extent->high, tensor->data,
                            (unsigned long long)tensor->byte_offset);
    }
    return DLB_OK;
}

/* Checks every field and, if `extent` is not NULL, measures the tensor. `flags` are those of the
 * managed tensor, or 0. No element is read. */
static inline dlb_status dlb_validate(const DLTensor *tensor, uint64_t flags, dlb_extent *extent,
                                      dlb_error *error) {
    dlb_extent unwanted;
    dlb_status status;
    int64_t bits;
    if (!tensor) return DLB_INVALID_(error, "the tensor is NULL");
    if (!extent) extent = &unwanted;
    if ((status = dlb_validate_rank(tensor, error))) return status;
    if (flags & ~DLB_KNOWN_FLAGS) {
        return DLB_INVALID_(error, "flags is %llu, and DLPack 1.4 does not define bits 0x%llx",
                            (unsigned long long)flags,
                            (unsigned long long)(flags & ~DLB_KNOWN_FLAGS));
    }
    if (!dlb_dtype_is_valid(tensor->dtype)) {
        return DLB_INVALID_(error, "dtype is (code %d, bits %d, lanes %d), which is no known type",
                            tensor->dtype.code, tensor->dtype.bits, tensor->dtype.lanes);
    }
    if (dlb_memory_of(tensor->device) == DLB_MEMORY_UNKNOWN) {
        return DLB_INVALID_(error, "device type is %d, which DLPack 1.4 does not define",
                            (int)tensor->device.device_type);
    }
    if (tensor->device.device_id < 0) {
        return DLB_INVALID_(error, "device id is %d; it cannot be negative",
                            (int)tensor->device.device_id);
    }
    bits = dlb_element_bits(tensor->dtype, flags);
    if ((status = dlb_measure_shape_(tensor->ndim, tensor->shape, bits, extent, error))) {
        return status;
    }
    if (tensor->strides && extent->size > 0) {
        status =
            dlb_measure_strides_(tensor->ndim, tensor->shape, tensor->strides, bits, extent, error);
        if (status) return status;
    }
    return dlb_validate_address_(tensor, extent, error);
}

/* After another major version, no field but the deleter may be used. */
static inline dlb_status dlb_validate_version(DLPackVersion version, dlb_error *error) {
    if (version.major == 1) return DLB_OK;
    return DLB_INVALID_(error, "version is %u.%u; only major version 1 can be read",
                        (unsigned)version.major, (unsigned)version.minor);
}

static inline dlb_status dlb_validate_managed(const DLManagedTensorVersioned *managed,
                                              dlb_extent *extent, dlb_error *error) {
    dlb_status status;
    if (!managed) return DLB_INVALID_(error, "the managed tensor is NULL");
    if ((status = dlb_validate_version(managed->version, error))) return status;
    return dlb_validate(&managed->dl_tensor, managed->flags, extent, error);
}

/* The first element of a tensor that is not opaque. */
static inline void *dlb_first_element(const DLTensor *tensor) {
    return tensor->data ? (void *)((uintptr_t)tensor->data + (uintptr_t)tensor->byte_offset) : NULL;
}

#endif
