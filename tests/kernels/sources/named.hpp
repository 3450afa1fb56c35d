// Functions that name their parameters and check nothing. Each returns the argument that it got.
#pragma once

#include <string>

struct Holder {};

template <class Object, class Arg, class KeywordOnly, class Module, class Class>
void define_named(Module &m, Class holder) {
    m.def(
        "second", [](Object, Object x, std::string) { return x; }, Arg("first"), Arg("x"),
        KeywordOnly(), Arg("note") = "a, (b");
    m.def("overloaded", [](Object x) { return x; }, Arg("x"));
    m.def("overloaded", [](float, Object x) { return x; }, Arg("scale"), Arg("x"));
    m.def("ambiguous", [](float, Object x) { return x; }, Arg("scale"), Arg("x"));
    m.def("ambiguous", [](Object x, float) { return x; }, Arg("x"), Arg("scale"));
    m.def("unnamed", [](Object, Object x) { return x; });
    holder.def("method", [](Holder &, Object, Object x) { return x; }, Arg("first"), Arg("x"));
}
