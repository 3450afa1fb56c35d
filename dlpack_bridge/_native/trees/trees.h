/* The loops of the one walker. Python's `_trees` holds its rules: it says once for each class what
 * kind of leaf or container that is, and takes apart and rebuilds whatever no kind describes. */
#ifndef DLB_TREES_H
#define DLB_TREES_H

#include "../record.h"
#include "blocks.h"

/* kinds.c. `Kind` in _trees/kinds.py describes the fields. */
typedef enum {
    FORM_STAYS,
    FORM_TENSOR,
    FORM_UNKNOWN, /* Python is asked about each instance */
    FORM_DICT,
    FORM_ORDERED_DICT,
    FORM_LIST,
    FORM_TUPLE,
    FORM_FIELDS,
} Form;

typedef struct {
    Record record;
    int form, is_bare, heeds_registries, has_own_setter;
    PyObject *protocols, *slots;
    PyObject *base, *fields, *storage, *cached; /* or NULL */
} Kind;
extern PyTypeObject KindType;

/* treedef.c */
typedef enum { CHILD_OTHER, CHILD_LEAF, CHILD_BRANCH } Role;

typedef struct {
    PyObject *key;    /* NULL in a sequence */
    PyObject *value;  /* as it was read. A bare container keeps only those of CHILD_OTHER. */
    Py_ssize_t index; /* of the leaf or the branch */
    Role role;
} Child;

/* One distinct container, or the trees of one walk, which have no parent. */
typedef struct {
    Kind *kind;                  /* NULL if Python has taken it apart */
    PyObject *maker;             /* its class, or else what Python rebuilds it from */
    PyObject *container;         /* NULL once nothing needs it */
    Py_ssize_t first, count;     /* its children */
    Py_ssize_t parent, position; /* where it was first met */
    Py_ssize_t next;             /* the branch that was finished after it, or NO_BRANCH */
    bool has_leaves;             /* at any depth */
    bool has_branches, is_open, is_rebuilt;
} Branch;
#define NO_BRANCH ((Py_ssize_t) - 1)

/* Only the thread that makes a treedef changes it, and only before it is shared. */
typedef struct {
    PyObject_HEAD
    Branch *branches;
    Child *children;
    Py_ssize_t branch_count, branch_room, child_count, child_room, leaf_count;
    Py_ssize_t first_finished, last_finished; /* inner containers first, as far as cycles allow */
} TreeDef;
extern PyTypeObject TreeDefType;

/* The methods that Python's subclass of TreeDef has for C to call. */
// clang-format off
#define RULES(X)                                                                          \
    X(_kind_of) X(_flattener_of) X(_look_at) X(_depth_limit) X(_node_of) X(_built)       \
    X(_empty_for) X(_refuse_cycle) X(_locate) X(_locate_leaf)
// clang-format on
#define RULE_ENUMERATOR(name) RULE##name,
typedef enum { RULES(RULE_ENUMERATOR) RULE_COUNT } Rule;
extern PyObject *rule_names[RULE_COUNT];

static inline PyObject *ask_rule(const TreeDef *treedef, Rule rule, PyObject *argument) {
    return PyObject_CallMethodOneArg((PyObject *)treedef, rule_names[rule], argument);
}

/* With an array of arguments, of which the first is the treedef. */
#define ASK_RULE(rule, args) \
    PyObject_VectorcallMethod(rule_names[rule], args, Py_ARRAY_LENGTH(args), NULL)

static inline Child *children_of(const TreeDef *treedef, const Branch *branch) {
    return treedef->children + branch->first;
}

TreeDef *new_treedef(PyTypeObject *type);
PyObject *maker_of(const TreeDef *treedef, const Branch *branch); /* as Python knows it */
/* These two make the pending error say where it happened. */
DLB_RARE void locate_child(const TreeDef *treedef, Py_ssize_t branch, Py_ssize_t position);
DLB_RARE void locate_leaf(const TreeDef *treedef, Py_ssize_t leaf);

/* kinds.c */
/* The class that, beside its own, decides the kind of `object`: that of an array's dtype. */
PyTypeObject *second_class_of(PyObject *object);
Kind *recall_kind(const TreeDef *treedef, PyObject *object);
/* Its `__dict__`. NULL with no exception if it has none. */
PyObject *namespace_of(PyObject *object);

/* arrays.c */
/* Makes room for `needed` items in the array that `*items` points to. */
int grow_array(void *items, Py_ssize_t *room, Py_ssize_t needed, size_t size);
#define RESERVE(items, room, needed) \
    ((needed) <= (room) ? 0 : grow_array(&(items), &(room), needed, sizeof *(items)))

/* An index for each of some objects, by address. Someone else keeps the objects alive. */
typedef struct {
    const PyObject *object;
    Py_ssize_t index;
} Entry;
#define FEW_ENTRIES 8
typedef struct {
    Py_ssize_t count;
    int bits;     /* of the size of `table` */
    Entry *table; /* NULL while there are so few that they are searched in turn */
    Entry few[FEW_ENTRIES];
} Indices;

static inline void init_indices(Indices *indices) {
    indices->count = 0;
    indices->table = NULL;
}
int reserve_indices(Indices *indices, Py_ssize_t count);
/* Where the index of `object` is kept, which is -1 if it is new. There must be room for it. */
Py_ssize_t *index_of(Indices *indices, const PyObject *object);

/* read.c: these append a container's children to the treedef's. */
int append_child(TreeDef *treedef, PyObject *key, PyObject *value);
int read_dict(TreeDef *treedef, PyObject *dict);
/* 1, or 0 if this instance is not as its kind describes it, or -1 on error. */
int read_children(TreeDef *treedef, const Kind *kind, PyObject *container);

/* flatten.c */
typedef struct {
    PyObject *is_also_leaf; /* or NULL */
    int renews, unshares;
    PyObject **leaves; /* borrowed from the treedef's children. The caller frees the array. */
    Py_ssize_t leaf_count, leaf_room;
} Walk;
/* Walks the trees that were appended as children from `first` on. */
int flatten(TreeDef *treedef, Py_ssize_t first, Walk *walk);

/* unflatten.c */
typedef struct {
    PyObject *object; /* the new container, or on a cycle one that is still empty, or NULL */
    bool is_built, is_awaited, is_postponed;
} Outcome;

typedef struct {
    const TreeDef *treedef;
    PyObject *const *leaves;
    Outcome *outcomes; /* by branch */
} Rebuild;

/* What takes the place of a child. Borrowed. */
static inline PyObject *new_child(const Rebuild *rebuild, const Child *child) {
    if (child->role == CHILD_LEAF) return rebuild->leaves[child->index];
    if (child->role == CHILD_OTHER) return child->value;
    const Branch *branch = &rebuild->treedef->branches[child->index];
    return branch->is_rebuilt ? rebuild->outcomes[child->index].object : branch->container;
}
/* The first tree, or with `all` a dict of each under its key. */
PyObject *unflatten(const TreeDef *treedef, PyObject *const *leaves, bool all);

/* build.c */
/* Fills `empty`, unless that is NULL. NULL with no exception: Python must build this one. */
PyObject *build_container(const Rebuild *rebuild, const Branch *branch, PyObject *empty);

/* convert.c */
extern PyTypeObject TreeConverterType;

#endif
