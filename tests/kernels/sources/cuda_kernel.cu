// x - y in a CUDA kernel, behind the plain CPython API.
#include <dlpack_bridge/def.hpp>

#include <algorithm>

// After our header, where cuda_uses.cu has them before it.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace {

// The element that is `at` places into row-major order.
template <class View>
__host__ __device__ auto &element(const View &view, int64_t at) {
    int64_t offset = 0;
    for (int axis = view.ndim() - 1; axis >= 0; axis--) {
        offset += at % view.shape(axis) * view.stride(axis);
        at /= view.shape(axis);
    }
    return view.data()[offset];
}

template <class T>
__device__ T &element(const dlb::view<T, dlb::cuda, dlb::ndim<2>> &view, int64_t at) {
    return view(at / view.shape(1), at % view.shape(1));
}

template <class T>
__host__ __device__ T difference(T x, T y) {
    return T(static_cast<float>(x) - static_cast<float>(y));
}

template <class In, class Out>
__global__ void subtract_kernel(In x, In y, Out out, int64_t size) {
    int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (at < size) element(out, at) = difference(element(x, at), element(y, at));
}

void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class In, class Out>
void subtract_on_cuda(const In &x, const In &y, const Out &out) {
    if (x.size() == 0) return;  // CUDA refuses a launch of no blocks
    constexpr unsigned threads = 128;
    auto blocks = static_cast<unsigned>((x.size() + threads - 1) / threads);
    auto stream = static_cast<cudaStream_t>(x.stream());
    check(cudaSetDevice(x.device().device_id));
    subtract_kernel<<<blocks, threads, 0, stream>>>(x.view(), y.view(), out.view(), x.size());
    check(cudaGetLastError());
}

template <class T, class Device, class... Terms>
auto subtract(PyObject *first, PyObject *second) {
    using In = dlb::tensor<const T, Device, Terms...>;
    In x = In::from_python(first), y = In::from_python(second);
    auto x_view = x.view(), y_view = y.view();
    const int64_t *x_shape = x.get()->dl.shape, *y_shape = y.get()->dl.shape;
    if (!std::equal(x_shape, x_shape + x.ndim(), y_shape, y_shape + y.ndim())) {
        throw std::runtime_error("the shapes differ");
    }
    auto out = dlb::tensor<T, Device, Terms...>::empty_like(x);
    auto out_view = out.view();
    if constexpr (std::is_same_v<Device, dlb::any_device>) {
        if (x.device().device_type == kDLCPU) {
            for (int64_t at = 0; at < x.size(); at++) {
                element(out_view, at) = difference(element(x_view, at), element(y_view, at));
            }
            return out;
        }
    }
    subtract_on_cuda(x, y, out);
    return out;
}

template <class T, class... Terms>
PyObject *bound(PyObject *, PyObject *arguments) {
    PyObject *x, *y;
    if (!PyArg_ParseTuple(arguments, "OO", &x, &y)) return nullptr;
    try {
        return subtract<T, Terms...>(x, y).to_python();
    } catch (const dlb::error &refusal) {
        refusal.restore();
    } catch (const std::exception &failure) {
        PyErr_SetString(PyExc_RuntimeError, failure.what());
    }
    return nullptr;
}

PyMethodDef functions[] = {
    {"matrix_float32", bound<float, dlb::cuda, dlb::ndim<2>>, METH_VARARGS, nullptr},
    {"matrix_float16", bound<__half, dlb::cuda, dlb::ndim<2>>, METH_VARARGS, nullptr},
    {"matrix_bfloat16", bound<__nv_bfloat16, dlb::cuda, dlb::ndim<2>>, METH_VARARGS, nullptr},
    {"any_rank_float32", bound<float, dlb::cuda>, METH_VARARGS, nullptr},
    {"any_rank_float16", bound<__half, dlb::cuda>, METH_VARARGS, nullptr},
    {"any_rank_bfloat16", bound<__nv_bfloat16, dlb::cuda>, METH_VARARGS, nullptr},
    {"any_device_float32", bound<float, dlb::any_device>, METH_VARARGS, nullptr},
    {"any_device_float16", bound<__half, dlb::any_device>, METH_VARARGS, nullptr},
    {"any_device_bfloat16", bound<__nv_bfloat16, dlb::any_device>, METH_VARARGS, nullptr},
    {},
};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "cuda_kernel", nullptr, 0, functions, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit_cuda_kernel() {
    using In = dlb::tensor<const float, dlb::cuda>;
    PyObject *module = PyModule_Create(&definition);
    try {
        auto declared = subtract_on_cuda<In, dlb::tensor<float, dlb::cuda>>;
        if (module) dlb::def(module, "subtract", declared, "x", "y", "out");
    } catch (const dlb::error &failure) {
        failure.restore();
        Py_CLEAR(module);
    }
    return module;
}
