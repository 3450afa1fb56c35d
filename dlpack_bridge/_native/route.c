/* Building routes, and asking their guards. */
#include "exchange.h"

int add_for_dtypes(PyObject *dtypes, uint8_t bits, uint8_t sets[DTYPE_SLOTS]) {
    if (dtypes == Py_None) {
        for (int slot = 0; slot < DTYPE_SLOTS; slot++) sets[slot] |= bits;
        return 0;
    }
    PyObject *tuple = PySequence_Tuple(dtypes);
    if (!tuple) return -1;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(tuple); at++) {
        ElementType type;
        if (!convert_element_type(PyTuple_GET_ITEM(tuple, at), &type)) break;
        if (type.dtype.lanes == 1) sets[dtype_slot(type.dtype, type.padded)] |= bits;
    }
    Py_DECREF(tuple);
    return PyErr_Occurred() ? -1 : 0;
}

static int add_guard(Route *route, int at, PyObject *fields) {
    Guard *guard = &route->guards[at];
    uint8_t bit = (uint8_t)(1 << at);
    PyObject *dtypes;
    int when;
    unsigned long long below_address;
    if (!PyArg_ParseTuple(fields, "O&OipOKiO&", convert_question, &guard->test, &guard->remedy,
                          &when, &guard->unless, &dtypes, &below_address, &guard->carried,
                          convert_optional, &guard->detach)) {
        return -1;
    }
    guard->below_address = below_address;
    route->all |= bit;
    for (int left = 0; left <= CARRIED_ALL; left++) {
        if (left & guard->carried) route->about[left] |= bit;
    }
    if (when == ASK_BEFORE) route->before |= bit;
    return when == ASK_AFTER ? add_for_dtypes(dtypes, bit, route->after) : 0;
}

static int add_signs(Route *route, PyObject *signs) {
    if (PyTuple_GET_SIZE(signs) > SIGN_LIMIT) {
        PyErr_Format(PyExc_ValueError, "a route takes at most %d signs", SIGN_LIMIT);
        return -1;
    }
    for (; route->sign_count < PyTuple_GET_SIZE(signs); route->sign_count++) {
        Sign *sign = &route->signs[route->sign_count];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(signs, route->sign_count), "OOO!", &sign->question,
                              &sign->usual, &PyTuple_Type, &sign->arguments)) {
            return -1;
        }
    }
    return 0;
}

static int parse_route(Route *route, PyObject *args, PyObject *kwargs) {
    // clang-format off
    static char *keywords[] = {
        "adapter", "source", "streams", "guards", "signs", "table", "export", "unwrap", "storage",
        "storage_address", "carries", "will_write", "like", "is_usual", "flags", "is_ndarray",
        "has_dlpack", "lends_buffer", "exports_eagerly", "takes_version", "takes_copy", "is_proxy",
        "is_target", "rebinds", "unwrap_copies", "adds_bool_bytes", "may_export_elsewhere",
        "export_holds_memory", NULL};
    // clang-format on
    PyObject *guards, *signs, *table;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "OOOO!O!OO&O&O&O&O&O&O&O&Ippppppppppppp", keywords, &route->adapter,
            &route->source, &route->streams, &PyTuple_Type, &guards, &PyTuple_Type, &signs, &table,
            convert_optional, &route->export, convert_optional, &route->unwrap, convert_question,
            &route->storage, convert_optional, &route->storage_address, convert_question,
            &route->carries, convert_optional, &route->will_write, convert_optional, &route->like,
            convert_question, &route->is_usual, &route->flags, &route->is_ndarray,
            &route->has_dlpack, &route->lends_buffer, &route->exports_eagerly,
            &route->takes_version, &route->takes_copy, &route->is_proxy, &route->is_target,
            &route->rebinds, &route->unwrap_copies, &route->adds_bool_bytes,
            &route->may_export_elsewhere, &route->export_holds_memory) ||
        add_signs(route, signs) < 0) {
        return -1;
    }
    route->table = table_in(table);
    if (PyTuple_GET_SIZE(guards) > GUARD_LIMIT) {
        PyErr_Format(PyExc_ValueError, "a route takes at most %d guards", GUARD_LIMIT);
        return -1;
    }
    for (int at = 0; at < PyTuple_GET_SIZE(guards); at++) {
        if (add_guard(route, at, PyTuple_GET_ITEM(guards, at)) < 0) return -1;
    }
    return 0;
}

static PyObject *route_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Route *route = new_record(type, args, kwargs);
    if (route && parse_route(route, args, kwargs) < 0) Py_CLEAR(route);
    return (PyObject *)route;
}

static PyMemberDef members[] = {
    {"adapter", T_OBJECT_EX, offsetof(Route, adapter), READONLY, NULL},
    {"source", T_OBJECT_EX, offsetof(Route, source), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject RouteType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Route",
    .tp_basicsize = sizeof(Route),
    .tp_flags = RECORD_FLAGS,
    .tp_new = route_new,
    .tp_dealloc = dealloc_record,
    .tp_traverse = traverse_record,
    .tp_members = members,
};

/* A framework's tensor type is most often a Python class on a base that is written in C. */
static bool is_instance(PyObject *object, PyTypeObject *type) {
    return Py_TYPE(object)->tp_base == type || PyObject_TypeCheck(object, type);
}

int convert_question(PyObject *optional, void *out) {
    Question *question = out;
    *question = (Question){.object = optional == Py_None ? NULL : optional};
    if (Py_IS_TYPE(optional, &PyGetSetDescr_Type)) {
        const PyGetSetDef *attribute = ((PyGetSetDescrObject *)optional)->d_getset;
        question->get = attribute->get;
        question->closure = attribute->closure;
    } else if (Py_IS_TYPE(optional, &PyMethodDescr_Type)) {
        const PyMethodDef *method = ((PyMethodDescrObject *)optional)->d_method;
        if (method->ml_flags == METH_NOARGS) question->method = method->ml_meth;
    }
    if (question->get || question->method) question->owner = PyDescr_TYPE(optional);
    return 1;
}

PyObject *ask(const Question *question, PyObject *source) {
    if (question->owner && is_instance(source, question->owner)) {
        return question->get ? question->get(source, question->closure)
                             : question->method(source, NULL);
    }
    if (Py_IS_TYPE(question->object, &PyGetSetDescr_Type)) {
        return PyGetSetDescr_Type.tp_descr_get(question->object, source, NULL);
    }
    return PyObject_Vectorcall(question->object, &source, 1, NULL);
}

int affirms(const Question *question, PyObject *source) {
    PyObject *answer = ask(question, source);
    if (!answer) return -1;
    int truth = answer == Py_False ? 0 : answer == Py_True ? 1 : PyObject_IsTrue(answer);
    Py_DECREF(answer);
    return truth;
}

typedef PyObject *(*FastCall)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);

static PyObject *answer_to(const Sign *sign) {
    PyObject *question = sign->question, **arguments = PySequence_Fast_ITEMS(sign->arguments);
    Py_ssize_t count = PyTuple_GET_SIZE(sign->arguments);
    if (PyDict_CheckExact(question) && count == 1) {
        PyObject *value;
        int found = PyDict_GetItemRef(question, arguments[0], &value);
        return found ? value : Py_NewRef(Py_None);
    }
    if (PyCFunction_CheckExact(question) && !count) {
        PyCFunction function = PyCFunction_GET_FUNCTION(question);
        PyObject *self = PyCFunction_GET_SELF(question);
        switch (PyCFunction_GET_FLAGS(question)) {
            case METH_NOARGS:
                return function(self, NULL);
            case METH_FASTCALL | METH_KEYWORDS:
                return ((FastCall)(void (*)(void))function)(self, arguments, 0, NULL);
        }
    }
    return PyObject_Vectorcall(question, arguments, (size_t)count, NULL);
}

int shows_sign(const Route *route) {
    for (const Sign *sign = route->signs; sign < route->signs + route->sign_count; sign++) {
        PyObject *answer = answer_to(sign);
        if (!answer) return -1;
        Py_DECREF(answer);
        if (answer != sign->usual) return 1;
    }
    return 0;
}

int tell_of_write(const Route *route, PyObject *source) {
    if (!route->will_write) return 0;
    PyObject *sources = PyTuple_Pack(1, source);
    PyObject *told = sources ? PyObject_CallOneArg(route->will_write, sources) : NULL;
    Py_XDECREF(sources);
    Py_XDECREF(told);
    return told ? 0 : -1;
}

/* 1, 0, or -1 on error. */
static int objects(const Guard *guard, PyObject *source) {
    if (!guard->test.object) return 1;
    int truth = affirms(&guard->test, source);
    return truth < 0 ? -1 : truth != guard->unless;
}

int find_objection(const Route *route, unsigned set, PyObject *source, const Tensor *tensor,
                   const Guard **objector) {
    *objector = NULL;
    for (const Guard *guard = route->guards; set; guard++, set >>= 1) {
        if (!(set & 1)) continue;
        if (guard->below_address && tensor &&
            (uintptr_t)tensor->view.data >= guard->below_address) {
            continue;
        }
        int objection = objects(guard, source);
        if (objection > 0) *objector = guard;
        if (objection) return objection;
    }
    return 0;
}
