"""JAX as the callee. Loaded once JAX is."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._adapters.jax import Private
from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._model.caches import keep
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._wrap.callee import Callee, Digest, Flat, Indices, Linear, Tensors, meta_of
from dlpack_bridge._wrap.jax_digest import calls_back, digest_of, digest_of_values
from dlpack_bridge._wrap.programs import Direction, Program, Rerun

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


class _JaxLinear(NamedTuple):
    function: Any  # from the tangents of the primals to those of the results, by index
    primals: Tensors

    def pull(self, given: Indices, cotangents: Tensors, /) -> list[Any]:
        return _transposed(self.function, self.primals, given, cotangents)

    def push(self, given: Indices, tangents: Tensors, /) -> list[Any]:
        found = self.function(*tangents)
        return [found[at] for at in given]

    def digest(self) -> int:
        return digest_of(jax.make_jaxpr(lambda x: self.function(*x))(self.primals))


def _concrete(x: Any) -> Any:
    """The values of a tensor that only derivatives follow."""
    return _native.dispatch_entry(x).source.operations.values(x)


def _for_tracing(applied: Any, constants: Tensors) -> Flat:
    """Only what depends on the inputs is traced, so a table that it caches holds no tracer."""

    def function(tensors: Tensors) -> Any:
        with jax.ensure_compile_time_eval():
            return applied(constants, tensors)

    return function


class JaxCallee(Callee):
    has_gradients = True

    def __init__(self, name: str, label: str, *, may_write: bool) -> None:
        super().__init__(name, label, may_write=may_write)
        self._compiled: dict[object, Compiled | None] = {}

    def trace(self, applied: Any, constants: Tensors, given: Sequence[TensorMeta]) -> Any:
        try:
            found = jax.eval_shape(_for_tracing(applied, constants), [*map(struct_of, given)])
        except _NEEDS_VALUES as error:
            raise self.cannot_trace("it needs the values of its arrays") from error
        return [*map(meta_of, found)]

    def digested(
        self, applied: Any, constants: Tensors, tensors: Tensors, wrt: Indices
    ) -> tuple[list[Any], Digest]:
        """The trace that is digested is also the one that runs."""
        with contextlib.suppress(*_NEEDS_VALUES):
            traced = jax.make_jaxpr(_for_tracing(applied, constants))(tensors)
            if not calls_back(traced):
                results = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *tensors)
                return results, Digest(digest_of(traced))
        # Its operators do not show all that it does, which leaves only the bits of its results.
        results = applied(constants, [*map(_concrete, tensors)])
        digest = Digest(hash(tuple(map(digest_of_values, results))))
        is_followed = any(isinstance(x, jax.core.Tracer) for x in tensors)
        return applied(constants, tensors) if is_followed else results, digest

    def linearise(
        self, program: Program, constants: Tensors, primals: Tensors, wrt: Indices
    ) -> tuple[list[Any], Linear]:
        results, linear = _linearised(partial(program, constants), primals, wrt)
        return results, _JaxLinear(linear, [primals[at] for at in wrt])

    def check_same(self, first: Any, second: Any) -> None:
        if first.digest() != second.digest():
            raise self.not_repeatable()

    def conjugate(self, x: Any) -> Any:
        return x.conj() if x.dtype.kind == "c" else x

    def broadcast(self, result: Any, shape: Sequence[int]) -> Any:
        return jnp.broadcast_to(result, shape)

    def traced_arguments(self, function: object) -> Callable[[int | str], bool] | None:
        if not isinstance(function, _JITTED):
            return None
        if (info := getattr(function, Private.jit_info, None)) is None:  # JAX 0.4.35 does not say
            return lambda key: False
        static = {*info.static_argnums, *info.static_argnames}
        from_the_end = any(position < 0 for position in info.static_argnums)
        return lambda key: key not in static and not from_the_end

    def compiled(self, program: Any, key: object, constants: Tensors, given: Any) -> Any:
        def make() -> Compiled | None:
            jaxpr = jax.make_jaxpr(lambda *x: program(*x))(constants, [*map(struct_of, given())])
            is_pure = not jaxpr.effects and not calls_back(jaxpr)
            return Compiled(program, program) if is_pure else None

        if jax.config.jax_disable_jit:
            return program
        if key is None:
            return make() or program
        try:
            found = self._compiled[key]
        except TypeError:  # an argument has no hash
            return program
        except KeyError:
            found = make()
            keep(self._compiled, key, found, _PROGRAMS_KEPT)
        return found or program


class Compiled(Program):
    """A jitted function, whose derivatives and batches are jitted too, once each."""

    is_pure = is_fresh = True

    def __init__(self, inner: Callable[..., list[Any]], root: Any) -> None:
        self._inner, self.root, self.callee = inner, root, root.callee
        self._run = jax.jit(lambda constants, tensors: inner(constants, tensors))
        self._derived: dict[object, Any] = {}

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        return self._derived.get(key) or self._derived.setdefault(key, make())

    def __call__(self, constants: Tensors, tensors: Tensors) -> list[Any]:
        return self._run(constants, tensors)  # type: ignore[no-any-return]

    def infer(self, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
        if self.root.declared is not None and isinstance(self._inner, Program):
            return self._inner.infer(constants, given)
        fixed = [each._replace(shape=tuple(map(int, each.shape or ()))) for each in given]
        return [*map(meta_of, jax.eval_shape(self._run, constants, [*map(struct_of, fixed)]))]

    def linearise(
        self, constants: Tensors, primals: Tensors, wrt: Indices
    ) -> tuple[list[Any], Linear]:
        if isinstance(primals[0], jax.core.Tracer):
            return super().linearise(constants, primals, wrt)
        passes: _Passes = self._once(wrt, lambda: _Passes(self, wrt))
        return passes.forward(constants, primals)

    def derivative(self, count: int, wrt: Indices, direction: Direction) -> Program:
        key = count, wrt, direction
        return self._once(key, lambda: Compiled(Rerun(self, *key), self.root))  # type: ignore[no-any-return]

    def batched(self, axes: tuple[int | None, ...]) -> Program:
        def make() -> Compiled:
            return Compiled(jax.vmap(self._run, (None, [*axes])), self.root)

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

    def forward(self, constants: Tensors, primals: Tensors) -> tuple[list[Any], Any]:
        results, linear_map, residuals = self._forward(constants, primals)
        return results, _Residuals(self._backward, (linear_map, constants, primals, residuals))


class _Residuals(NamedTuple):
    """Only autograd's backward pass uses a run that was kept, so it needs no `push`."""

    backward: Any
    kept: tuple[Any, ...]

    def pull(self, given: Indices, cotangents: Tensors, /) -> Any:
        return self.backward(given, *self.kept, cotangents)
