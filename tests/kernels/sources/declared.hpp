// Kernels that dlb::def declares, for either binder or for none.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <dlpack_bridge/def.hpp>

#include "elements.h"

namespace declared {

template <class T, class... Terms>
using In = dlb::tensor<const T, Terms...>;
template <class T, class... Terms>
using Out = dlb::tensor<T, Terms...>;
using dlb::c_order;
using Matrix = dlb::ndim<2>;

inline std::atomic<int64_t> calls;
inline std::vector<In<float>> kept;

template <class T>
void affine(In<T, c_order> x, T a, T b, Out<T, c_order> y) {
    calls++;
    if (x.size() != y.size()) throw std::invalid_argument("the sizes differ");
    for (int64_t at = 0; at < x.size(); at++) y.data()[at] = a * x.data()[at] + b;
}

template <class T>
void product(const In<T, c_order> &x, In<T, c_order> &y, Out<T, c_order> &&z) {
    calls++;
    if (x.size() != y.size()) throw std::invalid_argument("the sizes differ");
    for (int64_t at = 0; at < x.size(); at++) z.data()[at] = x.data()[at] * y.data()[at];
}

inline void axpy(float a, In<float, Matrix> x, In<float, Matrix> y, Out<float, Matrix> out) {
    for (int64_t i = 0; i < x.shape(0); i++) {
        for (int64_t j = 0; j < x.shape(1); j++) out(i, j) = a * x(i, j) + y(i, j);
    }
}

// Scales the last axis by any weights, and gives the sums of the rows if they are asked for.
inline void weighted(In<float, c_order> x, std::optional<In<float, dlb::ndim<1>>> weights,
                     Out<float, c_order> y, std::optional<Out<float, c_order>> sums) {
    calls++;
    int64_t width = x.shape(x.ndim() - 1);
    if (sums) std::fill_n(sums->data(), sums->size(), 0.0f);
    for (int64_t at = 0; at < x.size(); at++) {
        y.data()[at] = x.data()[at] * (weights ? (*weights)(at % width) : 1);
        if (sums) sums->data()[at / width] += y.data()[at];
    }
}

// It reads and writes memory in the order that its terms promise, whatever the strides say.
template <class... Terms>
void in_memory_order(In<float, Terms...> x, Out<float, Terms...> y, Out<float, c_order> seen) {
    std::copy_n(x.data(), x.size(), y.data());
    std::copy_n(x.data(), x.size(), seen.data());
}

template <class Module>
void define(Module &m) {
    dlb::def(m, "affine", affine<float>, "x", "a", "b", "y", "Writes a * x + b to y.");
    dlb::def(m, "affine", affine<double>, "x", "a", "b", "y");
    dlb::def(m, "affine", affine<int32_t>, "x", "a", "b", "y");
    dlb::def(m, "product", product<float>, "x", "y", "z");
    dlb::def(m, "product", product<double>, "x", "y", "z");
    dlb::def(m, "axpy", axpy, "a", "x", "y", "out");
    dlb::def(m, "weighted", weighted, "x", "weights", "y", "sums");
    dlb::def(m, "c_order", in_memory_order<c_order>, "x", "y", "seen");
    dlb::def(m, "f_order", in_memory_order<dlb::f_order, dlb::aligned<4096>>, "x", "y", "seen");
    dlb::def(m, "channels_last", in_memory_order<dlb::channels_last>, "x", "y", "seen");
    dlb::def(
        m, "doubled",
        [](In<float> in, Out<float> out) noexcept {
            for (int64_t at = 0; at < in.size(); at++) {
                *element(out.get(), at) = 2 * *element(in.get(), at);
            }
        },
        "in", "out");
    dlb::def(
        m, "accumulate",
        [](In<float, c_order> x, Out<float, c_order> total, std::optional<Out<float, c_order>> y) {
            for (int64_t at = 0; at < x.size(); at++) {
                total.data()[at] += x.data()[at];
                if (y) y->data()[at] = 3 * x.data()[at];
            }
        },
        "x", "total", "y");
    dlb::def(
        m, "add_to",
        [](In<float, c_order> x, Out<float, c_order> total) {
            for (int64_t at = 0; at < x.size(); at++) total.data()[at] += x.data()[at];
        },
        "x", "total");
    dlb::def(
        m, "scalars",
        [](In<void>, bool flag, int8_t small, uint32_t count, double real, std::string text,
           std::optional<int64_t> extra, Out<float, dlb::shape<7>> seen) {
            double values[] = {double(flag),
                               double(small),
                               double(count),
                               real,
                               double(text.size()),
                               text.empty() ? 0.0 : text.back(),
                               double(extra.value_or(-1))};
            for (int at = 0; at < 7; at++) seen(at) = static_cast<float>(values[at]);
        },
        "x", "flag", "small", "count", "real", "text", "extra", "seen");
    dlb::def(
        m, "bytes",
        [](In<void, c_order> x, Out<uint8_t, c_order> bytes, Out<int32_t, dlb::shape<2>> dtype) {
            if (bytes.size()) std::memcpy(bytes.data(), x.data(), bytes.size());
            dtype(0) = x.dtype().code, dtype(1) = x.dtype().bits;
        },
        "x", "bytes", "dtype");
    dlb::def(
        m, "via_scratch",
        [](In<float, Matrix, c_order> x, Out<float, Matrix, c_order> y) {
            dlb::require_disjoint(y, x);
            auto scratch = Out<float, Matrix>::empty_like(x);
            for (int64_t i = 0; i < x.shape(0); i++) {
                auto row = x.slice(0, i, i + 1);
                for (int64_t j = 0; j < x.shape(1); j++) scratch(i, j) = -row(0, j);
            }
            std::copy_n(scratch.data(), x.size(), y.data());
        },
        "x", "y");
    dlb::def(
        m, "misbehave",
        [](In<float> x, std::string_view how, Out<float>) {
            if (how == "throw")
                throw std::out_of_range("the kernel failed: " + std::string(300, 'x') + "!");
            if (how == "throw an int") throw 7;
            if (how == "cast") In<void>(x).view<const int8_t>();
            if (how == "keep") kept.push_back(x);
            if (how == "drop") kept.clear();
        },
        "x", "how", "y");
    // The tests run this one with the CUDA handler on host memory, so it writes only a report.
    dlb::def(
        m, "where",
        [](In<float, dlb::any_device> x, std::optional<float>,
           Out<int32_t, dlb::any_device> report) {
            int32_t found[] = {x.device().device_type, x.device().device_id,
                               static_cast<int32_t>(reinterpret_cast<intptr_t>(x.stream())),
                               static_cast<int32_t>(reinterpret_cast<intptr_t>(report.stream()))};
            std::memcpy(report.data(), found, sizeof found);
        },
        "x", "unused", "report");
    dlb::def(
        m, "count_calls", [](Out<int64_t, dlb::shape<>> count) { count() = calls.exchange(0); },
        "count");
}

}  // namespace declared
