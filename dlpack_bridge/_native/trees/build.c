/* One new container, for a class that stores its children as its kind says.
 *
 * Only attributes that can be shared as they are get copied here. If one leads back to the old
 * container or to a child that has changed, _trees/copies.py knows what takes its place. */
#include "trees.h"

/* Each search reads all the children, so with more attributes than this Python is quicker. */
#define SEARCH_LIMIT 64

/* These return 1, or 0 if Python must make the copy, or -1 on error. */
typedef struct {
    const Rebuild *rebuild;
    const Kind *kind;
    PyObject *original, *storage; /* the second is the new one, or NULL */
    const Child *children;
    Py_ssize_t count, next_field, searches;
} Copy;

static bool is_atom(PyObject *value) {
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
           PyFloat_CheckExact(value) || PyUnicode_CheckExact(value);
}

/* What the copy has for an attribute. Borrowed, or NULL if only Python can tell. */
static PyObject *attribute_for(Copy *copy, PyObject *name, PyObject *value) {
    if (PyMethod_Check(value) && PyMethod_GET_SELF(value) == copy->original) return NULL;
    if (name == copy->kind->storage) return copy->storage;
    bool has_fields = copy->kind->form == FORM_FIELDS;
    if (has_fields && copy->next_field < copy->count) { /* they nearly always come in order */
        const Child *field = &copy->children[copy->next_field];
        if (field->key == name && field->value == value) {
            copy->next_field++;
            return new_child(copy->rebuild, field);
        }
    }
    if (is_atom(value)) return value;
    if (copy->kind->has_own_setter || ++copy->searches > SEARCH_LIMIT) return NULL;
    bool is_stale = value == copy->original;
    for (const Child *child = copy->children; child < copy->children + copy->count; child++) {
        if (child->value != value) continue;
        if (has_fields && child->key == name) return new_child(copy->rebuild, child);
        is_stale |= new_child(copy->rebuild, child) != value;
    }
    return is_stale ? NULL : value;
}

/* Nobody else has `attributes`, so they cannot change meanwhile. */
static int set_attributes(Copy *copy, PyObject *attributes, PyObject *namespace) {
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(attributes, &at, &name, &value);) {
        if (!PyUnicode_CheckExact(name)) return 0;
        int is_cached = copy->kind->cached ? PySequence_Contains(copy->kind->cached, name) : 0;
        if (is_cached < 0) return -1;
        if (is_cached) continue;
        if (!(value = attribute_for(copy, name, value))) return 0;
        if (PyDict_SetItem(namespace, name, value) < 0) return -1;
    }
    return 1;
}

/* The new `__dict__` is filled and not replaced: in Python 3.13, an object does not see the one
 * that PyObject_GenericSetDict gives it. */
static int copy_namespace(Copy *copy, PyObject *made) {
    PyObject *old = namespace_of(copy->original);
    if (!old) return PyErr_Occurred() ? -1 : 1;
    int result = PyDict_CheckExact(old); /* a mapping may be its own namespace */
    if (result && PyDict_GET_SIZE(old)) {
        PyObject *attributes = PyDict_Copy(old);
        PyObject *namespace = attributes ? PyObject_GenericGetDict(made, NULL) : NULL;
        result = namespace ? set_attributes(copy, attributes, namespace) : -1;
        Py_XDECREF(namespace);
        Py_XDECREF(attributes);
    }
    Py_DECREF(old);
    return result;
}

/* The generic functions go past a `__setattr__` of the class, such as that of a frozen one. */
static int copy_slots(Copy *copy, PyObject *made) {
    int result = 1;
    for (Py_ssize_t at = 0; result > 0 && at < PyTuple_GET_SIZE(copy->kind->slots); at++) {
        PyObject *name = PyTuple_GET_ITEM(copy->kind->slots, at);
        PyObject *value = PyObject_GenericGetAttr(copy->original, name);
        if (!value) {
            if (!PyErr_ExceptionMatches(PyExc_AttributeError)) return -1;
            PyErr_Clear(); /* it is unset */
            continue;
        }
        PyObject *replacement = attribute_for(copy, name, value);
        result = !replacement ? 0 : PyObject_GenericSetAttr(made, name, replacement) < 0 ? -1 : 1;
        Py_DECREF(value);
    }
    return result;
}

/* Whether `made` gives `expected` for this attribute, which may be a property. */
static int gives(PyObject *made, PyObject *name, PyObject *expected) {
    PyObject *found = PyObject_GetAttr(made, name);
    if (!found && !PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    if (!found) PyErr_Clear();
    Py_XDECREF(found);
    return found == expected;
}

static int copy_attributes(Copy *copy, PyObject *made) {
    int result = copy_namespace(copy, made);
    if (result > 0) result = copy_slots(copy, made);
    if (result > 0 && copy->storage) result = gives(made, copy->kind->storage, copy->storage);
    for (Py_ssize_t at = 0; result > 0 && copy->kind->form == FORM_FIELDS && at < copy->count;
         at++) {
        const Child *field = &copy->children[at];
        PyObject *value = new_child(copy->rebuild, field);
        if (value != field->value) result = gives(made, field->key, value);
    }
    return result;
}

/* Steals `made`, which may be NULL. No setter of its class runs. */
static PyObject *with_items(const Rebuild *rebuild, const Branch *branch, PyObject *made) {
    const Child *children = children_of(rebuild->treedef, branch);
    int form = branch->kind->form;
    for (Py_ssize_t at = 0; made && at < branch->count; at++) {
        PyObject *key = children[at].key, *value = new_child(rebuild, &children[at]);
        int failed = form == FORM_DICT           ? PyDict_SetItem(made, key, value)
                     : form == FORM_ORDERED_DICT ? PyODict_SetItem(made, key, value)
                                                 : PyList_Append(made, value);
        if (failed) Py_CLEAR(made);
    }
    return made;
}

/* A plain dict, list or tuple of the new children. */
static PyObject *plain(const Rebuild *rebuild, const Branch *branch) {
    if (branch->kind->form == FORM_DICT) return with_items(rebuild, branch, PyDict_New());
    PyObject *made = (branch->kind->form == FORM_LIST ? PyList_New : PyTuple_New)(branch->count);
    const Child *children = children_of(rebuild->treedef, branch);
    for (Py_ssize_t at = 0; made && at < branch->count; at++) {
        PySequence_Fast_ITEMS(made)[at] = Py_NewRef(new_child(rebuild, &children[at]));
    }
    return made;
}

/* By the `__new__` of its built-in base. Only a tuple has its items yet. */
static PyObject *allocate(const Rebuild *rebuild, const Branch *branch) {
    PyObject *items = NULL;
    if (branch->kind->form == FORM_TUPLE && !(items = plain(rebuild, branch))) return NULL;
    PyObject *args = items ? PyTuple_Pack(1, items) : PyTuple_New(0);
    newfunc make = ((PyTypeObject *)branch->kind->base)->tp_new;
    PyObject *made = args ? make((PyTypeObject *)branch->maker, args, NULL) : NULL;
    Py_XDECREF(args);
    Py_XDECREF(items);
    return made;
}

static PyObject *shallow_copy_of(const Rebuild *rebuild, const Branch *branch, PyObject *empty) {
    const Kind *kind = branch->kind;
    PyTypeObject *type = (PyTypeObject *)branch->maker;
    /* Its `__class__` may have been assigned since it was read. */
    if (!kind->base || !Py_IS_TYPE(branch->container, type) ||
        (empty && !Py_IS_TYPE(empty, type))) {
        return NULL;
    }
    Copy copy = {.rebuild = rebuild,
                 .kind = kind,
                 .original = branch->container,
                 .children = children_of(rebuild->treedef, branch),
                 .count = branch->count};
    if (kind->storage && !(copy.storage = plain(rebuild, branch))) return NULL;
    PyObject *made = empty ? Py_NewRef(empty) : allocate(rebuild, branch);
    if (made && copy_attributes(&copy, made) <= 0) Py_CLEAR(made);
    Py_XDECREF(copy.storage);
    bool is_complete = kind->storage || kind->form == FORM_TUPLE || kind->form == FORM_FIELDS;
    return is_complete ? made : with_items(rebuild, branch, made);
}

PyObject *build_container(const Rebuild *rebuild, const Branch *branch, PyObject *empty) {
    if (!branch->kind->is_bare) return shallow_copy_of(rebuild, branch, empty);
    if (empty) return with_items(rebuild, branch, Py_NewRef(empty));
    return branch->maker == branch->kind->base ? plain(rebuild, branch) : allocate(rebuild, branch);
}
