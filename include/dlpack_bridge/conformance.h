/* What a shared object exports so that `dlpack-bridge check PATH` can test the library behind it.
 *
 * Define `describe`, `read` and `free`. A consumer adds one import or both, and a producer adds
 * `create` and one export or both. The rules for what is missing are skipped.
 *
 * An `array` is any pointer that stands for one of the library's arrays in host memory. A function
 * returns NULL on success. To refuse, it returns a message, which must last until the next call on
 * that thread. Imports may run on several threads at once.
 */
#ifndef DLPACK_BRIDGE_CONFORMANCE_H
#define DLPACK_BRIDGE_CONFORMANCE_H

#include <stdint.h>

#include "abi.h"

#if defined(_WIN32)
#define DLB_SUITE_EXPORT_ __declspec(dllexport)
#elif defined(__GNUC__)
#define DLB_SUITE_EXPORT_ __attribute__((visibility("default")))
#else
#define DLB_SUITE_EXPORT_
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* What is declared must get through. Outside that, a refusal passes and a wrong value fails. */
typedef struct {
    const char *name;    /* by default, the file's */
    const char *version; /* by default, none */
    const char *dtypes;  /* names with spaces between them, such as "float32 int8" */
    const char *layouts; /* "contiguous", "dense", "non_negative" or "any" */
    int32_t min_ndim, max_ndim;
} dlb_suite_library;

/* Optional. It finds NULL and -1 in the fields, which declare nothing. The strings are static. */
DLB_SUITE_EXPORT_ void dlb_suite_about(dlb_suite_library *library);

/* These take the tensor over: its deleter must run once, after a refusal too. */
DLB_SUITE_EXPORT_ const char *dlb_suite_import(DLManagedTensorVersioned *tensor, void **array);
DLB_SUITE_EXPORT_ const char *dlb_suite_import_legacy(DLManagedTensor *tensor, void **array);

/* Makes an array of the library's own. `values` is row-major, has no byte_offset, and is lent only
 * for the call. */
DLB_SUITE_EXPORT_ const char *dlb_suite_create(const DLTensor *values, void **array);

/* The suite calls the tensor's deleter once, perhaps after it has freed the array. */
DLB_SUITE_EXPORT_ const char *dlb_suite_export(void *array, DLManagedTensorVersioned **tensor);
DLB_SUITE_EXPORT_ const char *dlb_suite_export_legacy(void *array, DLManagedTensor **tensor);

/* The next two are the oracle, so they should go through the library's own accessors, and not
 * through DLPack. `shape` has room for 128 extents. */
DLB_SUITE_EXPORT_ void dlb_suite_describe(void *array, DLDataType *dtype, int32_t *ndim,
                                          int64_t *shape);
/* Copies `count` elements to `out`, side by side. `indices` has `ndim` numbers for each. */
DLB_SUITE_EXPORT_ const char *dlb_suite_read(void *array, int64_t count, const int64_t *indices,
                                             void *out);

DLB_SUITE_EXPORT_ void dlb_suite_free(void *array);

#ifdef __cplusplus
}
#endif

#endif
