/* A stand-in for libcuda. It is compiled against the real cuda.h, so its names, signatures and
 * constants are the driver's. Each call goes to `simulate`, which is in simulator.py. Without that,
 * each succeeds at once and does nothing, which leaves only the caller's own time to measure. */
#include <cuda.h>
#include <stdint.h>

typedef uint64_t Word;
int (*simulate)(const char *function, const Word *arguments, int count, Word *result);

#define CONSTANT(name) const int value_of_##name = name;
CONSTANT(CUDA_ERROR_INVALID_VALUE)
CONSTANT(CUDA_ERROR_INVALID_CONTEXT)
CONSTANT(CUDA_ERROR_INVALID_HANDLE)
CONSTANT(CUDA_ERROR_NOT_READY)
CONSTANT(CUDA_ERROR_ILLEGAL_ADDRESS)
CONSTANT(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
CONSTANT(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
CONSTANT(CU_EVENT_DISABLE_TIMING)
CONSTANT(CU_MEMHOSTREGISTER_DEVICEMAP)
CONSTANT(CU_MEMHOSTREGISTER_READ_ONLY)
CONSTANT(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
CONSTANT(CU_POINTER_ATTRIBUTE_IS_MANAGED)
CONSTANT(CU_STREAM_CAPTURE_MODE_GLOBAL)
CONSTANT(CU_STREAM_CAPTURE_MODE_RELAXED)
CONSTANT(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
CONSTANT(CU_STREAM_CAPTURE_STATUS_ACTIVE)
CONSTANT(CU_STREAM_CAPTURE_STATUS_NONE)
CONSTANT(CU_STREAM_NON_BLOCKING)

/* The first word is padding, as an array cannot be empty. */
#define FORWARD(idle_result, ...)          \
    const Word words[] = {0, __VA_ARGS__}; \
    Word result = idle_result;             \
    int status = simulate ? simulate(__func__, words + 1, sizeof words / 8 - 1, &result) : 0
#define DOES(...)            \
    FORWARD(0, __VA_ARGS__); \
    return (CUresult)status
#define GIVES(out, idle_result, ...)                     \
    FORWARD(idle_result, __VA_ARGS__);                   \
    if (!status && out) *out = (__typeof__(*out))result; \
    return (CUresult)status
#define SOME_HANDLE 0xC00

CUresult cuGetErrorName(CUresult error, const char **name) {
    if (error != CUDA_ERROR_ILLEGAL_ADDRESS) return CUDA_ERROR_INVALID_VALUE;
    *name = "CUDA_ERROR_ILLEGAL_ADDRESS";
    return CUDA_SUCCESS;
}

// clang-format off
CUresult cuInit(unsigned flags) { DOES(flags); }
CUresult cuDriverGetVersion(int *version) { GIVES(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int *count) { GIVES(count, 1); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { GIVES(device, 0, ordinal); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice id) { GIVES(out, SOME_HANDLE, id); }
CUresult cuCtxGetCurrent(CUcontext *context) { GIVES(context, SOME_HANDLE); }
CUresult cuCtxGetDevice(CUdevice *device) { GIVES(device, 0); }
CUresult cuCtxPushCurrent(CUcontext context) { DOES((Word)context); }
CUresult cuCtxPopCurrent(CUcontext *context) { GIVES(context, SOME_HANDLE); }
CUresult cuCtxSynchronize(void) { DOES(); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { GIVES(mode, 0, *mode); }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { GIVES(stream, SOME_HANDLE, flags); }
CUresult cuStreamGetCtx(CUstream on, CUcontext *context) { GIVES(context, SOME_HANDLE, (Word)on); }
CUresult cuStreamIsCapturing(CUstream on, CUstreamCaptureStatus *out) { GIVES(out, 0, (Word)on); }
CUresult cuStreamQuery(CUstream stream) { DOES((Word)stream); }
CUresult cuLaunchHostFunc(CUstream on, CUhostFn function, void *argument) {
    if (!simulate) function(argument);
    DOES((Word)on, (Word)function, (Word)argument);
}
CUresult cuStreamSynchronize(CUstream stream) { DOES((Word)stream); }
CUresult cuStreamWaitEvent(CUstream on, CUevent event, unsigned flags) {
    DOES((Word)on, (Word)event, flags);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) { GIVES(event, SOME_HANDLE, flags); }
CUresult cuEventRecord(CUevent event, CUstream stream) { DOES((Word)event, (Word)stream); }
CUresult cuEventQuery(CUevent event) { DOES((Word)event); }
CUresult cuEventSynchronize(CUevent event) { DOES((Word)event); }
CUresult cuEventDestroy(CUevent event) { DOES((Word)event); }

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { GIVES(address, SOME_HANDLE, size); }
CUresult cuMemFree(CUdeviceptr address) { DOES(address); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    DOES(to, (Word)from, size, (Word)stream);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    DOES((Word)to, from, size, (Word)stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    DOES(to, from, size, (Word)stream);
}
CUresult cuMemHostRegister(void *at, size_t size, unsigned flags) { DOES((Word)at, size, flags); }
CUresult cuMemHostUnregister(void *address) { DOES((Word)address); }
CUresult cuMemHostGetDevicePointer(CUdeviceptr *mapped, void *address, unsigned flags) {
    GIVES(mapped, (Word)address, (Word)address, flags);
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    int *number = value;
    GIVES(number, 0, attribute, address);
}
// clang-format on
