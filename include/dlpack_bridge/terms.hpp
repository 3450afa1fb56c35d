/* The element type and the terms of a dlb::tensor, and the contract that they make. C++17. */
#ifndef DLPACK_BRIDGE_TERMS_HPP
#define DLPACK_BRIDGE_TERMS_HPP

#include <complex>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "dlpack_bridge.h"

/* CUDA's headers may come before this one, after it or not at all. Ports to ROCm make these names
 * aliases of HIP's types, which a declaration would clash with. */
#if !defined(__HIP__) && !defined(__HIP_PLATFORM_AMD__)
#define DLB_CUDA_TYPES_
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
#endif

namespace dlb {
namespace detail {

template <class T>
inline constexpr bool is_integer = std::is_integral_v<T> && !std::is_same_v<T, bool>;

/* The complex types of std, cuda::std and Thrust. Not all can be declared ahead, so this goes by
 * their members. */
template <class T, class Part, class = void>
inline constexpr bool is_complex_of = false;
template <class T, class Part>
inline constexpr bool is_complex_of<
    T, Part, std::void_t<typename T::value_type, decltype(std::declval<T>().imag())>> =
    std::is_same_v<typename T::value_type, Part> && sizeof(T) == 2 * sizeof(Part);

template <class T, class = void>
struct built_in_dtype {
    static_assert(!std::is_same_v<T, T>,
                  "this element type has no dtype; specialise dlb::dtype_of");
};

#define DLB_DTYPE_(condition, code, text)                          \
    template <class T>                                             \
    struct built_in_dtype<T, std::enable_if_t<condition>> {        \
        static constexpr DLDataType value{code, 8 * sizeof(T), 1}; \
        static constexpr char name[] = text;                       \
    };
#define DLB_INTEGERS_(bits)                                                                \
    DLB_DTYPE_((is_integer<T> && std::is_signed_v<T> && 8 * sizeof(T) == bits), kDLInt,    \
               "int" #bits)                                                                \
    DLB_DTYPE_((is_integer<T> && std::is_unsigned_v<T> && 8 * sizeof(T) == bits), kDLUInt, \
               "uint" #bits)

DLB_INTEGERS_(8)
DLB_INTEGERS_(16)
DLB_INTEGERS_(32)
DLB_INTEGERS_(64)
DLB_DTYPE_((std::is_same_v<T, bool>), kDLBool, "bool")
DLB_DTYPE_((std::is_same_v<T, float>), kDLFloat, "float32")
DLB_DTYPE_((std::is_same_v<T, double>), kDLFloat, "float64")
DLB_DTYPE_((is_complex_of<T, float>), kDLComplex, "complex64")
DLB_DTYPE_((is_complex_of<T, double>), kDLComplex, "complex128")
#ifdef DLB_CUDA_TYPES_
DLB_DTYPE_((std::is_same_v<T, __half>), kDLFloat, "float16")
DLB_DTYPE_((std::is_same_v<T, __nv_bfloat16>), kDLBfloat, "bfloat16")
/* By number, as an older dlpack.h has no names for these two. */
DLB_DTYPE_((std::is_same_v<T, __nv_fp8_e4m3>), 10, "float8_e4m3fn")
DLB_DTYPE_((std::is_same_v<T, __nv_fp8_e5m2>), 12, "float8_e5m2")
#endif
/* cuFloatComplex and cuDoubleComplex. Other programs may have a float2 of their own. */
#ifdef __CUDACC__
DLB_DTYPE_((std::is_same_v<T, float2>), kDLComplex, "complex64")
DLB_DTYPE_((std::is_same_v<T, double2>), kDLComplex, "complex128")
#endif
#undef DLB_CUDA_TYPES_
#undef DLB_INTEGERS_
#undef DLB_DTYPE_

}  // namespace detail

/* Specialise this for a type of your own: `value` is its DLDataType, and `name` is what a signature
 * shows. The built-in types are in a base, so that no specialisation of yours clashes with them. */
template <class T, class = void>
struct dtype_of : detail::built_in_dtype<T> {};

template <>
struct dtype_of<void> {
    static constexpr DLDataType value{0, 0, 0};
    static constexpr char name[] = "any";
};

template <int N>
struct ndim {};
template <int64_t... Extents>
struct shape {}; /* -1 is any */
template <std::size_t Bytes>
struct aligned {};
struct c_order {};
struct f_order {};
struct channels_last {};
struct cuda {};
struct any_device {};

namespace detail {

/* What is left of a term in a slice, which keeps only the rank and the device. */
struct no_term {};
template <class Term>
struct in_slice {
    using type = std::conditional_t<std::is_same_v<Term, cuda> || std::is_same_v<Term, any_device>,
                                    Term, no_term>;
};
template <int N>
struct in_slice<ndim<N>> {
    using type = ndim<N>;
};
template <int64_t... Extents>
struct in_slice<shape<Extents...>> : in_slice<ndim<sizeof...(Extents)>> {};

struct terms {
    int rank = -1;
    int64_t extents[DLB_MAX_NDIM] = {};
    dlb_order order = DLB_ORDER_ANY;
    std::size_t align = 0;
    int device = kDLCPU; /* 0 is any */
    bool agree = true;

    constexpr void set_rank(int count) {
        agree = agree && count >= 0 && count <= DLB_MAX_NDIM && (rank < 0 || rank == count);
        for (int axis = 0; rank < 0 && axis < DLB_MAX_NDIM; axis++) extents[axis] = DLB_ANY;
        rank = count;
    }
    constexpr void set_order(dlb_order wanted) {
        agree = agree && order == DLB_ORDER_ANY;
        order = wanted;
    }
    constexpr void set_device(int wanted) {
        agree = agree && device == kDLCPU;
        device = wanted;
    }

    constexpr void add(no_term) {}
    template <int N>
    constexpr void add(ndim<N>) {
        set_rank(N);
    }
    template <int64_t... Extents>
    constexpr void add(shape<Extents...>) {
        static_assert(((Extents >= DLB_ANY) && ...), "an extent is at least 0, or -1 for any");
        [[maybe_unused]] int axis = 0;
        set_rank(sizeof...(Extents));
        ((extents[axis++] = Extents), ...);
    }
    template <std::size_t Bytes>
    constexpr void add(aligned<Bytes>) {
        static_assert(Bytes && !(Bytes & (Bytes - 1)), "an alignment is a power of two");
        align = Bytes > align ? Bytes : align;
    }
    constexpr void add(c_order) {
        set_order(DLB_ORDER_C);
    }
    constexpr void add(f_order) {
        set_order(DLB_ORDER_F);
    }
    constexpr void add(channels_last) {
        set_order(DLB_ORDER_CHANNELS_LAST);
    }
    constexpr void add(cuda) {
        set_device(kDLCUDA);
    }
    constexpr void add(any_device) {
        set_device(0);
    }

    /* Whether every tensor that meets these terms meets the others too. */
    constexpr bool imply(const terms &others) const {
        bool holds = (others.rank < 0 || others.rank == rank) && others.align <= align &&
                     (others.order == DLB_ORDER_ANY || others.order == order) &&
                     (!others.device || others.device == device);
        for (int axis = 0; holds && axis < others.rank; axis++) {
            holds = others.extents[axis] == DLB_ANY || others.extents[axis] == extents[axis];
        }
        return holds;
    }
};

template <class T, class... Terms>
constexpr terms collect() {
    terms all;
    (all.add(Terms{}), ...);
    if constexpr (!std::is_void_v<T>) {
        /* A vector type may need more than its lanes do, and a complex one more than its parts. */
        constexpr DLDataType dtype = dtype_of<T>::value;
        constexpr std::size_t part_bits = dtype.code == kDLComplex ? dtype.bits / 2 : dtype.bits;
        if (8 * alignof(T) > part_bits) all.add(aligned<alignof(T)>{});
    }
    return all;
}

template <class T, class... Terms>
inline constexpr terms terms_of = collect<std::remove_const_t<T>, Terms...>();

/* Whether a tensor or a view of the first type is always one of the second. */
template <class From, class To>
inline constexpr bool promises = false;
template <template <class...> class Class, class U, class... Others, class T, class... Terms>
inline constexpr bool promises<Class<U, Others...>, Class<T, Terms...>> =
    std::is_convertible_v<U *, T *> && terms_of<U, Others...>.imply(terms_of<T, Terms...>);

template <class T, class... Terms>
constexpr dlb_contract make_contract() {
    constexpr const terms &all = terms_of<T, Terms...>;
    static_assert(all.agree, "the terms of this dlb::tensor contradict each other");
    static_assert(
        all.order != DLB_ORDER_CHANNELS_LAST || all.rank < 0 || (all.rank >= 3 && all.rank <= 5),
        "channels_last needs 3 to 5 dimensions");
    dlb_contract contract{};
    contract.order = all.order;
    contract.ndim = all.rank < 0 ? 0 : all.rank;
    contract.shape = all.rank < 0 ? nullptr : all.extents;
    contract.dtype = dtype_of<std::remove_const_t<T>>::value;
    contract.device = {static_cast<DLDeviceType>(all.device), DLB_ANY};
    contract.align = all.align;
    contract.writable = !std::is_const_v<T>;
    contract.naturally_aligned = true;
    return contract;
}

template <class T, class... Terms>
inline constexpr dlb_contract contract_of = make_contract<T, Terms...>();

/* What a binder's signature shows, such as "Tensor[dtype=float32, shape=(*, 3), device='cpu']". It
 * is quoted inside `Annotated`, so that a stub that is made from it is valid Python. */
struct signature {
    char text[160 + 21 * DLB_MAX_NDIM] = {};
    std::size_t length = 0;

    constexpr void add(const char *part) {
        while (*part) text[length++] = *part++;
    }
    constexpr void add_number(int64_t number) {
        if (number >= 10) add_number(number / 10);
        text[length++] = static_cast<char>('0' + number % 10);
    }
};

template <class T, class... Terms>
constexpr signature make_signature() {
    constexpr const terms &all = terms_of<T, Terms...>;
    const char *orders[] = {"", ", order='C'", ", order='F'", ", order='channels_last'"};
    signature made;
    made.add("typing.Annotated[typing.Any, \"Tensor[dtype=");
    made.add(dtype_of<std::remove_const_t<T>>::name);
    if (all.rank >= 0) made.add(", shape=(");
    for (int axis = 0; axis < all.rank; axis++) {
        made.add(axis ? ", " : "");
        all.extents[axis] == DLB_ANY ? made.add("*") : made.add_number(all.extents[axis]);
    }
    if (all.rank >= 0) made.add(")");
    made.add(orders[all.order]);
    made.add(all.device == kDLCUDA ? ", device='cuda'" : all.device ? ", device='cpu'" : "");
    made.add(std::is_const_v<T> ? "]\"]" : ", writable=True]\"]");
    return made;
}

template <class T, class... Terms>
inline constexpr signature signature_of = make_signature<T, Terms...>();

}  // namespace detail
}  // namespace dlb

#endif
