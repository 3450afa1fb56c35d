"""JAX."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import FLOAT8_COMMON, STANDARD, Adapter, dtype_set, kernels_of
from dlpack_bridge._adapters.records import ON_FAILURE, Detour, Guard, Source, Target
from dlpack_bridge._model.dtype import from_numpy
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError
from dlpack_bridge._model.views import defer
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._request import Streams

_NARROWED = dtype_set("int64", "uint64", "float64", "complex128")
_SUB_BYTE = dtype_set("float4_e2m1fn", "int4", "uint4", "int2", "uint2", padded=True)


class Jax(Adapter):
    name = "jax"
    packages = ("jax", "jaxlib")
    immutable = True
    dtypes = (
        *STANDARD,
        "bfloat16",
        *FLOAT8_COMMON,
        *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"),
    )
    layouts = "dense"
    ranks = (0, 64)
    devices = ("cuda", "rocm")

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Array | self.framework.core.Tracer)

    def _as_source(self, cls: type) -> Source:
        source = Source(read_only=True, takes_copy=False)
        if cls.__name__ != "ArrayImpl":
            return source._replace(unwrap=self._exportable)
        # With a GPU the stream must be chosen first, or the export blocks the host.
        on_cpu = self.framework.default_backend() == "cpu"
        return source._replace(
            guards=(Guard(None, self._exportable, ON_FAILURE),),
            exports_eagerly=on_cpu,
            # A buffer is much the quicker, but cannot say which CPU device it is on.
            lends_buffer=on_cpu and self.framework.local_device_count() == 1,
        )

    def _exportable(self, x: Any) -> object:
        if isinstance(x, self.framework.core.Tracer):
            raise BridgeError(
                "a traced JAX value has no data; convert it outside jit, grad or vmap"
            )
        if not isinstance(x.dtype, np.dtype):
            raise DTypeError(f"DLPack has no dtype for {x.dtype}; pass jax.random.key_data(key)")
        if x.is_deleted():
            raise BridgeError("this JAX array was deleted or donated")
        dtype, devices = from_numpy(x.dtype), x.devices()
        if len(devices) > 1:
            reason = f"the array is spread over {len(devices)} devices"
        elif dtype.bits < 8 and "int" in str(dtype):
            reason = f"jax does not export {dtype}"
        else:
            return x
        if any(device.platform != "cpu" for device in devices):
            raise DeviceError(f"{reason}; fetch it with jax.device_get(array)")
        return defer(reason, x.shape, dtype, lambda: np.array(x))

    def check(self, tensor: Tensor) -> None:
        if not self.framework.config.jax_enable_x64 and tensor.dtype in _NARROWED:
            raise DTypeError(
                f"jax would narrow {tensor.dtype} while x64 is off; call "
                'jax.config.update("jax_enable_x64", True), or cast the tensor to 32 bits'
            )

    def _as_target(self) -> Target:
        detour = Detour(_SUB_BYTE, self._put, copies=True)
        target = super()._as_target()
        return target._replace(wrap=self._importer(), detour=detour, check_support=self._supports)

    def _supports(self, tensor: Tensor, stream: object) -> None:
        if tensor._on_host:
            return
        if self.framework.default_backend() == "cpu":
            raise DeviceError(f"this JAX has no GPU back end, so it cannot take {tensor.device}")
        if tensor.dtype in _SUB_BYTE:
            raise DTypeError(f'jax takes {tensor.dtype} only from the host; pass device="cpu"')

    def _importer(self) -> Callable[[Tensor], Any]:
        public: Callable[[Tensor], Any] = self.framework.numpy.from_dlpack
        direct = self._direct_import()
        return public if direct is None else lambda x: direct(x) if x._on_host else public(x)

    def _direct_import(self) -> Callable[[Tensor], Any] | None:
        """jaxlib's own importer, if it works as we know it.

        The public call spends most of its time learning, by an exception, that a CPU has no stream.
        """
        try:
            to_array = self.framework._src.lib._jax.dlpack_managed_tensor_to_buffer
            cpu = self.framework.local_devices(backend="cpu")[0]

            def direct(tensor: Tensor) -> Any:
                return to_array(tensor.__dlpack__(), cpu, None)

            probe = _native.from_dlpack(b"ok", copy=True)
            works = direct(probe).unsafe_buffer_pointer() == probe.data_ptr
        except (AttributeError, TypeError, RuntimeError):
            return None
        return direct if works else None

    def _put(self, tensor: Tensor, stream: object) -> Any:
        jax = self.framework
        # The transfer is asynchronous, and the source may change once we return.
        return jax.device_put(_native.to_ndarray(tensor), jax.devices("cpu")[0]).block_until_ready()

    def _on_devices(self) -> Streams:
        def flatten(x: Any) -> Any:
            return self.framework.numpy.array(x.reshape(-1), copy=True)

        return Streams(kernels=kernels_of(self, flatten))


ADAPTER = Jax()
