/* The walk. It does not recurse: a branch knows its parent, and its own position there. */
#include "trees.h"

#define RECENT_KINDS 8
#define SURELY_SHALLOW 32 /* Python is asked for the limit only in a deeper tree */

/* A class that this walk has met. All that it refers to is held. */
typedef struct {
    PyTypeObject *type, *second;
    Kind *kind;
    /* None if it is not registered, or NULL. That may change at any time, so each walk asks. */
    PyObject *flattener;
} Met;

typedef struct {
    TreeDef *treedef;
    Walk *walk;
    Indices seen;
    Py_ssize_t depth, depth_limit;
    bool has_repeats;
    size_t met_count;
    Met met[RECENT_KINDS];
} Walker;

static void release_met(Met met) {
    Py_DECREF(met.type);
    Py_XDECREF(met.second);
    Py_DECREF(met.kind);
    Py_XDECREF(met.flattener);
}

static Py_NO_INLINE Met *meet_class(Walker *walker, PyObject *object) {
    PyTypeObject *type = Py_TYPE(object), *second = second_class_of(object);
    for (size_t at = 0; at < Py_MIN(walker->met_count, RECENT_KINDS); at++) {
        if (walker->met[at].type == type && walker->met[at].second == second) {
            return &walker->met[at];
        }
    }
    Py_INCREF(type);
    Py_XINCREF(second);
    Kind *kind = recall_kind(walker->treedef, object);
    if (!kind) {
        Py_DECREF(type);
        Py_XDECREF(second);
        return NULL;
    }
    Met *met = &walker->met[walker->met_count % RECENT_KINDS];
    if (walker->met_count++ >= RECENT_KINDS) release_met(*met);
    *met = (Met){type, second, kind, NULL};
    return met;
}

/* Steals the answer. */
static int truth_of(PyObject *answer) {
    int truth = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

/* Whether this instance is more than its kind says: an array by an attribute of its own, or a
 * registered node. 1, 0, or -1 on error. `flattener` is set if that alone gives its children. */
static int is_unusual(const Walker *walker, Met *met, PyObject *object, PyObject **flattener) {
    const Kind *kind = met->kind;
    Py_ssize_t protocols = PyTuple_GET_SIZE(kind->protocols);
    if (!protocols && !kind->heeds_registries) return 0;
    PyObject *namespace = namespace_of(object);
    if (!namespace && PyErr_Occurred()) return -1;
    bool has_own = namespace && PyDict_GET_SIZE(namespace);
    int found = 0;
    for (Py_ssize_t at = 0; has_own && !found && at < protocols; at++) {
        found = PyDict_Contains(namespace, PyTuple_GET_ITEM(kind->protocols, at));
    }
    Py_XDECREF(namespace);
    if (found || !kind->heeds_registries) return found;
    /* To the items of a collection, a registration can only add attributes. */
    bool is_collection = kind->form != FORM_STAYS && kind->form != FORM_FIELDS;
    if (is_collection && !has_own && !PyTuple_GET_SIZE(kind->slots)) return 0;
    if (!met->flattener) met->flattener = ask_rule(walker->treedef, RULE_flattener_of, object);
    if (!met->flattener) return -1;
    if (!is_collection) *flattener = met->flattener;
    return met->flattener != Py_None;
}

/* For the children from `first` on. The branch takes references of its own. */
static int open_branch(TreeDef *treedef, Branch branch) {
    if (RESERVE(treedef->branches, treedef->branch_room, treedef->branch_count + 1) < 0) return -1;
    Py_XINCREF(branch.kind);
    Py_INCREF(branch.maker);
    Py_XINCREF(branch.container);
    branch.count = treedef->child_count - branch.first;
    branch.next = NO_BRANCH;
    branch.is_open = true;
    treedef->branches[treedef->branch_count++] = branch;
    return 0;
}

static void close_branch(TreeDef *treedef, Py_ssize_t at, bool renews) {
    Branch *branch = &treedef->branches[at];
    branch->is_open = false;
    branch->is_rebuilt =
        branch->has_leaves || (renews && (branch->maker == (PyObject *)&PyDict_Type ||
                                          branch->maker == (PyObject *)&PyList_Type));
    if (branch->has_leaves) treedef->branches[branch->parent].has_leaves = true;
    if (treedef->last_finished == NO_BRANCH) {
        treedef->first_finished = at;
    } else {
        treedef->branches[treedef->last_finished].next = at;
    }
    treedef->last_finished = at;
}

static int check_depth(Walker *walker) {
    if (walker->depth < walker->depth_limit) return 0;
    PyObject *depth = PyLong_FromSsize_t(walker->depth + 1);
    PyObject *limit = depth ? ask_rule(walker->treedef, RULE_depth_limit, depth) : NULL;
    walker->depth_limit = limit ? PyLong_AsSsize_t(limit) : -1;
    Py_XDECREF(limit);
    Py_XDECREF(depth);
    return walker->depth_limit < 0 ? -1 : 0;
}

typedef enum { FOUND_ERROR = -1, FOUND_OTHER, FOUND_LEAF, FOUND_BRANCH } Found;

/* Python answers True for a tensor, False for any other leaf, or with a node and its children. */
static Found open_in_python(TreeDef *treedef, Branch branch, PyObject *flattener) {
    PyObject *children, *args[] = {(PyObject *)treedef, branch.container, flattener};
    PyObject *answer = ASK_RULE(RULE_look_at, args);
    if (!answer) return FOUND_ERROR;
    Found found = answer == Py_True ? FOUND_LEAF : FOUND_OTHER;
    if (!PyBool_Check(answer)) {
        bool failed = !PyArg_ParseTuple(answer, "OO!", &branch.maker, &PyDict_Type, &children) ||
                      read_dict(treedef, children) < 0 || open_branch(treedef, branch) < 0;
        found = failed ? FOUND_ERROR : FOUND_BRANCH;
    }
    Py_DECREF(answer);
    return found;
}

/* For a child that its class alone does not settle. A container that is new becomes the last
 * branch. `index` is set for any container. */
static Py_NO_INLINE Found look_closer(Walker *walker, Met *met, Branch branch, Py_ssize_t *index) {
    TreeDef *treedef = walker->treedef;
    PyObject *object = branch.container, *flattener = Py_None;
    if (walker->walk->is_also_leaf) {
        int is_leaf = truth_of(PyObject_CallOneArg(walker->walk->is_also_leaf, object));
        if (is_leaf) return is_leaf < 0 ? FOUND_ERROR : FOUND_LEAF;
    }
    int is_for_python =
        met->kind->form == FORM_UNKNOWN ? 1 : is_unusual(walker, met, object, &flattener);
    if (is_for_python < 0) return FOUND_ERROR;
    if (!is_for_python && met->kind->form == FORM_STAYS) return FOUND_OTHER;

    if (reserve_indices(&walker->seen, walker->seen.count + 1) < 0) return FOUND_ERROR;
    Py_ssize_t *seen = index_of(&walker->seen, object);
    if (*seen >= 0 && (!walker->walk->unshares || treedef->branches[*seen].is_open)) {
        walker->has_repeats = true;
        *index = *seen;
        return FOUND_BRANCH;
    }
    branch.first = treedef->child_count;
    int is_read = is_for_python ? 0 : read_children(treedef, met->kind, object);
    if (is_read < 0) return FOUND_ERROR;
    if (is_read) {
        branch.kind = met->kind;
        branch.maker = (PyObject *)met->type;
        if (open_branch(treedef, branch) < 0) return FOUND_ERROR;
    } else {
        Found found = open_in_python(treedef, branch, flattener);
        if (found != FOUND_BRANCH) return found;
    }
    *index = *seen = treedef->branch_count - 1;
    return check_depth(walker) < 0 ? FOUND_ERROR : FOUND_BRANCH;
}

static int walk_from(Walker *walker, Py_ssize_t root) {
    TreeDef *treedef = walker->treedef;
    Walk *walk = walker->walk;
    Met *met = NULL; /* the class of one child is most often that of the next */
    for (Py_ssize_t at = root, position = 0;;) {
        Branch *branch = &treedef->branches[at];
        if (position == branch->count) {
            if (at == root) return 0;
            close_branch(treedef, at, walk->renews);
            walker->depth--;
            position = branch->position + 1;
            at = branch->parent;
            continue;
        }
        Py_ssize_t child = branch->first + position, index = 0, next = treedef->branch_count;
        PyObject *object = treedef->children[child].value;
        if (!met || met->type != Py_TYPE(object) ||
            (met->second && met->second != second_class_of(object))) {
            met = meet_class(walker, object);
        }
        Found found = FOUND_LEAF;
        if (!met) {
            found = FOUND_ERROR;
        } else if (met->kind->form == FORM_STAYS && met->kind->is_bare && !walk->is_also_leaf) {
            found = FOUND_OTHER;
        } else if (met->kind->form != FORM_TENSOR) {
            Branch inner = {.container = object, .parent = at, .position = position};
            found = look_closer(walker, met, inner, &index);
        }
        if (found == FOUND_ERROR || (found == FOUND_LEAF && RESERVE(walk->leaves, walk->leaf_room,
                                                                    treedef->child_count) < 0)) {
            locate_child(treedef, at, position);
            return -1;
        }
        position++;
        if (found == FOUND_LEAF) {
            walk->leaves[walk->leaf_count++] = object;
            treedef->children[child].role = CHILD_LEAF;
            treedef->children[child].index = treedef->leaf_count++;
            treedef->branches[at].has_leaves = true;
        } else if (found == FOUND_BRANCH) {
            treedef->children[child].role = CHILD_BRANCH;
            treedef->children[child].index = index;
            treedef->branches[at].has_branches = true;
            if (index == next) {
                at = next;
                position = 0;
                walker->depth++;
            }
        }
    }
}

/* A container that was met again gives its leaves to every container that holds it. */
static int spread_leaves(TreeDef *treedef, Py_ssize_t root) {
    /* The places that hold each branch form a list. 0 ends it, as no branch is held by child 0. */
    struct {
        Py_ssize_t holder, next;
    } *places = new_zeroed_block((size_t)treedef->child_count, sizeof *places);
    struct {
        Py_ssize_t place, pending;
    } *lists = new_zeroed_block((size_t)treedef->branch_count, sizeof *lists);
    Py_ssize_t pending = 0;
    for (Py_ssize_t at = root + 1; places && lists && at < treedef->branch_count; at++) {
        const Branch *branch = &treedef->branches[at];
        if (branch->has_leaves) lists[pending++].pending = at;
        for (Py_ssize_t child = branch->first; child < branch->first + branch->count; child++) {
            if (treedef->children[child].role != CHILD_BRANCH) continue;
            places[child].holder = at;
            places[child].next = lists[treedef->children[child].index].place;
            lists[treedef->children[child].index].place = child;
        }
    }
    while (pending) {
        Py_ssize_t place = lists[lists[--pending].pending].place;
        for (; place; place = places[place].next) {
            Branch *holder = &treedef->branches[places[place].holder];
            if (!holder->has_leaves) lists[pending++].pending = places[place].holder;
            holder->has_leaves = holder->is_rebuilt = true;
        }
    }
    int result = places && lists ? 0 : -1;
    free_block(places);
    free_block(lists);
    return result;
}

int flatten(TreeDef *treedef, Py_ssize_t first, Walk *walk) {
    Py_ssize_t root = treedef->branch_count;
    Branch trees = {
        .maker = (PyObject *)&PyDict_Type, .first = first, .parent = NO_BRANCH, .is_rebuilt = true};
    if (open_branch(treedef, trees) < 0) return -1;
    Walker walker; /* its arrays are left unset, as a small tree uses little of them */
    walker.treedef = treedef;
    walker.walk = walk;
    walker.depth = 0;
    walker.depth_limit = SURELY_SHALLOW;
    walker.has_repeats = false;
    walker.met_count = 0;
    init_indices(&walker.seen);
    int result = walk_from(&walker, root);
    free_block(walker.seen.table);
    for (size_t at = 0; at < Py_MIN(walker.met_count, RECENT_KINDS); at++) {
        release_met(walker.met[at]);
    }
    return result == 0 && walker.has_repeats ? spread_leaves(treedef, root) : result;
}
