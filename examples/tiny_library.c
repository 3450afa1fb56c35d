/* A small array library with no Python, and the functions by which the suite checks it:
 *
 *     cc -shared -fPIC -I "$(dlpack-bridge config --includedir)" tiny_library.c -o libtiny.so
 *     dlpack-bridge check ./libtiny.so
 */
#include <dlpack_bridge/conformance.h>
#include <dlpack_bridge/dlpack_bridge.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* The library. */

enum { MAX_NDIM = 8 };

typedef struct {
    atomic_int users;
    char *first;
    DLDataType dtype;
    int32_t ndim;
    int64_t shape[MAX_NDIM];
    int64_t strides[MAX_NDIM]; /* in elements */
    uint64_t flags;
    DLManagedTensorVersioned *lender; /* NULL if the memory is the array's own */
} Array;

static void give_back(DLManagedTensorVersioned *tensor) {
    if (tensor->deleter) tensor->deleter(tensor);
}

static void release(Array *array) {
    if (atomic_fetch_sub(&array->users, 1) != 1) return;
    if (array->lender) {
        give_back(array->lender);
    } else {
        free(array->first);
    }
    free(array);
}

static const char *new_array(const DLTensor *like, Array **result) {
    if (like->device.device_type != kDLCPU) return "only host memory is supported";
    if (like->ndim > MAX_NDIM) return "an array has at most 8 dimensions";
    if (like->dtype.lanes != 1 || like->dtype.bits < 8) return "an element must be whole bytes";
    Array *array = *result = calloc(1, sizeof(Array));
    if (!array) return "out of memory";
    atomic_init(&array->users, 1);
    array->dtype = like->dtype;
    array->ndim = like->ndim;
    int64_t step = 1;
    for (int32_t axis = like->ndim - 1; axis >= 0; axis--) {
        array->shape[axis] = like->shape[axis];
        array->strides[axis] = like->strides ? like->strides[axis] : step;
        step *= like->shape[axis];
    }
    return NULL;
}

static const char *element_at(const Array *array, const int64_t *index) {
    int64_t offset = 0;
    for (int32_t axis = 0; axis < array->ndim; axis++) offset += index[axis] * array->strides[axis];
    return array->first + offset * (array->dtype.bits / 8);
}

static void delete_export(DLManagedTensorVersioned *tensor) {
    release(tensor->manager_ctx);
    free(tensor);
}

/* What the suite calls. */

void dlb_suite_about(dlb_suite_library *library) {
    library->name = "tiny";
    library->version = "1.0";
    library->dtypes = "float32 float64 int32 int64 uint8 bool";
    library->layouts = "any";
    library->max_ndim = MAX_NDIM;
}

const char *dlb_suite_import(DLManagedTensorVersioned *tensor, void **result) {
    static _Thread_local dlb_error error;
    Array *array = NULL;
    const char *refusal = dlb_validate_managed(tensor, NULL, &error)
                              ? error.message
                              : new_array(&tensor->dl_tensor, &array);
    if (refusal) {
        give_back(tensor);
        return refusal;
    }
    array->first = dlb_first_element(&tensor->dl_tensor);
    array->flags = tensor->flags & DLPACK_FLAG_BITMASK_READ_ONLY;
    array->lender = tensor;
    *result = array;
    return NULL;
}

const char *dlb_suite_create(const DLTensor *values, void **result) {
    dlb_extent extent;
    Array *array = NULL;
    if (dlb_validate(values, 0, &extent, NULL)) return "the values are malformed";
    const char *refusal = new_array(values, &array);
    if (refusal) return refusal;
    if (extent.nbytes && !(array->first = malloc((size_t)extent.nbytes))) {
        release(array);
        return "out of memory";
    }
    if (extent.nbytes) memcpy(array->first, values->data, (size_t)extent.nbytes);
    *result = array;
    return NULL;
}

const char *dlb_suite_export(void *handle, DLManagedTensorVersioned **result) {
    Array *array = handle;
    if (!(*result = malloc(sizeof **result))) return "out of memory";
    atomic_fetch_add(&array->users, 1);
    **result = (DLManagedTensorVersioned){
        .version = {1, 3},
        .manager_ctx = array,
        .deleter = delete_export,
        .flags = array->flags,
        .dl_tensor = {.data = array->first,
                      .device = {kDLCPU, 0},
                      .ndim = array->ndim,
                      .dtype = array->dtype,
                      .shape = array->shape,
                      .strides = array->strides},
    };
    return NULL;
}

void dlb_suite_describe(void *handle, DLDataType *dtype, int32_t *ndim, int64_t *shape) {
    const Array *array = handle;
    *dtype = array->dtype;
    *ndim = array->ndim;
    for (int32_t axis = 0; axis < array->ndim; axis++) shape[axis] = array->shape[axis];
}

const char *dlb_suite_read(void *handle, int64_t count, const int64_t *indices, void *out) {
    const Array *array = handle;
    size_t size = array->dtype.bits / 8;
    for (int64_t at = 0; at < count; at++) {
        memcpy((char *)out + at * size, element_at(array, indices + at * array->ndim), size);
    }
    return NULL;
}

void dlb_suite_free(void *handle) {
    release(handle);
}
