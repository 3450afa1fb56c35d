"""JAX as the caller: a primitive that calls at once or becomes a callback. Loaded once JAX is.

`jax.custom_vjp` would hide the call from its rule for `jax.checkpoint`, hence the second primitive.
"""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from dlpack_bridge._loading import load
from dlpack_bridge._wrap.callee import Indices, Tensors, meta_of
from dlpack_bridge._wrap.crossing import Crossing, Run
from dlpack_bridge._wrap.jax_callbacks import Callback, in_place, through_the_host
from dlpack_bridge._wrap.jax_callee import is_inexact, struct_of
from dlpack_bridge._wrap.programs import Recorded

jax: Any = sys.modules["jax"]
ad, batching, mlir, partial_eval = (
    load(f"jax.interpreters.{name}") for name in ("ad", "batching", "mlir", "partial_eval")
)
_Shaped = jax.core.ShapedArray


def records_gradient(tensors: Tensors) -> bool:
    """True of any tracer, since one does not say whether it is for a gradient."""
    return any(isinstance(x, jax.core.Tracer) for x in tensors)


def _is_staging() -> bool:
    return bool(_probe.bind())


def follows(tensors: Tensors) -> bool:
    """Whether a transform follows them. `jit` stages a call even if no argument is a tracer."""
    return records_gradient(tensors) or _is_staging()


def _varying(shaped: Any) -> frozenset[Any]:
    """The axes of a `shard_map` along which a value differs from device to device."""
    # JAX 0.10 has `manual_axis_type`, which replaced `vma`. 0.4.35 has neither.
    manual = getattr(shaped, "manual_axis_type", None)
    return manual.varying if manual is not None else getattr(shaped, "vma", frozenset())


def _shaped(shape: Any, dtype: Any, like: Any) -> Any:
    """An abstract array that varies along the same axes of a `shard_map` as `like`."""
    if not _varying(like):
        return _Shaped(shape, dtype)
    sharding = jax.sharding.NamedSharding(like.sharding.mesh, jax.sharding.PartitionSpec())
    return like.update(shape, dtype, False, sharding=sharding)


def _varying_alike(tensors: Tensors) -> Tensors:
    """Marks each input as varying across devices, so that JAX sums a shared one's gradient."""
    each = [_varying(getattr(x, "aval", None)) for x in tensors]
    if not (axes := frozenset[Any]().union(*each)):
        return tensors
    vary = partial(jax.lax.pcast, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary
    return [vary(x, tuple(axes - own)) for x, own in zip(tensors, each, strict=True)]


def call(crossing: Crossing, tensors: Tensors) -> Any:
    crossing.refuse_unstrided(tensors)
    given = _varying_alike(tensors) if records_gradient(tensors) else tensors
    return _call.bind(*given, crossing=crossing)


def _arrays(values: Tensors) -> list[Any]:
    """A transform may hand on a Python number or a NumPy array as it is."""
    if all(isinstance(x, jax.Array) for x in values):
        return [*values]
    with jax.core.eval_context():
        return [*map(jax.numpy.asarray, values)]


def _run(*tensors: Any, crossing: Crossing) -> list[Any]:
    """The results are copied, since the function may keep one and change it."""
    arrays = _arrays(tensors)
    return crossing(arrays, arrays[0], copy=True)


def _shapes(*given: Any, crossing: Crossing) -> list[Any]:
    structs = map(struct_of, crossing.infer([*map(meta_of, given)], "jax"))
    return [_shaped(each.shape, each.dtype, given[0]) for each in structs]


def _lowering(stage: Callable[..., Any]) -> Callable[..., Any]:
    def rule(context: Any, *operands: Any, crossing: Crossing) -> Any:
        function = partial(stage, crossing, [*map(meta_of, context.avals_out)])
        return mlir.lower_fun(lambda *x: function(x), multiple_results=True)(context, *operands)

    return rule


def _batched(tensors: Tensors, axes: Tensors, *, crossing: Crossing) -> tuple[Tensors, Tensors]:
    """One call for each element, since nothing can vectorise the function."""
    jnp = jax.numpy
    mapped = {at: jnp.moveaxis(tensors[at], a, 0) for at, a in enumerate(axes) if a is not None}

    def one(rows: dict[int, Any]) -> Any:
        return call(crossing, [rows.get(at, x) for at, x in enumerate(tensors)])

    size = next(iter(mapped.values())).shape[0]
    if not size or _is_staging():
        results = jax.lax.map(one, mapped)
    else:  # a loop of JAX's own would be compiled anew for each call
        rows = [one({at: x[i] for at, x in mapped.items()}) for i in range(size)]
        results = [jnp.stack(column) for column in zip(*rows, strict=True)]
    return results, [0] * len(results)


def _never_rematerialised(saveable: object, unknown: Any, present: Any, equation: Any) -> Any:
    """`jax.checkpoint` would call it again, and a second call may draw other random numbers."""
    count = len(equation.outvars)
    if not any(unknown):
        return equation, None, [False] * count, [False] * count, []
    operands = zip(equation.invars, present, strict=True)
    residuals = [x for x, is_there in operands if not is_there and not hasattr(x, "val")]
    return None, equation, [True] * count, [True] * count, residuals


@dataclasses.dataclass(eq=False, repr=False)
class _Derivative:
    """A linear map that can only be transposed. It takes what was saved, and then the tangents."""

    crossing: Crossing
    count: int  # of the primals
    wrt: Indices
    inexact: dict[int, Any]  # the shapes of the results that have a tangent, by index
    run: Run | None

    def __call__(self, saved: Tensors, seeds: dict[int, Any]) -> Any:
        """The transposed map. Being callable also keeps JAX's caches from holding the run."""
        crossing, given = self.crossing, tuple(seeds)
        if not crossing.program.callee.has_gradients:
            raise crossing.program.callee.no_gradient()
        if self.run:
            pullback = self.run.pullback(given)
        else:
            pullback = crossing.of(crossing.program.pullback(self.count, self.wrt, given))
        return call(pullback, [*saved, *seeds.values()])


def _with_tangents(primals: Tensors, tangents: Tensors, *, crossing: Crossing) -> Any:
    wrt = tuple(
        at
        for at, x in enumerate(tangents)
        if type(x) is not ad.Zero and getattr(x, "dtype", None) != jax.dtypes.float0
    )
    program, run, saved = crossing.program, None, []
    if not (wrt and program.callee.has_gradients):
        results = call(crossing, primals)
    elif follows(primals):
        first_results = call(crossing.of(Recorded(program), crossing.where), primals)
        results, saved = first_results[:-1], [*primals, *jax.lax.stop_gradient(first_results)]
    else:
        arrays = _arrays(primals)
        results, run = crossing.linearise(arrays, wrt, arrays[0], copy=True)
    inexact = {
        at: _shaped(x.shape, x.dtype, x.aval) for at, x in enumerate(results) if is_inexact(x)
    }
    found = {at: ad.Zero(shape) for at, shape in inexact.items()}
    if wrt and inexact:
        derivative = _Derivative(crossing, len(primals), wrt, inexact, run)
        moved = _linear.bind(*saved, *(tangents[at] for at in wrt), derivative=derivative)
        found = dict(zip(inexact, moved, strict=True))
    none = [ad.Zero(_shaped(x.shape, jax.dtypes.float0, x.aval)) for x in results]
    return results, [found.get(at, zero) for at, zero in enumerate(none)]


def _transposed(cotangents: Tensors, *operands: Any, derivative: _Derivative) -> list[Any]:
    pairs = zip(derivative.inexact, cotangents, strict=True)
    seeds = {at: x for at, x in pairs if type(x) is not ad.Zero}
    if not seeds:
        return [None] * len(operands)
    saved, tangents = operands[: -len(derivative.wrt)], operands[-len(derivative.wrt) :]
    gradients = zip(derivative(saved, seeds), tangents, strict=True)
    return [None] * len(saved) + [x if ad.is_undefined_primal(t) else None for x, t in gradients]


def _refuse_forward_mode(*arguments: Any, derivative: _Derivative) -> NoReturn:
    raise derivative.crossing.program.callee.no_forward_mode()


def _primitive(name: str, run: Any, shapes: Any, lowering: Any) -> Any:
    primitive = load("jax.extend.core").Primitive(f"dlpack_bridge_{name}")
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_abstract_eval(shapes)
    mlir.register_lowering(primitive, lowering)
    return primitive


_call = _primitive("callback", _run, _shapes, _lowering(through_the_host))
for _platform, _method in ("cpu", Callback.on_host), ("cuda", Callback.on_device):
    mlir.register_lowering(_call, _lowering(partial(in_place, _method)), _platform)
ad.primitive_jvps[_call] = _with_tangents
batching.primitive_batchers[_call] = _batched
partial_eval.partial_eval_jaxpr_custom_rules[_call] = _never_rematerialised

_linear = _primitive(
    "derivative",
    _refuse_forward_mode,
    lambda *operands, derivative: [*derivative.inexact.values()],
    _refuse_forward_mode,
)
ad.primitive_transposes[_linear] = _transposed
ad.primitive_jvps[_linear] = batching.primitive_batchers[_linear] = _refuse_forward_mode

# Binding this gives a result only while JAX is staging, as under jit. No public call tells that.
_probe = _primitive(
    "probe",
    lambda: [],
    lambda: [_Shaped((), bool)],
    mlir.lower_fun(lambda: [False], multiple_results=True),
)
