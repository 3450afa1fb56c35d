/* Allocating host tensors, and copying or casting between them. */
#ifndef DLB_COPY_H
#define DLB_COPY_H

#include "../core.h"

/* Below this, handing over the GIL costs more than the copy. */
#define RELEASE_GIL_BYTES (64 * 1024)
#define BUFFER_ALIGNMENT 64

static inline bool same_shape(const DLTensor *a, const DLTensor *b) {
    return a->ndim == b->ndim && !memcmp(a->shape, b->shape, (size_t)a->ndim * sizeof(int64_t));
}

/* copy.c */
extern _Atomic int tracker_count; /* of the blocks of track_copies that are open, in any thread */
static inline bool is_tracking(void) {
    return atomic_load_explicit(&tracker_count, memory_order_relaxed) != 0;
}
void nearest_dense_strides(const Tensor *tensor, int64_t *strides);
Tensor *meta_on_host(dlb_layout layout, ElementType type);
/* Of a private, writable copy in host memory. */
Tensor *meta_of_copy(const Tensor *source, const int64_t *strides);
/* These are for a meta tensor that nobody else holds. The buffer is aligned to BUFFER_ALIGNMENT. */
uint64_t bytes_needed(const Tensor *meta, uint64_t align);
void place_in(Tensor *meta, char *buffer, uint64_t align);
int give_memory(Tensor *meta, uint64_t align); /* both, with a buffer of its own */
/* Gives new memory its values. Its strides must not overlap. If the dtypes differ it casts, for
 * which `can_cast` must hold and the strides be dense and not negative. */
int fill_copy(const Tensor *copy, const Tensor *source);
int make_copy(Tensor *meta, const Tensor *source, uint64_t align); /* memory, and then values */
/* A copy that is planned for `share`, and not made yet, has its source as its context. */
static inline bool is_postponed(const Tensor *tensor) {
    return (tensor->flags & TENSOR_META) && tensor->context &&
           Py_IS_TYPE(tensor->context, &TensorType);
}
bool has_own_buffer(
    const Tensor *tensor); /* from give_memory, so that its release runs no Python */
enum { DIFFERENT_DEVICE = 1, DIFFERENT_DTYPE, DIFFERENT_SHAPE };
int find_difference(const Tensor *destination, const Tensor *source); /* 0 if there is none */
/* 1 if the source had to be copied aside first, else 0, or -1 on error. */
int overwrite(const Tensor *destination, const Tensor *source);
/* It checks nothing, and needs no GIL. The result has the source's shape and dtype. */
void copy_whole_bytes(char *result, const int64_t *strides, const Tensor *source);

/* replicas.c */
Tensor *meta_of_replica(const Tensor *source);
int fill_replica(const Tensor *replica, const Tensor *source);

/* cast.c */
struct dlb_cast_rule;
bool can_cast(DLDataType from, DLDataType to); /* false if they are the same */
/* Borrowed. Only the first call for a pair runs Python. With `is_exact`, an integer that a float
 * might round does not fit it. */
const struct dlb_cast_rule *cast_rule(DLDataType from, DLDataType to, bool is_exact);
int cast_values(const struct dlb_cast_rule *rule, const Tensor *result, const Tensor *source);
/* Casts as `dlb_run_cast` does, and needs no GIL. `result` may be NULL, and `strides` then give
 * only the order in which to look for a misfit. */
int64_t first_misfit(const struct dlb_cast_rule *rule, char *result, const int64_t *strides,
                     const Tensor *source);

/* joining.c. Fills the memory of a new, dense tensor from its parts in turn. */
typedef struct {
    Tensor *whole;
    int64_t start; /* of the next part, in elements */
    int may_cast, is_exact;
} Filler;
/* 1 if it has copied the part, 0 if that is left to Python, or -1 on error. It keeps the GIL. */
int fill_next(Filler *filler, const Tensor *part);

/* bools.c */
bool has_unclean_bools(const Tensor *tensor);
void clean_bools(const Tensor *tensor); /* makes each True a 1, in place */

extern PyMethodDef bool_functions[], copy_functions[], cast_functions[], join_functions[],
    replica_functions[], setting_functions[];

#endif
