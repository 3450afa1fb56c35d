/* The package's side of <dlpack_bridge/python.h>: tensors that an extension holds. */
#ifndef DLB_KERNELS_H
#define DLB_KERNELS_H

#include "../conversion/conversion.h"

#include <dlpack_bridge/python.h>

typedef struct {
    dlb_tensor visible; /* filled in once it is accepted */
    _Atomic Py_ssize_t references;
    Tensor *tensor;
    PyObject *source; /* the caller's object; NULL for memory that we allocated */
    DispatchEntry *entry;
    /* Those of its contract or, for memory that we allocated, of its way back to the caller. */
    Requirements *reqs;
    unsigned found; /* its mismatches, until it is accepted */
    Orphan orphan;
} Held;

/* api.c */
/* Steals both. */
Held *hold(Tensor *tensor, Requirements *reqs);
void show_to_extension(Held *held);
void drop_held(Held *held); /* the last reference, from a thread that may run Python */

/* contracts.c */
Requirements *requirements_of_contract(const dlb_contract *contract, bool writable);

/* inputs.c */
/* Steals `reqs`. */
Held *inspect_argument(PyObject *source, Requirements *reqs, dlb_verdict_ *verdict);
int accept_argument(Held *held);

/* results.c */
Held *make_empty(const Held *like, int32_t ndim, const int64_t *shape,
                 const dlb_contract *contract);
PyObject *answer_with(const Held *held);

#endif
