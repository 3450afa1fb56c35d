#include <dlpack_bridge/pybind11.hpp>
#include <pybind11/stl.h>

#include "declared.hpp"
#include "door.hpp"
#include "named.hpp"

PYBIND11_MODULE(door_pybind11, m) {
    define_kernels<pybind11::call_guard<pybind11::gil_scoped_release>, pybind11::arg>(m);
    define_named<pybind11::object, pybind11::arg, pybind11::kw_only>(
        m, pybind11::class_<Holder>(m, "Holder").def(pybind11::init<>()));
    pybind11::module_ inner = m.def_submodule("declared");
    declared::define(inner);
    dlb::def(inner, "refuse", [](In) { throw pybind11::key_error("of the binder"); }, "x");
    m.def("declare_again",
          [inner = inner.ptr()](const char *name) { dlb::def(inner, name, [](In) {}, "x"); });
}
