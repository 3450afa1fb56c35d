// One kernel for bench/operators.py: declared, as an ordinary function, and as a jax.ffi handler.
#include <dlpack_bridge/nanobind.hpp>
#include <xla/ffi/api/ffi.h>

namespace ffi = xla::ffi;
using In = dlb::tensor<const float, dlb::c_order>;
using Out = dlb::tensor<float, dlb::c_order>;

[[gnu::noinline]] static void loop(const float *x, float a, float b, float *y, int64_t size) {
    for (int64_t at = 0; at < size; at++) y[at] = a * x[at] + b;
}

static void affine(In x, float a, float b, Out y) {
    loop(x.data(), a, b, y.data(), x.size());
}

static ffi::Error handle(ffi::Buffer<ffi::F32> x, float a, float b, ffi::ResultBuffer<ffi::F32> y) {
    loop(x.typed_data(), a, b, y->typed_data(), static_cast<int64_t>(x.element_count()));
    return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(handler, handle,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Attr<float>("a")
                                  .Attr<float>("b")
                                  .Ret<ffi::Buffer<ffi::F32>>());

NB_MODULE(affine_operator, m) {
    dlb::def(m, "affine", affine, "x", "a", "b", "y");
    m.def("plain", affine);
    m.attr("handler") = nanobind::capsule(reinterpret_cast<void *>(handler));
}
