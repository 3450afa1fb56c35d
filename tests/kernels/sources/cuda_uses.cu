// What must compile, with nvcc and with a host compiler. The tests append what must not.
#ifdef WITH_CUDA_TYPES
#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda/std/complex>
#endif

#include <dlpack_bridge/tensor.hpp>

// An element type for each appended line, by which its errors are told from those of the others.
template <int Number>
struct marker {
    float value;
};

template <int Number>
struct dlb::dtype_of<marker<Number>> : dlb::dtype_of<float> {};

template <class T>
constexpr bool has_dtype(int code, int bits, std::size_t align = 0) {
    const dlb_contract &contract = dlb::detail::contract_of<const T>;
    return contract.dtype.code == code && contract.dtype.bits == bits && contract.align == align;
}

static_assert(has_dtype<std::complex<float>>(kDLComplex, 64));

#ifdef WITH_CUDA_TYPES
static_assert(has_dtype<__half>(kDLFloat, 16));
static_assert(has_dtype<__nv_bfloat16>(kDLBfloat, 16));
static_assert(has_dtype<__nv_fp8_e4m3>(kDLFloat8_e4m3fn, 8));
static_assert(has_dtype<__nv_fp8_e5m2>(kDLFloat8_e5m2, 8));
// A kernel loads these whole, so they need twice the alignment of their dtype.
static_assert(has_dtype<cuFloatComplex>(kDLComplex, 64, 8));
static_assert(has_dtype<cuDoubleComplex>(kDLComplex, 128, 16));
static_assert(has_dtype<cuda::std::complex<float>>(kDLComplex, 64, 8));
#else
// A program may have specialised these itself, in either way.
struct __half {
    uint16_t bits;
};
struct __nv_bfloat16 {
    uint16_t bits;
};

template <>
struct dlb::dtype_of<__half> : dlb::dtype_of<int16_t> {};
template <class T>
struct dlb::dtype_of<T, std::enable_if_t<std::is_same_v<T, __nv_bfloat16>>>
    : dlb::dtype_of<uint16_t> {};

static_assert(has_dtype<__half>(kDLInt, 16));
static_assert(has_dtype<__nv_bfloat16>(kDLUInt, 16));
#endif

using OnHost = dlb::tensor<float>;
using OnCuda = dlb::tensor<float, dlb::cuda>;
using Anywhere = dlb::tensor<float, dlb::any_device>;
using CudaView = dlb::view<float, dlb::cuda>;

static_assert(std::is_trivially_copyable_v<CudaView>);
static_assert(sizeof(dlb::view<float>) <= 4 * sizeof(int64_t), "a host view copies no axes");
static_assert(sizeof(CudaView) > 2 * dlb::max_view_ndim * sizeof(int64_t), "it holds its axes");
static_assert(sizeof(dlb::view<float, dlb::any_device>) == sizeof(CudaView));

float index_on_the_host(OnHost x, Anywhere y) {
    return x(0) + x.view()(0) + y(0) + y.view()(0);
}

float *describe_on_the_host(OnCuda x) {
    CudaView view = x;
    return view.data() + x.shape(0) * view.stride(0);
}

#ifdef __CUDACC__
template <class View>
__host__ __device__ auto first(const View &x) {
    return x(0);
}

inline __host__ __device__ float second(CudaView x) {
    return x(1);
}

__device__ float third(CudaView x) {
    return x(2);
}

__global__ void with_helpers(CudaView x) {
    auto fourth = [&] { return x(3); };
    x(0) = first(x) + second(x) + third(x) + fourth();
}

__global__ void with_a_conversion(dlb::view<float, dlb::cuda, dlb::ndim<1>> x) {
    x(0) = third(x) + static_cast<float>(x.size());
}

template <class Function>
__global__ void each(Function function) {
    function(threadIdx.x);
}

void launch(OnCuda x, dlb::tensor<float, dlb::cuda, dlb::shape<-1, 3>, dlb::c_order> rows) {
    with_helpers<<<1, 1>>>(x.view());
    each<<<1, 1>>>([view = rows.view()] __device__(int at) { view(at, 2) = 0; });
    auto view = Anywhere(x).view();
    each<<<1, 1>>>([=] __host__ __device__(int at) { view(at) = 0; });
}

float helpers_that_only_the_host_calls(OnHost x) {
    auto view = x.view();
    return first(x) + first(view) + [=] __host__ __device__() { return view(0); }();
}
#endif
