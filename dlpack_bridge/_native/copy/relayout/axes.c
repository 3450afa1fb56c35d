// Reduces a copy to its fewest axes.
#include "engine.h"

void relayout_reverse_axis(relayout_plan *plan, relayout_axis *axis) {
    plan->first.dst += (axis->extent - 1) * axis->dst;
    plan->first.src += (axis->extent - 1) * axis->src;
    axis->dst = -axis->dst;
    axis->src = -axis->src;
}

// Keeps the axes longer than 1, each running forward in the destination, innermost there first.
static void sort_axes(relayout_plan *plan, const dlb_copy *copy) {
    plan->axis_count = 0;
    for (int i = copy->ndim - 1; i >= 0; i--) {
        if (copy->shape[i] == 1) continue;
        relayout_axis axis = {copy->shape[i], copy->dst_strides[i], copy->src_strides[i], 1, 1, 0};
        plan->nbytes *= axis.extent;
        plan->src_end += larger((axis.extent - 1) * axis.src, 0);
        if (axis.dst < 0) relayout_reverse_axis(plan, &axis);
        int place = plan->axis_count++;
        for (; place > 0 && plan->axes[place - 1].dst > axis.dst; place--) {
            plan->axes[place] = plan->axes[place - 1];
        }
        plan->axes[place] = axis;
    }
}

// Joins each axis to the one inside it, or to the item, if it continues that on both sides.
static void fuse_axes(relayout_plan *plan) {
    int kept = 0;
    for (int i = 0; i < plan->axis_count; i++) {
        relayout_axis axis = plan->axes[i];
        relayout_axis *inner = kept > 0 ? &plan->axes[kept - 1] : NULL;
        if (inner == NULL && axis.dst == plan->item && axis.src == plan->item) {
            plan->item *= axis.extent;
        } else if (inner != NULL && axis.dst == inner->extent * inner->dst &&
                   axis.src == inner->extent * inner->src) {
            inner->extent *= axis.extent;
        } else {
            plan->axes[kept++] = axis;
        }
    }
    plan->axis_count = kept;
}

static void measure_footprint(relayout_plan *plan) {
    int64_t step = plan->item + CACHE_LINE, items = 1;
    for (int i = 0; i < plan->axis_count; i++) {
        if (plan->axes[i].src == 0) continue;
        step = smaller(step, magnitude(plan->axes[i].src));
        items *= plan->axes[i].extent;
    }
    plan->item_room = larger(plan->item, step);
    plan->footprint = plan->nbytes + items * plan->item_room;
}

void relayout_reduce_axes(relayout_plan *plan, const dlb_copy *copy) {
    plan->first = plan->origin = (relayout_tile){copy->dst, copy->src};
    plan->nbytes = plan->item = (int64_t)copy->itemsize;
    plan->src_end = copy->src + copy->itemsize;
    sort_axes(plan, copy);
    fuse_axes(plan);
    measure_footprint(plan);
}

void relayout_source_order(const relayout_plan *plan, int *order) {
    for (int i = 0; i < plan->axis_count; i++) {
        uint64_t rank = rank_of_stride(plan->axes[i].src);
        int place = i;
        for (; place > 0 && rank_of_stride(plan->axes[order[place - 1]].src) > rank; place--) {
            order[place] = order[place - 1];
        }
        order[place] = i;
    }
}
