// A complete extension. docs/kernels.md says how to install it; then run try_it.py.
#include <dlpack_bridge/nanobind.hpp>

namespace nb = nanobind;
using namespace nb::literals;

template <class T>
using Matrix = dlb::tensor<T, dlb::ndim<2>>;

template <class T>
void blend_into(Matrix<const T> x, Matrix<const T> y, T weight, Matrix<T> out) {
    for (int axis : {0, 1}) {
        if (y.shape(axis) != x.shape(axis) || out.shape(axis) != x.shape(axis)) {
            throw nb::value_error("the shapes differ");
        }
    }
    dlb::require_disjoint(out, x, y);
    nb::gil_scoped_release no_gil;
    for (int64_t i = 0; i < x.shape(0); i++) {
        for (int64_t j = 0; j < x.shape(1); j++) out(i, j) = x(i, j) + weight * (y(i, j) - x(i, j));
    }
}

template <class T>
Matrix<T> blend(Matrix<const T> x, Matrix<const T> y, T weight) {
    Matrix<T> out = Matrix<T>::empty_like(x);
    blend_into(x, y, weight, out);
    return out;
}

template <class T>
void define_for(nb::module_ &m) {
    m.def("blend", blend<T>, "x"_a, "y"_a, "weight"_a, "A new matrix, in the framework of x.");
    m.def("blend_into", blend_into<T>, "x"_a, "y"_a, "weight"_a, "out"_a);
}

NB_MODULE(blend, m) {
    dlb::load();  // so that a missing package is reported on import
    define_for<float>(m);
    define_for<double>(m);
}
