"""A declared kernel for a caller in JAX: a primitive that XLA runs as a custom call.

Loaded once JAX is. _native/kernels/xla.c has the handler, and the format of the attribute.
"""

import functools
import hashlib
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.jax import Private
from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._convert.declared import Kernel, Parameter
from dlpack_bridge._loading import load
from dlpack_bridge._model.dtype import to_numpy
from dlpack_bridge._model.errors import DeviceError, DTypeError, LayoutError, ReadOnlyError
from dlpack_bridge._wrap import jax_caller
from dlpack_bridge._wrap.callee import Tensors
from dlpack_bridge._wrap.jax_vjp import with_vjp
from dlpack_bridge._wrap.kernels.call import Call
from dlpack_bridge._wrap.kernels.wrapped import Args, Results, Shortcut, WrappedKernel, is_reference
from dlpack_bridge.devices._cuda_driver import address_if_installed

jax: Any = sys.modules["jax"]
jnp = jax.numpy
batching, mlir = (load(f"jax.interpreters.{name}") for name in ("batching", "mlir"))
ffi = getattr(jax, "ffi", None) or load("jax.extend.ffi")
_NOWHERE, _OPERAND, _RESULT, _LITERAL = range(4)
_DEVICES = {"cpu": "cpu", "cuda": "cuda:0"}
Metas = tuple[TensorMeta | None, ...]


@functools.cache
def _register_target(target: str) -> None:
    ffi.register_ffi_target(target, _native.xla_handler(), platform="cpu")
    if address := address_if_installed("cuCtxGetDevice"):
        ffi.register_ffi_target(target, _native.xla_handler(address), platform="CUDA")
    if stable := Private.stable_targets:  # `jax.export` refuses any other
        stable.add(target)


@functools.cache
def _registered(kernel: Kernel) -> tuple[str, list[int]]:
    """Its target, and the id of each overload. They depend only on its names and signatures."""
    target, ids = f"dlpack_bridge.{kernel.__module__}.{kernel.__name__}", []
    for index, overload in enumerate(kernel.overloads):
        for attempt in itertools.count():  # one process may load two modules of one name
            digest = hashlib.sha256(f"{target}({overload}) {attempt}".encode()).digest()
            if kernel.register_for_xla(index, id_ := int.from_bytes(digest[:8], signed=True)):
                break
        ids.append(id_)
    _register_target(target)
    return target, ids


def _is_symbol(x: object) -> bool:
    """In JAX 0.4.35, loading that module needs a package that JAX does not install."""
    return bool((export := sys.modules.get("jax.export")) and export.is_symbolic_dim(x))


class Side:
    def __init__(self, wrapped: WrappedKernel) -> None:
        self._wrapped = wrapped
        _registered(wrapped.function)

    @staticmethod
    def is_traced(scalar: object) -> bool:
        return jax_caller.is_followed(scalar) or _is_symbol(scalar)

    def follows(self, values: Tensors) -> bool:
        return any(map(is_reference, values)) or jax_caller.follows(values)

    def call(self, given: Args) -> Results:
        wrapped, args = self._wrapped, [jnp.asarray(x) if _is_symbol(x) else x for x in given]
        written = [at for at in wrapped.written if args[at] is not None]
        for at in written:
            if not is_reference(args[at]):
                wrapped.refuse(
                    at,
                    ReadOnlyError(
                        "it is changed in place, which a JAX array cannot be; pass a "
                        "jax.new_ref(...), or have the kernel write a result"
                    ),
                )
        places = [
            at
            for at, x in enumerate(args)
            if (x is not None if at in wrapped.tensor_places else self.is_traced(x))
        ]
        call = Call(wrapped, args, places)
        tensors = [args[at][...] if is_reference(args[at]) else args[at] for at in places]
        if jax_caller.records_gradient(tensors):
            bind = functools.partial(_bind, call)
            found = with_vjp(call, bind, jax_caller.varying_alike(tensors))
        else:
            found = _bind(call, tensors)
            if _needs_no_compiler(wrapped):
                shortcut = Shortcut((jax_caller.is_staging,), wrapped.run)
                wrapped.shortcuts.setdefault(type(tensors[0]), shortcut)
        # The new values come last. Beside results they are state, which has no gradient.
        for at, x in zip(written, found[len(found) - len(written) :], strict=True):
            args[at][...] = jax.lax.stop_gradient(x) if wrapped.result_positions else x
        return call.results(found)


side_of = Side


def _written(call: Call) -> list[int]:
    """The operands whose new values follow the results."""
    return [index for index, at in enumerate(call.places) if at in call.wrapped.written]


def _bind(call: Call, tensors: Tensors) -> list[Any]:
    # A transform may hand on a Python number as it is.
    wrapped, tensors = call.wrapped, [x if hasattr(x, "shape") else jnp.asarray(x) for x in tensors]
    results = tuple(wrapped.described(wrapped.examples(call.arguments(tensors))))
    call.present(results)
    operands = [
        x if at in wrapped.tensor_places else _widened(x)
        for at, x in zip(call.places, tensors, strict=True)
    ]
    return _kernel.bind(*operands, call=call, results=results)  # type: ignore[no-any-return]


def _widened(number: Any) -> Any:
    """The handler reads bools, and numbers of 32 or 64 bits."""
    if number.dtype.itemsize >= 4 or number.dtype == bool:
        return number
    return number.astype(np.float32 if jnp.issubdtype(number.dtype, jnp.floating) else np.int32)


@functools.cache
def _has_one_cpu() -> bool:
    return [device.platform for device in jax.devices()] == ["cpu"]


def _needs_no_compiler(wrapped: WrappedKernel) -> bool:
    """Whether a call outside `jit` can be made at once, as for NumPy."""
    return _has_one_cpu() and not wrapped.written


def _run(*operands: Any, call: Call, results: Metas) -> Sequence[Any]:
    arrays = jax_caller.as_arrays(operands)
    if _needs_no_compiler(call.wrapped):
        return call.present(call.wrapped.run_for(call.arguments(arrays), results))
    with jax.disable_jit(False):
        return _compiled(call, results, *arrays)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(call: Call, results: Metas, *operands: Any) -> Any:
    return _kernel.bind(*operands, call=call, results=results)


def _choose(call: Call, avals: Tensors, results: Metas, device: str | None) -> int:
    wrapped, values = call.wrapped, []
    for at, x in zip(call.places, avals, strict=True):
        if at in wrapped.tensor_places:
            values.append(TensorMeta(x.shape, x.dtype, device))
        elif x.shape:
            wrapped.refuse(at, LayoutError(f"found a tensor of shape {x.shape}, needed a number"))
        else:
            values.append(np.zeros((), x.dtype).item())
    metas = [each and each._replace(device=device) for each in results]
    return wrapped.choose(call.arguments(values), metas)


def _shapes(*avals: Any, call: Call, results: Metas) -> list[Any]:
    _choose(call, avals, results, None)
    metas = [(each.shape, to_numpy(each.dtype)) for each in results if each]
    for _, dtype in metas:
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise DTypeError(f"{call.wrapped.label}() has a result of {dtype}; set jax_enable_x64")
    metas += [(avals[index].shape, avals[index].dtype) for index in _written(call)]
    return [jax_caller.shaped_like(shape, dtype, avals[0]) for shape, dtype in metas]


def _batched(operands: Tensors, axes: Tensors, *, call: Call, results: Metas) -> Any:
    mapped = [index for index, axis in enumerate(axes) if axis is not None]
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    moved = [*map(jnp.asarray, moved)]
    if call.wrapped.takes_batch(call.arguments(moved), {call.places[at] for at in mapped}, results):
        found = _bind(call, moved)
    else:

        def one(row: Tensors) -> Any:
            element = dict(enumerate(moved)) | dict(zip(mapped, row, strict=True))
            return _kernel.bind(*element.values(), call=call, results=results)

        found = jax.lax.map(one, [moved[index] for index in mapped])
    return found, [0] * len(found)


def _minor_to_major(parameter: Parameter, aval: Any) -> tuple[int, ...] | None:
    order = parameter.dim_order(aval.ndim)
    return order and order[::-1]


def _words(call: Call, index: int, results: Metas) -> list[int]:
    """All of the attribute after the overload's id."""
    wrapped, kernel = call.wrapped, call.wrapped.function
    outputs = [at for at, each in zip(wrapped.result_positions, results, strict=True) if each]
    outputs += [wrapped.positions[call.places[operand]] for operand in _written(call)]
    sources = {wrapped.positions[at]: (_OPERAND, n) for n, at in enumerate(call.places)}
    sources |= {at: (_RESULT, n) for n, at in enumerate(outputs)}
    start, texts = 8 * (1 + 2 * len(kernel.parameters)), b""
    for at, x in zip(wrapped.positions, call.args, strict=True):
        if x is not None:
            word = kernel.encode(index, at, x)
            if isinstance(x, str):
                word, texts = (start + len(texts)) << 32 | word, texts + x.encode()
            sources[at] = _LITERAL, word
    words = [n for at in range(len(kernel.parameters)) for n in sources.get(at, (_NOWHERE, 0))]
    return [*words, *np.frombuffer(texts + bytes(-len(texts) % 8), np.int64).tolist()]


def _lower(platform: str | None, context: Any, *operands: Any, call: Call, results: Metas) -> Any:
    wrapped = call.wrapped
    if platform is None:
        raise DeviceError(f"under JAX, {wrapped.label}() runs only on a CPU or with CUDA")
    index = _choose(call, context.avals_in, results, _DEVICES[platform])
    for at in call.places:
        if platform != "cpu" and at not in wrapped.tensor_places:
            wrapped.refuse(
                at,
                DeviceError(
                    "a number that JAX traces is on the device, and the kernel needs it on the "
                    "host; make it static, or have the kernel take a tensor"
                ),
            )
    parameters, written = wrapped.function.overloads[index].parameters, _written(call)
    given = [parameters[wrapped.positions[at]] for at in call.places]
    made = [parameters[at] for at, x in zip(wrapped.result_positions, results, strict=True) if x]
    target, ids = _registered(wrapped.function)
    rule = ffi.ffi_lowering(
        target,
        operand_layouts=[*map(_minor_to_major, given, context.avals_in)],
        result_layouts=[
            *map(_minor_to_major, [*made, *(given[n] for n in written)], context.avals_out)
        ],
        operand_output_aliases={operand: n for n, operand in enumerate(written, len(made))},
    )
    words = np.array([ids[index], *_words(call, index, results)], np.int64)
    return rule(context, *operands, call=words)


_kernel = jax_caller.primitive("kernel", _run, _shapes, functools.partial(_lower, None))
for _platform in _DEVICES:
    mlir.register_lowering(_kernel, functools.partial(_lower, _platform), _platform)
batching.primitive_batchers[_kernel] = _batched
