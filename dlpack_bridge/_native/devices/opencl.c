/* Keeps a tensor until OpenCL destroys the buffer that uses its memory. That is only after the last
 * command on the buffer has ended, and may be on a thread of the driver's. */
#include "../core.h"

typedef void (*Destructor)(void *buffer, void *export);
typedef int32_t (*SetDestructor)(void *buffer, Destructor destructor, void *export);

static void let_go(void *Py_UNUSED(buffer), void *export) {
    free_export_from_any_thread(export);
}

/* keep_for_buffer(tensor, the address of clSetMemObjectDestructorCallback, cl_mem) is its status.
 */
static PyObject *keep_for_buffer(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *tensor;
    unsigned long long function, buffer;
    if (!PyArg_ParseTuple(args, "O!KK", &TensorType, &tensor, &function, &buffer)) return NULL;
    Export *export = new_export(tensor, false, 0);
    if (!export) return NULL;
    int32_t status =
        ((SetDestructor)(uintptr_t)function)((void *)(uintptr_t)buffer, let_go, export);
    if (status) free_export(export);
    return PyLong_FromLong(status);
}

PyMethodDef opencl_functions[] = {
    {"keep_for_buffer", keep_for_buffer, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
