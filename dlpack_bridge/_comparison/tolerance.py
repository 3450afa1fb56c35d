"""Deciding whether `|actual - expected| <= atol + rtol * |expected|`.

Integers are decided exactly. Floats are decided in float64, and what overflows there is decided
again at a quarter of its size, where even the distance of two complex numbers is finite. Two
dtypes are promoted only to one that holds the values of both.
"""

import decimal
import math
import numbers
import sys
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Number: TypeAlias = int | float | complex
Limit: TypeAlias = float | Fraction  # never rounded: a float only if it was given as one

_NOWHERE: Array = np.empty(0, np.intp)
_SCALE = 0.25
_ROUNDING = 2.0**-48  # far more than the relative error of a few operations in float64
_EXACT_IN_FLOAT = 2**53  # float64 has every integer up to this
_ABOVE_ANY_DISTANCE = 2**65  # between two integers of a tensor
_WIDE = decimal.Context(prec=30, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN, traps=[])
_SHORT = decimal.Context(prec=6, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN, traps=[])


def checked(name: str, value: Any) -> Limit | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or None, not {value!r}")
    if isinstance(value, numbers.Rational):
        limit: Limit = Fraction(int(value.numerator), int(value.denominator))
    else:
        limit = float(value)
    if not limit >= 0:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    return limit


def _as_float(limit: Limit) -> float:
    return float(limit) if limit <= sys.float_info.max else math.inf


def _as_written(limit: Limit) -> Fraction:
    """Its value in decimal: 3/10 for 0.3, although that float is a little less."""
    is_rounded = isinstance(limit, float) and not limit.is_integer()
    return Fraction(repr(limit) if is_rounded else limit)


def _distance(actual: Array, expected: Array) -> Array:
    """The exact `|actual - expected|` of two integer arrays."""
    larger, smaller = np.maximum(actual, expected), np.minimum(actual, expected)
    kind: Any = object if actual.dtype.kind == "O" else np.uint64
    distance: Array = larger.astype(kind) - smaller.astype(kind)
    return distance


def _cross_multiplied(
    distance: Array, magnitude: Array, rtol: Fraction, atol: Fraction
) -> tuple[Array, Array]:
    """The two sides of the inequality as integers, which are Python's if 64 bits are too few."""
    scale = math.lcm(rtol.denominator, atol.denominator)
    slope, offset = int(rtol * scale), int(atol * scale)
    largest = max(
        int(distance.max()) * scale, offset + max(slope, 1) * max(int(magnitude.max()), 1)
    )
    kind: Any = np.uint64 if largest < 2**64 else object
    scales, slopes, offsets = np.array([[scale], [slope], [offset]], kind)
    return distance.astype(kind) * scales, offsets + slopes * magnitude.astype(kind)


def _widened(values: Array) -> Array:
    return values.astype(np.result_type(values, np.float64), copy=False)


def _promoted(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Both in one dtype, unless one has floats and the other integers that float64 would round."""
    if actual.dtype == expected.dtype:
        return actual, expected
    common = np.result_type(actual.dtype, expected.dtype)
    integers = [x for x in (actual, expected) if x.dtype.kind in "iu"]
    if common.kind in "fc" and any(x.itemsize == 8 for x in integers):
        least, most = min(int(x.min()) for x in integers), max(int(x.max()) for x in integers)
        if len(integers) == 2:  # uint64 and a signed type, which NumPy promotes to float64
            common = np.dtype("u8" if least >= 0 else "i8" if most < 2**63 else object)
        elif max(-least, most) > _EXACT_IN_FLOAT:
            return actual, expected
    return actual.astype(common, copy=False), expected.astype(common, copy=False)


def _mixed_distance(actual: Array, expected: Array) -> Array:
    """`|actual - expected|` of 64-bit integers and floats, without rounding the integers first."""
    integers, floats = (actual, expected) if actual.dtype.kind in "iu" else (expected, actual)
    rounded, low_bits = integers.astype(np.float64), integers & integers.dtype.type(2**11 - 1)
    lost = (integers - low_bits).astype(np.float64) - rounded + low_bits  # each step is exact
    distance: Array = np.abs(rounded - floats + lost)
    return distance


def _without_matched_parts(actual: Array, expected: Array, equal_nan: bool) -> tuple[Array, Array]:
    """Zero for each infinity or NaN, in a real or an imaginary part, that the other has too."""
    ours, theirs = (_widened(x).view(np.float64) for x in (actual, expected))
    matched = np.isinf(ours) & (ours == theirs)
    if equal_nan:
        matched |= np.isnan(ours) & np.isnan(theirs)
    kind = np.result_type(expected, np.float64)
    return np.where(matched, 0, ours).view(kind), np.where(matched, 0, theirs).view(kind)


class Tolerance(NamedTuple):
    rtol: Limit
    atol: Limit
    equal_nan: bool

    def __str__(self) -> str:
        rtol, atol = (
            in_digits(x) if x % 1 == 0 and x < _ABOVE_ANY_DISTANCE else _short(x) for x in self[:2]
        )
        return f"rtol={rtol}, atol={atol}"

    def misses(self, actual: Array, expected: Array) -> Array:
        """The positions that are not close, in two flat arrays."""
        actual, expected = _promoted(actual, expected)
        if actual.dtype != expected.dtype:
            return self._mixed_misses(actual, expected)
        unequal = actual != expected
        if not unequal.any():
            return _NOWHERE
        if actual.dtype.kind in "biuO":
            return self._integer_misses(actual, expected)
        difference, allowed = self._sides(actual, _widened(expected), _as_float(self.atol))
        if math.isfinite(difference.max()) and math.isfinite(np.max(allowed)):
            return np.flatnonzero(difference > allowed)
        is_settled = np.isfinite(difference) & np.isfinite(allowed)
        misses = unequal & ~(is_settled & (difference <= allowed))
        if self.equal_nan and actual.dtype.kind == "f":  # the usual case, which needs no more
            misses &= ~(np.isnan(actual) & np.isnan(expected))
        if (extreme := np.flatnonzero(misses & ~is_settled)).size:
            misses[extreme] = self._extreme_misses(actual[extreme], expected[extreme])
        return np.flatnonzero(misses)

    def _sides(self, actual: Any, expected: Any, atol: float) -> tuple[Any, Any]:
        """For two arrays, or two floats."""
        allowed = atol + _as_float(self.rtol) * abs(expected) if self.rtol else atol
        return abs(actual - expected), allowed

    def _extreme_misses(self, actual: Array, expected: Array) -> Array:
        actual, expected = _without_matched_parts(actual, expected, self.equal_nan)
        atol = _as_float(self.atol)
        difference, allowed = self._sides(actual, expected, atol)
        overflows = np.isinf(difference) | np.isinf(np.abs(expected))
        small_atol = _as_float(self.atol / 4)
        small_difference, small_allowed = self._sides(
            actual * _SCALE, expected * _SCALE, small_atol
        )
        # Even an infinite rtol allows nothing around zero.
        is_close = np.where(
            overflows,
            small_difference <= np.fmax(small_allowed, small_atol),
            difference <= np.fmax(allowed, atol),
        )
        misses: Array = ~(is_close & np.isfinite(actual) & np.isfinite(expected))
        return misses

    def _mixed_misses(self, actual: Array, expected: Array) -> Array:
        """For integers that float64 would round, and floats."""
        distance, atol = _mixed_distance(actual, expected), _as_float(self.atol)
        allowed = np.fmax(atol + _as_float(self.rtol) * np.abs(_widened(expected)), atol)
        is_finite = np.isfinite(actual) & np.isfinite(expected)
        misses = ~is_finite | (distance > allowed)
        # A distance this large is rounded too, which matters only next to the bound.
        is_clear = (distance < _EXACT_IN_FLOAT) | (abs(distance - allowed) > distance * _ROUNDING)
        for at in np.flatnonzero(is_finite & ~is_clear):
            misses[at] = not self._admits_exactly(actual[at].item(), expected[at].item())
        return np.flatnonzero(misses)

    def _integer_misses(self, actual: Array, expected: Array) -> Array:
        rtol, atol = (min(limit, Fraction(_ABOVE_ANY_DISTANCE)) for limit in self[:2])
        distance = _distance(actual, expected)
        bound = math.floor(atol)
        where = np.flatnonzero(
            distance > (bound if distance.dtype.kind == "O" else np.uint64(min(bound, 2**64 - 1)))
        )
        if not (rtol and where.size):
            return where
        distance, expected = distance[where], expected[where]
        # Floats settle all but the values that lie next to the bound.
        rough = distance.astype(np.float64)
        allowed = float(atol) + float(rtol) * np.abs(expected.astype(np.float64))
        misses = rough > allowed
        near = np.flatnonzero(np.abs(rough - allowed) <= rough * _ROUNDING)
        if near.size:
            magnitude = _distance(expected[near], np.zeros(1, expected.dtype))
            misses[near] = _exceed(distance[near], magnitude, rtol, atol)
        return where[misses]

    def admits(self, actual: Number, expected: Number) -> bool:
        """For two Python numbers, of any size and of any types."""
        if actual == expected:
            return True
        if type(actual) is float and type(expected) is float:
            difference, allowed = self._sides(actual, expected, _as_float(self.atol))
            if math.isfinite(difference) and math.isfinite(allowed):
                return bool(difference <= allowed)
        if isinstance(actual, int) and isinstance(expected, int):
            if math.inf not in self[:2]:
                sides = np.array([[abs(actual - expected)], [abs(expected)]], object)
                return not _exceed(sides[0], sides[1], self.rtol, self.atol)[0]
        elif all(not isinstance(x, int) or abs(x) <= _EXACT_IN_FLOAT for x in (actual, expected)):
            pair = np.array([[actual], [expected]])
            with np.errstate(all="ignore"):
                return not self.misses(pair[0], pair[1]).size
        return (
            _is_finite(actual) and _is_finite(expected) and self._admits_exactly(actual, expected)
        )

    def _admits_exactly(self, actual: Number, expected: Number) -> bool:
        if self.atol == math.inf or (self.rtol == math.inf and expected):
            return True
        rtol, atol = Fraction(self.rtol if expected else 0), Fraction(self.atol)
        # Squared twice, so that no root is taken.
        relative = rtol**2 * _squared_distance(expected, 0)
        excess = _squared_distance(actual, expected) - atol**2 - relative
        return excess <= 0 or excess**2 <= 4 * atol**2 * relative

    def worst(self, actual: Array, expected: Array) -> int:
        """The position of the greatest difference. A NaN counts as the greatest."""
        actual, expected = _promoted(actual, expected)
        if actual.dtype != expected.dtype:
            return int(_mixed_distance(actual, expected).argmax())
        if actual.dtype.kind in "biuO":
            return int(_distance(actual, expected).argmax())
        difference = np.abs(actual - _widened(expected))
        if math.isfinite(difference[peak := int(difference.argmax())]):
            return peak
        actual, expected = _without_matched_parts(actual, expected, self.equal_nan)
        return int(np.abs(actual * _SCALE - expected * _SCALE).argmax())

    def difference(self, actual: Number, expected: Number) -> str:
        """As a message gives it: in full for integers, and also past the range of floats."""
        if isinstance(actual, int) and isinstance(expected, int):
            return in_digits(abs(actual - expected))
        total = decimal.Decimal(0)
        for ours, theirs in (actual.real, expected.real), (actual.imag, expected.imag):
            if not (ours == theirs or (self.equal_nan and ours != ours and theirs != theirs)):
                gap = _WIDE.subtract(*map(decimal.Decimal.from_float, (ours, theirs)))
                total = _WIDE.fma(gap, gap, total)
        return _short(_WIDE.sqrt(total))


def _exceed(distance: Array, magnitude: Array, rtol: Limit, atol: Limit) -> Array:
    """Which distances exceed the bound, in exact arithmetic.

    One that equals the bound as written in decimal, as 3 equals 0.3 * 10, does not exceed it.
    """
    written, given = (_as_written(rtol), _as_written(atol)), (Fraction(rtol), Fraction(atol))
    left, right = _cross_multiplied(distance, magnitude, *given)
    misses: Array = left > right
    # Past 2**53 the two bounds may lie more than 1 apart, and a smaller distance would then fail.
    if written != given and (rest := np.flatnonzero(misses & (distance <= 2**53))).size:
        left, right = _cross_multiplied(distance[rest], magnitude[rest], *written)
        misses[rest] = left != right
    return misses


def _is_finite(number: Number) -> bool:
    return isinstance(number, int) or (math.isfinite(number.real) and math.isfinite(number.imag))


def _squared_distance(a: Number, b: Number) -> Fraction:
    return (Fraction(a.real) - Fraction(b.real)) ** 2 + (Fraction(a.imag) - Fraction(b.imag)) ** 2


def _short(number: Limit | int | decimal.Decimal) -> str:
    if isinstance(number, int | Fraction):
        number = _WIDE.divide(number.numerator, number.denominator)
    if isinstance(number, float) or not number.is_finite() or math.isfinite(number):
        return f"{float(number):.6g}"
    return f"{_SHORT.normalize(number):g}"


def in_digits(whole: Limit | int) -> str:
    """A whole number with all its digits, unless there are too many to read."""
    return str(int(whole)) if -(10**60) < whole < 10**60 else _short(whole)
