/* Checked casts by the engine. Python says which values fit, and words the refusal. */
#include "copy.h"
#include "relayout/relayout.h"

/* The type of a dtype's values, or of the two parts of a complex one. The dtype is valid. */
typedef struct {
    uint8_t number; /* a dlb_number */
    uint8_t parts;  /* 0 if the engine does not serve it */
} Values;

static Values values_of(DLDataType dtype) {
    /* By code and bytes. */
    static const Values table[DLB_DTYPE_CODES][32] = {
        [kDLBool] = {[1] = {DLB_BOOL, 1}},
        [kDLInt] = {[1] = {DLB_I8, 1}, [2] = {DLB_I16, 1}, [4] = {DLB_I32, 1}, [8] = {DLB_I64, 1}},
        [kDLUInt] = {[1] = {DLB_U8, 1}, [2] = {DLB_U16, 1}, [4] = {DLB_U32, 1}, [8] = {DLB_U64, 1}},
        [kDLFloat] = {[2] = {DLB_F16, 1}, [4] = {DLB_F32, 1}, [8] = {DLB_F64, 1}},
        [kDLBfloat] = {[2] = {DLB_BF16, 1}},
        [kDLComplex] = {[4] = {DLB_F16, 2}, [8] = {DLB_F32, 2}, [16] = {DLB_F64, 2}},
        [DLB_BCOMPLEX_] = {[4] = {DLB_BF16, 2}},
    };
    return dtype.lanes == 1 ? table[dtype.code][dtype.bits / 8] : (Values){0, 0};
}

bool can_cast(DLDataType from, DLDataType to) {
    Values has = values_of(from), takes = values_of(to);
    return has.parts && has.parts == takes.parts && has.number != takes.number;
}

static DLB_RARE dlb_cast_rule *new_rule(DLDataType from, DLDataType to, bool is_exact) {
    PyObject *source = dtype_object(from, false), *target = source ? dtype_object(to, false) : NULL;
    PyObject *answer =
        target ? call_hook(HOOK_CAST_LIMITS, "(OOi)", source, target, is_exact) : NULL;
    unsigned long long low = 0, high = 0, infinity = 0;
    int only_bounds = 0;
    dlb_cast_rule *rule = NULL;
    if (answer == Py_None ||
        (answer && PyArg_Parse(answer, "(KKKp)", &low, &high, &infinity, &only_bounds))) {
        dlb_limits limits = {low, high, infinity, only_bounds};
        if ((rule = malloc(sizeof *rule))) {
            *rule = dlb_make_cast_rule(values_of(from).number, values_of(to).number,
                                       answer == Py_None ? NULL : &limits);
        } else {
            PyErr_NoMemory();
        }
    }
    Py_XDECREF(source);
    Py_XDECREF(target);
    Py_XDECREF(answer);
    return rule;
}

const dlb_cast_rule *cast_rule(DLDataType from, DLDataType to, bool is_exact) {
    static _Atomic(dlb_cast_rule *) rules[2][DLB_NUMBER_COUNT][DLB_NUMBER_COUNT];
    _Atomic(dlb_cast_rule *) *place =
        &rules[is_exact][values_of(from).number][values_of(to).number];
    dlb_cast_rule *known = atomic_load(place), *made;
    if (known) return known;
    if (!(made = new_rule(from, to, is_exact))) return NULL;
    if (atomic_compare_exchange_strong(place, &known, made)) return made;
    free(made);
    return known;
}

int64_t first_misfit(const dlb_cast_rule *rule, char *result, const int64_t *strides,
                     const Tensor *source) {
    const DLTensor *view = &source->view;
    const dlb_cast cast = {rule,   view->ndim, view->shape, values_of(view->dtype).parts,
                           result, strides,    view->data,  view->strides};
    return dlb_run_cast(&cast);
}

static int64_t run(const dlb_cast_rule *rule, char *result, const int64_t *strides,
                   const Tensor *source) {
    if (Py_MIN(source->extent.size, RELEASE_GIL_BYTES) * Py_MAX(rule->src_size, rule->dst_size) <
        RELEASE_GIL_BYTES) {
        return first_misfit(rule, result, strides, source);
    }
    int64_t misfit;
    Py_BEGIN_ALLOW_THREADS
    misfit = first_misfit(rule, result, strides, source);
    Py_END_ALLOW_THREADS
    return misfit;
}

/* None if all values fit. */
static PyObject *index_of(int64_t misfit, const Tensor *source, const int64_t *strides) {
    if (misfit == DLB_ALL_FIT) Py_RETURN_NONE;
    int64_t index[DLB_MAX_NDIM];
    for (int32_t axis = 0; axis < source->view.ndim; axis++) {
        int64_t extent = source->view.shape[axis];
        index[axis] = extent > 1 ? misfit / strides[axis] % extent : 0;
    }
    return tuple_of_dims(source->view.ndim, index);
}

static DLB_RARE int refuse(const Tensor *result, const Tensor *source, int64_t misfit) {
    PyObject *index = index_of(misfit, source, result->view.strides);
    PyObject *dtype = index ? dtype_object(result->view.dtype, false) : NULL;
    PyObject *none = dtype ? call_hook(HOOK_REFUSE_VALUE, "(OOO)", source, index, dtype) : NULL;
    Py_XDECREF(index);
    Py_XDECREF(dtype);
    Py_XDECREF(none);
    return -1;
}

int cast_values(const dlb_cast_rule *rule, const Tensor *result, const Tensor *source) {
    int64_t misfit = run(rule, result->view.data, result->view.strides, source);
    return misfit == DLB_ALL_FIT ? 0 : refuse(result, source, misfit);
}

static const dlb_cast_rule *rule_if_readable(const Tensor *source, DLDataType to) {
    if (!can_cast(source->view.dtype, to) || !is_on_host(source)) {
        PyErr_Format(PyExc_ValueError, "the engine cannot make this cast of %R", source);
        return NULL;
    }
    const dlb_cast_rule *rule = cast_rule(source->view.dtype, to, false);
    return rule && check_readable(source) == 0 ? rule : NULL;
}

static bool can_receive(const Tensor *result, const Tensor *source) {
    const DLTensor *to = &result->view, *from = &source->view;
    return is_on_host(result) && !(result->flags & TENSOR_READ_ONLY) && same_shape(to, from) &&
           (!result->extent.size || (dlb_is_dense(layout_of(result)) && !result->extent.low)) &&
           !dlb_spans_meet_(to, &result->extent, from, &source->extent);
}

/* cast_into(result, source): the index of the first misfit in the result's order, or None. */
static PyObject *cast_into(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *result, *source;
    if (!PyArg_ParseTuple(args, "O!O!", &TensorType, &result, &TensorType, &source)) return NULL;
    const dlb_cast_rule *rule = rule_if_readable(source, result->view.dtype);
    if (!rule || check_readable(result) < 0) return NULL;
    if (!can_receive(result, source)) {
        return PyErr_Format(PyExc_ValueError, "cannot cast %R into %R", source, result);
    }
    const int64_t *strides = result->view.strides;
    return index_of(run(rule, result->view.data, strides, source), source, strides);
}

/* find_misfit(source, dtype): the same with no result, in the source's dim order. */
static PyObject *find_misfit(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *source;
    ElementType type;
    if (!PyArg_ParseTuple(args, "O!O&", &TensorType, &source, convert_element_type, &type)) {
        return NULL;
    }
    const dlb_cast_rule *rule = rule_if_readable(source, type.dtype);
    if (!rule) return NULL;
    int32_t dim_order[DLB_MAX_NDIM];
    int64_t strides[DLB_MAX_NDIM];
    dlb_dim_order(layout_of(source), dim_order);
    dlb_canonical_strides(source->view.ndim, source->view.shape, dim_order, strides);
    return index_of(run(rule, NULL, strides, source), source, strides);
}

static PyObject *engine_casts(PyObject *Py_UNUSED(module), PyObject *args) {
    ElementType from, to;
    if (!PyArg_ParseTuple(args, "O&O&", convert_element_type, &from, convert_element_type, &to)) {
        return NULL;
    }
    return PyBool_FromLong(can_cast(from.dtype, to.dtype));
}

PyMethodDef cast_functions[] = {
    {"can_cast", engine_casts, METH_VARARGS, NULL},
    {"cast_into", cast_into, METH_VARARGS, NULL},
    {"find_misfit", find_misfit, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
