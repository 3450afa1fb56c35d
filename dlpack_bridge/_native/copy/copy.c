/* Allocating host tensors and copying between them. */
#include "copy.h"

#include "relayout/relayout.h"

_Atomic int tracker_count;

/* Small buffers all have one size, so that a freed one serves the next copy. */
#define SMALL_BUFFER_BYTES 256
static void *spare_buffers; /* each holds the address of the next */
static int spare_buffer_count;

static void release_small_buffer(void *buffer) {
    if (spare_buffer_count >= SPARE_LIMIT) {
        dlb_buffer_free(buffer);
        return;
    }
    *(void **)buffer = spare_buffers;
    spare_buffers = buffer;
    spare_buffer_count++;
}

bool has_own_buffer(const Tensor *tensor) {
    return tensor->release == release_small_buffer || tensor->release == dlb_buffer_free;
}

/* The tensor will release them. */
static char *allocate_bytes(Tensor *tensor, uint64_t nbytes) {
    bool is_small = SPARE_LIMIT && nbytes <= SMALL_BUFFER_BYTES;
    void *buffer = NULL;
    if (is_small && spare_buffers) {
        buffer = spare_buffers;
        spare_buffers = *(void **)buffer;
        spare_buffer_count--;
    } else if (nbytes <= PY_SSIZE_T_MAX) {
        buffer = dlb_buffer_alloc(is_small ? SMALL_BUFFER_BYTES : (size_t)nbytes);
    }
    if (!buffer) {
        PyErr_Format(PyExc_MemoryError, "cannot allocate %llu bytes for a copy",
                     (unsigned long long)nbytes);
        return NULL;
    }
    tensor->resource = buffer;
    tensor->release = is_small ? release_small_buffer : dlb_buffer_free;
    return buffer;
}

DLB_FLATTEN Tensor *meta_on_host(dlb_layout layout, ElementType type) {
    /* Aligned to anything, and every valid span fits around it. */
    void *middle = (void *)(UINTPTR_MAX / 2 + 1);
    DLTensor descriptor = {middle,
                           {kDLCPU, 0},
                           layout.ndim,
                           type.dtype,
                           (int64_t *)layout.shape,
                           (int64_t *)layout.strides,
                           0};
    Tensor *tensor = tensor_from_descriptor(&descriptor, type.padded ? TENSOR_PADDED : 0);
    if (tensor) tensor->flags |= TENSOR_IS_COPY | TENSOR_META;
    return tensor;
}

uint64_t bytes_needed(const Tensor *meta, uint64_t align) {
    uint64_t behind = (uint64_t)-meta->extent.low;
    uint64_t slack = align > BUFFER_ALIGNMENT || behind ? Py_MAX(align, BUFFER_ALIGNMENT) : 0;
    return behind + (uint64_t)meta->extent.high + slack;
}

/* Every byte that a copy will not write is zeroed, so that nothing stale can be read or saved. */
void place_in(Tensor *tensor, char *buffer, uint64_t align) {
    uint64_t behind = (uint64_t)-tensor->extent.low, span = behind + (uint64_t)tensor->extent.high;
    if (align < BUFFER_ALIGNMENT) align = BUFFER_ALIGNMENT;
    tensor->flags &= ~(uint32_t)TENSOR_META;
    char *first = buffer + behind + ((0 - ((uintptr_t)buffer + behind)) & (align - 1));
    tensor->view.data = first;
    bool packed = element_bits(tensor) % 8 != 0;
    if (span > (uint64_t)tensor->extent.nbytes ||
        (packed && (behind || !dlb_is_dense(layout_of(tensor))))) {
        memset(first - behind, 0, (size_t)span);
    } else if (packed && span > 0) {
        first[span - 1] = 0;
    }
}

int give_memory(Tensor *tensor, uint64_t align) {
    char *buffer = allocate_bytes(tensor, bytes_needed(tensor, align));
    if (buffer) place_in(tensor, buffer, align);
    return buffer ? 0 : -1;
}

void copy_whole_bytes(char *result, const int64_t *strides, const Tensor *source) {
    int64_t itemsize = element_bits(source) / 8, to[DLB_MAX_NDIM], from[DLB_MAX_NDIM];
    for (int32_t axis = 0; axis < source->view.ndim; axis++) {
        bool moves = source->view.shape[axis] > 1;
        to[axis] = moves ? strides[axis] * itemsize : 0;
        from[axis] = moves ? source->view.strides[axis] * itemsize : 0;
    }
    dlb_relayout(&(dlb_copy){source->view.ndim, source->view.shape, (size_t)itemsize, result, to,
                             source->view.data, from});
}

static void copy_elements(const Tensor *destination, const Tensor *source) {
    int64_t bits = element_bits(source);
    if (bits % 8 == 0 && element_bits(destination) == bits) {
        copy_whole_bytes(destination->view.data, destination->view.strides, source);
    } else {
        const DLTensor *to = &destination->view, *from = &source->view;
        dlb_relayout_packed(&(dlb_packed_copy){
            from->ndim, from->shape, dlb_element_bits(from->dtype, 0), element_bits(destination),
            bits, to->data, to->strides, from->data, from->strides});
    }
}

static void transfer(const Tensor *destination, const Tensor *source) {
    if (source->extent.nbytes >= RELEASE_GIL_BYTES) {
        Py_BEGIN_ALLOW_THREADS
        copy_elements(destination, source);
        Py_END_ALLOW_THREADS
    } else if (source->extent.size > 0) {
        copy_elements(destination, source);
    }
}

/* Its own strides if it is dense, or else those of its dim order. */
void nearest_dense_strides(const Tensor *tensor, int64_t *strides) {
    dlb_layout layout = layout_of(tensor);
    int32_t dim_order[DLB_MAX_NDIM];
    bool keep = dlb_is_dense(layout);
    for (int32_t axis = 0; axis < layout.ndim; axis++) {
        strides[axis] = layout.strides[axis];
        keep &= strides[axis] >= 0;
    }
    if (keep) return;
    dlb_dim_order(layout, dim_order);
    dlb_canonical_strides(layout.ndim, layout.shape, dim_order, strides);
}

Tensor *meta_of_copy(const Tensor *source, const int64_t *strides) {
    dlb_layout layout = {source->view.ndim, source->view.shape, strides};
    return meta_on_host(layout, (ElementType){source->view.dtype, source->flags & TENSOR_PADDED});
}

int fill_copy(const Tensor *copy, const Tensor *source) {
    const DLDataType from = source->view.dtype, to = copy->view.dtype;
    const dlb_cast_rule *rule = NULL;
    if (!dlb_dtype_equal(from, to) && !(rule = cast_rule(from, to, false))) return -1;
    if (check_storage(source) < 0) return -1;
    if (rule) return cast_values(rule, copy, source);
    transfer(copy, source);
    return 0;
}

DLB_FLATTEN int make_copy(Tensor *meta, const Tensor *source, uint64_t align) {
    return give_memory(meta, align) < 0 ? -1 : fill_copy(meta, source);
}

static int find_difference_of_values(const Tensor *destination, const Tensor *source) {
    const DLTensor *to = &destination->view, *from = &source->view;
    if (!is_on_host(destination) || !is_on_host(source)) return DIFFERENT_DEVICE;
    if (!dlb_dtype_equal(to->dtype, from->dtype)) return DIFFERENT_DTYPE;
    return same_shape(to, from) ? 0 : DIFFERENT_SHAPE;
}

int find_difference(const Tensor *destination, const Tensor *source) {
    int difference = find_difference_of_values(destination, source);
    bool recodes = (destination->flags ^ source->flags) & TENSOR_PADDED;
    return recodes && difference != DIFFERENT_DEVICE ? DIFFERENT_DTYPE : difference;
}

/* The two match, and the destination does not overlap itself. They may share memory. */
int overwrite(const Tensor *destination, const Tensor *source) {
    if (check_storage(destination) < 0 || check_storage(source) < 0) return -1;
    if (!dlb_spans_meet_(&destination->view, &destination->extent, &source->view,
                         &source->extent)) {
        transfer(destination, source);
        return 0;
    }
    int64_t strides[DLB_MAX_NDIM];
    nearest_dense_strides(source, strides);
    Tensor *aside = meta_of_copy(source, strides);
    int failed = !aside || make_copy(aside, source, 0) < 0;
    if (!failed) transfer(destination, aside);
    Py_XDECREF(aside);
    return failed ? -1 : 1;
}

static PyObject *allocate(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *shape_object, *strides_object;
    ElementType type;
    Dims shape, strides;
    unsigned long long align;
    if (!PyArg_ParseTuple(args, "OOO&K", &shape_object, &strides_object, convert_element_type,
                          &type, &align) ||
        parse_dims(shape_object, "shape", &shape) < 0 ||
        parse_dims(strides_object, "strides", &strides) < 0) {
        return NULL;
    }
    if (shape.count != strides.count) return PyErr_Format(PyExc_ValueError, "ranks differ");
    dlb_layout layout = {shape.count, shape.values, strides.values};
    Tensor *tensor = meta_on_host(layout, type);
    if (tensor && give_memory(tensor, align) < 0) Py_CLEAR(tensor);
    return (PyObject *)tensor;
}

static PyObject *dense_strides(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *tensor;
    int64_t strides[DLB_MAX_NDIM];
    if (!PyArg_ParseTuple(args, "O!", &TensorType, &tensor)) return NULL;
    nearest_dense_strides(tensor, strides);
    return tuple_of_dims(tensor->view.ndim, strides);
}

static int parse_pair(PyObject *args, Tensor **first, Tensor **second) {
    return PyArg_ParseTuple(args, "O!O!", &TensorType, first, &TensorType, second);
}

/* The caller has made sure that the destination does not overlap itself. The padding may differ. */
static PyObject *copy_into(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *destination, *source;
    if (!parse_pair(args, &destination, &source) || check_has_memory(destination) < 0 ||
        check_has_memory(source) < 0) {
        return NULL;
    }
    if (find_difference_of_values(destination, source) || (destination->flags & TENSOR_READ_ONLY)) {
        return PyErr_Format(PyExc_ValueError, "cannot copy %R into %R", source, destination);
    }
    int went_aside = overwrite(destination, source);
    return went_aside < 0 ? NULL : PyBool_FromLong(went_aside);
}

static PyObject *difference(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *destination, *source;
    if (!parse_pair(args, &destination, &source)) return NULL;
    return PyLong_FromLong(find_difference(destination, source));
}

static PyObject *count_trackers(PyObject *Py_UNUSED(module), PyObject *args) {
    int change;
    if (!PyArg_ParseTuple(args, "i", &change)) return NULL;
    atomic_fetch_add(&tracker_count, change);
    Py_RETURN_NONE;
}

PyMethodDef copy_functions[] = {
    {"allocate", allocate, METH_VARARGS, NULL},
    {"nearest_dense_strides", dense_strides, METH_VARARGS, NULL},
    {"copy_into", copy_into, METH_VARARGS, NULL},
    {"difference", difference, METH_VARARGS, NULL},
    {"count_trackers", count_trackers, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
