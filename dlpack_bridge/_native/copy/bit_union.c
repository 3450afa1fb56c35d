/* One pass that bounds a block of integers, where NumPy needs two: its least and its most. */
#include "copy.h"

/* Four unions side by side, since each is vectorised into a chain of its own. */
#define DEFINE_UNION(name, type)                                                                 \
    static uint64_t name(const char *bytes, Py_ssize_t count, type mask, type addend) {          \
        type seen[4] = {0}, item;                                                                \
        Py_ssize_t quarter = count / 4;                                                          \
        for (Py_ssize_t at = 0; at < quarter; at++) {                                            \
            for (int part = 0; part < 4; part++) {                                               \
                memcpy(&item, bytes + (size_t)(part * quarter + at) * sizeof item, sizeof item); \
                seen[part] |= (type)((item & mask) + addend);                                    \
            }                                                                                    \
        }                                                                                        \
        for (Py_ssize_t at = 4 * quarter; at < count; at++) {                                    \
            memcpy(&item, bytes + (size_t)at * sizeof item, sizeof item);                        \
            seen[0] |= (type)((item & mask) + addend);                                           \
        }                                                                                        \
        return (type)(seen[0] | seen[1] | seen[2] | seen[3]);                                    \
    }

DEFINE_UNION(union_of_8, uint8_t)
DEFINE_UNION(union_of_16, uint16_t)
DEFINE_UNION(union_of_32, uint32_t)
DEFINE_UNION(union_of_64, uint64_t)

/* bit_union(block, mask, addend): the OR of each `(item & mask) + addend`, which none exceeds. The
 * sums wrap at the width of an item. */
static PyObject *bit_union(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer block;
    unsigned long long mask, addend, seen;
    if (!PyArg_ParseTuple(args, "y*KK", &block, &mask, &addend)) return NULL;
    if (block.itemsize == 8) {
        seen = union_of_64(block.buf, block.len / 8, mask, addend);
    } else if (block.itemsize == 4) {
        seen = union_of_32(block.buf, block.len / 4, (uint32_t)mask, (uint32_t)addend);
    } else if (block.itemsize == 2) {
        seen = union_of_16(block.buf, block.len / 2, (uint16_t)mask, (uint16_t)addend);
    } else {
        seen = union_of_8(block.buf, block.len, (uint8_t)mask, (uint8_t)addend);
    }
    PyBuffer_Release(&block);
    return PyLong_FromUnsignedLongLong(seen);
}

PyMethodDef bit_union_functions[] = {
    {"bit_union", bit_union, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
