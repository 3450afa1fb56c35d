"""A program over a batch, for `vmap`: a loop, or one call of a function that broadcasts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._model.errors import BridgeError, LayoutError
from dlpack_bridge._wrap.callee import Indices, Tensors, meta_of
from dlpack_bridge._wrap.programs import Derivative, Program


def _without(count: int, meta: Any) -> TensorMeta:
    return TensorMeta(meta.shape[count:], meta.dtype)


class _Batch(Program):
    """The inputs in `mapped`, and all the results, have `depth` more axes in front."""

    def __init__(self, inner: Program, mapped: frozenset[int], depth: int = 1) -> None:
        self.inner, self.mapped, self.depth = inner, mapped, depth
        self.callee, self.root = inner.callee, inner.root
        self.has_digest, self.first_tangent = inner.has_digest, inner.first_tangent
        self.mark_traced()

    def leading(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(inputs[min(self.mapped)].shape[: self.depth])

    def recorded(self, wrt: Indices) -> Program:
        inner = self.inner.recorded(wrt)
        return self if inner is self.inner else type(self)(inner, self.mapped, self.depth)

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        count, leading = self.depth, self.leading(given)
        element = [_without(count, x) if at in self.mapped else x for at, x in enumerate(given)]
        results: Any = self.inner.infer(constants, element)
        return [TensorMeta((*leading, *x.shape), x.dtype) for x in results]


class Looped(_Batch):
    """One call for each element."""

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        callee, inner, (size,) = self.callee, self.inner, self.leading(tensors)
        if not size:
            return [*map(callee.empty, self.infer(constants, [*map(meta_of, tensors)]))]
        start, function = 0, inner.bound(constants)
        if isinstance(inner, Derivative) and min(self.mapped) >= inner.count:
            # As for a Jacobian: one run of the function serves every tangent.
            start, function = inner.count, inner.at(constants, tensors[: inner.count])
        columns = [
            callee.rows(x) if at in self.mapped else [x] * size
            for at, x in enumerate(tensors[start:], start)
        ]
        copies = callee.may_write and self.root and not start
        rows = [
            [*map(callee.kept, function([*map(callee.copy, element)] if copies else element))]
            for element in zip(*columns, strict=True)
        ]
        return [*map(callee.stack, zip(*rows, strict=True))]


class Vectorised(_Batch):
    """One call, of a function that is said to broadcast over leading axes."""

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        results, leading = self.inner(constants, tensors), self.leading(tensors)
        if self.has_digest:
            results[-1] = self.callee.broadcast(results[-1], (*leading, *results[-1].shape))
        has_unmapped = bool(constants) or len(self.mapped) < len(tensors)
        if has_unmapped and len(results) > 1 + self.has_digest and self.first_tangent is None:
            results = self._spread(constants, tensors, results)
        for x in results:
            if tuple(x.shape[: len(leading)]) != leading:
                raise LayoutError(
                    f"{self.callee.label}() was given a batch of shape {leading} and returned "
                    f"shape {tuple(x.shape)}, though batched=True says that it keeps leading axes; "
                    "make it work on the last axes, or drop batched=True"
                )
        return results

    def _spread(self, constants: Tensors, tensors: Tensors, results: Tensors) -> list[Any]:
        """A result that depends on no mapped input has no leading axes."""
        if (expected := _if_known(self, constants, [*map(meta_of, tensors)])) is None:
            return [*results]
        count, broadcast = self.depth, self.callee.broadcast
        return [
            broadcast(x, whole.shape) if tuple(x.shape) == whole.shape[count:] else x
            for x, whole in zip(results, expected, strict=True)
        ]


def _if_known(program: Program, constants: Tensors, given: Sequence[TensorMeta]) -> Any:
    try:
        return program.infer(constants, given)
    except BridgeError:  # a call that needs the shapes raises it again
        return None


def _may_misalign(root: Any, constants: Tensors, element: Any, mapped: frozenset[int]) -> bool:
    """Whether an elementwise function would take a batch axis for an axis of another argument."""
    shapes = [tuple(getattr(x, "shape", ())) for x in (*element, *constants)]
    if all(len(shapes[at]) == max(map(len, shapes)) for at in mapped if at < len(element)):
        return False
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError:
        return False
    results = _if_known(root, constants, element)
    return results is None or any(x.shape == common for x in results)


def vectorised(
    program: Program, constants: Tensors, tensors: Tensors, mapped: frozenset[int], xp: Any
) -> tuple[Program, list[Any]] | None:
    """A program that takes the whole batch at once, and its inputs. None if it needs a loop.

    The inputs in `mapped` have the new axis in front. `xp` is the caller's namespace.
    """
    inner, before, leading = program, frozenset[int](), tuple[int, ...]()
    if isinstance(program, Vectorised):
        inner, before, first = program.inner, program.mapped, min(program.mapped)
        leading = tuple(tensors[first].shape[first in mapped :][: program.depth])
    root, count = inner.root, len(tensors) if inner.first_tangent is None else inner.first_tangent
    # With one key, each element must get the same random numbers, as it does in JAX.
    if not (root and root.is_batched) or root.is_keyed or inner.differentiated is None:
        return None
    # The gradient of an input that the elements share would be summed over the batch.
    if not inner.differentiated <= mapped | before or min(mapped | before) >= count:
        return None
    element = [
        _without((at in mapped) + len(leading) * (at in before), meta_of(x))
        for at, x in enumerate(tensors)
    ]
    every = mapped | before | {*range(count, len(tensors))}
    if _may_misalign(root, constants, element[:count], every):
        return None
    whole = (tensors[min(mapped)].shape[0], *leading)
    spread = [*tensors]
    for at in every:
        x = spread[at]
        if at in mapped and at not in before:
            x = x[(slice(None), *[None] * len(leading))]
        spread[at] = xp.broadcast_to(x, (*whole, *(element[at].shape or ())))
    return Vectorised(inner, frozenset(every), len(whole)), spread
