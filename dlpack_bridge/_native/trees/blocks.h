/* Memory for the tables of one walk. */
#ifndef DLB_BLOCKS_H
#define DLB_BLOCKS_H

#include "../core.h"

/* Room for `count` items of `size` bytes. */
void *new_block(size_t count, size_t size);
void *new_zeroed_block(size_t count, size_t size);
void free_block(void *block); /* which may be NULL */

#endif
