#include <dlpack_bridge/pybind11.hpp>
#include <pybind11/stl.h>

#include "door.hpp"

PYBIND11_MODULE(door_pybind11, m) {
    define_kernels<pybind11::call_guard<pybind11::gil_scoped_release>>(m);
}
