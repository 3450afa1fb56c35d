"""Tensors made and read by each framework itself."""

import numpy as np

from dlpack_bridge._tools.matrix.frameworks import FRAMEWORKS
from dlpack_bridge._tools.matrix.grid import LAYOUTS, sample
from tests.support import need

OTHERS = ("tensorflow", "mlx", "paddle", "warp", "pyarrow", "onnxruntime", "tvm_ffi")


def framework(name):
    found = FRAMEWORKS[name]
    need(found.module or name)
    return found


def make(name, layout="contiguous", dtype="float32"):
    """The framework's tensor, and its values."""
    given = sample(LAYOUTS[layout], dtype)
    return framework(name).make(given), given.array.copy()


def assert_holds(name, x, expected):
    found = framework(name).read(framework(name).use(x))
    np.testing.assert_array_equal(found, expected, strict=True)
