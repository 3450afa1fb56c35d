/* An extension's dlb_contract becomes a Spec's Requirements. It is remembered by what it says, not
 * by where it lies: a contract may be on the stack, and may change between calls. */
#include "kernels.h"

#define DTYPE_LIMIT 64

static int64_t word_of_type(DLDataType dtype, bool padded) {
    return dtype.code | dtype.bits << 8 | (int64_t)dtype.lanes << 16 | (int64_t)padded << 32;
}

static PyObject *dtypes_of(const dlb_contract *contract) {
    int32_t listed = contract->dtype_count, count = listed + (contract->dtype.bits != 0);
    PyObject *dtypes = PyTuple_New(count);
    for (int32_t at = 0; dtypes && at < count; at++) {
        dlb_element_type type = {contract->dtype, contract->padded};
        if (at < listed) type = contract->dtypes[at];
        PyObject *dtype = dtype_object(type.dtype, type.padded);
        PyTuple_SET_ITEM(dtypes, at, dtype);
        if (!dtype) Py_CLEAR(dtypes);
    }
    return dtypes;
}

static PyObject *optional_dims(int32_t count, const int64_t *values) {
    return values ? tuple_of_dims(count, values) : Py_NewRef(Py_None);
}

static PyObject *ask_for_requirements(const dlb_contract *contract, bool writable) {
    int64_t order[DLB_MAX_NDIM];
    int32_t ndim = contract->ndim;
    for (int32_t at = 0; contract->dim_order && at < ndim; at++)
        order[at] = contract->dim_order[at];
    PyObject *dtypes = dtypes_of(contract);
    if (!dtypes) return NULL;
    PyObject *reqs =
        call_hook(HOOK_FOR_KERNEL, "(iNNNN(ii)KN)", (int)contract->order,
                  optional_dims(ndim, contract->dim_order ? order : NULL),
                  optional_dims(ndim, contract->shape), optional_dims(ndim, contract->strides),
                  dtypes, (int)contract->device.device_type, (int)contract->device.device_id,
                  (unsigned long long)contract->align, PyBool_FromLong(writable));
    return expect_type(reqs, &RequirementsType);
}

static PyObject *ask_for_input(const void *contract) {
    return ask_for_requirements(contract, false);
}

static PyObject *ask_for_output(const void *contract) {
    return ask_for_requirements(contract, true);
}

static DLB_RARE Requirements *reject_counts(const dlb_contract *contract) {
    PyErr_Format(
        PyExc_ValueError,
        "a dlb_contract has 0 to %d dimensions and lists 0 to %d dtypes; found ndim %d and "
        "dtype_count %d%s",
        DLB_MAX_NDIM, DTYPE_LIMIT, (int)contract->ndim, (int)contract->dtype_count,
        contract->dtype_count && !contract->dtypes ? " with no dtypes" : "");
    return NULL;
}

Requirements *requirements_of_contract(const dlb_contract *contract, bool writable) {
    int64_t words[4 + 3 * DLB_MAX_NDIM + DTYPE_LIMIT], *end = words;
    int32_t ndim = contract->ndim, listed = contract->dtype_count;
    if (ndim < 0 || ndim > DLB_MAX_NDIM || listed < 0 || listed > DTYPE_LIMIT ||
        (listed && !contract->dtypes)) {
        return reject_counts(contract);
    }
    int given =
        (contract->shape ? 1 : 0) | (contract->strides ? 2 : 0) | (contract->dim_order ? 4 : 0);
    *end++ = (int64_t)(uint32_t)contract->order << 16 | ndim << 8 | given << 1 | writable;
    *end++ = word_of_type(contract->dtype, contract->padded);
    memcpy(end++, &contract->device, sizeof *end);
    *end++ = (int64_t)contract->align;
    for (int32_t axis = 0; axis < ndim; axis++) {
        if (contract->shape) *end++ = contract->shape[axis];
        if (contract->strides) *end++ = contract->strides[axis];
        if (contract->dim_order) *end++ = contract->dim_order[axis];
    }
    for (int32_t at = 0; at < listed; at++) {
        *end++ = word_of_type(contract->dtypes[at].dtype, contract->dtypes[at].padded);
    }
    return (Requirements *)recall_words(HOOK_FOR_KERNEL, words, end - words,
                                        writable ? ask_for_output : ask_for_input, contract);
}
