"""Comparing two tensors or numbers, and saying how they differ."""

from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._comparison import values
from dlpack_bridge._comparison.reordering import find_reordering
from dlpack_bridge._comparison.tolerance import Limit, Number, Tolerance, in_digits
from dlpack_bridge._convert.requirements import READING
from dlpack_bridge._model.byte_strided import element_strides
from dlpack_bridge._model.errors import LayoutError
from dlpack_bridge._model.layout import Layout, in_words, one_word
from dlpack_bridge._native import Tensor

_LONG_LIST = 16  # items
# (rtol, atol), as in torch.testing. Every other dtype is compared exactly.
_DEFAULTS = {
    **dict.fromkeys(("float16", "complex32"), (1e-3, 1e-5)),
    **dict.fromkeys(("bfloat16", "bcomplex32"), (1.6e-2, 1e-5)),
    **dict.fromkeys(("float32", "complex64"), (1.3e-6, 1e-5)),
    **dict.fromkeys(("float64", "complex128"), (1e-7, 1e-7)),
}
_EXACT = (0.0, 0.0)


class Options(NamedTuple):
    rtol: Limit | None
    atol: Limit | None
    equal_nan: bool
    check_dtype: bool
    check_layout: bool

    def tolerance(self, dtype: object, other: object = None) -> Tolerance:
        """Of two dtypes' defaults, the looser."""
        rtol, atol = _DEFAULTS.get(str(dtype), _EXACT)
        if other is not None and other is not dtype:
            rtol, atol = map(max, (rtol, atol), _DEFAULTS.get(str(other), _EXACT))
        return Tolerance(
            rtol if self.rtol is None else self.rtol,
            atol if self.atol is None else self.atol,
            self.equal_nan,
        )


class Imported(NamedTuple):
    tensor: Tensor  # on the host
    source: object
    unmoved: Tensor

    def layout(self) -> Layout | None:
        """The one that it had where it was. None if a stride is no whole element."""
        x = self.source
        # The import of an array that DLPack cannot describe is a copy, with a layout of its own.
        if not isinstance(x, np.ndarray) or not self.unmoved.is_copy:
            return self.unmoved.layout
        strides = element_strides(x.shape, x.strides, x.itemsize)
        return None if strides is None else Layout(x.shape, strides)


def imported(x: object) -> Imported:
    tensor: Tensor = READING.convert(x)
    on_host = tensor if tensor._on_host else _native.from_dlpack(tensor, device="cpu")
    return Imported(on_host, x, tensor)


def are_close_lists(actual: Any, expected: Any, options: Options) -> bool:
    """Whether two long lists of numbers of one kind, or of short rows of them, surely match."""
    for x in actual, expected:
        if type(x) not in (list, tuple) or len(x) < _LONG_LIST:
            return False
        # Long or deep rows may be shared with other lists, and the walk reads those only once.
        row = x[0] if isinstance(x[0], list | tuple) else x[:1]
        if not 0 < len(row) < _LONG_LIST or isinstance(row[0], list | tuple):
            return False
    ours, theirs = _native.read_numbers(actual), _native.read_numbers(expected)
    if not (ours and theirs) or ours[1] or theirs[1]:
        return False
    found, needed = ours[0], theirs[0]
    if (found.shape, found.dtype) != (needed.shape, needed.dtype):
        return False
    with np.errstate(all="ignore"):
        return not any(values.mismatches(found, needed, options.tolerance(found.dtype)))


def faults(actual: Imported | Number, expected: Imported | Number, options: Options) -> list[str]:
    if not (isinstance(actual, Imported) or isinstance(expected, Imported)):
        are_integers = isinstance(actual, int) and isinstance(expected, int)
        return _faults_of_numbers(actual, expected, "int64" if are_integers else "float64", options)
    with np.errstate(all="ignore"):
        if isinstance(actual, Imported) and isinstance(expected, Imported):
            return _tensor_faults(actual, expected, options)
        return _faults_beside_number(actual, expected, options)


def _tensor_faults(actual: Imported, expected: Imported, options: Options) -> list[str]:
    found, needed = actual.tensor, expected.tensor
    if (
        found.dtype is not needed.dtype
        and options.check_dtype
        and values.value_type(found.dtype) != values.value_type(needed.dtype)
    ):
        return [
            f"Dtypes differ: actual is {found.dtype}, expected is {needed.dtype}.",
            "To compare only the values, pass check_dtype=False.",
        ]
    found, needed = values.as_scalars(found), values.as_scalars(needed)
    tolerance, lines = options.tolerance(found.dtype, needed.dtype), []
    if fault := _value_fault(found, needed, tolerance):
        lines.append(fault)
        if condition := find_reordering(found, needed, tolerance):
            lines.append(f"The values would match under another dim order: if {condition}.")
    if options.check_layout and (fault := _layout_fault(actual.layout(), expected.layout())):
        lines.append(fault)
    return lines


def _faults_beside_number(
    actual: Imported | Number, expected: Imported | Number, options: Options
) -> list[str]:
    """A number has no dtype of its own, and takes the default tolerances of a tensor beside it."""
    sides = [
        values.as_scalars(x.tensor) if isinstance(x, Imported) else x for x in (actual, expected)
    ]
    shapes = [x.shape if isinstance(x, Tensor) else () for x in sides]
    if any(shapes):
        return [_shape_fault(*shapes)]
    (dtype,) = (x.dtype for x in sides if isinstance(x, Tensor))
    found, needed = (
        values.decode(values.memory_of(x), x.dtype).item() if isinstance(x, Tensor) else x
        for x in sides
    )
    return _faults_of_numbers(found, needed, dtype, options)


def _faults_of_numbers(found: Number, needed: Number, dtype: object, options: Options) -> list[str]:
    if found == needed or (tolerance := options.tolerance(dtype)).admits(found, needed):
        return []
    return [f"The values differ by more than {tolerance}: {_in_words(found, needed, tolerance)}"]


def _shape_fault(actual: tuple[int, ...], expected: tuple[int, ...]) -> str:
    return f"Shapes differ: actual is {actual}, expected is {expected}."


def _value_fault(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> str | None:
    if actual.shape != expected.shape:
        return _shape_fault(actual.shape, expected.shape)
    count, peaks = 0, []
    for where, ours, theirs in values.mismatches(actual, expected, tolerance):
        count += where.size
        peak = tolerance.worst(ours, theirs)
        peaks.append((where[peak], ours[peak], theirs[peak]))
    if not count:
        return None
    positions, found, needed = map(np.array, zip(*peaks, strict=True))
    worst = tolerance.worst(found, needed)
    index = tuple(values.indices_of(positions, actual.shape)[worst].tolist())
    return (
        f"{count} of {actual.size} values ({100 * count / actual.size:.3g}%) differ by more than "
        f"{tolerance}.\n"
        f"The worst is at index {index}: {_in_words(found[worst], needed[worst], tolerance)}"
    )


def _in_words(actual: Any, expected: Any, tolerance: Tolerance) -> str:
    found, needed = (in_digits(x) if type(x) is int else str(x) for x in (actual, expected))
    actual, expected = (x.item() if isinstance(x, np.generic) else x for x in (actual, expected))
    words = (
        f"actual {found}, expected {needed}, difference {tolerance.difference(actual, expected)}."
    )
    if actual != actual and expected != expected and not tolerance.equal_nan:
        words += "\nNaN matches NaN only with equal_nan=True."
    return words


def _layout_fault(actual: Layout | None, expected: Layout | None) -> str | None:
    if actual is None or expected is None:
        raise LayoutError(
            f"check_layout=True compares strides in elements, and a stride of "
            f"{'actual' if actual is None else 'expected'} is no whole number of elements"
        )
    if actual.shape == expected.shape:
        axes = zip(actual.shape, actual.strides, expected.strides, strict=True)
        if 0 in actual.shape or all(extent == 1 or a == b for extent, a, b in axes):
            return None
    return (
        f"Layouts differ: actual is {one_word(actual)} ({in_words(actual)}), "
        f"expected is {one_word(expected)} ({in_words(expected)})."
    )
