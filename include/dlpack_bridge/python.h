/* Tensors from Python, for an extension in C. It links against nothing, and works under the limited
 * API: the installed package does the work, through a table that is found on first use. */
#ifndef DLPACK_BRIDGE_PYTHON_H
#define DLPACK_BRIDGE_PYTHON_H

#include <Python.h>

#include "dlpack_bridge.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A tensor that has met its contract. It keeps its memory alive until it is released. Only the
 * package makes one, and a later release may append fields. */
typedef struct {
    DLTensor dl;    /* the strides are given, and `data` is the first element unless a handle */
    uint64_t flags; /* DLPack's */
    int64_t size;   /* the number of elements */
    void *stream;   /* where it is ready on a device; NULL on the host */
    const struct dlb_api_ *api_;
} dlb_tensor;

/* How well an argument suits one overload. */
typedef enum { DLB_SUITS_ = 0, DLB_REFUSED_, DLB_OTHER_TYPE_ } dlb_verdict_;

/* A kernel as dlb::def declares it. The package calls it from Python, and for XLA. */
#define DLB_MAX_PARAMETERS_ 64
typedef enum { DLB_TENSOR_ = 0, DLB_BOOL_, DLB_INT_, DLB_UINT_, DLB_FLOAT_, DLB_TEXT_ } dlb_kind_;

typedef struct {
    const char *name;
    dlb_kind_ kind;
    int32_t bits; /* of an integer */
    bool is_optional;
    const dlb_contract *contract; /* of a tensor */
    const char *annotation;
} dlb_parameter_;

typedef struct {
    bool is_none;
    const dlb_tensor *tensor;
    int64_t integer; /* also a bool, the bits of a uint64_t, and the length of a text */
    double real;
    const char *text;
} dlb_value_;

typedef void dlb_reporter_(void *context, const char *message);

/* It lives as long as the process. */
typedef struct dlb_overload_ {
    const char *name, *doc;
    int32_t count;
    const dlb_parameter_ *parameters;
    /* Needs no GIL, and steals a reference to each tensor. On failure it returns -1, and calls the
     * reporter or, if that is NULL, sets a Python exception. */
    int (*run)(const struct dlb_overload_ *, const dlb_value_ *, dlb_reporter_ *, void *context);
} dlb_overload_;

#define DLB_API_VERSION 2
#define DLB_API_NAME_ "dlpack_bridge._core._C_API"

/* Extensions that were built long ago call through this, so it only ever grows, and each slot
 * reads a dlb_contract as it was when that slot was added. */
typedef struct dlb_api_ {
    uint32_t version;
    /* Consumes and copies nothing. The result may only be accepted, once, or released. */
    const dlb_tensor *(*inspect)(PyObject *source, const dlb_contract *, dlb_verdict_ *verdict);
    int (*accept)(const dlb_tensor *inspected);
    void (*retain)(const dlb_tensor *);
    void (*release)(const dlb_tensor *);
    const dlb_tensor *(*empty)(const dlb_tensor *like, int32_t ndim, const int64_t *shape,
                               const dlb_contract *);
    PyObject *(*to_python)(const dlb_tensor *);
    dlb_status (*check_disjoint)(const dlb_tensor *written, const dlb_tensor *other, dlb_error *);
    void (*set_error)(dlb_status, const char *message);
    /* Version 2. */
    const dlb_tensor *(*view)(const dlb_tensor *base, const DLTensor *);
    const dlb_tensor *(*adopt)(const dlb_tensor *like, DLManagedTensorVersioned *);
    int (*define)(PyObject *module, const dlb_overload_ *);
} dlb_api_;

static inline const dlb_api_ *dlb_find_api_(void) {
    const dlb_api_ *api = NULL;
    PyObject *capsule, *core = PyImport_ImportModule("dlpack_bridge._core");
    if (!core) {
        PyObject *type, *cause, *traceback;
        if (!PyErr_ExceptionMatches(PyExc_ImportError)) return NULL;
        PyErr_Fetch(&type, &cause, &traceback);
        PyErr_NormalizeException(&type, &cause, &traceback);
        PyErr_Format(PyExc_ImportError,
                     "this extension needs the package dlpack_bridge, which is missing (%S); "
                     "pip install dlpack-bridge",
                     cause);
        Py_XDECREF(type);
        Py_XDECREF(cause);
        Py_XDECREF(traceback);
        return NULL;
    }
    capsule = PyObject_GetAttrString(core, "_C_API");
    if (capsule) api = (const dlb_api_ *)PyCapsule_GetPointer(capsule, DLB_API_NAME_);
    Py_XDECREF(capsule);
    Py_DECREF(core);
    if (api && api->version >= DLB_API_VERSION) return api;
    PyErr_Clear();
    PyErr_Format(PyExc_ImportError,
                 "the installed dlpack_bridge is too old: this extension needs version %d of its "
                 "C API, found %u; pip install --upgrade dlpack-bridge",
                 DLB_API_VERSION, api ? (unsigned)api->version : 0u);
    return NULL;
}

static inline const dlb_api_ *dlb_get_api_(void) {
    static const dlb_api_ *volatile found; /* threads that race store the same address */
    const dlb_api_ *api = found;
    if (!api && (api = dlb_find_api_())) found = api;
    return api;
}

/* The usual contract: host memory of one dtype and rank, with any strides. The rank may be DLB_ANY.
 * Set further terms on the result. */
static inline dlb_contract dlb_host_contract(DLDataType dtype, int32_t ndim, bool writable) {
#define DLB_EIGHT_(x) x, x, x, x, x, x, x, x
    static const int64_t any_extents[DLB_MAX_NDIM] = {
        DLB_EIGHT_(DLB_ANY), DLB_EIGHT_(DLB_ANY), DLB_EIGHT_(DLB_ANY), DLB_EIGHT_(DLB_ANY),
        DLB_EIGHT_(DLB_ANY), DLB_EIGHT_(DLB_ANY), DLB_EIGHT_(DLB_ANY), DLB_EIGHT_(DLB_ANY)};
#undef DLB_EIGHT_
    dlb_contract contract;
    memset(&contract, 0, sizeof contract);
    if (ndim != DLB_ANY) {
        contract.ndim = ndim;
        contract.shape = any_extents;
    }
    contract.dtype = dtype;
    contract.device.device_type = kDLCPU;
    contract.writable = writable;
    return contract;
}

/* These three need no GIL, and may be called on any thread. The first two take NULL. */

static inline const dlb_tensor *dlb_retain(const dlb_tensor *tensor) {
    if (tensor) tensor->api_->retain(tensor);
    return tensor;
}

static inline void dlb_release(const dlb_tensor *tensor) {
    if (tensor) tensor->api_->release(tensor);
}

/* Whether `written` shares no element with `other`, or is the very same view. */
static inline dlb_status dlb_check_disjoint(const dlb_tensor *written, const dlb_tensor *other,
                                            dlb_error *error) {
    return written->api_->check_disjoint(written, other, error);
}

/* The rest need the GIL. On failure they set an exception, and return NULL or -1. */

/* Optional: call it when your module loads, so that a missing package is reported then. */
static inline int dlb_load(void) {
    return dlb_get_api_() ? 0 : -1;
}

/* Any source, held to `contract` and to its dtype's natural alignment. It is copied to comply,
 * unless the contract is `writable`. */
static inline const dlb_tensor *dlb_import(PyObject *source, const dlb_contract *contract) {
    dlb_verdict_ verdict;
    const dlb_api_ *api = dlb_get_api_();
    const dlb_tensor *tensor = api ? api->inspect(source, contract, &verdict) : NULL;
    if (!tensor || api->accept(tensor) == 0) return tensor;
    api->release(tensor);
    return NULL;
}

/* For "O&" of PyArg_ParseTuple, which releases the tensor if a later argument fails. */
typedef struct {
    const dlb_contract *contract;
    const dlb_tensor *tensor;
} dlb_argument;

static inline int dlb_parse(PyObject *source, void *dlb_argument_to_fill) {
    dlb_argument *argument = (dlb_argument *)dlb_argument_to_fill;
    if (!source) dlb_release(argument->tensor);
    argument->tensor = source ? dlb_import(source, argument->contract) : NULL;
    return argument->tensor ? Py_CLEANUP_SUPPORTED : 0;
}

/* Fresh memory for the framework and the device of `like`, or for a host Tensor if that is NULL.
 * It has the contract's layout and dtype, or else row-major order and the dtype of `like`. */
static inline const dlb_tensor *dlb_empty(const dlb_tensor *like, int32_t ndim,
                                          const int64_t *shape, const dlb_contract *contract) {
    const dlb_api_ *api = dlb_get_api_();
    return api ? api->empty(like, ndim, shape, contract) : NULL;
}

/* Another tensor over the memory of `base`, such as a slice. It must lie within the span of that,
 * and keeps it alive. */
static inline const dlb_tensor *dlb_view(const dlb_tensor *base, const DLTensor *layout) {
    const dlb_api_ *api = dlb_get_api_();
    return api ? api->view(base, layout) : NULL;
}

/* Memory of your own, for the framework of `like`, or for a Tensor if that is NULL. Its deleter
 * runs once, at once if this fails. On a device it must be ready on the stream of `like`. */
static inline const dlb_tensor *dlb_adopt(const dlb_tensor *like,
                                          DLManagedTensorVersioned *managed) {
    const dlb_api_ *api = dlb_get_api_();
    if (!api && managed && managed->deleter) managed->deleter(managed);
    return api ? api->adopt(like, managed) : NULL;
}

/* A new reference to a tensor of the caller's framework. `tensor` must still be released.
 * To write to it afterwards, hold a second reference: an immutable framework then gets a copy. */
static inline PyObject *dlb_to_python(const dlb_tensor *tensor) {
    return tensor->api_->to_python(tensor);
}

/* Raises the package's exception for what a dlb_check function found. Always returns -1. */
static inline int dlb_raise(dlb_status status, const dlb_error *error) {
    const dlb_api_ *api = dlb_get_api_();
    if (api) api->set_error(status, error->message);
    return -1;
}

static inline int dlb_require_disjoint(const dlb_tensor *written, const dlb_tensor *other) {
    dlb_error error;
    dlb_status status = dlb_check_disjoint(written, other, &error);
    return status ? dlb_raise(status, &error) : 0;
}

#ifdef __cplusplus
}
#endif
#endif
