/* Validation and a contract in one call, with a message that gives found and needed. */
#ifndef DLPACK_BRIDGE_CHECK_H
#define DLPACK_BRIDGE_CHECK_H

#include <string.h>

#include "alias.h"
#include "contract.h"

#define DLB_TUPLE_SIZE_ 72

/* "(2, 3)", cut short if it is long. `any` is what stands for any in a pattern, or else 0. */
static inline const char *dlb_tuple_(int32_t count, const int64_t *values, int64_t any,
                                     char text[DLB_TUPLE_SIZE_]) {
    int length = 1;
    text[0] = '(';
    for (int32_t at = 0; at < count; at++) {
        char *end = text + length;
        size_t room = (size_t)(DLB_TUPLE_SIZE_ - length);
        const char *comma = at ? ", " : "";
        if (room < 32) {
            length += snprintf(end, room, ", ...");
            break;
        }
        length += any && (values[at] == any || values[at] == DLB_ELLIPSIS)
                      ? snprintf(end, room, "%s%s", comma, values[at] == any ? "any" : "...")
                      : snprintf(end, room, "%s%lld", comma, (long long)values[at]);
    }
    memcpy(text + length, ")", 2);
    return text;
}

static inline dlb_status dlb_report_strides_(dlb_layout layout, const dlb_contract *contract,
                                             dlb_error *error) {
    char shape[DLB_TUPLE_SIZE_], found[DLB_TUPLE_SIZE_], needed[DLB_TUPLE_SIZE_];
    int64_t strides[DLB_MAX_NDIM];
    int32_t named[DLB_MAX_NDIM];
    const int32_t *dim_order = contract->dim_order;
    const char *wanted = "dense ones";
    if (!dim_order && dlb_named_dim_order(contract->order, layout.ndim, named)) dim_order = named;
    if (contract->strides) {
        wanted = dlb_tuple_(contract->ndim, contract->strides, DLB_ANY_STRIDE, needed);
    } else if (dim_order) {
        dlb_canonical_strides(layout.ndim, layout.shape, dim_order, strides);
        wanted = dlb_tuple_(layout.ndim, strides, 0, needed);
    }
    return DLB_FAIL_(error, DLB_WRONG_LAYOUT, "found shape %s with strides %s, needed %s",
                     dlb_tuple_(layout.ndim, layout.shape, 0, shape),
                     dlb_tuple_(layout.ndim, layout.strides, 0, found), wanted);
}

static inline dlb_status dlb_report_dtype_(const DLTensor *tensor, uint64_t flags,
                                           const dlb_contract *contract, dlb_error *error) {
    char name[DLB_DTYPE_NAME_SIZE], needed[180];
    dlb_element_type only = {contract->dtype, contract->padded};
    const dlb_element_type *types = contract->dtype_count ? contract->dtypes : &only;
    int32_t count = contract->dtype_count ? contract->dtype_count : 1;
    size_t length = 0;
    for (int32_t at = 0; at < count; at++) {
        const char *joint = at == 0 ? "" : at == count - 1 ? " or " : ", ";
        if (sizeof needed - length < DLB_DTYPE_NAME_SIZE + 24) {
            snprintf(needed + length, sizeof needed - length, ", ...");
            break;
        }
        length += (size_t)snprintf(needed + length, sizeof needed - length, "%s%s%s", joint,
                                   dlb_dtype_name(types[at].dtype, name),
                                   types[at].padded ? " (padded)" : "");
    }
    return DLB_FAIL_(error, DLB_WRONG_DTYPE, "found dtype %s%s, needed %s",
                     dlb_dtype_name(tensor->dtype, name),
                     dlb_dtype_is_padded(tensor->dtype, flags) ? " (padded)" : "", needed);
}

static inline dlb_status dlb_report_breach_(const DLTensor *tensor, uint64_t flags,
                                            const dlb_contract *contract, dlb_breach breach,
                                            dlb_error *error) {
    char found[DLB_TUPLE_SIZE_], needed[DLB_TUPLE_SIZE_];
    int64_t scratch[DLB_MAX_NDIM];
    dlb_layout layout = dlb_layout_of(tensor, scratch);
    const char *device = dlb_device_info_of((int32_t)contract->device.device_type)->name;
    switch (breach) {
        case DLB_BREACH_NONE:
            break;
        case DLB_BREACH_DTYPE:
            return dlb_report_dtype_(tensor, flags, contract, error);
        case DLB_BREACH_DEVICE:
            needed[0] = '\0';
            if (contract->device.device_id != DLB_ANY) {
                snprintf(needed, sizeof needed, ":%d", (int)contract->device.device_id);
            }
            return DLB_FAIL_(error, DLB_WRONG_DEVICE, "found device %s:%d, needed %s%s",
                             dlb_device_info_of((int32_t)tensor->device.device_type)->name,
                             (int)tensor->device.device_id, device ? device : "unknown", needed);
        case DLB_BREACH_RANK:
            if (contract->order == DLB_ORDER_CHANNELS_LAST && !dlb_has_channels_(layout.ndim)) {
                snprintf(needed, sizeof needed, "3 to 5 for channels-last");
            } else if (dlb_rank_is_open_(contract)) {
                snprintf(needed, sizeof needed, "at least %d", (int)contract->ndim - 1);
            } else {
                snprintf(needed, sizeof needed, "%d", (int)contract->ndim);
            }
            return DLB_FAIL_(error, DLB_WRONG_LAYOUT,
                             "found %d dimensions, needed %s; it has shape %s", (int)layout.ndim,
                             needed, dlb_tuple_(layout.ndim, layout.shape, 0, found));
        case DLB_BREACH_SHAPE:
            return DLB_FAIL_(error, DLB_WRONG_LAYOUT, "found shape %s, needed %s",
                             dlb_tuple_(layout.ndim, layout.shape, 0, found),
                             dlb_tuple_(contract->ndim, contract->shape, DLB_ANY, needed));
        case DLB_BREACH_READ_ONLY:
            return DLB_FAIL_(error, DLB_READ_ONLY, "found read-only memory, needed writable");
        case DLB_BREACH_OVERLAP:
            return DLB_FAIL_(error, DLB_WRONG_LAYOUT,
                             "found shape %s with strides %s, needed no overlap to write to it",
                             dlb_tuple_(layout.ndim, layout.shape, 0, found),
                             dlb_tuple_(layout.ndim, layout.strides, 0, needed));
        case DLB_BREACH_STRIDES:
            return dlb_report_strides_(layout, contract, error);
        case DLB_BREACH_ALIGNMENT:
            return DLB_FAIL_(error, DLB_WRONG_LAYOUT,
                             "found data %p with byte_offset %llu, needed %llu-byte alignment",
                             tensor->data, (unsigned long long)tensor->byte_offset,
                             (unsigned long long)contract->align);
        case DLB_BREACH_NATURAL_ALIGNMENT:
            return DLB_FAIL_(
                error, DLB_WRONG_LAYOUT,
                "found data %p with byte_offset %llu, needed the %llu-byte alignment of %s",
                tensor->data, (unsigned long long)tensor->byte_offset,
                (unsigned long long)dlb_natural_alignment(tensor->dtype),
                dlb_dtype_name(tensor->dtype, found));
    }
    return DLB_OK;
}

/* `flags` are those of the managed tensor, or 0. */
static inline dlb_status dlb_check(const DLTensor *tensor, uint64_t flags,
                                   const dlb_contract *contract, dlb_error *error) {
    dlb_status status = dlb_validate(tensor, flags, NULL, error);
    dlb_breach breach;
    if (status) return status;
    breach = dlb_find_breach(tensor, flags, contract);
    return breach ? dlb_report_breach_(tensor, flags, contract, breach, error) : DLB_OK;
}

/* For two tensors that have passed dlb_check, of which the first will be written to. */
static inline dlb_status dlb_check_exclusive(const DLTensor *written, uint64_t written_flags,
                                             const DLTensor *other, uint64_t other_flags,
                                             dlb_error *error) {
    if (dlb_is_exclusive(written, written_flags, other, other_flags)) return DLB_OK;
    return DLB_FAIL_(error, DLB_WRONG_LAYOUT,
                     "found memory that another tensor shares, needed its own or the same view");
}

#endif
