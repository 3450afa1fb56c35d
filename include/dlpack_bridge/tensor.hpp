/* dlb::tensor: any framework's tensor, held to a contract that its type states. C++17. */
#ifndef DLPACK_BRIDGE_TENSOR_HPP
#define DLPACK_BRIDGE_TENSOR_HPP

#include "python.h"

#include <atomic>
#include <initializer_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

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
    using sliced = tensor<T, typename detail::in_slice<Terms>::type...>;

    template <class U, class... Others>
    static constexpr bool follows_from = detail::promises<tensor<U, Others...>, tensor>;
    template <class U>
    static constexpr bool may_hold =
        std::is_convertible_v<U *, T *> ||
        (std::is_void_v<U> && (std::is_const_v<T> || !std::is_const_v<U>));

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

    /* From one that promises less, as in a switch on dtype(). It throws if a term fails. */
    template <class U, class... Others,
              std::enable_if_t<may_hold<U> && !follows_from<U, Others...>, long> = 0>
    explicit tensor(const tensor<U, Others...> &other) : tensor(checked(dlb_retain(other.get()))) {}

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
        if (!like) throw std::invalid_argument("empty_like needs a tensor, and found None");
        return empty(like.ndim(), like.get()->dl.shape, like);
    }
    template <class Like>
    static tensor empty_like(const std::optional<Like> &like) {
        return empty_like(like.value_or(Like()));
    }

    /* Memory of your own, for the framework and on the device of `like`. `owner` is any object that
     * keeps it alive and may be moved, such as a vector or a smart pointer. With no strides it is
     * row-major. A tensor of void has the dtype of `like`. Takes the GIL if it must. */
    template <class Owner, class Like = tensor>
    static tensor adopt(T *data, const std::vector<int64_t> &shape, Owner &&owner,
                        const Like &like = {}, const std::vector<int64_t> &strides = {}) {
        struct holder : DLManagedTensorVersioned {
            std::decay_t<Owner> owner;
        };
        DLManagedTensorVersioned managed{};
        managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
        managed.deleter = [](DLManagedTensorVersioned *self) {
            delete static_cast<holder *>(self);
        };
        managed.flags = std::is_const_v<T> ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
        managed.dl_tensor = describe(like.get(), data, shape, strides);
        detail::holding_gil gil;
        auto *held = new holder{managed, std::forward<Owner>(owner)};
        return checked(or_throw(dlb_adopt(like.get(), held)).steal());
    }

    /* Any layout within the memory of `other`, which it keeps alive. Takes the GIL if it must. */
    template <class U, class... Others>
    static tensor within(const tensor<U, Others...> &other, T *data,
                         const std::vector<int64_t> &shape,
                         const std::vector<int64_t> &strides = {}) {
        static_assert(std::is_const_v<T> || !std::is_const_v<U>, "an input is not for writing to");
        if (!other) throw std::invalid_argument("a view needs a tensor, and found None");
        DLTensor layout = describe(other.get(), data, shape, strides);
        detail::holding_gil gil;
        return checked(or_throw(dlb_view(other.get(), &layout)).steal());
    }

    /* Every `step`th index from `start` until `stop`. Of the terms, it keeps rank and device. */
    sliced slice(int axis, int64_t start, int64_t stop, int64_t step = 1) const {
        if (!held_ || axis < 0 || axis >= this->ndim() || start < 0 || stop < start ||
            stop > this->shape(axis) || step < 1) {
            throw std::out_of_range("a slice needs 0 <= start <= stop <= shape(axis) and step > 0");
        }
        DLTensor layout = held_->dl;
        std::vector<int64_t> shape(layout.shape, layout.shape + layout.ndim);
        std::vector<int64_t> strides(layout.strides, layout.strides + layout.ndim);
        int64_t bits = size() && start < stop ? dlb_element_bits(layout.dtype, held_->flags) : 0;
        if (start * strides[axis] * bits % 8) throw std::out_of_range("a slice starts on a byte");
        int64_t offset = start * strides[axis] * bits / 8;
        if (dlb_memory_of(layout.device) == DLB_MEMORY_OPAQUE) {
            layout.byte_offset += static_cast<uint64_t>(offset);
        } else {
            layout.data = static_cast<char *>(layout.data) + offset;
        }
        shape[axis] = start < stop ? (stop - start - 1) / step + 1 : 0;
        if (shape[axis] > 1) strides[axis] *= step;
        layout.shape = shape.data(), layout.strides = strides.data();
        detail::holding_gil gil;
        return sliced::or_throw(dlb_view(held_, &layout));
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
    /* The view of a tensor of another type, which is checked if it promises more. */
    template <class U, class... Others>
    dlb::view<U, Others...> view() const {
        return tensor<U, Others...>(*this).view();
    }
    DLB_ANYWHERE_ operator view_type() const {
        return view();
    }
    template <class U, class... Others,
              std::enable_if_t<detail::promises<view_type, dlb::view<U, Others...>>, int> = 0>
    operator dlb::view<U, Others...>() const {
        return view<U, Others...>();
    }
    DLB_ANYWHERE_ const dlb_tensor *get() const {
        base::check_device_use();
        return held_;
    }

   private:
    friend struct detail::access;
    template <class, class...>
    friend class tensor;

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

    const dlb_tensor *steal() && {
        return std::exchange(held_, nullptr);
    }

    static tensor checked(const dlb_tensor *stolen) {
        dlb_error found;
        const dlb_contract *contract = &detail::contract_of<T, Terms...>;
        dlb_status status =
            stolen ? dlb_check(&stolen->dl, stolen->flags, contract, &found) : DLB_OK;
        if (!status) return tensor(stolen);
        dlb_release(stolen);
        throw error(status, found);
    }

    static DLTensor describe(const dlb_tensor *like, T *data, const std::vector<int64_t> &shape,
                             const std::vector<int64_t> &strides) {
        if (!strides.empty() && strides.size() != shape.size()) {
            throw std::invalid_argument("give one stride for each axis, or none");
        }
        DLTensor layout{};
        layout.data = const_cast<std::remove_const_t<T> *>(data);
        layout.device = like ? like->dl.device : DLDevice{kDLCPU, 0};
        layout.ndim = static_cast<int32_t>(shape.size());
        layout.dtype = detail::contract_of<T, Terms...>.dtype;
        if (std::is_void_v<T> && like) layout.dtype = like->dl.dtype;
        layout.shape = const_cast<int64_t *>(shape.data());
        layout.strides = strides.empty() ? nullptr : const_cast<int64_t *>(strides.data());
        return layout;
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
