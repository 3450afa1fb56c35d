"""JAX's own ways to allocate, copy, cast and move device memory."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.worker import Worker
from dlpack_bridge._loading import load
from dlpack_bridge._model.device import Device
from dlpack_bridge._model.dtype import DType, to_numpy
from dlpack_bridge._model.views import IMMUTABLE, IS_COPY
from dlpack_bridge._native import Tensor

_COPIES_WITHOUT_COMPILING_FROM = (0, 10)


class JaxWorker(Worker):
    def takes(self, tensor: Tensor) -> bool:
        return tensor.device in self.adapter._devices and super().takes(tensor)

    @contextlib.contextmanager
    def scope(self, device: Device, stream: int | None) -> Iterator[None]:
        """Nothing is narrowed in it, and nothing becomes part of a trace that is under way."""
        jax = self.framework
        settings = jax if hasattr(jax, "enable_x64") else load("jax.experimental")  # before 0.8
        with settings.enable_x64(True), jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
            yield

    def copy(self, x: Any, axes: Sequence[int] | None, dtype: DType | None) -> Any:
        if dtype:
            x = x.astype(to_numpy(dtype))
        if axes:
            return x.transpose(axes)
        if dtype:
            return x
        if self.adapter._release < _COPIES_WITHOUT_COMPILING_FROM:
            return self.framework.numpy.array(x, copy=True)
        return self.framework.device_put(x, may_alias=False)

    def upload(self, tensor: Tensor, device: Device) -> Any:
        """JAX reads the array on another thread, which is harmless only if it cannot change."""
        x = self.framework.device_put(_native.to_ndarray(tensor), self.adapter._own_device(device))
        return x if tensor._flags & (IS_COPY | IMMUTABLE) else x.block_until_ready()

    def download(self, x: Any) -> object:
        """JAX keeps the array for `x` alone, which is ours and goes now."""
        array = np.asarray(x)
        return array if array.flags.owndata else array.copy()

    def empty(self, shape: Sequence[int], dtype: DType, device: Device) -> Any:
        own = self.adapter._own_device(device)
        return self.framework.numpy.zeros(shape, to_numpy(dtype), device=own)

    def wait(self, x: Any) -> None:
        x.block_until_ready()
