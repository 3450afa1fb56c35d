/* dlb::tensor as an argument or a result of a function that pybind11 binds, and dlb::def. */
#ifndef DLPACK_BRIDGE_PYBIND11_HPP
#define DLPACK_BRIDGE_PYBIND11_HPP

#include <pybind11/pybind11.h>

#include "argument.hpp"
#include "def.hpp"

namespace dlb::detail {

static const binder pybind11_binder{[] {
    pybind11::register_local_exception_translator(
        [](std::exception_ptr thrown) { translate(thrown); });
}};

}  // namespace dlb::detail

namespace dlb {

/* Declares a kernel. `texts` are the names of its parameters, and then any docstring. */
template <class Function, class... Texts>
void def(const pybind11::module_ &module, const char *name, Function kernel, Texts... texts) {
    auto as_python = [](std::exception_ptr thrown) {
        return pybind11::cpp_function([thrown] { std::rethrow_exception(thrown); }).release().ptr();
    };
    detail::declare(module.ptr(), as_python, name, std::move(kernel), texts...);
}

}  // namespace dlb

namespace PYBIND11_NAMESPACE {
namespace detail {

template <class T, class... Terms>
class type_caster<dlb::tensor<T, Terms...>> {
    using value_type = dlb::tensor<T, Terms...>;

   public:
    static constexpr auto name = dlb::detail::name_of<descr, T, Terms...>();
    template <class Wanted>
    using cast_op_type = movable_cast_op_type<Wanted>;

    bool load(handle source, bool may_convert) {
        return argument_.offer(source.ptr(), !may_convert);
    }

    operator value_type *() {
        return &take();
    }
    operator value_type &() {
        return take();
    }
    operator value_type &&() && {
        return std::move(take());
    }

    static handle cast(value_type &&value, return_value_policy, handle) {
        return std::move(value).to_python();
    }
    static handle cast(const value_type &value, return_value_policy, handle) {
        return value.to_python();
    }

   private:
    value_type &take() {
        dlb::detail::holding_gil gil; /* a call_guard has let go of it by now */
        return argument_.take();
    }

    dlb::detail::argument<T, Terms...> argument_;
};

}  // namespace detail
}  // namespace PYBIND11_NAMESPACE

#endif
