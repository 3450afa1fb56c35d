"""CUDA and managed memory: ordering streams, and copying what no framework will."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from dlpack_bridge import _native
from dlpack_bridge._model.device import CUDA, Device
from dlpack_bridge._model.errors import DeviceError, LayoutError, StreamError
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.layout import Layout, in_words
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.streams import UNKNOWN, Streams
from dlpack_bridge._model.views import IMMUTABLE, IS_COPY, held_by, span_of, view
from dlpack_bridge._native import Pending, StreamHold, StreamPolicy, Tensor
from dlpack_bridge.devices._base import (
    NO_SYNC,
    STAGED,
    Backend,
    Ordering,
    Reader,
    check_numbered_stream,
)
from dlpack_bridge.devices._cuda_driver import LEGACY_STREAM, PER_THREAD_STREAM, driver, has_driver
from dlpack_bridge.devices._cuda_gpu import current_if_any, gpu_for, gpu_if_any

# The owner of what we have allocated or mapped. Its release waits for the whole device.
OURS = Streams()


def pending_of(tensor: Tensor) -> Pending:
    """The record of the work that may still write to the tensor."""
    context = tensor._context
    return context if isinstance(context, Pending) else _pending(tensor, None, UNKNOWN)


def _pending(tensor: Tensor, stream: object, owner: Streams) -> Pending:
    gpu = gpu_if_any(tensor.device.id) if tensor.size else None
    return Pending(gpu, owner, stream if isinstance(stream, int) else None, owner is OURS)


def ready_on(tensor: Tensor, stream: object, owner: Streams = UNKNOWN) -> Tensor:
    """Note that the tensor is ready on `stream`; None or -1 if nobody knows where."""
    return _native.with_context(tensor, _pending(tensor, stream, owner))


def finished(tensor: Tensor, owner: Streams = UNKNOWN) -> Tensor:
    """Note that no work on the tensor is pending."""
    return _native.with_context(tensor, Pending(None, owner, None, owner is OURS))


def _current_of(framework: Streams | None) -> Callable[[Device], int | None] | None:
    return None if framework is None or framework.current is UNKNOWN.current else framework.current


def _working_on(stream: int, device: Device, frameworks: list[Streams]) -> Streams | None:
    return next((each for each in frameworks if current_if_any(each, device) == stream), None)


class CudaBackend(Backend):
    def check_stream(self, stream: object, device: Device) -> None:
        check_numbered_stream(stream, device, reserved=(0,))
        # A handle is an address that the driver would follow, and none lies in the first page.
        if isinstance(stream, int) and PER_THREAD_STREAM < stream < 4096 and has_driver():
            raise StreamError(f"stream {stream} is not valid on {device}: it is no stream's handle")

    def current_device(self) -> Callable[[], int]:
        return gpu_for(0).threads_device if has_driver() else super().current_device()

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
        user = consumer or UNKNOWN
        if consumer and isinstance(given, int) and given > PER_THREAD_STREAM:
            user = _working_on(given, device, [consumer, *options.loaded_frameworks()]) or user
        return StreamPolicy(
            gpu=gpu_if_any(device.id),
            device=device,
            exporter=exporter,
            owner=owner,
            owners_stream=_current_of(owner),
            consumers_stream=_current_of(self.consumer_on(device, options)),
            users_stream=_current_of(user),
            users_keeper=user.keeper,
            given=given if isinstance(given, int) else None,
            orders_exports=exporter.orders_exports,
            exports_finished=exporter.exports_finished,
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

    def refuse_transfer(self, device: Device, framework: Streams) -> None:
        # The framework would raise too, but only after it has spoilt the capture.
        if (gpu := gpu_if_any(device.id)) and (stream := framework.current(device)):
            gpu.refuse_during_capture(stream, "copy memory")

    def held_for(self, tensor: Tensor, stream: int | None) -> Tensor:
        gpu, pending = gpu_if_any(tensor.device.id), pending_of(tensor)
        # A handle is some framework's current stream, and may be destroyed before the drop.
        if not (gpu and tensor.size) or stream != LEGACY_STREAM or pending.is_home(stream):
            return tensor
        return held_by(tensor, StreamHold(gpu, stream, tensor))

    def order_reader(self, tensor: Tensor, framework: Streams, device: Device) -> int | None:
        pending, stream = pending_of(tensor), framework.current(tensor.device)
        if stream is None:
            if not framework.orders_imports:
                pending.wait()
            return None
        pending.order(stream)
        if device.type == CUDA and device.id != tensor.device.id:  # it may work on either GPU
            stream = framework.current(device)
            pending.order(stream, gpu_if_any(device.id))
        return stream

    def outlast(self, tensor: Tensor, reader: Reader) -> None:
        gpu, pending, stream = gpu_if_any(tensor.device.id), pending_of(tensor), reader.stream
        if gpu is None:
            return
        own, stays = pending.owner.current(tensor.device), reader.device.id == tensor.device.id
        if stream is None:
            if stays and reader.framework is pending.owner:
                return
            if not (own and stays and reader.framework.orders_exports):
                assert reader.wait
                reader.wait(reader.copy)
                return
            _native.ask_producer(reader.copy, stream := own, None, None)  # that stream then waits
        readers_gpu = gpu if stays else gpu_for(reader.device.id)
        is_home = pending.is_home(own)  # the owner reuses the memory only after its own work
        is_ordered = stays and stream == own if own else tensor._flags & (IS_COPY | IMMUTABLE)
        # A captured copy has not run. As for any captured kernel, the program keeps its source.
        if (is_home and is_ordered) or readers_gpu.is_capturing(stream):
            return
        if not is_home:
            StreamHold(readers_gpu, stream, tensor)
        if is_ordered:
            return
        if own:
            Pending(readers_gpu, UNKNOWN, stream).order(own, gpu)
        elif not reader.is_callers:  # the next write may come on any stream
            Pending(readers_gpu, UNKNOWN, stream).wait()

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
            raise DeviceError(
                f"rearranging {in_words(tensor.layout)} on {tensor.device} takes a framework that "
                "can read it, and none is loaded; import cupy, which reads every layout"
            )

    def device_of_copy(self, device: Device) -> Device:
        return Device(CUDA, device.id)

    def copy(self, tensor: Tensor, strides: Sequence[int] | None, options: Options) -> Tensor:
        self.check_copy(tensor, strides, options)
        stream, device = self._begin_work(tensor, options), self.device_of_copy(tensor.device)
        copy = _allocate_like(tensor, device, stream)
        _transfer("cuMemcpyDtoDAsync_v2", copy, tensor, device.id, stream)
        if tensor.size:
            self.outlast(tensor, Reader(UNKNOWN, device, stream, options.stream is not None))
        return ready_on(copy, stream, OURS)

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
        return finished(
            _allocate_like(meta, device, self._stream_of_arrival(device, options)), OURS
        )

    def upload(self, tensor: Tensor, device: Device, options: Options) -> Tensor:
        stream = self._stream_of_arrival(device, options)
        if not tensor.is_dense:
            tensor = copy_on_host(tensor, reason=STAGED)
        copy = _allocate_like(tensor, device, stream)
        # Waiting frees the caller to change or drop the source, pinned or not.
        _transfer("cuMemcpyHtoDAsync_v2", copy, tensor, device.id, stream, wait=True)
        return finished(copy, OURS)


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
