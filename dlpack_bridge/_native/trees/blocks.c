/* A few freed blocks are kept. Whenever glibc is asked for a kibibyte or more, it merges its small
 * free chunks, and each tensor that PyTorch then makes takes a quarter longer. */
#include "blocks.h"

#define SMALLEST 256
#define SIZES 8 /* each is twice the one before, and no larger block is kept */
#define SPARES Py_MIN(SPARE_LIMIT, 4)

typedef struct Header {
    struct Header *next;
    size_t size; /* as an index */
} Header;

static struct {
    Header *first;
    int count;
} spares[SIZES];

void *new_block(size_t count, size_t size) {
    if (count > (size_t)PY_SSIZE_T_MAX / 2 / size) return PyErr_NoMemory();
    size_t bytes = sizeof(Header) + count * size, at = SPARES ? 0 : SIZES;
    while (at < SIZES && (size_t)SMALLEST << at < bytes) at++;
    Header *header = at < SIZES ? spares[at].first : NULL;
    if (header) {
        spares[at].first = header->next;
        spares[at].count--;
    } else if (!(header = PyMem_Malloc(at < SIZES ? (size_t)SMALLEST << at : bytes))) {
        return PyErr_NoMemory();
    }
    header->size = at;
    return header + 1;
}

void *new_zeroed_block(size_t count, size_t size) {
    void *block = new_block(count, size);
    return block ? memset(block, 0, count * size) : NULL;
}

void free_block(void *block) {
    if (!block) return;
    Header *header = (Header *)block - 1;
    size_t at = header->size;
    if (at < SIZES && spares[at].count < SPARES) {
        header->next = spares[at].first;
        spares[at].first = header;
        spares[at].count++;
    } else {
        PyMem_Free(header);
    }
}
