// nanobind as a DLPack library: an argument imports, and a result exports.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <vector>

namespace nb = nanobind;
using Argument = nb::ndarray<nb::ro, nb::device::cpu>;

// Returned as it is, the argument would come back as the very object that was passed.
static nb::ndarray<nb::array_api, nb::ro> take(Argument x) {
    nb::capsule owner(new Argument(x), [](void *held) noexcept { delete (Argument *)held; });
    std::vector<size_t> shape(x.shape_ptr(), x.shape_ptr() + x.ndim());
    return {x.data(), x.ndim(), shape.data(), owner, x.stride_ptr(), x.dtype(), x.device_type()};
}

NB_MODULE(with_nanobind, module) {
    module.def("take", take, nb::arg().noconvert());
}
