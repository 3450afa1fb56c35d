/* A kernel's results: fresh memory, and the way back to the caller's framework. */
#include "kernels.h"

/* That of `convert(result, source)`. */
static Need *need_of_answer(const Held *like) {
    if (like && !like->source) return (Need *)Py_NewRef(like->need);
    PyObject *to = NULL;
    if (!like || Py_IS_TYPE(like->source, &TensorType) || PyCapsule_CheckExact(like->source)) {
        to = Py_NewRef(&TensorType);
    } else if (is_on_host(like->tensor)) {
        to = usual_like(like->route, like->source);
    }
    if (!to && !PyErr_Occurred())
        to = call_hook(HOOK_CALLER_OF, "(OO)", like->source, like->tensor);
    Need *need = to ? recall_need(HOOK_CONVERT, &to, 1, NULL) : NULL;
    Py_XDECREF(to);
    return need;
}

static int choose_type(const Contract *contract, const Held *like, ElementType *type) {
    if (contract->terms.dtype_count == 1) {
        *type = contract->terms.dtypes[0];
    } else if (like) {
        *type = (ElementType){like->tensor->view.dtype, like->tensor->flags & TENSOR_PADDED};
    } else {
        raise_error(HOOK_DTYPE_ERROR, "fresh memory needs one dtype, or a tensor to take it from");
        return -1;
    }
    return 0;
}

/* Row-major so far, and free of any breach that its strides could not mend. */
static Tensor *outline_of_result(const Contract *contract, const Held *like, dlb_layout layout) {
    ElementType type;
    dlb_error error;
    Tensor *outline = choose_type(contract, like, &type) < 0 ? NULL : outline_on_host(layout, type);
    if (!outline) return NULL;
    if (like && !is_on_host(like->tensor)) outline->view.device = like->tensor->view.device;
    if (!(contract_obstacles(contract, outline) & OBSTACLE_BREACH)) return outline;
    dlb_status status = report_breach(contract, outline, &error);
    Py_DECREF(outline);
    return raise_status(status, &error);
}

/* Steals `answer`. The strides of an order are dense, so the outline's span stays as it is. */
static Held *allocate_on_host(Tensor *outline, const Contract *contract, Need *answer) {
    int64_t strides[DLB_MAX_NDIM];
    if (required_strides(contract, outline, strides)) {
        memcpy(outline->view.strides, strides, (size_t)outline->view.ndim * sizeof *strides);
    }
    outline->flags &= ~(uint32_t)TENSOR_IS_COPY;
    bool failed = give_memory(outline, contract->terms.align) < 0;
    Held *held = hold(failed ? NULL : (Tensor *)Py_NewRef(outline), answer);
    if (held) show_to_extension(held);
    return held;
}

/* Steals `answer`. What Python gives is held to the contract as any argument is. */
static Py_NO_INLINE Held *allocate_in_python(Tensor *outline, Need *need, Need *answer,
                                             void *stream) {
    dlb_verdict_ verdict;
    PyObject *made = call_hook(HOOK_EMPTY_FOR_KERNEL, "(OOON)", outline, need, answer,
                               PyLong_FromVoidPtr(stream));
    Held *held = made ? inspect_argument(made, (Need *)Py_NewRef(need), &verdict) : NULL;
    if (held && accept_argument(held) < 0) {
        drop_held(held);
        held = NULL;
    }
    if (held && Py_IS_TYPE(made, &TensorType)) {
        Py_CLEAR(held->source);
        Py_SETREF(held->need, (Need *)Py_NewRef(answer));
        held->visible.stream = stream;
    }
    Py_XDECREF(made);
    Py_DECREF(answer);
    return held;
}

Held *make_empty(const Held *like, int32_t ndim, const int64_t *shape,
                 const dlb_contract *contract) {
    Need *need = need_of_contract(contract, true);
    if (!need) return NULL;
    Tensor *outline = outline_of_result(need->contract, like, (dlb_layout){ndim, shape, NULL});
    Need *answer = outline ? need_of_answer(like) : NULL;
    Held *held = NULL;
    if (answer && is_on_host(outline) && !contract->strides) {
        held = allocate_on_host(outline, need->contract, answer);
    } else if (answer) {
        held = allocate_in_python(outline, need, answer, like ? like->visible.stream : NULL);
    }
    Py_XDECREF(outline);
    Py_DECREF(need);
    return held;
}

/* Memory that this call made, and that the kernel does not keep, needs no copy to be immutable. */
static Tensor *given_up(const Held *held, const Need *need) {
    bool is_private = (!held->source || (held->tensor->flags & TENSOR_IS_COPY)) &&
                      atomic_load(&((Held *)held)->references) == 1;
    if (!is_private || !(need->watched & OBSTACLE_MUTABLE)) {
        return (Tensor *)Py_NewRef(held->tensor);
    }
    Tensor *view = view_of(held->tensor);
    if (view) view->flags |= TENSOR_IMMUTABLE;
    return view;
}

PyObject *answer_with(const Held *held) {
    bool is_shared = held->source && !(held->tensor->flags & TENSOR_IS_COPY);
    if (is_shared && (held->route->is_target || held->route->is_proxy ||
                      Py_IS_TYPE(held->source, &TensorType))) {
        return Py_NewRef(held->source);
    }
    Need *need = need_of_answer(held);
    Tensor *tensor = need ? given_up(held, need) : NULL;
    PyObject *result = NULL;
    if (tensor && is_on_host(tensor)) {
        result = finish_our_own(need, tensor);
    } else if (tensor) {
        result = call_hook(HOOK_ANSWER_FROM_DEVICE, "(ONO)", tensor,
                           PyLong_FromVoidPtr(held->visible.stream), need);
    }
    Py_XDECREF(tensor);
    Py_XDECREF(need);
    return result;
}
