// Casts against arithmetic on integers alone, on every level that the machine has. The limits are
// found by a search with that same arithmetic, so the table of ranges is not repeated here.
#include <fenv.h>

#include "cast.h"
#include "strided.h"

enum { MAX_VALUES = 1 << 12, MAX_LEVELS = 3, POOL = 509 };

typedef struct {
    int size;
    bool is_signed;
    int digits;  // of a float, with the implied one; or 0
} format;

static const format formats[DLB_NUMBER_COUNT] = {
    [DLB_BOOL] = {1, false, 0}, [DLB_I8] = {1, true, 0},   [DLB_I16] = {2, true, 0},
    [DLB_I32] = {4, true, 0},   [DLB_I64] = {8, true, 0},  [DLB_U8] = {1, false, 0},
    [DLB_U16] = {2, false, 0},  [DLB_U32] = {4, false, 0}, [DLB_U64] = {8, false, 0},
    [DLB_F16] = {2, true, 11},  [DLB_BF16] = {2, true, 8}, [DLB_F32] = {4, true, 24},
    [DLB_F64] = {8, true, 53},
};

// A finite number is `whole` times two to the `exponent`.
typedef struct {
    enum { FINITE, INFINITE, NOT_A_NUMBER } kind;
    bool negative;
    uint64_t whole;
    int exponent;
} exact;

static uint64_t top_of(format form) {
    return (uint64_t)1 << (8 * form.size - 1);
}

static uint64_t all_of(format form) {
    return top_of(form) | (top_of(form) - 1);
}

static uint64_t infinity_of(format form) {
    return top_of(form) - ((uint64_t)1 << (form.digits - 1));
}

// Of the last digit of a subnormal number.
static int least_exponent(format form) {
    return 3 - (1 << (8 * form.size - form.digits - 1)) - form.digits;
}

static exact decode(dlb_number number, uint64_t bits) {
    const format form = formats[number];
    const bool negative = form.is_signed && (bits & top_of(form));
    if (number == DLB_BOOL) return (exact){FINITE, false, bits != 0, 0};
    if (!form.digits)
        return (exact){FINITE, negative, (negative ? 0 - bits : bits) & all_of(form), 0};
    const uint64_t size = bits & ~top_of(form), one = (uint64_t)1 << (form.digits - 1);
    if (size >= infinity_of(form)) {
        return (exact){size == infinity_of(form) ? INFINITE : NOT_A_NUMBER, negative, 0, 0};
    }
    if (size < one) return (exact){FINITE, negative, size, least_exponent(form)};
    return (exact){FINITE, negative, size % one + one,
                   least_exponent(form) + (int)(size / one) - 1};
}

static int length_of(uint64_t whole) {
    return whole == 0 ? 0 : 64 - __builtin_clzll(whole);
}

static bool encode_integer(dlb_number number, exact x, uint64_t *bits) {
    const format form = formats[number];
    if (x.kind != FINITE || length_of(x.whole) + x.exponent > 64) return false;
    const uint64_t whole = x.exponent >= 0    ? x.whole << x.exponent
                           : x.exponent > -64 ? x.whole >> -x.exponent
                                              : 0;
    *bits = (x.negative ? 0 - whole : whole) & all_of(form);
    if (number == DLB_BOOL) {
        return x.whole == 0 || (!x.negative && whole == 1 && __builtin_popcountll(x.whole) == 1);
    }
    if (!form.is_signed) return whole == 0 || (!x.negative && whole <= all_of(form));
    return whole < top_of(form) + x.negative;
}

// False if it does not fit. Any NaN has all its bits set.
static bool encode(dlb_number number, exact x, uint64_t *bits) {
    const format form = formats[number];
    if (!form.digits) return encode_integer(number, x, bits);
    *bits = x.negative ? top_of(form) : 0;
    if (x.kind != FINITE) *bits |= x.kind == INFINITE ? infinity_of(form) : all_of(form);
    if (x.whole == 0) return true;
    const int last =
        (int)larger(length_of(x.whole) + x.exponent - form.digits, least_exponent(form));
    const int dropped = last - x.exponent;
    if (dropped > length_of(x.whole)) return true;
    uint64_t kept = dropped > 0 ? x.whole >> dropped : x.whole << -dropped;
    if (dropped > 0) {
        const uint64_t rest = x.whole - (kept << dropped), half = (uint64_t)1 << (dropped - 1);
        kept += rest > half || (rest == half && kept % 2);
    }
    const uint64_t size = ((uint64_t)(last - least_exponent(form)) << (form.digits - 1)) + kept;
    *bits |= size;
    return size < infinity_of(form);
}

static bool cast_by_hand(dlb_number from, dlb_number to, uint64_t bits, uint64_t *result) {
    return encode(to, decode(from, bits), result);
}

// The bits of the value that fits and lies furthest from zero on one side.
static uint64_t furthest(dlb_number from, dlb_number to, bool negative) {
    const format form = formats[from];
    uint64_t most = form.digits      ? infinity_of(form) - 1
                    : form.is_signed ? top_of(form) - !negative
                    : negative       ? 0
                                     : all_of(form);
    for (uint64_t least = 0, result;;) {
        const uint64_t size = most - (most - least) / 2;
        const uint64_t bits = !negative     ? size
                              : form.digits ? size | top_of(form)
                                            : (0 - size) & all_of(form);
        if (least == most) return bits;
        if (cast_by_hand(from, to, bits, &result)) {
            least = size;
        } else {
            most = size - 1;
        }
    }
}

static uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state ^ *state >> 32;
}

// For each pair, values that fit with their results, and values that do not.
typedef struct {
    dlb_cast_rule rule;
    uint64_t fitting[POOL], results[POOL], misfits[POOL];
    int misfit_count;
} pair;

// Near a limit or an infinity; or any bits, often cut short on either side, which makes ties.
static uint64_t draw_value(format form, const dlb_limits *limits, uint64_t *state) {
    const uint64_t choice = next_random(state), near = choice / 8 % 5 - 2;
    const int high = (int)(choice >> 8 & 63) % (8 * form.size),
              low = (int)(choice >> 16 & 63) % (8 * form.size);
    const uint64_t sign = choice >> 24 & 1 ? top_of(form) : 0,
                   any = next_random(state) & all_of(form);
    if (choice % 8 == 0) return (sign ? limits->low : limits->high) + near;
    if (choice % 8 == 1 && form.digits) return (sign | infinity_of(form)) + near;
    if (choice % 8 < 4) return ((sign ? ~(any >> high) : any >> high) >> low << low) + near / 2 % 2;
    if (choice % 8 < 7 && form.digits) {
        const uint64_t exponents = (uint64_t)1 << (form.digits - 1);
        const uint64_t moved =
            limits->high - (choice >> 32) % (choice % 8 == 4 ? 300 : 48) * exponents;
        return ((sign | ((moved - moved % exponents) & ~top_of(form)) | any % exponents) >>
                low << low) +
               near;
    }
    return any;
}

static const pair *pair_of(dlb_number from, dlb_number to) {
    static pair pairs[DLB_NUMBER_COUNT][DLB_NUMBER_COUNT];
    pair *made = &pairs[from][to];
    if (made->rule.src_size != 0) return made;
    const format form = formats[from];
    dlb_limits limits = {furthest(from, to, true), furthest(from, to, false), 0, false};
    if (form.digits && formats[to].digits) limits.infinity = infinity_of(form);
    if (form.digits && to == DLB_BOOL) {
        limits = (dlb_limits){.only_bounds = true};
        CHECK(cast_by_hand(DLB_BOOL, from, 1, &limits.high));
    }
    const bool all_fit =
        limits.infinity
            ? limits.high == limits.infinity - 1
            : !form.digits && ((limits.high - limits.low) & all_of(form)) == all_of(form);
    made->rule = dlb_make_cast_rule(from, to, all_fit ? NULL : &limits);
    uint64_t state = 1, result;
    for (int count = 0; count < POOL;) {
        const uint64_t bits = draw_value(form, &limits, &state) & all_of(form);
        if (cast_by_hand(from, to, bits, &result)) {
            made->fitting[count] = bits;
            made->results[count++] = result;
        } else if (made->misfit_count < POOL) {
            made->misfits[made->misfit_count++] = bits;
        }
    }
    CHECK(all_fit == (made->misfit_count == 0));
    return made;
}

// The bits of the thread's control register that flush subnormals to zero.
#if defined(RELAYOUT_X86)
enum { FLUSHING = 0x8040 };
static void set_flushing(bool on) {
    _mm_setcsr((_mm_getcsr() & ~FLUSHING) | (on ? FLUSHING : 0));
}
static bool is_flushing(void) {
    return _mm_getcsr() & FLUSHING;
}
#elif defined(RELAYOUT_NEON)
enum { FLUSHING = 1 << 24 };
static uint64_t control(void) {
    uint64_t bits;
    __asm__ volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
}
static void set_flushing(bool on) {
    __asm__ volatile("msr fpcr, %0" : : "r"((control() & ~FLUSHING) | (on ? FLUSHING : 0)));
}
static bool is_flushing(void) {
    return control() & FLUSHING;
}
#endif

static bool reached_checks[MAX_LEVELS][CHECK_COUNT],
    reached_conversions[MAX_LEVELS][CONVERSION_COUNT];

// Where each element lies in the source, listed in the order of the destination.
static void list_offsets(const dlb_cast *cast, int axis, int64_t *offsets, int64_t src) {
    if (axis == cast->ndim) *offsets = src;
    for (int64_t i = 0; axis < cast->ndim && i < cast->shape[axis]; i++) {
        list_offsets(cast, axis + 1, offsets + i * cast->dst_strides[axis],
                     src + i * cast->src_strides[axis]);
    }
}

// The harness's own loops are left unchecked: they would take most of the time.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

UNCHECKED static void fill(char *src, int64_t count, const pair *values, int64_t shift) {
    for (int64_t i = 0, size = values->rule.src_size; i < count; i++) {
        const char *bytes = (const char *)&values->fitting[(i + shift) % POOL];
        for (int byte = 0; byte < size; byte++)
            ((volatile char *)src)[i * size + byte] = bytes[byte];
    }
}

UNCHECKED static bool is_result(dlb_number to, const char *dst, uint64_t expected) {
    uint64_t found = 0;
    for (int byte = 0; byte < formats[to].size; byte++)
        found |= (uint64_t)(uint8_t)dst[byte] << 8 * byte;
    if (found == expected) return true;
    return decode(to, expected).kind == NOT_A_NUMBER && decode(to, found).kind == NOT_A_NUMBER;
}

static void try_cast(const uint8_t *data, size_t size) {
    input in = {data, size};
    const dlb_number from = take_below(&in, DLB_NUMBER_COUNT);
    const dlb_number to = (from + 1 + take_below(&in, DLB_NUMBER_COUNT - 1)) % DLB_NUMBER_COUNT;
    const pair *values = pair_of(from, to);
    const int64_t src_size = formats[from].size, dst_size = formats[to].size;
    const int parts = take_rarely(&in, 8) ? 2 : 1, shift = take_below(&in, POOL);
    const int misfit_count =
        values->misfit_count > 0 && take_rarely(&in, 3) ? 1 + take_below(&in, 3) : 0;
    const int rounding = take_rarely(&in, 4) ? FE_UPWARD : FE_TONEAREST;
    const bool flushes = take_rarely(&in, 4);
    const int src_lead = take_below(&in, 8),
              dst_lead = take_rarely(&in, 4) ? take_below(&in, 8) : 0;

    int64_t shape[MAX_RANK], dense[MAX_RANK], count = 1;
    int32_t order[MAX_RANK];
    const int ndim = take_shape(&in, shape, take_rarely(&in, 8) ? 8 * MAX_VALUES : MAX_VALUES);
    const placement place = take_placement(&in, ndim, shape, 1, true);
    if (place.span > 16 * MAX_VALUES) return;
    take_permutation(&in, ndim, order);
    for (int at = ndim - 1; at >= 0; count *= shape[order[at--]]) dense[order[at]] = count;

    // Each buffer ends with its tensor's span, so AddressSanitizer sees any access past it.
    const int64_t span = place.span * parts, dst_bytes = count * parts * dst_size;
    char *src_block = malloc((size_t)(src_lead + span * src_size)), *src = src_block + src_lead;
    char *dst_block = malloc((size_t)(dst_lead + dst_bytes)), *dst = dst_block + dst_lead;
    int64_t *offsets = malloc((size_t)count * sizeof *offsets), expected = DLB_ALL_FIT;
    dlb_cast cast = {
        &values->rule, ndim, shape, parts, dst, dense, src + place.first * parts * src_size,
        place.strides};
    fill(src, span, values, shift);
    if (count > 0) list_offsets(&cast, 0, offsets, place.first);
    for (int i = 0; i < misfit_count && count > 0; i++) {
        const int64_t element = offsets[take_below(&in, (int)count)];
        const int64_t spoilt = element * parts + take_below(&in, parts);
        memcpy(src + spoilt * src_size, &values->misfits[take_below(&in, values->misfit_count)],
               (size_t)src_size);
        for (int64_t at = 0; at < smaller(count, expected); at++) {
            if (offsets[at] == element) expected = at;
        }
    }

    for (int level = 0; dlb_relayout_set_level(level) == 0; level++) {
        memset(dst_block, 0x5a, (size_t)(dst_lead + dst_bytes));
        CHECK(fesetround(rounding) == 0);
        set_flushing(flushes);
        cast.dst = NULL;
        CHECK(dlb_run_cast(&cast) == expected);
        cast.dst = dst;
        CHECK(dlb_run_cast(&cast) == expected);
        CHECK(fegetround() == rounding && fesetround(FE_TONEAREST) == 0);
        CHECK(is_flushing() == flushes);
        set_flushing(false);
        for (int i = 0; i < dst_lead; i++) CHECK(dst_block[i] == 0x5a);
        if (expected != DLB_ALL_FIT) {
            reached_checks[level][values->rule.check] = true;
            continue;
        }
        for (int64_t at = 0; at < count * parts; at++) {
            const int64_t drawn = (offsets[at / parts] * parts + at % parts + shift) % POOL;
            CHECK(is_result(to, dst + at * dst_size, values->results[drawn]));
        }
        reached_conversions[level][values->rule.first] |= count > 0;
        reached_conversions[level][values->rule.second] |= count > 0;
    }
    free(src_block);
    free(dst_block);
    free(offsets);
}

// Mutations seldom reach every pair, so each is first tried on seeded inputs. A kernel that they
// missed would pass without being tested.
static void try_every_pair(void) {
    enum { TRIES = 16, PAIRS = DLB_NUMBER_COUNT * (DLB_NUMBER_COUNT - 1) };
    uint64_t state = 1;
    for (int i = 0; i < TRIES * PAIRS; i++) {
        uint8_t bytes[128] = {i % DLB_NUMBER_COUNT, i % PAIRS / DLB_NUMBER_COUNT};
        for (size_t at = 2; at < sizeof bytes; at++) bytes[at] = (uint8_t)next_random(&state);
        try_cast(bytes, sizeof bytes);
    }
    for (int level = 0; dlb_relayout_level_name(level) != NULL; level++) {
        for (int i = NO_CHECK + 1; i < CHECK_COUNT; i++) CHECK(reached_checks[level][i]);
        for (int i = NO_CONVERSION + 1; i < CONVERSION_COUNT; i++)
            CHECK(reached_conversions[level][i]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool has_started;
    if (!has_started) try_every_pair();
    has_started = true;
    try_cast(data, size);
    return 0;
}
