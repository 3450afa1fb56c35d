// Memory for results.
#define _DEFAULT_SOURCE 1  // madvise

#include "relayout.h"

#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#define ALIGNMENT ((size_t)64)
#define PAGE ((size_t)4 << 10)
#define HUGE_PAGE ((size_t)2 << 20)
// glibc keeps freed blocks of up to this size. A larger one comes as fresh pages every time.
#define LARGEST_KEPT ((size_t)32 << 20)

// Plain malloc, aligned by hand: glibc's aligned allocators split their blocks, so that a freed
// result is often too small for the next one of its size, which then pays for fresh pages.
void *dlb_buffer_alloc(size_t nbytes) {
    size_t alignment = ALIGNMENT;
#ifdef MADV_HUGEPAGE
    // The padding is never touched, so it costs address space alone.
    const bool huge = nbytes >= 2 * HUGE_PAGE;
    const bool barely_kept = nbytes < LARGEST_KEPT && nbytes + HUGE_PAGE + 2 * PAGE >= LARGEST_KEPT;
    if (huge && !barely_kept) alignment = HUGE_PAGE;
#endif
    size_t padding = alignment + sizeof(void *);
    if (nbytes > (size_t)PTRDIFF_MAX - padding) return NULL;
    char *block = malloc(nbytes + padding);
    if (block == NULL) return NULL;
    char *buffer = block + padding - ((uintptr_t)block + padding) % alignment;
    ((void **)buffer)[-1] = block;
#ifdef MADV_HUGEPAGE
    const size_t lead = (0 - (uintptr_t)buffer) % HUGE_PAGE;
    if (huge) (void)madvise(buffer + lead, nbytes - lead, MADV_HUGEPAGE);
#endif
    return buffer;
}

void dlb_buffer_free(void *buffer) {
    if (buffer != NULL) free(((void **)buffer)[-1]);
}
