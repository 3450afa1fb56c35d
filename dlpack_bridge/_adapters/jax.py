"""JAX."""

import contextlib
import enum
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters import jax_sparse
from dlpack_bridge._adapters.base import FLOAT8_COMMON, STANDARD, Adapter, dtype_set
from dlpack_bridge._adapters.guards import Guard
from dlpack_bridge._adapters.jax_worker import JaxWorker
from dlpack_bridge._adapters.operations import Operations, Relayout, TensorMeta
from dlpack_bridge._adapters.releases import importable, probe, succeeds
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.target import Fallback, Target
from dlpack_bridge._adapters.worker import Worker
from dlpack_bridge._loading import once
from dlpack_bridge._model import rounding
from dlpack_bridge._model.device import (
    CPU,
    CPU_TYPE,
    CUDA,
    EXT_DEV,
    ROCM,
    Device,
    known_device,
    parse_device,
)
from dlpack_bridge._model.dtype import DType, from_numpy, to_numpy
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.private_names import Name, PrivateNames
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._model.views import READ_ONLY, defer, unexported, view
from dlpack_bridge._native import Tensor

_SUB_BYTE = dtype_set("float4_e2m1fn", "int4", "uint4", "int2", "uint2", padded=True)
_FLOAT8 = dtype_set(*FLOAT8_COMMON, "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz")
_EXPORTS_FLOAT8_FROM = (0, 10)

# These faults show only in compiled code, and a probe would cost the first call a compilation.
_RUNS_PERMUTED_FROM = (0, 5, 1)
_COPIES_PERMUTED_WRONGLY = [((0, 8), (0, 8, 1)), ((0, 10), (0, 11, 2))]  # from, and until


class Private(PrivateNames):
    """Each of these only saves time, or for the last an argument of `jax.export`."""

    framework, releases = "jax", "0.4.35 to 0.12"

    from_capsule = Name("jax._src.lib:_jax.dlpack_managed_tensor_to_buffer")
    old_from_capsule = Name("jax._src.lib:xla_extension.dlpack_managed_tensor_to_buffer")  # 0.4.35
    skip_checks = "_skip_checks"  # a keyword of the array's constructor
    jit_info = "_jit_info"  # an attribute of a jitted function
    host_callbacks = "host_callbacks"  # a list in the context of a module that is being lowered
    buffer_sorter = "_buffer_callback_lowering.<locals>.wrapped_callback"  # one of its items
    stable_targets = Name("jax._src.export._export:_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE")


def _plainly_strided(tensor: Tensor) -> Tensor:
    """JAX to 0.5.0, and 0.6.1 to 0.7.2, need row-major strides even on axes of extent 1."""
    return view(tensor, geometry=(tensor.shape, None)) if 1 in tensor.shape else tensor


def _cpu_of(x: Any) -> Device:
    (device,) = x.devices()
    return Device(CPU_TYPE, device.local_hardware_id or 0)


def _export_from_cpu(x: Any) -> Tensor:
    """The export of JAX 0.12 says device 0, whichever CPU device the array is on. 0.10 is right."""
    return view(_native.ask_producer(x, None, None, None), device=_cpu_of(x))


def _import_lazily(x: Any) -> Tensor:
    return _native.requirements_of_convert(Tensor).import_source(x)


def _shards(x: Any) -> list[Any]:
    return [shard.data for shard in x.addressable_shards]


def _is_on_host(x: Any) -> bool:
    return all(device.platform == "cpu" for device in x.devices())


def _is_exported_from(devices: Any) -> bool:
    """Whether an array on these devices has one piece of memory that DLPack describes."""
    device, *others = devices
    return not others and device.platform in ("cpu", "gpu")


def _assembled(like: Any, shards: list[Any]) -> Any:
    """An array of these shards, with the sharding, weak type and commitment of `like`."""
    # Compiled code reads an uncommitted array as row-major, whatever its layout.
    is_permuted = not all(_import_lazily(shard)._is_row_major for shard in shards)
    return _constructed(like, shards, committed=like.committed or is_permuted)


def _constructed(like: Any, shards: list[Any], *, committed: bool) -> Any:
    """No public call keeps a weak type, or leaves an array uncommitted, without a copy."""
    try:
        return type(like)(like.aval, like.sharding, shards, committed=committed)
    except TypeError:  # the constructor is private, and may change
        make = ADAPTER.framework.make_array_from_single_device_arrays
        return make(like.shape, like.sharding, shards)


def _uncommitted(wrap: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """Like a result of `jnp.asarray`, it can then be combined with arrays on any device.

    A permuted array stays committed, as compiled code would otherwise read it as row-major.
    """
    x = wrap(tensor)
    if tensor.ndim > 1 and not tensor._is_row_major:
        return x
    try:
        return type(x)(
            x.aval, x.sharding, [x], False, **{Private.skip_checks: True}
        )  # not committed
    except TypeError:
        return _constructed(x, [x], committed=False)


class _Placement(enum.Enum):
    UNCOMMITTED = "on the first CPU device, and free to leave it"


_UNCOMMITTED = _Placement.UNCOMMITTED


class Jax(Adapter):
    name = "jax"
    packages = ("jax", "jaxlib")
    immutable = True
    dtypes = (*STANDARD, "bfloat16", *_FLOAT8)
    layouts = "dense"
    ranks = (0, 64)
    devices = ("cuda", "rocm", "tpu")
    _oldest = "0.4.35"
    _unclean_bools = "copy"
    _drops_early = True
    _orders_imports = True

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Array | self.framework.core.Tracer)

    def guards(self, cls: type) -> list[Guard]:
        if cls.__name__ != "ArrayImpl":  # any other type is unwrapped by the same method
            return []
        return [Guard(lambda x: True, self._exportable, when="failure")]

    @once
    def _operations(self) -> Operations:
        return Operations(
            has_state=lambda x: self._is_tracer(x) or not x.is_deleted(),
            is_plain=self._is_plain,
            copy=lambda x: x.copy(),
            is_misread=self._is_misread,
            detach=self.framework.lax.stop_gradient,
            device_of=self._device_of,
            move=self._move,
            cast=lambda x, dtype: x.astype(to_numpy(dtype)),
            nudged=self._nudged,
            values=self._values,
            extremes=lambda x: self.framework.numpy.stack([x.min(), x.max()]),
            where=self.framework.numpy.where,
            relayout=self._relayout,
            describe=self._describe,
            assemble=_assembled,
        )

    def _unstrided_operations(self, cls: type) -> Operations | None:
        return jax_sparse.operations_for(cls, self._operations)

    def _as_source(self, cls: type) -> Source:
        source = Source(
            operations=self._operations,
            device_as_target=self._device_as_target,
            forgets_device=True,
        )
        if cls.__name__ != "ArrayImpl":
            return source._replace(unwrap=self._exportable)
        if self.framework.default_backend() != "cpu":
            return source  # the stream must be chosen before the export, or that blocks the host
        if self.framework.local_device_count() > 1:
            return source._replace(export=_export_from_cpu, exports_eagerly=True)
        return source._replace(
            export=memoryview,  # much the quickest, but it cannot say which CPU device it is on
            exports_eagerly=True,
            usual_device=_UNCOMMITTED,
            is_usual=lambda x: not x.committed,
        )

    def _exportable(self, x: Any) -> object:
        if self._is_tracer(x):
            raise BridgeError(
                "a traced JAX value has no data; convert it outside jit, grad or vmap, "
                "or call the other framework through wrap"
            )
        if not isinstance(x.dtype, np.dtype):
            raise DTypeError(f"DLPack has no dtype for {x.dtype}; pass jax.random.key_data(key)")
        if x.is_deleted():
            raise BridgeError("this JAX array was deleted or donated")
        dtype, devices = from_numpy(x.dtype), x.devices()
        if len(devices) > 1:
            reason = f"the array is spread over {len(devices)} devices"
        elif not _is_exported_from(devices):
            reason = f"jax does not export arrays that are on {next(iter(devices))}"
        elif dtype in self._dlpack_dtypes:
            return x
        else:
            reason = f"jax does not export {dtype}"
        parts = _shards(x) if len(devices) > 1 else []
        if not _is_on_host(x):
            first = min(devices, key=attrgetter("id"))
            where, fetch = known_device(first) or Device(EXT_DEV, 0), partial(self._fetched, x)
            return unexported(reason, x.shape, dtype, where, fetch, lambda: parts)
        if len(devices) == 1 and dtype in _FLOAT8:
            return np.asarray(x)  # a view
        return defer(reason, x.shape, dtype, lambda: np.array(x), parts=lambda: parts)

    def _fetched(self, x: Any, device: Device) -> object:
        return np.array(x) if device == CPU else self._move(x, device).copy()

    def _is_tracer(self, x: Any) -> bool:
        return isinstance(x, self.framework.core.Tracer)

    def _is_plain(self, x: Any) -> bool:
        if self._is_tracer(x) or not isinstance(x.dtype, np.dtype):  # the second is a random key
            return False
        return not x.weak_type and _is_exported_from(x.devices())

    def _device_of(self, x: Any) -> object:
        return None if self._is_tracer(x) else x.sharding

    def _device_as_target(self, x: Any) -> object:
        """None for a sharded array, as the sharding may not fit the shape of a result."""
        if self._is_tracer(x) or len(devices := x.sharding.device_set) > 1:
            return None
        (device,) = devices
        return _UNCOMMITTED if not x.committed and device is self._devices.get(CPU) else device

    def _nudged(self, x: Any, source: DType, target: DType) -> Any:
        jax, through = self.framework, DType("float32")
        x = jax.lax.convert_element_type(x, x.dtype)  # arithmetic would widen a weak type
        # JAX 0.4.35 casts to float8 by way of float16, and 0.10 does not.
        if self._release < (0, 10) and target in _FLOAT8:
            through = DType("float16")
            if x.dtype.kind in "iu":  # float32 holds every integer that a float8 does
                x, source = x.astype("float32"), DType("float32")
        return rounding.nudged(x, source, target, jax.numpy.where, jax.lax.stop_gradient, through)

    def _values(self, x: Any) -> object:
        if self._is_tracer(x):  # it has values under grad, but not under jit
            # JAX 0.4.35 keeps them in the abstract value.
            find = getattr(x, "to_concrete_value", lambda: getattr(x.aval, "val", None))
            x = find()
        is_spread = isinstance(x, self.framework.Array) and len(x.devices()) > 1
        return np.asarray(x) if is_spread and _is_on_host(x) else x

    def _describe(self, x: Any) -> TensorMeta | None:
        if self._is_tracer(x):
            return TensorMeta(x.shape, x.dtype)
        if x.is_deleted() or not isinstance(x.dtype, np.dtype) or _is_exported_from(x.devices()):
            return None
        has_layouts = all(_is_exported_from([device]) for device in x.devices())
        return TensorMeta(x.shape, x.dtype, parts=_shards(x) if has_layouts else ())

    def _relayout(self, x: Any, change: Relayout) -> Any:
        result = change.by_engine()
        if result.devices() != x.devices():  # it was made on the default CPU device
            if from_numpy(x.dtype) in self._dlpack_dtypes:
                result = self._import(
                    view(_native.from_dlpack(result), device=_cpu_of(x), remove=READ_ONLY)
                )
            else:
                result = self.framework.device_put(result, x.sharding)
        return _assembled(x, [result])

    def check(self, tensor: Tensor) -> None:
        if CPU not in self._devices and tensor._on_host:
            raise DeviceError('JAX_PLATFORMS leaves out the CPU; name a device, such as "cuda"')
        if self._would_narrow(tensor.dtype):
            raise DTypeError(
                f"jax would narrow {tensor.dtype} while x64 is off; call "
                'jax.config.update("jax_enable_x64", True), or let convert cast it: narrow=True'
            )

    def _would_narrow(self, dtype: DType) -> bool:
        return dtype in NARROWER and not self.framework.config.jax_enable_x64

    def _target_on(self, device: object) -> tuple[Target, Device | None]:
        target, jax = self._target[0], self.framework
        if device is None:
            return target.wrapping(self._on_default_device), None
        if device is _UNCOMMITTED:
            return target.wrapping(_uncommitted), CPU
        where = known_device(device)
        if where is None and isinstance(device, jax.Device | jax.sharding.Sharding):
            target = target.wrapping(lambda wrap, x: self._move(wrap(x), device))
            return target._replace(copies=True), CPU
        if where and where.type == CPU_TYPE and where.id:
            self._own_device(where)
            return target.wrapping(lambda wrap, x: wrap(view(x, device=where))), where
        return super()._target_on(device)

    def _on_default_device(self, wrap: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        if not tensor._on_host:
            return wrap(tensor)
        default = self.framework.config.jax_default_device
        if getattr(default, "platform", None) == "cpu":
            tensor = view(tensor, device=parse_device(default))
        return _uncommitted(wrap, tensor)

    @once
    def _devices(self) -> dict[Any, Any]:
        """JAX's devices, by their DLPack device. Of two that have the same one, the first."""
        jax = self.framework
        devices = jax.local_devices()
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave out the CPU
            devices = [*jax.local_devices(backend="cpu"), *devices]
        return {known_device(own): own for own in reversed(devices)}

    def _own_device(self, device: object) -> Any:
        if isinstance(device, Device) and device not in self._devices:
            raise DeviceError(f"this JAX has no device {device}")
        return self._devices[device] if isinstance(device, Device) else device

    def _move(self, x: Any, device: object) -> Any:
        try:
            return self.framework.device_put(x, self._own_device(device))
        except ValueError as error:
            raise DeviceError(f"jax cannot put this array on {device}: {error}") from error

    def _as_target(self, target: Target) -> Target:
        lacked = (_SUB_BYTE | _FLOAT8) - self._dlpack_dtypes
        held = frozenset(dtype for dtype in lacked if hasattr(self.framework.numpy, str(dtype)))
        target = target._replace(
            wrap=self._import,
            dtypes=self._dlpack_dtypes,
            fallback=Fallback(held, self._put, copied=_SUB_BYTE, host_only=held),
            withholds=self._would_narrow,
            donates=True,
        )
        if not self._takes_permuted:
            return target._replace(
                layouts="contiguous", wrap=lambda x: self._import(_plainly_strided(x))
            )
        if self._scrambles_permuted:
            return target._replace(
                why_row_major="this jax scrambles an array that is not row-major when it copies "
                "it, as device_put may; 0.11.2 does not"
            )
        return target

    def _target_for(self, target: Target, options: Options, order: object) -> Target:
        """JAX gets a permuted array only if it is right for one, and the caller asks for one."""
        is_asked_for = order not in (None, "dense") or options.insists_on_sharing
        if target.layouts == "contiguous" or (is_asked_for and not target.why_row_major):
            return target
        why = target.why_row_major or "code that is written for jax assumes row-major"
        return target._replace(layouts="contiguous", why_row_major=why)

    def _is_misread(self, x: Any) -> bool:
        """A release that gets permuted imports wrong gets its own permuted arrays wrong too."""
        if (self._takes_permuted and not self._scrambles_permuted) or not self._is_plain(x):
            return False
        try:
            return x.ndim > 1 and not _import_lazily(x)._is_row_major
        except BufferError:
            return False

    @once
    def _scrambles_permuted(self) -> bool:
        return any(first <= self._release < fixed for first, fixed in _COPIES_PERMUTED_WRONGLY)

    @once
    def _takes_permuted(self) -> bool:
        def reads_a_transpose() -> bool:
            given = probe(shape=(2, 3), strides=(1, 2))
            with self.framework.transfer_guard("allow"):
                return np.array_equal(self._import(given), _native.to_ndarray(given))

        return self._release >= _RUNS_PERMUTED_FROM and succeeds(reads_a_transpose)

    @once
    def _dlpack_dtypes(self) -> frozenset[DType]:
        known = frozenset(dtype for dtype in _FLOAT8 if hasattr(self.framework.numpy, str(dtype)))
        if CPU in self._devices:
            known = importable(known, self._import)
        elif self._release < _EXPORTS_FLOAT8_FROM:  # there is no host memory to probe with
            known = frozenset()
        return dtype_set(*STANDARD, "bfloat16") | known

    @once
    def _gpus_seen(self) -> int:
        return 0 if self.framework.default_backend() == "cpu" else sys.maxsize

    @once
    def _import(self) -> Callable[[Tensor], Any]:
        public: Callable[[Tensor], Any] = self.framework.numpy.from_dlpack
        return self._direct_import() or public

    def _direct_import(self) -> Callable[[Tensor], Any] | None:
        """jaxlib's own importer, if it works as we know it.

        The public call spends most of its time learning, by an exception, that a CPU has no stream,
        and looking for a cast that we have ruled out.
        """
        to_array = Private.from_capsule or Private.old_from_capsule
        try:
            devices = self._devices

            def direct(tensor: Tensor) -> Any:
                device = tensor.__dlpack_device__()
                if tensor._on_host:
                    return to_array(tensor.__dlpack__(), devices[device], None)
                if device[0] != CUDA or (gpu := devices.get(device)) is None:
                    return self.framework.numpy.from_dlpack(tensor)
                stream = gpu.get_stream_for_external_ready_events()
                return to_array(tensor.__dlpack__(stream=stream), gpu, stream)

            given = probe()
            works = direct(given).unsafe_buffer_pointer() == given.data_ptr
        except (BridgeError, AttributeError, KeyError, TypeError, RuntimeError):
            return None
        return direct if works else None

    def _put(self, tensor: Tensor, stream: object) -> Any:
        cpu = self._devices.get(tensor.device, self._devices[CPU])
        # JAX packs sub-byte values asynchronously, and the source may change once we return.
        return self.framework.device_put(_native.to_ndarray(tensor), cpu).block_until_ready()

    @once
    def _worker(self) -> Worker:
        return JaxWorker(self)

    @once
    def _is_for_rocm(self) -> bool:
        return any(device and device.type == ROCM for device in self._devices)

    def _current_device(self, device_type: int) -> Callable[[], int]:
        """Its default device, or else the first of that type that this process has."""
        known = [device for device in self._devices if device and device.type == device_type]
        config, first = self.framework.config, int(known[-1].id) if known else 0

        def current() -> int:
            default = config.jax_default_device and known_device(config.jax_default_device)
            return default.id if default and default.type == device_type else first

        return current


ADAPTER = Jax()
