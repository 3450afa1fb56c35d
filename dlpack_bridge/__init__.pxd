# <dlpack_bridge/python.h> for Cython: `cimport dlpack_bridge as dlb`. The header describes each name.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "dlpack_bridge/python.h" nogil:
    ctypedef enum DLDeviceType:
        kDLCPU
        kDLCUDA
        kDLCUDAHost
        kDLOpenCL
        kDLMetal
        kDLROCM
        kDLCUDAManaged
        kDLOneAPI

    ctypedef enum DLDataTypeCode:
        kDLInt
        kDLUInt
        kDLFloat
        kDLBfloat
        kDLComplex
        kDLBool

    ctypedef struct DLDevice:
        DLDeviceType device_type
        int32_t device_id

    ctypedef struct DLDataType:
        uint8_t code
        uint8_t bits
        uint16_t lanes

    ctypedef struct DLTensor:
        void *data
        DLDevice device
        int32_t ndim
        DLDataType dtype
        int64_t *shape
        int64_t *strides
        uint64_t byte_offset

    ctypedef struct DLPackVersion:
        uint32_t major
        uint32_t minor

    ctypedef struct DLManagedTensorVersioned:
        DLPackVersion version
        void *manager_ctx
        void (*deleter)(DLManagedTensorVersioned *) noexcept nogil
        uint64_t flags
        DLTensor dl_tensor

    const int DLB_MAX_NDIM
    const int64_t DLB_ANY
    const int64_t DLB_ANY_STRIDE
    const int64_t DLB_ELLIPSIS

    ctypedef enum dlb_status:
        DLB_OK
        DLB_INVALID_TENSOR
        DLB_WRONG_LAYOUT
        DLB_WRONG_DTYPE
        DLB_WRONG_DEVICE
        DLB_READ_ONLY

    ctypedef struct dlb_error:
        char message[256]

    ctypedef enum dlb_order:
        DLB_ORDER_ANY
        DLB_ORDER_C
        DLB_ORDER_F
        DLB_ORDER_CHANNELS_LAST
        DLB_ORDER_DENSE

    ctypedef struct dlb_element_type:
        DLDataType dtype
        bint padded

    ctypedef struct dlb_contract:
        dlb_order order
        int32_t ndim
        const int64_t *shape
        const int32_t *dim_order
        const int64_t *strides
        DLDataType dtype
        bint padded
        DLDevice device
        uint64_t align
        bint writable
        bint naturally_aligned
        int32_t dtype_count
        const dlb_element_type *dtypes

    ctypedef struct dlb_tensor:
        DLTensor dl
        uint64_t flags
        int64_t size
        void *stream

    dlb_contract dlb_host_contract(DLDataType dtype, int32_t ndim, bint writable)
    const dlb_tensor *dlb_retain(const dlb_tensor *tensor)
    void dlb_release(const dlb_tensor *tensor)
    dlb_status dlb_check_disjoint(
        const dlb_tensor *written, const dlb_tensor *other, dlb_error *error
    )


cdef extern from "dlpack_bridge/python.h":
    int dlb_load() except -1
    const dlb_tensor *dlb_import(object source, const dlb_contract *contract) except NULL
    const dlb_tensor *dlb_empty(
        const dlb_tensor *like, int32_t ndim, const int64_t *shape, const dlb_contract *contract
    ) except NULL
    const dlb_tensor *dlb_view(const dlb_tensor *base, const DLTensor *layout) except NULL
    const dlb_tensor *dlb_adopt(
        const dlb_tensor *like, DLManagedTensorVersioned *managed
    ) except NULL
    object dlb_to_python(const dlb_tensor *tensor)
    int dlb_raise(dlb_status status, const dlb_error *error) except -1
    int dlb_require_disjoint(const dlb_tensor *written, const dlb_tensor *other) except -1
