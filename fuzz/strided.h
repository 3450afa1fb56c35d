// What the harnesses of copies share: shapes, layouts and bytes to copy.
#ifndef FUZZ_STRIDED_H
#define FUZZ_STRIDED_H

#include "input.h"

enum { MAX_RANK = 10, MAX_SPAN = 1 << 19 };

typedef struct {
    int64_t strides[MAX_RANK];
    int64_t first, span;  // where the first element lies, and what holds them all
} placement;

// A few channels, the edges of vectors and tiles, or anything.
static int64_t take_extent(input *in) {
    int kind = take_below(in, 8);
    if (kind < 3) return 1 + take_below(in, 4);
    if (kind < 5) return 1 + take_below(in, 80);
    if (kind == 5) return (8 << take_below(in, 8)) + take_below(in, 3) - 1;
    return kind == 6 ? 1 + take_below(in, take_rarely(in, 4) ? 30000 : 1000) : take_below(in, 20);
}

// Sometimes all short, which takes many axes to fill a vector.
static int take_shape(input *in, int64_t *shape, int64_t most_elements) {
    const bool all_short = take_rarely(in, 4);
    const int ndim = take_below(in, all_short ? MAX_RANK + 1 : 7);
    int64_t elements = 1;
    for (int axis = 0; axis < ndim; axis++) {
        shape[axis] = all_short ? 2 + take_below(in, 6) : take_extent(in);
        if (elements * shape[axis] > most_elements) shape[axis] = 1;
        if (shape[axis] > 0) elements *= shape[axis];
    }
    return ndim;
}

static inline bool is_empty(int ndim, const int64_t *shape) {
    while (ndim > 0 && shape[ndim - 1] > 0) ndim--;
    return ndim > 0;
}

// A permutation of a dense layout, with steps, padding and reversals. A source may also
// broadcast, or overlap itself in any way.
static placement take_placement(input *in, int ndim, const int64_t *shape, int64_t itemsize,
                                bool is_source) {
    placement place = {.span = itemsize};
    int32_t order[MAX_RANK];
    take_permutation(in, ndim, order);
    int64_t step = itemsize;
    const bool plain = take_rarely(in, 2);
    for (int at = ndim - 1; at >= 0; at--) {
        int64_t extent = shape[order[at]], *stride = &place.strides[order[at]];
        if (extent <= 1) {
            *stride = take_number(in);
            continue;
        }
        int kind = take_below(in, plain ? 11 : 16);
        *stride = step;
        if (kind == 11) *stride *= 2 + take_below(in, 3);
        if (kind == 12) *stride += itemsize * take_below(in, 4);
        if (kind == 13) *stride += take_below(in, 70);
        if (kind == 14 && is_source) *stride = 0;
        if (kind == 15 && is_source) *stride = take_below(in, 40);
        if (*stride >= step) step = *stride * extent;
        place.span += *stride * (extent - 1);
        if (!plain && take_rarely(in, 5)) {
            place.first += *stride * (extent - 1);
            *stride = -*stride;
        }
    }
    return place;
}

static inline const char *noise(void) {
    static char bytes[2 * MAX_SPAN];
    static uint64_t state;
    if (state != 0) return bytes;
    for (size_t i = 0; i < sizeof bytes; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        bytes[i] = (char)(state >> 56);
    }
    return bytes;
}

#endif
