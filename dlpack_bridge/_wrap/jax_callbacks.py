"""A crossing inside a program that XLA has compiled. Loaded once JAX is.

XLA only lends its buffers. The function gets copies of them, unless it has promised neither to
change nor to keep its inputs.
"""

import atexit
import functools
import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.jax import Private
from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._loading import load
from dlpack_bridge._model.device import CPU, Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import warn
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._model.streams import UNKNOWN
from dlpack_bridge._native import Tensor
from dlpack_bridge._wrap.callee import Tensors, meta_of
from dlpack_bridge._wrap.crossing import Crossing
from dlpack_bridge._wrap.jax_callee import struct_of
from dlpack_bridge.devices._base import NO_SYNC
from dlpack_bridge.devices._cuda import CudaBackend
from dlpack_bridge.devices._cuda_driver import LEGACY_STREAM

jax: Any = sys.modules["jax"]
mlir = load("jax.interpreters.mlir")
_CUDA = CudaBackend()
_MODULE = "jax.experimental.buffer_callback"  # JAX 0.4.35 lacks it
_buffer_callback = load(_MODULE).buffer_callback if importlib.util.find_spec(_MODULE) else None


@functools.cache
def _wait_at_exit() -> None:
    """A callback that runs while Python shuts down would abort the process."""
    process = os.getpid()

    @atexit.register
    def wait() -> None:
        if os.getpid() != process:  # a forked child has none of XLA's threads
            return
        # Each device runs its callbacks in order, and `jax.effects_barrier` waits for none of them.
        last = jax.jit(lambda x: jax.pure_callback(np.array, x, x))
        for device in jax.local_devices():
            with jax.transfer_guard("allow"):
                last(jax.device_put(np.float32(0), device)).block_until_ready()


class Callback:
    def __init__(self, crossing: Crossing, count: int, expected: Sequence[TensorMeta]) -> None:
        _wait_at_exit()
        self._crossing, self._expected = crossing, expected
        self._start = count  # of the inputs, whose buffers come first
        self._run = crossing.program.bound(crossing.constants)
        self._is_watched = crossing.conversions.plain.options.assume_no_writes
        self._for_inputs = (
            crossing.conversions.plain if self._is_watched else crossing.conversions.private
        )
        self._streams = self._for_inputs.options.consumer or UNKNOWN
        self._as_it_is = _native.requirements_of_convert(Tensor, detach=True)

    def _results(self, lent: Tensors) -> Tensors:
        return self._run(self._crossing.converted(lent, self._for_inputs))

    def _fitted(self, at: int, result: Any, **keywords: Any) -> Tensor:
        """A result as a Tensor of the expected shape and dtype. The keywords are `convert`'s."""
        crossing, expected = self._crossing, self._expected[at]
        try:
            dtype = self._as_it_is.convert(result).dtype
            if crossing.conversions.plain.options.narrow and NARROWER.get(dtype) == expected.dtype:
                keywords["dtype"] = dtype = NARROWER[dtype]
            tensor: Tensor = _native.convert(result, Tensor, detach=True, **keywords)
        except Exception as error:
            crossing.locate(error, at, is_result=True)
            raise
        if tensor.shape != expected.shape or dtype is not expected.dtype:
            crossing.check(at, TensorMeta(tensor.shape, dtype), expected)
        return tensor

    def _watched(self, finish: Any, lent: Tensors, *rest: Any) -> Any:
        """Runs `finish`, and warns if the first run under `assume_no_writes` kept an input."""
        if not self._is_watched:
            return finish(lent, *rest)
        self._is_watched = False
        holders = [*map(sys.getrefcount, lent)]
        answer = finish(lent, *rest)
        if [*map(sys.getrefcount, lent)] != holders:
            gc.collect()
        if [*map(sys.getrefcount, lent)] != holders:
            self._for_inputs = self._crossing.conversions.private
            warn(
                f"{self._crossing.program.callee.label}() kept an input although "
                "assume_no_writes=True promises that it does not. JAX only lent that memory, so "
                "do not use it; later calls get copies"
            )
        return answer

    def on_host(self, context: Any, *buffers: Any) -> None:
        """XLA's buffers are those of the inputs, and then those of the results."""
        start = self._start
        if self._is_watched:
            lent = [*map(_native.from_dlpack, buffers[:start])]
            self._watched(lambda lent: self.on_host(context, *lent, *buffers[start:]), lent)
            return
        for at, result in enumerate(self._results(buffers[:start])):
            output = buffers[start + at].__array__()  # which is quicker than its capsule
            try:
                _native.copyto(output, self._as_it_is.convert(result))
            except Exception:  # it must be narrowed or moved, or else the error must name it
                _native.copyto(output, self._fitted(at, result, device=CPU))

    def on_device(self, context: Any, *given: Any) -> None:
        """Its buffers are ready on XLA's stream, and the function works on its framework's."""
        buffers, outputs = [*given[: self._start]], [*given[self._start :]]
        device = Device(*outputs[0].__dlpack_device__())
        own = self._streams.current(device) or LEGACY_STREAM
        with _CUDA.ordered_as(device, context.stream or LEGACY_STREAM, by=own):
            lent, outputs = ([self._lent(x, own) for x in group] for group in (buffers, outputs))
            self._watched(self._fill_on_device, lent, outputs, own)

    def _lent(self, buffer: Any, stream: int) -> Tensor:
        """Imports XLA's buffer as if the callee's framework owned it, which then makes any copy."""
        tensor = _native.from_dlpack(buffer, stream=NO_SYNC)
        return _CUDA.adopt(tensor, stream, self._streams)

    def _fill_on_device(self, lent: Tensors, outputs: Tensors, stream: int) -> None:
        for at, result in enumerate(self._results(lent)):
            tensor = self._fitted(at, result, device=outputs[at].device, order="C", stream=stream)
            _CUDA.fill(outputs[at], tensor, stream)

    def as_arrays(self, *arrays: Any) -> list[Any]:
        return self._watched(self._arrays, [*map(_native.from_dlpack, arrays)])  # type: ignore[no-any-return]

    def _arrays(self, lent: Tensors) -> list[Any]:
        """Copies, since JAX reads them later, and they may be views of what it lent."""
        return [
            _native.to_ndarray(self._fitted(at, result, device=CPU, copy=True, order="C"))
            for at, result in enumerate(self._results(lent))
        ]


def lowering(method: Callable[..., None] | None) -> Callable[..., Any]:
    """A rule that calls this method of `Callback` on XLA's own buffers, or else on arrays."""

    def rule(context: Any, *operands: Any, crossing: Crossing) -> Any:
        crossing.program.refuse_if_undefined()
        expected = [*map(meta_of, context.avals_out)]
        callback, structs = Callback(crossing, len(operands), expected), [*map(struct_of, expected)]
        # XLA packs the narrower dtypes.
        is_packed = any(DType(x.dtype).bits < 8 for x in (*expected, *context.avals_in))
        if method is None or _buffer_callback is None or is_packed:
            staged = functools.partial(jax.pure_callback, callback.as_arrays, structs)
            return mlir.lower_fun(staged, multiple_results=True)(context, *operands)
        flat = MethodType(method, callback)
        staged = _buffer_callback(lambda run, outputs, *given: flat(run, *given, *outputs), structs)
        results = mlir.lower_fun(staged, multiple_results=True)(context, *operands)
        # JAX's own layer only sorts the buffers into trees, which takes as long as a small call.
        registered = getattr(context.module_context, Private.host_callbacks, None)
        if registered and getattr(registered[-1], "__qualname__", "") == Private.buffer_sorter:
            registered[-1] = flat
        return results

    return rule
