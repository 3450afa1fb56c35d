/* Building dispatch entries, and asking their guards. */
#include "../conversion/conversion.h"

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

static int add_guard(DispatchEntry *entry, int at, PyObject *fields) {
    Guard *guard = &entry->guards[at];
    uint8_t bit = (uint8_t)(1 << at);
    PyObject *dtypes;
    int when;
    unsigned long long below_address;
    if (!PyArg_ParseTuple(fields, "O&OipOKiO&", convert_getter, &guard->test, &guard->remedy, &when,
                          &guard->unless, &dtypes, &below_address, &guard->state, convert_optional,
                          &guard->detach)) {
        return -1;
    }
    guard->below_address = below_address;
    entry->all |= bit;
    for (int left = 0; left <= STATE_ALL; left++) {
        if (left & guard->state) entry->about[left] |= bit;
    }
    if (when == ASK_BEFORE) entry->before |= bit;
    return when == ASK_AFTER ? add_for_dtypes(dtypes, bit, entry->after) : 0;
}

static int add_state_checks(DispatchEntry *entry, PyObject *state_checks) {
    if (PyTuple_GET_SIZE(state_checks) > STATE_CHECK_LIMIT) {
        PyErr_Format(PyExc_ValueError, "a source has at most %d state checks", STATE_CHECK_LIMIT);
        return -1;
    }
    for (; entry->state_check_count < PyTuple_GET_SIZE(state_checks); entry->state_check_count++) {
        StateCheck *check = &entry->state_checks[entry->state_check_count];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(state_checks, entry->state_check_count), "OOO!",
                              &check->question, &check->usual, &PyTuple_Type, &check->arguments)) {
            return -1;
        }
    }
    return 0;
}

static int parse_entry(DispatchEntry *entry, PyObject *args, PyObject *kwargs) {
    // clang-format off
    static char *keywords[] = {
        "adapter", "source", "streams", "guards", "state_checks", "table", "export", "unwrap", "storage",
        "storage_address", "has_state", "will_write", "like", "is_usual", "flags", "is_ndarray",
        "has_dlpack", "lends_buffer", "exports_eagerly", "takes_version", "takes_copy", "is_proxy",
        "is_target", "rebinds", "unwrap_copies", "adds_bool_bytes", "may_export_elsewhere",
        "export_holds_memory", NULL};
    // clang-format on
    PyObject *guards, *state_checks, *table;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "OOOO!O!OO&O&O&O&O&O&O&O&Ippppppppppppp", keywords, &entry->adapter,
            &entry->source, &entry->streams, &PyTuple_Type, &guards, &PyTuple_Type, &state_checks,
            &table, convert_optional, &entry->export, convert_optional, &entry->unwrap,
            convert_getter, &entry->storage, convert_optional, &entry->storage_address,
            convert_getter, &entry->has_state, convert_optional, &entry->will_write,
            convert_optional, &entry->like, convert_getter, &entry->is_usual, &entry->flags,
            &entry->is_ndarray, &entry->has_dlpack, &entry->lends_buffer, &entry->exports_eagerly,
            &entry->takes_version, &entry->takes_copy, &entry->is_proxy, &entry->is_target,
            &entry->rebinds, &entry->unwrap_copies, &entry->adds_bool_bytes,
            &entry->may_export_elsewhere, &entry->export_holds_memory) ||
        add_state_checks(entry, state_checks) < 0) {
        return -1;
    }
    entry->table = table_in(table);
    if (PyTuple_GET_SIZE(guards) > GUARD_LIMIT) {
        PyErr_Format(PyExc_ValueError, "a source has at most %d guards", GUARD_LIMIT);
        return -1;
    }
    for (int at = 0; at < PyTuple_GET_SIZE(guards); at++) {
        if (add_guard(entry, at, PyTuple_GET_ITEM(guards, at)) < 0) return -1;
    }
    return 0;
}

static PyObject *entry_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    DispatchEntry *entry = new_record(type, args, kwargs);
    if (entry && parse_entry(entry, args, kwargs) < 0) Py_CLEAR(entry);
    return (PyObject *)entry;
}

static PyMemberDef members[] = {
    {"adapter", T_OBJECT_EX, offsetof(DispatchEntry, adapter), READONLY, NULL},
    {"source", T_OBJECT_EX, offsetof(DispatchEntry, source), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject DispatchEntryType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.DispatchEntry",
    .tp_basicsize = sizeof(DispatchEntry),
    .tp_flags = RECORD_FLAGS,
    .tp_new = entry_new,
    .tp_dealloc = dealloc_record,
    .tp_traverse = traverse_record,
    .tp_members = members,
};

/* A framework's tensor type is most often a Python class on a base that is written in C. */
static bool is_instance(PyObject *object, PyTypeObject *type) {
    return Py_TYPE(object)->tp_base == type || PyObject_TypeCheck(object, type);
}

int convert_getter(PyObject *optional, void *out) {
    Getter *question = out;
    *question = (Getter){.object = optional == Py_None ? NULL : optional};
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

PyObject *ask(const Getter *question, PyObject *source) {
    if (question->owner && is_instance(source, question->owner)) {
        return question->get ? question->get(source, question->closure)
                             : question->method(source, NULL);
    }
    if (Py_IS_TYPE(question->object, &PyGetSetDescr_Type)) {
        return PyGetSetDescr_Type.tp_descr_get(question->object, source, NULL);
    }
    return PyObject_Vectorcall(question->object, &source, 1, NULL);
}

int affirms(const Getter *question, PyObject *source) {
    PyObject *answer = ask(question, source);
    if (!answer) return -1;
    int truth = answer == Py_False ? 0 : answer == Py_True ? 1 : PyObject_IsTrue(answer);
    Py_DECREF(answer);
    return truth;
}

typedef PyObject *(*FastCall)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);

static PyObject *answer_to(const StateCheck *check) {
    PyObject *question = check->question, **arguments = PySequence_Fast_ITEMS(check->arguments);
    Py_ssize_t count = PyTuple_GET_SIZE(check->arguments);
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

int may_be_tracing(const DispatchEntry *entry) {
    for (const StateCheck *check = entry->state_checks;
         check < entry->state_checks + entry->state_check_count; check++) {
        PyObject *answer = answer_to(check);
        if (!answer) return -1;
        Py_DECREF(answer);
        if (answer != check->usual) return 1;
    }
    return 0;
}

int tell_of_write(const DispatchEntry *entry, PyObject *source) {
    if (!entry->will_write) return 0;
    PyObject *sources = PyTuple_Pack(1, source);
    PyObject *told = sources ? PyObject_CallOneArg(entry->will_write, sources) : NULL;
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

int find_objection(const DispatchEntry *entry, unsigned set, PyObject *source, const Tensor *tensor,
                   const Guard **objector) {
    *objector = NULL;
    for (const Guard *guard = entry->guards; set; guard++, set >>= 1) {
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
