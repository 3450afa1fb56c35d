/* The package's side of <dlpack_bridge/python.h>: tensors that an extension holds. */
#ifndef DLB_KERNELS_H
#define DLB_KERNELS_H

#include "../conversion/conversion.h"

#include <dlpack_bridge/python.h>

typedef struct {
    dlb_tensor visible; /* filled in once it is accepted */
    _Atomic Py_ssize_t references;
    Tensor *tensor;
    PyObject *source; /* the caller's object; NULL for a tensor that the kernel made */
    DispatchEntry *entry;
    /* Those of its contract or, if it has no source, of its way back to the caller. */
    Requirements *reqs;
    unsigned found; /* its mismatches, until it is accepted */
    bool is_fresh;  /* we allocated its memory */
    bool has_view;  /* through which the kernel could still write to it */
    Orphan orphan;
} Held;

/* api.c */
extern const dlb_api_ kernel_api;
/* Steals both. */
Held *hold(Tensor *tensor, Requirements *reqs);
void show_to_extension(Held *held);
void drop_held(Held *held); /* the last reference, from a thread that may run Python */

/* contracts.c */
Requirements *requirements_of_contract(const dlb_contract *contract, bool writable);

/* inputs.c */
/* Steals `reqs`. */
Held *inspect_argument(PyObject *source, Requirements *reqs, dlb_verdict_ *verdict);
Held *import_argument(PyObject *source, Requirements *reqs); /* the same, but checks no term */
int check_argument(Held *held);
int accept_argument(Held *held);

/* results.c */
Held *make_empty(const Held *like, int32_t ndim, const int64_t *shape,
                 const dlb_contract *contract);
Held *make_result(const Held *like, Tensor *meta, const dlb_contract *contract);
Held *make_view(const Held *base, const DLTensor *layout);
Held *hold_beside(const Held *like, Tensor *tensor); /* it goes back the way that `like` came */
PyObject *answer_with(const Held *held);

/* scalars.c */
static inline bool is_own_scalar(PyObject *x) {
    return PyFloat_CheckExact(x) || PyLong_Check(x) || PyUnicode_Check(x);
}
bool integer_fits(const dlb_parameter_ *parameter, int64_t value, bool is_unsigned);
/* `given` is a bool, an int, a float or a str, and a text is borrowed from it. */
int parse_scalar(const dlb_parameter_ *parameter, PyObject *given, dlb_value_ *value);

/* declared.c */
typedef struct {
    PyObject_VAR_HEAD
    const dlb_overload_ *overloads[];
} Kernel;
int define_overload(PyObject *module, const dlb_overload_ *overload);

/* call.c */
PyObject *call_kernel(PyObject *self, PyObject *args, PyObject *kwargs);
/* Allocates the parameters whose bits are set in `results` like the examples, in the framework of
 * the first tensor, and returns them as a tuple. `args` has all the others. */
PyObject *apply_kernel(PyObject *kernel, uint64_t results, PyObject *args, PyObject *examples);

/* xla.c */
int register_for_xla(uint64_t id, const dlb_overload_ *overload);

#endif
