/* Reading a container's children, all at once, so that nothing can change them during the walk. */
#include "trees.h"

static int reserve_children(TreeDef *treedef, Py_ssize_t more) {
    return RESERVE(treedef->children, treedef->child_room, treedef->child_count + more);
}

static void put_child(TreeDef *treedef, PyObject *key, PyObject *value) {
    treedef->children[treedef->child_count++] =
        (Child){Py_XNewRef(key), Py_NewRef(value), 0, CHILD_OTHER};
}

int append_child(TreeDef *treedef, PyObject *key, PyObject *value) {
    if (reserve_children(treedef, 1) < 0) return -1;
    put_child(treedef, key, value);
    return 0;
}

int read_dict(TreeDef *treedef, PyObject *dict) {
    int result;
    PyObject *key, *value;
    Py_BEGIN_CRITICAL_SECTION(dict);
    result = reserve_children(treedef, PyDict_GET_SIZE(dict));
    for (Py_ssize_t at = 0; !result && PyDict_Next(dict, &at, &key, &value);) {
        put_child(treedef, key, value);
    }
    Py_END_CRITICAL_SECTION();
    return result;
}

/* Its order is nearly always that of the dict beneath it, whose values need no look-up. */
static int read_ordered_dict(TreeDef *treedef, PyObject *dict) {
    Py_ssize_t at = treedef->child_count;
    PyObject *key, *keys = read_dict(treedef, dict) < 0 ? NULL : PyODict_Type.tp_iter(dict);
    if (!keys) return -1;
    for (; at < treedef->child_count && (key = Py_TYPE(keys)->tp_iternext(keys)); at++) {
        Child *child = &treedef->children[at];
        if (key == child->key) {
            Py_DECREF(key);
            continue;
        }
        Py_SETREF(child->key, key);
        PyObject *value;
        if (PyDict_GetItemRef(dict, key, &value) <= 0) break;
        Py_SETREF(child->value, value);
    }
    Py_DECREF(keys);
    if (at == treedef->child_count) return 0;
    if (!PyErr_Occurred()) {
        PyErr_SetString(PyExc_RuntimeError, "the keys of an OrderedDict do not match its items");
    }
    return -1;
}

static int read_sequence(TreeDef *treedef, PyObject *sequence) {
    int result;
    Py_BEGIN_CRITICAL_SECTION(sequence);
    Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence);
    result = reserve_children(treedef, count);
    for (Py_ssize_t at = 0; !result && at < count; at++) {
        put_child(treedef, NULL, PySequence_Fast_GET_ITEM(sequence, at));
    }
    Py_END_CRITICAL_SECTION();
    return result;
}

/* `fields` is a tuple of names, or a list that nobody else has. One that is unset is no child. */
static int read_fields(TreeDef *treedef, PyObject *fields, PyObject *record) {
    if (reserve_children(treedef, PySequence_Fast_GET_SIZE(fields)) < 0) return -1;
    for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(fields); at++) {
        PyObject *value, *name = PySequence_Fast_GET_ITEM(fields, at);
        if (PyObject_GetOptionalAttr(record, name, &value) < 0) return -1;
        if (value) put_child(treedef, name, value);
        Py_XDECREF(value);
    }
    return 0;
}

static int read_namespace(TreeDef *treedef, PyObject *record) {
    PyObject *namespace = PyObject_GenericGetDict(record, NULL);
    PyObject *fields = namespace ? PyDict_Keys(namespace) : NULL;
    int result = fields ? read_fields(treedef, fields, record) : -1;
    Py_XDECREF(fields);
    Py_XDECREF(namespace);
    return result;
}

static int read_as(TreeDef *treedef, const Kind *kind, PyObject *container) {
    switch (kind->form) {
        case FORM_DICT:
            return read_dict(treedef, container);
        case FORM_ORDERED_DICT:
            return read_ordered_dict(treedef, container);
        case FORM_FIELDS:
            return kind->fields ? read_fields(treedef, kind->fields, container)
                                : read_namespace(treedef, container);
        default:
            return read_sequence(treedef, container);
    }
}

int read_children(TreeDef *treedef, const Kind *kind, PyObject *container) {
    if (!kind->storage) return read_as(treedef, kind, container) < 0 ? -1 : 1;
    PyObject *storage;
    int result = PyObject_GetOptionalAttr(container, kind->storage, &storage);
    if (result <= 0) return result;
    result = Py_IS_TYPE(storage, kind->form == FORM_DICT ? &PyDict_Type : &PyList_Type);
    if (result && read_as(treedef, kind, storage) < 0) result = -1;
    Py_DECREF(storage);
    return result;
}
