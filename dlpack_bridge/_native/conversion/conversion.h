/* The one path of every call: import a source along its DispatchEntry, examine the tensor for what
 * stands between it and a Requirements, then replay the ordinary plan or have Python make one.
 *
 * Python builds all four types from keywords, and they never change. Each holds those keywords'
 * values in `held`, and its other references are borrowed from there. */
#ifndef DLB_CONVERSION_H
#define DLB_CONVERSION_H

#include "../core.h"

typedef struct {
    PyObject_HEAD
    PyObject *held;
} Record;
#define RECORD_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC)

static inline void *new_record(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Record *record = (Record *)type->tp_alloc(type, 0);
    if (record && !(record->held = hold_arguments(args, kwargs))) Py_CLEAR(record);
    return record;
}

static inline int traverse_record(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Record *)self)->held);
    return 0;
}

static inline void dealloc_record(PyObject *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Record *)self)->held);
    Py_TYPE(self)->tp_free(self);
}

/* For "O&": None becomes NULL. */
static inline int convert_optional(PyObject *object, void *out) {
    *(PyObject **)out = object == Py_None ? NULL : object;
    return 1;
}

/* dispatch entry.c: how to import one type of source. _adapters/source.py describes the fields. */
#define GUARD_LIMIT 8
#define STATE_CHECK_LIMIT 4
enum { ASK_BEFORE, ASK_AFTER, ASK_ON_FAILURE };
/* What a tensor may carry, and DLPack cannot. */
enum { STATE_GRADIENT = 1, STATE_MASK = 2, STATE_TRACE = 4, STATE_ALL = 7 };

typedef struct {
    PyObject *question, *arguments, *usual;
} StateCheck;

/* A callable, a method or an attribute, to be asked of a source. One that is written in C is called
 * directly: the generic call would double its cost. */
typedef struct {
    PyObject *object;    /* or NULL */
    PyTypeObject *owner; /* of the C function, if there is one */
    getter get;
    PyCFunction method;
    void *closure;
} Getter;

typedef struct {
    Getter test;
    PyObject *remedy, *detach;
    int unless, state;
    uint64_t below_address;
} Guard;

typedef struct DispatchEntry {
    Record record;
    PyObject *adapter, *source, *streams; /* for Python */
    PyObject *export, *unwrap, *storage_address, *will_write;
    PyObject *like; /* what its tensors stand for as a target, if `is_usual` answers yes */
    Getter storage, has_state, is_usual;
    const DLPackExchangeAPI *table;
    int is_ndarray, has_dlpack, lends_buffer, exports_eagerly, takes_version, takes_copy;
    int unwrap_copies, is_proxy, is_target, rebinds, adds_bool_bytes, may_export_elsewhere;
    int export_holds_memory, state_check_count;
    unsigned int flags; /* that its tensors have, although their exports do not say so */
    StateCheck state_checks[STATE_CHECK_LIMIT];
    Guard guards[GUARD_LIMIT];
    /* Sets of guards, a bit for each. */
    uint8_t all, before, after[DTYPE_SLOTS], about[STATE_ALL + 1];
} DispatchEntry;

int convert_getter(PyObject *optional, void *question); /* for "O&" */
PyObject *ask(const Getter *question, PyObject *source);
/* The truth of its answer: 1, 0, or -1 on error. */
int affirms(const Getter *question, PyObject *source);
/* Asks a set of guards in turn. Returns 1 at the first to object, else 0, or -1 on error.
 * `tensor` is the export, if there is one. */
int find_objection(const DispatchEntry *entry, unsigned set, PyObject *source, const Tensor *tensor,
                   const Guard **objector);
/* Whether the framework may be recording what is done with its tensors: 1, 0, or -1 on error. */
int may_be_tracing(const DispatchEntry *entry);
/* Tells the source's framework that its memory is written, so that autograd notices. */
int tell_of_write(const DispatchEntry *entry, PyObject *source);

/* Sets `bits` in the slot of each of `dtypes`, or in every slot for None. */
int add_for_dtypes(PyObject *dtypes, uint8_t bits, uint8_t sets[DTYPE_SLOTS]);

/* storage.c */
bool lies_within(const Tensor *tensor, const DispatchEntry *entry, PyObject *storage);
/* The tensor must have a resource, so that its views hold it, and must itself hold `storage`. */
void watch_storage(Tensor *tensor, const DispatchEntry *entry, PyObject *storage);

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
    int forbids_copy, has_stream, target_copies, ties;
    PyObject *adapter;  /* the target's, or NULL */
    PyObject *own_type; /* a source of this type is the result */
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
PyObject *reqs_conform(PyObject *self, PyObject *const *args, Py_ssize_t nargs);

/* calls.c */
Requirements *recall_requirements(Hook hook, PyObject *const *args, Py_ssize_t nargs,
                                  PyObject *kwnames);
/* What `source` stands for as a target. NULL with no exception: Python must be asked. */
PyObject *usual_like(const DispatchEntry *entry, PyObject *source);

/* import.c */
int init_import(void);
Tensor *import_along(DispatchEntry *entry, PyObject *source, Requirements *reqs);
/* Raises if a tape or a trace follows the source. Otherwise 1 if a sign showed, else 0. */
int refuse_loss(const DispatchEntry *entry, PyObject *source, Requirements *reqs);
Tensor *import_unless_followed(DispatchEntry *entry, PyObject *source, Requirements *reqs);
bool failed_ordinarily(void);
extern PyMethodDef import_functions[];

#endif
