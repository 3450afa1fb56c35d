"""A Tensor's values as Python's numbers."""

import numbers
import operator
from typing import Any

import numpy as np

from dlpack_bridge._convert.export import as_array
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._native import Tensor

# In the order of Py_LT and its kin.
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)


def to_list(tensor: Tensor) -> Any:
    return as_array(tensor, None, None).tolist()


def item(tensor: Tensor) -> Any:
    if (count := tensor.size * tensor.dtype.lanes) != 1:
        raise ValueError(f"item() needs one value, and the tensor has {count}; use tolist()")
    return as_array(tensor, None, None).item()


def _only_value(tensor: Tensor) -> Any:
    """A number, or a sentence that says why there is none."""
    if (count := tensor.size * tensor.dtype.lanes) != 1:
        return f"it has {count} values"
    if not tensor._on_host:
        return f"it is on {tensor.device}"
    try:
        return item(tensor)
    except DTypeError as error:
        return str(error)


def as_number(tensor: Tensor, kind: type) -> Any:
    if isinstance(value := _only_value(tensor), str):
        fix = "; test `is not None`, or convert it and use any() or all()" if kind is bool else ""
        raise TypeError(
            f"{kind.__name__}() needs a Tensor with one value on the host, but {value}{fix}"
        )
    return kind(value)


def compare(tensor: Tensor, other: object, operation: int) -> Any:
    # A NumPy scalar compares itself with each element.
    if not isinstance(other, numbers.Number) or isinstance(other, np.generic):
        return NotImplemented
    if isinstance(value := _only_value(tensor), str):
        raise TypeError(
            f"only a Tensor with one value on the host is compared with a number, but {value}; "
            "convert it to a framework"
        )
    comparison: Any = _COMPARISONS[operation]
    return comparison(value, other)
