// Hardware prefetchers follow a few long streams, and a tile is hundreds of short ones. So while
// a kernel copies one tile, it asks for the lines of the next, a few at a time.
#ifndef DLB_RELAYOUT_PREFETCH_H
#define DLB_RELAYOUT_PREFETCH_H

#include "engine.h"

// A hint that never faults, so the address is a number and need not lie in any object.
// It asks for the L2 cache, as the tile at hand needs all of L1.
ALWAYS_INLINE void prefetch_line(uintptr_t address) {
#if defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch((const void *)address, 0, 2);
#elif defined(RELAYOUT_X86)
    _mm_prefetch((const char *)address, _MM_HINT_T1);
#else
    (void)address;
#endif
}

ALWAYS_INLINE void prefetch_into_l1(uintptr_t address) {
#if defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch((const void *)address, 0, 3);
#elif defined(RELAYOUT_X86)
    _mm_prefetch((const char *)address, _MM_HINT_T0);
#else
    (void)address;
#endif
}

typedef struct {
    uintptr_t first, second;
    const relayout_line_pair *line, *end;
    int64_t share;
} prefetcher;

// For a kernel that will call prefetch_share this many times.
ALWAYS_INLINE prefetcher prefetcher_for(const relayout_plan *plan, relayout_tile next,
                                        int64_t calls) {
    prefetcher ahead = {(uintptr_t)(prefetches_source_alone(plan) ? next.src : next.dst),
                        (uintptr_t)next.src, plan->lines, plan->lines + plan->prefetch_count,
                        pieces_of(plan->prefetch_count, calls)};
    return ahead;
}

ALWAYS_INLINE void prefetch_share(prefetcher *ahead) {
    if (ahead->line == ahead->end) return;
    const relayout_line_pair *end = ahead->line + smaller(ahead->share, ahead->end - ahead->line);
    do {
        prefetch_line(ahead->first + (uintptr_t)ahead->line->first);
        prefetch_line(ahead->second + (uintptr_t)ahead->line->second);
    } while (++ahead->line != end);
}

#endif
