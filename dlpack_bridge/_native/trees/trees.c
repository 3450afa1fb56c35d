/* Adds the walker to the module. */
#include "trees.h"

#include "ties.h"

PyObject *rule_names[RULE_COUNT];

int add_trees(PyObject *module) {
#define RULE_TEXT(name) #name,
    static const char *const texts[RULE_COUNT] = {RULES(RULE_TEXT)};
    for (int rule = 0; rule < RULE_COUNT; rule++) {
        if (!(rule_names[rule] = PyUnicode_InternFromString(texts[rule]))) return -1;
    }
    bool failed =
        PyType_Ready(&TiesType) || PyModule_AddType(module, &KindType) ||
        PyModule_AddType(module, &TreeDefType) || PyModule_AddType(module, &TreeConverterType) ||
        PyModule_AddIntMacro(module, FORM_STAYS) || PyModule_AddIntMacro(module, FORM_TENSOR) ||
        PyModule_AddIntMacro(module, FORM_UNKNOWN) || PyModule_AddIntMacro(module, FORM_DICT) ||
        PyModule_AddIntMacro(module, FORM_ORDERED_DICT) ||
        PyModule_AddIntMacro(module, FORM_LIST) || PyModule_AddIntMacro(module, FORM_TUPLE) ||
        PyModule_AddIntMacro(module, FORM_FIELDS);
    return failed ? -1 : 0;
}
