"""A crossing inside a program that XLA has compiled. Loaded once JAX is.

XLA only lends its buffers. The function gets copies of them, unless it has promised neither to
change nor to keep its inputs.
"""

import gc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._loading import load
from dlpack_bridge._model.device import CPU, Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import warn
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._model.streams import UNKNOWN
from dlpack_bridge._native import Tensor
from dlpack_bridge._wrap.callee import Tensors
from dlpack_bridge._wrap.crossing import Crossing
from dlpack_bridge._wrap.jax_callee import struct_of
from dlpack_bridge.devices._base import NO_SYNC
from dlpack_bridge.devices._cuda import CudaBackend
from dlpack_bridge.devices._cuda_driver import LEGACY_STREAM

jax: Any = sys.modules["jax"]
_CUDA = CudaBackend()
_MODULE = "jax.experimental.buffer_callback"  # JAX 0.4.35 lacks it
_buffer_callback = load(_MODULE).buffer_callback if importlib.util.find_spec(_MODULE) else None


class Callback:
    def __init__(self, crossing: Crossing, expected: Sequence[TensorMeta]) -> None:
        self._crossing, self._expected = crossing, expected
        self._is_watched = not crossing.program.callee.may_write
        self._for_inputs = (
            crossing.conversions.plain if self._is_watched else crossing.conversions.private
        )
        self._streams = self._for_inputs.options.consumer or UNKNOWN
        self._as_it_is = _native.requirements_of_convert(Tensor, detach=True)

    def _results(self, lent: Tensors) -> Tensors:
        crossing = self._crossing
        return crossing.program(crossing.constants, crossing.converted(lent, self._for_inputs))

    def _fitted(self, at: int, result: Any, **keywords: Any) -> Tensor:
        """A result as a Tensor of the expected shape and dtype. The keywords are `convert`'s."""
        crossing, expected = self._crossing, self._expected[at]
        try:
            tensor: Tensor = self._as_it_is.convert(result)
            dtype = tensor.dtype
            if crossing.conversions.plain.options.narrow and NARROWER.get(dtype) == expected.dtype:
                keywords["dtype"] = dtype = NARROWER[dtype]
            if keywords:
                tensor = _native.convert(result, Tensor, detach=True, **keywords)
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

    def on_host(self, context: Any, outputs: Tensors, *buffers: Any) -> None:
        self._watched(self._fill, [*map(_native.from_dlpack, buffers)], outputs)

    def _fill(self, lent: Tensors, outputs: Tensors) -> None:
        for at, result in enumerate(self._results(lent)):
            tensor = self._fitted(at, result)
            on_host = tensor if tensor._on_host else _native.from_dlpack(tensor, device=CPU)
            _native.copyto(outputs[at], on_host)

    def on_device(self, context: Any, outputs: Tensors, *buffers: Any) -> None:
        """Its buffers are ready on XLA's stream, and the function works on its framework's."""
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


def through_the_host(crossing: Crossing, expected: Sequence[TensorMeta], tensors: Tensors) -> Any:
    callback = Callback(crossing, expected).as_arrays
    return jax.pure_callback(callback, [*map(struct_of, expected)], *tensors)


def in_place(
    method: Callable[..., None],
    crossing: Crossing,
    expected: Sequence[TensorMeta],
    tensors: Tensors,
) -> Any:
    dtypes = [DType(x.dtype) for x in (*expected, *tensors)]
    if _buffer_callback is None or any(dtype.bits < 8 for dtype in dtypes):  # XLA packs those
        return through_the_host(crossing, expected, tensors)
    callback = partial(method, Callback(crossing, expected))
    return _buffer_callback(callback, [*map(struct_of, expected)])(*tensors)
