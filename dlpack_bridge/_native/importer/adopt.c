/* Descriptors, managed tensors and capsules become Tensors here, all through validate_tensor. */
#include "../core.h"

const char LEGACY_NAME[] = "dltensor", VERSIONED_NAME[] = "dltensor_versioned";
static const char USED_LEGACY_NAME[] = "used_dltensor";
static const char USED_VERSIONED_NAME[] = "used_dltensor_versioned";

/* Our own copy of the fields is what gets checked, so a producer cannot change them afterwards. */
Tensor *validate_tensor(Tensor *tensor, uint64_t flags) {
    dlb_error error;
    DLTensor *view = &tensor->view;
    dlb_status status = dlb_validate(view, flags, &tensor->extent, &error);
    if (status) {
        Py_DECREF(tensor);
        return raise_status(status, &error);
    }
    tensor->flags = (uint32_t)flags;
    if (view->dtype.bits >= 8) tensor->flags &= ~(uint32_t)TENSOR_PADDED;
    if (!view->strides) {
        view->strides = tensor->dims + view->ndim;
        dlb_canonical_strides(view->ndim, view->shape, NULL, view->strides);
    }
    if (view->byte_offset && !is_opaque(tensor)) {
        view->data = dlb_first_element(view);
        view->byte_offset = 0;
    }
    return tensor;
}

Tensor *tensor_from_descriptor(const DLTensor *descriptor, uint64_t flags) {
    dlb_error error;
    DLTensor source = *descriptor;
    dlb_status status = dlb_validate_rank(&source, &error);
    if (status) return raise_status(status, &error);
    Tensor *tensor = allocate_tensor(source.ndim);
    if (!tensor) return NULL;
    DLTensor *view = &tensor->view;
    view->data = source.data;
    view->device = source.device;
    view->dtype = source.dtype;
    view->byte_offset = source.byte_offset;
    for (int32_t axis = 0; axis < source.ndim; axis++) {
        view->shape[axis] = source.shape[axis];
        if (source.strides) view->strides[axis] = source.strides[axis];
    }
    if (!source.strides) view->strides = NULL;
    return validate_tensor(tensor, flags);
}

static void delete_versioned(void *resource) {
    DLManagedTensorVersioned *managed = resource;
    if (managed->deleter) managed->deleter(managed);
}

static void delete_legacy(void *resource) {
    DLManagedTensor *managed = resource;
    if (managed->deleter) managed->deleter(managed);
}

static void own_managed(Tensor *tensor, void *managed, bool versioned) {
    tensor->resource = managed;
    tensor->release = versioned ? delete_versioned : delete_legacy;
}

bool came_as_legacy(const Tensor *tensor) {
    return tensor->release == delete_legacy;
}

static Tensor *read_versioned(const DLManagedTensorVersioned *managed) {
    dlb_error error;
    dlb_status status = dlb_validate_version(managed->version, &error);
    if (status) return raise_status(status, &error);
    return tensor_from_descriptor(&managed->dl_tensor, managed->flags);
}

Tensor *tensor_from_managed(DLManagedTensorVersioned *managed) {
    if (!managed) return raise_error(HOOK_INVALID_TENSOR_ERROR, "the managed tensor is NULL");
    Tensor *tensor = read_versioned(managed);
    if (!tensor) {
        call_deleter(delete_versioned, managed);
        return NULL;
    }
    own_managed(tensor, managed, true);
    return tensor;
}

/* Renames an unused capsule in one step, so that of two racing consumers only one gets it.
 * Gives the name it had, and returns NULL with no exception if that was not an unused one. */
static void *claim(PyObject *capsule, const char **name, bool *versioned) {
    void *managed = NULL;
    Py_BEGIN_CRITICAL_SECTION(capsule);
    *name = PyCapsule_GetName(capsule);
    *versioned = *name && strcmp(*name, VERSIONED_NAME) == 0;
    if (*versioned || (*name && strcmp(*name, LEGACY_NAME) == 0)) {
        managed = PyCapsule_GetPointer(capsule, *name);
        PyCapsule_SetName(capsule, *versioned ? USED_VERSIONED_NAME : USED_LEGACY_NAME);
    }
    Py_END_CRITICAL_SECTION();
    return managed;
}

static void unclaim(PyObject *capsule, const char *name) {
    Py_BEGIN_CRITICAL_SECTION(capsule);
    PyCapsule_SetName(capsule, name);
    Py_END_CRITICAL_SECTION();
}

static void *reject_name(const char *name) {
    if (name && (!strcmp(name, USED_LEGACY_NAME) || !strcmp(name, USED_VERSIONED_NAME))) {
        return raise_error(HOOK_INVALID_TENSOR_ERROR,
                           "the capsule's name is '%s': it was already consumed, and each capsule "
                           "can be imported once; export a new one",
                           name);
    }
    return raise_error(HOOK_INVALID_TENSOR_ERROR,
                       "the capsule's name is '%.100s'; it must be '%s' or '%s'",
                       name ? name : "NULL", LEGACY_NAME, VERSIONED_NAME);
}

/* A rejected capsule stays unconsumed, so its own destructor calls the deleter. */
static Tensor *read_capsule(PyObject *capsule, bool consume) {
    const char *name;
    bool versioned;
    if (!PyCapsule_CheckExact(capsule)) {
        return raise_error(HOOK_INVALID_TENSOR_ERROR,
                           "__dlpack__ returned a %.100s; it must return a capsule",
                           Py_TYPE(capsule)->tp_name);
    }
    void *managed = claim(capsule, &name, &versioned);
    if (!managed) return reject_name(name);
    Tensor *tensor = versioned
                         ? read_versioned(managed)
                         : tensor_from_descriptor(&((DLManagedTensor *)managed)->dl_tensor, 0);
    if (tensor && consume) {
        own_managed(tensor, managed, versioned);
    } else {
        unclaim(capsule, name);
    }
    return tensor;
}

Tensor *tensor_from_capsule(PyObject *capsule) {
    return read_capsule(capsule, true);
}

Tensor *peek_capsule(PyObject *capsule) {
    Tensor *tensor = read_capsule(capsule, false);
    if (!tensor) return NULL;
    tensor->flags |= TENSOR_PEEKED;
    set_owner(tensor, capsule);
    return tensor;
}

/* The result has the very fields that were planned with. */
Tensor *consume_peeked(Tensor *peeked) {
    const char *name;
    bool versioned;
    Tensor *tensor = shallow_copy(peeked);
    if (!tensor) return NULL;
    void *managed = claim(peeked->owner, &name, &versioned);
    if (!managed) {
        Py_DECREF(tensor);
        return reject_name(name);
    }
    tensor->flags &= ~(uint32_t)TENSOR_PEEKED;
    own_managed(tensor, managed, versioned);
    return tensor;
}

static PyObject *consume(PyObject *Py_UNUSED(module), PyObject *object) {
    Tensor *peeked = (Tensor *)object;
    if (!Py_IS_TYPE(object, &TensorType) || !(peeked->flags & TENSOR_PEEKED)) {
        return PyErr_Format(PyExc_TypeError, "expected a peeked capsule");
    }
    return (PyObject *)consume_peeked(peeked);
}

static PyObject *from_managed(PyObject *Py_UNUSED(module), PyObject *address) {
    void *managed = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : (PyObject *)tensor_from_managed(managed);
}

/* `fields` are the address, the byte offset or NULL, the shape and the strides. */
Tensor *tensor_from_fields(PyObject *const *fields, ElementType type, DLDevice device,
                           uint64_t *address) {
    DLTensor descriptor = {.device = device, .dtype = type.dtype};
    Dims shape, strides;
    if (parse_unsigned(fields[0], "address", UINTPTR_MAX, address) < 0 ||
        (fields[1] &&
         parse_unsigned(fields[1], "byte_offset", UINT64_MAX, &descriptor.byte_offset) < 0) ||
        parse_dims(fields[2], "shape", &shape) < 0) {
        return NULL;
    }
    if (fields[3] != Py_None) {
        if (parse_dims(fields[3], "strides", &strides) < 0) return NULL;
        if (strides.count != shape.count) {
            return raise_error(HOOK_INVALID_TENSOR_ERROR,
                               "strides is %R, but shape %R needs %d entries", fields[3], fields[2],
                               shape.count);
        }
        descriptor.strides = strides.values;
    }
    descriptor.data = (void *)(uintptr_t)*address;
    descriptor.ndim = shape.count;
    descriptor.shape = shape.values;
    return tensor_from_descriptor(&descriptor, type.padded ? TENSOR_PADDED : 0);
}

static PyObject *from_fields(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *fields[4], *owner, *context;
    ElementType type;
    DLDevice device;
    unsigned int flags;
    if (!PyArg_ParseTuple(args, "OOOOO&O&IOO", &fields[0], &fields[1], &fields[2], &fields[3],
                          convert_element_type, &type, convert_device, &device, &flags, &owner,
                          &context)) {
        return NULL;
    }
    uint64_t address;
    Tensor *tensor = tensor_from_fields(fields, type, device, &address);
    if (!tensor) return NULL;
    tensor->flags |= flags & ~(unsigned)TENSOR_PADDED;
    if (Py_IS_TYPE(owner, &TensorType)) {
        share_memory(tensor, (Tensor *)owner);
    } else if (owner != Py_None) {
        set_owner(tensor, owner);
    }
    if (context != Py_None) Py_XSETREF(tensor->context, Py_NewRef(context));
    return (PyObject *)tensor;
}

PyMethodDef adopt_functions[] = {
    {"consume", consume, METH_O, NULL},
    {"from_managed", from_managed, METH_O, NULL},
    {"from_fields", from_fields, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
