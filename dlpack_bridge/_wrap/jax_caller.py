"""JAX as the caller: a primitive that calls at once or becomes a callback. Loaded once JAX is.

Its derivatives and batches are the same primitive, with other programs.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dlpack_bridge._loading import load
from dlpack_bridge._wrap.batches import Looped, vectorised
from dlpack_bridge._wrap.callee import NoGradient, Tensors, meta_of
from dlpack_bridge._wrap.crossing import Crossing
from dlpack_bridge._wrap.jax_callbacks import Callback, lowering
from dlpack_bridge._wrap.jax_callee import is_inexact, struct_of
from dlpack_bridge._wrap.jax_vjp import with_vjp
from dlpack_bridge._wrap.programs import Derivative, Direction, Saved

jax: Any = sys.modules["jax"]
ad, batching, mlir, partial_eval = (
    load(f"jax.interpreters.{name}") for name in ("ad", "batching", "mlir", "partial_eval")
)
_Shaped = jax.core.ShapedArray
is_recording = None  # only binding a primitive finds that out, so every call does


def is_followed(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def records_gradient(tensors: Tensors) -> bool:
    """True of any tracer, since one does not say whether it is for a gradient."""
    return any(map(is_followed, tensors))


def is_staging() -> bool:
    return bool(_probe.bind())


def follows(tensors: Tensors) -> bool:
    """Whether a transform follows them. `jit` stages a call even if no argument is a tracer."""
    return records_gradient(tensors) or is_staging()


def key_data(key: Any) -> Any:
    """As signed integers, which every framework has."""
    try:
        data = jax.random.key_data(key)
    except TypeError as error:
        raise TypeError(f"with_key takes a JAX key, such as jax.random.key(0): {error}") from None
    if data.ndim != 1:
        raise ValueError(f"with_key takes one key, not {data.shape[:-1]}; map over them with vmap")
    return jax.lax.bitcast_convert_type(data, np.int32)


def _varying(shaped: Any) -> frozenset[Any]:
    """The axes of a `shard_map` along which a value differs from device to device."""
    # JAX 0.10 has `manual_axis_type`, which replaced `vma`. 0.4.35 has neither.
    manual = getattr(shaped, "manual_axis_type", None)
    return manual.varying if manual is not None else getattr(shaped, "vma", frozenset())


def shaped_like(shape: Any, dtype: Any, like: Any) -> Any:
    """An abstract array that varies along the same axes of a `shard_map` as `like`."""
    if not _varying(like):
        return _Shaped(shape, dtype)
    sharding = jax.sharding.NamedSharding(like.sharding.mesh, jax.sharding.PartitionSpec())
    return like.update(shape, dtype, False, sharding=sharding)


def varying_alike(tensors: Tensors) -> Tensors:
    """Marks each input as varying across devices, so that JAX sums a shared one's gradient."""
    each = [_varying(getattr(x, "aval", None)) for x in tensors]
    if not (axes := frozenset[Any]().union(*each)):
        return tensors
    vary = partial(jax.lax.pcast, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary
    return [vary(x, tuple(axes - own)) for x, own in zip(tensors, each, strict=True)]


def call(crossing: Crossing, tensors: Tensors) -> Any:
    crossing.refuse_unstrided(tensors)
    if crossing.vjp and records_gradient(tensors):
        return with_vjp(crossing.vjp, partial(_bind, crossing), varying_alike(tensors))
    return _bind(crossing, tensors)


def _bind(crossing: Crossing, tensors: Tensors) -> Any:
    given = varying_alike(tensors) if records_gradient(tensors) else tensors
    return _call.bind(*given, crossing=crossing)


def as_arrays(values: Tensors) -> list[Any]:
    """A transform may hand on a Python number or a NumPy array as it is."""
    if all(isinstance(x, jax.Array) for x in values):
        return [*values]
    with jax.core.eval_context():
        return [*map(jax.numpy.asarray, values)]


def _run(*tensors: Any, crossing: Crossing) -> list[Any]:
    """The results are copied, since the function may keep one and change it."""
    arrays = as_arrays(tensors)
    return crossing(arrays, arrays[0], copy=True)


def _shapes(*given: Any, crossing: Crossing) -> list[Any]:
    structs = map(struct_of, crossing.infer([*map(meta_of, given)], "jax"))
    return [shaped_like(each.shape, each.dtype, given[0]) for each in structs]


def _batched(tensors: Tensors, axes: Tensors, *, crossing: Crossing) -> tuple[Tensors, Tensors]:
    jnp, program = jax.numpy, crossing.program
    mapped = frozenset(at for at, axis in enumerate(axes) if axis is not None)
    moved = [
        jnp.moveaxis(x, axes[at], 0) if at in mapped else jnp.asarray(x)
        for at, x in enumerate(tensors)
    ]
    whole, moved = vectorised(program, crossing.constants, moved, mapped, jnp) or (
        Looped(program, mapped),
        moved,
    )
    results = _bind(crossing.of(whole, crossing.where), moved)
    return results, [0] * len(results)


def _never_rematerialised(saveable: object, unknown: Any, present: Any, equation: Any) -> Any:
    """`jax.checkpoint` would call it again, and only a PyTorch function is known to be pure."""
    count = len(equation.outvars)
    if not any(unknown):
        return equation, None, [False] * count, [False] * count, []
    operands = zip(equation.invars, present, strict=True)
    residuals = [x for x, is_there in operands if not is_there and not hasattr(x, "val")]
    return None, equation, [True] * count, [True] * count, residuals


def _with_tangents(primals: Tensors, tangents: Tensors, *, crossing: Crossing) -> Any:
    wrt = tuple(
        at
        for at, x in enumerate(tangents)
        if type(x) is not ad.Zero and getattr(x, "dtype", None) != jax.dtypes.float0
    )
    program, point = crossing.program, []
    if isinstance(program, Derivative) and wrt and wrt[0] >= program.count:  # it is linear in those
        linear = map(ad.instantiate_zeros, tangents[program.count :])
        return _bind(crossing, primals), _bind(crossing, [*primals[: program.count], *linear])
    derive: Callable[[Direction], Any]
    if not (wrt and program.callee.has_gradients):
        results = _bind(crossing, primals)
        derive = partial(Saved, program, NoGradient(program.callee), ())
    elif follows(primals):
        recorded = crossing.recorded(wrt)
        found = _bind(recorded, primals)
        results = found if recorded is crossing else found[:-1]
        point = [*primals, *(found[-1:] if recorded.program.has_digest else ())]
        derive = partial(recorded.program.derivative, len(primals), wrt)
    else:
        arrays = as_arrays(primals)
        results, run = crossing.linearise(arrays, wrt, arrays[0], copy=True)
        derive = run.saved
    given = tuple(at for at, x in enumerate(results) if is_inexact(x))
    moved = {}
    if wrt and given:
        pushforward: Any = derive(Direction(True, given))
        pushforward.outputs = [meta_of(results[at]) for at in given]
        pushed = _bind(crossing.of(pushforward), [*point, *(tangents[at] for at in wrt)])
        moved = dict(zip(given, pushed, strict=True))
    return results, [moved[at] if at in moved else _zero(x) for at, x in enumerate(results)]


def _zero(x: Any) -> Any:
    return ad.Zero(shaped_like(x.shape, x.dtype if is_inexact(x) else jax.dtypes.float0, x.aval))


def _transposed(cotangents: Tensors, *operands: Any, crossing: Crossing) -> list[Any]:
    program: Any = crossing.program
    program.refuse_if_undefined()
    unknown = tuple(at for at, x in enumerate(operands) if ad.is_undefined_primal(x))
    seeds = {at: x for at, x in enumerate(cotangents) if type(x) is not ad.Zero}
    if not seeds:
        return [None] * len(operands)
    if isinstance(program, Derivative) and program.direction.is_forward:
        given = tuple(program.direction.given[at] for at in seeds)
        pullback = program.turned(Direction(False, given))
        point, linear = operands[: program.count], operands[program.count :]
        pullback.outputs = [meta_of(getattr(x, "aval", x)) for x in linear]
        found = [None] * len(point) + _bind(crossing.of(pullback), [*point, *seeds.values()])
        return [x if at in unknown else None for at, x in enumerate(found)]

    # The transpose of any other linear map is its gradient, at any point.
    def function(*linear: Any) -> list[Any]:
        given = dict(enumerate(operands)) | dict(zip(unknown, linear, strict=True))
        results = _bind(crossing, [*given.values()])
        return [results[at] for at in seeds]

    zeros = [ad.instantiate_zeros(ad.Zero(operands[at].aval)) for at in unknown]
    gradients = dict(zip(unknown, jax.vjp(function, *zeros)[1]([*seeds.values()]), strict=True))
    return [*map(gradients.get, range(len(operands)))]


def primitive(name: str, run: Any, shapes: Any, lower: Any) -> Any:
    made = load("jax.extend.core").Primitive(f"dlpack_bridge_{name}")
    made.multiple_results = True
    made.def_impl(run)
    made.def_abstract_eval(shapes)
    mlir.register_lowering(made, lower)
    return made


_call = primitive("callback", _run, _shapes, lowering(None))
for _platform, _method in ("cpu", Callback.on_host), ("cuda", Callback.on_device):
    mlir.register_lowering(_call, lowering(_method), _platform)
ad.primitive_jvps[_call] = _with_tangents
ad.primitive_transposes[_call] = _transposed
batching.primitive_batchers[_call] = _batched
partial_eval.partial_eval_jaxpr_custom_rules[_call] = _never_rematerialised

# Binding this gives a result only while JAX is staging, as under jit. No public call tells that.
_probe = primitive(
    "probe",
    lambda: [],
    lambda: [_Shaped((), bool)],
    mlir.lower_fun(lambda: [False], multiple_results=True),
)
