/* Calls from C into Python, all through the module _hooks, which is loaded on first use. */
#include "conversion/conversion.h"

#define HOOK_NAME(hook, name) #name,
static const char *const hook_names[HOOK_COUNT] = {HOOKS(HOOK_NAME)};
/* They live as long as the process. The second of each pair is hidden from torch.compile. */
static _Atomic(PyObject *) resolved[HOOK_COUNT][2];

static PyObject *resolve(Hook hook, int hidden) {
    PyObject *found = atomic_load(&resolved[hook][hidden]);
    if (found) return found;
    /* The package loads its own attributes in a way that is safe against a fork. */
    found = PyImport_ImportModule("dlpack_bridge");
    if (found) Py_SETREF(found, PyObject_GetAttrString(found, "_hooks"));
    if (found) Py_SETREF(found, PyObject_CallMethod(found, "find", "si", hook_names[hook], hidden));
    if (found) atomic_store(&resolved[hook][hidden], found);
    return found;
}

PyObject *find_hook(Hook hook) {
    return resolve(hook, false);
}

bool frames_are_watched(void) {
    _PyFrameEvalFunction evaluator = _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get());
    return evaluator != _PyEval_EvalFrameDefault;
}

PyObject *find_function(Hook hook) {
    return resolve(hook, frames_are_watched());
}

PyObject *call_hook(Hook hook, const char *tuple_format, ...) {
    va_list values;
    va_start(values, tuple_format);
    PyObject *args = Py_VaBuildValue(tuple_format, values);
    va_end(values);
    if (!args) return NULL;
    PyObject *function = find_function(hook);
    PyObject *result = function ? PyObject_CallObject(function, args) : NULL;
    Py_DECREF(args);
    return result;
}

void *expect_type(PyObject *object, PyTypeObject *type) {
    if (!object || PyObject_TypeCheck(object, type)) return object;
    PyErr_Format(PyExc_TypeError, "expected a %s, found %s", type->tp_name,
                 Py_TYPE(object)->tp_name);
    Py_DECREF(object);
    return NULL;
}

PyObject *take_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

void restore_exception(PyObject *stolen) {
    PyErr_Restore(Py_NewRef(Py_TYPE(stolen)), stolen, PyException_GetTraceback(stolen));
}

/* Python cannot raise the same error again without making a cycle through its traceback. */
static void *stands_unless_replaced(PyObject *stolen_failure, PyObject *stolen_answer) {
    stolen_answer ? restore_exception(stolen_failure) : Py_DECREF(stolen_failure);
    Py_XDECREF(stolen_answer);
    return NULL;
}

void *explain_failure(Hook hook, void *first, void *second) {
    PyObject *failure = take_exception();
    return stands_unless_replaced(failure, call_hook(hook, "(OOO)", first, second, failure));
}

int tell_of_failure(PyObject *owner, const char *method, const char *tuple_format, ...) {
    if (!failed_ordinarily()) return -1;
    PyObject *failure = take_exception();
    va_list values;
    va_start(values, tuple_format);
    PyObject *rest = Py_VaBuildValue(tuple_format, values);
    va_end(values);
    PyObject *first = rest ? PyTuple_Pack(1, failure) : NULL;
    PyObject *args = first ? PySequence_Concat(first, rest) : NULL;
    Py_XDECREF(first);
    Py_XDECREF(rest);
    stands_unless_replaced(failure, args ? PyObject_CallMethod(owner, method, "N", args) : NULL);
    return -1;
}

void *raise_error(Hook error, const char *format, ...) {
    PyObject *type = find_hook(error);
    if (!type) return NULL;
    va_list values;
    va_start(values, format);
    PyErr_FormatV(type, format, values);
    va_end(values);
    return NULL;
}

Hook error_for(dlb_status status) {
    static const Hook errors[] = {
        [DLB_INVALID_TENSOR] = HOOK_INVALID_TENSOR_ERROR,
        [DLB_WRONG_LAYOUT] = HOOK_LAYOUT_ERROR,
        [DLB_WRONG_DTYPE] = HOOK_DTYPE_ERROR,
        [DLB_WRONG_DEVICE] = HOOK_DEVICE_ERROR,
        [DLB_READ_ONLY] = HOOK_READ_ONLY_ERROR,
    };
    return errors[status];
}

void *raise_status(dlb_status status, const dlb_error *error) {
    const char *format = status == DLB_INVALID_TENSOR ? "invalid tensor: %s" : "%s";
    return raise_error(error_for(status), format, error->message);
}
