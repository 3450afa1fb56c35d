/* The loops of _sources/lists.py and _sources/stacking.py that run once for each item. */
#ifndef DLB_LISTS_H
#define DLB_LISTS_H

#include "../core.h"

PyObject *read_numbers(PyObject *module, PyObject *source);
PyObject *unlike_parts(PyObject *module, PyObject *parts);
PyObject *fill_rows(PyObject *module, PyObject *args);

#endif
