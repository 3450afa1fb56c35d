/* dlb::tensor: any framework's tensor, held to a contract that its type states. C++17. */
#ifndef DLPACK_BRIDGE_TENSOR_HPP
#define DLPACK_BRIDGE_TENSOR_HPP

#include "python.h"

#include <atomic>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>

#include "view.hpp"

/* A linker would otherwise give all of a process's extensions one copy of a variable. */
#if defined(__GNUC__) && !defined(_WIN32)
#define DLB_PER_MODULE_ __attribute__((visibility("hidden")))
#else
#define DLB_PER_MODULE_
#endif

namespace dlb {
namespace detail {

class holding_gil {
   public:
    holding_gil() : state_(PyGILState_Ensure()) {}
    holding_gil(const holding_gil &) = delete;
    ~holding_gil() {
        PyGILState_Release(state_);
    }

   private:
    PyGILState_STATE state_;
};

/* A binder's header defines one. The binder cannot be told of dlb::error while its module is being
 * loaded, so it is told when a tensor or an error is first made, which is under the GIL. */
struct DLB_PER_MODULE_ binder {
    static inline std::atomic<void (*)()> waiting{nullptr};

    explicit binder(void (*add_translator)()) {
        waiting = add_translator;
    }
    static void prepare() {
        if (!waiting.load(std::memory_order_relaxed)) return;
        if (auto add_translator = waiting.exchange(nullptr)) add_translator();
    }
};

struct access;

}  // namespace detail

/* A refusal, or any other Python exception. nanobind.hpp and pybind11.hpp raise it for you. */
class error : public std::runtime_error {
   public:
    error(dlb_status status, const dlb_error &found)
        : std::runtime_error(found.message), status_(status) {}

    /* Takes over the Python exception that is set. Needs the GIL. */
    static error fetch() {
        detail::binder::prepare();
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        PyErr_NormalizeException(&type, &value, &traceback);
        if (traceback) PyException_SetTraceback(value, traceback);
        Py_XDECREF(type);
        Py_XDECREF(traceback);
        return error(std::shared_ptr<PyObject>(value, drop));
    }

    /* Sets it as the Python exception. Needs the GIL. */
    void restore() const noexcept {
        if (raised_) {
            PyErr_SetObject(reinterpret_cast<PyObject *>(Py_TYPE(raised_.get())), raised_.get());
        } else if (const dlb_api_ *api = dlb_get_api_()) {
            api->set_error(status_, what());
        }
    }

   private:
    explicit error(std::shared_ptr<PyObject> raised)
        : std::runtime_error(message_of(raised.get())), raised_(std::move(raised)) {}

    static std::string message_of(PyObject *raised) {
        PyObject *text = PyObject_Str(raised);
        const char *bytes = text ? PyUnicode_AsUTF8AndSize(text, nullptr) : nullptr;
        std::string message = bytes ? bytes : "a Python exception";
        Py_XDECREF(text);
        PyErr_Clear();
        return message;
    }

    static void drop(PyObject *raised) {
        if (!Py_IsInitialized()) return;
        detail::holding_gil gil;
        Py_XDECREF(raised);
    }

    std::shared_ptr<PyObject> raised_;
    dlb_status status_ = DLB_OK;
};

/* Optional: call it when your module loads, so that a missing package is reported then. */
inline void load() {
    if (dlb_load() < 0) throw error::fetch();
}

/* With a const T it is an input, which is copied if it must be. With a plain T it is written to,
 * and is never copied. Copies of it share the memory, and may be used and dropped without the GIL.
 */
template <class T, class... Terms>
class tensor : public detail::indexed<false, T, Terms...> {
    using base = detail::indexed<false, T, Terms...>;
    using view_type = dlb::view<T, Terms...>;

    template <class U, class... Others>
    static constexpr bool follows_from =
        std::is_convertible_v<U *, T *> &&
        detail::terms_of<U, Others...>.imply(detail::terms_of<T, Terms...>);

   public:
    tensor() = default; /* holds nothing, and is None to Python */
    tensor(const tensor &other) noexcept : base(other), held_(dlb_retain(other.held_)) {}
    tensor(tensor &&other) noexcept : base(other), held_(std::exchange(other.held_, nullptr)) {}
    ~tensor() {
        dlb_release(held_);
    }

    /* From a tensor whose type promises at least as much. */
    template <class U, class... Others, std::enable_if_t<follows_from<U, Others...>, int> = 0>
    tensor(const tensor<U, Others...> &other) noexcept : tensor(dlb_retain(other.get())) {}

    tensor &operator=(tensor other) noexcept {
        base::operator=(other);
        std::swap(held_, other.held_);
        return *this;
    }

    /* These two need the GIL, and throw dlb::error. The second returns a new reference. */
    static tensor from_python(PyObject *source) {
        return or_throw(dlb_import(source, &detail::contract_of<T, Terms...>));
    }
    PyObject *to_python() && {
        PyObject *result = held_ ? dlb_to_python(held_) : Py_BuildValue("");
        return result ? result : throw error::fetch();
    }
    /* The second reference tells the package that the kernel keeps this tensor. */
    PyObject *to_python() const & {
        return tensor(*this).to_python();
    }

    /* Fresh memory for the framework and the device of `like`; with no `like`, for a host Tensor.
     * A tensor of void has the dtype of `like`, unless one is given. Takes the GIL if it must. */
    template <class Like = tensor>
    static tensor empty(std::initializer_list<int64_t> shape, const Like &like = {},
                        DLDataType dtype = dtype_of<std::remove_const_t<T>>::value) {
        return empty(static_cast<int>(shape.size()), shape.begin(), like, dtype);
    }

    template <class Like = tensor>
    static tensor empty(int ndim, const int64_t *shape, const Like &like = {},
                        DLDataType dtype = dtype_of<std::remove_const_t<T>>::value) {
        static_assert(!std::is_const_v<T>, "fresh memory is for writing to; drop the const");
        dlb_contract contract = detail::contract_of<T, Terms...>;
        if (contract.dtype.bits && !dlb_dtype_equal(contract.dtype, dtype)) {
            throw std::invalid_argument("only a tensor of void takes a dtype other than its own");
        }
        contract.dtype = dtype;
        detail::holding_gil gil;
        return or_throw(dlb_empty(like.get(), ndim, shape, &contract));
    }

    template <class Like>
    static tensor empty_like(const Like &like) {
        return empty(like.ndim(), like.get()->dl.shape, like);
    }

    /* These are for the host. Marked for both sides, they reach the check in get(); nvcc would
     * only warn of a host function that the device calls through a __host__ __device__ one. */
    DLB_ANYWHERE_ explicit operator bool() const {
        return get() != nullptr;
    }
    DLB_ANYWHERE_ int64_t size() const {
        return get() ? held_->size : 0;
    }
    DLB_ANYWHERE_ DLDataType dtype() const {
        return get() ? held_->dl.dtype : DLDataType{};
    }
    DLB_ANYWHERE_ DLDevice device() const {
        return get() ? held_->dl.device : DLDevice{};
    }
    /* Its owner's current stream, on which it is ready. Null on the host. */
    DLB_ANYWHERE_ void *stream() const {
        return get() ? held_->stream : nullptr;
    }
    /* Valid for as long as the tensor is. Throws if it would need more than max_view_ndim axes. */
    DLB_ANYWHERE_ view_type view() const {
        if (!get()) return {};
#ifndef __CUDA_ARCH__
        if (view_type::has_rank_limit_ && held_->dl.ndim > max_view_ndim) refuse_view();
#endif
        return view_type(held_->dl);
    }
    DLB_ANYWHERE_ operator view_type() const {
        return view();
    }
    DLB_ANYWHERE_ const dlb_tensor *get() const {
        base::check_device_use();
        return held_;
    }

   private:
    friend struct detail::access;

    explicit tensor(const dlb_tensor *stolen) noexcept : held_(stolen) {
        if (stolen) base::operator=(base(stolen->dl));
    }

    [[noreturn]] void refuse_view() const {
        dlb_error found;
        dlb_report_(&found,
                    "found %d dimensions, needed at most %d for the view of a tensor with no fixed "
                    "rank; reshape it, or give the kernel's type a dlb::ndim",
                    held_->dl.ndim, max_view_ndim);
        throw error(DLB_WRONG_LAYOUT, found);
    }

    static tensor or_throw(const dlb_tensor *stolen) {
        if (!stolen) throw error::fetch();
        detail::binder::prepare();
        return tensor(stolen);
    }

    const dlb_tensor *held_ = nullptr;
};

/* Throws if `written` shares an element with one of the others, unless they are the same view. */
template <class Written, class... Others>
void require_disjoint(const Written &written, const Others &...others) {
    for (const dlb_tensor *other : std::initializer_list<const dlb_tensor *>{others.get()...}) {
        dlb_error found;
        if (!written || !other) continue;
        if (dlb_status status = dlb_check_disjoint(written.get(), other, &found)) {
            throw error(status, found);
        }
    }
}

namespace detail {

struct access {
    template <class Tensor>
    static Tensor adopt(const dlb_tensor *stolen) noexcept {
        return Tensor(stolen);
    }
};

}  // namespace detail
}  // namespace dlb

#endif
