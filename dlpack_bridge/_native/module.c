/* Puts dlpack_bridge._core together. */
#include "devices/cuda.h"
#include "sharing/sharing.h"
#include "torch/torch.h"

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "dlpack_bridge._core",
    .m_doc = "What runs per call or per byte, and every deleter.",
    .m_size = -1,
};

static int add_types(PyObject *module) {
    PyTypeObject *types[] = {
        &TensorType,     &DispatchEntryType, &TargetType,     &ContractType, &RequirementsType,
        &SpecBaseType,   &FinalizerType,     &DescriptorType, &GpuType,      &PendingType,
        &StreamHoldType, &StreamPolicyType,  &KernelType,     &RunnerType};
    for (size_t at = 0; at < Py_ARRAY_LENGTH(types); at++) {
        if (PyModule_AddType(module, types[at]) < 0) return -1;
    }
    PyObject *table = new_table_capsule();
    int failed =
        !table || PyDict_SetItemString(TensorType.tp_dict, "__dlpack_c_exchange_api__", table);
    Py_XDECREF(table);
    if (failed) return -1;
    PyType_Modified(&TensorType);
    return PyModule_AddObjectRef(module, "Capsule", (PyObject *)&PyCapsule_Type);
}

static int add_functions(PyObject *module) {
    PyMethodDef *groups[] = {
        adopt_functions,   cache_functions,        call_functions,        descriptor_functions,
        export_functions,  geometry_functions,     import_functions,      numpy_functions,
        opencl_functions,  pointer_functions,      torch_bytes_functions, empty_functions,
        binding_functions, torch_reader_functions, view_functions,        list_functions,
        part_functions,    copy_functions,         bool_functions,        cast_functions,
        setting_functions, file_functions,         join_functions,        xla_functions,
        replica_functions};
    for (size_t at = 0; at < Py_ARRAY_LENGTH(groups); at++) {
        if (PyModule_AddFunctions(module, groups[at]) < 0) return -1;
    }
    return 0;
}

static int add_constants(PyObject *module) {
#define CONSTANT(name) \
    {                  \
        #name, name    \
    }
    static const struct {
        const char *name;
        long long value;
    } constants[] = {
        CONSTANT(DLB_MAX_NDIM),
        CONSTANT(DLB_DTYPE_CODES),
        CONSTANT(DLB_DEVICE_TYPES),
        CONSTANT(DLB_ANY),
        CONSTANT(DLB_ANY_STRIDE),
        CONSTANT(DLB_ELLIPSIS),
        CONSTANT(DLB_ORDER_ANY),
        CONSTANT(DLB_ORDER_C),
        CONSTANT(DLB_ORDER_F),
        CONSTANT(DLB_ORDER_CHANNELS_LAST),
        CONSTANT(DLB_ORDER_DENSE),
        CONSTANT(TENSOR_READ_ONLY),
        CONSTANT(TENSOR_IS_COPY),
        CONSTANT(TENSOR_ASSERTED_NON_OVERLAPPING),
        CONSTANT(TENSOR_ASSERTED_DENSE),
        CONSTANT(TENSOR_META),
        CONSTANT(TENSOR_PEEKED),
        CONSTANT(LAYOUTS_ANY),
        CONSTANT(LAYOUTS_NON_NEGATIVE),
        CONSTANT(LAYOUTS_GAPLESS),
        CONSTANT(LAYOUTS_DENSE),
        CONSTANT(LAYOUTS_CONTIGUOUS),
        CONSTANT(DELIVER_TENSOR),
        CONSTANT(DELIVER_CAPSULE),
        CONSTANT(DELIVER_NDARRAY),
        CONSTANT(DELIVER_BARE_CAPSULE),
        CONSTANT(STATE_GRADIENT),
        CONSTANT(STATE_MASK),
        CONSTANT(STATE_TRACE),
        CONSTANT(STATE_ALL),
        CONSTANT(DIFFERENT_DEVICE),
        CONSTANT(DIFFERENT_DTYPE),
        CONSTANT(DIFFERENT_SHAPE),
        CONSTANT(MISMATCH_ALWAYS),
        CONSTANT(MISMATCH_META),
        CONSTANT(MISMATCH_PEEKED),
        CONSTANT(MISMATCH_OFF_HOST),
        CONSTANT(MISMATCH_ELSEWHERE),
        CONSTANT(MISMATCH_SHARED),
        CONSTANT(MISMATCH_READ_ONLY),
        CONSTANT(MISMATCH_PADDED),
        CONSTANT(MISMATCH_NOT_DENSE),
        CONSTANT(MISMATCH_OVERLAP),
        CONSTANT(MISMATCH_DTYPE),
        CONSTANT(MISMATCH_RANK),
        CONSTANT(MISMATCH_LAYOUT),
        CONSTANT(MISMATCH_ALIGNMENT),

        CONSTANT(MISMATCH_UNCLEAN_BOOLS),
        CONSTANT(MISMATCH_CONTRACT),
        CONSTANT(MISMATCH_CONTRACT_LAYOUT),
        CONSTANT(MISMATCH_LENT),
        CONSTANT(MISMATCH_CAST),

        CONSTANT(UNNAMED_IS_LEFT),
        CONSTANT(UNNAMED_IS_LEGACY),
        CONSTANT(UNNAMED_IS_HOST),
        CONSTANT(TENSOR_IMMUTABLE),
        CONSTANT(MISMATCH_MUTABLE),
    };
    for (size_t at = 0; at < Py_ARRAY_LENGTH(constants); at++) {
        PyObject *value = PyLong_FromLongLong(constants[at].value);
        int failed = PyModule_AddObjectRef(module, constants[at].name, value);
        Py_XDECREF(value);
        if (failed) return -1;
    }
    return 0;
}

static int add_api(PyObject *module) {
    PyObject *capsule = new_api_capsule();
    int result = PyModule_AddObjectRef(module, "_C_API", capsule);
    Py_XDECREF(capsule);
    return result;
}

PyMODINIT_FUNC PyInit__core(void) {
    if (init_numpy() < 0 || init_names() < 0 || init_import() < 0) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (add_types(module) < 0 || add_functions(module) < 0 || add_constants(module) < 0 ||
        add_trees(module) < 0 || add_sharing(module) < 0 || add_api(module) < 0) {
        Py_CLEAR(module);
    }
    return module;
}
