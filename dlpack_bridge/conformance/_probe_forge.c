// Memory, deleters, capsule destructors and table slots of forged tensors.
#include "_probe.h"

#include <stdatomic.h>
#ifndef _WIN32
#include <sys/mman.h>
#endif

enum { ALIGNMENT = 256, QUARANTINE = 64, POISON = 0xDD };

typedef struct Export Export;

// Held by the Block and by each live export. It is plain C memory, so no deleter needs the GIL.
typedef struct {
    atomic_size_t holders, deleter_calls, retired;
    // Released exports linger here, so that a second deleter call is counted instead of crashing.
    _Atomic(Export *) quarantine[QUARANTINE];
    int clears_error, is_mapped;
    Py_ssize_t size;
    char *bytes;
} Memory;

// The payload is the managed struct, then its shape and strides.
struct Export {
    Memory *memory;
    size_t size;
    atomic_int released;
    int versioned;
    int64_t payload[];
};

typedef struct {
    PyObject_HEAD
    Memory *memory;
} Block;

// The sizes of all live mappings, which a cap on the library's memory must leave out.
static atomic_size_t mapped;

#ifdef _WIN32
enum { CAN_MAP = 0 };  // calloc leaves a large block untouched too, but must commit it
static char *map(size_t Py_UNUSED(size)) {
    return NULL;
}
static void unmap(char *Py_UNUSED(bytes), size_t Py_UNUSED(size)) {}
#else
enum { CAN_MAP = 1 };
static char *map(size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (bytes == MAP_FAILED) return NULL;
#ifdef MADV_NOHUGEPAGE
    madvise(bytes, size, MADV_NOHUGEPAGE);  // or each element would take 2 MiB
#endif
    atomic_fetch_add(&mapped, size);
    return bytes;
}
static void unmap(char *bytes, size_t size) {
    munmap(bytes, size);
    atomic_fetch_sub(&mapped, size);
}
#endif

static void let_go(Memory *memory) {
    if (atomic_fetch_sub(&memory->holders, 1) != 1) return;
    for (int i = 0; i < QUARANTINE; i++) free(atomic_load(&memory->quarantine[i]));
    if (memory->is_mapped) unmap(memory->bytes, (size_t)memory->size);
    free(memory);
}

static Export *export_of(void *managed) {
    return (Export *)((char *)managed - offsetof(Export, payload));
}

static void release(Export *export) {
    if (atomic_exchange(&export->released, 1)) return;
    // Whoever reads the shape or strides after the deleter must not get away with it.
    size_t head = export->versioned ? sizeof(DLManagedTensorVersioned) : sizeof(DLManagedTensor);
    memset((char *)export->payload + head, POISON, export->size - head);
    Memory *memory = export->memory;
    size_t slot = atomic_fetch_add(&memory->retired, 1) % QUARANTINE;
    free(atomic_exchange(&memory->quarantine[slot], export));
    let_go(memory);
}

static void counting_deleter(void *managed) {
    Export *export = export_of(managed);
    atomic_fetch_add(&export->memory->deleter_calls, 1);
    if (export->memory->clears_error && Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        PyErr_Clear();
        PyGILState_Release(state);
    }
    release(export);
}

static int is_unconsumed(PyObject *capsule) {
    return PyCapsule_IsValid(capsule, "dltensor") ||
           PyCapsule_IsValid(capsule, "dltensor_versioned");
}

// Returns 0 if the tensor has no deleter.
static int delete_managed(void *managed, int versioned) {
    Deleter deleter = versioned ? (Deleter)((DLManagedTensorVersioned *)managed)->deleter
                                : (Deleter)((DLManagedTensor *)managed)->deleter;
    if (!deleter) return 0;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    deleter(managed);
    PyErr_Restore(type, value, traceback);
    return 1;
}

// The destructor of a capsule around the export of a library that has no Python.
static void destroy_foreign(PyObject *capsule) {
    if (!is_unconsumed(capsule)) return;
    const char *name = PyCapsule_GetName(capsule);
    delete_managed(PyCapsule_GetPointer(capsule, name), strcmp(name, "dltensor") != 0);
}

static void destroy_forged(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    // The context is the name it was made with: if that still stands, nobody took the tensor.
    if (!is_unconsumed(capsule) && name != PyCapsule_GetContext(capsule)) return;
    Export *export = export_of(PyCapsule_GetPointer(capsule, name));
    if (!is_unconsumed(capsule) || !delete_managed(export->payload, export->versioned)) {
        release(export);
    }
}

static PyObject *block_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Py_ssize_t size;
    int clears_error, sparse;
    if (!PyArg_ParseTuple(args, "npp", &size, &clears_error, &sparse)) return NULL;
    if (size < 0) return PyErr_Format(PyExc_ValueError, "nbytes is %zd; it must be >= 0", size);
    int is_mapped = CAN_MAP && sparse && size;
    Memory *memory = calloc(1, sizeof(Memory) + ALIGNMENT + (is_mapped ? 0 : (size_t)size));
    if (!memory) return PyErr_NoMemory();
    char *start = (char *)(memory + 1);
    memory->bytes = start + (ALIGNMENT - (uintptr_t)start % ALIGNMENT);
    if (is_mapped && !(memory->bytes = map((size_t)size))) {
        free(memory);
        return PyErr_Format(PyExc_MemoryError, "cannot map %zd bytes", size);
    }
    memory->is_mapped = is_mapped;
    memory->size = size;
    memory->clears_error = clears_error;
    atomic_store(&memory->holders, 1);
    Block *self = (Block *)type->tp_alloc(type, 0);
    if (self) {
        self->memory = memory;
    } else {
        let_go(memory);
    }
    return (PyObject *)self;
}

static void block_dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    let_go(((Block *)self)->memory);
    type->tp_free(self);
    Py_DECREF(type);
}

static int block_buffer(PyObject *self, Py_buffer *view, int flags) {
    Memory *memory = ((Block *)self)->memory;
    return PyBuffer_FillInfo(view, self, memory->bytes, memory->size, 0, flags);
}

static PyObject *block_export(PyObject *self, PyObject *args) {
    int versioned;
    unsigned int words;
    if (!PyArg_ParseTuple(args, "pI", &versioned, &words)) return NULL;
    size_t size = (versioned ? sizeof(DLManagedTensorVersioned) : sizeof(DLManagedTensor)) +
                  words * sizeof(int64_t);
    Export *export = calloc(1, sizeof(Export) + size);
    if (!export) return PyErr_NoMemory();
    export->memory = ((Block *)self)->memory;
    export->size = size;
    export->versioned = versioned;
    atomic_fetch_add(&export->memory->holders, 1);
    return PyLong_FromVoidPtr(export->payload);
}

static PyObject *block_deleter_calls(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromSize_t(atomic_load(&((Block *)self)->memory->deleter_calls));
}

static PyObject *make_capsule(PyObject *Py_UNUSED(module), PyObject *args) {
    void *pointer, *name, *destroy;
    if (!PyArg_ParseTuple(args, "O&O&O&", to_pointer, &pointer, to_pointer, &name, to_pointer,
                          &destroy)) {
        return NULL;
    }
    PyObject *capsule = PyCapsule_New(pointer, name, (PyCapsule_Destructor)(uintptr_t)destroy);
    if (capsule && destroy) PyCapsule_SetContext(capsule, name);
    return capsule;
}

static PyObject *mapped_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromSize_t(atomic_load(&mapped));
}

static PyObject *immortal(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &bytes, &size)) return NULL;
    char *copy = calloc(1, (size_t)size + 1);
    return copy ? PyLong_FromVoidPtr(memcpy(copy, bytes, (size_t)size)) : PyErr_NoMemory();
}

static int slot_allocate(void *Py_UNUSED(prototype), void **out, void *context,
                         void (*set_error)(void *, const char *, const char *)) {
    *out = NULL;
    set_error(context, "BufferError", "a forged producer allocates nothing");
    return -1;
}

static int ask(PyObject *producer, const char *method, void **out) {
    PyObject *address = PyObject_CallMethod(producer, method, NULL);
    int ok = address && to_pointer(address, out);
    Py_XDECREF(address);
    return ok ? 0 : -1;
}

static int slot_export(void *producer, void **out) {
    return ask(producer, "_table_export", out);
}

static int slot_import(DLManagedTensorVersioned *managed, void **out) {
    *out = NULL;
    if (managed->deleter) managed->deleter(managed);
    PyErr_SetString(PyExc_BufferError, "a forged producer imports nothing");
    return -1;
}

static int slot_borrow(void *producer, DLTensor *out) {
    void *tensor;
    if (ask(producer, "_table_borrow", &tensor) < 0) return -1;
    *out = *(DLTensor *)tensor;
    return 0;
}

static int slot_stream(int32_t Py_UNUSED(type), int32_t Py_UNUSED(id), void **out) {
    *out = NULL;
    return 0;
}

static void slot_trap(void) {
    Py_FatalError("called a slot of a table whose major version is not 1");
}

static PyMethodDef block_methods[] = {
    {"export", block_export, METH_VARARGS, NULL},
    {"deleter_calls", block_deleter_calls, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot block_slots[] = {
    {Py_tp_new, block_new},
    {Py_tp_dealloc, block_dealloc},
    {Py_tp_methods, block_methods},
    {Py_bf_getbuffer, block_buffer},
    {0, NULL},
};
static PyType_Spec block_spec = {"dlpack_bridge.conformance._probe.Block", sizeof(Block), 0,
                                 Py_TPFLAGS_DEFAULT, block_slots};
static PyMethodDef functions[] = {
    {"make_capsule", make_capsule, METH_VARARGS, NULL},
    {"mapped_bytes", mapped_bytes, METH_NOARGS, NULL},
    {"immortal", immortal, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static int add(PyObject *module, const char *name, PyObject *value) {
    int status = PyModule_AddObjectRef(module, name, value);
    Py_XDECREF(value);
    return status;
}

#define ADDRESS(function) PyLong_FromVoidPtr((void *)(uintptr_t)(function))

int add_forge(PyObject *module) {
    if (PyModule_AddFunctions(module, functions) < 0 ||
        add(module, "Block", PyType_FromSpec(&block_spec)) < 0 ||
        add(module, "DESTROY_FORGED", ADDRESS(destroy_forged)) < 0 ||
        add(module, "DESTROY_FOREIGN", ADDRESS(destroy_foreign)) < 0 ||
        add(module, "TRAP", ADDRESS(slot_trap)) < 0 ||
        add(module, "DELETER", ADDRESS(counting_deleter)) < 0) {
        return -1;
    }
    return add(module, "SLOTS",
               Py_BuildValue("NNNNN", ADDRESS(slot_allocate), ADDRESS(slot_export),
                             ADDRESS(slot_import), ADDRESS(slot_borrow), ADDRESS(slot_stream)));
}
