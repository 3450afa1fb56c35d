// Memory for results.
#define _DEFAULT_SOURCE 1  // madvise

#include "relayout.h"

#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#define ALIGNMENT ((size_t)64)
#define HUGE_PAGE ((size_t)2 << 20)

// Plain malloc, aligned by hand: glibc's aligned allocators split their blocks, so that a freed
// result is often too small for the next one of its size, which then pays for fresh pages.
void *dlb_buffer_alloc(size_t nbytes) {
    size_t alignment = ALIGNMENT;
#ifdef MADV_HUGEPAGE
    // The padding is never touched, so it costs address space alone.
    if (nbytes >= 2 * HUGE_PAGE) alignment = HUGE_PAGE;
#endif
    size_t padding = alignment + sizeof(void *);
    if (nbytes > (size_t)PTRDIFF_MAX - padding) return NULL;
    char *block = malloc(nbytes + padding);
    if (block == NULL) return NULL;
    char *buffer = block + padding - ((uintptr_t)block + padding) % alignment;
    ((void **)buffer)[-1] = block;
#ifdef MADV_HUGEPAGE
    if (alignment == HUGE_PAGE) (void)madvise(buffer, nbytes, MADV_HUGEPAGE);
#endif
    return buffer;
}

void dlb_buffer_free(void *buffer) {
    if (buffer != NULL) free(((void **)buffer)[-1]);
}
