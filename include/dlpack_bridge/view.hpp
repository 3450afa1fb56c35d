/* Indexing. A view owns nothing and is trivially copyable, so a CUDA kernel can take one. */
#ifndef DLPACK_BRIDGE_VIEW_HPP
#define DLPACK_BRIDGE_VIEW_HPP

#include <stdexcept>
#include <utility>

#include "terms.hpp"

/* Inlined even without optimisation, so that an error names the caller's line. */
#if defined(__CUDACC__)
#define DLB_ANYWHERE_ __host__ __device__ __forceinline__
#elif defined(__HIPCC__)
#define DLB_ANYWHERE_ __host__ __device__
#else
#define DLB_ANYWHERE_
#endif

/* Annotations cannot keep memory on its own side: nvcc lets a host template call a __device__
 * function, and refuses the same call in a __host__ __device__ one. So these three are never
 * defined. The build fails if code that calls one is generated, and shows its name. */
#if defined(__CUDA_ARCH__)
extern "C" __device__ void dlb_device_code_needs_a_view_and_not_the_tensor_();
extern "C" __device__ void dlb_device_code_cannot_use_a_view_of_host_memory_();
#elif defined(__CUDACC__)
#if defined(__has_attribute)
#if __has_attribute(error)
__attribute__((error(
    "the host cannot index CUDA memory. If only the device calls this code, make it __device__, "
    "or an inline __host__ __device__ function")))
#endif
#endif
void dlb_the_host_cannot_index_cuda_memory_();
#endif

namespace dlb {

/* The most axes in a view of any rank that may go to a device. Each adds 16 bytes to a launch. */
inline constexpr int max_view_ndim = 8;

template <class T, class... Terms>
class tensor;

namespace detail {

/* At a known rank the numbers are at hand, where a compiler can keep them in registers. */
template <int Rank>
struct axes {
    static constexpr int count = Rank;
    int64_t shape[Rank ? Rank : 1] = {}, strides[Rank ? Rank : 1] = {};

    axes() = default;
    DLB_ANYWHERE_ explicit axes(const DLTensor &tensor) {
        for (int axis = 0; axis < Rank; axis++) {
            shape[axis] = tensor.shape[axis];
            strides[axis] = tensor.strides[axis];
        }
    }
};

/* Any rank, for the host alone: the numbers stay where the tensor keeps them. */
struct borrowed_axes {
    int count = 0;
    const int64_t *shape = nullptr, *strides = nullptr;

    borrowed_axes() = default;
    DLB_ANYWHERE_ explicit borrowed_axes(const DLTensor &tensor)
        : count(tensor.ndim), shape(tensor.shape), strides(tensor.strides) {}
};

/* Any rank up to max_view_ndim, by value, since a device cannot read the tensor's own numbers. */
struct copied_axes {
    int count = 0;
    int64_t shape[max_view_ndim] = {}, strides[max_view_ndim] = {};

    copied_axes() = default;
    DLB_ANYWHERE_ explicit copied_axes(const DLTensor &tensor) : count(tensor.ndim) {
        for (int axis = 0; axis < count; axis++) {
            shape[axis] = tensor.shape[axis];
            strides[axis] = tensor.strides[axis];
        }
    }
};

/* What a tensor and its view have in common. */
template <bool IsView, class T, class... Terms>
class indexed {
    static constexpr int rank_ = terms_of<T, Terms...>.rank;
    static constexpr int device_ = terms_of<T, Terms...>.device;
    static constexpr dlb_order order_ = terms_of<T, Terms...>.order;
    template <int Axis>
    static constexpr int64_t extent_ = rank_ < 0 ? DLB_ANY : terms_of<T, Terms...>.extents[Axis];

   public:
    static constexpr bool may_go_to_device_ = IsView && device_ != kDLCPU;
    static constexpr bool has_rank_limit_ = may_go_to_device_ && rank_ < 0;

    indexed() = default;
    DLB_ANYWHERE_ explicit indexed(const DLTensor &tensor)
        : data_(static_cast<T *>(tensor.data)), axes_(tensor) {}

    DLB_ANYWHERE_ T *data() const {
        check_device_use();
        return data_;
    }
    DLB_ANYWHERE_ int ndim() const {
        check_device_use();
        return axes_.count;
    }
    DLB_ANYWHERE_ int64_t shape(int axis) const {
        check_device_use();
        return axes_.shape[axis];
    }
    /* In elements. */
    DLB_ANYWHERE_ int64_t stride(int axis) const {
        check_device_use();
        return axes_.strides[axis];
    }

    DLB_ANYWHERE_ int64_t size() const {
        int64_t count = data() != nullptr;
        for (int axis = 0; axis < ndim(); axis++) count *= shape(axis);
        return count;
    }

    /* One index for each axis. As with a pointer, they are not checked. */
    template <class... Indices, class Element = T>
    DLB_ANYWHERE_ Element &operator()(Indices... indices) const {
        static_assert(!std::is_void_v<T>, "a tensor of void has no elements to index");
        static_assert(rank_ < 0 || static_cast<int>(sizeof...(Indices)) == rank_,
                      "give one index for each axis");
        if constexpr (device_ == kDLCUDA) check_cuda_indexing();
        return data()[offset(std::make_integer_sequence<int, sizeof...(Indices)>{},
                             static_cast<int64_t>(indices)...)];
    }

   protected:
    DLB_ANYWHERE_ static void check_device_use() {
#ifdef __CUDA_ARCH__
        if constexpr (!IsView) {
            dlb_device_code_needs_a_view_and_not_the_tensor_();
        } else if constexpr (!may_go_to_device_) {
            dlb_device_code_cannot_use_a_view_of_host_memory_();
        }
#endif
    }

    /* It points into this object, unless the axes are borrowed. */
    DLB_ANYWHERE_ DLTensor described() const {
        DLTensor tensor{};
        tensor.data = const_cast<std::remove_const_t<T> *>(data_);
        tensor.ndim = axes_.count;
        tensor.shape = const_cast<int64_t *>(+axes_.shape);
        tensor.strides = const_cast<int64_t *>(+axes_.strides);
        return tensor;
    }

   private:
    DLB_ANYWHERE_ static void check_cuda_indexing() {
#ifdef __CUDACC__
        constexpr bool may_be_device_code = IsView;
#else
        constexpr bool may_be_device_code = false;
#endif
        static_assert(may_be_device_code || device_ != kDLCUDA,
                      "the host cannot index CUDA memory, and a kernel indexes a tensor's view()");
#if defined(__CUDACC__) && !defined(__CUDA_ARCH__)
        dlb_the_host_cannot_index_cuda_memory_();
#endif
    }

    /* The stride of one of `Count` axes, as a constant wherever the terms fix it. */
    template <int Axis, int Count>
    DLB_ANYWHERE_ int64_t step() const {
        constexpr int inner = order_ == DLB_ORDER_C ? Axis + 1 : Axis - 1;
        if constexpr (order_ == DLB_ORDER_ANY) {
            return stride(Axis);
        } else if constexpr (order_ == DLB_ORDER_CHANNELS_LAST) {
            return Axis == 1 ? 1 : stride(Axis);
        } else if constexpr (inner < 0 || inner == Count) {
            return 1;
        } else {
            return step<inner, Count>() *
                   (extent_<inner> == DLB_ANY ? shape(inner) : extent_<inner>);
        }
    }

    template <int... Axes, class... Indices>
    DLB_ANYWHERE_ int64_t offset(std::integer_sequence<int, Axes...>, Indices... indices) const {
        return (int64_t{0} + ... + (indices * step<Axes, sizeof...(Axes)>()));
    }

    using axes_of_any_rank = std::conditional_t<has_rank_limit_, copied_axes, borrowed_axes>;

    T *data_ = nullptr;
    std::conditional_t<(rank_ < 0), axes_of_any_rank, axes<rank_>> axes_;
};

/* A host view of a fixed rank knows its tensor's own numbers, for one of any rank to borrow. */
template <class T, class... Terms>
inline constexpr bool knows_origin =
    terms_of<T, Terms...>.device == kDLCPU && terms_of<T, Terms...>.rank >= 0;

template <bool IsKnown>
struct origin {
    origin() = default;
    DLB_ANYWHERE_ explicit origin(const DLTensor &) {}
};
template <>
struct origin<true> {
    const DLTensor *origin_ = nullptr;

    origin() = default;
    DLB_ANYWHERE_ explicit origin(const DLTensor &tensor) : origin_(&tensor) {}
};

}  // namespace detail

template <class T, class... Terms>
class view : public detail::indexed<true, T, Terms...>,
             detail::origin<detail::knows_origin<T, Terms...>> {
    using base = detail::indexed<true, T, Terms...>;

   public:
    view() = default;

    /* From a view whose type promises at least as much. */
    template <class U, class... Others,
              std::enable_if_t<detail::promises<view<U, Others...>, view>, int> = 0>
    DLB_ANYWHERE_ view(const view<U, Others...> &other) {
        static_assert(
            !base::has_rank_limit_ || detail::terms_of<U, Others...>.rank <= max_view_ndim,
            "a view with no fixed rank has no room for so many axes");
#ifndef __CUDA_ARCH__
        if (base::has_rank_limit_ && other.ndim() > max_view_ndim) {
            throw std::length_error("a view with no fixed rank has no room for so many axes");
        }
#endif
        if constexpr (!detail::knows_origin<U, Others...>) {
            *this = view(other.described());
        } else if (other.origin_) {
            *this = view(*other.origin_);
        }
    }

   private:
    friend class tensor<T, Terms...>;
    template <class, class...>
    friend class view;

    DLB_ANYWHERE_ explicit view(const DLTensor &tensor)
        : base(tensor), detail::origin<detail::knows_origin<T, Terms...>>(tensor) {}
};

#ifdef __NVCC__
/* The code that nvcc writes to launch a kernel calls this name on each parameter of a class type.
 * These two overloads win for what must stay on the host, even if the kernel never uses it. */
template <template <class...> class Class, class... Arguments>
auto __cudaAddressOf(const Class<Arguments...> &parameter)
    -> std::enable_if_t<!Class<Arguments...>::may_go_to_device_, decltype(&parameter)> {
    static_assert(Class<Arguments...>::may_go_to_device_,
                  "a kernel takes neither a dlb::tensor nor a view of host memory; pass the view() "
                  "of a tensor that has the term dlb::cuda");
    return &parameter;
}

template <template <class...> class Class, class... Arguments>
auto __cudaAddressOf(Class<Arguments...> &parameter)
    -> std::enable_if_t<!Class<Arguments...>::may_go_to_device_, decltype(&parameter)> {
    __cudaAddressOf(std::as_const(parameter));
    return &parameter;
}
#endif

}  // namespace dlb

#endif
