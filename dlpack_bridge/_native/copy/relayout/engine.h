// What the parts of the engine share.
//
// A copy is cut into equal *tiles*, and a tile into equal *cells*. Both are boxes, with some
// extent along each axis. So the plan lists their offsets once, however many axes they span. The
// driver walks the tiles, and a kernel copies the cells of each. Where a box does not divide an
// axis, the last is pulled back to overlap the one before.
#ifndef DLB_RELAYOUT_ENGINE_H
#define DLB_RELAYOUT_ENGINE_H

#include <stdbool.h>
#include <string.h>

#include "relayout.h"

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define RELAYOUT_X86 1
#include <emmintrin.h>
#elif defined(__aarch64__) || defined(_M_ARM64)
#define RELAYOUT_NEON 1
#endif

#if defined(__GNUC__) || defined(__clang__)
#define TARGET_FEATURES(features) __attribute__((target(features)))
// Keeps a pointer in a register, where the compiler would add its terms again at every use.
#define KEEP_SUM(pointer) __asm__("" : "+r"(pointer))
#define NEVER_INLINE __attribute__((noinline))
#else
#define TARGET_FEATURES(features)
#define KEEP_SUM(pointer)
#define NEVER_INLINE __declspec(noinline)
#endif

// Before the loop of a cast's kernel.
#if defined(__clang__)
#define VECTORISED _Pragma("clang loop unroll(disable)")
#else
#define VECTORISED
#endif

// Arrays of vectors stay in registers only if their loops are inlined and unrolled in full.
// With sanitizers that code takes minutes to compile, so the fuzzer goes without.
#if defined(RELAYOUT_NO_UNROLLING)
#define ALWAYS_INLINE static inline
#define UNROLLED
#elif defined(__clang__)
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#elif defined(__GNUC__)
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define ALWAYS_INLINE static __forceinline
#define UNROLLED
#endif

// Footprints from which a copy prefetches, from which a transpose writes whole lines past the
// cache, and from which other writes may bypass it too. The fuzzer lowers them, and the size of a
// tile, to reach the paths of large copies with small tensors.
#ifndef RELAYOUT_SMALL_THRESHOLDS
#define RELAYOUT_PREFETCH_BYTES (4 << 20)
#define RELAYOUT_STREAM_LINES_BYTES (16 << 20)
#define RELAYOUT_STREAM_BYTES (24 << 20)
#define RELAYOUT_TILE_BYTES (48 << 10)
#else
#define RELAYOUT_PREFETCH_BYTES (4 << 10)
#define RELAYOUT_STREAM_LINES_BYTES (8 << 10)
#define RELAYOUT_STREAM_BYTES (12 << 10)
#define RELAYOUT_TILE_BYTES (8 << 10)
#endif

enum {
    CACHE_LINE = 64,
    MAX_WIDTH = 64,  // of a vector, in bytes
    MAX_CELLS = 512,
    CELL_BYTES = 512,
    CELL_ITEMS = 256,
    MAX_CELL_ITEMS = CELL_ITEMS * 3 / 2,  // a cell takes a whole axis if that is nearly its size
    MAX_SLOTS = 1024,
    MAX_PREFETCHES = 1024,
    SHUFFLE_MAX_VECTORS = 4,
    GATHER_CELL_BYTES = 256,
    GATHER_MAX_OUTPUTS = GATHER_CELL_BYTES * 3 / 2 / 16,
    GATHER_MAX_LOADS = 256,
    GATHER_MAX_PICKS = 8192,
    TRANSPOSE_MAX_ITEM = 16,
    STAGE_BYTES = 20 << 10,
    LONG_RUN = 1024,     // bytes, beside which a partial line at each end hardly counts
    LIBC_RUN = 4 << 10,  // from which memcpy and memset can write lines without reading them
};

ALWAYS_INLINE int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

ALWAYS_INLINE int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

ALWAYS_INLINE float lesser(float a, float b) {
    return a < b ? a : b;
}

ALWAYS_INLINE int64_t magnitude(int64_t a) {
    return a < 0 ? -a : a;
}

// For sorting axes from the innermost out, with broadcast ones last.
ALWAYS_INLINE uint64_t rank_of_stride(int64_t stride) {
    return (uint64_t)magnitude(stride) - 1;
}

// Of an axis, on the side where it is shorter. A broadcast takes no step at all.
ALWAYS_INLINE int64_t shorter_step(int64_t dst, int64_t src) {
    return src == 0 ? magnitude(dst) : smaller(magnitude(dst), magnitude(src));
}

ALWAYS_INLINE int64_t pieces_of(int64_t whole, int64_t piece) {
    return (whole + piece - 1) / piece;
}

ALWAYS_INLINE int64_t whole_lines(int64_t bytes) {
    return (bytes + CACHE_LINE - 1) & -CACHE_LINE;
}

// The lowest `bits` of every `period`.
ALWAYS_INLINE uint64_t low_bits(int bits, int period) {
    return (((uint64_t)1 << bits) - 1) *
           (period == 64 ? 1 : UINT64_MAX / (((uint64_t)1 << period) - 1));
}

ALWAYS_INLINE int64_t bytes_to_boundary(const char *address, int alignment) {
    return (int64_t)((0 - (uintptr_t)address) % (uintptr_t)alignment);
}

// Streaming stores are not ordered with later ones, such as the release of a lock.
ALWAYS_INLINE void finish_streaming(void) {
#ifdef RELAYOUT_X86
    _mm_sfence();
#endif
}

// The fewest steps of `stride` bytes that make whole vectors.
ALWAYS_INLINE int64_t steps_to_align(int64_t stride, int64_t width) {
    return stride % width == 0 ? 1 : width / (stride & -stride);
}

typedef struct {
    int64_t extent;
    int64_t dst, src;    // strides in bytes
    int64_t cell, tile;  // the extents of those boxes
    int64_t lead;        // every tile but the first starts this much earlier, at a cache line
} relayout_axis;

ALWAYS_INLINE int64_t tiles_along(const relayout_axis *axis) {
    return pieces_of(axis->extent + axis->lead, axis->tile);
}

// Bytes from the start of a box, on each side.
typedef struct {
    int64_t dst, src;
} relayout_offset;

// Two lines to prefetch: one in the destination, or in the source if that is streamed to, and one
// in the source. An offset that is cut short does no harm.
typedef struct {
    int32_t first, second;
} relayout_line_pair;

// Moves a cell of pixels: load the inputs, pick bytes from them, store the outputs.
typedef struct {
    int inputs, outputs;
    int64_t input_offset[SHUFFLE_MAX_VECTORS], output_offset[SHUFFLE_MAX_VECTORS];
    // For each byte of each output, its position in the inputs laid end to end.
    uint8_t picks[SHUFFLE_MAX_VECTORS][MAX_WIDTH];
} relayout_shuffle;

// Builds each vector of a cell from as many loads as its bytes need.
enum { NOT_PICKED = 0x80 };
typedef struct {
    int outputs, load_width;
    int64_t reach;                      // where the last load ends
    int loads_end[GATHER_MAX_OUTPUTS];  // of each output
    int64_t load_offset[GATHER_MAX_LOADS];
    // For each load and each byte of the output, its position in that load, or NOT_PICKED.
    _Alignas(CACHE_LINE) uint8_t picks[GATHER_MAX_PICKS];
} relayout_gather;

// A band is the cells whose first items lie in one vector of the source, each in its *slot*.
// Loading that vector for each item, and transposing, gives a vector of each cell.
#define EMPTY_SLOT INT64_MIN
typedef struct {
    int count;
    int64_t src[MAX_CELLS];
    int64_t dst[MAX_SLOTS];  // band after band
} relayout_bands;

typedef struct {
    char *dst;
    const char *src;
} relayout_tile;

typedef struct relayout_plan relayout_plan;

// `next` is the tile that follows, for prefetching alone.
typedef void relayout_kernel(const relayout_plan *plan, relayout_tile tile, relayout_tile next);

struct relayout_plan {
    relayout_kernel *kernel;
    relayout_tile origin;  // the first element of the copy that was planned
    relayout_tile first;   // where its first tile starts
    const char *src_end;   // of the source's span
    int64_t item;          // bytes that are neighbours on both sides: an element, or a run of them
    int64_t nbytes;        // of the whole copy
    int64_t footprint;     // about how many bytes of cache both sides would fill
    int64_t item_room;     // the same for one item of the source, with the gap that follows it
    bool stream;  // the result is too large to stay cached, so lines are written without being read
    bool in_order;  // cells are long runs, or need next to no reading, so the writes set the order
    bool shuffles;
    bool buffered;      // the destination is the buffer of a cast, and stays cached
    int64_t row_bytes;  // of the rows in which streamed cells meet at seams, or 0
    int axis_count;
    // In the destination's order, innermost first; once tiled, in the order that tiles are walked.
    relayout_axis axes[DLB_RELAYOUT_MAX_NDIM];

    int64_t item_count, cell_count, prefetch_count;
    int64_t cell_low, cell_high;  // the least and the greatest offset of an item in the source
    bool dense_cells;             // a cell's items follow one another in the destination
    bool straight_cells;          // they lie along one axis
    relayout_offset items[MAX_CELL_ITEMS];     // of a cell, for the kernels that look them up
    relayout_offset cells[MAX_CELLS];          // of a tile
    relayout_line_pair lines[MAX_PREFETCHES];  // of a tile
    union {
        relayout_shuffle shuffle;
        relayout_gather gather;
        relayout_bands bands;
    };
};

ALWAYS_INLINE int64_t items_for_cell(const relayout_plan *plan) {
    // Listing an item takes longer than copying it, so a small copy has small cells.
    return smaller(smaller(CELL_BYTES, larger(plan->nbytes / 32, CACHE_LINE)) / plan->item,
                   CELL_ITEMS);
}

ALWAYS_INLINE bool prefetches_source_alone(const relayout_plan *plan) {
    return plan->stream || plan->buffered;
}

// The kernels of one vector width. Any may be NULL, except those of casts.
typedef struct relayout_simd {
    int width;  // bytes in a vector
    relayout_kernel *transpose, *runs, *fill;
    int pick_width;  // the bytes among which one instruction can pick
    relayout_kernel *shuffle, *gather;
    void (*stream)(char *dst, const char *src, int64_t bytes);  // a run that reaches a line
    const struct cast_kernels *casts;
    const struct relayout_simd *narrower;  // for shapes that do not fill this width
} relayout_simd;

extern const relayout_simd relayout_simd_portable, relayout_simd_avx2, relayout_simd_avx512;
const relayout_simd *relayout_current_simd(void);

relayout_kernel relayout_copy_items, relayout_fill_by_doubling;

// plan.c. False if there is nothing to copy.
bool relayout_make_plan(relayout_plan *plan, const dlb_copy *copy, const relayout_simd *simd);

// For one block of a cast, which is never empty. The plan will copy at least `nbytes`.
void relayout_plan_block(relayout_plan *plan, const dlb_copy *block, const relayout_simd *simd,
                         int64_t nbytes, bool prefetches);

// relayout.c. Runs such a plan on any block, given its first element on each side.
// The next block lies `ahead` bytes on in the source.
void relayout_copy_block(const relayout_plan *plan, relayout_tile start, int64_t ahead);

// axes.c
void relayout_reduce_axes(relayout_plan *plan, const dlb_copy *copy);
void relayout_reverse_axis(relayout_plan *plan, relayout_axis *axis);
// The indices of the axes, by their step through the source. Broadcast ones come last.
void relayout_source_order(const relayout_plan *plan, int *order);

// tile.c
// Makes the cell about `items` items of the first `axes` axes, in whole vectors if it can.
void relayout_cut_cell(relayout_plan *plan, int axes, int64_t items, int width);
void relayout_list_items(relayout_plan *plan);
// Grows the tile around the cell, and lists its cells. `src_width` is what one load should fill.
void relayout_cut_tile(relayout_plan *plan, int64_t max_cells, int src_width);
// Leaves only the axes along which there are several tiles.
void relayout_order_walk(relayout_plan *plan);

// lines.c. Lists none where prefetching would not pay.
void relayout_list_lines(relayout_plan *plan);

// costs.c
typedef struct {
    const relayout_simd *simd;  // NULL if nothing beats the cost to beat
    int cell_axes;
    int load_width;      // of a gather
    float slots_filled;  // of a transpose, as a fraction
    float cost;          // for each item, where a plain copy of a cache line costs 1
} relayout_choice;

float relayout_items_cost(const relayout_plan *plan);
float relayout_shuffle_cost(const relayout_shuffle *shuffle, int width);  // of a cell
// A cell may span the first `dense` axes. `order` is the source's.
relayout_choice relayout_best_gather(const relayout_plan *plan, const relayout_simd *simd,
                                     const int *order, int dense, float to_beat);
relayout_choice relayout_best_transpose(const relayout_plan *plan, const relayout_simd *simd,
                                        const int *order, int dense, float to_beat);

// A pixel is the items along a few short axes, and `along` leads from one pixel to the next.
// A side is planar if it keeps each item of its single channel axis in a row of its own.
typedef struct {
    int64_t item;
    relayout_axis *along, *channels;
    int channel_count;
    bool dst_planar, src_planar;
} relayout_pixels;

// shuffle.c. The pixels in a cell, or 0 if vectors of this width cannot move such pixels.
int64_t relayout_make_shuffle(relayout_shuffle *shuffle, const relayout_pixels *pixels, int width);

// gather.c. False if the cell is shorter than a vector, or needs too many loads.
bool relayout_make_gather(relayout_plan *plan, int width, int load_width);
// Copies a cell that is shorter than a load, and too near the source's end, to a buffer that holds
// one load. Returns where the cell starts there.
const char *relayout_set_aside(const relayout_plan *plan, const char *cell, char *buffer);

// bands.c. False if they are too many, or a load would leave the tile's span.
bool relayout_make_bands(relayout_plan *plan, int width);
void relayout_try_streaming(relayout_plan *plan);

// Only whole lines can be streamed. So where two cells meet within a line, at a *seam*, the first
// writes all of it. For that, the plan lists a line of items past the end of the cell.
typedef struct {
    bool before, after;
} relayout_seams;
relayout_seams relayout_seams_of(const relayout_plan *plan, relayout_tile tile);

// Starting a thread costs about as much as copying half of this.
#define BYTES_PER_THREAD ((int64_t)2 << 20)

// threads.c. Calls `work` on ranges that cover [0, count), from as many threads as pay for a copy
// of `nbytes`, the caller's first.
typedef void relayout_work(const void *context, int64_t begin, int64_t end);
void relayout_share_out(relayout_work *work, const void *context, int64_t count, int64_t nbytes);

#endif
