"""Which leaves of a tree are tensors."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._sources import choice, lists
from dlpack_bridge._sources.reading import PROTOCOLS

_NOT_NUMBERS = frozenset("OSUTMm")  # NumPy's kinds for objects, text, dates and durations

NUMBERS = (bool, int, float, complex)
# Never a tensor or a container, so that a long list of them is passed over quickly.
ATOMS = frozenset({type(None), str, bytes, *NUMBERS})
_PLAIN = ATOMS | {dict, list, tuple}
# The classes of NumPy's usual dtypes.
_NUMPY_NUMBERS = frozenset(type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD")
# Text is left alone, even as NumPy's string scalars, and a list is a list whatever else it offers.
_NEVER_TENSORS = (str, bytes, list, tuple, Mapping)


def is_tensor(x: Any) -> bool:
    """The one test of a leaf: whether `x` is an array of numbers."""
    if type(x) is np.ndarray and type(x.dtype) in _NUMPY_NUMBERS:
        return True
    if type(x) in _PLAIN:
        return False
    if issubclass(type(x), (dict, list, tuple)):
        return is_sparse_dict(x)
    if is_always_tensor(x):
        return True
    if not is_array(x):
        return False
    try:
        return not _holds_no_numbers(x)
    except Exception:  # its dtype cannot be read, so the import will take it or refuse it
        return True


def is_sparse_dict(x: object) -> bool:
    """SciPy's DOK format derives from dict. No adapter is looked up for an ordinary mapping."""
    is_likely = isinstance(x, dict) and getattr(type(x), "toarray", None) is not None
    return is_likely and _native.dispatch_entry(x).adapter is not None


def is_always_tensor(x: object) -> bool:
    """Whether every instance of its class is a tensor, so that a walk need ask only once."""
    adapter = _native.dispatch_entry(x).adapter
    return adapter.name in ("torch", "jax") if adapter else type(x) is _native.Tensor


def is_array(x: object) -> bool:
    """Whether it is an array of any dtype. A plain buffer, a frame or a lazy array is none."""
    if isinstance(x, _NEVER_TENSORS):
        return is_sparse_dict(x)
    if is_array_type(x):
        return True
    own = {} if isinstance(x, type) else getattr(x, "__dict__", {})
    return any(name in own for name in PROTOCOLS)


def is_array_type(x: object) -> bool:
    """Whether its class has an adapter, speaks a protocol, or is a column."""
    if type(x) is _native.Capsule or (entry := _native.dispatch_entry(x)).adapter is not None:
        return True
    if entry.source.reader.read:
        return bool(entry.source.reader.is_column)
    return any(hasattr(type(x), name) for name in PROTOCOLS) or choice.may_be_column(type(x))


def _holds_no_numbers(array: Any) -> bool:
    """Whether it is an array of text, dates, objects or records."""
    entry = _native.dispatch_entry(array)
    if entry.source.reader.is_column:
        return not _is_numeric_column(array)
    if entry.adapter is None and choice.may_be_column(type(array)):
        return not choice.nanoarrow().is_numeric_column(array)
    dtype = getattr(array, "dtype", None)
    if isinstance(dtype, np.dtype):
        # JAX's float0 is a record. The types of ml_dtypes have the kind "V" too, but are no void.
        return dtype.kind in _NOT_NUMBERS or issubclass(dtype.type, np.void)
    if isinstance(kind := getattr(dtype, "kind", None), str):  # it imitates NumPy's
        return kind in _NOT_NUMBERS
    if isinstance(dtype, getattr(sys.modules.get("tensorflow"), "DType", ())):
        return bool(array.dtype.name == "string")
    if type(array).__name__ == "OrtValue":
        return bool(array.has_value() and array.data_type() == "tensor(string)")
    interface = getattr(array, "__dict__", {}).get("__array_interface__")
    return isinstance(interface, dict) and str(interface.get("typestr"))[1:2] in _NOT_NUMBERS


def _is_numeric_column(x: Any) -> bool:
    """For one of pandas, Polars or pyarrow. Its rows may be lists or tensors."""
    dtype = getattr(x.dtype, "pyarrow_dtype", x.dtype) if hasattr(x, "dtype") else x.type
    if isinstance(dtype, getattr(sys.modules.get("pyarrow"), "DataType", ())):
        return _is_arrow_number(dtype)
    if not hasattr(dtype, "kind"):  # Polars'
        while hasattr(dtype, "inner") or hasattr(dtype, "ext_storage"):
            dtype = dtype.inner if hasattr(dtype, "inner") else dtype.ext_storage()
        name = type(dtype).__name__
        return (
            _are_numbers(x.to_list())
            if name == "Object"
            else dtype.is_numeric() or name == "Boolean"
        )
    if dtype.kind != "O":
        return dtype.kind not in _NOT_NUMBERS
    if not isinstance(dtype, np.dtype):  # an extension type has values of one kind
        x = getattr(dtype, "categories", getattr(x, "array", x))[:1]
    return _are_numbers([np.asarray(x)])


def _is_arrow_number(kind: Any) -> bool:
    for outer in getattr(kind, "storage_type", kind), kind:
        if hasattr(outer, "value_type"):  # a list, a tensor or a dictionary
            return _is_arrow_number(outer.value_type)
    types = sys.modules["pyarrow"].types
    tests = (types.is_boolean, types.is_integer, types.is_floating, types.is_decimal)
    return any(test(kind) for test in tests)


def _are_numbers(items: list[Any]) -> bool:
    """Whether there are numbers at some depth, and nothing else but nulls."""
    for _ in range(_native.DLB_MAX_NDIM):
        present = [x for x in lists.samples(items) if not lists.is_null(x)]
        if not all(lists.is_scalar(x) or lists.is_row(x) or is_tensor(x) for x in present):
            return False
        if not any(map(lists.is_row, present)):
            return bool(present)
        items = [x for row in {id(x): x for x in items if lists.is_row(x)}.values() for x in row]
    return False
