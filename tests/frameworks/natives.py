"""Tensors made and read by each framework itself."""

import numpy as np
import pytest

from dlpack_bridge._tools.matrix.grid import LAYOUTS, sample
from dlpack_bridge.conformance._frameworks import FRAMEWORKS
from dlpack_bridge.conformance._values import is_available, numpy_dtype
from tests.support import need, release

OTHERS = ("tensorflow", "mlx", "paddle", "warp", "pyarrow", "onnxruntime", "tvm_ffi")


def framework(name):
    found = FRAMEWORKS[name]
    need(found.module)
    return found


def dtype_or_skip(name):
    """An old framework holds ml_dtypes back, so a test may have to do without its newer types."""
    need("ml_dtypes")
    if not is_available(name):
        pytest.skip(f"this ml_dtypes has no {name}")
    return numpy_dtype(name)


def jax_with_permuted_arrays():
    """What the installed JAX does with an import that is dense but not row-major."""
    found = release("jax")
    if found < (0, 5, 1) or (0, 6, 1) <= found < (0, 8):
        return "fails"
    if found == (0, 8, 0) or (0, 10) <= found < (0, 11, 2):
        return "copies them wrongly"
    return "is right"


def make(name, layout="contiguous", dtype="float32"):
    """The framework's tensor, and its values."""
    given = sample(LAYOUTS[layout], dtype)
    return framework(name).make(given), given.array.copy()


def assert_holds(name, x, expected):
    found = framework(name).read(framework(name).use(x))
    np.testing.assert_array_equal(found, expected, strict=True)
