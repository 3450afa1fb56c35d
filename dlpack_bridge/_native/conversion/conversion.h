/* The one path of every call: import a source along its DispatchEntry, examine the tensor for what
 * stands between it and a Requirements, then replay the ordinary plan or have Python make one.
 *
 * Python builds all four types from keywords, and they never change. Each holds those keywords'
 * values in `held`, and its other references are borrowed from there. */
#ifndef DLB_CONVERSION_H
#define DLB_CONVERSION_H

#include "../copy/copy.h"
#include "../importer/importer.h"

/* target.c: what a framework takes, and how it is handed over. */
enum { LAYOUTS_ANY, LAYOUTS_NON_NEGATIVE, LAYOUTS_GAPLESS, LAYOUTS_DENSE, LAYOUTS_CONTIGUOUS };
enum { DELIVER_TENSOR, DELIVER_CAPSULE, DELIVER_NDARRAY, DELIVER_BARE_CAPSULE };

typedef struct {
    Record record;
    uint32_t alignments[DTYPE_SLOTS]; /* 0 for a dtype that it does not take as it is */
    unsigned int alignment;           /* the least, for every dtype */
    int layouts, min_rank, max_rank, delivery, legacy;
    const DLPackExchangeAPI *table;
    PyObject *check, *wrap, *frozen_type;
} Target;

unsigned target_mismatches(const Target *target, const Tensor *tensor);
uint64_t target_alignment(const Target *target, const Tensor *tensor);
Tensor *fit_to_target(const Target *target, Tensor *tensor);
int check_for_target(const Target *target, Tensor *fitted);
PyObject *hand_to_target(const Target *target, Tensor *fitted);

/* contract.c: what a Spec requires of the tensor. */
typedef struct {
    Record record;
    dlb_contract terms;
    PyObject *named_axes; /* (axis, name) pairs; after an ellipsis, axes count from the end */
    int names_repeat;
    Dims shape, strides;
    int32_t dim_order[DLB_MAX_NDIM];
    dlb_element_type *dtypes;
} Contract;

Py_NO_INLINE unsigned contract_mismatches(const Contract *contract, const Tensor *tensor);
dlb_status report_mismatch(const Contract *contract, const Tensor *tensor, dlb_error *error);
bool required_strides(const Contract *contract, const Tensor *tensor, int64_t *strides);
bool lay_out_in_order(const Contract *contract, Tensor *meta); /* false if it names no order */
Py_NO_INLINE Tensor *fit_to_contract(const Contract *contract, Tensor *tensor);
Py_NO_INLINE int bind_names(const Contract *contract, const Tensor *tensor, PyObject *extents);

/* requirements.c. A mismatch is only a fact about a tensor. Python says which ones matter to a
 * call, and what fixes each. */
enum {
    MISMATCH_READ_ONLY = TENSOR_READ_ONLY,
    MISMATCH_PADDED = TENSOR_PADDED,
    MISMATCH_META = TENSOR_META,
    MISMATCH_PEEKED = TENSOR_PEEKED,
    MISMATCH_MUTABLE = 1 << 14, /* someone else could write to it */
    MISMATCH_CAST = 1 << 15,    /* its dtype is not among `uncast` */
    MISMATCH_ALWAYS = 1 << 16,  /* every tensor has this, so that the planner is asked */
    MISMATCH_OFF_HOST = 1 << 17,
    MISMATCH_ELSEWHERE = 1 << 18, /* not on the device that was asked for */
    MISMATCH_SHARED = 1 << 19,    /* not a private, writable copy */
    MISMATCH_NOT_DENSE = 1 << 20,
    MISMATCH_OVERLAP = 1 << 21,
    MISMATCH_UNCLEAN_BOOLS = 1 << 22, /* some True is a byte other than 1 */
    /* What the target framework cannot take. */
    MISMATCH_DTYPE = 1 << 23,
    MISMATCH_RANK = 1 << 24,
    MISMATCH_LAYOUT = 1 << 25,
    MISMATCH_ALIGNMENT = 1 << 26,
    MISMATCH_CONTRACT = 1 << 27,        /* it fails the contract, and so would a copy */
    MISMATCH_CONTRACT_LAYOUT = 1 << 28, /* only its strides or its alignment fail the contract */
    MISMATCH_LENT = 1
        << 29, /* it is device memory, which its allocator reuses once it is dropped */
};

typedef struct {
    Record record;
    int64_t serial; /* stands for it in the cache, which then need not keep it alive */
    Target *target; /* or NULL, for a Tensor */
    Contract *contract;
    DLDevice device;
    unsigned int watched;  /* the mismatches that matter */
    unsigned int replayed; /* those that replay.c fixes without the planner */
    unsigned int asserted; /* flags that an opaque result is given */
    int may_discard;       /* the autograd and tracing state that the result may lack */
    int stays_own;         /* the source's framework keeps that state, and makes any write */
    int forbids_copy, has_stream, narrows_by_setting, target_copies, ties;
    int for_sharing;    /* a copy that is replayed is left for `share_leaves` to make */
    PyObject *adapter;  /* the target's, or NULL */
    PyObject *own_type; /* a source of this type is the result */
    PyObject *here;     /* gives the requirements for the device that is current now, or NULL */
    uint8_t uncast[DTYPE_SLOTS];
} Requirements;

static inline bool is_written(const Requirements *reqs) {
    return reqs->contract && reqs->contract->terms.writable;
}

unsigned find_mismatches(const Requirements *reqs, const Tensor *tensor);
void strides_of_copy(const Requirements *reqs, const Tensor *tensor, int64_t *strides);
uint64_t alignment_of_copy(const Requirements *reqs, const Tensor *tensor);
Tensor *final_view(const Requirements *reqs, Tensor *tensor);
bool has_check(const Requirements *reqs);
int check_final_view(const Requirements *reqs, Tensor *fitted);
int check_planned(const Requirements *reqs, Tensor *planned);
int check_for_use(const Requirements *reqs, const Tensor *tensor);
PyObject *deliver_view(const Requirements *reqs, Tensor *fitted);

/* replay.c */
PyObject *finish(Requirements *reqs, PyObject *source, Tensor *tensor);
PyObject *finish_with_mismatches(Requirements *reqs, PyObject *source, Tensor *tensor,
                                 unsigned found);
PyObject *finish_our_own(Requirements *reqs, Tensor *source);

/* sources.c. All but the first are methods of Requirements. */
Py_NO_INLINE PyObject *convert_source(Requirements *reqs, PyObject *source);
PyObject *reqs_convert(PyObject *self, PyObject *source);
PyObject *reqs_convert_once(PyObject *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *reqs_import(PyObject *self, PyObject *source);

/* calls.c */
Requirements *recall_requirements(Hook hook, PyObject *const *args, Py_ssize_t nargs,
                                  PyObject *kwnames);
/* What `source` stands for as a target. NULL with no exception: Python must be asked. */
PyObject *usual_like(const DispatchEntry *entry, PyObject *source);
/* The same for any source. Its framework and device are constant, and so can be remembered. */
PyObject *target_of(const DispatchEntry *entry, PyObject *source);
static inline bool names_a_target(PyObject *to) {
    return PyUnicode_CheckExact(to) || PyModule_CheckExact(to) || PyType_Check(to);
}
int tell_source_of_write(PyObject *source);

/* empty.c */
/* A tensor with the dtype and layout of `meta`, or None if that framework has no allocator. */
PyObject *empty_by_framework(PyObject *to, const Tensor *meta);

/* import.c */
int init_import(void);
Tensor *import_along(DispatchEntry *entry, PyObject *source, Requirements *reqs);
/* Raises if a tape or a trace follows the source. Otherwise 1 if one may be open, else 0. */
int refuse_loss(const DispatchEntry *entry, PyObject *source, Requirements *reqs);
Tensor *import_unless_followed(DispatchEntry *entry, PyObject *source, Requirements *reqs);
bool failed_ordinarily(void);
extern PyMethodDef import_functions[];

#endif
