/* Building dispatch entries, and asking their guards. */
#include "importer.h"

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

/* An attribute of `owner`, borrowed from the entry. None after an error, which callers check for
 * once they have read all their fields. */
static PyObject *field(DispatchEntry *entry, PyObject *owner, const char *name) {
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttrString(owner, name);
    bool is_held = value && PyList_Append(entry->record.held, value) == 0;
    Py_XDECREF(value);
    return is_held ? value : Py_None;
}

static PyObject *optional_field(DispatchEntry *entry, PyObject *owner, const char *name) {
    PyObject *value = field(entry, owner, name);
    return value == Py_None ? NULL : value;
}

static int flag_field(DispatchEntry *entry, PyObject *owner, const char *name) {
    return PyObject_IsTrue(field(entry, owner, name)) > 0;
}

static uint64_t number_field(DispatchEntry *entry, PyObject *owner, const char *name) {
    PyObject *value = optional_field(entry, owner, name);
    return value ? PyLong_AsUnsignedLongLong(value) : 0;
}

static int add_guard(DispatchEntry *entry, int at, PyObject *declared) {
    Guard *guard = &entry->guards[at];
    convert_getter(field(entry, declared, "test"), &guard->test);
    guard->remedy = field(entry, declared, "remedy");
    guard->negate = flag_field(entry, declared, "negate");
    guard->copies = flag_field(entry, declared, "copies");
    guard->detach = field(entry, declared, "_detach");
    guard->state = (int)number_field(entry, declared, "_state");
    guard->below_address = number_field(entry, declared, "_below_address");
    PyObject *moment = field(entry, declared, "when"), *dtypes = field(entry, declared, "dtypes");
    const char *when = PyErr_Occurred() ? NULL : PyUnicode_AsUTF8(moment);
    uint8_t applies[DTYPE_SLOTS] = {0};
    if (!when || (!strcmp(when, "after") && add_for_dtypes(dtypes, 1, applies) < 0)) return -1;

    GuardSet bit = (GuardSet)1 << at;
    entry->all |= bit;
    if (!strcmp(when, "before")) entry->before |= bit;
    for (int slot = 0; slot < DTYPE_SLOTS; slot++) {
        if (applies[slot]) entry->after[slot] |= bit;
    }
    for (int states = 0; states <= STATE_ALL; states++) {
        if (states & guard->state) entry->about[states] |= bit;
    }
    return 0;
}

static bool is_look_up(const StateCheck *check) {
    return PyDict_CheckExact(check->question) && PyTuple_GET_SIZE(check->arguments) == 1;
}

static int add_state_check(DispatchEntry *entry, int at, PyObject *fields) {
    StateCheck *check = &entry->state_checks[at];
    entry->state_check_count++;
    bool is_parsed = PyArg_Parse(fields, "(OOO!)", &check->question, &check->usual, &PyTuple_Type,
                                 &check->arguments);
    if (is_parsed && is_look_up(check)) {
        PyObject *key, *wanted = PyTuple_GET_ITEM(check->arguments, 0);
        Py_BEGIN_CRITICAL_SECTION(check->question);
        for (Py_ssize_t next = 0;
             PyDict_Next(check->question, &next, &key, NULL) && key != wanted;) {
            check->position = next;
        }
        Py_END_CRITICAL_SECTION();
    }
    return is_parsed ? 0 : -1;
}

static int add_each(DispatchEntry *entry, PyObject *tuple, int limit,
                    int (*add)(DispatchEntry *, int, PyObject *)) {
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) > limit) {
        PyErr_Format(PyExc_ValueError, "expected a tuple of at most %d, found %R", limit, tuple);
        return -1;
    }
    for (int at = 0; at < PyTuple_GET_SIZE(tuple); at++) {
        if (add(entry, at, PyTuple_GET_ITEM(tuple, at)) < 0) return -1;
    }
    return 0;
}

static int read_source(DispatchEntry *entry, PyObject *source) {
    PyObject *reader = field(entry, source, "reader");
    entry->read = optional_field(entry, reader, "read");
    entry->copy_at_once = optional_field(entry, reader, "copy_at_once");
    entry->unwrap = optional_field(entry, source, "unwrap");
    entry->is_read_in_c = flag_field(entry, source, "is_read_in_c");
    entry->table = table_in(field(entry, source, "table"));
    entry->export = optional_field(entry, source, "export");
    entry->exports_eagerly = flag_field(entry, source, "exports_eagerly");
    entry->version = flag_field(entry, source, "takes_version") ? VERSION_UNTRIED : VERSION_NEVER;
    entry->export_may_copy = flag_field(entry, source, "export_may_copy");
    entry->export_holds_memory = flag_field(entry, source, "export_holds_memory");
    entry->is_plain_type = flag_field(entry, source, "is_plain_type");
    entry->is_proxy = flag_field(entry, source, "is_proxy");
    if (flag_field(entry, source, "read_only")) entry->flags = TENSOR_READ_ONLY;
    if (flag_field(entry, source, "immutable")) entry->flags = TENSOR_READ_ONLY | TENSOR_IMMUTABLE;
    convert_getter(field(entry, source, "will_write"), &entry->will_write);
    entry->rebinds = flag_field(entry, source, "rebind");
    convert_getter(field(entry, source, "is_usual"), &entry->is_usual);
    PyObject *storage = field(entry, source, "storage");
    convert_getter(field(entry, storage, "owner"), &entry->storage);
    entry->storage_address = optional_field(entry, storage, "address");
    entry->may_export_elsewhere = flag_field(entry, storage, "may_export_elsewhere");
    PyObject *operations = field(entry, source, "operations");
    convert_getter(field(entry, operations, "has_state"), &entry->has_state);
    PyObject *checks = field(entry, field(entry, source, "tracing"), "state_checks");
    return PyErr_Occurred() ? -1 : add_each(entry, checks, STATE_CHECK_LIMIT, add_state_check);
}

static PyObject *entry_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"adapter",       "source",          "guards",     "streams",
                               "like",          "is_ndarray",      "has_dlpack", "is_target",
                               "unwrap_copies", "adds_bool_bytes", NULL};
    DispatchEntry *entry = new_record(type, args, kwargs);
    if (!entry) return NULL;
    Py_SETREF(entry->record.held, PySequence_List(entry->record.held)); /* `field` adds to it */
    PyObject *guards;
    if (!entry->record.held ||
        !PyArg_ParseTupleAndKeywords(
            args, kwargs, "OOOOO&ppppp", keywords, &entry->adapter, &entry->source, &guards,
            &entry->streams, convert_optional, &entry->like, &entry->is_ndarray, &entry->has_dlpack,
            &entry->is_target, &entry->unwrap_copies, &entry->adds_bool_bytes) ||
        read_source(entry, entry->source) < 0 ||
        add_each(entry, guards, GUARD_LIMIT, add_guard) < 0) {
        Py_CLEAR(entry);
    }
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
    } else if (PyCFunction_CheckExact(optional) && PyCFunction_GET_FLAGS(optional) == METH_O) {
        question->function = PyCFunction_GET_FUNCTION(optional);
        question->closure = PyCFunction_GET_SELF(optional);
    }
    if (question->get || question->method) question->owner = PyDescr_TYPE(optional);
    return 1;
}

PyObject *ask(const Getter *question, PyObject *source) {
    if (question->function) return question->function(question->closure, source);
    if (question->owner && is_instance(source, question->owner)) {
        return question->get ? question->get(source, question->closure)
                             : question->method(source, NULL);
    }
    PyTypeObject *type = Py_TYPE(question->object);
    if (!type->tp_call && type->tp_descr_get) { /* a property */
        return type->tp_descr_get(question->object, source, (PyObject *)Py_TYPE(source));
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

/* It runs on every import, so a function that is written in C is called directly. */
static PyObject *answer_to(const StateCheck *check) {
    PyObject *question = check->question, **arguments = PySequence_Fast_ITEMS(check->arguments);
    Py_ssize_t count = PyTuple_GET_SIZE(check->arguments);
    if (is_look_up(check)) {
        PyObject *value;
#ifndef Py_GIL_DISABLED
        /* A module's variable stays in its place, and is found there sooner than by its hash. */
        PyObject *key;
        Py_ssize_t position = check->position;
        if (PyDict_Next(question, &position, &key, &value) && key == arguments[0])
            return Py_NewRef(value);
#endif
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
    if (!entry->will_write.object) return 0;
    PyObject *told = ask(&entry->will_write, source);
    Py_XDECREF(told);
    return told ? 0 : -1;
}

int find_objection(const DispatchEntry *entry, GuardSet set, PyObject *source, const Tensor *tensor,
                   const Guard **objector) {
    *objector = NULL;
    for (const Guard *guard = entry->guards; set; guard++, set >>= 1) {
        if (!(set & 1)) continue;
        if (guard->below_address && tensor &&
            (uintptr_t)tensor->view.data >= guard->below_address) {
            continue;
        }
        int truth = affirms(&guard->test, source);
        if (truth < 0) return -1;
        if (truth != guard->negate) {
            *objector = guard;
            return 1;
        }
    }
    return 0;
}
