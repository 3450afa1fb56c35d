/* A kernel's results: fresh memory, and the way back to the caller's framework. */
#include "kernels.h"

/* The requirements of `convert(result, source)`, where `like` came from that source. */
static Requirements *requirements_of_result(const Held *like) {
    if (like && !like->source) return (Requirements *)Py_NewRef(like->reqs);
    PyObject *to = NULL;
    if (!like || Py_IS_TYPE(like->source, &TensorType) || PyCapsule_CheckExact(like->source)) {
        to = Py_NewRef(&TensorType);
    } else if (is_on_host(like->tensor)) {
        to = usual_like(like->entry, like->source);
    }
    if (!to && !PyErr_Occurred())
        to = call_hook(HOOK_CALLER_OF, "(OO)", like->source, like->tensor);
    Requirements *reqs = to ? recall_requirements(HOOK_CONVERT, &to, 1, NULL) : NULL;
    Py_XDECREF(to);
    return reqs;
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

/* A row-major meta tensor. Raises if it fails the contract in more than its strides. */
static Tensor *meta_of_result(const Contract *contract, const Held *like, dlb_layout layout) {
    ElementType type;
    dlb_error error;
    Tensor *meta = choose_type(contract, like, &type) < 0 ? NULL : meta_on_host(layout, type);
    if (!meta) return NULL;
    if (like && !is_on_host(like->tensor)) meta->view.device = like->tensor->view.device;
    if (!(contract_mismatches(contract, meta) & MISMATCH_CONTRACT)) return meta;
    dlb_status status = report_mismatch(contract, meta, &error);
    Py_DECREF(meta);
    return raise_status(status, &error);
}

/* Steals `answer`. */
static Held *allocate_on_host(Tensor *meta, const Contract *contract, Requirements *answer) {
    lay_out_in_order(contract, meta);
    meta->flags &= ~(uint32_t)TENSOR_IS_COPY;
    bool failed = give_memory(meta, contract->terms.align) < 0;
    Held *held = hold(failed ? NULL : (Tensor *)Py_NewRef(meta), answer);
    if (held) show_to_extension(held);
    return held;
}

/* Steals `answer`. What Python gives is held to the contract as any argument is. */
static Py_NO_INLINE Held *allocate_in_python(Tensor *meta, Requirements *reqs, Requirements *answer,
                                             void *stream) {
    dlb_verdict_ verdict;
    PyObject *made =
        call_hook(HOOK_EMPTY_FOR_KERNEL, "(OOON)", meta, reqs, answer, PyLong_FromVoidPtr(stream));
    Held *held = made ? inspect_argument(made, (Requirements *)Py_NewRef(reqs), &verdict) : NULL;
    if (held && accept_argument(held) < 0) {
        drop_held(held);
        held = NULL;
    }
    if (held && Py_IS_TYPE(made, &TensorType)) {
        Py_CLEAR(held->source);
        Py_SETREF(held->reqs, (Requirements *)Py_NewRef(answer));
        held->visible.stream = stream;
    }
    Py_XDECREF(made);
    Py_DECREF(answer);
    return held;
}

Held *make_empty(const Held *like, int32_t ndim, const int64_t *shape,
                 const dlb_contract *contract) {
    Requirements *reqs = requirements_of_contract(contract, true);
    if (!reqs) return NULL;
    Tensor *meta = meta_of_result(reqs->contract, like, (dlb_layout){ndim, shape, NULL});
    Requirements *answer = meta ? requirements_of_result(like) : NULL;
    Held *held = NULL;
    if (answer && is_on_host(meta) && !contract->strides) {
        held = allocate_on_host(meta, reqs->contract, answer);
    } else if (answer) {
        held = allocate_in_python(meta, reqs, answer, like ? like->visible.stream : NULL);
    }
    Py_XDECREF(meta);
    Py_DECREF(reqs);
    return held;
}

/* Memory that this call made, and that the kernel does not keep, needs no copy to be immutable. */
static Tensor *given_up(const Held *held, const Requirements *reqs) {
    bool is_private = (!held->source || (held->tensor->flags & TENSOR_IS_COPY)) &&
                      atomic_load(&((Held *)held)->references) == 1;
    if (!is_private || !(reqs->watched & MISMATCH_MUTABLE)) {
        return (Tensor *)Py_NewRef(held->tensor);
    }
    Tensor *view = view_of(held->tensor);
    if (view) view->flags |= TENSOR_IMMUTABLE;
    return view;
}

PyObject *answer_with(const Held *held) {
    bool is_shared = held->source && !(held->tensor->flags & TENSOR_IS_COPY);
    if (is_shared && (held->entry->is_target || held->entry->is_proxy ||
                      Py_IS_TYPE(held->source, &TensorType))) {
        return Py_NewRef(held->source);
    }
    Requirements *reqs = requirements_of_result(held);
    Tensor *tensor = reqs ? given_up(held, reqs) : NULL;
    PyObject *result = NULL;
    if (tensor && is_on_host(tensor)) {
        result = finish_our_own(reqs, tensor);
    } else if (tensor) {
        result = call_hook(HOOK_ANSWER_FROM_DEVICE, "(ONO)", tensor,
                           PyLong_FromVoidPtr(held->visible.stream), reqs);
    }
    Py_XDECREF(tensor);
    Py_XDECREF(reqs);
    return result;
}
