// Under the limited API, so that one build serves every Python and every set of frameworks.
#include "declared.hpp"

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "declared_kernels", nullptr, -1, nullptr, {}, {}, {}, {}};

PyMODINIT_FUNC PyInit_declared_kernels() {
    PyObject *module = PyModule_Create(&definition);
    try {
        if (module) declared::define(module);
    } catch (const dlb::error &failure) {
        failure.restore();
        Py_CLEAR(module);
    }
    return module;
}
