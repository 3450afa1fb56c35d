// Whether two tensors share memory, against marking every bit of one and looking from the other.
#include <dlpack_bridge/dlpack_bridge.h>

#include "input.h"

#define RANK_LIMIT 4
#define MIDDLE ((int64_t)1 << 17)  // in bits; no small tensor reaches this far

typedef struct {
    DLTensor tensor;
    int64_t shape[RANK_LIMIT], strides[RANK_LIMIT];
    bool small;
} sample;

static void take_sample(input *in, sample *taken) {
    static const DLDataType dtypes[] = {
        {kDLUInt, 8, 1}, {kDLInt, 16, 1}, {kDLFloat, 32, 3},        {kDLFloat, 64, 1},
        {kDLInt, 1, 1},  {kDLInt, 4, 1},  {kDLFloat6_e2m3fn, 6, 1},
    };
    DLTensor *tensor = &taken->tensor;
    *tensor = (DLTensor){.device = {kDLCPU, 0}, .shape = taken->shape, .strides = taken->strides};
    taken->small = !take_rarely(in, 8);
    tensor->data = (void *)((uintptr_t)1 << 62);
    tensor->byte_offset = (uint64_t)(taken->small ? take_below(in, 64) : take_number(in));
    tensor->dtype = dtypes[take_below(in, COUNT_OF(dtypes))];
    tensor->ndim = take_below(in, RANK_LIMIT + 1);
    for (int32_t axis = 0; axis < tensor->ndim; axis++) {
        taken->shape[axis] = taken->small ? take_below(in, 6) : take_number(in);
        taken->strides[axis] = taken->small ? take_below(in, 81) - 40 : take_number(in);
    }
}

// Sets each bit from this axis inwards to `mark`, and tells whether any was set.
static bool visit(const DLTensor *tensor, int32_t axis, int64_t bit, bool mark, bool *bits) {
    int64_t width = tensor->dtype.bits * tensor->dtype.lanes;
    bool is_element = axis == tensor->ndim, seen = false;
    for (int64_t at = 0; at < (is_element ? width : tensor->shape[axis]); at++) {
        if (is_element) {
            seen |= bits[bit + at];
            bits[bit + at] = mark;
        } else {
            seen |= visit(tensor, axis + 1, bit + at * tensor->strides[axis] * width, mark, bits);
        }
    }
    return seen;
}

static bool visit_all(const DLTensor *tensor, bool mark) {
    static bool bits[2 * MIDDLE];
    return visit(tensor, 0, MIDDLE + 8 * (int64_t)tensor->byte_offset, mark, bits);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input in = {data, size};
    sample a, b;
    take_sample(&in, &a);
    take_sample(&in, &b);
    if (dlb_validate(&a.tensor, 0, NULL, NULL) || dlb_validate(&b.tensor, 0, NULL, NULL)) return 0;
    dlb_overlap found = dlb_find_shared(&a.tensor, 0, &b.tensor, 0);
    dlb_overlap mirrored = dlb_find_shared(&b.tensor, 0, &a.tensor, 0);
    CHECK(found == mirrored || found == DLB_OVERLAP_UNDECIDED || mirrored == DLB_OVERLAP_UNDECIDED);
    CHECK(dlb_is_exclusive(&a.tensor, 0, &a.tensor, 0));
    if (!a.small || !b.small) return 0;
    visit_all(&a.tensor, true);
    bool shared = visit_all(&b.tensor, false);
    visit_all(&a.tensor, false);
    CHECK(found == (shared ? DLB_OVERLAP_FOUND : DLB_OVERLAP_NONE));
    return 0;
}
