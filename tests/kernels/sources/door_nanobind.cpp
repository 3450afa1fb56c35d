#include <dlpack_bridge/nanobind.hpp>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "declared.hpp"
#include "door.hpp"
#include "named.hpp"

NB_MODULE(door_nanobind, m) {
    define_kernels<nanobind::call_guard<nanobind::gil_scoped_release>, nanobind::arg>(m);
    define_named<nanobind::object, nanobind::arg, nanobind::kw_only>(
        m, nanobind::class_<Holder>(m, "Holder").def(nanobind::init<>()));
    nanobind::module_ inner = m.def_submodule("declared");
    declared::define(inner);
    dlb::def(inner, "refuse", [](In) { throw nanobind::key_error("of the binder"); }, "x");
    m.def("declare_again",
          [inner = inner.ptr()](const char *name) { dlb::def(inner, name, [](In) {}, "x"); });
}
