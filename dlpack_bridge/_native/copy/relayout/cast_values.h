// The conversions of one value that C lacks, or that processors have no vector instruction for.
//
// Rounding twice can miss the nearest value: the first step may land on a midpoint of the second.
// So a first step rounds *to odd*: it drops digits, and sets the last one that it keeps if any of
// those was set. That never lands on a midpoint if it keeps two digits more than the second step.
#ifndef DLB_RELAYOUT_CAST_VALUES_H
#define DLB_RELAYOUT_CAST_VALUES_H

#include "engine.h"

typedef uint8_t value_BOOL, value_U8, bits_BOOL, bits_I8, bits_U8;
typedef uint16_t value_U16, value_F16, value_BF16, bits_I16, bits_U16, bits_F16, bits_BF16;
typedef uint32_t value_U32, bits_I32, bits_U32, bits_F32;
typedef uint64_t value_U64, bits_I64, bits_U64, bits_F64;
typedef int8_t value_I8;
typedef int16_t value_I16;
typedef int32_t value_I32;
typedef int64_t value_I64;
typedef float value_F32, value_F32_ODD;
typedef double value_F64;

#define SIGN_BIT ((uint64_t)1 << 63)

#define DEFINE_BIT_CAST(name, to, from) \
    ALWAYS_INLINE to name(from x) {     \
        to y;                           \
        memcpy(&y, &x, sizeof y);       \
        return y;                       \
    }
DEFINE_BIT_CAST(float_from_bits, float, uint32_t)
DEFINE_BIT_CAST(bits_of_float, uint32_t, float)
DEFINE_BIT_CAST(double_from_bits, double, uint64_t)
DEFINE_BIT_CAST(bits_of_double, uint64_t, double)

// GCC would not vectorise a conditional expression that has arithmetic on floats in one arm.
ALWAYS_INLINE uint32_t either(bool condition, uint32_t yes, uint32_t no) {
    const uint32_t mask = 0 - (uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

// `dropped` has the lowest bits set, or none.
ALWAYS_INLINE uint64_t rounded_to_odd(uint64_t bits, uint64_t dropped) {
    return (bits | ((bits & dropped) + dropped)) & ~dropped;
}

// Keeps 13 digits, two more than float16 has. With so few, even a subnormal float32 holds them all,
// down to where bfloat16 has only zero.
ALWAYS_INLINE float odd_float(double x) {
    return (float)double_from_bits(rounded_to_odd(bits_of_double(x), ((uint64_t)1 << 40) - 1));
}

// `sign` is SIGN_BIT for a signed integer, and else 0. Each half becomes the low digits of a large
// power of two, which is then subtracted exactly. Only the sum is rounded.
ALWAYS_INLINE double double_of(uint64_t x, uint64_t sign) {
    const double high = double_from_bits(bits_of_double(0x1p84) | (x ^ sign) >> 32);
    const double low = double_from_bits(bits_of_double(0x1p52) | (x & UINT32_MAX));
    const double exact = high - (0x1p84 + 0x1p52 + (double)sign);
    return exact + low;
}

// An integer that may have more than 53 digits drops its last 11.
ALWAYS_INLINE double odd_double(uint64_t x, uint64_t sign) {
    const uint64_t excess = (x + (sign >> 11)) >> 53;
    return double_of(rounded_to_odd(x, (0 - excess) >> 53), sign);
}

// To the nearest, with ties to even. The carry of a float's digits goes into its exponent.
ALWAYS_INLINE uint32_t without_digits(uint32_t bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

ALWAYS_INLINE uint32_t bfloat_of(float x) {
    const uint32_t bits = bits_of_float(x), nan = (bits & 0x80000000) | 0x7fc00000;
    return without_digits(x != x ? nan : bits, 16);
}

// The two below give what F16C and NEON give, which make a NaN quiet and keep its leading digits.
enum { HALF_BIAS = (127 - 15) << 23, FLOAT_INFINITY = 0x7f800000, HALF_INFINITY = 0x7c00 };

ALWAYS_INLINE float float_of_half(uint32_t half) {
    const int32_t size = (int32_t)(half & 0x7fff);
    uint32_t bits = ((uint32_t)size << 13) + HALF_BIAS;
    bits = either(size < 0x400, bits_of_float((float)size * 0x1p-24f), bits);
    bits |= either(size >= HALF_INFINITY, FLOAT_INFINITY, 0);
    bits |= either(size > HALF_INFINITY, 1 << 22, 0);
    return float_from_bits(bits | (half & 0x8000) << 16);
}

ALWAYS_INLINE uint32_t half_of(float x) {
    const uint32_t size = bits_of_float(x) & 0x7fffffff;
    // The last digit of 0.5 is worth the least float16, so the sum rounds as a subnormal one does.
    const uint32_t subnormal = bits_of_float(float_from_bits(size) + 0.5f) - bits_of_float(0.5f);
    uint32_t half = without_digits(size - HALF_BIAS, 13);
    half = either((int32_t)size < HALF_BIAS + (1 << 23), subnormal, half);
    half = either((int32_t)size >= FLOAT_INFINITY, size >> 13 & 0x7fff, half);
    half |= either((int32_t)size > FLOAT_INFINITY, 1 << 9, 0);
    return half | (bits_of_float(x) >> 16 & 0x8000);
}

#endif
