"""Comparing tensors by their values, whatever their frameworks, devices and layouts."""

from dlpack_bridge._comparison import leaves as _leaves
from dlpack_bridge._comparison import tolerance as _tolerance
from dlpack_bridge._comparison import trees as _trees

__all__ = ["assert_close"]


def assert_close(
    actual: object,
    expected: object,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_dtype: bool = True,
    check_layout: bool = False,
    equal_nan: bool = False,
) -> None:
    """Raise `AssertionError` unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    Structures, shapes and, by default, the dtypes of two tensors must agree. Integers are compared
    exactly. The message gives the path, the count and the worst index, and says if the values would
    match under another dim order.

    Parameters
    ----------
    actual, expected
        Each is a tensor, a Python number or a tree of them, as for `convert_tree`.
    rtol, atol
        A tolerance that is not given is the dtype's default, or the looser of two dtypes'.
    check_dtype
        With False, two tensors of different dtypes are compared by value. Neither is rounded to
        the dtype of the other.
    check_layout
        Also compare the strides of every axis longer than 1.
    equal_nan
        Let NaN match NaN.

    Examples
    --------
    >>> import torch
    >>> assert_close(torch.ones(2, 3), numpy.ones((2, 3), "float32", order="F"))
    >>> assert_close(torch.arange(3), numpy.arange(3.0), check_dtype=False)
    >>> assert_close({"loss": torch.tensor(0.25)}, {"loss": 0.25})
    """
    __tracebackhide__ = True
    limits = _tolerance.checked("rtol", rtol), _tolerance.checked("atol", atol)
    options = _leaves.Options(*limits, equal_nan, check_dtype, check_layout)
    if report := _trees.report(actual, expected, options):
        raise AssertionError(report)
