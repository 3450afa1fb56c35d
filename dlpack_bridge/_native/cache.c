/* Remembers Python's answers: the DispatchEntry of a type, and the Requirements of a call's
 * arguments or of a kernel's contract.
 *
 * The table is bounded, and is emptied when it fills. It refers to types weakly, and keeps only
 * arguments that are plain data or that Python calls constant. */
#include "conversion/conversion.h"

#define SLOT_BITS 11
#define HINT_BITS 8
#define SLOTS (1 << SLOT_BITS)
#define ENTRY_LIMIT (SLOTS / 2)

typedef struct {
    PyObject *answer; /* NULL in a free slot */
    PyObject *key;    /* a tuple of arguments, a weak reference to a type, or bytes */
    PyObject *kwnames;
    Hook hook;
} Cached;

static Cached table[SLOTS];
static Cached *latest[HOOK_COUNT];    /* most calls repeat the one before */
static Cached *hints[1 << HINT_BITS]; /* the last answer to the question at each address */
static int entry_count;
static _Atomic unsigned generation;

/* No Python code runs under the lock. */
#ifdef Py_GIL_DISABLED
static PyMutex mutex;
#define LOCK() PyMutex_Lock(&mutex)
#define UNLOCK() PyMutex_Unlock(&mutex)
#define IS_LIST(object) false /* another thread could change it */
#else
#define LOCK() (void)0
#define UNLOCK() (void)0
#define IS_LIST(object) PyList_CheckExact(object)
#endif

static Cached *slot_for(uint64_t hash) {
    return &table[hash * 0x9E3779B97F4A7C15u >> (64 - SLOT_BITS)];
}

static Cached *next_slot(Cached *cached) {
    return cached + 1 == table + SLOTS ? table : cached + 1;
}

static void release_entry(Cached cached) {
    Py_XDECREF(cached.answer);
    Py_XDECREF(cached.key);
    Py_XDECREF(cached.kwnames);
}

/* A release can run any code, so each entry leaves the table first. */
static void empty_the_table(void) {
    for (Cached *slot = table; slot < table + SLOTS; slot++) {
        LOCK();
        Cached cached = *slot;
        *slot = (Cached){0};
        entry_count -= cached.answer != NULL;
        UNLOCK();
        release_entry(cached);
    }
}

/* Steals the entry's references. An answer from before the last `forget` may be out of date. */
static void remember(uint64_t hash, Cached cached, unsigned asked_in) {
    LOCK();
    bool full = entry_count >= ENTRY_LIMIT;
    bool kept = !full && asked_in == atomic_load(&generation);
    if (kept) {
        Cached *slot = slot_for(hash);
        while (slot->answer) slot = next_slot(slot);
        *slot = cached;
        entry_count++;
    }
    UNLOCK();
    if (!kept) release_entry(cached);
    if (full) empty_the_table();
}

static DLB_RARE PyObject *ask_for_entry(PyObject *type) {
    unsigned asked_in = atomic_load(&generation);
    PyObject *key = PyWeakref_NewRef(type, NULL);
    PyObject *entry =
        key ? expect_type(call_hook(HOOK_ENTRY_FOR, "(O)", type), &DispatchEntryType) : NULL;
    if (entry) {
        remember((uintptr_t)type, (Cached){Py_NewRef(entry), key, NULL, HOOK_ENTRY_FOR}, asked_in);
    } else {
        Py_XDECREF(key);
    }
    return entry;
}

DispatchEntry *dispatch_entry(PyObject *source) {
    PyObject *type = (PyObject *)Py_TYPE(source);
    LOCK();
    Cached *cached = slot_for((uintptr_t)type);
    while (cached->answer && !(cached->hook == HOOK_ENTRY_FOR && refers_to(cached->key, type))) {
        cached = next_slot(cached);
    }
    PyObject *entry = Py_XNewRef(cached->answer);
    UNLOCK();
    return (DispatchEntry *)(entry ? entry : ask_for_entry(type));
}

static bool has_words(const Cached *cached, Hook hook, const int64_t *words, Py_ssize_t count) {
    if (cached->hook != hook ||
        PyBytes_GET_SIZE(cached->key) != count * (Py_ssize_t)sizeof *words) {
        return false;
    }
    /* Word by word: a wider load would stall, as they have only just been stored. */
    for (int64_t at = 0, kept; at < count; at++) {
        memcpy(&kept, PyBytes_AS_STRING(cached->key) + at * (int64_t)sizeof kept, sizeof kept);
        if (kept != words[at]) return false;
    }
    return true;
}

static uint64_t hash_of_words(Hook hook, const int64_t *words, Py_ssize_t count) {
    uint64_t hash = hook;
    for (Py_ssize_t at = 0; at < count; at++) hash = hash * 31 + (uint64_t)words[at];
    return hash;
}

PyObject *recall_words(Hook hook, const int64_t *words, Py_ssize_t count,
                       PyObject *(*ask)(const void *), const void *question) {
    LOCK();
    Cached **hint = &hints[(uintptr_t)question * 0x9E3779B97F4A7C15u >> (64 - HINT_BITS)],
           *cached = *hint;
    if (!cached || !cached->answer || !has_words(cached, hook, words, count)) {
        cached = slot_for(hash_of_words(hook, words, count));
        while (cached->answer && !has_words(cached, hook, words, count)) cached = next_slot(cached);
        *hint = cached;
    }
    PyObject *answer = Py_XNewRef(cached->answer);
    UNLOCK();
    if (answer) return answer;
    unsigned asked_in = atomic_load(&generation);
    PyObject *key =
        PyBytes_FromStringAndSize((const char *)words, count * (Py_ssize_t)sizeof *words);
    if (key && (answer = ask(question))) {
        remember(hash_of_words(hook, words, count), (Cached){Py_NewRef(answer), key, NULL, hook},
                 asked_in);
    } else {
        Py_XDECREF(key);
    }
    return answer;
}

/* Integers and text are compared by value, as are sequences of them; all else by identity. */
static bool is_sequence(PyObject *value) {
    return PyTuple_Check(value) || IS_LIST(value);
}

static uint64_t hash_of_item(PyObject *item) {
    if (PyUnicode_CheckExact(item) || PyLong_CheckExact(item)) {
        return (uint64_t)Py_TYPE(item)->tp_hash(item);
    }
    return (uintptr_t)item;
}

static uint64_t hash_of_value(PyObject *value) {
    if (!is_sequence(value)) return hash_of_item(value);
    uint64_t hash = 0;
    for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(value); at++) {
        hash = hash * 1000003 + hash_of_item(PySequence_Fast_GET_ITEM(value, at));
    }
    return hash;
}

static bool same_item(PyObject *a, PyObject *b) {
    if (a == b) return true;
    if (Py_TYPE(a) != Py_TYPE(b) || !(PyUnicode_CheckExact(a) || PyLong_CheckExact(a))) {
        return false;
    }
    PyObject *equal = Py_TYPE(a)->tp_richcompare(a, b, Py_EQ);
    Py_XDECREF(equal);
    return equal == Py_True;
}

static Py_NO_INLINE bool equal_values(PyObject *a, PyObject *b) {
    if (Py_TYPE(a) != Py_TYPE(b)) return false;
    if (!is_sequence(a)) return same_item(a, b);
    Py_ssize_t count = PySequence_Fast_GET_SIZE(a);
    if (count != PySequence_Fast_GET_SIZE(b)) return false;
    PyObject **ours = PySequence_Fast_ITEMS(a), **theirs = PySequence_Fast_ITEMS(b);
    for (Py_ssize_t at = 0; at < count; at++) {
        if (!same_item(ours[at], theirs[at])) return false;
    }
    return true;
}

/* Each call site has its own tuple of keywords, but Python interns the names in it. */
static inline bool same_keywords(PyObject *a, PyObject *b) {
    if (a == b) return true;
    if (!a || !b || PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(a); at++) {
        if (PyTuple_GET_ITEM(a, at) != PyTuple_GET_ITEM(b, at)) return equal_values(a, b);
    }
    return true;
}

static inline bool answers(const Cached *cached, Hook hook, PyObject *const *args, Py_ssize_t count,
                           PyObject *kwnames) {
    if (!cached->answer || cached->hook != hook || PyTuple_GET_SIZE(cached->key) != count) {
        return false;
    }
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *kept = PyTuple_GET_ITEM(cached->key, at);
        if (kept != args[at] && !equal_values(kept, args[at])) return false;
    }
    return same_keywords(cached->kwnames, kwnames);
}

static uint64_t hash_of_call(Hook hook, PyObject *const *args, Py_ssize_t count) {
    uint64_t hash = hook;
    for (Py_ssize_t at = 0; at < count; at++) hash = hash * 8191 + hash_of_value(args[at]);
    return hash;
}

static int is_constant_item(PyObject *item) {
    if (item == Py_None || PyBool_Check(item) || PyLong_CheckExact(item) ||
        PyUnicode_CheckExact(item)) {
        return 1;
    }
    PyObject *answer = call_hook(HOOK_IS_CONSTANT, "(O)", item);
    Py_XDECREF(answer);
    return answer ? answer == Py_True : -1;
}

/* 1, 0, or -1 on error. */
static int is_constant(PyObject *value) {
    if (!is_sequence(value)) return is_constant_item(value);
    bool plain = PyTuple_CheckExact(value) || PyList_CheckExact(value);
    int constant = plain ? 1 : is_constant_item((PyObject *)Py_TYPE(value));
    for (Py_ssize_t at = 0; constant == 1 && at < PySequence_Fast_GET_SIZE(value); at++) {
        constant = is_constant_item(PySequence_Fast_GET_ITEM(value, at));
    }
    return constant;
}

/* The arguments with their lists copied, so that the key is what the hook saw. */
static PyObject *snapshot(PyObject *const *args, Py_ssize_t count) {
    PyObject *key = PyTuple_New(count);
    for (Py_ssize_t at = 0; key && at < count; at++) {
        PyObject *value = IS_LIST(args[at]) ? PySequence_List(args[at]) : Py_NewRef(args[at]);
        PyTuple_SET_ITEM(key, at, value);
        if (!value) Py_CLEAR(key);
    }
    return key;
}

static DLB_RARE PyObject *ask_python(Hook hook, PyObject *const *args, Py_ssize_t nargs,
                                     Py_ssize_t count, PyObject *kwnames) {
    unsigned asked_in = atomic_load(&generation);
    PyObject *function = find_function(hook), *key = function ? snapshot(args, count) : NULL;
    if (!key) return NULL;
    PyObject **values = PySequence_Fast_ITEMS(key);
    PyObject *answer = PyObject_Vectorcall(function, values, (size_t)nargs, kwnames);
    int constant = answer ? 1 : -1;
    for (Py_ssize_t at = 0; constant == 1 && at < count; at++) constant = is_constant(values[at]);
    if (constant == 1) {
        Cached cached = {Py_NewRef(answer), Py_NewRef(key), Py_XNewRef(kwnames), hook};
        remember(hash_of_call(hook, values, count), cached, asked_in);
    }
    Py_DECREF(key);
    if (constant < 0) Py_CLEAR(answer);
    return answer;
}

static Py_NO_INLINE Cached *search(Hook hook, PyObject *const *args, Py_ssize_t count,
                                   PyObject *kwnames) {
    Cached *cached = slot_for(hash_of_call(hook, args, count));
    while (cached->answer && !answers(cached, hook, args, count, kwnames))
        cached = next_slot(cached);
    return latest[hook] = cached;
}

/* Some values are made anew at each call, and are looked up as a constant that means the same: a
 * set of dtypes as a tuple, a device object as the first that was equal to it, and a framework's
 * stream as its handle. `__dlpack__` takes only the handle itself. */
static PyObject *constant_for(Hook hook, PyObject *keyword, PyObject *value) {
    if (PyAnySet_CheckExact(value) && !PyUnicode_Compare(keyword, names[NAME_dtype])) {
        return PySequence_Tuple(value);
    }
    bool is_device = !PyUnicode_Compare(keyword, names[NAME_device]);
    bool is_stream = hook != HOOK_DLPACK && !PyUnicode_Compare(keyword, names[NAME_stream]);
    if (value == Py_None || PyUnicode_Check(value) || PyLong_Check(value) ||
        !(is_device || is_stream)) {
        return Py_NewRef(value);
    }
    PyObject *canonical = find_function(is_device ? HOOK_CANONICAL_DEVICE : HOOK_STREAM_HANDLE);
    return canonical ? PyObject_CallOneArg(canonical, value) : NULL;
}

/* The arguments with one such value replaced. NULL with no exception: the call has none. */
static PyObject *with_a_constant(Hook hook, PyObject *const *args, Py_ssize_t nargs,
                                 Py_ssize_t count, PyObject *kwnames) {
    for (Py_ssize_t at = nargs; at < count; at++) {
        PyObject *constant = constant_for(hook, PyTuple_GET_ITEM(kwnames, at - nargs), args[at]);
        if (constant == args[at]) {
            Py_DECREF(constant);
            continue;
        }
        PyObject *values = constant ? snapshot(args, count) : NULL;
        if (!values) Py_XDECREF(constant);
        if (values && PyTuple_SetItem(values, at, constant) < 0) Py_CLEAR(values);
        return values;
    }
    return NULL;
}

static Py_NO_INLINE PyObject *recall_anew(Hook hook, PyObject *const *args, Py_ssize_t nargs,
                                          Py_ssize_t count, PyObject *kwnames) {
    PyObject *values = with_a_constant(hook, args, nargs, count, kwnames);
    if (!values) return PyErr_Occurred() ? NULL : ask_python(hook, args, nargs, count, kwnames);
    PyObject *answer = recall(hook, PySequence_Fast_ITEMS(values), nargs, kwnames);
    Py_DECREF(values);
    return answer;
}

PyObject *recall(Hook hook, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames) {
    Py_ssize_t count = nargs + (kwnames ? PyTuple_GET_SIZE(kwnames) : 0);
    LOCK();
    Cached *cached = latest[hook];
    if (!cached || !answers(cached, hook, args, count, kwnames)) {
        cached = search(hook, args, count, kwnames);
    }
    PyObject *answer = Py_XNewRef(cached->answer);
    UNLOCK();
    return answer ? answer : recall_anew(hook, args, nargs, count, kwnames);
}

static PyObject *forget(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    atomic_fetch_add(&generation, 1);
    empty_the_table();
    Py_RETURN_NONE;
}

static PyObject *get_entry(PyObject *Py_UNUSED(module), PyObject *source) {
    return (PyObject *)dispatch_entry(source);
}

PyMethodDef cache_functions[] = {
    {"forget", forget, METH_NOARGS, NULL},
    {"dispatch_entry", get_entry, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
