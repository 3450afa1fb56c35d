/* The parameters of a declared kernel that are no tensors. */
#include "kernels.h"

bool integer_fits(const dlb_parameter_ *parameter, int64_t value, bool is_unsigned) {
    int bits = parameter->bits - (parameter->kind == DLB_INT_);
    if (value < 0 && !is_unsigned) return parameter->kind == DLB_INT_ && !(~value >> bits);
    return bits >= 64 || !((uint64_t)value >> bits);
}

static int parse_integer(const dlb_parameter_ *parameter, PyObject *given, int64_t *value) {
    int overflow;
    *value = PyLong_AsLongLongAndOverflow(given, &overflow);
    if (overflow > 0) *value = (int64_t)PyLong_AsUnsignedLongLong(given);
    if (overflow >= 0 && !PyErr_Occurred() && integer_fits(parameter, *value, overflow)) return 0;
    PyErr_Clear();
    PyErr_Format(PyExc_ValueError, "found %R, needed an int that fits in %sint%d", given,
                 parameter->kind == DLB_UINT_ ? "u" : "", (int)parameter->bits);
    return -1;
}

int parse_scalar(const dlb_parameter_ *parameter, PyObject *given, dlb_value_ *value) {
    dlb_kind_ kind = parameter->kind;
    if (kind == DLB_FLOAT_ && (PyFloat_Check(given) || PyLong_Check(given))) {
        value->real = PyFloat_AsDouble(given);
        return value->real == -1 && PyErr_Occurred() ? -1 : 0;
    }
    if ((kind == DLB_INT_ || kind == DLB_UINT_) && PyLong_Check(given)) {
        return parse_integer(parameter, given, &value->integer);
    }
    if (kind == DLB_BOOL_ && PyBool_Check(given)) {
        value->integer = given == Py_True;
        return 0;
    }
    if (kind == DLB_TEXT_ && PyUnicode_Check(given)) {
        Py_ssize_t length = 0;
        value->text = PyUnicode_AsUTF8AndSize(given, &length);
        value->integer = length;
        return value->text ? 0 : -1;
    }
    PyErr_Format(PyExc_TypeError, "found %s, needed %s", Py_TYPE(given)->tp_name,
                 parameter->annotation);
    return -1;
}
