/* What the extension's files share. A function that returns a pointer returns a new reference, or
 * NULL with an exception set, unless its comment says otherwise. */
#ifndef DLB_CORE_H
#define DLB_CORE_H

#include "compat.h"

#include <dlpack_bridge/dlpack_bridge.h>
#include <stdatomic.h>

enum {
    TENSOR_READ_ONLY = DLPACK_FLAG_BITMASK_READ_ONLY,
    TENSOR_IS_COPY = DLPACK_FLAG_BITMASK_IS_COPIED,
    TENSOR_PADDED = DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED,
    /* An opaque tensor's strides say nothing about its storage until the caller asserts so. */
    TENSOR_ASSERTED_NON_OVERLAPPING = 1 << 8,
    TENSOR_ASSERTED_DENSE = 1 << 9,
    /* These two only describe memory, and so do their views. Nothing may read or export them. */
    TENSOR_META = 1 << 10,   /* the memory has yet to be made */
    TENSOR_PEEKED = 1 << 11, /* it is in a capsule that is not consumed yet: the owner */
    TENSOR_NO_MEMORY = TENSOR_META | TENSOR_PEEKED,
    TENSOR_IMMUTABLE = 1 << 12, /* nobody can write to it; read-only says only that we cannot */
};

/* The two objects are borrowed: the tensor holds the storage, and so its method. */
typedef struct {
    PyObject *object;
    PyObject *address;   /* or NULL */
    void *start;         /* of its bytes, at the import */
    struct Bytes *bytes; /* our share in them, once their address has left us; or NULL */
} Storage;

typedef struct Tensor {
    PyObject_VAR_HEAD
    DLTensor view; /* shape and strides point into dims */
    dlb_extent extent;
    uint32_t flags;
    PyObject *owner;                 /* keeps the memory alive, or NULL */
    void *resource;                  /* likewise, until release(resource) */
    void (*release)(void *resource); /* or NULL */
    PyObject *context;               /* pending device work, or how to make a meta tensor */
    Storage *storage;                /* its own, that of the tensor which it views, or NULL */
    Storage own_storage;
    PyObject *weak_references;
    struct Tensor *next_to_free;
    int64_t dims[];
} Tensor;

extern PyTypeObject TensorType, DispatchEntryType, TargetType, ContractType, RequirementsType,
    SpecBaseType;

/* A framework's class is most often written in Python, directly on a base that is written in C. */
static inline bool is_instance(PyObject *object, PyTypeObject *type) {
    return Py_TYPE(object)->tp_base == type || PyObject_TypeCheck(object, type);
}

static inline dlb_layout layout_of(const Tensor *tensor) {
    return (dlb_layout){tensor->view.ndim, tensor->view.shape, tensor->view.strides};
}

static inline bool is_on_host(const Tensor *tensor) {
    DLDevice device = tensor->view.device;
    return device.device_type == kDLCPU || dlb_memory_of(device) == DLB_MEMORY_HOST;
}

static inline bool is_opaque(const Tensor *tensor) {
    return dlb_memory_of(tensor->view.device) == DLB_MEMORY_OPAQUE;
}

static inline int64_t element_bits(const Tensor *tensor) {
    return dlb_element_bits(tensor->view.dtype, tensor->flags);
}

/* The stride rule, for every way out: shape (1,) leaves with strides (1,), all else as it came. */
static inline const int64_t *exported_strides(const Tensor *tensor) {
    static const int64_t unit[1] = {1};
    return tensor->view.ndim == 1 && tensor->view.shape[0] == 1 ? unit : tensor->view.strides;
}

/* DLPack asks that a tensor with no elements have no address. */
static inline void describe_for_export(const Tensor *tensor, DLTensor *view) {
    *view = tensor->view;
    view->strides = (int64_t *)exported_strides(tensor);
    if (tensor->extent.size == 0 && !is_opaque(tensor)) view->data = NULL;
}

/* A small index for each valid dtype of one lane, and a last one for all with more. */
#define DTYPE_SLOTS (DLB_DTYPE_CODES * 16 + 1)
static inline int dtype_slot(DLDataType dtype, bool padded) {
    static const uint8_t widths[256] = {[2] = 1,  [4] = 2,  [8] = 3,  [16] = 4,
                                        [32] = 5, [64] = 6, [128] = 7};
    int width = widths[dtype.bits];
    return dtype.lanes == 1 ? dtype.code * 16 + padded * 8 + width : DTYPE_SLOTS - 1;
}

/* A dtype in one word, which threads can share without a lock. */
typedef union {
    uint32_t word; /* 0 until known */
    struct {
        uint8_t code, bits, flags;
        uint8_t shift; /* its size is 1 << shift bytes, which spares a division */
    };
} KnownType;

/* hooks.c: everything that C uses of Python, by its dotted name in _hooks.py. */
#define HOOKS(X)                                                   \
    X(HOOK_BRIDGE_ERROR, errors.BridgeError)                       \
    X(HOOK_INVALID_TENSOR_ERROR, errors.InvalidTensorError)        \
    X(HOOK_LAYOUT_ERROR, errors.LayoutError)                       \
    X(HOOK_DTYPE_ERROR, errors.DTypeError)                         \
    X(HOOK_DEVICE_ERROR, errors.DeviceError)                       \
    X(HOOK_READ_ONLY_ERROR, errors.ReadOnlyError)                  \
    X(HOOK_DTYPE, dtype.from_fields)                               \
    X(HOOK_DTYPE_FROM_NUMPY, dtype.from_numpy)                     \
    X(HOOK_DTYPE_TO_NUMPY, dtype.to_numpy)                         \
    X(HOOK_DTYPE_OF_BUFFER, byte_strided.dtype_of_buffer)          \
    X(HOOK_DEVICE, device.from_fields)                             \
    X(HOOK_LAYOUT, layout.Layout)                                  \
    X(HOOK_REPR, views.describe)                                   \
    X(HOOK_ITEM, values.item)                                      \
    X(HOOK_TO_LIST, values.to_list)                                \
    X(HOOK_AS_NUMBER, values.as_number)                            \
    X(HOOK_COMPARE, values.compare)                                \
    X(HOOK_ARRAY, export.as_array)                                 \
    X(HOOK_CUDA_ARRAY_INTERFACE, export.cuda_array_interface)      \
    X(HOOK_DEEP_COPY, _pickling.deep_copy)                         \
    X(HOOK_REDUCE, _pickling.reduce)                               \
    X(HOOK_ORDER_FOR_TABLE, export.order_for_table)                \
    X(HOOK_IS_CONSTANT, requirements.is_constant)                  \
    X(HOOK_STREAM_HANDLE, streams.handle_of)                       \
    X(HOOK_CANONICAL_DEVICE, device_names.canonical)               \
    X(HOOK_LIKE, targets.like)                                     \
    X(HOOK_FROM_DLPACK, from_dlpack)                               \
    X(HOOK_TO_DLPACK, to_dlpack)                                   \
    X(HOOK_DLPACK, __dlpack__)                                     \
    X(HOOK_CONVERT, convert)                                       \
    X(HOOK_REQUIRE, require)                                       \
    X(HOOK_SPEC_REQUIRE, requirements.overridden)                  \
    X(HOOK_COPYTO_DESTINATION, copyto.DESTINATION)                 \
    X(HOOK_COPYTO_SOURCE, requirements.AS_IT_IS)                   \
    X(HOOK_FROM_POINTER, from_pointer)                             \
    X(HOOK_DLTENSOR, dltensor)                                     \
    X(HOOK_READY_FOR_DLTENSOR, export.ready_for_dltensor)          \
    X(HOOK_POINTER_MAKER, pointer_maker)                           \
    X(HOOK_FOR_KERNEL, kernels.for_kernel)                         \
    X(HOOK_STREAM_FOR_KERNEL, kernels.stream_for_kernel)           \
    X(HOOK_CALLER_OF, kernels.caller_of)                           \
    X(HOOK_EMPTY_FOR_KERNEL, kernels.empty_for_kernel)             \
    X(HOOK_ANSWER_FROM_DEVICE, kernels.answer_from_device)         \
    X(HOOK_COPYING, kernels.copying)                               \
    X(HOOK_DECLARE, declared.declare)                              \
    X(HOOK_AS_SCALAR, declared.as_scalar)                          \
    X(HOOK_PARSE_DTYPE, DType)                                     \
    X(HOOK_OWN_ALLOCATOR, empty.own_allocator)                     \
    X(HOOK_ENTRY_FOR, importing.entry_for)                         \
    X(HOOK_TYPE_REJECTS_VERSION, third_party.type_rejects_version) \
    X(HOOK_STREAM_TO_ASK, importing.stream_to_ask)                 \
    X(HOOK_ARRIVED, importing.arrived)                             \
    X(HOOK_STREAM_POLICY, importing.stream_policy)                 \
    X(HOOK_POINTER_ARRIVED, importing.pointer_arrived)             \
    X(HOOK_IMPORT_BYTE_STRIDED, byte_strided.import_array)         \
    X(HOOK_IMPORT_CUDA_INTERFACE, importing.by_cuda_interface)     \
    X(HOOK_IMPORT_INTERFACE, importing.by_interface)               \
    X(HOOK_STAND_IN, choice.stand_in)                              \
    X(HOOK_TERMS_AT_ONCE, importing.terms_at_once)                 \
    X(HOOK_NOTE_AT_ONCE, importing.note_at_once)                   \
    X(HOOK_ARRIVED_AS_COPY, importing.arrived_as_copy)             \
    X(HOOK_EXPORT_FAILED, importing.export_failed)                 \
    X(HOOK_REFUSE_LOSS, importing.refuse_loss)                     \
    X(HOOK_CONVERT_OWN, same_framework.convert_own)                \
    X(HOOK_CONVERT_REFUSED, same_framework.convert_refused)        \
    X(HOOK_ORDER_STEP, replay.order_step)                          \
    X(HOOK_CAST_TO, replay.cast_to)                                \
    X(HOOK_PLAN_EMPTY, empty.plan_empty)                           \
    X(HOOK_EXTENTS, empty.extents)                                 \
    X(HOOK_REFUSE_SHAPE, empty.refuse_shape)                       \
    X(HOOK_DTYPE_OF_LIKE, empty.dtype_of)                          \
    X(HOOK_ALLOCATE, empty.allocate)                               \
    X(HOOK_LOOKING, requirements.LOOKING)                          \
    X(HOOK_DELIVERY_FAILED, Requirements.delivery_failed)          \
    X(HOOK_EXECUTE, execute.execute)                               \
    X(HOOK_PREPARE_COPYTO, copyto.prepared)                        \
    X(HOOK_REBIND, copyto.rebind)                                  \
    X(HOOK_NOTE_REPLAYED, replay.note_copies)                      \
    X(HOOK_NOTE_COPYTO, copyto.note)                               \
    X(HOOK_HOME_ARENA, _sharing.arenas.home)                       \
    X(HOOK_REFUSE_SHARING, _sharing.refusals.refuse)               \
    X(HOOK_NOTE_SHARED, _sharing.share.note_copied)                \
    X(HOOK_CAST_LIMITS, casting.limits_for_engine)                 \
    X(HOOK_REFUSE_VALUE, casting.refuse_value)
#define HOOK_ENUMERATOR(hook, name) hook,
typedef enum { HOOKS(HOOK_ENUMERATOR) HOOK_COUNT } Hook;
/* While a compiled function runs, Dynamo evaluates every frame, and would compile ours. */
bool frames_are_watched(void);
PyObject *find_hook(Hook hook);     /* borrowed */
PyObject *find_function(Hook hook); /* the same, for one that is about to be called */
DLB_RARE PyObject *call_hook(Hook hook, const char *tuple_format, ...);
/* Steals `object`, and gives it back if it has that type. */
void *expect_type(PyObject *object, PyTypeObject *type);
/* Calls hook(first, second, error). The pending error stands unless the hook raises another. */
DLB_RARE void *explain_failure(Hook hook, void *first, void *second);
/* Likewise for owner.method(error, ...), unless it is an interrupt. Returns -1. */
DLB_RARE int tell_of_failure(PyObject *owner, const char *method, const char *tuple_format, ...);
DLB_RARE PyObject *take_exception(void);
DLB_RARE void restore_exception(PyObject *stolen);
Hook error_for(dlb_status status);
/* Both return NULL. */
DLB_RARE void *raise_error(Hook error, const char *format, ...);
DLB_RARE void *raise_status(dlb_status status, const dlb_error *error);

/* cache.c: what Python has decided. */
/* The hook's answer to these arguments. The hook is called unless the answer is remembered. */
PyObject *recall(Hook hook, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames);
/* Likewise for a question that is all numbers, which `ask(question)` puts to Python. */
PyObject *recall_words(Hook hook, const int64_t *words, Py_ssize_t count,
                       PyObject *(*ask)(const void *), const void *question);
struct DispatchEntry *dispatch_entry(PyObject *source);
extern PyMethodDef cache_functions[];

/* parsing.c */
// clang-format off
#define NAMES(X)                                                                             \
    X(address) X(byte_offset) X(copy) X(cpu) X(destination) X(device) X(dl_device) X(dtype)  \
    X(like) X(max_version) X(nbytes) X(order) X(owner) X(readonly) X(shape) X(source)        \
    X(stream) X(stream_of) X(strides) X(to) X(C) X(cache) X(fix) X(start) X(step) X(stop)    \
    X(shared)                                                                                \
    X(__array_interface__) X(__cuda_array_interface__) X(__dlpack__) X(__dlpack_device__)
// clang-format on
#define NAME_ENUMERATOR(name) NAME_##name,
typedef enum { NAMES(NAME_ENUMERATOR) NAME_COUNT } Name;
extern PyObject *names[NAME_COUNT];
typedef struct {
    const char *function;
    int required; /* the first parameters, which alone may be given by position */
    int count;
    Name parameters[9];
} Signature;
typedef struct {
    int32_t count;
    int64_t values[DLB_MAX_NDIM];
} Dims;
typedef dlb_element_type ElementType;
int init_names(void);
DLB_RARE int reject_positional(const char *function, Py_ssize_t nargs, Py_ssize_t least,
                               Py_ssize_t most);
static inline int check_positional(const char *function, Py_ssize_t nargs, Py_ssize_t least,
                                   Py_ssize_t most) {
    return nargs >= least && nargs <= most ? 0 : reject_positional(function, nargs, least, most);
}
/* `values` come with NULL for each required parameter, and the default for each other. */
int parse_arguments(const Signature *signature, PyObject *const *args, Py_ssize_t nargs,
                    PyObject *kwnames, PyObject **values);
/* A tuple of a constructor's keyword arguments, from which the object may then borrow. */
PyObject *hold_arguments(PyObject *args, PyObject *kwargs);
int parse_unsigned(PyObject *number, const char *field, uint64_t limit, uint64_t *value);
int parse_dims(PyObject *sequence, const char *field, Dims *dims);
int parse_dim_order(PyObject *sequence, int32_t ndim, int32_t *dim_order);
int convert_element_type(PyObject *dtype, void *element_type); /* for "O&" */
int convert_device(PyObject *pair, void *device);              /* for "O&" */

PyObject *tuple_of_dims(int32_t count, const int64_t *values);

/* lifetime.c */
/* How many spares of each kind are kept. The GIL guards them; without one, Python's allocator is
 * per thread anyway. A sanitizer must see every free. */
#if defined(Py_GIL_DISABLED) || defined(DLB_SANITIZE)
#define SPARE_LIMIT 0
#else
#define SPARE_LIMIT 32
#endif
Tensor *allocate_tensor(int32_t ndim);
void set_owner(Tensor *tensor, PyObject *owner);
void also_keep(Tensor *tensor, PyObject *stolen); /* for a tensor with no resource yet */
void release_object(void *object);
void dealloc_tensor(PyObject *self);
int traverse_tensor(PyObject *self, visitproc visit, void *arg);
void let_go_of_resource(Tensor *tensor);
void call_deleter(void (*release)(void *), void *resource);
/* A part of whatever a thread that Python does not know may let go of. */
typedef struct Orphan {
    struct Orphan *next;
    void (*drop)(struct Orphan *);
} Orphan;
void free_from_any_thread(Orphan *orphan, void (*drop)(Orphan *));
void free_later(Orphan *orphan, void (*drop)(Orphan *)); /* it never takes the GIL */
void free_orphans(void);
typedef struct Export {
    union {
        DLManagedTensorVersioned versioned;
        DLManagedTensor legacy;
    };
    Tensor *tensor;
    Orphan orphan;
    int64_t dims[];
} Export;
Export *allocate_export(Tensor *tensor);
void free_export(Export *export);                 /* from a thread that may run Python */
void free_export_from_any_thread(Export *export); /* the deleter */

/* tensor.c */
PyObject *dtype_object(DLDataType dtype, bool padded);

/* adopt.c */
Tensor *validate_tensor(Tensor *filled, uint64_t flags); /* steals */
Tensor *tensor_from_descriptor(const DLTensor *descriptor, uint64_t flags);
Tensor *tensor_from_managed(DLManagedTensorVersioned *managed); /* deletes it on failure */
Tensor *tensor_from_fields(PyObject *const *fields, ElementType type, DLDevice device,
                           uint64_t *address);
Tensor *tensor_from_capsule(PyObject *capsule);
bool came_as_legacy(const Tensor *tensor);
Py_NO_INLINE Tensor *peek_capsule(PyObject *capsule);
Tensor *consume_peeked(Tensor *peeked);
extern const char LEGACY_NAME[], VERSIONED_NAME[];
extern PyMethodDef adopt_functions[];

/* views.c */
Tensor *shallow_copy(const Tensor *base); /* the same fields, holding nothing yet */
void share_memory(Tensor *view, Tensor *base);
Py_NO_INLINE Tensor *view_of(Tensor *base);
Tensor *view_holding(Tensor *base, PyObject *other);
Tensor *without_copy_flag(Tensor *tensor);
int check_has_memory(const Tensor *tensor);
extern PyMethodDef view_functions[];

/* storage.c */
DLB_RARE int reject_moved_storage(void);
int check_within_storage(const Tensor *tensor);
static inline int check_storage(const Tensor *tensor) {
    return tensor->storage ? check_within_storage(tensor) : 0;
}
bool storage_is_long_enough(const Tensor *tensor); /* it has a storage */
/* Before its bytes are read or written, or given to someone who will. */
static inline int check_readable(const Tensor *tensor) {
    return check_has_memory(tensor) < 0 ? -1 : check_storage(tensor);
}

/* torch/bytes.c */
/* A storage whose owners cannot be counted may instead be frozen: made to refuse resizes. */
typedef enum { HOLD_IF_COUNTABLE, HOLD_OR_FREEZE } Hold;
void *start_of_storage(PyObject *storage); /* NULL if that is not known */
Py_NO_INLINE int hold_storage_bytes(Storage *storage, Hold how);
bool give_up_share(struct Bytes *bytes); /* true for the last, and they must then be freed */
void free_bytes(void *bytes);
/* Before its address goes to someone who would not notice that its storage has moved. */
static inline int hold_bytes(const Tensor *tensor, Hold how) {
    return tensor->storage && is_on_host(tensor) ? hold_storage_bytes(tensor->storage, how) : 0;
}
extern PyMethodDef torch_bytes_functions[];

/* pointer.c */
/* Steals a tensor that has no producer to ask where it is ready. */
PyObject *with_no_stream(Tensor *tensor);
extern PyMethodDef pointer_functions[];

/* byte_strided.c: these return NULL with no exception for what DLPack cannot describe. */
typedef struct {
    void *data;
    int ndim;
    const Py_ssize_t *shape, *strides;
    Py_ssize_t itemsize;
    bool read_only;
} ByteStrided;
DLB_RARE KnownType known_type(PyObject *stolen_dtype);
Tensor *tensor_from_byte_strided(ByteStrided memory, KnownType type, PyObject *owner);
Tensor *tensor_from_memoryview(PyObject *view);
ByteStrided memory_of_memoryview(PyObject *view);
PyObject *exported_buffer(PyObject *object); /* NULL with no exception: it is no buffer */

/* numpy.c */
int init_numpy(void);
bool is_ndarray(PyObject *object);
bool holds_objects(PyObject *array);
bool is_usual_ndarray(PyObject *array); /* aligned, and in the native byte order */
ByteStrided memory_of_ndarray(PyObject *array);
Tensor *tensor_from_ndarray(PyObject *array); /* NULL with no exception: DLPack cannot say it */
/* For such an array, if it is small. NULL with no exception: it is not, or it needs no copy. */
Tensor *copy_odd_ndarray(PyObject *array, Py_ssize_t most_bytes);
PyObject *numpy_dtype_of(Tensor *tensor); /* borrowed */
PyObject *ndarray_from_tensor(Tensor *tensor);
extern PyMethodDef numpy_functions[];

/* at_once.c */
extern PyMethodDef part_functions[];

/* lists.c */
Tensor *new_host_tensor(dlb_layout layout, ElementType type);
/* NULL with no exception: it is no plain list or number. `is_mixed`: integers became floats. */
Tensor *tensor_from_numbers(PyObject *source, bool *is_mixed);
extern PyMethodDef list_functions[];

/* export.c */
Export *new_export(Tensor *tensor, bool legacy, uint32_t flags);
PyObject *new_capsule(Tensor *tensor, bool legacy, uint32_t flags);
static inline uint32_t forwarded_flags(const Tensor *tensor) {
    return tensor->flags & (TENSOR_READ_ONLY | TENSOR_PADDED);
}
extern PyMethodDef export_functions[];

/* buffer.c */
extern PyBufferProcs tensor_buffer_procs;
void *host_address(const Tensor *tensor);
void exported_byte_strides(const Tensor *tensor, Py_ssize_t *out);

/* table.c */
PyObject *new_table_capsule(void);
const DLPackExchangeAPI *table_in(PyObject *capsule); /* NULL, with no exception, if unusable */

/* calls.c */
PyObject *tensor_dlpack(PyObject *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames);
extern PyMethodDef call_functions[];

/* empty.c */
extern PyMethodDef empty_functions[];

/* binding.c */
extern PyMethodDef binding_functions[];

/* descriptor.c */
extern PyTypeObject DescriptorType;
extern PyMethodDef descriptor_functions[];

/* kernels/api.c */
PyObject *new_api_capsule(void);
/* kernels/declared.c, runner.c and xla.c */
extern PyTypeObject KernelType, RunnerType;
extern PyMethodDef xla_functions[];

/* finalizer.c */
/* Not at shutdown, nor in a forked child of the `process` that loaded it. */
long process_id(void); /* it differs from that of each ancestor */
bool may_call_driver_of(long process);
extern PyTypeObject FinalizerType;

/* opencl.c */
extern PyMethodDef opencl_functions[];

/* storage/files.c */
extern PyMethodDef file_functions[];

/* trees/ */
int add_trees(PyObject *module);

/* geometry.c */
extern PyMethodDef geometry_functions[];

#endif
