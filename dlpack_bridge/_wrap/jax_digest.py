"""What a jaxpr computes, as a number that two traces can compare. Loaded once JAX is."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from dlpack_bridge._trees.leaves import ATOMS
from dlpack_bridge._wrap.callee import checksum

jax: Any = sys.modules["jax"]


def _inner(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        for x in value if isinstance(value, tuple | list) else (value,):
            if hasattr(getattr(x, "jaxpr", x), "eqns"):
                yield x


def calls_back(jaxpr: Any) -> bool:
    return any(
        "callback" in equation.primitive.name or any(map(calls_back, _inner(equation)))
        for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns
    )


def digest_of_values(x: Any) -> object:
    if isinstance(x, jax.core.Tracer):  # an outer transform owns it, and it has no values here
        return None
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return checksum(np.asarray(x))


def _is_plain(value: Any) -> bool:
    """Other parameters, such as functions, are made anew by each trace."""
    return all(map(_is_plain, value)) if isinstance(value, tuple) else type(value) in ATOMS


def digest_of(closed: Any) -> int:
    """Of its operators, their scalars and its constants."""
    parts = [*map(digest_of_values, getattr(closed, "consts", ()))]
    for equation in getattr(closed, "jaxpr", closed).eqns:
        parts.append(equation.primitive.name)
        parts += [digest_of_values(x.val) for x in equation.invars if hasattr(x, "val")]
        parts += filter(_is_plain, equation.params.values())
        parts += map(digest_of, _inner(equation))
    return hash(repr(parts))
