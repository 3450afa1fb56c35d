/* What Python says of a class, remembered until the class changes or an adapter is registered. */
#include "trees.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>

static PyObject *kind_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {
        "form", "is_bare", "heeds_registries", "has_own_setter", "protocols", "slots",
        "base", "fields",  "storage",          "cached",         NULL};
    Kind *kind = new_record(type, args, kwargs);
    if (kind &&
        !PyArg_ParseTupleAndKeywords(
            args, kwargs, "ipppO!O!O&O&O&O&", keywords, &kind->form, &kind->is_bare,
            &kind->heeds_registries, &kind->has_own_setter, &PyTuple_Type, &kind->protocols,
            &PyTuple_Type, &kind->slots, convert_optional, &kind->base, convert_optional,
            &kind->fields, convert_optional, &kind->storage, convert_optional, &kind->cached)) {
        Py_CLEAR(kind);
    }
    return (PyObject *)kind;
}

PyTypeObject KindType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Kind",
    .tp_basicsize = sizeof(Kind),
    .tp_flags = RECORD_FLAGS,
    .tp_new = kind_new,
    .tp_dealloc = dealloc_record,
    .tp_traverse = traverse_record,
};

/* Python never gives one number to two classes, and a class loses its number when it or a base
 * changes. So the number stands for the class without keeping it alive. 0 if it has none. */
static unsigned version_of(PyTypeObject *type) {
#if PY_VERSION_HEX >= 0x030C0000
    return PyUnstable_Type_AssignVersionTag(type) ? type->tp_version_tag : 0;
#else
    /* Looking up any name gives it one. */
    if (!(type->tp_flags & Py_TPFLAGS_VALID_VERSION_TAG)) _PyType_Lookup(type, names[NAME_dtype]);
    return type->tp_flags & Py_TPFLAGS_VALID_VERSION_TAG ? type->tp_version_tag : 0;
#endif
}

PyTypeObject *second_class_of(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    bool is_array = !(type->tp_flags & Py_TPFLAGS_HEAPTYPE) && is_ndarray(object);
    return is_array ? Py_TYPE(PyArray_DESCR((PyArrayObject *)object)) : NULL;
}

static PyObject *ask_for_kind(const void *question) {
    PyObject *const *pair = question;
    return expect_type(ask_rule((TreeDef *)pair[0], RULE_kind_of, pair[1]), &KindType);
}

Kind *recall_kind(const TreeDef *treedef, PyObject *object) {
    PyObject *question[] = {(PyObject *)treedef, object};
    PyTypeObject *type = Py_TYPE(object), *second = second_class_of(object);
    /* `Mapping.register` sets a flag, and leaves the version as it is. */
    int64_t words[] = {version_of(type), second ? version_of(second) : 1,
                       PyType_HasFeature(type, Py_TPFLAGS_MAPPING)};
    if (!words[0] || !words[1]) return (Kind *)ask_for_kind(question);
    /* No hook has this number, so these answers are told apart from all others. */
    return (Kind *)recall_words(HOOK_COUNT, words, Py_ARRAY_LENGTH(words), ask_for_kind, question);
}

PyObject *namespace_of(PyObject *object) {
    return Py_TYPE(object)->tp_dictoffset ? PyObject_GenericGetDict(object, NULL) : NULL;
}
