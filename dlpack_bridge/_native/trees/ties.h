/* The results of one tree so far, so that leaves which are one view of one memory get one result.
 */
#ifndef DLB_TIES_H
#define DLB_TIES_H

#include "../conversion/conversion.h"

typedef struct Ties Ties;
extern PyTypeObject TiesType;

/* ties.c */
Ties *new_ties(Py_ssize_t leaf_count);
/* `finish`, unless an earlier leaf has the result. */
PyObject *finish_once(Requirements *reqs, const DispatchEntry *entry, PyObject *source,
                      Tensor *tensor, Ties *ties);

/* conversion/sources.c */
Py_NO_INLINE PyObject *convert_leaf(Requirements *reqs, PyObject *source, Ties *ties);

#endif
