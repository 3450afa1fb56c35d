"""Valid layouts: what kind one is, where it lies in a buffer, and which elements speak for it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from dlpack_bridge.conformance import _facts as facts

Indices: TypeAlias = npt.NDArray[np.int64]  # one row for each element
Spec: TypeAlias = dict[str, Any]  # keywords of Forged

# What a library may declare, from the least to the most, and the kinds that each adds.
LAYOUT_CLAIMS = {
    "contiguous": ("row-major",),
    "dense": ("permuted",),
    "non_negative": ("sliced", "broadcast", "overlapping"),
    "any": ("reversed",),
}
LAYOUT_KINDS = tuple(kind for kinds in LAYOUT_CLAIMS.values() for kind in kinds)
_MOST_FILLED_BYTES = 2 << 20
_FEW_ELEMENTS = 4096


def shape_and_strides(spec: Mapping[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape, strides = tuple(spec["shape"] or ()), spec.get("strides")
    return shape, facts.row_major(shape) if strides in (None, "row-major") else tuple(strides)


def width_of(spec: Mapping[str, Any]) -> int:
    return facts.element_bits(spec["dtype"], spec.get("flags", 0))


def kind_of(shape: Sequence[int], strides: Sequence[int]) -> str:
    axes = [(stride, extent) for extent, stride in zip(shape, strides, strict=True) if extent > 1]
    if 0 in shape or not axes:
        return "row-major"
    if (least := min(axes)[0]) <= 0:
        return "reversed" if least else "broadcast"
    span, has_gaps = 1, False
    for stride, extent in sorted(axes):
        if stride < span:
            return "overlapping"
        has_gaps |= stride > span
        span += stride * (extent - 1)
    if has_gaps:
        return "sliced"
    return "row-major" if axes == sorted(axes, reverse=True) else "permuted"


def placed(spec: Mapping[str, Any]) -> Spec:
    """Add the keywords that put a valid tensor inside its buffer, unless the defaults do."""
    width, (low, high) = width_of(spec), facts.reach(*shape_and_strides(spec))
    shift = spec.get("data_shift", -(low * width // 8 // 256) * 256)
    nbytes = shift + spec.get("byte_offset", 0) + -(-(high + 1) * width // 8)
    needed = {
        "data_shift": shift,
        "nbytes": nbytes if nbytes > 4096 else None,
        "fill": "bool" if spec["dtype"][0] == facts.DTYPES["bool"][0] else None,
        "sparse": nbytes > _MOST_FILLED_BYTES,
    }
    return {**spec, **{name: value for name, value in needed.items() if value and name not in spec}}


def miniature(spec: Mapping[str, Any]) -> Spec:
    """A small tensor with the same order of axes, signs, gaps and alignment."""
    shape, strides = shape_and_strides(spec)
    extents, steps = [min(extent, 4) for extent in shape], [0] * len(shape)
    span = step = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), -axis)):
        if stride := strides[axis]:
            step *= 2 if abs(stride) > span else 1
            steps[axis] = step if stride > 0 else -step
            span, step = abs(stride) * shape[axis], step * max(extents[axis], 1)
    kept = {name: spec[name] for name in ("dtype", "version", "flags") if name in spec}
    layout = {"shape": tuple(extents), "strides": tuple(steps)}
    return placed(kept | layout | {"byte_offset": spec.get("byte_offset", 0) % 256})


def indices_of(shape: Sequence[int], positions: Indices) -> Indices:
    """The indices of positions in row-major order. `np.unravel_index` takes too few axes."""
    steps, extents = np.array(facts.row_major(shape), np.int64), np.array(shape, np.int64)
    return positions[:, None] // steps % extents


def landmarks(shape: Sequence[int]) -> Indices:
    """The elements that stand for a tensor: all of a small one.

    Of a large one: the ends of each axis, those around powers of two, and some spread between.
    """
    if (count := math.prod(shape)) <= _FEW_ELEMENTS:
        return indices_of(shape, np.arange(count, dtype=np.int64))
    positions = {*range(8), *range(count - 8, count)}
    positions |= {(n - 1) * step for n, step in zip(shape, facts.row_major(shape), strict=True)}
    positions |= {2**power + off for power in (8, 15, 16, 24, 31, 32) for off in (-1, 0, 1)}
    positions |= {count * part // 31 + part for part in range(31)}
    return indices_of(shape, np.array(sorted(at for at in positions if at < count), np.int64))
