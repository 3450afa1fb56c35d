"""PyTorch. Its C exchange table is fast but checks nothing, so guards make the checks."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import FLOAT8_COMMON, GPUS, STANDARD, Adapter, dtype_set
from dlpack_bridge._adapters.guards import Gradient, Guard, as_function
from dlpack_bridge._adapters.operations import Operations, Unstrided
from dlpack_bridge._adapters.releases import importable, probe, succeeds
from dlpack_bridge._adapters.source import Source, Storage
from dlpack_bridge._adapters.target import Fallback, Target
from dlpack_bridge._adapters.third_party import own_table
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.unstrided import refusal
from dlpack_bridge._adapters.worker import Worker
from dlpack_bridge._loading import load, once
from dlpack_bridge._model.device import CPU, CUDA, CUDA_MANAGED, METAL, ROCM, Device, known_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError
from dlpack_bridge._model.views import defer, unexported, view
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._base import Producer

_SUB_BYTE = dtype_set("int1", "int2", "int4", "uint1", "uint2", "uint4", padded=True)
_RECENT = dtype_set(*FLOAT8_COMMON, "float4_e2m1fn_x2")  # not in PyTorch 2.5's DLPack
_COMPLEX = tuple(dtype_set("complex32", "complex64", "complex128"))
_BYTES = tuple(dtype_set("int8", "uint8"))
_NO_STORAGE = "its storage was freed or never allocated"


class _FreedStorageGuard(Guard):
    """A view of freed storage exports its offset as its address, and no offset is this large."""

    _below_address = 2**38


def _storage_is_gone(x: Any) -> bool:
    if not (x.is_cpu or x.is_cuda):  # other back ends may keep the values elsewhere
        return False
    return bool(x.numel()) and not x.untyped_storage().data_ptr()


def _dtype_of(x: Any) -> DType:
    try:
        return DType(x.dtype)
    except TypeError:
        raise DTypeError(f"DLPack has no dtype for {x.dtype}; view it as uint8") from None


def _deferred(
    x: Any, reason: str, make: Callable[[], object], parts: Callable[[], Any] = tuple
) -> Tensor:
    return defer(reason, x.shape, _dtype_of(x), make, ADAPTER._devices.device_of(x), parts)


def _resolved(x: Any) -> Tensor:
    return _deferred(
        x,
        f"torch has a pending {'negation' if x.is_neg() else 'conjugation'} of it",
        lambda: _import_again(x.resolve_conj().resolve_neg()),
        lambda: [Private.neg_view(x) if x.is_neg() else x.conj()],
    )


def _has_unused_strides(x: Any) -> bool:
    return any(n < 2 and stride != 1 for n, stride in zip(x.shape, x.stride(), strict=True))


def _import_again(x: Any) -> Tensor:
    """An import from within a remedy. The outer import refuses a gradient or a trace."""
    tensor: Tensor = _native.requirements_of_convert("torch", detach=True).import_source(x)
    return tensor


def _with_own_strides(x: Any) -> Tensor:
    """PyTorch 2.5 exports 1 as the stride of every axis shorter than 2. 2.13 does not."""
    shape, strides = x.shape, x.stride()
    rewritten = [stride if n > 1 else 1 for n, stride in zip(shape, strides, strict=True)]
    return view(_import_again(x.detach().as_strided(shape, rewritten)), geometry=(shape, strides))


class PyTorch(Adapter):
    name = "torch"
    dtypes = (*STANDARD, "bfloat16", "complex32", *FLOAT8_COMMON, "float4_e2m1fn_x2")
    layouts = "non_negative"
    alignment = 1
    ranks = (0, 64)
    devices = ("cuda", "rocm", "oneapi", "metal", "maia", "ext_dev")
    capsule = "versioned"
    takes = "capsule"
    _oldest = "2.5"
    _alignments = (("complex128", 16),)  # its kernels crash on less

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Tensor)

    @once
    def _tracing(self) -> Any:
        self.framework  # noqa: B018 - the modules need it loaded
        return load("dlpack_bridge._adapters.torch.tracing")

    @once
    def _is_read_in_c(self) -> bool:
        self.framework  # noqa: B018
        is_known = load("dlpack_bridge._adapters.torch.storage").describe_to_extension()
        reader = load("dlpack_bridge._adapters.torch.reader")
        return bool(is_known and reader.start(self._dlpack_dtypes))

    def _from_c(self, name: str, question: Any) -> Any:
        """The same question, which C answers by itself where it can."""
        return _native.torch_question(name, question) if self._is_read_in_c else question

    @once
    def _operations(self) -> Any:
        self.framework  # noqa: B018
        return load("dlpack_bridge._adapters.torch.operations")

    @once
    def _devices(self) -> Any:
        self.framework  # noqa: B018
        return load("dlpack_bridge._adapters.torch.devices")

    def gradient(self, cls: Any) -> Gradient:
        base, plainly = self.framework.Tensor, self._asking(cls)
        detach = plainly(base.detach) if self._is_read_only(cls) else base.detach
        if not own_table(base):
            detach = self._beside_any_transform(detach)
        return Gradient(
            self._from_c("requires_grad", plainly(base.requires_grad)),
            self._tracing.untraced(detach),
            is_recording=self.framework.is_grad_enabled,
            cure="tensor.detach()",
        )

    def guards(self, cls: Any) -> list[Guard]:
        base, plainly, tracing = self.framework.Tensor, self._asking(cls), self._tracing
        if self._is_read_only(cls):
            unwrapped = self._unwrapped
            return [replace(g, test=plainly(g.test), remedy=unwrapped) for g in self.guards(base)]
        guards = []
        if self._is_plain(cls) and not own_table(base):
            import_beside = self._beside_any_transform(_import_again)
            guards.append(Guard(tracing.is_beside_transform, import_beside, when="failure"))
        when: Any = "before" if self._may_only_wrap(cls) else "failure"
        guards.append(Guard(self._why_no_memory, self._zeros_or_refusal, when=when))
        if not self._exports_itself(cls):  # such an export need not come from its storage
            guards.append(_FreedStorageGuard(plainly(_storage_is_gone), self._zeros_or_refusal))
        exported = {getattr(self.framework, str(dtype)) for dtype in self._dlpack_dtypes}

        def of_export(question: Callable[[Any], bool]) -> Any:
            asked = plainly(question)
            return self._from_c("is_misexported", asked) if self._is_plain(cls) else asked

        guards += [
            Guard(self._from_c("is_neg", plainly(base.is_neg)), _resolved),
            Guard(self._from_c("is_conj", plainly(base.is_conj)), _resolved, dtypes=_COMPLEX),
            Guard(of_export(lambda x: x.dtype not in exported), self._as_bytes, dtypes=_BYTES),
        ]
        if not (self._exports_itself(cls) or self._keeps_strides):
            guards.append(
                Guard(of_export(tracing.untraced(_has_unused_strides)), _with_own_strides)
            )
        is_elsewhere = plainly(self._devices.is_on_other_device)
        if self._devices.MISEXPORTS_MPS:
            guards.append(Guard(plainly(base.is_mps), self._on_other_device))
        guards.append(Guard(is_elsewhere, self._on_other_device, when="failure"))
        return [replace(guard, remedy=tracing.untraced(guard.remedy)) for guard in guards]

    def _as_source(self, cls: Any) -> Source:
        torch, base, plainly = self.framework, self.framework.Tensor, self._asking(cls)
        exports_itself, operations = self._exports_itself(cls), self._operations.OPERATIONS
        from_c, tracing = self._from_c, self._tracing
        owner = from_c("storage", plainly(base.untyped_storage))
        source = Source(
            tracing=tracing.tracing_state(from_c("is_jit_tracing", tracing.is_jit_tracing)),
            operations=operations,
            will_write=from_c("increment_version", tracing.increment_version),
            storage=Storage(owner, torch.UntypedStorage.data_ptr, exports_itself),
            exports_eagerly=not exports_itself,
            takes_version=exports_itself or self._has_versions,
            usual_device="cpu",
            is_usual=from_c("is_cpu", plainly(base.is_cpu)),
            device_as_target=plainly(attrgetter("device")),
        )
        if self._is_read_only(cls):
            if not Private.is_copy_on_write:
                Private.is_copy_on_write()  # raises, as sharing could move such memory unnoticed
            return source._replace(
                operations=Operations(
                    relayout=lambda x, change: operations.relayout(self._unwrapped(x), change)
                ),
                read_only=True,
                # Its own table leaves copy-on-write memory where it is. Asking the storage for its
                # address would copy that memory.
                table=getattr(cls, "__dlpack_c_exchange_api__", None),
                storage=Storage(owner),
            )
        if not self._is_plain(cls):
            return source
        source = source._replace(
            is_read_in_c=self._is_read_in_c,
            is_plain_type=cls is base,
            operations=operations._replace(has_state=from_c("has_state", operations.has_state)),
        )
        if table := own_table(base):
            return source._replace(table=table)
        # PyTorch 2.5 has no table, and its export makes a view, which a trace would record.
        return source._replace(export=tracing.untraced(torch.utils.dlpack.to_dlpack))

    def _is_read_only(self, cls: type) -> bool:
        """Whether it is the wrapper for read-only exports, which allows no operation at all."""
        return issubclass(cls, getattr(self.framework.utils.dlpack, "ReadOnlyTensorWrapper", ()))

    def _unwrapped(self, x: Any) -> Any:
        with self._tracing.unhooked():
            return x.as_subclass(self.framework.Tensor)

    def _exports_itself(self, cls: Any) -> bool:
        return cls.__dlpack__ is not self.framework.Tensor.__dlpack__

    def _may_only_wrap(self, cls: Any) -> bool:
        has_dispatch = cls.__torch_dispatch__ is not self.framework.Tensor.__torch_dispatch__
        return has_dispatch or self._exports_itself(cls)

    def _is_hooked(self, cls: Any) -> bool:
        """Whether its operations call `__torch_function__`. A parameter's has that turned off."""
        turned_off = self.framework.nn.Parameter.__torch_function__
        return cls is not self.framework.Tensor and cls.__torch_function__ is not turned_off

    def _is_plain(self, cls: Any) -> bool:
        """Whether it overrides nothing that could change its export."""
        hook = getattr(cls.__torch_function__, "__func__", None)
        is_inherited = hook is self.framework.Tensor.__torch_function__.__func__
        return (is_inherited or not self._is_hooked(cls)) and not self._may_only_wrap(cls)

    def _asking(self, cls: type) -> Callable[[Any], Any]:
        """Adapts a question to `cls`, whose `__torch_function__` would cost it microseconds."""
        unhooked = self._tracing.unhooked

        def past_the_hook(question: Any) -> Callable[[Any], Any]:
            ask = as_function(question)

            def plainly(x: Any) -> Any:
                with unhooked():
                    return ask(x)

            return plainly

        return past_the_hook if self._is_hooked(cls) else lambda question: question

    def _beside_any_transform(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """PyTorch 2.5 exports a view, which a transform that is under way would wrap."""

        def call(x: Any) -> Any:
            if not self._tracing.is_beside_transform(x):
                return function(x)
            with Private.outside_transforms():
                return function(x)

        return call

    def _import(self, tensor: Tensor, *, legacy: bool = True) -> Any:
        return self.framework.from_dlpack(_native.capsule_of(tensor, legacy))

    @once
    def _has_versions(self) -> bool:
        return succeeds(lambda: self._import(probe(), legacy=False))

    @once
    def _keeps_strides(self) -> bool:
        given, export = probe(shape=(2, 1), strides=(1, 2)), self.framework.utils.dlpack.to_dlpack
        return succeeds(lambda: _native.from_dlpack(export(self._import(given))).strides == (1, 2))

    @once
    def _dlpack_dtypes(self) -> frozenset[DType]:
        return (frozenset(map(DType, self.dtypes)) - _RECENT) | importable(_RECENT, self._import)

    def _as_bytes(self, x: Any) -> Tensor:
        """PyTorch exports int4 and its kin as int8 or uint8, and 2.5 exports no float8."""
        if not (dtype := _dtype_of(x)).padded and dtype not in _RECENT:
            raise DTypeError(f"torch cannot export {x.dtype}; view it as uint8")
        return view(_import_again(x.view(self.framework.uint8)), dtype=dtype)

    def _zeros_or_refusal(self, x: Any) -> object:
        """The remedy for a tensor with no memory. Only a lazy tensor of zeros can be imported."""
        fault = self._why_no_memory(x)
        if isinstance(fault, Unstrided):
            raise refusal(x, fault)
        if fault == _NO_STORAGE and type(x) is self.framework.Tensor and Private.is_zero_tensor(x):
            reason, zeros = "torch has not written out its zeros", self.framework.zeros
            return _deferred(x, reason, lambda: zeros(x.shape, dtype=x.dtype, device=x.device))
        raise BridgeError(f"this torch tensor has no strided memory to share: {fault}")

    def _why_no_memory(self, x: Any) -> str | Unstrided | None:
        tracing = self._tracing
        found: Unstrided | None = self._operations.OPERATIONS.unstrided(x)
        if found:
            return found
        if x.is_meta:
            return "it is a meta tensor, which has no data"
        if any(test and test(x) for test in (Private.is_transformed, Private.is_functional)):
            return "it is inside a transform such as vmap, grad or functionalize"
        if Private.is_legacy_batched and Private.is_legacy_batched(x):
            return "it is batched by is_grads_batched or vectorize=True; use torch.func instead"
        if self._may_only_wrap(type(x)) and isinstance(x, Private.FakeTensor):
            return "it is a fake tensor, which has no data"
        if self._exports_itself(type(x)):
            return None
        if tracing.only_wraps(x):
            return f"{type(x).__name__} only wraps other tensors; pass the one that has the data"
        if self._devices.is_on_other_device(x):
            return None
        return _NO_STORAGE if tracing.hides_storage(x) or _storage_is_gone(x) else None

    def _as_target(self, target: Target) -> Target:
        torch = self.framework
        as_bytes = {
            d for d in (_SUB_BYTE | _RECENT) - self._dlpack_dtypes if hasattr(torch, str(d))
        }
        return target._replace(
            legacy=not self._has_versions,
            wrap=torch.from_dlpack,
            table=own_table(torch.Tensor),
            dtypes=self._dlpack_dtypes,
            fallback=Fallback(frozenset(as_bytes), self._wrap_bytes),
            allocator=self._operations.allocator,
            bare_allocator=self._operations.bare_allocator,
            frozen_type=torch.Tensor,
        )

    def _target_on(self, device: object) -> tuple[Target, Device | None]:
        target, where = self._target[0], known_device(device)
        if where is None and isinstance(device, self.framework.device):  # DLPack has no such device
            target = target.wrapping(lambda wrap, x: self._devices.moved(wrap(x), device))
            return target._replace(copies=True), CPU
        if where and where.type == METAL:
            return target._replace(dtypes=target.dtypes - dtype_set("float64", "complex128")), where
        return super()._target_on(device)

    def _check_support(self, tensor: Tensor, stream: object) -> None:
        super()._check_support(tensor, stream)
        kind = CUDA if tensor.device.type == CUDA_MANAGED else tensor.device.type
        if not (tensor._on_host or self._devices.has_back_end(kind)):
            raise DeviceError(f"this torch cannot put a tensor on {tensor.device}")

    @once
    def _is_for_rocm(self) -> bool:
        return bool(self.framework.version.hip)

    def _device_named(self, name: str) -> object:
        if known_device(name) is None:
            with contextlib.suppress(RuntimeError):
                return self.framework.device(name)
        return super()._device_named(name)

    def _current_device(self, device_type: int) -> Callable[[], int]:
        return self._devices.current_device(device_type)  # type: ignore[no-any-return]

    @once
    def _worker(self) -> Worker:
        return self._devices.TorchWorker(self)  # type: ignore[no-any-return]

    @once
    def _gpus_seen(self) -> int:
        count: int = self.framework.cuda.device_count()
        if count:
            self.framework.cuda.init()
        return count

    def _wrap_bytes(self, tensor: Tensor, stream: object) -> Any:
        as_bytes = self._target[1].deliver(view(tensor, dtype=DType("uint8")))
        return as_bytes.view(getattr(self.framework, str(tensor.dtype)))

    def current_stream(self, device: Device) -> int | None:
        if device.type not in GPUS or device.id >= self._gpus_seen:
            return None
        if raw_stream := Private.current_raw_stream:
            handle: int = raw_stream(device.id)
        else:
            handle = self.framework.cuda.current_stream(device.id).cuda_stream
        return handle or (0 if device.type == ROCM else 1)  # DLPack's numbers for the default

    def _stream_keeper(self, device: Device) -> object:
        """The streams of its pool are never destroyed. An external one has its handle as its id."""
        handle = self.current_stream(device)
        if handle not in self._pooled_streams:
            if self.framework.cuda.current_stream(device.id).stream_id == handle:
                return None
            self._pooled_streams.add(handle)
        return True

    @once
    def _pooled_streams(self) -> set[int | None]:
        return set()

    def _on_other_device(self, x: Any) -> Tensor:
        """PyTorch 2.13 exports a tensor of another back end, but cannot say where it is."""
        devices = self._devices
        if (tensor := devices.exported(x)) is not None:
            return _native.with_context(tensor, Producer(x.detach(), self._streams_record))
        reason = f"torch does not export tensors that are on {x.device}"
        device, plain = devices.device_of(x), x.detach()
        return unexported(reason, x.shape, _dtype_of(x), device, partial(devices.moved, plain))


ADAPTER = PyTorch()
