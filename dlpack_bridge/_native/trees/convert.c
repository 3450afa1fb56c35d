/* convert_tree and share: flatten, convert each distinct leaf, and unflatten.
 *
 * It is an object and no built-in function, since Dynamo warns of each of those that it meets. */
#include "../sharing/sharing.h"
#include "ties.h"

#define ARGUMENT_LIMIT 16

/* _convert/trees.py describes the fields. */
typedef struct {
    Record record;
    vectorcallfunc vectorcall;
    PyObject *dict, *weak_references;
    PyObject *function, *keywords, *treedef, *requirements, *resolve;
    PyObject *rule_for, *known_casts, *cast_once;
} Converter;

/* The arguments of one call, without the tree. */
typedef struct {
    const Converter *converter;
    PyObject *const *args, *kwnames;
    Py_ssize_t nargs, count;
    Py_ssize_t to, dtype; /* where they are, or -1 */
} Call;

/* Under `dtype`, each leaf has the requirements that its own dtype gives it. */
typedef struct {
    PyObject *rule, *known; /* the rule is NULL if no leaf is cast */
    /* The last answer, for the leaves that follow. */
    PyObject *type, *declared, *reqs;
} Casts;

/* False if Python must bind the arguments. It has the words for what is wrong with them. */
static bool bind_arguments(Call *call, const Converter *converter, PyObject *const *args,
                           Py_ssize_t nargs, PyObject *kwnames) {
    Py_ssize_t keywords = kwnames ? PyTuple_GET_SIZE(kwnames) : 0;
    if (nargs < 1 || nargs > 2 || nargs + keywords > ARGUMENT_LIMIT) return false;
    *call = (Call){converter, args + 1, kwnames, nargs - 1, nargs - 1 + keywords, nargs - 2, -1};
    for (Py_ssize_t at = 0; at < keywords; at++) {
        PyObject *name = PyTuple_GET_ITEM(kwnames, at);
        Py_ssize_t known = PyTuple_GET_SIZE(converter->keywords);
        while (known && PyTuple_GET_ITEM(converter->keywords, known - 1) != name) known--;
        if (name == names[NAME_to] && call->to < 0) {
            call->to = call->nargs + at;
        } else if (!known) {
            return false;
        } else if (name == names[NAME_dtype] && args[nargs + at] != Py_None) {
            call->dtype = call->nargs + at;
        }
    }
    return call->to >= 0;
}

static Requirements *requirements_of(const Call *call, bool without_dtype) {
    PyObject *uncast[ARGUMENT_LIMIT], *const *args = call->args;
    if (without_dtype) {
        args = memcpy(uncast, args, (size_t)call->count * sizeof *args);
        uncast[call->dtype] = Py_None;
    }
    PyObject *function = call->converter->requirements;
    return expect_type(PyObject_Vectorcall(function, args, (size_t)call->nargs, call->kwnames),
                       &RequirementsType);
}

/* What `Casts.known` has for the leaf's `dtype` attribute. Borrowed, or NULL with no exception. */
static PyObject *known_requirements(Casts *casts, PyObject *leaf) {
    if (casts->type != (PyObject *)Py_TYPE(leaf)) {
        DispatchEntry *entry = dispatch_entry(leaf);
        bool is_trusted = entry && entry->adapter != Py_None;
        Py_XDECREF(entry);
        if (!is_trusted) return NULL;
        Py_XSETREF(casts->type, Py_NewRef(Py_TYPE(leaf)));
    }
    PyObject *declared;
    if (PyObject_GetOptionalAttr(leaf, names[NAME_dtype], &declared) <= 0) return NULL;
    bool is_new = declared != casts->declared;
    Py_XSETREF(casts->declared, declared);
    if (is_new || !casts->reqs) {
        Py_CLEAR(casts->reqs);
        PyObject *key = PyTuple_Pack(2, Py_TYPE(declared), declared);
        if (key && PyDict_GetItemRef(casts->known, key, &casts->reqs) < 0 &&
            PyErr_ExceptionMatches(PyExc_TypeError)) {
            PyErr_Clear(); /* it has no hash */
        }
        Py_XDECREF(key);
    }
    return casts->reqs;
}

static PyObject *cast_leaf(const Call *call, Casts *casts, Requirements *uncast, PyObject *leaf,
                           Ties *ties) {
    PyObject *known = known_requirements(casts, leaf);
    if (known) return convert_leaf(known == Py_None ? uncast : (Requirements *)known, leaf, ties);
    if (PyErr_Occurred()) return NULL;
    return PyObject_CallFunctionObjArgs(call->converter->cast_once, casts->rule, uncast, leaf, ties,
                                        NULL);
}

/* Puts each result in the place of its leaf. Returns how many it has made, which the caller owns.
 */
static Py_ssize_t convert_leaves(const Call *call, Casts *casts, Requirements *reqs,
                                 const TreeDef *treedef, PyObject **leaves) {
    Py_ssize_t done = 0, count = treedef->leaf_count;
    Indices firsts; /* where each distinct leaf first appears */
    init_indices(&firsts);
    Ties *ties = reserve_indices(&firsts, count) < 0 ? NULL : new_ties(count);
    for (; ties && done < count; done++) {
        Py_ssize_t *first = index_of(&firsts, leaves[done]);
        if (*first < 0) *first = done;
        PyObject *result = *first < done ? Py_NewRef(leaves[*first])
                           : casts->rule ? cast_leaf(call, casts, reqs, leaves[done], ties)
                                         : convert_leaf(reqs, leaves[done], ties);
        if (!result) {
            locate_leaf(treedef, done);
            break;
        }
        leaves[done] = result;
    }
    Py_XDECREF(ties);
    free_block(firsts.table);
    return done;
}

static PyObject *convert_flat(const Call *call, PyObject *rule, const TreeDef *treedef,
                              PyObject **leaves) {
    if (!treedef->leaf_count) { /* a wrong name is an error even now, but nothing is imported */
        PyObject *resolved = PyObject_CallOneArg(call->converter->resolve, call->args[call->to]);
        Py_XDECREF(resolved);
        return resolved ? unflatten(treedef, leaves, false) : NULL;
    }
    /* One dtype casts a bare tensor whatever its kind. Only a mapping gives a rule of pairs. */
    bool is_bare = treedef->children->role == CHILD_LEAF;
    Casts casts = {.rule = rule && is_bare && !PyFrozenSet_CheckExact(rule) ? NULL : rule};
    Requirements *reqs = requirements_of(call, casts.rule != NULL);
    if (reqs && casts.rule) {
        casts.known = expect_type(
            PyObject_CallFunctionObjArgs(call->converter->known_casts, rule, reqs, NULL),
            &PyDict_Type);
        if (!casts.known) Py_CLEAR(reqs);
    }
    if (!reqs) return NULL;
    Py_ssize_t done = convert_leaves(call, &casts, reqs, treedef, leaves);
    bool is_ready = done == treedef->leaf_count;
    if (is_ready && reqs->for_sharing) is_ready = share_leaves(treedef, leaves) == 0;
    PyObject *result = is_ready ? unflatten(treedef, leaves, false) : NULL;
    while (done) Py_DECREF(leaves[--done]);
    Py_XDECREF(casts.known);
    Py_XDECREF(casts.type);
    Py_XDECREF(casts.declared);
    Py_XDECREF(casts.reqs);
    Py_DECREF(reqs);
    return result;
}

static PyObject *convert_tree(const Call *call, PyObject *tree) {
    PyObject *rule = NULL, *result = NULL;
    if (call->dtype >= 0) {
        rule = PyObject_CallOneArg(call->converter->rule_for, call->args[call->dtype]);
        if (!rule) return NULL;
    }
    Walk walk = {.renews = true};
    TreeDef *treedef = new_treedef((PyTypeObject *)call->converter->treedef);
    if (treedef && append_child(treedef, Py_None, tree) == 0 && flatten(treedef, 0, &walk) == 0) {
        result = convert_flat(call, rule, treedef, walk.leaves);
    }
    free_block(walk.leaves);
    Py_XDECREF(treedef);
    Py_XDECREF(rule);
    return result;
}

static PyObject *call_converter(PyObject *self, PyObject *const *args, size_t nargsf,
                                PyObject *kwnames) {
    const Converter *converter = (Converter *)self;
    Call call;
    if (!frames_are_watched() &&
        bind_arguments(&call, converter, args, PyVectorcall_NARGS(nargsf), kwnames)) {
        return convert_tree(&call, args[0]);
    }
    return PyObject_Vectorcall(converter->function, args, nargsf, kwnames);
}

/* What `function` calls, once it has bound the arguments and hidden the call from Dynamo. */
static PyObject *run(PyObject *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames) {
    Call call;
    if (bind_arguments(&call, (Converter *)self, args, nargs, kwnames))
        return convert_tree(&call, args[0]);
    return PyErr_Format(PyExc_TypeError, "_run needs the arguments of convert_tree");
}

static PyObject *converter_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"function",     "keywords",  "treedef",
                               "requirements", "resolve",   "rule_for",
                               "known_casts",  "cast_once", NULL};
    Converter *self = new_record(type, args, kwargs);
    if (!self) return NULL;
    self->vectorcall = call_converter;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OO!O!OOOOO", keywords, &self->function,
                                     &PyTuple_Type, &self->keywords, &PyType_Type, &self->treedef,
                                     &self->requirements, &self->resolve, &self->rule_for,
                                     &self->known_casts, &self->cast_once)) {
        Py_CLEAR(self);
    } else if (!PyType_IsSubtype((PyTypeObject *)self->treedef, &TreeDefType)) {
        PyErr_SetString(PyExc_TypeError, "treedef must be a subclass of TreeDef");
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static int traverse_converter(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Converter *)self)->dict);
    return traverse_record(self, visit, arg);
}

static void dealloc_converter(PyObject *self) {
    PyObject_GC_UnTrack(self);
    PyObject_ClearWeakRefs(self);
    Py_CLEAR(((Converter *)self)->dict);
    dealloc_record(self);
}

/* In these three it is like a function: as a class's attribute, in a pickle and when printed. */
static PyObject *bind_to(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type)) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *reduce(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyObject_GetAttrString(self, "__qualname__");
}

static PyObject *repr(PyObject *self) {
    return PyObject_Repr(((Converter *)self)->function);
}

static PyMethodDef methods[] = {
    {"_run", DLB_METHOD(run), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"__reduce__", reduce, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyGetSetDef attributes[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

PyTypeObject TreeConverterType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.TreeConverter",
    .tp_basicsize = sizeof(Converter),
    .tp_flags = RECORD_FLAGS | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = converter_new,
    .tp_dealloc = dealloc_converter,
    .tp_traverse = traverse_converter,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Converter, vectorcall),
    .tp_dictoffset = offsetof(Converter, dict),
    .tp_weaklistoffset = offsetof(Converter, weak_references),
    .tp_descr_get = bind_to,
    .tp_repr = repr,
    .tp_methods = methods,
    .tp_getset = attributes,
};
