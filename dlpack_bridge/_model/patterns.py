"""Shapes and strides with open places: None for any value, and `...` for any number of axes."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

Pattern: TypeAlias = tuple[Any, ...]


def at_rank(pattern: Pattern, rank: int) -> Pattern:
    """With None for each axis that its ellipsis stands for."""
    if ... not in pattern:
        return pattern
    at = pattern.index(...)
    return (*pattern[:at], *[None] * (rank - len(pattern) + 1), *pattern[at + 1 :])


def at_one_length(**given: Pattern | None) -> dict[str, Pattern]:
    """The patterns that are not None, brought to one length, as they describe the same tensor."""
    patterns = {name: pattern for name, pattern in given.items() if pattern is not None}
    for name, pattern in patterns.items():
        if pattern.count(...) > 1:
            raise ValueError(f"{name} {pattern} has more than one ...")
    ranks = {name: len(pattern) - (... in pattern) for name, pattern in patterns.items()}
    rank = max(ranks.values(), default=0)
    fixed = [ranks[name] for name, pattern in patterns.items() if ... not in pattern]
    if fixed and min(fixed) != rank:
        raise ValueError(f"the terms disagree on the number of dimensions: {ranks}")
    if fixed:
        return {name: at_rank(pattern, rank) for name, pattern in patterns.items()}
    return {name: _widened(pattern, rank + 1) for name, pattern in patterns.items()}


def _widened(pattern: Pattern, length: int) -> Pattern:
    at = pattern.index(...)
    return (*pattern[:at], *[None] * (length - len(pattern)), *pattern[at:])


def completed_strides(shape: Sequence[Any], pattern: Pattern) -> tuple[Any, ...]:
    """Strides for a copy: those that are given, and row-major ones that add no overlap.

    An open axis goes inside the given ones while it fits between their elements, and else outside.
    The extents may be symbols.
    """
    pattern = at_rank(pattern, len(shape))
    strides, step = list(pattern), 1
    outside = sorted([(abs(s), axis) for axis, s in enumerate(pattern) if s and shape[axis] > 1])
    for axis in reversed(range(len(pattern))):
        if pattern[axis] is not None:
            continue
        while outside and step * max(shape[axis], 2) > math.gcd(*[s for s, _ in outside]):
            (stride, given), outside = outside[0], outside[1:]
            step = max(step, stride) + stride * (shape[given] - 1)
        strides[axis] = step
        step = step * max(shape[axis], 1)
    return tuple(strides)


def undoing(order: Sequence[int]) -> list[int]:
    """The permutation that puts back the axes of a tensor that was transposed by `order`."""
    return [order.index(axis) for axis in range(len(order))]
