#include <dlpack_bridge/pybind11.hpp>
#include <pybind11/stl.h>

#include "door.hpp"
#include "named.hpp"

PYBIND11_MODULE(door_pybind11, m) {
    define_kernels<pybind11::call_guard<pybind11::gil_scoped_release>>(m);
    define_named<pybind11::object, pybind11::arg, pybind11::kw_only>(
        m, pybind11::class_<Holder>(m, "Holder").def(pybind11::init<>()));
}
