/* One call of a declared kernel from Python. Each tensor is imported once, however many overloads
 * there are. Nothing is consumed or copied until one is chosen. Python words the refusals. */
#include "kernels.h"

typedef struct {
    PyObject *given; /* borrowed: the argument, or the example of a result */
    bool is_result;
    Held *held;
    Tensor *meta;     /* of a result, until it is allocated */
    PyObject *scalar; /* as one of Python's own */
} Slot;

typedef struct {
    PyObject *kernel;
    const dlb_overload_ *overload; /* the first, until one is chosen */
    int count;
    const Held *like; /* the first tensor */
    Slot slots[DLB_MAX_PARAMETERS_];
    dlb_value_ values[DLB_MAX_PARAMETERS_];
} Call;

static void begin(Call *call, PyObject *kernel) {
    free_orphans();
    call->kernel = kernel;
    call->overload = ((Kernel *)kernel)->overloads[0];
    call->count = call->overload->count;
    call->like = NULL;
    memset(call->slots, 0, (size_t)call->count * sizeof *call->slots);
}

static void end(Call *call) {
    for (Slot *slot = call->slots; slot < call->slots + call->count; slot++) {
        Held *held = slot->held;
        if (held)
            atomic_load(&held->references) == 1 ? drop_held(held) : dlb_release(&held->visible);
        Py_XDECREF(slot->meta);
        Py_XDECREF(slot->scalar);
    }
}

/* Makes the pending error name its parameter. */
static DLB_RARE int locate(const Call *call, int at) {
    return tell_of_failure(call->kernel, "locate", "(ii)", at, (int)call->slots[at].is_result);
}

static const Tensor *tensor_in(const Slot *slot) {
    return slot->held ? slot->held->tensor : slot->meta;
}

static Requirements *requirements_at(const Call *call, int at) {
    const dlb_contract *contract = call->overload->parameters[at].contract;
    return requirements_of_contract(contract, contract->writable);
}

static int look_at_argument(Call *call, int at) {
    Slot *slot = &call->slots[at];
    PyObject *given = slot->given;
    if (call->overload->parameters[at].kind != DLB_TENSOR_) {
        slot->scalar =
            is_own_scalar(given) ? Py_NewRef(given) : call_hook(HOOK_AS_SCALAR, "(O)", given);
        return slot->scalar ? 0 : -1;
    }
    Requirements *reqs = requirements_at(call, at);
    if (!reqs || !(slot->held = import_argument(given, reqs))) return -1;
    if (!call->like) call->like = slot->held;
    return 0;
}

/* An example is one of the arguments, or has a shape and a dtype. */
static Tensor *meta_of_example(const Call *call, PyObject *example) {
    for (const Slot *slot = call->slots; slot < call->slots + call->count; slot++) {
        if (slot->given != example || !slot->held) continue;
        const Tensor *tensor = slot->held->tensor;
        ElementType type = {tensor->view.dtype, tensor->flags & TENSOR_PADDED};
        return meta_on_host((dlb_layout){tensor->view.ndim, tensor->view.shape, NULL}, type);
    }
    Dims dims;
    ElementType type;
    PyObject *shape = PyObject_GetAttr(example, names[NAME_shape]);
    PyObject *dtype = shape ? PyObject_GetAttr(example, names[NAME_dtype]) : NULL;
    if (dtype) Py_SETREF(dtype, recall(HOOK_PARSE_DTYPE, &dtype, 1, NULL));
    bool is_known =
        dtype && convert_element_type(dtype, &type) && parse_dims(shape, "shape", &dims) == 0;
    Py_XDECREF(shape);
    Py_XDECREF(dtype);
    return is_known ? meta_on_host((dlb_layout){dims.count, dims.values, NULL}, type) : NULL;
}

static int look_at_result(Call *call, int at) {
    Tensor *meta = call->slots[at].meta = meta_of_example(call, call->slots[at].given);
    const Tensor *like = call->like ? call->like->tensor : NULL;
    if (meta && like && !is_on_host(like)) meta->view.device = like->view.device;
    return meta ? 0 : -1;
}

static int look(Call *call, bool at_results) {
    for (int at = 0; at < call->count; at++) {
        const Slot *slot = &call->slots[at];
        if (slot->is_result != at_results || slot->given == Py_None) continue;
        if ((at_results ? look_at_result : look_at_argument)(call, at) < 0) return locate(call, at);
    }
    return 0;
}

/* Whether copies could make the arguments meet it. If so, the scalars are parsed for it. */
static bool suits(Call *call, const dlb_overload_ *overload) {
    for (int at = 0; at < call->count; at++) {
        const dlb_parameter_ *parameter = &overload->parameters[at];
        const Slot *slot = &call->slots[at];
        const Tensor *tensor = tensor_in(slot);
        if ((call->values[at].is_none = slot->given == Py_None)) {
            if (!parameter->is_optional) return false;
        } else if (tensor) {
            dlb_breach breach = dlb_find_breach(&tensor->view, tensor->flags, parameter->contract);
            if (breach && breach <= DLB_BREACH_SHAPE) return false;
        } else if (parse_scalar(parameter, slot->scalar, &call->values[at]) < 0) {
            PyErr_Clear();
            return false;
        }
    }
    return true;
}

/* Python's own choice, which serves a trace, raises for the argument that is at fault. */
static DLB_RARE int refuse(const Call *call) {
    uint64_t results = 0;
    PyObject *found = PyTuple_New(call->count);
    if (!found) return -1;
    for (int at = 0; at < call->count; at++) {
        const Slot *slot = &call->slots[at];
        PyObject *seen = slot->scalar ? slot->scalar : (PyObject *)tensor_in(slot);
        PyTuple_SET_ITEM(found, at, Py_NewRef(seen ? seen : Py_None));
        results |= (uint64_t)slot->is_result << at;
    }
    PyObject *chosen =
        PyObject_CallMethod(call->kernel, "choose", "NK", found, (unsigned long long)results);
    if (chosen) raise_error(HOOK_BRIDGE_ERROR, "no overload of %R suits", call->kernel);
    Py_XDECREF(chosen);
    return -1;
}

static int choose(Call *call) {
    const Kernel *kernel = (Kernel *)call->kernel;
    for (Py_ssize_t index = 0; index < Py_SIZE(kernel); index++) {
        if (!suits(call, kernel->overloads[index])) continue;
        call->overload = kernel->overloads[index];
        for (int at = 0; at < call->count; at++) {
            Held *held = call->slots[at].held;
            Requirements *reqs = held && index ? requirements_at(call, at) : NULL;
            if (reqs) Py_SETREF(held->reqs, reqs);
            if (held && ((index && !reqs) || check_argument(held) < 0)) return locate(call, at);
        }
        return 0;
    }
    return refuse(call);
}

/* An input that a write would spoil is to be copied. Two outputs must be apart. */
static int keep_apart(Call *call, int written, int at) {
    Held *held = call->slots[at].held;
    const Tensor *a = call->slots[written].held->tensor, *b = held->tensor;
    if (((a->flags | b->flags) & TENSOR_META) ||
        !dlb_spans_meet_(&a->view, &a->extent, &b->view, &b->extent) ||
        dlb_find_shared(&a->view, a->flags, &b->view, b->flags) == DLB_OVERLAP_NONE) {
        return 0;
    }
    if (is_written(held->reqs)) {
        raise_error(HOOK_LAYOUT_ERROR, "it shares memory with argument '%s', and both are written",
                    call->overload->parameters[written].name);
        return -1;
    }
    if (dlb_is_same_view(&a->view, a->flags, &b->view, b->flags)) return 0;
    PyObject *copying = expect_type(call_hook(HOOK_COPYING, "(O)", held->reqs), &RequirementsType);
    if (!copying) return -1;
    Py_SETREF(held->reqs, (Requirements *)copying);
    return check_argument(held);
}

/* A kernel is launched on one stream, so all that it has on a device must be ready there. */
static int check_one_stream(const Call *call) {
    const dlb_tensor *first = NULL;
    for (int at = 0; at < call->count; at++) {
        const Held *held = call->slots[at].held;
        if (!held || is_on_host(held->tensor)) continue;
        const dlb_tensor *tensor = &held->visible;
        if (!first) first = tensor;
        bool is_elsewhere = tensor->dl.device.device_id != first->dl.device.device_id;
        if (!is_elsewhere && tensor->stream == first->stream) continue;
        raise_error(HOOK_DEVICE_ERROR, "it is on another %s than an earlier argument; %s",
                    is_elsewhere ? "device" : "stream",
                    is_elsewhere ? "move it" : "convert the two to one framework");
        return locate(call, at);
    }
    return 0;
}

static int accept_all(Call *call) {
    for (int written = 0; written < call->count; written++) {
        const Held *output = call->slots[written].held;
        for (int at = 0; output && is_written(output->reqs) && at < call->count; at++) {
            if (at == written || !call->slots[at].held) continue;
            if (keep_apart(call, written, at) < 0) return locate(call, at);
        }
    }
    for (int at = 0; at < call->count; at++) {
        Held *held = call->slots[at].held;
        if (held && accept_argument(held) < 0) return locate(call, at);
    }
    if (check_one_stream(call) < 0) return -1;
    for (int at = 0; at < call->count; at++) {
        Slot *slot = &call->slots[at];
        if (!slot->meta) continue;
        slot->held = make_result(call->like, slot->meta, call->overload->parameters[at].contract);
        if (!slot->held) return locate(call, at);
    }
    return 0;
}

/* The kernel never holds the GIL, since XLA could not give it that. */
static DLB_FLATTEN int run(Call *call) {
    int outcome;
    if (look(call, false) < 0 || look(call, true) < 0 || choose(call) < 0 || accept_all(call) < 0) {
        return -1;
    }
    for (int at = 0; at < call->count; at++) {
        Held *held = call->slots[at].held;
        if (held) atomic_store_explicit(&held->references, 2, memory_order_relaxed);
        call->values[at].tensor = (dlb_tensor *)held;
    }
    Py_BEGIN_ALLOW_THREADS;
    outcome = call->overload->run(call->overload, call->values, NULL, NULL);
    Py_END_ALLOW_THREADS;
    return outcome;
}

PyObject *call_kernel(PyObject *self, PyObject *args, PyObject *kwargs) {
    Call call;
    begin(&call, self);
    bool is_bound = PyTuple_GET_SIZE(args) == call.count && !(kwargs && PyDict_GET_SIZE(kwargs));
    args = is_bound ? Py_NewRef(args)
                    : expect_type(
                          PyObject_CallMethod(self, "bind", "OO", args, kwargs ? kwargs : Py_None),
                          &PyTuple_Type);
    if (!args) return NULL;
    for (int at = 0; at < call.count; at++) {
        call.slots[at].given = at < PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, at) : Py_None;
    }
    int outcome = run(&call);
    end(&call);
    Py_DECREF(args);
    return outcome < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *answer_all(const Call *call, Py_ssize_t count) {
    PyObject *results = PyTuple_New(count);
    for (Py_ssize_t at = 0, next = 0; results && at < call->count; at++) {
        const Slot *slot = &call->slots[at];
        if (!slot->is_result) continue;
        PyObject *result = slot->held ? answer_with(slot->held) : Py_NewRef(Py_None);
        PyTuple_SET_ITEM(results, next++, result);
        if (!result && locate(call, (int)at) < 0) Py_CLEAR(results);
    }
    return results;
}

PyObject *apply_kernel(PyObject *kernel, uint64_t results, PyObject *args, PyObject *examples) {
    Call call;
    PyObject **given[] = {PySequence_Fast_ITEMS(args), PySequence_Fast_ITEMS(examples)};
    begin(&call, kernel);
    for (int at = 0; at < call.count; at++) {
        call.slots[at].is_result = results >> at & 1;
        call.slots[at].given = *given[call.slots[at].is_result]++;
    }
    PyObject *answer = run(&call) < 0 ? NULL : answer_all(&call, PyTuple_GET_SIZE(examples));
    end(&call);
    return answer;
}
