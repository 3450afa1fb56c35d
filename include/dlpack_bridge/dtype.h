/* The element types that DLPack defines. */
#ifndef DLPACK_BRIDGE_DTYPE_H
#define DLPACK_BRIDGE_DTYPE_H

#include "base.h"

#define DLB_DTYPE_CODES 19
#define DLB_DTYPE_NAME_SIZE 40
#define DLB_BCOMPLEX_ 18 /* an older dlpack.h has no name for it */

/* A code has one width, or every power of two in a range; then the width completes its name. */
typedef struct {
    const char *name;
    uint8_t min_bits, max_bits;
} dlb_dtype_family;

/* NULL for an unknown code. */
static inline const dlb_dtype_family *dlb_dtype_family_of(unsigned code) {
    static const dlb_dtype_family families[DLB_DTYPE_CODES] = {
        {"int", 1, 64},           {"uint", 1, 64},
        {"float", 16, 64},        {"opaque", 8, 64},
        {"bfloat16", 16, 16},     {"complex", 32, 128},
        {"bool", 8, 8},           {"float8_e3m4", 8, 8},
        {"float8_e4m3", 8, 8},    {"float8_e4m3b11fnuz", 8, 8},
        {"float8_e4m3fn", 8, 8},  {"float8_e4m3fnuz", 8, 8},
        {"float8_e5m2", 8, 8},    {"float8_e5m2fnuz", 8, 8},
        {"float8_e8m0fnu", 8, 8}, {"float6_e2m3fn", 6, 6},
        {"float6_e3m2fn", 6, 6},  {"float4_e2m1fn", 4, 4},
        {"bcomplex32", 32, 32},
    };
    return code < DLB_DTYPE_CODES ? &families[code] : NULL;
}

static inline bool dlb_dtype_is_valid(DLDataType dtype) {
    const dlb_dtype_family *family = dlb_dtype_family_of(dtype.code);
    return family && dtype.lanes > 0 && dtype.bits >= family->min_bits &&
           dtype.bits <= family->max_bits &&
           (dtype.bits == family->min_bits || (dtype.bits & (dtype.bits - 1)) == 0);
}

static inline bool dlb_dtype_equal(DLDataType a, DLDataType b) {
    return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

/* Whether a managed tensor's `flags` round each element up to whole bytes. */
static inline bool dlb_dtype_is_padded(DLDataType dtype, uint64_t flags) {
    return dtype.bits < 8 && (flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED);
}

/* The bits that one element occupies. Packed types share bytes, lowest bits first. */
static inline int64_t dlb_element_bits(DLDataType dtype, uint64_t flags) {
    int64_t bits = (int64_t)dtype.bits * dtype.lanes;
    return dlb_dtype_is_padded(dtype, flags) ? (bits + 7) / 8 * 8 : bits;
}

/* What a typed pointer to it assumes, in bytes: the size of a lane, or of a complex one's parts. */
static inline uint64_t dlb_natural_alignment(DLDataType dtype) {
    bool is_complex = dtype.code == kDLComplex || dtype.code == DLB_BCOMPLEX_;
    return dtype.bits < 8 ? 1u : dtype.bits / (is_complex ? 16u : 8u);
}

/* Writes "float32", "float32x4" or "float4_e2m1fn_x2" into `name`, and returns it. */
static inline const char *dlb_dtype_name(DLDataType dtype, char name[DLB_DTYPE_NAME_SIZE]) {
    const dlb_dtype_family *family = dlb_dtype_family_of(dtype.code);
    int length;
    if (!dlb_dtype_is_valid(dtype)) {
        snprintf(name, DLB_DTYPE_NAME_SIZE, "(code %d, bits %d, lanes %d)", dtype.code, dtype.bits,
                 dtype.lanes);
        return name;
    }
    length = family->min_bits == family->max_bits
                 ? snprintf(name, DLB_DTYPE_NAME_SIZE, "%s", family->name)
                 : snprintf(name, DLB_DTYPE_NAME_SIZE, "%s%d", family->name, dtype.bits);
    if (dtype.lanes > 1) {
        snprintf(name + length, (size_t)(DLB_DTYPE_NAME_SIZE - length), "%sx%d",
                 name[length - 1] <= '9' ? "" : "_", dtype.lanes);
    }
    return name;
}

#endif
