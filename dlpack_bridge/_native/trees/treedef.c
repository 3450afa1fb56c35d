/* The base of Python's TreeDef: the branches and children that a walk has found. */
#include "trees.h"

TreeDef *new_treedef(PyTypeObject *type) {
    TreeDef *treedef = (TreeDef *)type->tp_alloc(type, 0);
    if (treedef) treedef->first_finished = treedef->last_finished = NO_BRANCH;
    return treedef;
}

static PyObject *treedef_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                             PyObject *Py_UNUSED(kwargs)) {
    return (PyObject *)new_treedef(type);
}

static int traverse_treedef(PyObject *self, visitproc visit, void *arg) {
    TreeDef *treedef = (TreeDef *)self;
    for (Py_ssize_t at = 0; at < treedef->branch_count; at++) {
        Py_VISIT(treedef->branches[at].kind);
        Py_VISIT(treedef->branches[at].maker);
        Py_VISIT(treedef->branches[at].container);
    }
    for (Py_ssize_t at = 0; at < treedef->child_count; at++) {
        Py_VISIT(treedef->children[at].key);
        Py_VISIT(treedef->children[at].value);
    }
    return 0;
}

/* A release can run any code, so the arrays leave the treedef first. */
static int clear_treedef(PyObject *self) {
    TreeDef *treedef = (TreeDef *)self;
    Branch *branches = treedef->branches;
    Child *children = treedef->children;
    Py_ssize_t branch_count = treedef->branch_count, child_count = treedef->child_count;
    treedef->branches = NULL;
    treedef->children = NULL;
    treedef->branch_count = treedef->branch_room = treedef->child_count = treedef->child_room = 0;
    treedef->first_finished = treedef->last_finished = NO_BRANCH;
    for (Py_ssize_t at = 0; at < branch_count; at++) {
        Py_XDECREF(branches[at].kind);
        Py_DECREF(branches[at].maker);
        Py_XDECREF(branches[at].container);
    }
    for (Py_ssize_t at = 0; at < child_count; at++) {
        Py_XDECREF(children[at].key);
        Py_XDECREF(children[at].value);
    }
    free_block(branches);
    free_block(children);
    return 0;
}

static void dealloc_treedef(PyObject *self) {
    PyObject_GC_UnTrack(self);
    clear_treedef(self);
    Py_TYPE(self)->tp_free(self);
}

/* Calls the rule with the pending error, which stands unless the rule raises another. */
static void locate(const TreeDef *treedef, Rule rule, Py_ssize_t first, Py_ssize_t second) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return;
    PyObject *failure = take_exception();
    PyObject *question =
        Py_BuildValue(second < 0 ? "(OOn)" : "(OOnn)", treedef, failure, first, second);
    PyObject *none = NULL;
    if (question) {
        none = PyObject_VectorcallMethod(rule_names[rule], PySequence_Fast_ITEMS(question),
                                         (size_t)PyTuple_GET_SIZE(question), NULL);
    }
    Py_XDECREF(question);
    none ? restore_exception(failure) : Py_DECREF(failure);
    Py_XDECREF(none);
}

void locate_child(const TreeDef *treedef, Py_ssize_t branch, Py_ssize_t position) {
    locate(treedef, RULE_locate, branch, position);
}

void locate_leaf(const TreeDef *treedef, Py_ssize_t leaf) {
    locate(treedef, RULE_locate_leaf, leaf, -1);
}

typedef enum { KEYS, VALUES, INDICES_OR_VALUES } Column;

static PyObject *column_of(const TreeDef *treedef, const Branch *branch, Column column) {
    const Child *children = children_of(treedef, branch);
    if (column == KEYS && branch->count && !children->key) Py_RETURN_NONE;
    PyObject *tuple = PyTuple_New(branch->count);
    for (Py_ssize_t at = 0; tuple && at < branch->count; at++) {
        PyObject *item = column == INDICES_OR_VALUES && children[at].role != CHILD_OTHER
                             ? PyLong_FromSsize_t(children[at].index)
                             : Py_NewRef(column == KEYS ? children[at].key : children[at].value);
        PyTuple_SET_ITEM(tuple, at, item);
        if (!item) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *positions_of(const TreeDef *treedef, const Branch *branch, Role role) {
    PyObject *positions = PyList_New(0);
    for (Py_ssize_t at = 0; positions && at < branch->count; at++) {
        if (children_of(treedef, branch)[at].role != role) continue;
        PyObject *position = PyLong_FromSsize_t(at);
        if (!position || PyList_Append(positions, position) < 0) Py_CLEAR(positions);
        Py_XDECREF(position);
    }
    if (positions) Py_SETREF(positions, PyList_AsTuple(positions));
    return positions;
}

PyObject *maker_of(const TreeDef *treedef, const Branch *branch) {
    if (!branch->kind || branch->kind->is_bare) return Py_NewRef(branch->maker);
    PyObject *keys = column_of(treedef, branch, KEYS);
    PyObject *values = keys ? column_of(treedef, branch, VALUES) : NULL;
    PyObject *args[] = {(PyObject *)treedef, branch->container, keys, values};
    PyObject *node = values ? ASK_RULE(RULE_node_of, args) : NULL;
    Py_XDECREF(keys);
    Py_XDECREF(values);
    return node;
}

/* Lets go of the old tensors, which a kept treedef must not keep alive. */
static void release_old(const TreeDef *treedef, Branch *branch) {
    if (branch->is_rebuilt) Py_CLEAR(branch->container);
    for (Py_ssize_t at = 0; at < branch->count; at++) {
        Child *child = &children_of(treedef, branch)[at];
        if (child->role != CHILD_OTHER) Py_CLEAR(child->value);
    }
}

static PyObject *add(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    TreeDef *treedef = (TreeDef *)self;
    if (nargs != 4 || !PyDict_CheckExact(args[0])) {
        return PyErr_Format(PyExc_TypeError, "_add needs a dict, a test or None, and two bools");
    }
    Walk walk = {.is_also_leaf = args[1] == Py_None ? NULL : args[1],
                 .renews = args[2] == Py_True,
                 .unshares = args[3] == Py_True};
    Py_ssize_t first = treedef->child_count, root = treedef->branch_count;
    bool failed = read_dict(treedef, args[0]) < 0 || flatten(treedef, first, &walk) < 0;
    PyObject *leaves = failed ? NULL : PyList_New(walk.leaf_count);
    for (Py_ssize_t at = 0; leaves && at < walk.leaf_count; at++) {
        PyList_SET_ITEM(leaves, at, Py_NewRef(walk.leaves[at]));
    }
    free_block(walk.leaves);
    if (!leaves) clear_treedef(self); /* half a walk could not be unflattened */
    for (Py_ssize_t at = root; at < treedef->branch_count; at++) {
        Branch *branch = &treedef->branches[at];
        if (!branch->kind || branch->kind->is_bare) release_old(treedef, branch);
    }
    return leaves;
}

static PyObject *unflatten_with(TreeDef *treedef, PyObject *sequence, bool all) {
    PyObject *result = NULL, *leaves = PySequence_Tuple(sequence);
    if (!leaves) return NULL;
    if (PyTuple_GET_SIZE(leaves) < treedef->leaf_count) {
        PyErr_Format(PyExc_ValueError, "the tree has %zd leaves, but %zd were given",
                     treedef->leaf_count, PyTuple_GET_SIZE(leaves));
    } else if (!all && !treedef->child_count) {
        PyErr_SetString(PyExc_ValueError, "the treedef has no tree");
    } else {
        result = unflatten(treedef, PySequence_Fast_ITEMS(leaves), all);
    }
    Py_DECREF(leaves);
    return result;
}

static PyObject *unflatten_one(PyObject *self, PyObject *leaves) {
    return unflatten_with((TreeDef *)self, leaves, false);
}

static PyObject *unflatten_all(PyObject *self, PyObject *leaves) {
    return unflatten_with((TreeDef *)self, leaves, true);
}

static Branch *branch_at(const TreeDef *treedef, PyObject *index) {
    Py_ssize_t at = PyLong_AsSsize_t(index);
    if (at >= 0 && at < treedef->branch_count) return &treedef->branches[at];
    if (!PyErr_Occurred()) PyErr_Format(PyExc_IndexError, "there is no branch %zd", at);
    return NULL;
}

/* The fields of `Branch` in _trees/treedef.py. */
static PyObject *describe(PyObject *self, PyObject *index) {
    const TreeDef *treedef = (TreeDef *)self;
    const Branch *branch = branch_at(treedef, index);
    PyObject *parts[5] = {NULL}, *fields = NULL;
    if (branch && (parts[0] = maker_of(treedef, branch)) &&
        (parts[1] = column_of(treedef, branch, KEYS)) &&
        (parts[2] = column_of(treedef, branch, INDICES_OR_VALUES)) &&
        (parts[3] = positions_of(treedef, branch, CHILD_LEAF)) &&
        (parts[4] = positions_of(treedef, branch, CHILD_BRANCH))) {
        fields = Py_BuildValue("(OOOOOnnO)", parts[0], parts[1], parts[2], parts[3], parts[4],
                               branch->parent, branch->position,
                               branch->is_rebuilt ? Py_None : branch->container);
    }
    for (size_t at = 0; at < Py_ARRAY_LENGTH(parts); at++) Py_XDECREF(parts[at]);
    return fields;
}

static PyObject *set_maker(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    if (check_positional("_set_maker", nargs, 2, 2) < 0) return NULL;
    Branch *branch = branch_at((TreeDef *)self, args[0]);
    if (!branch) return NULL;
    Py_CLEAR(branch->kind);
    Py_SETREF(branch->maker, Py_NewRef(args[1]));
    release_old((TreeDef *)self, branch);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"_add", DLB_METHOD(add), METH_FASTCALL, NULL},
    {"_describe", describe, METH_O, NULL},
    {"_set_maker", DLB_METHOD(set_maker), METH_FASTCALL, NULL},
    {"unflatten", unflatten_one, METH_O, "The one tree of `flatten`, with these leaves."},
    {"unflatten_all", unflatten_all, METH_O, "Each tree under its key, with these leaves."},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"branch_count", T_PYSSIZET, offsetof(TreeDef, branch_count), READONLY, NULL},
    {"leaf_count", T_PYSSIZET, offsetof(TreeDef, leaf_count), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject TreeDefType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.TreeDef",
    .tp_basicsize = sizeof(TreeDef),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = treedef_new,
    .tp_dealloc = dealloc_treedef,
    .tp_traverse = traverse_treedef,
    .tp_clear = clear_treedef,
    .tp_methods = methods,
    .tp_members = members,
};
