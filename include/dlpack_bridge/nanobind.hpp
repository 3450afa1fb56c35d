/* dlb::tensor as an argument or a result of a function that nanobind binds. */
#ifndef DLPACK_BRIDGE_NANOBIND_HPP
#define DLPACK_BRIDGE_NANOBIND_HPP

#include <nanobind/nanobind.h>

#include "argument.hpp"

namespace dlb::detail {

static const binder nanobind_binder{[] {
    nanobind::register_exception_translator(
        [](const std::exception_ptr &thrown, void *) { translate(thrown); });
}};

}  // namespace dlb::detail

namespace nanobind::detail {

template <class T, class... Terms>
struct type_caster<dlb::tensor<T, Terms...>> {
    using Value = dlb::tensor<T, Terms...>;
    static constexpr auto Name = dlb::detail::name_of<descr, T, Terms...>();
    template <class Wanted>
    using Cast = movable_cast_t<Wanted>;

    bool from_python(handle source, uint32_t flags, cleanup_list *) noexcept {
        if (source.is_none()) {
            argument_.clear();
            return flags & static_cast<uint32_t>(cast_flags::accepts_none);
        }
        return argument_.offer(source.ptr(), !(flags & static_cast<uint32_t>(cast_flags::convert)));
    }

    /* A container asks this, as it may not throw. Its refusal then only declines the overload. */
    template <class Wanted>
    bool can_cast() noexcept {
        return argument_.settle();
    }

    explicit operator Value *() {
        return &take();
    }
    explicit operator Value &() {
        return take();
    }
    explicit operator Value &&() {
        return std::move(take());
    }

    static handle from_cpp(Value &&value, rv_policy, cleanup_list *) noexcept {
        return value ? dlb_to_python(value.get()) : none().release();
    }
    /* The second reference tells the package that the kernel keeps this tensor. */
    static handle from_cpp(const Value &value, rv_policy policy, cleanup_list *list) noexcept {
        return from_cpp(Value(value), policy, list);
    }

   private:
    Value &take() {
        return argument_.take();
    }

    dlb::detail::argument<T, Terms...> argument_;
};

}  // namespace nanobind::detail

#endif
