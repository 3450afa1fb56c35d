/* The C exchange table: the one that Tensor offers, and finding a usable one of someone else's. */
#include "../core.h"
#include "../copy/relayout/relayout.h"

static const char TABLE_NAME[] = "dlpack_exchange_api";

const DLPackExchangeAPI *table_in(PyObject *capsule) {
    if (!PyCapsule_IsValid(capsule, TABLE_NAME)) return NULL;
    const DLPackExchangeAPIHeader *header = PyCapsule_GetPointer(capsule, TABLE_NAME);
    while (header && header->version.major > DLPACK_MAJOR_VERSION) {
        const DLPackExchangeAPIHeader *older = header->prev_api;
        /* A chain that does not go down might go round. */
        header = older && older->version.major < header->version.major ? older : NULL;
    }
    if (!header || header->version.major != DLPACK_MAJOR_VERSION) return NULL;
    const DLPackExchangeAPI *table = (const DLPackExchangeAPI *)header;
    return table->managed_tensor_from_py_object_no_sync ? table : NULL;
}

typedef struct {
    DLManagedTensorVersioned managed;
    int64_t dims[];
} Allocation;

static void delete_allocation(DLManagedTensorVersioned *managed) {
    dlb_buffer_free(managed->dl_tensor.data);
    free(managed);
}

/* Runs without the GIL. */
static int allocate(DLTensor *prototype, DLManagedTensorVersioned **out, void *context,
                    void (*set_error)(void *, const char *, const char *)) {
    dlb_error error;
    dlb_extent extent;
    /* The data is a placeholder until the size is known. */
    DLTensor view = {
        &error, prototype->device, prototype->ndim, prototype->dtype, prototype->shape, NULL, 0};
    *out = NULL;
    if (dlb_validate(&view, 0, &extent, &error)) {
        set_error(context, "ValueError", error.message);
        return -1;
    }
    if (view.device.device_type != kDLCPU) {
        set_error(context, "BufferError", "dlpack_bridge allocates only on the CPU");
        return -1;
    }
    Allocation *allocation = malloc(sizeof *allocation + 2 * (size_t)view.ndim * sizeof(int64_t));
    view.data = allocation ? dlb_buffer_alloc((size_t)extent.nbytes) : NULL;
    if (!view.data) {
        free(allocation);
        set_error(context, "MemoryError", "cannot allocate the tensor");
        return -1;
    }
    view.shape = allocation->dims;
    view.strides = allocation->dims + view.ndim;
    for (int32_t axis = 0; axis < view.ndim; axis++) view.shape[axis] = prototype->shape[axis];
    dlb_canonical_strides(view.ndim, view.shape, NULL, view.strides);
    allocation->managed = (DLManagedTensorVersioned){
        {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, allocation, delete_allocation, 0, view};
    *out = &allocation->managed;
    return 0;
}

/* Borrowed. current_stream cannot name a tensor's own stream, so the stream it does name is made
 * to wait for the tensor here. */
static Tensor *ready_tensor(PyObject *object) {
    if (!Py_IS_TYPE(object, &TensorType)) {
        PyErr_Format(PyExc_TypeError, "expected a dlpack_bridge.Tensor, found %.100s",
                     Py_TYPE(object)->tp_name);
        return NULL;
    }
    if (check_readable((Tensor *)object) < 0) return NULL;
    if (!is_on_host((Tensor *)object)) {
        PyObject *result = call_hook(HOOK_ORDER_FOR_TABLE, "(O)", object);
        if (!result) return NULL;
        Py_DECREF(result);
    }
    return (Tensor *)object;
}

static int export_managed(void *object, DLManagedTensorVersioned **out) {
    Tensor *tensor = ready_tensor(object);
    Export *export = tensor ? new_export(tensor, false, forwarded_flags(tensor)) : NULL;
    *out = export ? &export->versioned : NULL;
    return export ? 0 : -1;
}

static int import_managed(DLManagedTensorVersioned *managed, void **out) {
    *out = with_no_stream(tensor_from_managed(managed));
    return *out ? 0 : -1;
}

static int lend_descriptor(void *object, DLTensor *out) {
    Tensor *tensor = ready_tensor(object);
    if (!tensor) return -1;
    if (forwarded_flags(tensor)) {
        bool padded = tensor->flags & TENSOR_PADDED;
        raise_error(padded ? HOOK_DTYPE_ERROR : HOOK_READ_ONLY_ERROR,
                    "a bare DLTensor cannot say that it is %s; ask for a managed tensor",
                    padded ? "padded" : "read-only");
        return -1;
    }
    describe_for_export(tensor, out);
    return 0;
}

static int current_stream(DLDeviceType Py_UNUSED(type), int32_t Py_UNUSED(id), void **out) {
    *out = NULL; /* the default stream */
    return 0;
}

PyObject *new_table_capsule(void) {
    static const DLPackExchangeAPI table = {
        {{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, NULL},
        allocate,
        export_managed,
        import_managed,
        lend_descriptor,
        current_stream,
    };
    return PyCapsule_New((void *)&table, TABLE_NAME, NULL);
}
