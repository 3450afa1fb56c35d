/* The headers' layout analysis and tables, for the Python side. */
#include "../core.h"

typedef struct {
    Dims shape, strides;
    dlb_layout layout;
} Geometry;

static int check_measure(dlb_status status, const dlb_error *error) {
    if (status) raise_error(HOOK_LAYOUT_ERROR, "invalid layout: %s", error->message);
    return status ? -1 : 0;
}

static int parse_shape(PyObject *object, Dims *shape, dlb_extent *extent) {
    dlb_error error;
    if (parse_dims(object, "shape", shape) < 0) return -1;
    return check_measure(dlb_measure_shape_(shape->count, shape->values, 8, extent, &error),
                         &error);
}

/* For "O&": a (shape, strides) pair, which the analysis may then trust. */
static int convert_geometry(PyObject *pair, void *out) {
    Geometry *geometry = out;
    PyObject *shape, *strides;
    dlb_extent extent;
    dlb_error error;
    if (!PyArg_ParseTuple(pair, "OO", &shape, &strides) ||
        parse_shape(shape, &geometry->shape, &extent) < 0 ||
        parse_dims(strides, "strides", &geometry->strides) < 0) {
        return 0;
    }
    if (geometry->shape.count != geometry->strides.count) {
        PyErr_Format(PyExc_ValueError, "shape %R and strides %R differ in length", shape, strides);
        return 0;
    }
    dlb_layout layout = {geometry->shape.count, geometry->shape.values, geometry->strides.values};
    geometry->layout = layout;
    return extent.size == 0 ||
           check_measure(
               dlb_measure_strides_(layout.ndim, layout.shape, layout.strides, 8, &extent, &error),
               &error) == 0;
}

static PyObject *tuple_of_axes(int32_t count, const int32_t *axes) {
    int64_t values[DLB_MAX_NDIM];
    for (int32_t at = 0; at < count; at++) values[at] = axes[at];
    return tuple_of_dims(count, values);
}

static PyObject *checked_geometry(PyObject *Py_UNUSED(module), PyObject *pair) {
    Geometry geometry;
    if (!convert_geometry(pair, &geometry)) return NULL;
    return Py_BuildValue("(NN)", tuple_of_dims(geometry.layout.ndim, geometry.layout.shape),
                         tuple_of_dims(geometry.layout.ndim, geometry.layout.strides));
}

static PyObject *dim_order(PyObject *Py_UNUSED(module), PyObject *pair) {
    Geometry geometry;
    int32_t axes[DLB_MAX_NDIM];
    if (!convert_geometry(pair, &geometry)) return NULL;
    dlb_dim_order(geometry.layout, axes);
    return tuple_of_axes(geometry.layout.ndim, axes);
}

static PyObject *axis_not_dense(PyObject *Py_UNUSED(module), PyObject *pair) {
    Geometry geometry;
    if (!convert_geometry(pair, &geometry)) return NULL;
    int32_t axis = dlb_axis_not_dense(geometry.layout);
    return axis < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(axis);
}

/* None if there is no overlap, or else the axes that take part: none of them if undecided. */
static PyObject *overlapping_axes(PyObject *Py_UNUSED(module), PyObject *pair) {
    Geometry geometry;
    uint64_t mask;
    int32_t axes[DLB_MAX_NDIM], count = 0;
    if (!convert_geometry(pair, &geometry)) return NULL;
    if (dlb_find_overlap(geometry.layout, &mask) == DLB_OVERLAP_NONE) Py_RETURN_NONE;
    for (int32_t axis = 0; axis < geometry.layout.ndim; axis++) {
        if (mask >> axis & 1) axes[count++] = axis;
    }
    return tuple_of_axes(count, axes);
}

static PyObject *matches_dim_order(PyObject *Py_UNUSED(module), PyObject *args) {
    Geometry geometry;
    PyObject *order;
    int32_t axes[DLB_MAX_NDIM];
    if (!PyArg_ParseTuple(args, "O&O", convert_geometry, &geometry, &order) ||
        parse_dim_order(order, geometry.layout.ndim, axes) < 0) {
        return NULL;
    }
    return PyBool_FromLong(dlb_matches_dim_order(geometry.layout, axes));
}

static PyObject *named_dim_order(PyObject *Py_UNUSED(module), PyObject *args) {
    int order, ndim;
    int32_t axes[DLB_MAX_NDIM];
    if (!PyArg_ParseTuple(args, "ii", &order, &ndim)) return NULL;
    if (ndim < 0 || ndim > DLB_MAX_NDIM || !dlb_named_dim_order((dlb_order)order, ndim, axes)) {
        Py_RETURN_NONE;
    }
    return tuple_of_axes(ndim, axes);
}

static PyObject *canonical_strides(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *shape_object, *order;
    Dims shape;
    dlb_extent extent;
    int32_t axes[DLB_MAX_NDIM];
    int64_t strides[DLB_MAX_NDIM];
    if (!PyArg_ParseTuple(args, "OO", &shape_object, &order) ||
        parse_shape(shape_object, &shape, &extent) < 0 ||
        parse_dim_order(order, shape.count, axes) < 0) {
        return NULL;
    }
    dlb_canonical_strides(shape.count, shape.values, axes, strides);
    return tuple_of_dims(shape.count, strides);
}

static PyObject *share_an_element(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *a, *b;
    if (!PyArg_ParseTuple(args, "O!O!", &TensorType, &a, &TensorType, &b)) return NULL;
    return PyBool_FromLong(dlb_find_shared(&a->view, a->flags & TENSOR_PADDED, &b->view,
                                           b->flags & TENSOR_PADDED) != DLB_OVERLAP_NONE);
}

static PyObject *is_exclusive(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *a, *b;
    if (!PyArg_ParseTuple(args, "O!O!", &TensorType, &a, &TensorType, &b)) return NULL;
    return PyBool_FromLong(
        dlb_is_exclusive(&a->view, a->flags & TENSOR_PADDED, &b->view, b->flags & TENSOR_PADDED));
}

/* None for fields that make no dtype. */
static PyObject *dtype_name(PyObject *Py_UNUSED(module), PyObject *args) {
    int code, bits, lanes;
    char name[DLB_DTYPE_NAME_SIZE];
    if (!PyArg_ParseTuple(args, "iii", &code, &bits, &lanes)) return NULL;
    DLDataType dtype = {(uint8_t)code, (uint8_t)bits, (uint16_t)lanes};
    bool fits = dtype.code == code && dtype.bits == bits && dtype.lanes == lanes;
    if (!fits || !dlb_dtype_is_valid(dtype)) Py_RETURN_NONE;
    return PyUnicode_FromString(dlb_dtype_name(dtype, name));
}

static PyObject *bits_of_element(PyObject *Py_UNUSED(module), PyObject *dtype) {
    ElementType type;
    if (!convert_element_type(dtype, &type)) return NULL;
    return PyLong_FromLongLong(dlb_element_bits(type.dtype, type.padded ? TENSOR_PADDED : 0));
}

/* (name, is host memory), or None for an unknown type. */
static PyObject *device_info(PyObject *Py_UNUSED(module), PyObject *args) {
    int type;
    if (!PyArg_ParseTuple(args, "i", &type)) return NULL;
    const dlb_device_info *info = dlb_device_info_of(type);
    if (!info->name) Py_RETURN_NONE;
    return Py_BuildValue("(sN)", info->name, PyBool_FromLong(info->memory == DLB_MEMORY_HOST));
}

PyMethodDef geometry_functions[] = {
    {"checked_geometry", checked_geometry, METH_O, NULL},
    {"dim_order", dim_order, METH_O, NULL},
    {"axis_not_dense", axis_not_dense, METH_O, NULL},
    {"overlapping_axes", overlapping_axes, METH_O, NULL},
    {"matches_dim_order", matches_dim_order, METH_VARARGS, NULL},
    {"named_dim_order", named_dim_order, METH_VARARGS, NULL},
    {"canonical_strides", canonical_strides, METH_VARARGS, NULL},
    {"share_an_element", share_an_element, METH_VARARGS, NULL},
    {"is_exclusive", is_exclusive, METH_VARARGS, NULL},
    {"dtype_name", dtype_name, METH_VARARGS, NULL},
    {"element_bits", bits_of_element, METH_O, NULL},
    {"device_info", device_info, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
