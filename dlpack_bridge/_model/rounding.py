"""Getting the nearest value from a cast that rounds twice.

Most libraries cast to a small float by way of float32. That can round a value onto the midpoint of
two small floats, from where it goes to the even one, which may be the farther. So each value is
first nudged away from the midpoints, in its own dtype, without crossing one.

Only operators and `where` are used, so it runs in any framework, on any device, with a gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from dlpack_bridge._model import ranges
from dlpack_bridge._model.dtype import DType, to_numpy

Where: TypeAlias = Callable[[Any, Any, Any], Any]

_FLOAT32 = DType("float32")


@functools.cache
def may_round_twice(source: DType, target: DType, through: DType = _FLOAT32) -> bool:
    """Whether a cast by way of the float `through` can miss the nearest value."""
    has, takes = (ranges.range_of(ranges.part_of(dtype)) for dtype in (source, target))
    digits = ranges.range_of(through).digits
    if not (takes.is_float and takes.digits < digits < has.digits):
        return False
    return has.is_float or takes.most > 2**digits


@functools.cache
def numpy_rounds_twice(source: DType, target: DType) -> bool:
    """ml_dtypes < 0.7 does, which shows as one result for both sides of a midpoint."""
    if not may_round_twice(source, target):
        return False
    source, target = ranges.part_of(source), ranges.part_of(target)
    midpoint = 2**30 + 2 ** (30 - ranges.range_of(target).digits)
    sides = np.array([midpoint - 1, midpoint + 1], to_numpy(source))
    if not ranges.is_integer(source):
        sides /= 2**30
    below, above = sides.astype(to_numpy(target))
    return bool(below == above)


def nudged(
    x: Any,
    source: DType,
    target: DType,
    where: Where,
    detach: Callable[[Any], Any] = lambda x: x,
    through: DType = _FLOAT32,
) -> Any:
    """Values of `source` with the same nearest `target` as those of `x`, and the same gradient."""
    if not may_round_twice(source, target, through):
        return x
    has, takes = (ranges.range_of(ranges.part_of(dtype)) for dtype in (source, target))
    if not has.is_float:
        return _rounded_to_odd(x, has, where)
    values, digits = detach(x), (has.digits, takes.digits)
    if ranges.is_complex(source):
        return x - (_shift(values.real, *digits, where) + 1j * _shift(values.imag, *digits, where))
    return x - _shift(values, *digits, where)  # a subtraction keeps the sign of a zero


def _shift(values: Any, source_digits: int, target_digits: int, where: Where) -> Any:
    """What to subtract. It is zero for a midpoint, an infinity and NaN."""
    # Veltkamp's split rounds to one digit more than the target has: to a midpoint or a value of it.
    size = abs(values)
    scaled = size * 2.0 ** (source_digits - target_digits - 1) + size
    mark = scaled - (scaled - size)
    step = values * 2.0 ** -(target_digits + 3)  # too small to reach the next midpoint
    return where(size < mark, step, where(size > mark, -step, 0.0))


def _rounded_to_odd(x: Any, has: ranges.Range, where: Where) -> Any:
    """Large integers keep 11 to 24 digits, and the last is set if any that is dropped was."""
    for digits in range(24, has.digits, 14):
        is_large = x >= 2**digits
        if has.least < 0:
            is_large = is_large | (x <= -(2**digits))
        last = 2 ** (digits - 10)
        x = where(is_large & (x % last > 0), x - x % (2 * last) + last, x)
    return x


def rounded_to_odd(number: int) -> int:
    """Round an int to odd at 53 digits, so that a cast by way of float64 rounds only once."""
    dropped = max(number.bit_length() - 53, 0)
    kept = number >> dropped
    return number if kept << dropped == number else (kept | 1) << dropped
