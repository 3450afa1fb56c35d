// The parts of the conformance suite that cannot be Python callbacks: a callback would swallow a
// pending exception, need the GIL, and crash once the interpreter has gone.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "dlpack_bridge/abi.h"

typedef void (*Deleter)(void *);

// An "O&" converter from a Python int to a pointer.
int to_pointer(PyObject *number, void *out);

// Adds what forged producers are made of: Block, the capsule functions and the table's slots.
int add_forge(PyObject *module);
