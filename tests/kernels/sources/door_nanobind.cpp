#include <dlpack_bridge/nanobind.hpp>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "door.hpp"
#include "named.hpp"

NB_MODULE(door_nanobind, m) {
    define_kernels<nanobind::call_guard<nanobind::gil_scoped_release>>(m);
    define_named<nanobind::object, nanobind::arg, nanobind::kw_only>(
        m, nanobind::class_<Holder>(m, "Holder").def(nanobind::init<>()));
}
