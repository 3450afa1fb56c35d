/* Tensors in shared memory. Only Linux has it; elsewhere `share` makes read-only copies. */
#ifndef DLB_SHARING_H
#define DLB_SHARING_H

#include "../trees/trees.h"
#include "arena/arena.h"

/* placing.c */
/* Puts a tensor in shared memory in the place of each converted leaf, which the caller owns. */
Py_NO_INLINE int share_leaves(const TreeDef *treedef, PyObject **leaves);
Py_NO_INLINE int give_shared_memory(Tensor *meta, uint64_t align); /* as `give_memory` does */

/* blocks.c */
int add_sharing(PyObject *module);

#ifdef __linux__
typedef struct {
    PyObject_HEAD
    Arena *arena;
} ArenaObject;

/* The owner of a tensor in shared memory. */
typedef struct {
    PyObject_HEAD
    SharedHold *hold;
} Block;
extern PyTypeObject ArenaType, BlockType;

Block *new_shared_block(uint64_t size);
Block *block_with(SharedHold *hold); /* it takes over one user */
bool lies_in(const Tensor *tensor, const Block *block);
/* NULL with no exception: the tensor lies in none. `likely` may be NULL. */
Block *find_block(const Tensor *tensor, Block *likely);
/* Raises for an errno, and returns NULL. `arena` may be NULL. */
DLB_RARE void *refuse_sharing(int error, Arena *arena, uint64_t size);

/* handles.c */
PyObject *block_handle(PyObject *block, PyObject *nothing);
PyObject *redeem_handle(PyObject *arena, PyObject *handle);
PyObject *view_in_block(PyObject *block, PyObject *args, PyObject *kwargs);
extern PyMethodDef handle_functions[];
#endif

#endif
