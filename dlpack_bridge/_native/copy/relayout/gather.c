// Builds the gather of a cell: for each vector of the result, the loads that hold its bytes.
#include "engine.h"

// Some of an item: where it lies in the source, and which bytes of the vector it fills.
typedef struct {
    int64_t src;
    int at, bytes;
} part;

// Of the vector that starts `start` bytes into the cell.
static int list_parts(const relayout_plan *plan, int64_t start, int width, part *parts) {
    int count = 0;
    const relayout_offset *item = plan->items + start / plan->item;
    int64_t skipped = start % plan->item;
    for (int at = 0; at < width; at += parts[count++].bytes, item++, skipped = 0) {
        parts[count] =
            (part){item->src + skipped, at, (int)smaller(plan->item - skipped, width - at)};
    }
    return count;
}

// Picks every part that lies within one load. Keeps the others, and returns how many they are.
static int pick_parts(uint8_t *picks, part *parts, int count, int64_t load, int load_width) {
    int left = 0;
    for (const part *next = parts; next < parts + count; next++) {
        if (next->src + next->bytes > load + load_width) {
            parts[left++] = *next;
            continue;
        }
        for (int byte = 0; byte < next->bytes; byte++)
            picks[next->at + byte] = (uint8_t)(next->src - load + byte);
    }
    return left;
}

bool relayout_make_gather(relayout_plan *plan, int width, int load_width) {
    relayout_gather *gather = &plan->gather;
    const int64_t bytes = plan->item_count * plan->item;
    if (bytes < width) return false;
    // No load leaves the cell's span, unless that is shorter than one load.
    const int64_t last_load = larger(plan->cell_high + plan->item - load_width, plan->cell_low);
    gather->reach = last_load + load_width;

    int loads = 0;
    gather->outputs = 0;
    gather->load_width = load_width;
    for (int64_t next = 0; next < bytes; next += width) {
        part parts[MAX_WIDTH];
        int count = list_parts(plan, smaller(next, bytes - width), width, parts);
        for (; count > 0; loads++) {
            if (loads == smaller(GATHER_MAX_LOADS, GATHER_MAX_PICKS / width)) return false;
            int64_t load = last_load;
            for (int i = 0; i < count; i++) load = smaller(load, parts[i].src);
            gather->load_offset[loads] = load;
            uint8_t *picks = memset(gather->picks + loads * width, NOT_PICKED, (size_t)width);
            count = pick_parts(picks, parts, count, load, load_width);
        }
        gather->loads_end[gather->outputs++] = loads;
    }
    return true;
}

const char *relayout_set_aside(const relayout_plan *plan, const char *cell, char *buffer) {
    memcpy(buffer, cell + plan->cell_low, (size_t)(plan->cell_high + plan->item - plan->cell_low));
    return buffer - plan->cell_low;
}
