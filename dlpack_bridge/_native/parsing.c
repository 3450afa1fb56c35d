/* Python arguments to C values. */
#include "core.h"

PyObject *names[NAME_COUNT];
static PyObject *fields_name;

int init_names(void) {
#define NAME_TEXT(name) #name,
    static const char *const texts[NAME_COUNT] = {NAMES(NAME_TEXT)};
    for (int name = 0; name < NAME_COUNT; name++) {
        if (!(names[name] = PyUnicode_InternFromString(texts[name]))) return -1;
    }
    return (fields_name = PyUnicode_InternFromString("_fields")) ? 0 : -1;
}

int reject_positional(const char *function, Py_ssize_t nargs, Py_ssize_t least, Py_ssize_t most) {
    Py_ssize_t bound = nargs < least ? least : most;
    const char *kind = least == most ? "" : nargs < least ? "at least " : "at most ";
    PyErr_Format(PyExc_TypeError, "%s() takes %s%zd positional argument%s, but %zd were given",
                 function, kind, bound, bound == 1 ? "" : "s", nargs);
    return -1;
}

static int find_keyword(const Signature *signature, PyObject *keyword) {
    for (int at = 0; at < signature->count; at++) {
        if (keyword == names[signature->parameters[at]]) return at;
    }
    for (int at = 0; at < signature->count; at++) {
        if (PyUnicode_Compare(keyword, names[signature->parameters[at]]) == 0) return at;
    }
    return -1;
}

static int reject_argument(const Signature *signature, const char *fault, PyObject *name) {
    PyErr_Format(PyExc_TypeError, "%s() %s %R", signature->function, fault, name);
    return -1;
}

int parse_arguments(const Signature *signature, PyObject *const *args, Py_ssize_t nargs,
                    PyObject *kwnames, PyObject **values) {
    if (check_positional(signature->function, nargs, 0, signature->required) < 0) return -1;
    for (Py_ssize_t at = 0; at < nargs; at++) values[at] = args[at];
    for (Py_ssize_t given = 0; kwnames && given < PyTuple_GET_SIZE(kwnames); given++) {
        PyObject *name = PyTuple_GET_ITEM(kwnames, given);
        int at = find_keyword(signature, name);
        if (at < 0) return reject_argument(signature, "got an unexpected keyword argument", name);
        if (at < nargs) return reject_argument(signature, "got multiple values for argument", name);
        values[at] = args[nargs + given];
    }
    for (int at = 0; at < signature->required; at++) {
        PyObject *name = names[signature->parameters[at]];
        if (!values[at]) return reject_argument(signature, "is missing the argument", name);
    }
    return 0;
}

PyObject *hold_arguments(PyObject *args, PyObject *kwargs) {
    if (PyTuple_GET_SIZE(args) || !kwargs) return PyErr_Format(PyExc_TypeError, "use keywords");
    PyObject *values = PyDict_Values(kwargs);
    if (values) Py_SETREF(values, PyList_AsTuple(values));
    return values;
}

int parse_unsigned(PyObject *number, const char *field, uint64_t limit, uint64_t *value) {
    PyObject *index = PyNumber_Index(number);
    if (!index) return -1;
    *value = PyLong_AsUnsignedLongLong(index);
    Py_DECREF(index);
    if (!PyErr_Occurred() && *value <= limit) return 0;
    PyErr_Clear();
    raise_error(HOOK_INVALID_TENSOR_ERROR, "%s is %R, outside the address space", field, number);
    return -1;
}

static int parse_tuple_of_dims(PyObject *tuple, const char *field, Dims *dims) {
    Py_ssize_t count = PyTuple_GET_SIZE(tuple);
    if (count > DLB_MAX_NDIM) {
        raise_error(HOOK_INVALID_TENSOR_ERROR, "%s has %zd entries; ndim can be at most %d", field,
                    count, DLB_MAX_NDIM);
        return -1;
    }
    dims->count = (int32_t)count;
    for (Py_ssize_t at = 0; at < count; at++) {
        int overflow;
        PyObject *item = PyTuple_GET_ITEM(tuple, at);
        if (!PyLong_CheckExact(item) && !PyIndex_Check(item)) {
            PyErr_Format(PyExc_TypeError, "%s[%zd] must be an integer, not %R", field, at, item);
            return -1;
        }
        dims->values[at] = PyLong_AsLongLongAndOverflow(item, &overflow);
        if (overflow) {
            raise_error(HOOK_INVALID_TENSOR_ERROR, "%s[%zd] is %R, which overflows 64 bits", field,
                        at, item);
        }
        if (dims->values[at] == -1 && PyErr_Occurred()) return -1;
    }
    return 0;
}

int parse_dims(PyObject *sequence, const char *field, Dims *dims) {
    if (PyTuple_CheckExact(sequence)) return parse_tuple_of_dims(sequence, field, dims);
    if (!PySequence_Check(sequence)) {
        PyErr_Format(PyExc_TypeError, "%s must be a sequence of integers, not %R", field, sequence);
        return -1;
    }
    PyObject *tuple = PySequence_Tuple(sequence);
    if (!tuple) return -1;
    int result = parse_tuple_of_dims(tuple, field, dims);
    Py_DECREF(tuple);
    return result;
}

int parse_dim_order(PyObject *sequence, int32_t ndim, int32_t *dim_order) {
    Dims axes;
    uint64_t seen = 0;
    if (parse_dims(sequence, "dim order", &axes) < 0) return -1;
    bool valid = axes.count == ndim;
    for (int32_t at = 0; valid && at < ndim; at++) {
        int64_t axis = axes.values[at];
        valid = axis >= 0 && axis < ndim && !(seen >> axis & 1);
        seen |= (uint64_t)1 << (axis & 63);
        dim_order[at] = (int32_t)axis;
    }
    if (valid) return 0;
    PyErr_Format(PyExc_ValueError, "dim order %R is not a permutation of %d axes", sequence, ndim);
    return -1;
}

int convert_element_type(PyObject *dtype, void *element_type) {
    ElementType *out = element_type;
    int padded = 0;
    PyObject *fields = PyObject_GetAttr(dtype, fields_name);
    if (!fields) return 0;
    int parsed = PyArg_ParseTuple(fields, "bbHp", &out->dtype.code, &out->dtype.bits,
                                  &out->dtype.lanes, &padded);
    Py_DECREF(fields);
    out->padded = padded;
    if (parsed && !dlb_dtype_is_valid(out->dtype)) {
        raise_error(HOOK_DTYPE_ERROR, "%R is no DLPack dtype", dtype);
        return 0;
    }
    return parsed;
}

int convert_device(PyObject *pair, void *device) {
    int type, id;
    if (!PyArg_Parse(pair, "(ii)", &type, &id)) return 0;
    *(DLDevice *)device = (DLDevice){(DLDeviceType)type, id};
    return 1;
}

PyObject *tuple_of_dims(int32_t count, const int64_t *values) {
    PyObject *tuple = PyTuple_New(count);
    for (int32_t at = 0; tuple && at < count; at++) {
        PyObject *item = PyLong_FromLongLong(values[at]);
        if (item) {
            PyTuple_SET_ITEM(tuple, at, item);
        } else {
            Py_CLEAR(tuple);
        }
    }
    return tuple;
}
