"""A gradient that `wrap` is given, for a caller in JAX. Loaded once JAX is.

`jax.custom_vjp` would rule out forward mode. So the tangents come from a linear primitive whose
transpose is the given gradient, and which is evaluated by transposing that gradient in turn.
"""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dlpack_bridge._loading import load
from dlpack_bridge._wrap.callee import Flat, Tensors
from dlpack_bridge._wrap.jax_callee import is_inexact
from dlpack_bridge._wrap.vjp import Vjp

jax: Any = sys.modules["jax"]
jnp = jax.numpy
ad, batching, mlir = (load(f"jax.interpreters.{name}") for name in ("ad", "batching", "mlir"))


@dataclasses.dataclass(eq=False, repr=False)
class _Pull:
    """From the primals and results, and the cotangents of the results, to some gradients."""

    function: Callable[[Tensors, Tensors], Tensors]
    count: int  # of the primals and results
    outputs: tuple[int, ...]  # the indices among them of the results that have a tangent

    def __call__(self, saved: Tensors, cotangents: Tensors) -> list[Any]:
        """Being callable keeps JAX's caches from holding it."""
        return [*self.function([*saved], cotangents)]


def _pushed(*operands: Any, pull: _Pull) -> Any:
    saved, tangents = operands[: pull.count], operands[pull.count :]
    zeros = [jnp.zeros_like(saved[at]) for at in pull.outputs]
    return jax.vjp(partial(pull, saved), zeros)[1]([*tangents])[0]


def _with_tangents(primals: Tensors, tangents: Tensors, *, pull: _Pull) -> Any:
    tangents = [*map(ad.instantiate_zeros, tangents)]
    return jax.jvp(partial(_pushed, pull=pull), [*primals], tangents)


def _transposed(cotangents: Tensors, *operands: Any, pull: _Pull) -> list[Any]:
    saved, tangents = operands[: pull.count], operands[pull.count :]
    gradients = zip(pull(saved, [*map(ad.instantiate_zeros, cotangents)]), tangents, strict=True)
    return [None] * pull.count + [x if ad.is_undefined_primal(t) else None for x, t in gradients]


def _batched(operands: Tensors, axes: Tensors, *, pull: _Pull) -> tuple[Tensors, Tensors]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    spread, saved_axes = [], []
    for at, (x, axis) in enumerate(zip(operands, axes, strict=True)):
        is_shared = axis is None and at < pull.count and at not in pull.outputs
        spread.append(x if is_shared else batching.bdim_at_front(x, axis, size))
        saved_axes.append(None if is_shared else 0)
    mapped = jax.vmap(pull, (saved_axes[: pull.count], 0))
    results = _linear.bind(*spread, pull=_Pull(mapped, pull.count, pull.outputs))
    return results, [0] * len(results)


_linear = load("jax.extend.core").Primitive("dlpack_bridge_vjp")
_linear.multiple_results = True
_linear.def_impl(_pushed)
_linear.def_abstract_eval(lambda *operands, pull: [operands[at] for at in pull.outputs])
mlir.register_lowering(_linear, mlir.lower_fun(_pushed, multiple_results=True))
ad.primitive_jvps[_linear] = _with_tangents
ad.primitive_transposes[_linear] = _transposed
batching.primitive_batchers[_linear] = _batched


def with_vjp(vjp: Vjp, run: Flat, tensors: Tensors) -> Any:
    @jax.custom_jvp  # type: ignore[untyped-decorator]
    def function(*tensors: Any) -> list[Any]:
        return [*run(tensors)]

    def rule(primals: Tensors, tangents: Tensors) -> tuple[Tensors, Tensors]:
        results, count = function(*primals), len(primals)
        zero = jax.custom_derivatives.SymbolicZero
        wrt = tuple(at for at, x in enumerate(tangents) if type(x) is not zero and is_inexact(x))
        outputs = tuple(count + at for at, x in enumerate(results) if is_inexact(x))

        def pull(saved: Tensors, seeds: Tensors) -> Tensors:
            by_index = dict(zip(outputs, seeds, strict=True))
            cotangents = [
                by_index[at] if at in by_index else jnp.zeros_like(saved[at])
                for at in range(count, len(saved))
            ]
            primals = [*map(jnp.asarray, saved[:count])]
            gradients = zip(vjp(primals, saved[count:], cotangents, wrt), wrt, strict=True)
            return [
                jnp.zeros_like(primals[at]) if x is None else x.astype(primals[at].dtype)
                for x, at in gradients
            ]

        found = [jnp.zeros_like(results[at - count]) for at in outputs]
        if wrt and outputs:
            operands = *primals, *results, *(tangents[at] for at in wrt)
            found = _linear.bind(*operands, pull=_Pull(pull, count + len(results), outputs))
        by_index = dict(zip(outputs, found, strict=True))
        return results, [
            by_index[at] if at in by_index else np.zeros(x.shape, jax.dtypes.float0)
            for at, x in enumerate(results, count)
        ]

    function.defjvp(rule, symbolic_zeros=True)
    return function(*tensors)
