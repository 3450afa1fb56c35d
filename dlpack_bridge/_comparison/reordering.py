"""Finding out whether two tensors that differ hold the same values in different orders."""

import itertools
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from dlpack_bridge._comparison.tolerance import Array, Tolerance
from dlpack_bridge._comparison.values import as_row_major, indices_of, mismatches, values_at
from dlpack_bridge._model.layout import Layout, dim_order_of, one_word
from dlpack_bridge._model.views import view
from dlpack_bridge._native import Tensor

_MAX_ORDERS = 720  # every order of six axes
_MAX_FULL_COMPARISONS = 16
_PROBES = 32

# Dense stand-ins for actual and expected, and what it means if they are close.
_Guess: TypeAlias = tuple[Tensor, Tensor, str]


def _dim_orders(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The usual ones first. Beyond those, axes of extent 1 stay where they are."""
    for name in ("C", "channels_last", "F"):
        if order := dim_order_of(name, len(shape)):
            yield order
    moving = [axis for axis, extent in enumerate(shape) if extent > 1]
    for shuffled in itertools.islice(itertools.permutations(moving), _MAX_ORDERS):
        replacement = dict(zip(moving, shuffled, strict=True))
        yield tuple(replacement.get(axis, axis) for axis in range(len(shape)))


def _misreadings(role: str, given: Tensor, flat: Tensor) -> Iterator[tuple[Tensor, str]]:
    """`flat` is `given` in row-major order, as it would be had it been copied on its way here."""
    sources = {f"the memory of {role}": given} if given.is_dense else {}
    if not given.layout.is_contiguous:
        sources[f"a row-major copy of {role}"] = flat
    for source, tensor in sources.items():
        for order in _dim_orders(tensor.shape):
            layout = Layout.from_dim_order(tensor.shape, order)
            if not tensor.layout.matches(order):
                yield (
                    view(tensor, geometry=(layout.shape, layout.strides)),
                    f"{source} were read in dim order {order} ({one_word(layout)}) "
                    f"instead of {tensor.layout.dim_order}",
                )


def _transpositions(actual: Tensor, shape: tuple[int, ...]) -> Iterator[tuple[Tensor, str]]:
    extents = sorted(set(shape))
    origins = [[axis for axis, n in enumerate(actual.shape) if n == extent] for extent in extents]
    places = sorted(range(len(shape)), key=shape.__getitem__)
    choices = (
        itertools.islice(itertools.permutations(axes), 1 if extent == 1 else _MAX_ORDERS)
        for extent, axes in zip(extents, origins, strict=True)
    )
    for choice in itertools.islice(itertools.product(*choices), _MAX_ORDERS):
        axes = tuple(axis for _, axis in sorted(zip(places, itertools.chain(*choice), strict=True)))
        strides = [actual.strides[axis] for axis in axes]
        yield view(actual, geometry=(shape, strides)), f"the axes of actual were permuted by {axes}"


def _guesses(actual: Tensor, expected: Tensor) -> Iterator[_Guess]:
    flat_actual, flat_expected = as_row_major(actual), as_row_major(expected)
    if actual.shape == expected.shape:
        for misread, meaning in _misreadings("actual", actual, flat_actual):
            yield misread, flat_expected, meaning
        for misread, meaning in _misreadings("expected", expected, flat_expected):
            yield flat_actual, misread, meaning
    for transposed, meaning in _transpositions(flat_actual, expected.shape):
        yield transposed, flat_expected, meaning


def find_reordering(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> str | None:
    """A condition under which the two are close. The search is bounded, and may miss one."""
    if sorted(actual.shape) != sorted(expected.shape) or actual.ndim < 2 or not actual.size:
        return None
    # A few elements rule out most guesses, and a guess that gets past them adds its own misses.
    positions: Array = np.random.default_rng(0).integers(actual.size, size=_PROBES)
    probes, budget = indices_of(positions, expected.shape), _MAX_FULL_COMPARISONS
    for found, needed, meaning in _guesses(actual, expected):
        if tolerance.misses(values_at(found, probes), values_at(needed, probes)).size:
            continue
        first = next(mismatches(found, needed, tolerance), None)
        if first is None:
            return meaning
        probes = np.concatenate([probes, indices_of(first[0][:_PROBES], expected.shape)])
        if not (budget := budget - 1):
            break
    return None
