"""JAX."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import FLOAT8_COMMON, STANDARD, Adapter, dtype_set, kernels_of
from dlpack_bridge._adapters.records import (
    ON_FAILURE,
    Description,
    Detour,
    Guard,
    Operations,
    Relayout,
    Source,
    Target,
)
from dlpack_bridge._adapters.releases import importable, probe, succeeds
from dlpack_bridge._loading import once
from dlpack_bridge._model.device import CPU_TYPE, Device
from dlpack_bridge._model.dtype import DType, from_numpy
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError
from dlpack_bridge._model.views import READ_ONLY, defer, view
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._request import Streams

_NARROWED = dtype_set("int64", "uint64", "float64", "complex128")
_SUB_BYTE = dtype_set("float4_e2m1fn", "int4", "uint4", "int2", "uint2", padded=True)
_FLOAT8 = dtype_set(*FLOAT8_COMMON, "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz")

# These faults show only in compiled code, and a probe would cost the first call a compilation.
_RUNS_PERMUTED_FROM = (0, 5, 1)
_COPIES_PERMUTED_WRONGLY = [((0, 8), (0, 8, 1)), ((0, 10), (0, 11, 2))]  # from, and until


def _plainly_strided(tensor: Tensor) -> Tensor:
    """A release that takes no permuted tensor sees one in unused strides too."""
    return view(tensor, geometry=(tensor.shape, None)) if 1 in tensor.shape else tensor


def _cpu_of(x: Any) -> Device:
    (device,) = x.devices()
    return Device(CPU_TYPE, device.local_hardware_id or 0)


def _export_from_cpu(x: Any) -> Tensor:
    """Some releases call every CPU device the first."""
    return view(_native.ask_producer(x, None, None, None), device=_cpu_of(x))


def _shards(x: Any) -> list[Any]:
    return [shard.data for shard in x.addressable_shards]


def _assembled(like: Any, shards: list[Any]) -> Any:
    """No public call keeps a weak type, or leaves an array uncommitted, without a copy."""
    # Compiled code reads an uncommitted array as row-major, whatever its layout.
    is_permuted = not all(_native.from_dlpack(shard).layout.is_contiguous for shard in shards)
    return type(like)(like.aval, like.sharding, shards, committed=like._committed or is_permuted)


class Jax(Adapter):
    name = "jax"
    packages = ("jax", "jaxlib")
    immutable = True
    dtypes = (*STANDARD, "bfloat16", *_FLOAT8)
    layouts = "dense"
    ranks = (0, 64)
    devices = ("cuda", "rocm")
    _oldest = "0.4.35"

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Array | self.framework.core.Tracer)

    def _as_source(self, cls: type) -> Source:
        operations = Operations(
            self._carries, relayout=self._relayout, describe=self._describe, assemble=_assembled
        )
        source = Source(operations=operations, read_only=True, takes_copy=False)
        if cls.__name__ != "ArrayImpl":
            return source._replace(unwrap=self._exportable)
        # With a GPU the stream must be chosen first, or the export blocks the host.
        on_cpu = self.framework.default_backend() == "cpu"
        has_one = self.framework.local_device_count() == 1
        return source._replace(
            guards=(Guard(None, self._exportable, ON_FAILURE),),
            exports_eagerly=on_cpu,
            # A buffer is much the quicker, but cannot say which CPU device it is on.
            lends_buffer=on_cpu and has_one,
            export=_export_from_cpu if on_cpu and not has_one else None,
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
        elif dtype in self._dlpack_dtypes:
            return x
        else:
            reason = f"jax does not export {dtype}"
        if any(device.platform != "cpu" for device in devices):
            raise DeviceError(f"{reason}; fetch it with jax.device_get(array)")
        if len(devices) == 1 and dtype in _FLOAT8:
            return np.asarray(x)  # a view
        parts = _shards(x) if len(devices) > 1 else []
        return defer(reason, x.shape, dtype, lambda: np.array(x), parts=lambda: parts)

    def _carries(self, x: Any) -> bool:
        if isinstance(x, self.framework.core.Tracer):
            return True
        if x.is_deleted():
            return False
        if not isinstance(x.dtype, np.dtype) or x.weak_type:  # the first is a random key
            return True
        device, *others = x.devices()
        return bool(others or (device.platform == "cpu" and device.id))

    def _describe(self, x: Any) -> Description | None:
        if isinstance(x, self.framework.core.Tracer):
            return Description(x.shape, x.dtype)
        if x.is_deleted() or not isinstance(x.dtype, np.dtype) or len(x.devices()) == 1:
            return None
        return Description(x.shape, x.dtype, parts=_shards(x))

    def _relayout(self, x: Any, change: Relayout) -> Any:
        result = change.make()
        if result.devices() != x.devices():  # we hand all host memory to the first CPU device
            if from_numpy(x.dtype) in self._dlpack_dtypes:
                result = self.framework.numpy.from_dlpack(
                    view(_native.from_dlpack(result), device=_cpu_of(x), remove=READ_ONLY)
                )
            else:
                result = self.framework.device_put(result, x.sharding)
        return _assembled(x, [result])

    def check(self, tensor: Tensor) -> None:
        if not self.framework.config.jax_enable_x64 and tensor.dtype in _NARROWED:
            raise DTypeError(
                f"jax would narrow {tensor.dtype} while x64 is off; call "
                'jax.config.update("jax_enable_x64", True), or cast the tensor to 32 bits'
            )

    def _as_target(self) -> Target:
        lacked = (_SUB_BYTE | _FLOAT8) - self._dlpack_dtypes
        held = frozenset(dtype for dtype in lacked if hasattr(self.framework.numpy, str(dtype)))
        target = (
            super()
            ._as_target()
            ._replace(
                wrap=self._import,
                dtypes=self._dlpack_dtypes,
                detour=Detour(held, self._put, copied=_SUB_BYTE),
                check_support=self._supports,
                adds_bool_bytes=True,
                sharing_hazard="jax may read it after a call has returned, so do not change it "
                "until the results are ready, or pass copy=True",
            )
        )
        if not self._takes_permuted():
            return target._replace(
                layouts="contiguous", wrap=lambda x: self._import(_plainly_strided(x))
            )
        if any(first <= self._release < mended for first, mended in _COPIES_PERMUTED_WRONGLY):
            return target._replace(
                misreads_permuted="this jax scrambles an array that is not row-major when it "
                "copies it, as device_put may; 0.11.2 does not"
            )
        return target

    def _takes_permuted(self) -> bool:
        def reads_a_transpose() -> bool:
            given = probe(shape=(2, 3), strides=(1, 2))
            with self.framework.transfer_guard("allow"):
                return np.array_equal(self._import(given), _native.to_ndarray(given))

        return self._release >= _RUNS_PERMUTED_FROM and succeeds(reads_a_transpose)

    @once
    def _dlpack_dtypes(self) -> frozenset[DType]:
        known = frozenset(dtype for dtype in _FLOAT8 if hasattr(self.framework.numpy, str(dtype)))
        return dtype_set(*STANDARD, "bfloat16") | importable(known, self._import)

    def _supports(self, tensor: Tensor, stream: object) -> None:
        if tensor._on_host:
            return
        if self.framework.default_backend() == "cpu":
            raise DeviceError(f"this JAX has no GPU back end, so it cannot take {tensor.device}")
        if tensor.dtype not in self._dlpack_dtypes:
            raise DTypeError(f'jax takes {tensor.dtype} only from the host; pass device="cpu"')

    @once
    def _import(self) -> Callable[[Tensor], Any]:
        public: Callable[[Tensor], Any] = self.framework.numpy.from_dlpack
        direct = self._direct_import()
        return public if direct is None else lambda x: direct(x) if x._on_host else public(x)

    def _direct_import(self) -> Callable[[Tensor], Any] | None:
        """jaxlib's own importer, if it works as we know it.

        The public call spends most of its time learning, by an exception, that a CPU has no stream.
        """
        try:
            lib = self.framework._src.lib
            to_array = (
                getattr(lib, "_jax", None) or lib.xla_extension
            ).dlpack_managed_tensor_to_buffer
            cpu = self.framework.local_devices(backend="cpu")[0]

            def direct(tensor: Tensor) -> Any:
                return to_array(tensor.__dlpack__(), cpu, None)

            given = probe()
            works = direct(given).unsafe_buffer_pointer() == given.data_ptr
        except (AttributeError, TypeError, RuntimeError):
            return None
        return direct if works else None

    def _put(self, tensor: Tensor, stream: object) -> Any:
        jax = self.framework
        # It shares whole bytes. Packing is asynchronous, and the source may change once we return.
        return jax.device_put(_native.to_ndarray(tensor), jax.devices("cpu")[0]).block_until_ready()

    def _on_devices(self) -> Streams:
        def flatten(x: Any) -> Any:
            return self.framework.numpy.array(x.reshape(-1), copy=True)

        return Streams(kernels=kernels_of(self, flatten))


ADAPTER = Jax()
