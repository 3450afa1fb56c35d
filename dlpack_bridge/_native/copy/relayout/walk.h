// Goes through the tiles of a copy, or the blocks of a cast.
#ifndef DLB_RELAYOUT_WALK_H
#define DLB_RELAYOUT_WALK_H

#include "engine.h"

// The position of one tile, counted like an odometer.
typedef struct {
    relayout_offset offset;
    int64_t at[DLB_RELAYOUT_MAX_NDIM];  // along each axis, before the tile is pulled within it
} cursor;

ALWAYS_INLINE int64_t pulled_within(const relayout_axis *axis, int64_t at) {
    return smaller(larger(at, 0), axis->extent - axis->tile);
}

ALWAYS_INLINE void move(cursor *walk, const relayout_axis *axes, int index, int64_t to) {
    const relayout_axis *axis = &axes[index];
    int64_t steps = pulled_within(axis, to) - pulled_within(axis, walk->at[index]);
    walk->offset.dst += steps * axis->dst;
    walk->offset.src += steps * axis->src;
    walk->at[index] = to;
}

ALWAYS_INLINE void seek(cursor *walk, const relayout_axis *axes, int count, int64_t tile) {
    walk->offset = (relayout_offset){0, 0};
    for (int i = 0; i < count; i++) {
        walk->at[i] = 0;
        move(walk, axes, i, tile % tiles_along(&axes[i]) * axes[i].tile - axes[i].lead);
        tile /= tiles_along(&axes[i]);
    }
}

ALWAYS_INLINE void advance(cursor *walk, const relayout_axis *axes, int count) {
    for (int i = 0; i < count; i++) {
        int64_t to = walk->at[i] + axes[i].tile;
        move(walk, axes, i, to < axes[i].extent ? to : -axes[i].lead);
        if (to < axes[i].extent) return;
    }
}

#endif
