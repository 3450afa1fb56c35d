"""The layouts that every pair of frameworks is given, and the values that fill them."""

import functools

import numpy as np

from dlpack_bridge.conformance._driver import Layout, Sample
from dlpack_bridge.conformance._facts import bits_of
from dlpack_bridge.conformance._values import Array, numpy_dtype

# 48 elements are enough to reach the vectorised loops, which are the ones that crash.
LAYOUTS = {
    "contiguous": Layout((6, 8), (8, 1)),
    "transposed": Layout((6, 8), (1, 6)),
    "channels-last": Layout((2, 4, 3, 2), (24, 1, 8, 4)),
    "stepped": Layout((6, 8), (16, 2)),
    "cropped": Layout((6, 8), (12, 1)),
    "reversed": Layout((6, 8), (-8, -1), offset=47),
    "flipped": Layout((6, 8), (-8, 1), offset=40),
    "broadcast": Layout((6, 8), (0, 1)),
    "overlapping": Layout((6, 8), (1, 1)),
    "offset": Layout((6, 8), (8, 1), offset=1),
    "misaligned": Layout((6, 8), (8, 1), skew=1),
    "record-field": Layout((6, 8), (8, 1), padding=1),
    "byte-swapped": Layout((6, 8), (8, 1), swapped=True),
    "read-only": Layout((6, 8), (8, 1), read_only=True),
    "scalar": Layout((), ()),
    "empty": Layout((0, 8), (8, 1)),
    "one-element": Layout((1,), (3,)),
    "one-column": Layout((5, 1), (1, 5)),
    "five-axes": Layout((2, 1, 3, 4, 2), (24, 24, 8, 2, 1)),
}


@functools.cache
def _values(name: str) -> Array:
    """Values that use the whole width of the type, and survive a multiplication by one."""
    dtype, random, count = numpy_dtype(name), np.random.default_rng(0), 128
    if name == "bool":
        return np.asarray(np.arange(count) % 3 != 1)
    if bits_of(name) <= 8:
        every = np.arange(1, 2 ** bits_of(name), dtype=np.uint8).view(dtype)
        size = np.abs(every.astype(np.float32))
        return np.asarray(random.choice(every[np.isfinite(size) & (size > 1e-30)], count))
    if dtype.kind in "iu":
        return np.frombuffer(random.bytes(count * dtype.itemsize), dtype)
    real, imaginary = random.uniform(1, 99, (2, count)) * random.choice([-1, 1], (2, count))
    values: Array = real + 1j * imaginary if "complex" in name else real
    return values.astype(dtype)


def sample(layout: Layout, dtype: str) -> Sample:
    values = _values(dtype)
    kind = values.dtype.newbyteorder() if layout.swapped else values.dtype
    step = kind.itemsize + layout.padding
    raw = np.zeros(len(values) * step + 512, np.uint8)
    memory = raw[-raw.ctypes.data % 256 :][: len(values) * step + 256]
    np.ndarray(values.shape, kind, memory, layout.skew, (step,))[...] = values
    strides = [stride * step for stride in layout.strides]
    array: Array = np.ndarray(
        layout.shape, kind, memory, layout.skew + layout.offset * step, strides
    )
    array.flags.writeable = not layout.read_only
    return Sample(layout, dtype, memory, array)
