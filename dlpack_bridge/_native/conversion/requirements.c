/* Requirements: what one call requires of a tensor. These tests and steps serve both Python's
 * planner and replay.c, which is why the two cannot disagree. */
#include "conversion.h"

static int convert_part(PyObject *object, PyTypeObject *type, void *out) {
    if (object == Py_None || PyObject_TypeCheck(object, type)) return convert_optional(object, out);
    PyErr_Format(PyExc_TypeError, "expected a %s or None", type->tp_name);
    return 0;
}

static _Atomic int64_t requirements_count;

static PyObject *reqs_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"target",
                               "contract",
                               "device",
                               "watched",
                               "replayed",
                               "asserted",
                               "may_discard",
                               "forbids_copy",
                               "has_stream",
                               "stays_own",
                               "target_copies",
                               "ties",
                               "adapter",
                               "own_type",
                               "uncast",
                               "narrows_by_setting",
                               "here",
                               "for_sharing",
                               NULL};
    PyObject *target, *contract, *uncast;
    Requirements *reqs = new_record(type, args, kwargs);
    if (!reqs) return NULL;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "OOO&IIIipppppO&O&OpO&p", keywords, &target, &contract, convert_device,
            &reqs->device, &reqs->watched, &reqs->replayed, &reqs->asserted, &reqs->may_discard,
            &reqs->forbids_copy, &reqs->has_stream, &reqs->stays_own, &reqs->target_copies,
            &reqs->ties, convert_optional, &reqs->adapter, convert_optional, &reqs->own_type,
            &uncast, &reqs->narrows_by_setting, convert_optional, &reqs->here,
            &reqs->for_sharing) ||
        add_for_dtypes(uncast, 1, reqs->uncast) < 0 ||
        !convert_part(target, &TargetType, &reqs->target) ||
        !convert_part(contract, &ContractType, &reqs->contract)) {
        Py_CLEAR(reqs);
    }
    if (reqs) reqs->may_discard &= STATE_ALL;
    if (reqs) reqs->serial = atomic_fetch_add(&requirements_count, 1);
    return (PyObject *)reqs;
}

/* The mismatches that few calls watch. They are kept out of the common path. */
static Py_NO_INLINE unsigned find_rare_mismatches(const Requirements *reqs, const Tensor *tensor) {
    unsigned found = MISMATCH_ALWAYS;
    if ((tensor->flags & (TENSOR_IS_COPY | TENSOR_READ_ONLY)) != TENSOR_IS_COPY) {
        found |= MISMATCH_SHARED;
    }
    if ((reqs->watched & MISMATCH_NOT_DENSE) && !dlb_is_dense(layout_of(tensor))) {
        found |= MISMATCH_NOT_DENSE;
    }
    if ((reqs->watched & MISMATCH_OVERLAP) && !dlb_is_non_overlapping(layout_of(tensor))) {
        found |= MISMATCH_OVERLAP;
    }
    return found;
}

unsigned find_mismatches(const Requirements *reqs, const Tensor *tensor) {
    unsigned found = tensor->flags & (TENSOR_READ_ONLY | TENSOR_PADDED | TENSOR_NO_MEMORY);
    if (found && tensor->extent.size == 0) found &= ~(unsigned)MISMATCH_READ_ONLY;
    if (!(tensor->flags & (TENSOR_IS_COPY | TENSOR_IMMUTABLE)) && tensor->extent.size) {
        found |= MISMATCH_MUTABLE;
    }
    if (!is_on_host(tensor)) found |= MISMATCH_OFF_HOST | (tensor->extent.size ? MISMATCH_LENT : 0);
    if (memcmp(&tensor->view.device, &reqs->device, sizeof(DLDevice))) found |= MISMATCH_ELSEWHERE;
    if (reqs->watched &
        (MISMATCH_ALWAYS | MISMATCH_SHARED | MISMATCH_NOT_DENSE | MISMATCH_OVERLAP)) {
        found |= find_rare_mismatches(reqs, tensor);
    }
    if ((reqs->watched & MISMATCH_CAST) &&
        !reqs->uncast[dtype_slot(tensor->view.dtype, tensor->flags & TENSOR_PADDED)]) {
        found |= MISMATCH_CAST;
    }
    if ((reqs->watched & MISMATCH_UNCLEAN_BOOLS) && has_unclean_bools(tensor)) {
        found |= MISMATCH_UNCLEAN_BOOLS;
    }
    if (reqs->target) found |= target_mismatches(reqs->target, tensor);
    if (reqs->contract) found |= contract_mismatches(reqs->contract, tensor);
    return found & reqs->watched;
}

/* A copy keeps the source's dim order where that is allowed. */
void strides_of_copy(const Requirements *reqs, const Tensor *tensor, int64_t *strides) {
    if (reqs->contract && required_strides(reqs->contract, tensor, strides)) return;
    if (reqs->target && reqs->target->layouts == LAYOUTS_CONTIGUOUS) {
        dlb_canonical_strides(tensor->view.ndim, tensor->view.shape, NULL, strides);
    } else {
        nearest_dense_strides(tensor, strides);
    }
}

uint64_t alignment_of_copy(const Requirements *reqs, const Tensor *tensor) {
    if (reqs->target) return target_alignment(reqs->target, tensor);
    return reqs->contract ? reqs->contract->terms.align : 0;
}

/* For a tensor with no mismatch: the view that is delivered. Only its unused strides and the name
 * of its device may differ. */
Tensor *final_view(const Requirements *reqs, Tensor *tensor) {
    if (reqs->target && !reqs->contract) return fit_to_target(reqs->target, tensor);
    tensor = reqs->contract ? fit_to_contract(reqs->contract, tensor) : (Tensor *)Py_NewRef(tensor);
    if (tensor && reqs->target) Py_SETREF(tensor, fit_to_target(reqs->target, tensor));
    if (tensor && (reqs->asserted & ~tensor->flags) && is_opaque(tensor)) {
        Py_SETREF(tensor, view_of(tensor));
        if (tensor) tensor->flags |= reqs->asserted;
    }
    return tensor;
}

bool has_check(const Requirements *reqs) {
    if (reqs->target) return reqs->target->check || reqs->target->delivery == DELIVER_NDARRAY;
    return reqs->contract && reqs->contract->names_repeat;
}

/* Raises for what no mismatch bit can express: an adapter's own check, or a repeated name. */
int check_final_view(const Requirements *reqs, Tensor *fitted) {
    if (!has_check(reqs)) return 0;
    if (reqs->target) return check_for_target(reqs->target, fitted);
    PyObject *extents = PyDict_New();
    int result = extents ? bind_names(reqs->contract, fitted, extents) : -1;
    Py_XDECREF(extents);
    return result;
}

/* Steals `fitted`. */
PyObject *deliver_view(const Requirements *reqs, Tensor *fitted) {
    if (!fitted || !reqs->target) return (PyObject *)fitted;
    PyObject *result = hand_to_target(reqs->target, fitted);
    Py_DECREF(fitted);
    return result;
}

/* Checks the view that would be delivered of `planned`, which it steals. */
int check_planned(const Requirements *reqs, Tensor *planned) {
    Tensor *fitted = planned ? final_view(reqs, planned) : NULL;
    int result = fitted ? check_final_view(reqs, fitted) : -1;
    Py_XDECREF(fitted);
    Py_XDECREF(planned);
    return result;
}

/* A plain import reads nothing, so its storage is checked when the Tensor is used. */
int check_for_use(const Requirements *reqs, const Tensor *tensor) {
    return tensor->storage && (reqs->target || reqs->contract) ? check_storage(tensor) : 0;
}

/* The methods below are the planner's. A contract's strides and names apply only at its rank. */
static Tensor *tensor_for(const Requirements *reqs, PyObject *object) {
    Tensor *tensor = (Tensor *)object;
    if (Py_IS_TYPE(object, &TensorType) &&
        (!reqs->contract || dlb_rank_complies(tensor->view.ndim, &reqs->contract->terms))) {
        return tensor;
    }
    PyErr_Format(PyExc_TypeError, "expected a Tensor of the contract's rank");
    return NULL;
}

#define METHOD(name, expression)                                     \
    static PyObject *reqs_##name(PyObject *self, PyObject *object) { \
        const Requirements *reqs = (Requirements *)self;             \
        Tensor *tensor = tensor_for(reqs, object);                   \
        return tensor ? (PyObject *)(expression) : NULL;             \
    }

static PyObject *tuple_of_copy_strides(const Requirements *reqs, const Tensor *tensor) {
    int64_t strides[DLB_MAX_NDIM];
    strides_of_copy(reqs, tensor, strides);
    return tuple_of_dims(tensor->view.ndim, strides);
}

METHOD(copy_strides, tuple_of_copy_strides(reqs, tensor))
METHOD(copy_alignment, PyLong_FromUnsignedLongLong(alignment_of_copy(reqs, tensor)))
METHOD(fit, final_view(reqs, tensor))
METHOD(check, check_planned(reqs, (Tensor *)Py_NewRef(tensor)) < 0 ? NULL : Py_NewRef(Py_None))
METHOD(deliver, check_readable(tensor) < 0 ? NULL : deliver_view(reqs, final_view(reqs, tensor)))

static PyObject *reqs_find_mismatches(PyObject *self, PyObject *object) {
    if (!Py_IS_TYPE(object, &TensorType)) return PyErr_Format(PyExc_TypeError, "expected a Tensor");
    if (check_for_use((Requirements *)self, (Tensor *)object) < 0) return NULL;
    return PyLong_FromUnsignedLong(find_mismatches((Requirements *)self, (Tensor *)object));
}

/* No framework that works on a tensor needs it to be aligned to more. */
#define MOST_ALIGNMENT 64

/* All that a plan for the tensor can depend on, apart from who owns it, as bytes. */
static PyObject *reqs_key_of(PyObject *self, PyObject *object) {
    if (!Py_IS_TYPE(object, &TensorType)) return PyErr_Format(PyExc_TypeError, "expected a Tensor");
    const Tensor *tensor = (Tensor *)object;
    const DLTensor *view = &tensor->view;
    if (check_for_use((Requirements *)self, tensor) < 0) return NULL;
    enum { FIELDS = 7 };
    int64_t words[FIELDS + 2 * DLB_MAX_NDIM] = {
        find_mismatches((Requirements *)self, tensor),
        tensor->flags,
        view->dtype.code << 24 | view->dtype.bits << 16 | view->dtype.lanes,
        view->device.device_type,
        view->device.device_id,
        (int64_t)((uintptr_t)view->data % MOST_ALIGNMENT),
        (int64_t)(view->byte_offset % MOST_ALIGNMENT),
    };
    memcpy(words + FIELDS, tensor->dims, 2 * (size_t)view->ndim * sizeof *words);
    return PyBytes_FromStringAndSize((char *)words,
                                     (FIELDS + 2 * view->ndim) * (Py_ssize_t)sizeof *words);
}

/* finish(tensor, source=None): the result, from an import that Python has made. */
static PyObject *reqs_finish(PyObject *self, PyObject *args) {
    PyObject *tensor, *source = Py_None;
    if (!PyArg_ParseTuple(args, "O!|O", &TensorType, &tensor, &source)) return NULL;
    return finish((Requirements *)self, source, (Tensor *)tensor);
}

static PyMethodDef methods[] = {
    {"convert_once", DLB_METHOD(reqs_convert_once), METH_FASTCALL, NULL},
    {"convert", reqs_convert, METH_O, NULL},
    {"finish", reqs_finish, METH_VARARGS, NULL},
    {"import_source", reqs_import, METH_O, NULL},
    {"find_mismatches", reqs_find_mismatches, METH_O, NULL},
    {"key_of", reqs_key_of, METH_O, NULL},
    {"copy_strides", reqs_copy_strides, METH_O, NULL},
    {"copy_alignment", reqs_copy_alignment, METH_O, NULL},
    {"fit", reqs_fit, METH_O, NULL},
    {"check", reqs_check, METH_O, NULL},
    {"deliver", reqs_deliver, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"contract", T_OBJECT, offsetof(Requirements, contract), READONLY, NULL},
    {"may_discard", T_INT, offsetof(Requirements, may_discard), READONLY, NULL},
    {"adapter", T_OBJECT, offsetof(Requirements, adapter), READONLY, NULL},
    {"here", T_OBJECT, offsetof(Requirements, here), READONLY, NULL},
    {"own_type", T_OBJECT, offsetof(Requirements, own_type), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject RequirementsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlpack_bridge._core.Requirements",
    .tp_basicsize = sizeof(Requirements),
    .tp_flags = RECORD_FLAGS | Py_TPFLAGS_BASETYPE,
    .tp_new = reqs_new,
    .tp_dealloc = dealloc_record,
    .tp_traverse = traverse_record,
    .tp_methods = methods,
    .tp_members = members,
};
