"""JAX as the callee. Loaded once JAX is."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dlpack_bridge._adapters.jax import Private
from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._wrap.callee import Callee, Flat, Indices, Pull, Tensors, meta_of
from dlpack_bridge._wrap.programs import Program, Pullback

jax: Any = sys.modules["jax"]
jnp = jax.numpy

_JITTED = type(jax.jit(abs))
_PROGRAMS_KEPT = 256
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def struct_of(meta: TensorMeta) -> Any:
    return jax.ShapeDtypeStruct(meta.shape, to_numpy(DType(meta.dtype)))


def _linearised(function: Flat, primals: Tensors, wrt: Indices) -> tuple[list[Any], Any]:
    """The results, and the linear map to the tangents of those that have one, by index."""

    def of_some(*changed: Any) -> tuple[dict[int, Any], list[Any]]:
        by_index = dict(zip(wrt, changed, strict=True))
        results = function([by_index.get(at, x) for at, x in enumerate(primals)])
        return {at: x for at, x in enumerate(results) if is_inexact(x)}, results

    _, linear, results = jax.linearize(of_some, *(primals[at] for at in wrt), has_aux=True)
    return results, linear


def is_inexact(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)


def _transposed(linear: Any, like: Tensors, given: Indices, cotangents: Tensors) -> list[Any]:
    """Unlike `jax.vjp`, this leaves out the other results, where zero times infinity may lurk."""
    seeds: dict[int, Any] = {}

    def of_those_given(*tangents: Any) -> dict[int, Any]:
        found = linear(*tangents)
        seeds.update({at: x for at, x in zip(given, cotangents, strict=True) if at in found})
        return {at: found[at] for at in seeds}

    return [*jax.linear_transpose(of_those_given, *like)(seeds)]


def _calls_back(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        inner = [x for value in equation.params.values() for x in jax.tree.leaves(value)]
        inner = [getattr(x, "jaxpr", x) for x in inner]
        if "callback" in equation.primitive.name or any(
            _calls_back(x) for x in inner if hasattr(x, "eqns")
        ):
            return True
    return False


class JaxCallee(Callee):
    has_gradients = True
    xp = jnp

    def __init__(self, name: str, label: str, *, may_write: bool) -> None:
        super().__init__(name, label, may_write=may_write)
        self._compiled: dict[object, Compiled | None] = {}

    def trace(self, function: Flat, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        try:
            return [*map(meta_of, jax.eval_shape(lambda x: function(x), [*map(struct_of, given)]))]
        except _NEEDS_VALUES as error:
            raise self.cannot_trace("it needs the values of its arrays") from error

    def linearise(
        self, function: Flat, primals: Tensors, wrt: Indices, *, is_derivative: bool
    ) -> tuple[list[Any], Pull]:
        results, linear = _linearised(function, primals, wrt)
        like = [primals[at] for at in wrt]
        return results, lambda given, cotangents: _transposed(linear, like, given, cotangents)

    def conjugate(self, x: Any) -> Any:
        return x.conj() if x.dtype.kind == "c" else x

    def comparable(self, found: Any, expected: Any) -> tuple[Any, Any] | None:
        if isinstance(found, jax.core.Tracer):  # the derivative that is being traced is checked
            return None
        found = jnp.asarray(found, expected.dtype)
        if jnp.array_equal(found, expected):
            return None
        is_narrow = expected.dtype.itemsize < 4
        return (found.astype("f"), expected.astype("f")) if is_narrow else (found, expected)

    def traced_arguments(self, function: object) -> Callable[[int | str], bool] | None:
        if not isinstance(function, _JITTED):
            return None
        if (info := getattr(function, Private.jit_info, None)) is None:  # JAX 0.4.35 does not say
            return lambda key: False
        static = {*info.static_argnums, *info.static_argnames}
        from_the_end = any(position < 0 for position in info.static_argnums)
        return lambda key: key not in static and not from_the_end

    def compiled(self, program: Any, key: object, constants: Tensors, given: Any) -> Any:
        if jax.config.jax_disable_jit:
            return program
        try:
            found = self._compiled[key]
        except TypeError:  # an argument has no hash
            return program
        except KeyError:
            if len(self._compiled) >= _PROGRAMS_KEPT:
                self._compiled.clear()
            jaxpr = jax.make_jaxpr(lambda *x: program(*x))(constants, [*map(struct_of, given())])
            is_pure = not jaxpr.effects and not _calls_back(jaxpr.jaxpr)
            found = self._compiled[key] = Compiled(program, self) if is_pure else None
        return found or program


class Compiled(Program):
    """A jitted function, whose derivatives and batches are jitted too, once each."""

    is_pure = is_fresh = True

    def __init__(self, inner: Callable[..., list[Any]], callee: Callee) -> None:
        self.inner, self.callee = inner, callee
        self._run = jax.jit(lambda constants, tensors: inner(constants, tensors))
        self._derived: dict[object, Any] = {}

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        return self._derived.get(key) or self._derived.setdefault(key, make())

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        return self._run(constants, tensors)  # type: ignore[no-any-return]

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        return self.callee.trace(lambda tensors: self._run(constants, tensors), given)

    def linearise(
        self, constants: Tensors, primals: Tensors, wrt: Indices
    ) -> tuple[list[Any], Pull]:
        if isinstance(primals[0], jax.core.Tracer):
            return super().linearise(constants, primals, wrt)
        passes: _Passes = self._once(wrt, lambda: _Passes(self, wrt))
        return passes.forward(constants, primals)

    def pullback(self, count: int, wrt: Indices, given: Indices) -> Program:
        key = count, wrt, given
        return self._once(key, lambda: Compiled(Pullback(self, *key), self.callee))  # type: ignore[no-any-return]

    def batched(self, axes: tuple[int | None, ...]) -> Program:
        def make() -> Compiled:
            return Compiled(jax.vmap(self._run, (None, [*axes])), self.callee)

        return self._once(("batched", axes), make)  # type: ignore[no-any-return]


class _LinearMap:
    """A linear map without the residuals that it reads. One that is an input is not copied out."""

    def __init__(self, traced: Any, shapes: dict[int, Any], inputs: Tensors) -> None:
        self._jaxpr, self._indices = traced.jaxpr, sorted(shapes)
        places = {id(x): at for at, x in enumerate(inputs)}
        self._places = [places.get(id(x)) for x in traced.consts]

    def residuals(self, traced: Any) -> list[Any]:
        return [x for x, place in zip(traced.consts, self._places, strict=True) if place is None]

    def linear(self, inputs: Tensors, residuals: Tensors, *tangents: Any) -> dict[int, Any]:
        rest = iter(residuals)
        read = [next(rest) if place is None else inputs[place] for place in self._places]
        found = jax.core.eval_jaxpr(self._jaxpr, read, *tangents)
        return dict(zip(self._indices, found, strict=True))


jax.tree_util.register_static(_LinearMap)


class _Passes:
    """The forward pass that keeps its residuals, and the backward pass that reads them."""

    def __init__(self, program: Compiled, wrt: Indices) -> None:
        def forward(constants: Tensors, primals: Tensors) -> tuple[Any, ...]:
            results, linear = _linearised(lambda x: program(constants, x), primals, wrt)
            traced, shapes = jax.make_jaxpr(linear, return_shape=True)(*(primals[at] for at in wrt))
            linear_map = _LinearMap(traced, shapes, [*constants, *primals])
            return results, linear_map, linear_map.residuals(traced)

        def backward(
            given: Indices,
            linear_map: _LinearMap,
            constants: Tensors,
            primals: Tensors,
            *rest: Tensors,
        ) -> list[Any]:
            residuals, seeds = rest
            linear = partial(linear_map.linear, [*constants, *primals], residuals)
            return _transposed(linear, [primals[at] for at in wrt], given, seeds)

        self._forward, self._backward = jax.jit(forward), jax.jit(backward, static_argnums=(0, 1))

    def forward(self, constants: Tensors, primals: Tensors) -> tuple[list[Any], Pull]:
        results, linear_map, residuals = self._forward(constants, primals)
        kept = linear_map, constants, primals, residuals
        return results, lambda given, seeds: self._backward(given, *kept, seeds)
