"""What a cast must give, in exact arithmetic. It knows the formats from their definitions alone."""

import math
from fractions import Fraction
from typing import NamedTuple

REFUSED = "refused"


class Float(NamedTuple):
    digits: int  # of the significand, with the implied one
    least_exponent: int  # of a normal number
    largest: Fraction | int
    specials: str  # "i" for infinities, "n" for NaN


def _ieee(exponent_bits, digits):
    top = 2 ** (exponent_bits - 1)
    return Float(digits, 2 - top, (2 - Fraction(2) ** (1 - digits)) * 2 ** (top - 1), "in")


FLOATS = {
    "float64": _ieee(11, 53),
    "float32": _ieee(8, 24),
    "float16": _ieee(5, 11),
    "bfloat16": _ieee(8, 8),
    "float8_e5m2": _ieee(5, 3),
    "float8_e4m3": _ieee(4, 4),
    "float8_e3m4": _ieee(3, 5),
    "float8_e4m3fn": Float(4, -6, 448, "n"),
    "float8_e4m3fnuz": Float(4, -7, 240, "n"),
    "float8_e4m3b11fnuz": Float(4, -10, 30, "n"),
    "float8_e5m2fnuz": Float(3, -15, 57344, "n"),
    "float8_e8m0fnu": Float(1, -127, 2**127, "n"),
    "float6_e2m3fn": Float(4, 0, Fraction(15, 2), ""),
    "float6_e3m2fn": Float(3, -2, 28, ""),
    "float4_e2m1fn": Float(2, 0, 6, ""),
}
INTEGERS = {
    "bool": (0, 1),
    **{
        f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (1, 2, 4, 8, 16, 32, 64)
    },
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (1, 2, 4, 8, 16, 32, 64)},
}
PARTS = {
    "complex32": "float16",
    "bcomplex32": "bfloat16",
    "complex64": "float32",
    "complex128": "float64",
}
SCALE = "float8_e8m0fnu"  # powers of two, with no zero and no sign


def step_at(value, form):
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    return Fraction(2) ** (max(exponent, form.least_exponent) - form.digits + 1)


def cast(value, name):
    """A Fraction, an infinity or NaN as the real dtype `name`, or REFUSED."""
    if isinstance(value, float):
        specials = FLOATS[name].specials if name in FLOATS else ""
        return value if ("n" if math.isnan(value) else "i") in specials else REFUSED
    if name in INTEGERS:
        whole, (least, most) = math.trunc(value), INTEGERS[name]
        fits = least <= whole <= most and (name != "bool" or whole == value)
        return Fraction(whole) if fits else REFUSED
    form = FLOATS[name]
    if name == SCALE and value < Fraction(2) ** form.least_exponent:
        return REFUSED
    rounded = round(value / step_at(value, form)) * step_at(value, form)  # a tie goes to even
    return rounded if abs(rounded) <= form.largest else REFUSED


def neighbours(value, name):
    """The values of a real dtype that lie nearest to `value`."""
    step = step_at(value, FLOATS[name]) if name in FLOATS else 1
    near = {(value // step + count) * step for count in (-1, Fraction(-1, 2), 0, 1, 2)}
    return {each for each in near if cast(each, name) == each}


def landmarks(name):
    """Where a cast to a real dtype starts to fail, or to round differently."""
    if name in INTEGERS:
        least, most = INTEGERS[name]
        return [least - 1, least, most, most + 1, Fraction(1, 2), Fraction(-1, 2)]
    form = FLOATS[name]
    tiny = Fraction(2) ** (form.least_exponent - form.digits + 1)
    beyond = form.largest + step_at(form.largest, form) / 2
    ties = [(2**form.digits + odd) * Fraction(2) ** (1 - form.digits) for odd in (1, 3)]
    sizes = [0, 1, tiny / 2, tiny, tiny * 3 / 2, form.largest, beyond, 2**form.digits + 1, *ties]
    return [sign * size for size in sizes for sign in (1, -1)]


def edge_values(source, target):
    """The values of one real dtype at its own edges, and on both sides of the other's."""
    marks = [Fraction(mark) for name in (source, target) for mark in landmarks(name)]
    specials = [x for x in (math.inf, -math.inf, math.nan) if cast(x, source) is not REFUSED]
    return sorted({value for mark in marks for value in neighbours(mark, source)}) + specials
