"""Which values of one dtype fit another."""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge._loading import load
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._model.errors import DTypeError

_PARTS = {
    "complex32": "float16",
    "bcomplex32": "bfloat16",
    "complex64": "float32",
    "complex128": "float64",
}
NARROWER = {
    DType(wide): DType(narrow)
    for wide, narrow in [
        ("int64", "int32"),
        ("uint64", "uint32"),
        ("float64", "float32"),
        ("complex128", "complex64"),
    ]
}


class Range(NamedTuple):
    """What a real dtype holds. The bounds are exact."""

    least: Fraction
    most: Fraction
    digits: int  # the binary digits of its most precise values
    is_float: bool = False
    slack: Fraction = Fraction(0)  # how far beyond a bound a value is still rounded to it
    keeps_tie: bool = True  # whether a value exactly that far beyond is too
    has_infinity: bool = False
    has_nan: bool = False


class Limits(NamedTuple):
    """The values that a cast keeps. The bounds are inclusive, in the source's `compared_as`."""

    low: Any
    high: Any
    infinity: bool  # whether an infinity fits
    nan: bool  # whether NaN fits
    only_bounds: bool  # nothing between the bounds fits, as from a float to bool

    def misfits(self, values: Any) -> Any:
        """A mask of the values that do not fit."""
        if self.only_bounds:
            return (values != self.low) & (values != self.high)
        if self.nan:
            beyond = (values < self.low) | (values > self.high)
        else:
            beyond = ~((values >= self.low) & (values <= self.high))
        return beyond & np.isfinite(values) if self.infinity else beyond

    def surely_hold(self, least: Any, most: Any) -> bool:
        """Whether all values between these two fit. False if either is NaN."""
        return bool(not self.only_bounds and self.low <= least and most <= self.high)


def is_complex(dtype: DType) -> bool:
    return str(dtype) in _PARTS


def part_of(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other is its own."""
    return DType(_PARTS[str(dtype)]) if is_complex(dtype) else dtype


def is_integer(dtype: DType) -> bool:
    return str(dtype).startswith(("int", "uint", "bool"))


@functools.cache
def range_of(dtype: DType) -> Range:
    """`dtype` is real, and has one lane."""
    if dtype == "bool":
        return Range(Fraction(0), Fraction(1), 1)
    if is_integer(dtype):
        least = -(2 ** (dtype.bits - 1)) if str(dtype).startswith("int") else 0
        most = least + 2**dtype.bits - 1
        digits = most.bit_length()
        return Range(Fraction(least), Fraction(most), digits, slack=Fraction(1), keeps_tie=False)
    kind = to_numpy(dtype)
    info = np.finfo(kind) if kind.isbuiltin == 1 else load("ml_dtypes").finfo(kind)
    largest = float(info.max)
    step = Fraction(2) ** (math.frexp(largest)[1] - 1 - int(info.nmant))
    with np.errstate(all="ignore"):
        infinity, nan = np.array([np.inf, np.nan], np.float32).astype(kind).astype(np.float64)
    return Range(
        Fraction(float(info.min)),
        Fraction(largest),
        int(info.nmant) + 1,
        is_float=True,
        slack=step / 2,
        keeps_tie=Fraction(largest) / step % 2 == 0,  # a tie goes to the even neighbour
        has_infinity=math.isinf(infinity),
        has_nan=math.isnan(nan),
    )


@functools.cache
def compared_as(dtype: DType) -> np.dtype[Any]:
    """A NumPy dtype that holds every value of this real dtype, and is fast to compare."""
    if dtype == "bool" or (is_integer(dtype) and dtype.bits < 8):
        return np.dtype(np.int8)
    return to_numpy(dtype) if is_integer(dtype) or dtype.bits > 16 else np.dtype(np.float32)


def _last_within(bound: Fraction, side: int, is_kept: bool, kind: np.dtype[Any]) -> Any:
    """The value of `kind` that is furthest to `side` without passing `bound`."""
    if kind.kind != "f":
        whole = side * (math.floor(side * bound) if is_kept else math.ceil(side * bound) - 1)
        return kind.type(min(max(whole, np.iinfo(kind).min), np.iinfo(kind).max))
    largest = Fraction(float(np.finfo(kind).max))
    value = kind.type(float(min(max(bound, -largest), largest)))
    excess = side * (Fraction(float(value)) - bound)
    is_past = excess > 0 or (excess == 0 and not is_kept)
    return np.nextafter(value, kind.type(-side * np.inf)) if is_past else value


def digits_of(dtype: DType) -> int:
    """It holds every integer that has no more binary digits."""
    return range_of(part_of(dtype)).digits


@functools.cache
def may_round(source: DType, target: DType) -> bool:
    """Whether an integer of `source` may have no exact float of `target`."""
    return is_integer(source) and not is_integer(target) and digits_of(source) > digits_of(target)


@functools.cache
def limits_of(source: DType, target: DType) -> Limits | None:
    """For two real dtypes. None if every value fits."""
    has, takes, kind = range_of(source), range_of(target), compared_as(source)
    if takes.least > 0:  # float8_e8m0fnu has no zero to round to
        low = _last_within(takes.least, -1, True, kind)
    else:
        low = _last_within(takes.least - takes.slack, -1, takes.keeps_tie, kind)
    high = _last_within(takes.most + takes.slack, 1, takes.keeps_tie, kind)
    only_bounds = target == "bool" and has.is_float
    if (
        low.item() <= has.least
        and has.most <= high.item()
        and takes.has_infinity >= has.has_infinity
        and takes.has_nan >= has.has_nan
        and not only_bounds
    ):
        return None
    return Limits(low, high, takes.has_infinity, takes.has_nan and has.is_float, only_bounds)


@functools.cache
def may_refuse(source: DType, target: DType) -> bool:
    """Whether some value of `source` does not fit `target`."""
    return limits_of(part_of(source), part_of(target)) is not None


def caution(dtype: DType) -> str:
    return f"a value that does not fit {dtype} will be refused"


def caution_of_integers(dtype: DType) -> str:
    return f"an integer that has no exact {dtype} will be refused"


def misfit(value: Any, index: tuple[int, ...], dtype: DType) -> DTypeError:
    takes = range_of(part_of(dtype))
    if dtype == "bool":
        holds = "only 0 and 1"
    elif takes.is_float:
        holds = f"{float(takes.least):.6g} to {float(takes.most):.6g}"
        holds += "" if takes.has_infinity else ", no infinity"
        holds += "" if takes.has_nan else ", no NaN"
    else:
        holds = f"{takes.least} to {takes.most}"
    if isinstance(value, int) and value.bit_length() > 1024:  # Python may refuse to print it
        value = f"of {value.bit_length()} bits"
    return DTypeError(
        f"the value {value} at index {index} does not fit {dtype}, which holds {holds}; "
        "ask for a dtype that holds it, or clip the values first"
    )
