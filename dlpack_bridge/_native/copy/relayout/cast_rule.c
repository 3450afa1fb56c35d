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

// A float passes if its magnitude is at most `high`. An integer passes within the widest range that
// fits and holds a power of two of values, from zero or centred on it.
static void set_screen(dlb_cast_rule *rule, dlb_number from) {
    const uint64_t top = (uint64_t)1 << (8 * rule->src_size - 1), all = top | (top - 1);
    const uint64_t high = rule->limits.high, below_zero = (0 - rule->limits.low) & all;
    if (from >= DLB_F16) {
        rule->addend = top - 1 - high;
        rule->suspect = top;
        return;
    }
    uint64_t most = top - 1;
    while (most > high) most /= 2;
    rule->addend = below_zero > most ? most + 1 : 0;
    rule->suspect = all & ~(most + rule->addend);
}

dlb_cast_rule dlb_make_cast_rule(dlb_number from, dlb_number to, const dlb_limits *limits) {
    int step = to;
    if (conversion_between(from, to) == NO_CONVERSION) {
        step = conversions[from][DLB_F32_ODD] == NO_CONVERSION ? DLB_F32 : DLB_F32_ODD;
    }
    dlb_cast_rule rule = {.src_size = (uint8_t)size_of(from),
                          .dst_size = (uint8_t)size_of(to),
                          .check = check_for(from, limits),
                          .first = conversion_between(from, step)};
    if (step != (int)to) rule.second = conversion_between(DLB_F32, to);
    if (limits != NULL) {
        rule.limits = *limits;
        if (SCREENS(from, step)) set_screen(&rule, from);
    }
    return rule;
}
