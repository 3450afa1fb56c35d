#include "../core.h"

int add_trees(PyObject *Py_UNUSED(module)) {
    return 0;
}
