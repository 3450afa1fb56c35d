// Chooses the kernels that cast one type of number to another.
#include "cast.h"

#define PLACE_CONVERSION(from, to, result) [DLB_##from][DLB_##to] = CONVERT_##from##_TO_##to,
static const uint8_t conversions[DLB_NUMBER_COUNT][DLB_F32_ODD + 1] = {
    CONVERSIONS(PLACE_CONVERSION) HALF_CONVERSIONS(PLACE_CONVERSION)};

static int size_of(dlb_number number) {
    if (number == DLB_BOOL) return 1;
    if (number >= DLB_F16) return number == DLB_F64 ? 8 : number == DLB_F32 ? 4 : 2;
    return 1 << (number - DLB_I8) % 4;
}

static int without_sign(int number) {
    if (number == DLB_BOOL) return DLB_U8;
    return number >= DLB_I8 && number <= DLB_I64 ? number - DLB_I8 + DLB_U8 : number;
}

static uint8_t conversion_between(int from, int to) {
    if (conversions[from][to]) return conversions[from][to];
    if (conversions[from][without_sign(to)]) return conversions[from][without_sign(to)];
    return conversions[without_sign(from)][without_sign(to)];
}

// The checks of one kind are listed by rising size.
static uint8_t check_for(dlb_number from, const dlb_limits *limits) {
    if (limits == NULL) return NO_CHECK;
    const int size = size_of(from), above_16_bits = size == 8 ? 2 : size / 2 - 1;
    if (from < DLB_F16) return (uint8_t)(CHECK_integers_16 + above_16_bits);
    if (limits->only_bounds) return (uint8_t)(CHECK_two_floats_16 + above_16_bits);
    if (limits->infinity) return (uint8_t)(CHECK_unbounded_floats_16 + above_16_bits);
    return (uint8_t)(CHECK_bounded_floats_16 + above_16_bits);
}

dlb_cast_rule dlb_make_cast_rule(dlb_number from, dlb_number to, const dlb_limits *limits) {
    dlb_cast_rule rule = {.src_size = (uint8_t)size_of(from),
                          .dst_size = (uint8_t)size_of(to),
                          .check = check_for(from, limits),
                          .first = conversion_between(from, to)};
    if (limits != NULL) rule.limits = *limits;
    if (rule.first == NO_CONVERSION) {
        const bool may_round = conversions[from][DLB_F32_ODD] != NO_CONVERSION;
        rule.first = conversions[from][may_round ? DLB_F32_ODD : DLB_F32];
        rule.second = conversion_between(DLB_F32, to);
    }
    return rule;
}
