"""Which leaves of a tree are tensors."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlpack_bridge import _native

_PROTOCOLS = (
    "__dlpack__",
    "__dlpack_c_exchange_api__",
    "__array_interface__",
    "__cuda_array_interface__",
)
_NOT_NUMBERS = frozenset("OSUTMm")  # NumPy's kinds for objects, text, dates and durations

# Never a tensor or a container, so that a long list of them is passed over quickly.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Text is left alone, even as NumPy's string scalars, and a list is a list whatever else it offers.
NEVER_TENSORS = (str, bytes, list, tuple, Mapping)


def is_tensor(leaf: object) -> bool:
    """Whether it offers a tensor, which may yet turn out to hold no numbers."""
    return not isinstance(leaf, NEVER_TENSORS) and (has_tensor_type(leaf) or has_own_protocol(leaf))


def has_tensor_type(leaf: object) -> bool:
    """Whether every instance of its class is a tensor. A plain buffer is none."""
    cls = type(leaf)
    if cls is _native.Capsule or _native.dispatch_entry(leaf).adapter is not None:
        return True
    return any(hasattr(cls, name) for name in _PROTOCOLS)


def has_own_protocol(leaf: object) -> bool:
    """Whether this one instance is a tensor, as a namespace with an array interface is."""
    own = {} if isinstance(leaf, type) else getattr(leaf, "__dict__", {})
    return any(name in own for name in _PROTOCOLS)


def holds_no_numbers(array: Any) -> bool:
    """Whether what looks like a tensor is an array of text, dates, objects or records."""
    try:
        return _has_other_dtype(array)
    except Exception:  # it will not say, so what its import makes of it stands
        return False


def _has_other_dtype(array: Any) -> bool:
    dtype = getattr(array, "dtype", None)
    if isinstance(dtype, np.dtype):
        # JAX's float0 is a record. The types of ml_dtypes have the kind "V" too, but are no void.
        return dtype.kind in _NOT_NUMBERS or issubclass(dtype.type, np.void)
    arrow_type = getattr(dtype, "pyarrow_dtype", getattr(array, "type", None))
    if isinstance(arrow_type, getattr(sys.modules.get("pyarrow"), "DataType", ())):
        return not _is_arrow_number(arrow_type)
    if isinstance(kind := getattr(dtype, "kind", None), str):  # pandas' own dtypes
        return kind in _NOT_NUMBERS
    if isinstance(dtype, getattr(sys.modules.get("tensorflow"), "DType", ())):
        return bool(array.dtype.name == "string")
    if type(array).__name__ == "OrtValue":
        return bool(array.has_value() and array.data_type() == "tensor(string)")
    interface = getattr(array, "__dict__", {}).get("__array_interface__")
    return isinstance(interface, dict) and str(interface.get("typestr"))[1:2] in _NOT_NUMBERS


def _is_arrow_number(arrow_type: Any) -> bool:
    types = sys.modules["pyarrow"].types
    while hasattr(arrow_type, "value_type"):  # a list, a tensor or a dictionary
        arrow_type = arrow_type.value_type
    tests = (types.is_boolean, types.is_integer, types.is_floating, types.is_decimal)
    return any(test(arrow_type) for test in tests)
