/* A float32 tensor's elements by their row-major number, for the doors in C and Cython. */
#pragma once

#include <dlpack_bridge/python.h>

static inline float *element(const dlb_tensor *tensor, int64_t number) {
    float *found = (float *)tensor->dl.data;
    for (int32_t axis = tensor->dl.ndim - 1; axis >= 0; axis--) {
        found += number % tensor->dl.shape[axis] * tensor->dl.strides[axis];
        number /= tensor->dl.shape[axis];
    }
    return found;
}
