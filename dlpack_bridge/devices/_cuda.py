"""CUDA and managed memory."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from dlpack_bridge import _native
from dlpack_bridge._model.device import CPU, CUDA, Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DeviceError, LayoutError, StreamError
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.layout import Layout, in_words
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.streams import UNKNOWN, Kernels, Streams
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import IS_COPY, READ_ONLY, span_of, view
from dlpack_bridge._native import Pending, StreamPolicy, Tensor
from dlpack_bridge.devices._base import NO_SYNC, STAGED, Backend, Ordering, check_numbered_stream
from dlpack_bridge.devices._cuda_driver import LEGACY_STREAM, PER_THREAD_STREAM, driver, has_driver
from dlpack_bridge.devices._cuda_gpu import gpu_for, gpu_if_any

_SAME_SIZE_INTEGERS = {8: "uint8", 16: "int16", 32: "int32"}


def pending_of(tensor: Tensor) -> Pending:
    """The record of the work that may still write to the tensor."""
    context = tensor._context
    return context if isinstance(context, Pending) else _pending(tensor, None, UNKNOWN)


def _pending(tensor: Tensor, stream: object, owner: Streams) -> Pending:
    gpu = gpu_if_any(tensor.device.id) if tensor.size else None
    return Pending(gpu, owner, stream if isinstance(stream, int) else None)


def ready_on(tensor: Tensor, stream: object, owner: Streams = UNKNOWN) -> Tensor:
    """Note that the tensor is ready on `stream`; None or -1 if nobody knows where."""
    return _native.with_context(tensor, _pending(tensor, stream, owner))


def finished(tensor: Tensor, owner: Streams = UNKNOWN) -> Tensor:
    """Note that no work on the tensor is pending."""
    return _native.with_context(tensor, Pending(None, owner, None))


def _current_of(framework: Streams | None) -> Callable[[Device], int | None] | None:
    return None if framework is None or framework.current is UNKNOWN.current else framework.current


class CudaBackend(Backend):
    def check_stream(self, stream: object, device: Device) -> None:
        check_numbered_stream(stream, device, reserved=(0,))
        # A handle is an address that the driver would follow, and none lies in the first page.
        if isinstance(stream, int) and PER_THREAD_STREAM < stream < 4096 and has_driver():
            raise StreamError(f"stream {stream} is not valid on {device}: it is no stream's handle")

    def stream_policy(
        self,
        device: Device,
        options: Options,
        exporter: Streams = UNKNOWN,
        owner: Streams = UNKNOWN,
        *,
        may_be_kept: bool = False,
    ) -> StreamPolicy:
        """Which stream waits for which in this call.

        `exporter` is the framework whose `__dlpack__` is called, and `owner` that of the caller's
        object, which may wrap it. `may_be_kept` says that the consumer gets the `Tensor` itself.
        """
        consumer, given = options.consumer, self.stream_given(device, options)
        # Who waits if nobody names a stream. For most frameworks that is the host, since their
        # own streams do not wait for the legacy one.
        if consumer is UNKNOWN:  # DLPack promises that a bare capsule is ready on the legacy stream
            unnamed = _native.UNNAMED_IS_LEGACY
        elif consumer and consumer.orders_imports:
            unnamed = _native.UNNAMED_IS_LEFT
        else:
            unnamed = _native.UNNAMED_IS_HOST
        return StreamPolicy(
            gpu=gpu_if_any(device.id),
            device=device,
            exporter=exporter,
            owner=owner,
            owners_stream=_current_of(owner),
            consumers_stream=_current_of(self.consumer_on(device, options)),
            given=given if isinstance(given, int) else None,
            orders_exports=exporter.orders_exports,
            # A Tensor that outlives the call records its event now, as the stream may not last.
            is_lasting=consumer is None or may_be_kept,
            is_delivered=consumer is not None,
            unnamed=unnamed,
        )

    def stream_to_ask(
        self, device: Device, exporter: Streams, owner: Streams, options: Options
    ) -> object:
        return self.stream_policy(device, options, exporter, owner).stream_to_ask()

    def ordering(self, device: Device, options: Options, *, orders_itself: bool) -> Ordering:
        return self.stream_policy(device, options).order_consumer

    def adopt(self, tensor: Tensor, stream: object, owner: Streams = UNKNOWN) -> Tensor:
        return ready_on(tensor, stream, owner)

    def order(self, tensor: Tensor, stream: object, *, default: bool = True) -> None:
        if default or stream is not None:
            pending_of(tensor).order(stream if isinstance(stream, int) else None)

    def stream_of_owner(self, tensor: Tensor, owner: Streams) -> int:
        device = tensor.device
        return owner.current(device) or pending_of(tensor).owner.current(device) or LEGACY_STREAM

    def _begin_work(self, tensor: Tensor, options: Options) -> int:
        """A stream on which the tensor may now be read. Our copies wait even with `stream=-1`."""
        stream = self.stream_for(tensor.device, options)
        if not isinstance(stream, int) or stream == NO_SYNC:
            stream = self.stream_of_owner(tensor, UNKNOWN)
        pending_of(tensor).order(stream)
        return stream

    def check_copy(self, tensor: Tensor, strides: Sequence[int] | None, options: Options) -> None:
        driver()
        layout = tensor.layout if strides is None else Layout(tensor.shape, strides)
        if strides is not None and not layout.is_dense:
            raise LayoutError(f"a copy on {tensor.device} is dense, unlike {in_words(layout)}")
        if not tensor.layout.matches(layout.dim_order):
            _kernels_for(tensor, options)

    def device_of_copy(self, device: Device) -> Device:
        return Device(CUDA, device.id)

    def copy(
        self, tensor: Tensor, strides: Sequence[int] | None, options: Options, align: int = 0
    ) -> Tensor:
        self.check_copy(tensor, strides, options)
        order = (tensor.layout if strides is None else Layout(tensor.shape, strides)).dim_order
        stream = self._begin_work(tensor, options)
        if tensor.layout.matches(order) and not _can_flatten(pending_of(tensor).owner, tensor):
            copy = _allocate_like(tensor, self.device_of_copy(tensor.device), stream)
            _transfer("cuMemcpyDtoDAsync_v2", copy, tensor, tensor.device.id, stream)
            copy = ready_on(copy, stream)
        else:
            copy = _relayout(tensor, order, _kernels_for(tensor, options), stream)
        if not _is_owners_stream(tensor, stream):
            pending_of(copy).hold(tensor)
        return copy

    @contextlib.contextmanager
    def ordered_as(self, device: Device, stream: int, by: int) -> Iterator[None]:
        """Make `by` wait for `stream` before the block, and `stream` wait for `by` after it."""
        Pending(gpu_for(device.id), UNKNOWN, stream).order(by)
        try:
            yield
        finally:
            Pending(gpu_for(device.id), UNKNOWN, by).order(stream)

    def fill(self, destination: Tensor, source: Tensor, stream: int) -> None:
        """Copy a row-major tensor into another. Both must be ready on `stream`."""
        _transfer("cuMemcpyDtoDAsync_v2", destination, source, destination.device.id, stream)

    def check_download(self, tensor: Tensor, options: Options) -> None:
        driver()

    def download(self, tensor: Tensor, options: Options) -> Tensor:
        low, high = tensor._span
        if high - low > 4 * tensor.nbytes and _can_flatten(pending_of(tensor).owner, tensor):
            tensor = self.copy(tensor, None, options)  # cheaper than moving all the gaps
            note_copy(tensor.nbytes, STAGED)
        span = span_of(tensor)
        host = _native.allocate(span.shape, (1,), span.dtype, 0)
        stream = self._begin_work(tensor, options)
        _transfer("cuMemcpyDtoHAsync_v2", host, span, tensor.device.id, stream, wait=True)
        geometry = tensor.shape, tensor.strides
        host = view(host, geometry=geometry, dtype=tensor.dtype, shift=-tensor._span[0])
        return host if host.is_dense else copy_on_host(host, reason=STAGED)

    def check_upload(self, device: Device, options: Options) -> None:
        if device.type != CUDA:
            raise DeviceError(f"cannot move data to {device}; use cuda:{device.id}")
        driver().primary_context(device.id)

    def _stream_of_arrival(self, device: Device, options: Options) -> int:
        stream = self.stream_for(device, options)
        return stream if isinstance(stream, int) and stream != NO_SYNC else LEGACY_STREAM

    def allocate(self, meta: Tensor, device: Device, options: Options) -> Tensor | None:
        return finished(_allocate_like(meta, device, self._stream_of_arrival(device, options)))

    def upload(self, tensor: Tensor, device: Device, options: Options) -> Tensor:
        stream = self._stream_of_arrival(device, options)
        if not tensor.is_dense:
            tensor = copy_on_host(tensor, reason=STAGED)
        copy = _allocate_like(tensor, device, stream)
        # Waiting frees the caller to change or drop the source, pinned or not.
        _transfer("cuMemcpyHtoDAsync_v2", copy, tensor, device.id, stream, wait=True)
        return finished(copy)


def _is_owners_stream(source: Tensor, stream: int) -> bool:
    """Whether the copy runs on the stream of the source's framework.

    Its allocator then reuses the memory only after the copy, so the source need not be held.
    """
    pending = pending_of(source)
    is_one_stream = pending.stream == stream != PER_THREAD_STREAM
    return is_one_stream and pending.owner.current(source.device) == stream


def _allocate_like(tensor: Tensor, device: Device, stream: int) -> Tensor:
    cuda, gpu = driver(), gpu_for(device.id)
    gpu.before_allocating(stream, "allocate a copy")
    with cuda.current(device.id):
        address = cuda.get("cuMemAlloc_v2", max(tensor.nbytes, 1))
    owner = gpu.held(("cuMemFree_v2", address))
    return _native.from_fields(
        address, 0, tensor.shape, tensor.strides, tensor.dtype, device, IS_COPY, owner, None
    )


def _transfer(
    function: str, to: Tensor, source: Tensor, device_id: int, stream: int, *, wait: bool = False
) -> None:
    if not source.nbytes:
        return
    cuda = driver()
    gpu_for(device_id).refuse_during_capture(stream, "copy memory")
    with cuda.current(device_id, stream):
        cuda.call(function, to.data_ptr, source.data_ptr, source.nbytes, stream)
        if wait:
            cuda.call("cuStreamSynchronize", stream)


def _as_words(tensor: Tensor) -> Tensor:
    """The same bytes as integers that every framework has, with an axis for wide elements."""
    bits = _native.element_bits(tensor.dtype)
    word = math.gcd(32, bits, 8 * tensor.data_ptr)
    if word not in _SAME_SIZE_INTEGERS:
        raise DeviceError(f"cannot rearrange packed {tensor.dtype} on {tensor.device}")
    count = bits // word
    axes = [
        (n, count * step) for n, step in zip(tensor.shape, tensor.strides, strict=True) if n != 1
    ]
    shape, strides = zip(*axes, (count, 1), strict=True)
    dtype, device = DType(_SAME_SIZE_INTEGERS[word]), Device(CUDA, tensor.device.id)
    return view(tensor, geometry=(shape, strides), dtype=dtype, device=device, remove=READ_ONLY)


def _can_flatten(framework: Streams, tensor: Tensor) -> bool:
    return (
        framework.kernels is not None
        and _native.element_bits(tensor.dtype) % 8 == 0
        and framework.kernels.can_read(_as_words(tensor))
    )


def _kernels_for(tensor: Tensor, options: Options) -> Kernels:
    """The kernels of the first framework that can read the layout, starting with its owner."""
    owner, consumer = pending_of(tensor).owner, options.consumer or UNKNOWN
    for framework in owner, consumer, *options.loaded_frameworks():
        if framework.kernels and _can_flatten(framework, tensor):
            return framework.kernels
    raise DeviceError(
        f"rearranging {in_words(tensor.layout)} on {tensor.device} takes a framework that can "
        "read it, and none is loaded; import cupy, which reads every layout"
    )


def _relayout(tensor: Tensor, order: Sequence[int], kernels: Kernels, stream: int) -> Tensor:
    shape, strides = tensor.shape, tensor.strides
    permuted = view(tensor, geometry=([shape[i] for i in order], [strides[i] for i in order]))
    flat = kernels.flatten(_as_words(permuted), stream)
    if flat.device == CPU:
        raise DeviceError(f"{kernels.name} moved the tensor off {tensor.device}")
    dense = _native.canonical_strides(shape, order)
    return view(flat, geometry=(shape, dense), dtype=tensor.dtype, add=IS_COPY, remove=READ_ONLY)
