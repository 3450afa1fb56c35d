/* dlb::tensor as an argument or a result of a function that nanobind binds, and dlb::def. */
#ifndef DLPACK_BRIDGE_NANOBIND_HPP
#define DLPACK_BRIDGE_NANOBIND_HPP

#include <nanobind/nanobind.h>
#include <nanobind/stl/detail/nb_list.h>
#include <nanobind/stl/optional.h>

#include "argument.hpp"
#include "def.hpp"

namespace dlb::detail {

static const binder nanobind_binder{[] {
    nanobind::register_exception_translator(
        [](const std::exception_ptr &thrown, void *) { translate(thrown); });
}};

}  // namespace dlb::detail

namespace dlb {

/* Declares a kernel. `texts` are the names of its parameters, and then any docstring. */
template <class Function, class... Texts>
void def(const nanobind::module_ &module, const char *name, Function kernel, Texts... texts) {
    auto as_python = [](std::exception_ptr thrown) {
        return nanobind::cpp_function([thrown] { std::rethrow_exception(thrown); }).release().ptr();
    };
    detail::declare(module.ptr(), as_python, name, std::move(kernel), texts...);
}

}  // namespace dlb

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

/* nanobind's casters of these two take each tensor where they may not throw, and so would turn the
 * reason for a refusal into "incompatible function arguments". */
template <class Container, class Binders>
struct dlb_container_caster {
    using Value = Container;
    static constexpr auto Name = Binders::Name;
    template <class Wanted>
    using Cast = movable_cast_t<Wanted>;

    bool from_python(handle source, uint32_t flags, cleanup_list *cleanup) noexcept {
        items_.clear();
        value_ = {};
        if constexpr (is_optional) {
            return source.is_none() || items_.emplace_back().from_python(source, flags, cleanup);
        } else {
            PyObject *given = source.ptr();
            bool is_text = PyUnicode_Check(given) || PyBytes_Check(given);
            object all =
                steal(PySequence_Check(given) && !is_text ? PySequence_Tuple(given) : nullptr);
            if (!all.is_valid()) return PyErr_Clear(), false;
            for (handle item : borrow<nanobind::tuple>(all)) {
                if (item.is_none() || !items_.emplace_back().from_python(item, flags, cleanup)) {
                    return false;
                }
            }
            return true;
        }
    }

    template <class Wanted>
    bool can_cast() noexcept {
        for (auto &item : items_) {
            if (!item.template can_cast<Item>()) return false;
        }
        return true;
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

    template <class Given>
    static handle from_cpp(Given &&value, rv_policy policy, cleanup_list *list) noexcept {
        if constexpr (std::is_pointer_v<std::decay_t<Given>>) {
            return value ? Binders::from_cpp(*value, policy, list) : none().release();
        } else {
            return Binders::from_cpp(std::forward<Given>(value), policy, list);
        }
    }

   private:
    using Item = typename Container::value_type;
    static constexpr bool is_optional = std::is_same_v<Container, std::optional<Item>>;

    Value &take() {
        for (auto &item : items_) {
            if constexpr (is_optional) {
                value_ = item.operator Item &&();
            } else {
                value_.push_back(item.operator Item &&());
            }
        }
        items_.clear();
        return value_;
    }

    std::vector<make_caster<Item>> items_;
    Value value_;
};

template <class T, class... Terms>
struct type_caster<std::optional<dlb::tensor<T, Terms...>>>
    : dlb_container_caster<std::optional<dlb::tensor<T, Terms...>>,
                           optional_caster<std::optional<dlb::tensor<T, Terms...>>>> {};

template <class T, class... Terms>
struct type_caster<std::vector<dlb::tensor<T, Terms...>>>
    : dlb_container_caster<
          std::vector<dlb::tensor<T, Terms...>>,
          list_caster<std::vector<dlb::tensor<T, Terms...>>, dlb::tensor<T, Terms...>>> {};

}  // namespace nanobind::detail

#endif
