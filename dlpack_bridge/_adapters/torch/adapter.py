"""PyTorch. Its C exchange table is fast but checks nothing, so guards make the checks."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import (
    FLOAT8_COMMON,
    STANDARD,
    Adapter,
    check_gpu_is_seen,
    dtype_set,
    kernels_of,
)
from dlpack_bridge._adapters.operations import Operations
from dlpack_bridge._adapters.releases import importable, probe, succeeds
from dlpack_bridge._adapters.source import (
    BEFORE,
    GRADIENT,
    ON_FAILURE,
    Guard,
    Source,
    Storage,
    gradient_guard,
)
from dlpack_bridge._adapters.target import Fallback, Target
from dlpack_bridge._adapters.third_party import own_table
from dlpack_bridge._loading import load, once
from dlpack_bridge._model.device import (
    CPU,
    CUDA,
    CUDA_MANAGED,
    METAL,
    ONEAPI,
    ROCM,
    Device,
    known_device,
)
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError
from dlpack_bridge._model.streams import Streams
from dlpack_bridge._model.views import defer, view
from dlpack_bridge._native import Tensor

# A view of freed storage exports its offset as its address, and no offset is this large.
_LARGEST_OFFSET = 2**38
_GPUS = (CUDA, CUDA_MANAGED, ROCM)
_SUB_BYTE = dtype_set("int1", "int2", "int4", "uint1", "uint2", "uint4", padded=True)
_RECENT = dtype_set(*FLOAT8_COMMON, "float4_e2m1fn_x2")  # torch had these before its DLPack did
_COMPLEX = tuple(dtype_set("complex32", "complex64", "complex128"))
_BYTES = tuple(dtype_set("int8", "uint8"))


def _storage_is_gone(x: Any) -> bool:
    return bool(x.numel()) and not x.untyped_storage().data_ptr()


def _dtype_of(x: Any) -> DType:
    try:
        return DType(x.dtype)
    except TypeError:
        raise DTypeError(f"DLPack has no dtype for {x.dtype}; view it as uint8") from None


def _deferred(
    x: Any, reason: str, make: Callable[[], object], parts: Callable[[], Any] = tuple
) -> Tensor:
    device = CPU if x.is_cpu else Device(*map(int, x.__dlpack_device__()))
    return defer(reason, x.shape, _dtype_of(x), make, device, parts)


def _resolved(x: Any) -> Tensor:
    return _deferred(
        x,
        f"torch has a pending {'negation' if x.is_neg() else 'conjugation'} of it",
        lambda: _import_again(x.resolve_conj().resolve_neg()),
        lambda: [x._neg_view() if x.is_neg() else x.conj()],
    )


def _has_unused_strides(x: Any) -> bool:
    return any(n < 2 and stride != 1 for n, stride in zip(x.shape, x.stride(), strict=True))


def _import_again(x: Any, *, detach: bool = True) -> Tensor:
    """An import from within a remedy. The outer import answers for what the tensor carries."""
    tensor: Tensor = _native.requirements_of_convert("torch", detach=detach).import_source(x)
    return tensor


def _with_own_strides(x: Any) -> Tensor:
    """For the releases that export 1 as the stride of every axis shorter than 2."""
    shape, strides = x.shape, x.stride()
    rewritten = [stride if n > 1 else 1 for n, stride in zip(shape, strides, strict=True)]
    return view(_import_again(x.detach().as_strided(shape, rewritten)), geometry=(shape, strides))


class Torch(Adapter):
    name = "torch"
    dtypes = (*STANDARD, "bfloat16", "complex32", *FLOAT8_COMMON, "float4_e2m1fn_x2")
    layouts = "non_negative"
    alignment = 1
    ranks = (0, 64)
    devices = ("cuda", "rocm", "oneapi", "metal", "maia", "ext_dev")
    capsule = "versioned"
    takes = "capsule"
    _oldest = "2.5"

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Tensor)

    @once
    def _tracing(self) -> Any:
        self.framework  # noqa: B018 - the modules need it loaded
        load("dlpack_bridge._adapters.torch.storage").describe_to_extension()
        return load("dlpack_bridge._adapters.torch.tracing")

    @once
    def _operations(self) -> Any:
        self.framework  # noqa: B018
        return load("dlpack_bridge._adapters.torch.operations")

    def _as_source(self, cls: Any) -> Source:
        torch, base = self.framework, self.framework.Tensor
        if issubclass(cls, getattr(torch.utils.dlpack, "ReadOnlyTensorWrapper", ())):
            return self._as_read_only_source(cls)
        hook, no_hook = cls.__torch_function__, torch._C._disabled_torch_function_impl
        is_hooked = cls is not base and hook is not no_hook
        intercepts = (
            is_hooked and getattr(hook, "__func__", None) is not base.__torch_function__.__func__
        )
        exports_itself = cls.__dlpack__ is not base.__dlpack__
        may_only_wrap = exports_itself or cls.__torch_dispatch__ is not base.__torch_dispatch__
        plainly = self._past_the_hook if is_hooked else lambda question: question

        exported = {getattr(torch, str(dtype)) for dtype in self._dlpack_dtypes}
        guards = [
            gradient_guard(
                plainly(base.requires_grad), base.detach, is_recording=torch.is_grad_enabled
            ),
            Guard(
                self._why_no_memory, self._zeros_or_refusal, BEFORE if may_only_wrap else ON_FAILURE
            ),
        ]
        if not exports_itself:  # a subclass's own export need not come from its storage
            is_freed = plainly(_storage_is_gone)
            guards.append(Guard(is_freed, self._zeros_or_refusal, below_address=_LARGEST_OFFSET))
        guards += [
            Guard(plainly(base.is_neg), _resolved),
            Guard(plainly(base.is_conj), _resolved, dtypes=_COMPLEX),
            Guard(plainly(lambda x: x.dtype not in exported), self._as_bytes, dtypes=_BYTES),
        ]
        if not (exports_itself or self._keeps_strides):
            has_unused_strides = self._tracing.untraced(plainly(_has_unused_strides))
            guards.append(Guard(has_unused_strides, _with_own_strides))
        is_plain = not (intercepts or may_only_wrap)
        table = own_table(base) if is_plain else None
        if is_plain and not table:
            guards.insert(0, self._beside_a_transform)
        export = self._tracing.untraced(torch.utils.dlpack.to_dlpack)  # some releases make a view
        storage = Storage(
            plainly(base.untyped_storage), torch._C.StorageBase.data_ptr, exports_itself
        )
        return Source(
            tuple(guard._replace(remedy=self._tracing.untraced(guard.remedy)) for guard in guards),
            tracing=self._tracing.TRACING,
            operations=self._operations.OPERATIONS,
            will_write=torch._C._increment_version,
            table=table,
            export=export if is_plain and not table else None,
            storage=storage,
            exports_eagerly=not exports_itself,
            takes_version=exports_itself or self._has_versions,
            takes_copy=False,
            usual_device="cpu",
            is_usual=plainly(base.is_cpu),
            device_as_target=plainly(attrgetter("device")),
        )

    @once
    def _beside_a_transform(self) -> Guard:
        """Some releases export a view, which a transform that is under way would wrap."""
        own = self._tracing

        def remedy(x: Any, *, detach: bool = False) -> Tensor:
            with own.outside_transforms():
                return _import_again(x.detach() if detach else x, detach=detach)

        detached = partial(remedy, detach=True)
        return Guard(own.is_beside_transform, remedy, ON_FAILURE, state=GRADIENT, detach=detached)

    def _as_read_only_source(self, cls: type) -> Source:
        """This wrapper allows no operation. Its own table spares copy-on-write memory the copy."""
        base, plainly = self.framework.Tensor, self._past_the_hook
        source, unwrapped = self._as_source(base), plainly(lambda x: x.as_subclass(base))
        gradient, *guards = (g._replace(test=plainly(g.test)) for g in source.guards)
        return source._replace(
            guards=(
                gradient_guard(
                    gradient.test, plainly(base.detach), is_recording=self.framework.is_grad_enabled
                ),
                *(guard._replace(remedy=unwrapped) for guard in guards),
            ),
            operations=Operations(
                relayout=lambda x, change: source.operations.relayout(unwrapped(x), change)
            ),
            read_only=True,
            is_usual=plainly(base.is_cpu),
            device_as_target=plainly(attrgetter("device")),
            table=getattr(cls, "__dlpack_c_exchange_api__", None),
            storage=Storage(plainly(base.untyped_storage)),  # asking its address would copy it
        )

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

    def _past_the_hook(self, question: Any) -> Callable[[Any], Any]:
        """A subclass's `__torch_function__` would make each question take microseconds."""
        ask = question if callable(question) else question.__get__
        unhooked = self.framework._C.DisableTorchFunctionSubclass

        def plainly(x: Any) -> Any:
            with unhooked():
                return ask(x)

        return plainly

    def _as_bytes(self, x: Any) -> Tensor:
        """torch exports int4 and its kin as int8 or uint8, and its newest dtypes not at all."""
        if not (dtype := _dtype_of(x)).padded and dtype not in _RECENT:
            raise DTypeError(f"torch cannot export {x.dtype}; view it as uint8")
        return view(_import_again(x.view(self.framework.uint8)), dtype=dtype)

    def _zeros_or_refusal(self, x: Any) -> object:
        """The remedy for a tensor with no memory. Only a lazy tensor of zeros can be imported."""
        if x._is_zerotensor() and not x.is_meta and type(x) is self.framework.Tensor:
            reason, zeros = "torch has not written out its zeros", self.framework.zeros
            return _deferred(x, reason, lambda: zeros(x.shape, dtype=x.dtype, device=x.device))
        fault = self._why_no_memory(x)
        raise BridgeError(f"this torch tensor has no strided memory to share: {fault}")

    def _why_no_memory(self, x: Any) -> str | None:
        torch = self.framework
        if x.is_nested:
            return "it is nested; pass tensor.to_padded_tensor(value) or its components"
        if x.layout != torch.strided:
            return f"its layout is {x.layout}; pass tensor.to_dense()"
        if x.is_quantized:
            return "it is quantized; pass tensor.dequantize() or tensor.int_repr()"
        if x.is_meta:
            return "it is a meta tensor, which has no data"
        if torch._C._functorch.is_functorch_wrapped_tensor(x) or torch._is_functional_tensor(x):
            return "it is inside a transform such as vmap, grad or functionalize"
        if torch._C._functorch.is_legacy_batchedtensor(x):
            return "it is batched by is_grads_batched or vectorize=True; use torch.func instead"
        if isinstance(x, torch._subclasses.FakeTensor):
            return "it is a fake tensor, which has no data"
        if type(x).__dlpack__ is not torch.Tensor.__dlpack__:
            return None
        if self._tracing.only_wraps(x):
            return f"{type(x).__name__} only wraps other tensors; pass the one that has the data"
        if x._is_zerotensor() or _storage_is_gone(x):
            return "its storage was freed or never allocated"
        return None

    def _as_target(self) -> Target:
        torch, target = self.framework, super()._as_target()
        as_bytes = {
            d for d in (_SUB_BYTE | _RECENT) - self._dlpack_dtypes if hasattr(torch, str(d))
        }
        return target._replace(
            legacy=not self._has_versions,
            wrap=torch.from_dlpack,
            table=own_table(torch.Tensor),
            dtypes=self._dlpack_dtypes,
            alignments={"complex128": 16},  # its kernels crash on less
            fallback=Fallback(frozenset(as_bytes), self._wrap_bytes),
            check_support=self._supports,
            empty=self._operations.empty,
        )

    def _target_on(self, device: object) -> tuple[Target, Device | None]:
        """PyTorch itself moves data to the devices that we have no driver for."""
        target, where = self._target[0], known_device(device)
        is_own = isinstance(device, self.framework.device) or (
            isinstance(device, str) and device == "meta"
        )
        if not (where.type in (METAL, ONEAPI, ROCM) if where else is_own):
            return super()._target_on(device)
        target = target.wrapping(lambda wrap, x: self._operations.moved(wrap(x), where or device))
        if where and where.type == METAL:
            target = target._replace(dtypes=target.dtypes - dtype_set("float64", "complex128"))
        return target._replace(moves_itself=bool(where), copies=not where), where or CPU

    def _supports(self, tensor: Tensor, stream: object) -> None:
        if tensor.device.type in _GPUS:
            check_gpu_is_seen(tensor.device, "PyTorch", self._gpu_count)

    @once
    def _gpu_count(self) -> int:
        count: int = self.framework.cuda.device_count()
        if count:
            self.framework.cuda.init()
        return count

    def _wrap_bytes(self, tensor: Tensor, stream: object) -> Any:
        as_bytes = self._target[1].deliver(view(tensor, dtype=DType("uint8")))
        return as_bytes.view(getattr(self.framework, str(tensor.dtype)))

    def current_stream(self, device: Device) -> int | None:
        if device.type not in _GPUS or device.id >= self._gpu_count:
            return None
        handle: int = self.framework._C._cuda_getCurrentRawStream(device.id)
        return handle or (0 if device.type == ROCM else 1)  # DLPack's numbers for the default

    def _on_stream(self, stream: int, device: Device) -> Any:
        cuda = self.framework.cuda
        if stream == 1:
            return cuda.stream(cuda.default_stream(device.id))
        return cuda.stream(cuda.ExternalStream(stream, device.id))

    def _on_devices(self) -> Streams:
        def flatten(x: Any) -> Any:
            return x.clone(memory_format=self.framework.contiguous_format).view(-1)

        return Streams(self.current_stream, kernels=kernels_of(self, flatten, self._on_stream))


ADAPTER = Torch()
