// The validator against the same rules in 128-bit arithmetic, where nothing can overflow.
#include <dlpack_bridge/dlpack_bridge.h>

#include "input.h"

typedef __int128 wide;

static bool dtype_is_known(DLDataType dtype) {
    int bits = dtype.bits;
    bool whole = bits == 8 || bits == 16 || bits == 32 || bits == 64;
    if (dtype.lanes == 0) return false;
    switch (dtype.code) {
        case kDLInt:
        case kDLUInt:
            return whole || bits == 1 || bits == 2 || bits == 4;
        case kDLFloat:
            return whole && bits != 8;
        case kDLOpaqueHandle:
            return whole;
        case kDLBfloat:
            return bits == 16;
        case kDLComplex:
            return bits == 32 || bits == 64 || bits == 128;
        case kDLFloat6_e2m3fn:
        case kDLFloat6_e3m2fn:
            return bits == 6;
        case kDLFloat4_e2m1fn:
            return bits == 4;
        case kDLBcomplex:
            return bits == 32;
        default:
            return dtype.code <= kDLFloat8_e8m0fnu && bits == 8;
    }
}

// -1 if too large. Elements that share bytes are located by bit, so their bits must be countable.
static wide bytes_of(wide count, wide bits) {
    if (count > INT64_MAX || (bits % 8 != 0 && count * bits > INT64_MAX)) return -1;
    return (count * bits + 7) / 8 > INT64_MAX ? -1 : (count * bits + 7) / 8;
}

static bool measure(const DLTensor *tensor, uint64_t flags, dlb_extent *extent) {
    int32_t device = (int32_t)tensor->device.device_type;
    if (tensor->ndim < 0 || tensor->ndim > 64 || (tensor->ndim > 0 && !tensor->shape)) return false;
    if (flags > 7 || !dtype_is_known(tensor->dtype) || tensor->device.device_id < 0) return false;
    if (device < kDLCPU || device > kDLAscend || device == 5 || device == 6) return false;

    wide bits = (wide)tensor->dtype.bits * tensor->dtype.lanes, size = 1;
    if (tensor->dtype.bits < 8 && (flags & 4)) bits = (bits + 7) / 8 * 8;
    bool empty = false;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        empty |= tensor->shape[axis] == 0;
        if (tensor->shape[axis] != 0) size *= tensor->shape[axis];
        if (size < 0 || bytes_of(size, bits) < 0) return false;
    }
    if (empty) size = 0;

    wide behind = 0, ahead = tensor->strides && !empty ? 1 : size;
    for (int axis = 0; tensor->strides && !empty && axis < tensor->ndim; axis++) {
        wide reach = (wide)(tensor->shape[axis] - 1) * tensor->strides[axis];
        *(reach < 0 ? &behind : &ahead) += reach < 0 ? -reach : reach;
        if (behind + ahead > INT64_MAX) return false;
    }
    wide low = bytes_of(behind, bits), high = bytes_of(ahead, bits);
    if (low < 0 || high < 0 || low + high > INT64_MAX || (!tensor->data && !empty)) return false;
    if ((wide)tensor->byte_offset + high > INT64_MAX) return false;

    bool opaque = dlb_memory_of(tensor->device) == DLB_MEMORY_OPAQUE;
    wide first = (wide)tensor->byte_offset + (opaque ? 0 : (uintptr_t)tensor->data);
    *extent =
        (dlb_extent){(int64_t)size, (int64_t)bytes_of(size, bits), (int64_t)-low, (int64_t)high};
    return first >= low && first + high <= (opaque ? (wide)INT64_MAX : (wide)UINTPTR_MAX);
}

// On the heap and of the exact length, so that reading one too many is seen.
static int64_t *take_numbers(input *in, int32_t count) {
    if (take_rarely(in, 16)) return NULL;
    if (count < 0 || count > 64) count = 0;
    int64_t *numbers = malloc((size_t)count * sizeof *numbers);
    for (int i = 0; i < count; i++) numbers[i] = in->left > 0 ? take_number(in) : 1;
    return numbers;
}

static DLDataType take_dtype(input *in) {
    static const DLDataType common[] = {
        {kDLFloat, 32, 1},        {kDLUInt, 8, 1}, {kDLComplex, 128, 1},
        {kDLFloat4_e2m1fn, 4, 1}, {kDLInt, 1, 3},  {kDLFloat6_e2m3fn, 6, 1},
        {kDLFloat, 64, 65535},
    };
    DLDataType dtype = common[take_below(in, COUNT_OF(common))];
    if (take_rarely(in, 8)) dtype.code = (uint8_t)take_below(in, 24);
    if (take_rarely(in, 8)) dtype.bits = (uint8_t)take_number(in);
    if (take_rarely(in, 8)) dtype.lanes = (uint16_t)take_number(in);
    return dtype;
}

// Whatever the contract, the message must be built without a fault, and come with a failure alone.
static void check_a_contract(input *in, const DLTensor *tensor, uint64_t flags) {
    dlb_contract contract = {.order = (dlb_order)take_below(in, 5), .ndim = tensor->ndim};
    int64_t *shape = take_rarely(in, 4) ? take_numbers(in, tensor->ndim) : NULL;
    int64_t *strides = take_rarely(in, 4) ? take_numbers(in, tensor->ndim) : NULL;
    for (int32_t axis = 0; axis < tensor->ndim; axis++) {
        if (shape && take_rarely(in, 4)) shape[axis] = DLB_ELLIPSIS;
        if (strides && take_rarely(in, 4)) strides[axis] = DLB_ELLIPSIS + take_below(in, 2);
    }
    if (take_rarely(in, 2)) contract.ndim -= take_below(in, tensor->ndim + 1);
    dlb_element_type types[12];
    contract.dtypes = types;
    contract.dtype_count = take_rarely(in, 4) ? take_below(in, COUNT_OF(types) + 1) : 0;
    for (int32_t at = 0; at < contract.dtype_count; at++) {
        types[at] = (dlb_element_type){take_dtype(in), take_rarely(in, 4)};
    }
    contract.naturally_aligned = take_rarely(in, 4);
    contract.shape = shape;
    contract.strides = strides;
    if (take_rarely(in, 4)) contract.dtype = take_dtype(in);
    contract.align = (uint64_t)1 << take_below(in, 8);
    contract.writable = take_rarely(in, 8);
    dlb_error error = {{0}};
    dlb_status status = dlb_check(tensor, flags, &contract, &error);
    CHECK((status == DLB_OK) == (strlen(error.message) == 0));
    free(shape);
    free(strides);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input in = {data, size};
    DLManagedTensorVersioned managed = {.version = {1, 0}};
    DLTensor *tensor = &managed.dl_tensor;
    if (take_rarely(&in, 32)) managed.version.major = (uint32_t)take_number(&in);
    managed.flags = (uint64_t)(take_rarely(&in, 16) ? take_number(&in) : take_below(&in, 8));
    tensor->data = (void *)(uintptr_t)(take_rarely(&in, 4) ? take_number(&in) : (int64_t)1 << 40);
    tensor->byte_offset = (uint64_t)(take_rarely(&in, 4) ? take_number(&in) : 0);
    tensor->device.device_type =
        (DLDeviceType)(take_rarely(&in, 16) ? take_number(&in) : 1 + take_below(&in, 22));
    tensor->device.device_id = (int32_t)(take_rarely(&in, 16) ? take_number(&in) : 0);
    tensor->dtype = take_dtype(&in);
    tensor->ndim = (int32_t)(take_rarely(&in, 8) ? take_number(&in) : take_below(&in, 5));
    tensor->shape = take_numbers(&in, tensor->ndim);
    tensor->strides = take_numbers(&in, tensor->ndim);

    dlb_extent expected = {0}, found = {0};
    dlb_error error = {{0}};
    bool valid = managed.version.major == 1 && measure(tensor, managed.flags, &expected);
    CHECK(dlb_validate_managed(&managed, &found, &error) == (valid ? DLB_OK : DLB_INVALID_TENSOR));
    CHECK(dlb_validate_managed(&managed, NULL, NULL) == (valid ? DLB_OK : DLB_INVALID_TENSOR));
    CHECK(valid == (strlen(error.message) == 0));
    if (valid) {
        CHECK(memcmp(&found, &expected, sizeof found) == 0);
        check_a_contract(&in, tensor, managed.flags);
    }
    free(tensor->shape);
    free(tensor->strides);
    return 0;
}
