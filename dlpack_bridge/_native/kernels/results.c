/* A kernel's results: fresh memory, and the way back to the caller's framework. */
#include "kernels.h"

/* The `to` of `convert` that answers whoever passed `like`. */
static PyObject *caller_of(const Held *like) {
    PyObject *to = NULL;
    if (!like || Py_IS_TYPE(like->source, &TensorType) || PyCapsule_CheckExact(like->source)) {
        to = Py_NewRef(&TensorType);
    } else if (is_on_host(like->tensor)) {
        to = usual_like(like->entry, like->source);
    }
    if (!to && !PyErr_Occurred())
        to = call_hook(HOOK_CALLER_OF, "(OO)", like->source, like->tensor);
    return to;
}

static Requirements *requirements_of_result(const Held *like) {
    if (like && !like->source) return (Requirements *)Py_NewRef(like->reqs);
    PyObject *to = caller_of(like);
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
    if (held) show_to_extension(held), held->is_fresh = true;
    return held;
}

/* What a framework has allocated is held to the contract as any argument is. */
static Held *hold_allocated(PyObject *made, Requirements *reqs) {
    Held *held = import_argument(made, (Requirements *)Py_NewRef(reqs));
    if (!held || (check_argument(held) == 0 && accept_argument(held) == 0)) return held;
    drop_held(held);
    return NULL;
}

/* Steals `answer`. */
static Py_NO_INLINE Held *allocate_in_python(Tensor *meta, Requirements *reqs, Requirements *answer,
                                             void *stream) {
    PyObject *made =
        call_hook(HOOK_EMPTY_FOR_KERNEL, "(OOON)", meta, reqs, answer, PyLong_FromVoidPtr(stream));
    Held *held = made ? hold_allocated(made, reqs) : NULL;
    if (held && Py_IS_TYPE(made, &TensorType)) {
        Py_CLEAR(held->source);
        Py_SETREF(held->reqs, (Requirements *)Py_NewRef(answer));
        held->visible.stream = stream;
        held->is_fresh = true;
    }
    Py_XDECREF(made);
    Py_DECREF(answer);
    return held;
}

static Held *allocate(const Held *like, Tensor *meta, Requirements *reqs) {
    Requirements *answer = requirements_of_result(like);
    if (!answer) return NULL;
    if (is_on_host(meta) && !reqs->contract->terms.strides) {
        return allocate_on_host(meta, reqs->contract, answer);
    }
    return allocate_in_python(meta, reqs, answer, like ? like->visible.stream : NULL);
}

Held *make_empty(const Held *like, int32_t ndim, const int64_t *shape,
                 const dlb_contract *contract) {
    Requirements *reqs = requirements_of_contract(contract, true);
    if (!reqs) return NULL;
    Tensor *meta = meta_of_result(reqs->contract, like, (dlb_layout){ndim, shape, NULL});
    Held *held = meta ? allocate(like, meta, reqs) : NULL;
    Py_XDECREF(meta);
    Py_DECREF(reqs);
    return held;
}

/* PyTorch and CuPy align to at least this. */
#define FRAMEWORK_ALIGNMENT 64

/* For a row-major meta tensor that a copy would make meet the contract. A framework that has an
 * allocator gets memory of its own, which it can resize and account for. */
Held *make_result(const Held *like, Tensor *meta, const dlb_contract *contract) {
    Requirements *reqs = requirements_of_contract(contract, true);
    PyObject *to = reqs ? caller_of(like) : NULL, *made = NULL;
    if (to) {
        lay_out_in_order(reqs->contract, meta);
        made = contract->align > FRAMEWORK_ALIGNMENT ? Py_NewRef(Py_None)
                                                     : empty_by_framework(to, meta);
    }
    Held *held = !made             ? NULL
                 : made == Py_None ? allocate(like, meta, reqs)
                                   : hold_allocated(made, reqs);
    Py_XDECREF(made);
    Py_XDECREF(to);
    Py_XDECREF(reqs);
    return held;
}

Held *hold_beside(const Held *like, Tensor *tensor) {
    Requirements *answer = requirements_of_result(like);
    Held *held = answer ? hold((Tensor *)Py_NewRef(tensor), answer) : NULL;
    if (!held) return NULL;
    show_to_extension(held);
    if (like && !is_on_host(tensor)) held->visible.stream = like->visible.stream;
    return held;
}

static bool lies_in_span_of(const Tensor *view, const Tensor *base) {
    uint64_t first = dlb_position_(&view->view), other = dlb_position_(&base->view);
    return dlb_in_one_space_(&view->view, &base->view) &&
           first + (uint64_t)view->extent.low >= other + (uint64_t)base->extent.low &&
           first + (uint64_t)view->extent.high <= other + (uint64_t)base->extent.high;
}

Held *make_view(const Held *base, const DLTensor *layout) {
    uint32_t flags = base->tensor->flags;
    Tensor *view = tensor_from_descriptor(layout, forwarded_flags(base->tensor));
    Held *held = NULL;
    if (view && view->extent.size && !lies_in_span_of(view, base->tensor)) {
        raise_error(HOOK_LAYOUT_ERROR, "a view reaches outside the memory of its tensor");
    } else if (view) {
        share_memory(view, base->tensor);
        view->flags |= flags & TENSOR_IMMUTABLE;
        ((Held *)base)->has_view = true;
        held = hold_beside(base, view);
    }
    Py_XDECREF(view);
    return held;
}

/* Memory that this call made, and that the kernel does not keep, needs no copy to be immutable. */
static Tensor *given_up(const Held *held, const Requirements *reqs) {
    bool is_private = (held->source ? held->tensor->flags & TENSOR_IS_COPY : held->is_fresh) &&
                      !held->has_view && atomic_load(&((Held *)held)->references) == 1;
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
