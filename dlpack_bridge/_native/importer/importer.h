/* A DispatchEntry says how to import one type of source. Python builds it on the type's first
 * import, from the `Source` of _adapters/source.py and the `Guard`s of _adapters/guards.py. Those
 * two files describe the fields. */
#ifndef DLB_IMPORTER_H
#define DLB_IMPORTER_H

#include "../record.h"

#define GUARD_LIMIT 31
#define STATE_CHECK_LIMIT 4
/* What a tensor may have beside its values, and an export would drop. */
enum { STATE_GRADIENT = 1, STATE_MASK = 2, STATE_TRACE = 4, STATE_ALL = 7 };
/* Whether a type's __dlpack__ is passed `max_version`. */
enum { VERSION_UNTRIED, VERSION_ALWAYS, VERSION_REJECTED, VERSION_NEVER };

typedef struct {
    PyObject *question, *arguments, *usual;
    Py_ssize_t position; /* at which a dict had the key, when the entry was built */
} StateCheck;

/* A callable, a method or an attribute, to be asked of a source. One that is written in C is called
 * directly: the generic call would double its cost. */
typedef struct {
    PyObject *object;    /* or NULL */
    PyTypeObject *owner; /* of the C getter or method, if it is one */
    getter get;
    PyCFunction method, function;
    void *closure; /* of the getter, or the function's `self` */
} Getter;

typedef struct {
    Getter test;
    PyObject *remedy, *detach;
    int negate, copies, state;
    uint64_t below_address;
} Guard;

typedef uint32_t GuardSet; /* a bit for each guard of an entry */

typedef struct DispatchEntry {
    Record record;
    PyObject *adapter, *source, *streams; /* for Python */
    PyObject *read, *copy_at_once, *export, *unwrap, *storage_address;
    PyObject *like; /* what its tensors stand for as a target, if `is_usual` answers yes */
    Getter storage, has_state, is_usual, will_write;
    const DLPackExchangeAPI *table;
    int is_ndarray, has_dlpack, exports_eagerly, export_may_copy, export_holds_memory, is_read_in_c;
    int unwrap_copies, is_plain_type, is_proxy, is_target, rebinds, adds_bool_bytes,
        may_export_elsewhere;
    _Atomic int version; /* the one field that changes, as producer.c learns about the type */
    unsigned int flags;  /* that its tensors have, although their exports do not say so */
    int state_check_count;
    GuardSet all, before;
    GuardSet about[STATE_ALL + 1]; /* those that protect any of these STATE bits */
    StateCheck state_checks[STATE_CHECK_LIMIT];
    Guard guards[GUARD_LIMIT];
    GuardSet after[DTYPE_SLOTS]; /* by the dtype of the export */
} DispatchEntry;

int convert_getter(PyObject *optional, void *question); /* for "O&" */
PyObject *ask(const Getter *question, PyObject *source);
/* The truth of its answer: 1, 0, or -1 on error. */
int affirms(const Getter *question, PyObject *source);
/* Asks a set of guards in turn. Returns 1 at the first to object, else 0, or -1 on error.
 * `tensor` is the export, if there is one. */
int find_objection(const DispatchEntry *entry, GuardSet set, PyObject *source, const Tensor *tensor,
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

#endif
