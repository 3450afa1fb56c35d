/* Tensors out as managed tensors and capsules. */
#include "../core.h"

static void delete_versioned(DLManagedTensorVersioned *managed) {
    if (managed) free_export_from_any_thread((Export *)managed);
}

static void delete_legacy(DLManagedTensor *managed) {
    if (managed) free_export_from_any_thread((Export *)managed);
}

/* One allocation, with its own shape and strides: a consumer that edits them cannot harm ours. */
Export *new_export(Tensor *tensor, bool legacy, uint32_t flags) {
    int32_t ndim = tensor->view.ndim;
    if (check_has_memory(tensor) < 0 || hold_bytes(tensor, HOLD_OR_FREEZE) < 0) return NULL;
    Export *export = allocate_export(tensor);
    if (!export) return NULL;
    DLTensor *view = legacy ? &export->legacy.dl_tensor : &export->versioned.dl_tensor;
    describe_for_export(tensor, view);
    const int64_t *shape = tensor->view.shape, *strides = exported_strides(tensor);
    for (int32_t axis = 0; axis < ndim; axis++) {
        export->dims[axis] = shape[axis];
        export->dims[ndim + axis] = strides[axis];
    }
    view->shape = export->dims;
    view->strides = export->dims + ndim;
    if (legacy) {
        export->legacy.manager_ctx = export;
        export->legacy.deleter = delete_legacy;
    } else {
        export->versioned.version = (DLPackVersion){DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
        export->versioned.manager_ctx = export;
        export->versioned.deleter = delete_versioned;
        export->versioned.flags = flags;
    }
    return export;
}

/* A consumer that gives a capsule back may restore the name from a string of its own. */
static void destroy_capsule(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (name == VERSIONED_NAME || name == LEGACY_NAME ||
        (name && (!strcmp(name, VERSIONED_NAME) || !strcmp(name, LEGACY_NAME)))) {
        free_export(PyCapsule_GetPointer(capsule, name));
    }
}

PyObject *new_capsule(Tensor *tensor, bool legacy, uint32_t flags) {
    Export *export = new_export(tensor, legacy, flags);
    if (!export) return NULL;
    PyObject *capsule =
        PyCapsule_New(export, legacy ? LEGACY_NAME : VERSIONED_NAME, destroy_capsule);
    if (!capsule) free_export(export);
    return capsule;
}

static PyObject *capsule_of(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *tensor;
    int legacy;
    if (!PyArg_ParseTuple(args, "O!p", &TensorType, &tensor, &legacy)) return NULL;
    return new_capsule(tensor, legacy, forwarded_flags(tensor));
}

static PyObject *capsule_address(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    const char *name;
    if (!PyArg_ParseTuple(args, "Os", &capsule, &name)) return NULL;
    void *pointer = PyCapsule_GetPointer(capsule, name);
    return pointer ? PyLong_FromVoidPtr(pointer) : NULL;
}

PyMethodDef export_functions[] = {
    {"capsule_address", capsule_address, METH_VARARGS, NULL},
    {"capsule_of", capsule_of, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
