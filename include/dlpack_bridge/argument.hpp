/* What the casters of nanobind and pybind11 share. A binder tries each overload's arguments, and
 * only then takes those of one; so nothing is consumed, copied or raised until they are taken. */
#ifndef DLPACK_BRIDGE_ARGUMENT_HPP
#define DLPACK_BRIDGE_ARGUMENT_HPP

#include "tensor.hpp"

#include <exception>

namespace dlb::detail {

template <class T, class... Terms>
class argument {
   public:
    using value_type = tensor<T, Terms...>;

    argument() = default;
    argument(argument &&other) noexcept
        : value_(std::move(other.value_)),
          inspected_(std::exchange(other.inspected_, nullptr)),
          failure_(std::move(other.failure_)) {}
    ~argument() {
        dlb_release(inspected_);
    }

    /* False declines the overload. Another type always does; any other refusal does so only while
     * the binder is strict, on its first pass over several overloads. */
    bool offer(PyObject *source, bool is_strict) noexcept {
        clear();
        binder::prepare();
        dlb_verdict_ verdict = DLB_SUITS_; /* so that a missing package is raised at once */
        if (const dlb_api_ *api = dlb_get_api_()) {
            inspected_ = api->inspect(source, &contract_of<T, Terms...>, &verdict);
        }
        bool declines = verdict == DLB_OTHER_TYPE_ || (verdict == DLB_REFUSED_ && is_strict);
        if (!inspected_) declines ? PyErr_Clear() : note_failure();
        return !declines;
    }

    void clear() noexcept {
        dlb_release(std::exchange(inspected_, nullptr));
        if (value_) value_ = value_type();
        if (failure_) failure_ = nullptr;
    }

    /* Whether `take` will succeed. Needs the GIL. */
    bool settle() noexcept {
        if (const dlb_tensor *inspected = std::exchange(inspected_, nullptr)) {
            if (inspected->api_->accept(inspected) == 0) {
                value_ = access::adopt<value_type>(inspected);
            } else {
                note_failure();
                dlb_release(inspected);
            }
        }
        return !failure_;
    }

    value_type &take() {
        if (!settle()) std::rethrow_exception(failure_);
        return value_;
    }

   private:
    void note_failure() noexcept {
        try {
            throw error::fetch();
        } catch (...) {
            failure_ = std::current_exception();
        }
    }

    value_type value_;
    const dlb_tensor *inspected_ = nullptr;
    std::exception_ptr failure_;
};

/* A binder's translator: any other exception goes on to the next. */
inline void translate(const std::exception_ptr &thrown) {
    try {
        std::rethrow_exception(thrown);
    } catch (const error &ours) {
        ours.restore();
    }
}

/* The signature, as a binder's own type for text that is known at compile time. */
template <class Text, class T, class... Terms, std::size_t... At>
constexpr Text spelled(std::index_sequence<At...>) {
    const char text[] = {signature_of<T, Terms...>.text[At]..., '\0'};
    return Text(text);
}

template <template <std::size_t, class...> class Text, class T, class... Terms>
constexpr auto name_of() {
    constexpr std::size_t length = signature_of<T, Terms...>.length;
    return spelled<Text<length>, T, Terms...>(std::make_index_sequence<length>{});
}

}  // namespace dlb::detail

#endif
