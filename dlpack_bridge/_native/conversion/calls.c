/* The public calls. They differ only in the hook that turns their arguments into a Requirements. */
#include "conversion.h"

Requirements *recall_requirements(Hook hook, PyObject *const *args, Py_ssize_t nargs,
                                  PyObject *kwnames) {
    PyObject *reqs = recall(hook, args, nargs, kwnames);
    return reqs && Py_TYPE(reqs)->tp_base == &RequirementsType
               ? (Requirements *)reqs
               : expect_type(reqs, &RequirementsType);
}

/* Steals `reqs`. */
static PyObject *meet(Requirements *reqs, PyObject *source) {
    if (!reqs) return NULL;
    PyObject *result = convert_source(reqs, source);
    Py_DECREF(reqs);
    return result;
}

/* The source comes first, and the other arguments say what is needed of it. */
#define CALL(name, hook, least, most)                                                     \
    static DLB_FLATTEN PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *args, \
                                      Py_ssize_t nargs, PyObject *kwnames) {              \
        if (check_positional(#name, nargs, least, most) < 0) return NULL;                 \
        return meet(recall_requirements(hook, args + 1, nargs - 1, kwnames), args[0]);    \
    }

PyDoc_STRVAR(from_dlpack_doc,
             "from_dlpack(x, /, *, device=None, copy=None, stream=None, non_overlapping=False, "
             "dense=False)\n--\n\n"
             "Import `x` as a validated `Tensor`, with its strides exactly as they are.\n\n"
             "Parameters\n----------\n"
             "x, device, copy, stream\n"
             "    As in `convert`.\n"
             "non_overlapping, dense\n"
             "    Raise a `LayoutError` unless the layout has that property.\n\n"
             "Examples\n--------\n"
             ">>> from_dlpack(numpy.zeros((2, 3)).T).strides\n"
             "(1, 3)");
CALL(from_dlpack, HOOK_FROM_DLPACK, 1, 1)

PyDoc_STRVAR(
    to_dlpack_doc,
    "to_dlpack(x, /, *, legacy=False, copy=None, stream=None)\n--\n\n"
    "Export `x` as a capsule. Shape (1,) leaves with strides (1,); no other stride changes.\n\n"
    "Parameters\n----------\n"
    "x, copy, stream\n"
    "    As in `convert`.\n"
    "legacy\n"
    "    Make a capsule with no version or flags. Read-only memory is then copied.\n\n"
    "Examples\n--------\n"
    ">>> from_dlpack(to_dlpack(numpy.arange(3)[::-1])).strides\n"
    "(-1,)");
CALL(to_dlpack, HOOK_TO_DLPACK, 1, 1)

#define CONVERT_ARGUMENTS 9 /* `to` and the keywords */

PyObject *usual_like(const DispatchEntry *entry, PyObject *source) {
    int is_usual = !entry->like             ? 0
                   : entry->is_usual.object ? affirms(&entry->is_usual, source)
                                            : 1;
    return is_usual > 0 ? Py_NewRef(entry->like) : NULL;
}

PyObject *target_of(const DispatchEntry *entry, PyObject *source) {
    PyObject *key = usual_like(entry, source);
    return key || PyErr_Occurred() ? key : call_hook(HOOK_LIKE, "(O)", source);
}

static Py_NO_INLINE DLB_FLATTEN Requirements *recall_for_any_target(PyObject *const *args,
                                                                    Py_ssize_t nargs,
                                                                    PyObject *kwnames) {
    Py_ssize_t count = nargs + (kwnames ? PyTuple_GET_SIZE(kwnames) : 0), at = 0;
    while (!nargs && at < count && PyUnicode_Compare(PyTuple_GET_ITEM(kwnames, at), names[NAME_to]))
        at++;
    if (at == count || count > CONVERT_ARGUMENTS || names_a_target(args[at])) {
        return recall_requirements(HOOK_CONVERT, args, nargs, kwnames);
    }
    DispatchEntry *entry = dispatch_entry(args[at]);
    PyObject *key = entry ? target_of(entry, args[at]) : NULL, *values[CONVERT_ARGUMENTS];
    Py_XDECREF(entry);
    if (!key) return NULL;
    for (Py_ssize_t each = 0; each < count; each++) values[each] = each == at ? key : args[each];
    Requirements *reqs = recall_requirements(HOOK_CONVERT, values, nargs, kwnames);
    Py_DECREF(key);
    return reqs;
}

PyDoc_STRVAR(
    convert_doc,
    "convert(x, /, to, *, device=None, copy=None, stream=None, assume_no_writes=False, dtype=None, "
    "narrow=False, order=None, detach=False)\n--\n\n"
    "Return `x` as a tensor of the framework `to`, sharing its memory if that is safe.\n\n"
    "Parameters\n----------\n"
    "x\n"
    "    A tensor, a capsule, a buffer, a data frame, a list or any other kind of array.\n"
    "to\n"
    "    A name, a module, a tensor type, or a tensor whose framework and device to take.\n"
    "device\n"
    "    Where the result must be. Without it the data stays where it is.\n"
    "copy\n"
    "    None copies only if it must, True always, and False raises instead.\n"
    "stream\n"
    "    The stream on which you will use a device tensor.\n"
    "assume_no_writes\n"
    "    Promises that nobody writes to the memory, so that even JAX may share it.\n"
    "dtype, narrow\n"
    "    Cast to `dtype`, or from a 64-bit dtype that the target lacks to its 32-bit one.\n"
    "    A value that does not fit is a `DTypeError`.\n"
    "order\n"
    "    The layout that the result must have, as in `require`.\n"
    "detach\n"
    "    Leaves behind a gradient or a trace, which is otherwise refused.\n\n"
    "Examples\n--------\n"
    ">>> convert(numpy.arange(3)[::-1], \"torch\", dtype=\"float32\")\n"
    "tensor([2., 1., 0.])");

static DLB_FLATTEN PyObject *convert(PyObject *Py_UNUSED(module), PyObject *const *args,
                                     Py_ssize_t nargs, PyObject *kwnames) {
    if (nargs == 2 && PyUnicode_CheckExact(args[1])) {
        return meet(recall_requirements(HOOK_CONVERT, args + 1, 1, kwnames), args[0]);
    }
    if (check_positional("convert", nargs, 1, 2) < 0) return NULL;
    return meet(recall_for_any_target(args + 1, nargs - 1, kwnames), args[0]);
}

PyDoc_STRVAR(
    require_doc,
    "require(x, /, order=None, *, strides=None, dtype=None, shape=None, device=None, align=None, "
    "writable=False, copy=None, stream=None)\n--\n\n"
    "Return `x` as a `Tensor` that meets a contract, copying only if it must.\n\n"
    "Parameters\n----------\n"
    "x, copy, stream\n"
    "    As in `convert`.\n"
    "order, strides, align\n"
    "    Met by a copy. An order is \"C\", \"F\", \"channels_last\", \"dense\" or a dim order.\n"
    "dtype, shape, device\n"
    "    Checked, never converted. `dtype` may be a set. In `shape` and `strides`, None is\n"
    "    any value and `...` any number of axes. In `shape`, a string names an extent.\n"
    "writable\n"
    "    Writes must reach `x`, so no copy is made.\n\n"
    "Examples\n--------\n"
    ">>> require(numpy.zeros((2, 3)), \"F\").strides\n"
    "(1, 2)");
CALL(require, HOOK_REQUIRE, 1, 2)

DLB_FLATTEN PyObject *tensor_dlpack(PyObject *self, PyObject *const *args, Py_ssize_t nargs,
                                    PyObject *kwnames) {
    if (check_positional("__dlpack__", nargs, 0, 0) < 0 || check_has_memory((Tensor *)self) < 0) {
        return NULL;
    }
    Requirements *reqs = recall_requirements(HOOK_DLPACK, args, 0, kwnames);
    PyObject *capsule = reqs ? finish_our_own(reqs, (Tensor *)self) : NULL;
    Py_XDECREF(reqs);
    return capsule;
}

PyDoc_STRVAR(
    copyto_doc,
    "copyto(destination, source)\n--\n\n"
    "Copy `source` into `destination`, between any host layouts. They may share memory.\n\n"
    "Parameters\n----------\n"
    "destination, source\n"
    "    Tensors of one shape and dtype. The first is writable, and does not overlap itself.\n\n"
    "Examples\n--------\n"
    ">>> copyto(values := numpy.arange(3), values[::-1])\n"
    ">>> values.tolist()\n"
    "[2, 1, 0]");

/* Both tensors are in host memory, and have the same shape and dtype. */
static PyObject *write_values(const DispatchEntry *entry, PyObject *destination,
                              Tensor *const tensors[2]) {
    if (entry->rebinds) return call_hook(HOOK_REBIND, "(OOO)", destination, tensors[0], tensors[1]);
    int went_aside = overwrite(tensors[0], tensors[1]);
    if (went_aside < 0) return NULL;
    if (entry->adds_bool_bytes) clean_bools(tensors[0]);
    if (tell_of_write(entry, destination) < 0) return NULL;
    if (!is_tracking()) Py_RETURN_NONE;
    return call_hook(HOOK_NOTE_COPYTO, "(ON)", tensors[1], PyBool_FromLong(went_aside));
}

static PyObject *copy_imported(const DispatchEntry *entry, PyObject *destination,
                               Tensor *const tensors[2], Requirements *const reqs[2]) {
    if (!find_mismatches(reqs[0], tensors[0]) && !find_mismatches(reqs[1], tensors[1]) &&
        !find_difference(tensors[0], tensors[1])) {
        return write_values(entry, destination, tensors);
    }
    Tensor *ready[2];
    PyObject *result = NULL, *pair = call_hook(HOOK_PREPARE_COPYTO, "(OO)", tensors[0], tensors[1]);
    if (pair && PyArg_ParseTuple(pair, "O!O!", &TensorType, &ready[0], &TensorType, &ready[1])) {
        result = write_values(entry, destination, ready);
    }
    Py_XDECREF(pair);
    return result;
}

static PyObject *copyto(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs,
                        PyObject *kwnames) {
    static const Signature signature = {"copyto", 2, 2, {NAME_destination, NAME_source}};
    PyObject *sources[2] = {NULL, NULL};
    if (parse_arguments(&signature, args, nargs, kwnames, sources) < 0) return NULL;
    Requirements *reqs[2] = {(Requirements *)find_hook(HOOK_COPYTO_DESTINATION)};
    if (!reqs[0] || !(reqs[1] = (Requirements *)find_hook(HOOK_COPYTO_SOURCE))) return NULL;
    DispatchEntry *entries[2] = {NULL, NULL};
    Tensor *tensors[2] = {NULL, NULL};
    for (int at = 0; at < 2 && (at == 0 || tensors[0]); at++) {
        if (!(entries[at] = dispatch_entry(sources[at]))) break;
        tensors[at] = import_unless_followed(entries[at], sources[at], reqs[at]);
    }
    PyObject *result = tensors[1] ? copy_imported(entries[0], sources[0], tensors, reqs) : NULL;
    for (int at = 0; at < 2; at++) {
        Py_XDECREF(tensors[at]);
        Py_XDECREF(entries[at]);
    }
    return result;
}

int tell_source_of_write(PyObject *source) {
    DispatchEntry *entry = dispatch_entry(source);
    int result = entry ? tell_of_write(entry, source) : -1;
    Py_XDECREF(entry);
    return result;
}

static PyObject *tell_for_python(PyObject *Py_UNUSED(module), PyObject *source) {
    return tell_source_of_write(source) < 0 ? NULL : Py_NewRef(Py_None);
}

/* For explain and convert_tree: the arguments are those of convert, without the source. */
static PyObject *requirements_of_convert(PyObject *Py_UNUSED(module), PyObject *const *args,
                                         Py_ssize_t nargs, PyObject *kwnames) {
    return (PyObject *)recall_for_any_target(args, nargs, kwnames);
}

#define FUNCTION(name) {#name, DLB_METHOD(name), METH_FASTCALL | METH_KEYWORDS, name##_doc}

PyMethodDef call_functions[] = {
    FUNCTION(from_dlpack),
    FUNCTION(to_dlpack),
    FUNCTION(convert),
    FUNCTION(require),
    FUNCTION(copyto),
    {"tell_of_write", tell_for_python, METH_O, NULL},
    {"requirements_of_convert", DLB_METHOD(requirements_of_convert), METH_FASTCALL | METH_KEYWORDS,
     NULL},
    {NULL, NULL, 0, NULL},
};

/* The base of Spec, which has its Requirements at hand. */
typedef struct {
    PyObject_HEAD
    PyObject *reqs;
} SpecBase;

PyDoc_STRVAR(spec_require_doc,
             "require($self, x, /, *, copy=None, stream=None)\n--\n\n"
             "Return `x` as a `Tensor` that meets this contract, copying only if it must.\n\n"
             "Parameters\n----------\n"
             "x, copy, stream\n"
             "    As in `require`. A keyword that is given takes the place of the Spec's own.\n\n"
             "Examples\n--------\n"
             ">>> Spec(\"C\").require(numpy.zeros(2), copy=True).is_copy\n"
             "True");

static PyObject *get_requirements(PyObject *self, void *Py_UNUSED(closure)) {
    PyObject *reqs;
    Py_BEGIN_CRITICAL_SECTION(self);
    reqs = Py_XNewRef(((SpecBase *)self)->reqs);
    Py_END_CRITICAL_SECTION();
    return reqs ? reqs : PyErr_Format(PyExc_AttributeError, "this Spec was never initialised");
}

static PyObject *spec_require(PyObject *self, PyObject *const *args, Py_ssize_t nargs,
                              PyObject *kwnames) {
    static const Signature signature = {"require", 0, 2, {NAME_copy, NAME_stream}};
    PyObject *values[] = {NULL, Py_None, Py_None};
    if (check_positional("require", nargs, 1, 1) < 0 ||
        (kwnames && parse_arguments(&signature, args + 1, 0, kwnames, values + 1) < 0) ||
        !(values[0] = get_requirements(self, NULL))) {
        return NULL;
    }
    if (values[1] == Py_None && values[2] == Py_None)
        return meet((Requirements *)values[0], args[0]);
    Requirements *reqs = recall_requirements(HOOK_SPEC_REQUIRE, values, 3, NULL);
    Py_DECREF(values[0]);
    return meet(reqs, args[0]);
}

static int spec_init(PyObject *self, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *reqs, *old;
    if (!PyArg_ParseTuple(args, "O!", &RequirementsType, &reqs)) return -1;
    Py_BEGIN_CRITICAL_SECTION(self);
    old = ((SpecBase *)self)->reqs;
    ((SpecBase *)self)->reqs = Py_NewRef(reqs);
    Py_END_CRITICAL_SECTION();
    Py_XDECREF(old);
    return 0;
}

static void spec_dealloc(PyObject *self) {
    Py_XDECREF(((SpecBase *)self)->reqs);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef spec_methods[] = {
    {"require", DLB_METHOD(spec_require), METH_FASTCALL | METH_KEYWORDS, spec_require_doc},
    {NULL, NULL, 0, NULL},
};

static PyGetSetDef spec_attributes[] = {
    {"_requirements", get_requirements, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

PyTypeObject SpecBaseType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.SpecBase",
    .tp_basicsize = sizeof(SpecBase),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = spec_init,
    .tp_dealloc = spec_dealloc,
    .tp_methods = spec_methods,
    .tp_getset = spec_attributes,
};
