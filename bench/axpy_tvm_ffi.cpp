// The same kernel behind tvm-ffi, which leaves the checks of dtype, rank and device to it.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

using tvm::ffi::Tensor;
using tvm::ffi::TensorView;

static void check(const TensorView &x, const TensorView &like) {
    TVM_FFI_ICHECK(x.dtype() == (DLDataType{kDLFloat, 32, 1}) && x.device().device_type == kDLCPU);
    TVM_FFI_ICHECK(x.ndim() == 2 && x.size(0) == like.size(0) && x.size(1) == like.size(1));
}

static float &at(const TensorView &x, int64_t i, int64_t j) {
    return static_cast<float *>(x.data_ptr())[i * x.stride(0) + j * x.stride(1)];
}

static void axpy(float a, TensorView x, TensorView y, TensorView out) {
    for (const TensorView &each : {x, y, out}) check(each, x);
    for (int64_t i = 0, rows = x.size(0), columns = x.size(1); i < rows; i++) {
        for (int64_t j = 0; j < columns; j++) at(out, i, j) = a * at(x, i, j) + at(y, i, j);
    }
}

static Tensor axpy_new(float a, TensorView x, TensorView y) {
    Tensor out = Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
    axpy(a, x, y, out);
    return out;
}

static float dot(TensorView x, TensorView y) {
    float sum = 0;
    for (const TensorView &each : {x, y}) check(each, x);
    for (int64_t i = 0, rows = x.size(0), columns = x.size(1); i < rows; i++) {
        for (int64_t j = 0; j < columns; j++) sum += at(x, i, j) * at(y, i, j);
    }
    return sum;
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(axpy, axpy);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(axpy_new, axpy_new);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(dot, dot);
