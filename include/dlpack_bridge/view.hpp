/* Indexing. A view owns nothing and is trivially copyable, so a CUDA kernel can take one. */
#ifndef DLPACK_BRIDGE_VIEW_HPP
#define DLPACK_BRIDGE_VIEW_HPP

#include <utility>

#include "terms.hpp"

#if defined(__CUDACC__) || defined(__HIPCC__)
#define DLB_ANYWHERE_ __host__ __device__
#else
#define DLB_ANYWHERE_
#endif

namespace dlb {
namespace detail {

/* At a known rank the numbers are at hand, where a compiler can keep them in registers. */
template <int Rank>
struct axes {
    static constexpr int count = Rank;
    int64_t shape[Rank ? Rank : 1] = {}, strides[Rank ? Rank : 1] = {};

    axes() = default;
    explicit axes(const DLTensor &tensor) {
        for (int axis = 0; axis < Rank; axis++) {
            shape[axis] = tensor.shape[axis];
            strides[axis] = tensor.strides[axis];
        }
    }
};

template <>
struct axes<-1> {
    int count = 0;
    const int64_t *shape = nullptr, *strides = nullptr;

    axes() = default;
    explicit axes(const DLTensor &tensor)
        : count(tensor.ndim), shape(tensor.shape), strides(tensor.strides) {}
};

}  // namespace detail

template <class T, class... Terms>
class view {
    static constexpr int rank_ = detail::terms_of<T, Terms...>.rank;
    static constexpr dlb_order order_ = detail::terms_of<T, Terms...>.order;
    template <int Axis>
    static constexpr int64_t extent_ =
        rank_ < 0 ? DLB_ANY : detail::terms_of<T, Terms...>.extents[Axis];

   public:
    view() = default;

    DLB_ANYWHERE_ T *data() const {
        return data_;
    }
    DLB_ANYWHERE_ int ndim() const {
        return axes_.count;
    }
    DLB_ANYWHERE_ int64_t shape(int axis) const {
        return axes_.shape[axis];
    }
    /* In elements. */
    DLB_ANYWHERE_ int64_t stride(int axis) const {
        return axes_.strides[axis];
    }

    /* One index for each axis. As with a pointer, they are not checked. */
    template <class... Indices, class Element = T>
    DLB_ANYWHERE_ Element &operator()(Indices... indices) const {
        static_assert(!std::is_void_v<T>, "a tensor of void has no elements to index");
        static_assert(rank_ < 0 || sizeof...(Indices) == rank_, "give one index for each axis");
        return data_[offset(std::make_integer_sequence<int, sizeof...(Indices)>{},
                            static_cast<int64_t>(indices)...)];
    }

   protected:
    explicit view(const DLTensor &tensor) : data_(static_cast<T *>(tensor.data)), axes_(tensor) {}

   private:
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

    T *data_ = nullptr;
    detail::axes<rank_> axes_;
};

}  // namespace dlb

#endif
