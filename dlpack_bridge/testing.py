"""Comparing tensors by their values, whatever their frameworks, devices and layouts."""

import numbers as _numbers

import numpy as _np

from dlpack_bridge import _native
from dlpack_bridge._comparison import reordering as _reordering
from dlpack_bridge._comparison import values as _values
from dlpack_bridge._exchange import needs as _needs
from dlpack_bridge._model import errors as _errors
from dlpack_bridge._model import layout as _layout

__all__ = ["assert_close"]

# (rtol, atol), as in torch.testing. Every other dtype is compared exactly.
_DEFAULTS = {
    **dict.fromkeys(("float16", "complex32"), (1e-3, 1e-5)),
    **dict.fromkeys(("bfloat16", "bcomplex32"), (1.6e-2, 1e-5)),
    **dict.fromkeys(("float32", "complex64"), (1.3e-6, 1e-5)),
    **dict.fromkeys(("float64", "complex128"), (1e-7, 1e-7)),
}


def _check_tolerance(name: str, value: object) -> None:
    if value is not None and not isinstance(value, _numbers.Real):
        raise TypeError(f"{name} must be a number or None, not {value!r}")
    if value is not None and not float(value) >= 0:
        raise ValueError(f"{name} must be 0 or more, not {value}")


def _imported(role: str, x: object) -> tuple[_native.Tensor, _layout.Layout]:
    """On the host, with the layout that it had where it was."""
    try:
        tensor: _native.Tensor = _needs.READING.exchange(x)
        on_host = tensor if tensor._on_host else _native.from_dlpack(tensor, device="cpu")
    except Exception as error:
        _errors.located(error, f"assert_close() {role}")
        raise
    return on_host, tensor.layout


def _value_fault(
    actual: _native.Tensor, expected: _native.Tensor, tolerance: _values.Tolerance
) -> str | None:
    if actual.shape != expected.shape:
        return f"Shapes differ: actual is {actual.shape}, expected is {expected.shape}."
    actual, expected = _values.row_major(actual), _values.row_major(expected)
    count, positions, peaks = 0, [], []
    for where, differences in _values.mismatches(actual, expected, tolerance):
        count += where.size
        peak = differences.argmax()  # a NaN counts as the greatest
        positions.append(where[peak])
        peaks.append(differences[peak])
    if not count:
        return None
    worst = int(_np.argmax(peaks))
    index = _values.indices_of(_np.array([positions[worst]]), actual.shape)
    found, needed = _values.values_at(actual, index)[0], _values.values_at(expected, index)[0]
    fault = (
        f"{count} of {actual.size} values ({100 * count / actual.size:.3g}%) differ by more than "
        f"rtol={tolerance.rtol:g}, atol={tolerance.atol:g}.\n"
        f"The worst is at index {tuple(index[0].tolist())}: actual {found!s}, "
        f"expected {needed!s}, difference {peaks[worst]:.6g}."
    )
    if _np.isnan(found) and _np.isnan(needed):
        fault += "\nNaN matches NaN only with equal_nan=True."
    return fault


def _layout_fault(actual: _layout.Layout, expected: _layout.Layout) -> str | None:
    if actual.shape == expected.shape:
        axes = zip(actual.shape, actual.strides, expected.strides, strict=True)
        if 0 in actual.shape or all(extent == 1 or a == b for extent, a, b in axes):
            return None
    return (
        f"Layouts differ: actual is {_layout.one_word(actual)} ({_layout.in_words(actual)}), "
        f"expected is {_layout.one_word(expected)} ({_layout.in_words(expected)})."
    )


def assert_close(
    actual: object,
    expected: object,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_layout: bool = False,
    equal_nan: bool = False,
) -> None:
    """Raise `AssertionError` unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    Shapes and dtypes must agree, and a tolerance that is not given is the dtype's default.
    `check_layout=True` also compares the strides of every axis longer than 1. The message gives
    the count and the worst index, and says if the values would match under another dim order.

    >>> assert_close(torch.ones(2, 3), numpy.ones((2, 3), "float32", order="F"))
    """
    __tracebackhide__ = True
    _check_tolerance("rtol", rtol)
    _check_tolerance("atol", atol)
    found, found_layout = _imported("actual", actual)
    needed, needed_layout = _imported("expected", expected)
    if _values.value_type(found.dtype) != _values.value_type(needed.dtype):
        raise AssertionError(f"Dtypes differ: actual is {found.dtype}, expected is {needed.dtype}.")
    found, needed = _values.as_scalars(found), _values.as_scalars(needed)
    default_rtol, default_atol = _DEFAULTS.get(str(found.dtype), (0.0, 0.0))
    tolerance = _values.Tolerance(
        default_rtol if rtol is None else float(rtol),
        default_atol if atol is None else float(atol),
        equal_nan,
    )
    faults = []
    with _np.errstate(all="ignore"):
        if fault := _value_fault(found, needed, tolerance):
            faults.append(fault)
            if condition := _reordering.find_reordering(found, needed, tolerance):
                faults.append(f"The values would match under another dim order: if {condition}.")
    if check_layout and (fault := _layout_fault(found_layout, needed_layout)):
        faults.append(fault)
    if faults:
        raise AssertionError("\n".join(faults))
