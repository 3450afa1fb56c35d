// One kernel behind dlb::tensor and behind nanobind's ndarray, for kernels.py.
#include <dlpack_bridge/nanobind.hpp>
#include <nanobind/ndarray.h>

namespace nb = nanobind;

template <class X, class Y>
void check_shapes(const X &x, const Y &y) {
    if (x.shape(0) != y.shape(0) || x.shape(1) != y.shape(1))
        throw nb::value_error("shapes differ");
}

template <class In, class Out>
void axpy(float a, const In &x, const In &y, const Out &out) {
    check_shapes(x, y);
    check_shapes(x, out);
    for (int64_t i = 0, rows = x.shape(0), columns = x.shape(1); i < rows; i++) {
        for (int64_t j = 0; j < columns; j++) out(i, j) = a * x(i, j) + y(i, j);
    }
}

template <class In>
float dot(In x, In y) {
    float sum = 0;
    check_shapes(x, y);
    for (int64_t i = 0, rows = x.shape(0), columns = x.shape(1); i < rows; i++) {
        for (int64_t j = 0; j < columns; j++) sum += x(i, j) * y(i, j);
    }
    return sum;
}

using In = dlb::tensor<const float, dlb::ndim<2>>;
using Out = dlb::tensor<float, dlb::ndim<2>>;
using RowsIn = dlb::tensor<const float, dlb::ndim<2>, dlb::c_order>;
using RowsOut = dlb::tensor<float, dlb::ndim<2>, dlb::c_order>;
using ArrayIn = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using ArrayOut = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;

NB_MODULE(axpy_nanobind, m) {
    m.def("axpy", [](float a, In x, In y, Out out) {
        dlb::require_disjoint(out, x, y);
        axpy(a, x, y, out);
    });
    m.def("axpy_new", [](float a, In x, In y) {
        Out out = Out::empty({x.shape(0), x.shape(1)}, x);
        axpy(a, x, y, out);
        return out;
    });
    m.def("dot", dot<In>);

    m.def("ndarray_axpy", [](float a, ArrayIn x, ArrayIn y, ArrayOut out) { axpy(a, x, y, out); });
    m.def("ndarray_dot", dot<ArrayIn>);

    m.def("by_index", [](float a, RowsIn x, RowsIn y, RowsOut out) {
        for (int64_t i = 0; i < x.shape(0); i++) {
            for (int64_t j = 0; j < x.shape(1); j++) out(i, j) = a * x(i, j) + y(i, j);
        }
    });
    m.def("by_pointer", [](float a, RowsIn x, RowsIn y, RowsOut out) {
        const float *xs = x.data(), *ys = y.data();
        float *outs = out.data();
        for (int64_t i = 0, rows = x.shape(0), n = x.shape(1); i < rows; i++) {
            for (int64_t j = 0; j < n; j++) outs[i * n + j] = a * xs[i * n + j] + ys[i * n + j];
        }
    });
}
