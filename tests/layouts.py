"""Drawn shapes and strides, and arrays that have them."""

import numpy as np
from hypothesis import strategies as st

DTYPES = ["bool", "uint8", "int16", "float16", "float32", "int64", "complex64", "complex128"]
NOISE = np.random.default_rng(0).integers(0, 256, 1_000_003, dtype=np.uint8)


@st.composite
def geometries(draw, least_stride=-24):
    shape = draw(st.lists(st.sampled_from([0, *[1, 2, 2, 3, 4] * 4]), max_size=5))
    strides, step = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis], step = step, step * max(shape[axis], 1)
    # Start dense and spoil some axes, so that both answers are common.
    for axis in draw(st.sets(st.sampled_from(range(len(shape))))) if shape else ():
        strides[axis] = draw(st.integers(least_stride, 24))
    return tuple(shape), tuple(strides)


def strided(geometry, dtype):
    memory = (np.arange(4096) % (2 if dtype == "bool" else 251)).astype(dtype)
    steps = [stride * memory.itemsize for stride in geometry[1]]
    return np.ndarray(geometry[0], dtype, memory, 400 * memory.itemsize, steps)


@st.composite
def views(draw, shape):
    """The shape of an array, and a function that cuts a view of `shape` out of it."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 1, -1, -1, 2, -3])) for _ in shape]
    spans = [extent * abs(step) for extent, step in zip(shape, steps, strict=True)]
    margins = [draw(st.sampled_from([0, 0, 0, 1, 5])) for _ in shape]

    def cut(array):
        array = array.transpose(np.argsort(order))
        array = array[tuple(slice(margin, None) for margin in margins)]
        return array[tuple(slice(None, None, step) for step in steps)]

    return tuple(spans[axis] + margins[axis] for axis in order), cut
