/* What travels in the place of a tensor: a handle for its block, and the geometry within that.
 *
 * A tensor pickles as a call of its block with the geometry. Pickle writes each object once, so a
 * message has one handle for each block, and with it one ticket. Both are arrays of words that end
 * in a checksum. They are not for storing, and may change in any release. */
#include "sharing.h"

#ifdef __linux__
#include <errno.h>
#include <unistd.h>

#define WORDS(type) (sizeof(type) / sizeof(Word))

typedef struct {
    Word pid, fd, device, inode; /* where the sender has the file open */
    Word token;
    Ticket ticket;
    Word checksum;
} Handle;

typedef struct {
    Word generation, offset, flags;
    DLDataType dtype;
    int32_t ndim;
    int64_t dims[2 * DLB_MAX_NDIM + 1]; /* the shape, the strides and the checksum */
} Geometry;

static size_t words_of_geometry(int32_t ndim) {
    return WORDS(Geometry) - 2 * (size_t)(DLB_MAX_NDIM - ndim);
}

/* Each step can be undone, so a change to any one word changes the sum. */
static Word checksum_of(const void *words, size_t count) {
    Word sum = count, word;
    for (size_t at = 0; at < count; at++) {
        memcpy(&word, (const char *)words + at * sizeof word, sizeof word);
        sum = (sum ^ word) * 0x9E3779B97F4A7C15u;
        sum ^= sum >> 32;
    }
    return sum;
}

static PyObject *sealed(void *words, size_t count) {
    Word sum = checksum_of(words, count - 1);
    memcpy((char *)words + (count - 1) * sizeof sum, &sum, sizeof sum);
    return PyBytes_FromStringAndSize(words, (Py_ssize_t)(count * sizeof sum));
}

static void *refuse_damage(const char *fault) {
    return raise_error(HOOK_INVALID_TENSOR_ERROR,
                       "the handle of a shared tensor is damaged, as %s; pass the message on whole "
                       "and unchanged",
                       fault);
}

/* Copies `least` to `most` words, and returns how many. 0 is an error. */
static size_t unseal(PyObject *bytes, void *words, size_t least, size_t most) {
    size_t size = PyBytes_Check(bytes) ? (size_t)PyBytes_GET_SIZE(bytes) : 0;
    size_t count = size / sizeof(Word);
    if (size % sizeof(Word) || count < least || count > most) {
        refuse_damage("its length is wrong");
        return 0;
    }
    Word sum = checksum_of(memcpy(words, PyBytes_AS_STRING(bytes), size), count - 1);
    if (!memcmp((char *)words + size - sizeof sum, &sum, sizeof sum)) return count;
    refuse_damage("its checksum is wrong");
    return 0;
}

PyObject *block_handle(PyObject *block, PyObject *Py_UNUSED(nothing)) {
    SharedHold *hold = ((Block *)block)->hold;
    const Ledger *ledger = ledger_of(hold->arena);
    Handle handle = {.pid = (Word)getpid(),
                     .fd = (Word)ledger->file.fd,
                     .device = ledger->file.device,
                     .inode = ledger->file.inode,
                     .token = ledger->table->token};
    int error = ticket_for(hold, &handle.ticket);
    return error ? refuse_sharing(error, hold->arena, 0) : sealed(&handle, WORDS(Handle));
}

static bool read_handle(PyObject *bytes, Handle *handle) {
    return unseal(bytes, handle, WORDS(Handle), WORDS(Handle)) != 0;
}

/* sender_of(handle): (pid, fd, (device, inode)) */
static PyObject *sender_of(PyObject *Py_UNUSED(module), PyObject *bytes) {
    Handle handle;
    if (!read_handle(bytes, &handle)) return NULL;
    return Py_BuildValue("KK(KK)", handle.pid, handle.fd, handle.device, handle.inode);
}

PyObject *redeem_handle(PyObject *self, PyObject *bytes) {
    Arena *arena = ((ArenaObject *)self)->arena;
    Handle handle;
    SharedHold *hold = NULL;
    if (!read_handle(bytes, &handle)) return NULL;
    bool is_ours = handle.token == ledger_of(arena)->table->token;
    int error = is_ours ? hold_by_ticket(arena, &handle.ticket, &hold) : EPROTO;
    return error ? refuse_sharing(error, arena, 0) : (PyObject *)block_with(hold);
}

static PyObject *geometry_in(const Block *block, const Tensor *tensor) {
    Geometry geometry;
    geometry.generation = block->hold->grant.generation;
    geometry.offset = (Word)((char *)tensor->view.data - block->hold->start);
    geometry.flags = forwarded_flags(tensor);
    geometry.dtype = tensor->view.dtype;
    geometry.ndim = tensor->view.ndim;
    memcpy(geometry.dims, tensor->dims, 2 * (size_t)geometry.ndim * sizeof(int64_t));
    return sealed(&geometry, words_of_geometry(geometry.ndim));
}

PyObject *view_in_block(PyObject *self, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    const SharedHold *hold = ((Block *)self)->hold;
    PyObject *bytes;
    Geometry geometry;
    if (!PyArg_UnpackTuple(args, "Block", 1, 1, &bytes)) return NULL;
    size_t count = unseal(bytes, &geometry, words_of_geometry(0), WORDS(Geometry));
    if (!count) return NULL;
    int32_t ndim = geometry.ndim;
    if (ndim < 0 || ndim > DLB_MAX_NDIM || count != words_of_geometry(ndim)) {
        return refuse_damage("its length is wrong");
    }
    if (geometry.generation != hold->grant.generation) {
        return refuse_damage("the tensor is of another message");
    }
    DLTensor descriptor = {.data = (void *)((uintptr_t)hold->start + (uintptr_t)geometry.offset),
                           .device = {kDLCPU, 0},
                           .ndim = ndim,
                           .dtype = geometry.dtype,
                           .shape = geometry.dims,
                           .strides = geometry.dims + ndim};
    Tensor *tensor =
        tensor_from_descriptor(&descriptor, geometry.flags & (TENSOR_READ_ONLY | TENSOR_PADDED));
    if (!tensor) return NULL;
    if (!lies_in(tensor, (Block *)self)) {
        Py_DECREF(tensor);
        return refuse_damage("the tensor reaches outside its block");
    }
    set_owner(tensor, self);
    return (PyObject *)tensor;
}

/* The reducer of every Tensor, in multiprocessing's pickler alone. */
static PyObject *reduce_for_sending(PyObject *Py_UNUSED(module), PyObject *object) {
    Tensor *tensor = expect_type(Py_NewRef(object), &TensorType);
    if (!tensor) return NULL;
    Block *block = check_readable(tensor) < 0 ? NULL : find_block(tensor, NULL);
    PyObject *geometry = block ? geometry_in(block, tensor) : NULL;
    PyObject *result = geometry ? Py_BuildValue("O(N)", block, geometry) : NULL;
    /* A reducer is not told the protocol, and what is made for 4 suits them all. */
    if (!result && !PyErr_Occurred()) result = call_hook(HOOK_REDUCE, "(Oi)", tensor, 4);
    Py_XDECREF(block);
    Py_DECREF(tensor);
    return result;
}

PyMethodDef handle_functions[] = {
    {"sender_of", sender_of, METH_O, NULL},
    {"reduce_for_sending", reduce_for_sending, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
#endif
