/* Building the containers of a treedef, the inner ones first.
 *
 * On a cycle, a container is needed before it is built. An empty one then takes its place, and is
 * filled later. A tuple cannot be filled, so it is built first, around empty ones. */
#include "trees.h"

#define FEW_BRANCHES 8

/* The branches that must be built out of turn. The last is the next. */
typedef struct {
    Py_ssize_t *branches, count, room;
} Pending;

static int push(Pending *pending, Py_ssize_t at) {
    if (RESERVE(pending->branches, pending->room, pending->count + 1) < 0) return -1;
    pending->branches[pending->count++] = at;
    return 0;
}

static PyObject *ask_about_maker(const TreeDef *treedef, Rule rule, const Branch *branch) {
    PyObject *maker = maker_of(treedef, branch);
    PyObject *answer = maker ? ask_rule(treedef, rule, maker) : NULL;
    Py_XDECREF(maker);
    return answer;
}

static Py_NO_INLINE PyObject *build_in_python(const Rebuild *rebuild, const Branch *branch,
                                              PyObject *empty, bool is_on_cycle) {
    PyObject *maker = maker_of(rebuild->treedef, branch), *built = NULL;
    PyObject *values = maker ? PyTuple_New(branch->count) : NULL;
    if (values) {
        const Child *children = children_of(rebuild->treedef, branch);
        for (Py_ssize_t at = 0; at < branch->count; at++) {
            PyTuple_SET_ITEM(values, at, Py_NewRef(new_child(rebuild, &children[at])));
        }
        PyObject *args[] = {(PyObject *)rebuild->treedef, maker, values,
                            is_on_cycle ? Py_True : Py_False, empty ? empty : Py_None};
        built = ASK_RULE(RULE_built, args);
    }
    Py_XDECREF(values);
    Py_XDECREF(maker);
    return built;
}

/* For a branch that the branch `at` needs before it is built. */
static DLB_RARE int wait_for(const Rebuild *rebuild, Py_ssize_t at, Py_ssize_t inner,
                             Pending *pending) {
    const TreeDef *treedef = rebuild->treedef;
    Outcome *outcome = &rebuild->outcomes[inner];
    if (!outcome->is_awaited) {
        outcome->is_awaited = true;
        outcome->object = ask_about_maker(treedef, RULE_empty_for, &treedef->branches[inner]);
        if (!outcome->object) return -1;
        if (outcome->object == Py_None) Py_CLEAR(outcome->object);
    }
    if (outcome->object) return 0;
    if (!rebuild->outcomes[at].is_postponed) return push(pending, inner);
    Py_XDECREF(ask_about_maker(treedef, RULE_refuse_cycle, &treedef->branches[at]));
    return -1;
}

/* Builds the branch, or puts it off until some others are built. */
static int visit(const Rebuild *rebuild, Py_ssize_t at, Pending *pending) {
    const Branch *branch = &rebuild->treedef->branches[at];
    Outcome *outcome = &rebuild->outcomes[at];
    if (!branch->is_rebuilt || outcome->is_built) return 0;
    bool is_on_cycle = outcome->is_awaited, is_pushed = false;
    Py_ssize_t before = pending->count;
    for (Py_ssize_t each = 0; branch->has_branches && each < branch->count; each++) {
        const Child *child = &children_of(rebuild->treedef, branch)[each];
        if (child->role != CHILD_BRANCH || rebuild->outcomes[child->index].is_built ||
            !rebuild->treedef->branches[child->index].is_rebuilt) {
            continue;
        }
        if (!is_pushed && push(pending, at) < 0) return -1;
        is_on_cycle = is_pushed = true;
        if (wait_for(rebuild, at, child->index, pending) < 0) return -1;
    }
    if (pending->count > before + 1) {
        outcome->is_postponed = true;
        return 0;
    }
    pending->count = before;
    PyObject *built = branch->kind ? build_container(rebuild, branch, outcome->object) : NULL;
    if (!built && !PyErr_Occurred()) {
        built = build_in_python(rebuild, branch, outcome->object, is_on_cycle);
    }
    if (!built) return -1;
    Py_XSETREF(outcome->object, built);
    outcome->is_built = true;
    return 0;
}

static int build_all(const Rebuild *rebuild) {
    const TreeDef *treedef = rebuild->treedef;
    Pending pending = {NULL, 0, 0};
    int result = 0;
    for (Py_ssize_t next = treedef->first_finished; !result && (pending.count || next >= 0);) {
        Py_ssize_t at = next;
        if (pending.count) {
            at = pending.branches[--pending.count];
        } else {
            next = treedef->branches[at].next;
        }
        if ((result = visit(rebuild, at, &pending)) < 0) {
            locate_child(treedef, treedef->branches[at].parent, treedef->branches[at].position);
        }
    }
    free_block(pending.branches);
    return result;
}

static PyObject *trees_by_key(const Rebuild *rebuild) {
    const TreeDef *treedef = rebuild->treedef;
    PyObject *trees = PyDict_New();
    for (Py_ssize_t at = 0; at < treedef->branch_count; at++) {
        const Branch *root = &treedef->branches[at];
        for (Py_ssize_t each = 0; trees && root->parent == NO_BRANCH && each < root->count;
             each++) {
            const Child *tree = &children_of(treedef, root)[each];
            if (PyDict_SetItem(trees, tree->key, new_child(rebuild, tree)) < 0) Py_CLEAR(trees);
        }
    }
    return trees;
}

PyObject *unflatten(const TreeDef *treedef, PyObject *const *leaves, bool all) {
    Py_ssize_t count = treedef->branch_count;
    Outcome few[FEW_BRANCHES] = {{0}};
    Rebuild rebuild = {
        treedef, leaves,
        count <= FEW_BRANCHES ? few : new_zeroed_block((size_t)count, sizeof(Outcome))};
    if (!rebuild.outcomes) return NULL;
    PyObject *result = NULL;
    if (build_all(&rebuild) == 0) {
        result = all ? trees_by_key(&rebuild) : Py_NewRef(new_child(&rebuild, treedef->children));
    }
    for (Py_ssize_t at = 0; at < count; at++) Py_XDECREF(rebuild.outcomes[at].object);
    if (rebuild.outcomes != few) free_block(rebuild.outcomes);
    return result;
}
