// Builds the byte shuffle that moves a group of pixels. One table-driven kernel then serves
// interleaving, de-interleaving, channel flips, reversals, step slices and small broadcasts.
//
// On each side a group covers a window of bytes in each plane. Vectors tile a window from its
// start, and the last is pulled back to end with it, so no access ever leaves the window.
#include "engine.h"

enum { MAX_WINDOW = SHUFFLE_MAX_VECTORS * MAX_WIDTH };

typedef struct {
    int64_t planes, plane_stride;
    int64_t step;        // from a pixel to the next
    int64_t low, bytes;  // the range of one pixel in one plane
} side;

static int64_t window_bytes(const side *side, int64_t group) {
    return (group - 1) * magnitude(side->step) + side->bytes;
}

// The most pixels whose windows fit the vectors that one side may use.
static int64_t largest_group(const side *side, int width) {
    int64_t room = SHUFFLE_MAX_VECTORS / side->planes * width - side->bytes;
    return room < 0 ? 0 : room / magnitude(side->step) + 1;
}

static int64_t vectors_per_plane(const side *side, int64_t group, int width) {
    return (window_bytes(side, group) + width - 1) / width;
}

static int64_t vector_start(int64_t index, int64_t window, int width) {
    return smaller(index * width, window - width);
}

// The group that moves most pixels for each instruction, or 0 if none fills its vectors.
static int64_t choose_group(const side *dst, const side *src, int64_t extent, int width) {
    int64_t limit = smaller(extent, smaller(largest_group(dst, width), largest_group(src, width)));
    int64_t best = 0, best_cost = 1;
    for (int64_t vectors = 1; vectors <= SHUFFLE_MAX_VECTORS; vectors++) {
        int64_t group = smaller(limit, vectors * width / dst->step);
        if (window_bytes(dst, group) < width || window_bytes(src, group) < width) continue;
        int64_t inputs = src->planes * vectors_per_plane(src, group, width);
        int64_t outputs = dst->planes * vectors_per_plane(dst, group, width);
        int64_t cost = (inputs + 1) * (outputs + 1);
        if (group * best_cost > best * cost) {
            best = group;
            best_cost = cost;
        }
    }
    return best;
}

static bool describe_sides(side *dst, side *src, const relayout_pixels *pixels) {
    *dst = (side){.planes = 1, .step = pixels->along->dst, .bytes = pixels->item};
    *src = (side){.planes = 1, .step = pixels->along->src, .bytes = pixels->item};
    for (int i = 0; i < pixels->channel_count; i++) {
        const relayout_axis *axis = &pixels->channels[i];
        if (pixels->dst_planar) {
            dst->planes = axis->extent;
            dst->plane_stride = axis->dst;
        } else {
            dst->bytes *= axis->extent;
        }
        if (pixels->src_planar) {
            src->planes = axis->extent;
            src->plane_stride = axis->src;
        } else {
            src->low += smaller((axis->extent - 1) * axis->src, 0);
            src->bytes += (axis->extent - 1) * magnitude(axis->src);
        }
    }
    return src->step != 0 && dst->planes <= SHUFFLE_MAX_VECTORS &&
           src->planes <= SHUFFLE_MAX_VECTORS && dst->planes * dst->bytes <= MAX_WIDTH;
}

// Where the pixel's item number `index` lies in the source, from the pixel's first item.
static int64_t item_offset(const relayout_pixels *pixels, int64_t index) {
    int64_t offset = 0;
    for (int i = 0; i < pixels->channel_count; i++) {
        offset += index % pixels->channels[i].extent * pixels->channels[i].src;
        index /= pixels->channels[i].extent;
    }
    return offset;
}

int64_t relayout_make_shuffle(relayout_shuffle *shuffle, const relayout_pixels *pixels, int width) {
    side dst, src;
    if (!describe_sides(&dst, &src, pixels)) return 0;
    int64_t group = choose_group(&dst, &src, pixels->along->extent, width);
    if (group == 0) return 0;

    int64_t src_window = window_bytes(&src, group), dst_window = window_bytes(&dst, group);
    int64_t src_vectors = vectors_per_plane(&src, group, width);
    int64_t dst_vectors = vectors_per_plane(&dst, group, width);
    int64_t src_start = src.low + smaller((group - 1) * src.step, 0);
    int64_t last_input = (src_vectors - 1) * width, pulled_back = src_vectors * width - src_window;

    uint8_t picks[MAX_WINDOW];  // the destination's windows, end to end
    int64_t items = dst.planes * dst.bytes / pixels->item;
    for (int64_t index = 0; index < items; index++) {
        int64_t to = index * (pixels->dst_planar ? dst_window : pixels->item);
        int64_t from = (pixels->src_planar ? 0 : item_offset(pixels, index)) - src_start;
        int64_t plane = pixels->src_planar ? index * src_vectors * width : 0;
        for (int64_t byte = 0; byte < pixels->item; byte++) {
            for (int64_t pixel = 0; pixel < group; pixel++) {
                int64_t at = from + pixel * src.step + byte;
                picks[to + pixel * dst.step + byte] =
                    (uint8_t)(plane + at + (at >= last_input ? pulled_back : 0));
            }
        }
    }

    shuffle->inputs = shuffle->outputs = 0;
    for (int64_t plane = 0; plane < src.planes; plane++) {
        for (int64_t i = 0; i < src_vectors; i++) {
            shuffle->input_offset[shuffle->inputs++] =
                plane * src.plane_stride + src_start + vector_start(i, src_window, width);
        }
    }
    for (int64_t plane = 0; plane < dst.planes; plane++) {
        for (int64_t i = 0; i < dst_vectors; i++) {
            int64_t start = vector_start(i, dst_window, width);
            memcpy(shuffle->picks[shuffle->outputs], picks + plane * dst_window + start, width);
            shuffle->output_offset[shuffle->outputs++] = plane * dst.plane_stride + start;
        }
    }
    return group;
}
