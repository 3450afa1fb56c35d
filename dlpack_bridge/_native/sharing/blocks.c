/* Arenas and blocks as Python's objects. */
#include "sharing.h"

#ifdef __linux__

/* Below this, even new pages come within a millisecond. */
#define RELEASE_GIL_BLOCK_BYTES (2 << 20)

static PyObject *usage_as_tuple(Arena *arena) {
    Usage usage = usage_of(ledger_of(arena));
    return Py_BuildValue("(KKKK)", usage.held, usage.unread, usage.free, usage.capacity);
}

void *refuse_sharing(int error, Arena *arena, uint64_t size) {
    PyObject *usage = arena ? usage_as_tuple(arena) : Py_NewRef(Py_None);
    PyObject *none = usage ? call_hook(HOOK_REFUSE_SHARING, "(iKN)", error, size, usage) : NULL;
    Py_XDECREF(none);
    return NULL;
}

/* Arena(fd, grace): it takes over the descriptor, unless it raises. `grace` is in seconds. */
static PyObject *arena_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    int fd;
    double grace;
    if (!PyArg_ParseTuple(args, "id", &fd, &grace)) return NULL;
    ArenaObject *self = (ArenaObject *)type->tp_alloc(type, 0);
    int error = self ? open_arena(fd, (Word)(grace * 1e9), &self->arena) : 0;
    if (!error) return (PyObject *)self;
    Py_DECREF(self);
    return refuse_sharing(error, NULL, 0);
}

static void arena_dealloc(PyObject *self) {
    if (((ArenaObject *)self)->arena) close_arena(((ArenaObject *)self)->arena);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *arena_is_deserted(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(is_deserted(ledger_of(((ArenaObject *)self)->arena)));
}

static PyObject *arena_is_open(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(is_still_open(&ledger_of(((ArenaObject *)self)->arena)->file));
}

static PyMethodDef arena_methods[] = {
    {"is_open", arena_is_open, METH_NOARGS, NULL},
    {"redeem", redeem_handle, METH_O, NULL},
    {"is_deserted", arena_is_deserted, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject ArenaType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Arena",
    .tp_basicsize = sizeof(ArenaObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = arena_new,
    .tp_dealloc = arena_dealloc,
    .tp_methods = arena_methods,
};

Block *block_with(SharedHold *hold) {
    Block *block = PyObject_New(Block, &BlockType);
    if (block) {
        block->hold = hold;
    } else {
        release_hold(hold);
    }
    return block;
}

Block *new_shared_block(uint64_t size) {
    ArenaObject *home = expect_type(call_hook(HOOK_HOME_ARENA, "()"), &ArenaType);
    if (!home) return NULL;
    SharedHold *hold = NULL;
    PyThreadState *state = size >= RELEASE_GIL_BLOCK_BYTES ? PyEval_SaveThread() : NULL;
    int error = hold_new_block(home->arena, size, &hold);
    if (state) PyEval_RestoreThread(state);
    Block *block = error ? refuse_sharing(error, home->arena, size) : block_with(hold);
    Py_DECREF(home);
    return block;
}

bool lies_in(const Tensor *tensor, const Block *block) {
    uint64_t span = (uint64_t)tensor->extent.high - (uint64_t)tensor->extent.low;
    uint64_t offset = (uintptr_t)tensor->view.data + (uintptr_t)tensor->extent.low -
                      (uintptr_t)block->hold->start;
    return offset <= block->hold->grant.size && span <= block->hold->grant.size - offset;
}

Block *find_block(const Tensor *tensor, Block *likely) {
    if (!tensor->extent.size || tensor->view.device.device_type != kDLCPU) return NULL;
    if (tensor->owner && Py_IS_TYPE(tensor->owner, &BlockType)) likely = (Block *)tensor->owner;
    if (likely && lies_in(tensor, likely)) return (Block *)Py_NewRef(likely);
    /* Another framework's view shows only its address. */
    SharedHold *hold = hold_at(tensor->view.data);
    Block *block = hold ? block_with(hold) : NULL;
    if (block && !lies_in(tensor, block)) Py_CLEAR(block);
    return block;
}

static void block_dealloc(PyObject *self) {
    release_hold(((Block *)self)->hold);
    PyObject_Free(self);
}

static PyMethodDef block_methods[] = {
    {"handle", block_handle, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject BlockType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Block",
    .tp_basicsize = sizeof(Block),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = block_dealloc,
    .tp_call = view_in_block,
    .tp_methods = block_methods,
};

int add_sharing(PyObject *module) {
    bool failed = PyModule_AddType(module, &ArenaType) || PyModule_AddType(module, &BlockType) ||
                  PyModule_AddFunctions(module, handle_functions) ||
                  PyModule_AddIntMacro(module, ROW_LIMIT);
    return failed ? -1 : 0;
}
#else
int add_sharing(PyObject *Py_UNUSED(module)) {
    return 0;
}
#endif
