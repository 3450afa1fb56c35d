#include <dlpack_bridge/nanobind.hpp>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "door.hpp"

NB_MODULE(door_nanobind, m) {
    define_kernels<nanobind::call_guard<nanobind::gil_scoped_release>>(m);
}
