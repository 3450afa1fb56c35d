/* XLA's handler for every declared kernel. It runs no Python, and never takes the GIL.
 *
 * A custom call has one attribute, an array of words: the overload's id, two words for each
 * parameter, and then any text. _wrap/kernels/custom_call.py writes it. No word is an address, so a
 * cached or exported program runs in another process. */
#include "kernels.h"
#include "xla_abi.h"

/* The first of a parameter's words. The second is a buffer's index, a value, or for a text the
 * offset of its bytes above their count. */
enum { FROM_NOWHERE, FROM_OPERAND, FROM_RESULT, FROM_LITERAL };
#define BUCKETS 256

typedef struct Registered {
    uint64_t id;
    const dlb_overload_ *overload;
    struct Registered *next;
} Registered;

static _Atomic(Registered *) registered[BUCKETS];  /* it only grows */
static _Atomic(int (*)(int *)) get_current_device; /* the driver's cuCtxGetDevice */

static const dlb_overload_ *find_overload(const Registered *first, uint64_t id) {
    while (first && first->id != id) first = first->next;
    return first ? first->overload : NULL;
}

/* 1 if the id now names this overload, 0 if it names another, or -1 on error. */
int register_for_xla(uint64_t id, const dlb_overload_ *overload) {
    Registered *entry = malloc(sizeof *entry);
    if (!entry) return PyErr_NoMemory(), -1;
    *entry = (Registered){id, overload, atomic_load(&registered[id % BUCKETS])};
    const dlb_overload_ *earlier;
    while (!(earlier = find_overload(entry->next, id))) {
        if (atomic_compare_exchange_weak(&registered[id % BUCKETS], &entry->next, entry)) return 1;
    }
    free(entry);
    return earlier == overload;
}

/* The tensors of one call share a block. A kernel that keeps one must still be able to drop it. */
typedef struct Loan Loan;
typedef struct {
    dlb_tensor visible;
    Loan *loan;
    void *original, *staging; /* XLA's buffer and ours, if XLA's is not aligned enough */
} Lent;
struct Loan {
    _Atomic int references;
    Lent tensors[];
};

static void release_loan(Loan *loan) {
    if (atomic_fetch_sub_explicit(&loan->references, 1, memory_order_acq_rel) == 1) free(loan);
}

static void retain(const dlb_tensor *tensor) {
    atomic_fetch_add_explicit(&((Lent *)tensor)->loan->references, 1, memory_order_relaxed);
}

static void release(const dlb_tensor *tensor) {
    release_loan(((Lent *)tensor)->loan);
}

static PyObject *to_python(const dlb_tensor *Py_UNUSED(tensor)) {
    return raise_error(HOOK_BRIDGE_ERROR, "XLA only lent this tensor, so Python cannot have it");
}

static dlb_status check_disjoint(const dlb_tensor *written, const dlb_tensor *other,
                                 dlb_error *error) {
    return dlb_check_exclusive(&written->dl, written->flags, &other->dl, other->flags, error);
}

/* The headers find the other functions in the package's own table. */
static const dlb_api_ lent_api = {
    .version = DLB_API_VERSION,
    .retain = retain,
    .release = release,
    .to_python = to_python,
    .check_disjoint = check_disjoint,
};

typedef struct {
    const XlaFrame *frame;
    const dlb_overload_ *overload;
    const char *words; /* which need not be aligned */
    size_t size;
    DLDevice device;
    void *stream, *failure;
} Call;

static const char MISMATCH[] = "the custom call does not match the kernel; trace it again";

static DLB_RARE void *fail(Call *call, const char *parameter, const char *message) {
    const char *name = call->overload ? call->overload->name : "a kernel";
    size_t size = strlen(name) + (parameter ? strlen(parameter) : 0) + strlen(message) + 32;
    char *text = malloc(size);
    if (text && parameter) snprintf(text, size, "%s() argument '%s': %s", name, parameter, message);
    if (text && !parameter) snprintf(text, size, "%s: %s", name, message);
    XlaErrorRequest request = {sizeof request, NULL, text ? text : message, XLA_INVALID_ARGUMENT};
    call->failure = call->frame->api->create_error(&request);
    free(text);
    return call->failure;
}

static void report(void *call, const char *message) {
    fail(call, NULL, message);
}

static int64_t word_at(const Call *call, int at) {
    int64_t word;
    memcpy(&word, call->words + 8 * at, sizeof word);
    return word;
}

/* NULL if that parameter has none. */
static const XlaBuffer *buffer_at(const Call *call, int at) {
    int64_t from = word_at(call, 1 + 2 * at), index = word_at(call, 2 + 2 * at);
    const XlaBuffers *buffers =
        from == FROM_OPERAND ? &call->frame->operands : &call->frame->results;
    if ((from != FROM_OPERAND && from != FROM_RESULT) || index < 0 || index >= buffers->count) {
        return NULL;
    }
    return buffers->items[index]->ndim <= DLB_MAX_NDIM ? buffers->items[index] : NULL;
}

/* It has no bits if DLPack lacks it, or if XLA packs it. */
static DLDataType dtype_of(const XlaBuffer *buffer) {
    static const DLDataType dtypes[] = {
        [1] = {kDLBool, 8, 1},
        [2] = {kDLInt, 8, 1},
        [3] = {kDLInt, 16, 1},
        [4] = {kDLInt, 32, 1},
        [5] = {kDLInt, 64, 1},
        [6] = {kDLUInt, 8, 1},
        [7] = {kDLUInt, 16, 1},
        [8] = {kDLUInt, 32, 1},
        [9] = {kDLUInt, 64, 1},
        [10] = {kDLFloat, 16, 1},
        [11] = {kDLFloat, 32, 1},
        [12] = {kDLFloat, 64, 1},
        [15] = {kDLComplex, 64, 1},
        [16] = {kDLBfloat, 16, 1},
        [18] = {kDLComplex, 128, 1},
        [19] = {kDLFloat8_e5m2, 8, 1},
        [20] = {kDLFloat8_e4m3fn, 8, 1},
        [23] = {kDLFloat8_e4m3b11fnuz, 8, 1},
        [24] = {kDLFloat8_e5m2fnuz, 8, 1},
        [25] = {kDLFloat8_e4m3fnuz, 8, 1},
        [28] = {kDLFloat8_e4m3, 8, 1},
        [29] = {kDLFloat8_e3m4, 8, 1},
        [33] = {kDLFloat8_e8m0fnu, 8, 1},
    };
    bool is_listed = buffer->dtype > 0 && buffer->dtype < (int)Py_ARRAY_LENGTH(dtypes);
    return dtypes[is_listed ? buffer->dtype : 0];
}

static size_t bytes_in(const Lent *lent) {
    return (size_t)lent->visible.size * (lent->visible.dl.dtype.bits / 8);
}

/* XLA promises no alignment that a term could name, so on the host we stage a copy. */
static DLB_RARE bool stage(Lent *lent, uint64_t align) {
    if (!(lent->staging = malloc(bytes_in(lent) + align))) return false;
    lent->original = lent->visible.dl.data;
    lent->visible.dl.data = (char *)lent->staging + (-(uintptr_t)lent->staging & (align - 1));
    memcpy(lent->visible.dl.data, lent->original, bytes_in(lent));
    return true;
}

/* The custom call has asked XLA for the contract's order, or else for row-major. */
static const char *lend(const Call *call, const XlaBuffer *buffer, const dlb_contract *contract,
                        Lent *lent, int64_t *dims, dlb_error *error) {
    int32_t ndim = (int32_t)buffer->ndim, order[DLB_MAX_NDIM];
    int64_t size = 1;
    bool is_permuted = contract->order != DLB_ORDER_ANY && contract->order != DLB_ORDER_C;
    if (is_permuted && !dlb_named_dim_order(contract->order, ndim, order)) return MISMATCH;
    for (int32_t axis = 0; axis < ndim; axis++) size *= dims[axis] = buffer->shape[axis];
    dlb_canonical_strides(ndim, dims, is_permuted ? order : NULL, dims + ndim);
    lent->visible = (dlb_tensor){
        {size ? buffer->data : NULL, call->device, ndim, dtype_of(buffer), dims, dims + ndim, 0},
        contract->writable ? 0 : DLPACK_FLAG_BITMASK_READ_ONLY,
        size,
        call->stream,
        &lent_api};
    const DLTensor *tensor = &lent->visible.dl;
    if (!tensor->dtype.bits) return "its dtype cannot be handed to a kernel";
    dlb_contract rest = *contract; /* these two hold by construction, and are the slowest to test */
    rest.order = DLB_ORDER_ANY, rest.writable = false;
    dlb_breach breach = dlb_find_breach(tensor, lent->visible.flags, &rest);
    if (breach == DLB_BREACH_ALIGNMENT && call->device.device_type == kDLCPU) {
        return stage(lent, contract->align) ? NULL : "there is no memory for an aligned copy";
    }
    if (!breach) return NULL;
    dlb_report_breach_(tensor, lent->visible.flags, contract, breach, error);
    return error->message;
}

/* A number that JAX traces is a host buffer. custom_call.py has widened all but a bool to 32 bits.
 */
static const char *read_traced(const XlaBuffer *buffer, const dlb_parameter_ *parameter,
                               dlb_value_ *value) {
    DLDataType dtype = dtype_of(buffer);
    bool is_wide = dtype.bits == 64, is_unsigned = dtype.code == kDLUInt;
    const void *data = buffer->data;
    bool is_bool = dtype.code == kDLBool;
    if (buffer->ndim || (dtype.bits < 32 && !is_bool) || parameter->kind == DLB_TEXT_)
        return MISMATCH;
    if (dtype.code == kDLFloat) {
        value->real = is_wide ? *(double *)data : *(float *)data;
        return parameter->kind == DLB_FLOAT_ ? NULL : MISMATCH;
    }
    int64_t integer = value->integer = is_bool       ? *(uint8_t *)data != 0
                                       : is_wide     ? *(int64_t *)data
                                       : is_unsigned ? (int64_t)*(uint32_t *)data
                                                     : *(int32_t *)data;
    value->real = is_unsigned ? (double)(uint64_t)integer : (double)integer;
    bool is_integer = parameter->kind == DLB_INT_ || parameter->kind == DLB_UINT_;
    return !is_integer || integer_fits(parameter, integer, is_unsigned)
               ? NULL
               : "its value does not fit in the kernel's integer";
}

static const char *read_literal(const Call *call, int at, dlb_value_ *value) {
    uint64_t word = (uint64_t)word_at(call, 2 + 2 * at);
    value->integer = (int64_t)word;
    memcpy(&value->real, &word, sizeof word);
    if (call->overload->parameters[at].kind != DLB_TEXT_) return NULL;
    value->integer = (uint32_t)word;
    if ((word >> 32) + (uint32_t)word > call->size) return MISMATCH;
    value->text = call->words + (word >> 32);
    return NULL;
}

static void run_with(Call *call, const XlaBuffer *const *buffers, Loan *loan, int64_t *dims) {
    const dlb_overload_ *overload = call->overload;
    dlb_value_ values[DLB_MAX_PARAMETERS_];
    dlb_error error;
    int lent = 0;
    for (int at = 0; at < overload->count && !call->failure; at++) {
        const dlb_parameter_ *parameter = &overload->parameters[at];
        int64_t from = word_at(call, 1 + 2 * at);
        const char *problem = MISMATCH;
        if ((values[at].is_none = from == FROM_NOWHERE)) {
            if (parameter->is_optional) problem = NULL;
        } else if (buffers[at] && parameter->contract) {
            Lent *tensor = &loan->tensors[lent++];
            tensor->loan = loan, tensor->staging = NULL;
            values[at].tensor = &tensor->visible;
            problem = lend(call, buffers[at], parameter->contract, tensor, dims, &error);
            dims += 2 * buffers[at]->ndim;
        } else if (buffers[at] && call->device.device_type == kDLCPU) {
            problem = read_traced(buffers[at], parameter, &values[at]);
        } else if (from == FROM_LITERAL && !parameter->contract) {
            problem = read_literal(call, at, &values[at]);
        }
        if (problem) fail(call, parameter->name, problem);
    }
    atomic_init(&loan->references, call->failure ? 1 : 1 + lent);
    if (!call->failure) overload->run(overload, values, report, call);
    for (Lent *tensor = loan->tensors; tensor < loan->tensors + lent; tensor++) {
        if (!tensor->staging) continue;
        if (!tensor->visible.flags)
            memcpy(tensor->original, tensor->visible.dl.data, bytes_in(tensor));
        free(tensor->staging);
    }
    if (atomic_load_explicit(&loan->references, memory_order_acquire) == 1) {
        free(loan);
        return;
    }
    if (!call->failure) fail(call, NULL, "it kept a tensor, which XLA only lent for the call");
    release_loan(loan);
}

static DLB_FLATTEN void *run(Call *call) {
    const XlaAttributes *attributes = &call->frame->attributes;
    if (attributes->count != 1 || attributes->types[0] != XLA_ARRAY)
        return fail(call, NULL, MISMATCH);
    const XlaArray *array = attributes->items[0];
    if (array->dtype != XLA_S64 || !array->count) return fail(call, NULL, MISMATCH);
    call->words = array->data, call->size = 8 * array->count;
    uint64_t id = (uint64_t)word_at(call, 0);
    if (!(call->overload = find_overload(atomic_load(&registered[id % BUCKETS]), id))) {
        return fail(call, NULL, "its signature has changed since this program was traced");
    }
    int count = call->overload->count;
    if (array->count < 1 + 2 * (size_t)count) return fail(call, NULL, MISMATCH);
    const XlaBuffer *buffers[DLB_MAX_PARAMETERS_];
    size_t tensors = 0, axes = 0;
    for (int at = 0; at < count; at++) {
        if ((buffers[at] = buffer_at(call, at))) tensors++, axes += (size_t)buffers[at]->ndim;
    }
    Loan *loan = malloc(sizeof *loan + tensors * sizeof(Lent) + 2 * axes * sizeof(int64_t));
    if (!loan) return fail(call, NULL, "there is no memory left");
    run_with(call, buffers, loan, (int64_t *)(loan->tensors + tensors));
    return call->failure;
}

/* XLA asks this when the handler is registered. Old releases pass no API then. A release of another
 * major version sees that of ours, and refuses the handler. */
static bool gave_metadata(const XlaFrame *frame) {
    if (!frame->extensions || frame->extensions->type != XLA_METADATA) return false;
    XlaMetadata *metadata = ((XlaMetadataRequest *)frame->extensions)->metadata;
    int minor = frame->api && !frame->api->version.major ? frame->api->version.minor : 1;
    metadata->version = (XlaVersion){sizeof(XlaVersion), NULL, 0, minor};
    metadata->traits = 0;
    return true;
}

static void *handle_on_host(const XlaFrame *frame) {
    if (gave_metadata(frame) || frame->stage != XLA_EXECUTE) return NULL;
    return run(&(Call){.frame = frame, .device = {kDLCPU, 0}});
}

/* XLA has made the context of its stream current. */
static void *handle_on_cuda(const XlaFrame *frame) {
    if (gave_metadata(frame) || frame->stage != XLA_EXECUTE) return NULL;
    Call call = {.frame = frame, .device = {kDLCUDA, 0}};
    XlaStreamRequest request = {sizeof request, NULL, frame->context, NULL};
    int (*get_device)(int *) = atomic_load(&get_current_device), device;
    void *failure = frame->api->get_stream(&request);
    if (failure) return failure;
    if (!get_device || get_device(&device)) return fail(&call, NULL, "no CUDA device is current");
    call.device.device_id = device;
    call.stream = request.stream ? request.stream : (void *)1; /* the legacy default stream */
    return run(&call);
}

/* xla_handler(address=None): the handler as a capsule. With the address of cuCtxGetDevice it is the
 * one for CUDA. */
static PyObject *xla_handler(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address = 0;
    if (!PyArg_ParseTuple(args, "|K", &address)) return NULL;
    if (address) atomic_store(&get_current_device, (int (*)(int *))(uintptr_t)address);
    return PyCapsule_New((void *)(uintptr_t)(address ? handle_on_cuda : handle_on_host), NULL,
                         NULL);
}

PyMethodDef xla_functions[] = {
    {"xla_handler", xla_handler, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
