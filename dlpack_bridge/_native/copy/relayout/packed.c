// Copies where elements share bytes on either side. Whole bytes go to the engine as they are. The
// rest goes a box at a time: unpacked to a byte for each field, rearranged by the engine, packed.
#include "engine.h"
#include "fields.h"

enum { BOX_FIELDS = 8192, MAX_AXES = DLB_RELAYOUT_MAX_NDIM };

// Where the fields lie, in bits.
typedef struct {
    uint8_t *data;
    int64_t first, strides[MAX_AXES];
    int width;
    int order[MAX_AXES];  // of the axes, innermost first
} side;

typedef struct {
    int ndim;
    int64_t shape[MAX_AXES];
    side dst, src;  // a destination that is wider than its source is padded with zeros
} field_copy;

static void sort_side(side *side, int ndim) {
    for (int axis = 0; axis < ndim; axis++) {
        uint64_t rank = rank_of_stride(side->strides[axis]);
        int place = axis;
        for (; place > 0 && rank_of_stride(side->strides[side->order[place - 1]]) > rank; place--) {
            side->order[place] = side->order[place - 1];
        }
        side->order[place] = axis;
    }
}

// The innermost axes that make one run on this side. Returns how many they are.
static int find_run(const field_copy *copy, const side *side, relayout_fields *run) {
    *run = (relayout_fields){side->first, side->width, 1, side->width};
    int used = 0;
    for (; used < copy->ndim; used++) {
        int axis = side->order[used];
        if (copy->shape[axis] == 1) continue;
        if (run->count == 1) run->step = side->strides[axis];
        if (side->strides[axis] != run->count * run->step) break;
        run->count *= copy->shape[axis];
    }
    return used;
}

// Between a side and a byte for each of its fields, in that side's order.
static void move_fields(const field_copy *copy, const side *side, uint8_t *values, bool pack) {
    relayout_fields run;
    const int inner = find_run(copy, side, &run);
    int64_t index[MAX_AXES];
    for (int i = inner; i < copy->ndim; i++) index[i] = 0;
    for (;; values += run.count) {
        if (pack) {
            relayout_pack(side->data, values, run);
        } else {
            relayout_unpack(values, side->data, run);
        }
        int i = inner;
        for (; i < copy->ndim && index[i] == copy->shape[side->order[i]] - 1; i++) {
            run.first -= index[i] * side->strides[side->order[i]];
            index[i] = 0;
        }
        if (i == copy->ndim) return;
        index[i]++;
        run.first += side->strides[side->order[i]];
    }
}

// False unless every step from a field to a field, but along `except`, is of whole bytes.
static bool strides_in_bytes(const field_copy *copy, const side *side, int except,
                             int64_t *strides) {
    int64_t bits = side->first;
    for (int axis = 0; axis < copy->ndim; axis++) {
        strides[axis] = side->strides[axis] / 8;
        if (axis != except) bits |= side->strides[axis];
    }
    if (except >= 0) strides[except] = 1;
    return (bits & 7) == 0;
}

static void dense_strides(const field_copy *copy, const side *side, int64_t *strides) {
    int64_t step = 1;
    for (int i = 0; i < copy->ndim; step *= copy->shape[side->order[i++]])
        strides[side->order[i]] = step;
}

static void copy_box(const field_copy *copy, uint8_t buffers[2][BOX_FIELDS]) {
    const side *dst = &copy->dst, *src = &copy->src;
    int64_t to[MAX_AXES], from[MAX_AXES];
    const bool padding = dst->width == 8 && strides_in_bytes(copy, dst, -1, to);
    // Packing drops whatever else a byte holds, so a source of one field a byte can stay in place.
    uint8_t *values = buffers[0];
    if (dst->width == src->width && strides_in_bytes(copy, src, -1, from)) {
        values = src->data + src->first / 8;
    } else {
        move_fields(copy, src, values, false);
        dense_strides(copy, src, from);
    }
    if (!padding) dense_strides(copy, dst, to);
    if (padding || memcmp(to, from, (size_t)copy->ndim * sizeof *to) != 0) {
        uint8_t *rearranged = padding ? dst->data + dst->first / 8 : buffers[1];
        dlb_relayout(
            &(dlb_copy){copy->ndim, copy->shape, 1, (char *)rearranged, to, (char *)values, from});
        values = rearranged;
    }
    if (!padding) move_fields(copy, dst, values, true);
}

static void skip(field_copy *copy, int axis, int64_t steps) {
    copy->dst.first += steps * copy->dst.strides[axis];
    copy->src.first += steps * copy->src.strides[axis];
}

// Halves the axis that reaches furthest on both sides, so that the boxes keep long runs on each.
static void copy_boxes(field_copy *copy, int64_t fields, uint8_t buffers[2][BOX_FIELDS]) {
    if (fields <= BOX_FIELDS) {
        copy_box(copy, buffers);
        return;
    }
    int axis = 0;
    uint64_t furthest = 0;
    for (int i = 0; i < copy->ndim; i++) {
        uint64_t reach = (uint64_t)(copy->shape[i] - 1) *
                         (uint64_t)shorter_step(copy->dst.strides[i], copy->src.strides[i]);
        if (reach > furthest) axis = i, furthest = reach;
    }
    const int64_t extent = copy->shape[axis], half = extent < 128 ? extent / 2 : extent / 128 * 64;
    copy->shape[axis] = half;
    copy_boxes(copy, fields / extent * half, buffers);
    skip(copy, axis, half);
    copy->shape[axis] = extent - half;
    copy_boxes(copy, fields / extent * (extent - half), buffers);
    skip(copy, axis, -half);
    copy->shape[axis] = extent;
}

// Joins axes that continue one another on both sides, leaving the outer with an extent of 1.
static void fuse_axes(field_copy *copy) {
    for (int i = 1, inner = copy->dst.order[0]; i < copy->ndim; i++) {
        const int axis = copy->dst.order[i];
        if (copy->dst.strides[axis] == copy->shape[inner] * copy->dst.strides[inner] &&
            copy->src.strides[axis] == copy->shape[inner] * copy->src.strides[inner]) {
            copy->shape[inner] *= copy->shape[axis];
            copy->shape[axis] = 1;
        } else {
            inner = axis;
        }
    }
}

// Where runs start on a byte on both sides, copies as much of them as ends on one.
static void copy_whole_bytes(field_copy *copy) {
    const side *dst = &copy->dst, *src = &copy->src;
    const int axis = dst->order[0], width = src->width;
    int64_t to[MAX_AXES], from[MAX_AXES];
    if (dst->width != width || dst->strides[axis] != width || src->strides[axis] != width ||
        !strides_in_bytes(copy, dst, axis, to) || !strides_in_bytes(copy, src, axis, from)) {
        return;
    }
    const int64_t extent = copy->shape[axis], fields = extent - extent % steps_to_align(width, 8);
    copy->shape[axis] = fields * width / 8;
    dlb_relayout(&(dlb_copy){copy->ndim, copy->shape, 1, (char *)dst->data + dst->first / 8, to,
                             (char *)src->data + src->first / 8, from});
    copy->shape[axis] = extent - fields;
    skip(copy, axis, fields);
}

static void drop_unit_axes(field_copy *copy) {
    int kept = 0;
    for (int axis = 0; axis < copy->ndim; axis++) {
        if (copy->shape[axis] == 1) continue;
        copy->dst.strides[kept] = copy->dst.strides[axis];
        copy->src.strides[kept] = copy->src.strides[axis];
        copy->shape[kept++] = copy->shape[axis];
    }
    copy->ndim = kept;
    sort_side(&copy->dst, kept);
    sort_side(&copy->src, kept);
}

// Of each element, the `count` fields of `width` bits from bit `first`.
static void copy_fields(const dlb_packed_copy *whole, int64_t first, int64_t count, int width) {
    field_copy copy = {
        .dst = {(uint8_t *)whole->dst, first, .width = (int)smaller(whole->dst_bits - first, 8)},
        .src = {(uint8_t *)whole->src, first, .width = width}};
    for (int axis = 0; axis < whole->ndim; axis++) {
        if (whole->shape[axis] == 1) continue;
        copy.dst.strides[copy.ndim] = whole->dst_strides[axis] * whole->dst_bits;
        copy.src.strides[copy.ndim] = whole->src_strides[axis] * whole->src_bits;
        copy.shape[copy.ndim++] = whole->shape[axis];
    }
    copy.dst.strides[copy.ndim] = copy.src.strides[copy.ndim] = width;
    copy.shape[copy.ndim++] = count;
    drop_unit_axes(&copy);
    fuse_axes(&copy);
    drop_unit_axes(&copy);
    if (copy.ndim > 0) copy_whole_bytes(&copy);

    uint8_t buffers[2][BOX_FIELDS];
    int64_t fields = 1;
    for (int axis = 0; axis < copy.ndim; axis++) fields *= copy.shape[axis];
    if (fields > 0) copy_boxes(&copy, fields, buffers);
}

NEVER_INLINE void dlb_relayout_packed(const dlb_packed_copy *copy) {
    const int64_t bits = copy->value_bits;
    if (bits >= 8) copy_fields(copy, 0, bits / 8, 8);
    if (bits % 8 != 0) copy_fields(copy, bits - bits % 8, 1, (int)(bits % 8));
}
