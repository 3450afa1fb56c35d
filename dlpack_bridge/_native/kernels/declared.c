/* The overloads of one kernel that dlb::def has declared. _convert/declared.py has the subclass,
 * which checks that they all have the same parameters. */
#include "kernels.h"

static const char OVERLOAD_NAME[] = "dlpack_bridge.overload";

/* The fields of `Parameter` in declared.py. */
static PyObject *describe_parameter(const dlb_parameter_ *parameter) {
    const dlb_contract *contract = parameter->contract;
    PyObject *reqs = contract ? (PyObject *)requirements_of_contract(contract, contract->writable)
                              : Py_NewRef(Py_None);
    return Py_BuildValue("(ssNN)", parameter->name, parameter->annotation,
                         PyBool_FromLong(parameter->is_optional), reqs);
}

int define_overload(PyObject *module, const dlb_overload_ *overload) {
    PyObject *parameters = PyTuple_New(overload->count);
    for (int32_t at = 0; parameters && at < overload->count; at++) {
        PyObject *described = describe_parameter(&overload->parameters[at]);
        PyTuple_SET_ITEM(parameters, at, described);
        if (!described) Py_CLEAR(parameters);
    }
    if (!parameters) return -1;
    PyObject *none = call_hook(HOOK_DECLARE, "(OssNN)", module, overload->name, overload->doc,
                               PyCapsule_New((void *)overload, OVERLOAD_NAME, NULL), parameters);
    Py_XDECREF(none);
    return none ? 0 : -1;
}

static PyObject *kernel_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    Py_ssize_t count = PyTuple_GET_SIZE(args);
    if (!count) return PyErr_Format(PyExc_TypeError, "a kernel needs an overload");
    Kernel *kernel = (Kernel *)type->tp_alloc(type, count);
    for (Py_ssize_t at = 0; kernel && at < count; at++) {
        kernel->overloads[at] = PyCapsule_GetPointer(PyTuple_GET_ITEM(args, at), OVERLOAD_NAME);
        if (!kernel->overloads[at]) Py_CLEAR(kernel);
    }
    return (PyObject *)kernel;
}

static const dlb_overload_ *overload_at(PyObject *self, Py_ssize_t index) {
    if (index >= 0 && index < Py_SIZE(self)) return ((Kernel *)self)->overloads[index];
    PyErr_Format(PyExc_IndexError, "the kernel has no overload %zd", index);
    return NULL;
}

/* encode(index, at, scalar): the word for an argument of that overload. A text gives its length. */
static PyObject *encode(PyObject *self, PyObject *args) {
    Py_ssize_t index, at;
    PyObject *given;
    dlb_value_ value = {0};
    if (!PyArg_ParseTuple(args, "nnO", &index, &at, &given)) return NULL;
    const dlb_overload_ *overload = overload_at(self, index);
    if (!overload) return NULL;
    if (at < 0 || at >= overload->count) return PyErr_Format(PyExc_IndexError, "no such parameter");
    if (parse_scalar(&overload->parameters[at], given, &value) < 0) return NULL;
    if (overload->parameters[at].kind == DLB_FLOAT_) memcpy(&value.integer, &value.real, 8);
    return PyLong_FromLongLong(value.integer);
}

/* register_for_xla(index, id): False if another overload has that id. */
static PyObject *register_one(PyObject *self, PyObject *args) {
    Py_ssize_t index;
    long long id;
    if (!PyArg_ParseTuple(args, "nL", &index, &id)) return NULL;
    const dlb_overload_ *overload = overload_at(self, index);
    int is_own = overload ? register_for_xla((uint64_t)id, overload) : -1;
    return is_own < 0 ? NULL : PyBool_FromLong(is_own);
}

static PyMethodDef methods[] = {
    {"encode", encode, METH_VARARGS, NULL},
    {"register_for_xla", register_one, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject KernelType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Kernel",
    .tp_basicsize = sizeof(Kernel),
    .tp_itemsize = sizeof(dlb_overload_ *),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = kernel_new,
    .tp_call = call_kernel,
    .tp_methods = methods,
};
