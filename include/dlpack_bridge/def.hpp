/* dlb::def: a kernel whose whole signature the package knows, so that it can also be an operator of
 * PyTorch and a custom call of XLA. The package checks the arguments; this only passes them on. */
#ifndef DLPACK_BRIDGE_DEF_HPP
#define DLPACK_BRIDGE_DEF_HPP

#include "tensor.hpp"

#include <array>
#include <exception>
#include <functional>
#include <string_view>

namespace dlb {
namespace detail {

template <class T>
struct parameter {
    static constexpr bool is_text =
        std::is_same_v<T, std::string> || std::is_same_v<T, std::string_view>;
    static_assert(std::is_arithmetic_v<T> || is_text,
                  "a declared kernel takes tensors, bools, integers, floats and strings, and a "
                  "std::optional of any of them; use m.def for other types");

    static constexpr dlb_parameter_ declared() {
        if (is_text) return {nullptr, DLB_TEXT_, 0, false, nullptr, "str"};
        if (std::is_same_v<T, bool>) return {nullptr, DLB_BOOL_, 0, false, nullptr, "bool"};
        if (std::is_floating_point_v<T>) return {nullptr, DLB_FLOAT_, 0, false, nullptr, "float"};
        dlb_kind_ kind = std::is_signed_v<T> ? DLB_INT_ : DLB_UINT_;
        return {nullptr, kind, 8 * sizeof(T), false, nullptr, "int"};
    }

    static T from(const dlb_value_ &value) {
        if constexpr (is_text) {
            return T(value.text, static_cast<std::size_t>(value.integer));
        } else if constexpr (std::is_floating_point_v<T>) {
            return static_cast<T>(value.real);
        } else {
            return static_cast<T>(value.integer);
        }
    }
};

template <class T, class... Terms>
struct parameter<tensor<T, Terms...>> {
    static constexpr dlb_parameter_ declared() {
        const char *annotation = signature_of<T, Terms...>.text;
        return {nullptr, DLB_TENSOR_, 0, false, &contract_of<T, Terms...>, annotation};
    }

    static tensor<T, Terms...> from(const dlb_value_ &value) {
        return access::adopt<tensor<T, Terms...>>(value.tensor);
    }
};

template <class T>
struct parameter<std::optional<T>> {
    static constexpr dlb_parameter_ declared() {
        dlb_parameter_ inner = parameter<T>::declared();
        inner.is_optional = true;
        return inner;
    }

    static std::optional<T> from(const dlb_value_ &value) {
        if (value.is_none) return std::nullopt;
        return parameter<T>::from(value);
    }
};

/* Gives a Python function that throws this exception, so that its binder translates it. */
using translator = PyObject *(*)(std::exception_ptr);

/* For the exception that is being handled. */
inline void report_failure(translator as_python, dlb_reporter_ *reporter, void *context,
                           const char *message) noexcept {
    if (reporter) return reporter(context, message);
    holding_gil gil;
    try {
        throw;
    } catch (const error &ours) {
        ours.restore();
    } catch (...) {
        if (!as_python) return PyErr_SetString(PyExc_RuntimeError, message);
        PyObject *thrower = as_python(std::current_exception());
        Py_XDECREF(PyObject_CallNoArgs(thrower));
        Py_DECREF(thrower);
    }
}

template <class Function, class... Arguments>
class overload : public dlb_overload_ {
    static constexpr std::size_t count_ = sizeof...(Arguments);

   public:
    /* The texts are the parameters' names, the docstring and the kernel's name. */
    overload(Function kernel, translator as_python, std::array<std::string, count_ + 2> texts)
        : kernel_(std::move(kernel)), as_python_(as_python), texts_(std::move(texts)) {
        for (std::size_t at = 0; at < count_; at++) parameters_[at].name = texts_[at].c_str();
        doc = texts_[count_].c_str();
        name = texts_[count_ + 1].c_str();
        count = static_cast<int32_t>(count_);
        parameters = parameters_.data();
        run = run_kernel;
    }

   private:
    static int run_kernel(const dlb_overload_ *base, const dlb_value_ *values,
                          dlb_reporter_ *reporter, void *context) noexcept {
        const overload &self = *static_cast<const overload *>(base);
        try {
            self.call(values, std::index_sequence_for<Arguments...>{});
            return 0;
        } catch (const std::exception &failure) {
            report_failure(self.as_python_, reporter, context, failure.what());
        } catch (...) {
            report_failure(self.as_python_, reporter, context, "it threw no std::exception");
        }
        return -1;
    }

    template <std::size_t... At>
    void call([[maybe_unused]] const dlb_value_ *values, std::index_sequence<At...>) const {
        kernel_(passed<Arguments>(parameter<std::decay_t<Arguments>>::from(values[At]))...);
    }

    /* A parameter may be a reference that is not const, which takes no temporary. */
    template <class Wanted, class Value>
    static Wanted &&passed(Value &&value) {
        return static_cast<Wanted &&>(value);
    }

    Function kernel_;
    translator as_python_;
    std::array<std::string, count_ + 2> texts_;
    std::array<dlb_parameter_, count_> parameters_{
        parameter<std::decay_t<Arguments>>::declared()...};
};

template <class Function, class Result, class... Arguments, class... Texts>
dlb_overload_ *new_overload(std::function<Result(Arguments...)> *, translator as_python,
                            const char *name, Function kernel, Texts... texts) {
    constexpr std::size_t count = sizeof...(Arguments), given = sizeof...(Texts);
    static_assert(std::is_void_v<Result>,
                  "a declared kernel returns void, and writes its results to tensors that it is "
                  "given; use m.def for one that returns a value");
    static_assert((given == count || given == count + 1) &&
                      (std::is_convertible_v<Texts, std::string> && ...),
                  "give dlb::def a plain string to name each parameter, and then any docstring");
    static_assert(count <= DLB_MAX_PARAMETERS_, "a declared kernel has at most 64 parameters");
    std::array<std::string, count + 2> all{texts...};
    all.back() = name;
    return new overload<Function, Arguments...>(std::move(kernel), as_python, std::move(all));
}

/* The overload is never freed, as a compiled program may call it at any time. */
template <class Function, class... Texts>
void declare(PyObject *module, translator as_python, const char *name, Function kernel,
             Texts... texts) {
    decltype(std::function(kernel)) *signature = nullptr;
    load();
    dlb_overload_ *made = new_overload(signature, as_python, name, std::move(kernel), texts...);
    if (dlb_get_api_()->define(module, made) < 0) throw error::fetch();
}

}  // namespace detail

/* For a module with no binder. `texts` are the names of the parameters, and then any docstring. */
template <class Function, class... Texts>
void def(PyObject *module, const char *name, Function kernel, Texts... texts) {
    detail::declare(module, nullptr, name, std::move(kernel), texts...);
}

}  // namespace dlb

#endif
