/* The package's side of <dlpack_bridge/python.h>: tensors that an extension holds. */
#ifndef DLB_KERNELS_H
#define DLB_KERNELS_H

#include "../exchange.h"

#include <dlpack_bridge/python.h>

typedef struct {
    dlb_tensor visible; /* filled in once it is accepted */
    _Atomic Py_ssize_t references;
    Tensor *tensor;
    PyObject *source; /* the caller's object, with its route; NULL for memory that we allocated */
    Route *route;
    Need *need;     /* that of its contract; for our own memory, that of convert to the caller */
    unsigned found; /* its obstacles, until it is accepted */
    Orphan orphan;
} Held;

/* api.c */
/* Steals both. */
Held *hold(Tensor *tensor, Need *need);
void show_to_extension(Held *held);
void drop_held(Held *held); /* the last reference, from a thread that may run Python */

/* needs.c */
Need *need_of_contract(const dlb_contract *contract, bool writable);

/* arguments.c */
/* Steals `need`. */
Held *inspect_argument(PyObject *source, Need *need, dlb_verdict_ *verdict);
int accept_argument(Held *held);

/* results.c */
Held *make_empty(const Held *like, int32_t ndim, const int64_t *shape,
                 const dlb_contract *contract);
PyObject *answer_with(const Held *held);

#endif
