// The kernels that every door offers, and those that only C++ can, for either binder.
#include <optional>
#include <thread>
#include <tuple>
#include <vector>

#include "elements.h"

using In = dlb::tensor<const float, dlb::ndim<2>>;
using Out = dlb::tensor<float, dlb::ndim<2>>;
using Anything = dlb::tensor<const void, dlb::any_device>;

inline void axpy(float a, In x, In y, Out out) {
    dlb::require_disjoint(out, x, y);
    for (int64_t i = 0; i < x.shape(0); i++) {
        for (int64_t j = 0; j < x.shape(1); j++) out(i, j) = a * x(i, j) + y(i, j);
    }
}

inline Out axpy_new(float a, In x, In y) {
    Out out = Out::empty({x.shape(0), x.shape(1)}, x);
    axpy(a, x, y, out);
    return out;
}

inline auto doubled(dlb::tensor<const float> x) {
    auto out = dlb::tensor<float>::empty_like(x);
    for (int64_t at = 0; at < x.size(); at++) out.data()[at] = 2 * *element(x.get(), at);
    return out;
}

inline void count_into(dlb::tensor<float> out) {
    for (int64_t at = 0; at < out.size(); at++) *element(out.get(), at) = static_cast<float>(at);
}

inline auto describe(Anything x) {
    return std::tuple{reinterpret_cast<uintptr_t>(x.data()),
                      static_cast<int>(x.device().device_type),
                      reinterpret_cast<uintptr_t>(x.stream())};
}

template <class... Terms>
auto copy_by_index(dlb::tensor<const float, Terms...> x) {
    auto out = dlb::tensor<float, Terms...>::empty_like(x);
    auto from = x.view();
    for (int64_t i = 0; i < x.shape(0); i++) {
        for (int64_t j = 0; j < x.shape(1); j++) {
            for (int64_t k = 0; k < x.shape(2); k++) out(i, j, k) = from(i, j, k);
        }
    }
    return std::tuple{out, x};
}

template <class T>
int width_of(dlb::tensor<const T>) {
    return sizeof(T);
}

inline double first_of_any(dlb::tensor<const void> x) {
    if (x.dtype().code == kDLInt) return x.view<const int32_t, dlb::ndim<1>>()(0);
    return dlb::tensor<const double, dlb::c_order>(x).data()[0];
}

// Each view is made from one that is gone by the time it is used.
inline auto view_sizes(dlb::tensor<float, dlb::c_order, dlb::shape<-1, 3>> x) {
    dlb::view<const float> any_rank = x.view();
    dlb::view<const float, dlb::ndim<2>, dlb::any_device> any_device = x.view();
    dlb::view<const void, dlb::any_device> anything = any_device;
    dlb::view<const float, dlb::ndim<2>> from_tensor = x;
    return std::tuple{
        x.view().size(), any_rank.size(),  anything.size(),  decltype(any_rank)().size(),
        any_rank(1, 2),  any_device(1, 2), from_tensor(1, 2)};
}

inline auto owned(In like, int64_t length) {
    std::vector<float> values(length, 7);
    return dlb::tensor<float>::adopt(values.data(), {length}, std::move(values), like);
}

inline std::vector<Anything> kept;
inline auto owner = std::make_shared<std::vector<float>>(2, 5.0f);

template <class WithoutGil, class Arg, class Module>
void define_kernels(Module &m) {
    m.def("axpy", axpy);
    m.def("axpy_new", axpy_new);
    m.def("doubled", doubled);
    m.def("count_into", count_into);
    m.def("packed", [](dlb::tensor<const float, dlb::c_order> x) { return x; });
    m.def("describe", describe);
    m.def("empty_like",
          [](Anything x) { return dlb::tensor<void, dlb::any_device>::empty_like(x); });

    m.def("axpy_without_gil", axpy_new, WithoutGil());
    m.def("in_c_order", copy_by_index<dlb::c_order, dlb::shape<-1, 3, -1>>);
    m.def("in_f_order", copy_by_index<dlb::f_order, dlb::aligned<4096>>);
    m.def("channels_last", copy_by_index<dlb::channels_last, dlb::ndim<3>>);
    m.def("on_cuda", [](dlb::tensor<const float, dlb::cuda> x) { return describe(x); });
    m.def("count_true", [](dlb::tensor<const bool, dlb::ndim<1>> x) {
        int count = 0;
        for (int64_t at = 0; at < x.size(); at++) count += x(at);
        return count;
    });
    m.def("fresh", [](int64_t length) { return dlb::tensor<int16_t>::empty({length}); });
    m.def("fresh_float64", [](In x) { return dlb::tensor<double>::empty_like(x); });
    m.def("or_none", [](std::optional<In> x) { return x.value_or(In()); }, Arg("x"));
    m.def("like_optional", [](std::optional<In> x) { return Out::empty_like(x); }, Arg("x"));
    m.def("like_nothing", [] { return Out::empty_like(In()); });
    m.def("first_of_any", first_of_any);
    m.def("view_sizes", view_sizes);
    m.def("owned", owned);
    m.def("owners", [] { return owner.use_count() - 1; });
    m.def("shared", [](In x) { return Out::adopt(owner->data(), {1, 2}, owner, x); });
    m.def("set_shared", [](float value) { (*owner)[0] = value; });
    m.def("misshapen",
          [] { return dlb::tensor<float, dlb::shape<3>>::adopt(owner->data(), {2}, owner); });
    m.def("slice", [](dlb::tensor<const void, dlb::any_device> x, int axis, int64_t start,
                      int64_t stop, int64_t step) { return x.slice(axis, start, stop, step); });
    m.def("diagonal", [](In x, int64_t length) {
        return dlb::tensor<const float>::within(x, x.data(), {length}, {x.stride(0) + x.stride(1)});
    });
    m.def("sizes", [](std::vector<In> xs) { return xs[0].size() + xs[1].size(); });

    m.def("width", width_of<uint8_t>);
    m.def("width", width_of<float>);
    m.def("width", width_of<std::complex<double>>);
    m.def("rank", [](dlb::tensor<const float, dlb::ndim<1>>) { return 1; });
    m.def("rank", [](In) { return 2; });
    m.def("first_if", [](In x, dlb::tensor<const int32_t>) { return -x(0, 0); });
    m.def("first_if", [](In x, dlb::tensor<const int64_t>) { return x(0, 0); });

    m.def("fail", [](In x) {
        Out out = Out::empty_like(x);
        throw std::runtime_error("the kernel failed");
    });
    m.def("keep", [](Anything x) { kept.push_back(x); });
    m.def("kept_result", [](In x) -> const Out & {
        static auto *result = new Out(Out::empty_like(x));
        (*result)(0, 0) = x(0, 0);
        return *result;
    });
    m.def("first_kept", [] { return *static_cast<const float *>(kept[0].data()); });
    m.def("drop_without_gil", [] { kept.clear(); }, WithoutGil());
    // The caller holds the GIL while it waits for them.
    m.def("drop_on_threads", [] {
        std::vector<std::thread> threads;
        for (int count = 0; count < 4; count++) {
            threads.emplace_back([own = kept]() mutable {
                for (int round = 0; round < 1000; round++) own = std::vector(own);
                own.clear();
            });
        }
        threads.emplace_back([last = std::exchange(kept, {})]() mutable { last.clear(); });
        for (std::thread &thread : threads) thread.join();
    });
}
