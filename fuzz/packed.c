// Copies of packed and padded elements against a bit-by-bit copy. Each buffer is exactly the bytes
// of its tensor's span, so AddressSanitizer sees any access outside it.
#include "relayout.h"
#include "strided.h"

enum { MAX_BITS = 1 << 16 };

// Positions count bits from the start of each buffer.
__attribute__((no_sanitize("address", "undefined"))) static void copy_by_hand(
    const dlb_packed_copy *copy, int axis, uint8_t *dst, int64_t to, const uint8_t *src,
    int64_t from) {
    for (int64_t i = 0; axis < copy->ndim && i < copy->shape[axis]; i++) {
        copy_by_hand(copy, axis + 1, dst, to + i * copy->dst_strides[axis] * copy->dst_bits, src,
                     from + i * copy->src_strides[axis] * copy->src_bits);
    }
    for (int64_t i = 0; axis == copy->ndim && i < copy->dst_bits; i++, to++, from++) {
        int bit = i < copy->value_bits && (src[from / 8] >> from % 8 & 1);
        dst[to / 8] = (uint8_t)((dst[to / 8] & ~(1 << to % 8)) | bit << to % 8);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int widths[] = {4, 4, 4, 2, 1, 6};
    input in = {data, size};
    int64_t bits =
        take_rarely(&in, 3) ? 1 + take_below(&in, 40) : widths[take_below(&in, COUNT_OF(widths))];
    if (bits % 8 == 0) bits++;
    const int64_t padded = (bits + 7) / 8 * 8, kind = take_below(&in, 3);
    int64_t shape[MAX_RANK];
    dlb_packed_copy copy = {.ndim = take_shape(&in, shape, MAX_BITS / bits),
                            .shape = shape,
                            .value_bits = bits,
                            .dst_bits = kind == 1 ? padded : bits,
                            .src_bits = kind == 2 ? padded : bits};
    placement from = take_placement(&in, copy.ndim, shape, 1, true),
              to = take_placement(&in, copy.ndim, shape, 1, false);
    if (take_rarely(&in, 3)) from = to;
    if (is_empty(copy.ndim, shape) || from.span * padded > 4 * MAX_SPAN ||
        to.span * padded > 4 * MAX_SPAN)
        return 0;

    // The first element starts a byte, so what lies before it is rounded up as well.
    const int64_t src_lead = (from.first * copy.src_bits + 7) / 8,
                  dst_lead = (to.first * copy.dst_bits + 7) / 8;
    const size_t src_bytes =
        (size_t)(src_lead + ((from.span - from.first) * copy.src_bits + 7) / 8);
    const size_t dst_bytes = (size_t)(dst_lead + ((to.span - to.first) * copy.dst_bits + 7) / 8);
    uint8_t *src = malloc(src_bytes), *dst = malloc(dst_bytes), *expected = malloc(dst_bytes);
    CHECK(src != NULL && dst != NULL && expected != NULL);
    memcpy(src, noise(), src_bytes);
    memcpy(dst, noise() + MAX_SPAN, dst_bytes);
    memcpy(expected, dst, dst_bytes);
    copy.src = (char *)src + src_lead;
    copy.src_strides = from.strides;
    copy.dst = (char *)dst + dst_lead;
    copy.dst_strides = to.strides;

    copy_by_hand(&copy, 0, expected, 8 * dst_lead, src, 8 * src_lead);
    int levels = 1;
    while (dlb_relayout_level_name(levels) != NULL) levels++;
    CHECK(dlb_relayout_set_level(take_below(&in, levels)) == 0);
    dlb_relayout_packed(&copy);
    CHECK(memcmp(dst, expected, dst_bytes) == 0);
    free(src);
    free(dst);
    free(expected);
    return 0;
}
