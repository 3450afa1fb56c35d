"""Strided views to copy: described once, and built for NumPy and for PyTorch."""

import math
import random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MEBIBYTE = 1 << 20
DTYPES = ("uint8", "int16", "float32", "float64", "complex128")


class Layout(NamedTuple):
    """A contiguous array that is sliced with steps, then broadcast, then permuted."""

    dtype: str
    shape: tuple[int, ...]  # before it is permuted
    axes: tuple[int, ...]
    steps: tuple[int, ...] = ()  # for each axis, if given; 0 broadcasts it

    def __str__(self) -> str:
        marks = {0: "b", 1: ""}
        extents = (f"{extent}{marks.get(step, f's{step}')}" for extent, step in self._by_axis())
        return f"{self.dtype} {'x'.join(extents)} to {''.join(map(str, self.axes))}"

    def _by_axis(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.steps or (1,) * len(self.shape), strict=True))

    def base(self) -> NDArray[Any]:
        shape = [extent * step or 1 for extent, step in self._by_axis()]
        return np.random.default_rng(0).integers(0, 256, shape, np.uint8).astype(self.dtype)

    def view(self, base: Any) -> Any:
        """Of `base()`, or of a PyTorch tensor that holds it."""
        sliced = base[tuple(slice(None, None, step or 1) for _, step in self._by_axis())]
        if isinstance(base, np.ndarray):
            return np.broadcast_to(sliced, self.shape).transpose(self.axes)
        return sliced.expand(self.shape).permute(self.axes)


def draw_shape(rng: random.Random, rank: int, elements: float) -> list[int]:
    """About half of the extents are 2 to 12, and the others share what is left, unevenly."""
    long = [axis for axis in range(rank) if rng.random() < 0.5] or [rng.randrange(rank)]
    shape = [1 if axis in long else round(2 * 6 ** rng.random()) for axis in range(rank)]
    shares = {axis: rng.expovariate(1) for axis in long}
    for axis in sorted(long, key=shares.__getitem__):
        exponent = shares[axis] / sum(shares.values())
        shape[axis] = max(2, round((elements / math.prod(shape)) ** exponent))
        del shares[axis]
    return shape


def draw_layout(rng: random.Random) -> Layout:
    """A copy of 0.25 to 16 MiB. One in five is stepped, and one in seven is broadcast."""
    dtype, rank = rng.choice(DTYPES), rng.randint(2, 7)
    itemsize = np.dtype(dtype).itemsize
    shape = [0]
    while not MEBIBYTE // 4 <= math.prod(shape) * itemsize <= 16 * MEBIBYTE:
        shape = draw_shape(rng, rank, MEBIBYTE / 4 * 64 ** rng.random() / itemsize)
    steps = [1] * rank
    if rng.random() < 1 / 5:
        steps[rng.randrange(rank)] = rng.choice([2, 2, 3, 5])
    if rng.random() < 1 / 7:
        steps[rng.randrange(rank)] = 0
    axes = list(range(rank))
    rng.shuffle(axes)
    while axes == sorted(axes) and set(steps) == {1}:  # which would need no copy
        rng.shuffle(axes)
    return Layout(dtype, tuple(shape), tuple(axes), tuple(steps))


def draw_layouts(seed: int, count: int) -> list[Layout]:
    rng = random.Random(seed)
    return [draw_layout(rng) for _ in range(count)]
