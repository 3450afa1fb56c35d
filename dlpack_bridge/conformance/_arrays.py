"""NumPy arrays over forged memory, and the arrays that a library makes of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._forge import Forged
from dlpack_bridge.conformance._library import Library, ordinary_shape, valid_spec
from dlpack_bridge.conformance._rule import Inapplicable, Refused, attempt, only_if
from dlpack_bridge.conformance._values import Array, Values, is_available, numpy_dtype, of_array

NUMPY_RANKS = 32 if np.__version__.startswith("1.") else 64


def array_over(forged: Forged) -> Array:
    """The forged tensor as a NumPy array, whose `base` is the forged memory."""
    name = str(facts.dtype_name(forged.dtype))
    is_whole = name in facts.STANDARD_DTYPES or name in facts.EXTENDED_DTYPES
    only_if(is_whole, "NumPy has no packed types to give to from_numpy")
    only_if(is_available(name), "NumPy needs a recent ml_dtypes for this type")
    shape, dtype = forged.shape or (), numpy_dtype(name)
    only_if(len(shape) <= NUMPY_RANKS, f"this NumPy holds only {NUMPY_RANKS} dimensions")
    steps = [step * dtype.itemsize for step in forged.strides or facts.row_major(shape)]
    start = forged.data + forged.byte_offset - forged.address
    return np.ndarray(shape, dtype, forged.memory, start, steps)


def source_array(library: Library, **case: Any) -> Array:
    """The array of a case. What the case leaves open is as in the library's ordinary tensor."""
    return array_over(Forged(**valid_spec(library, {**case, "sparse": False})))


def inexpressible_array(library: Library, dtype: str = "float32", spacing: int = 0) -> Array:
    """An array that DLPack cannot describe. `spacing` is the step between elements, in bytes."""
    shape = ordinary_shape(library, 1, 4)
    steps = [step * (spacing or np.dtype(dtype).itemsize) for step in facts.row_major(shape)]
    return np.ndarray(shape, dtype, Forged().memory, 0, steps)


def adopt(library: Library, source: Array, call: Callable[..., Any] = attempt) -> Any:
    if library.from_numpy is None:
        raise Inapplicable("the library is described without from_numpy")
    try:
        return call(library.from_numpy, source)
    except Refused as refusal:
        refusal.args = (f"from_numpy {refusal}",)
        raise


def make(library: Library, **case: Any) -> Any:
    return adopt(library, source_array(library, **case))


def values_of(library: Library, array: Any) -> Values:
    return of_array(library.to_numpy(array))
