"""The two backends that need no driver: the base class, for any device, and the host's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._model.device import (
    CPU,
    CUDA,
    CUDA_HOST,
    CUDA_MANAGED,
    ROCM,
    ROCM_HOST,
    Device,
    is_host,
    is_relabelling,
)
from dlpack_bridge._model.errors import DeviceError, StreamError
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.streams import UNKNOWN, Streams
from dlpack_bridge._model.views import IS_COPY, READ_ONLY, view
from dlpack_bridge._native import Tensor

Ordering: TypeAlias = Callable[[Any, Tensor], Tensor]  # a plan's step: (requirements, tensor)
NO_SYNC = -1  # DLPack's stream for "do not synchronise"
# The reason for the extra copy of a tensor that is not dense, in a move.
STAGED = "its gaps are closed on the way between host and device"
_CUDA_TYPES = CUDA, CUDA_HOST, CUDA_MANAGED


def check_numbered_stream(stream: object, device: Device, reserved: Sequence[int]) -> None:
    if stream is None:
        return
    if not isinstance(stream, int) or isinstance(stream, bool):
        raise StreamError(f"a stream on {device} is an integer handle or None, not {stream!r}")
    if stream in reserved or not NO_SYNC <= stream < 2**64:
        special = [value for value in (NO_SYNC, 0, 1, 2) if value not in reserved]
        raise StreamError(
            f"stream {stream} is not valid on {device}; use a stream's handle, None or {special}"
        )


def _is_leaving(device: Device, options: Options) -> bool:
    """Whether the tensor moves to another accelerator. The caller's stream is then that one's."""
    target = options.device
    return bool(target and target not in (CPU, device) and not is_relabelling(device, target))


class Producer(NamedTuple):
    """The context of a tensor on a device that we have no driver for."""

    source: object
    owner: Streams


class Reader(NamedTuple):
    """Whoever has queued work that reads a tensor, in order to make a copy on `device`."""

    framework: Streams
    device: Device
    stream: int | None  # None if its framework names none
    is_callers: bool  # the caller named a stream, and so knows when the source may change
    copy: object = None  # the framework's tensor
    wait: Callable[[Any], None] | None = None  # given that, it makes the host wait for it


def owner_of(tensor: Tensor) -> Streams:
    """The framework from whose allocator a device tensor's memory comes."""
    owner: Streams = getattr(tensor._context, "owner", UNKNOWN)
    return owner


class Backend:
    """A device that we have no driver for. The producer is asked to copy and to order streams."""

    def check_stream(self, stream: object, device: Device) -> None:
        if device.type == ROCM:
            check_numbered_stream(stream, device, reserved=(1, 2))

    def checked_stream(self, stream: object, device: Device, *, is_strict: bool = False) -> object:
        """As DLPack numbers it. Unless `is_strict`, 0 is the default stream on CUDA too."""
        if not is_strict and type(stream) is int and not stream and device.type in _CUDA_TYPES:
            stream = 1
        self.check_stream(stream, device)
        return stream

    def current_device(self) -> Callable[[], int]:
        """Gives the device that a name with no number stands for, if no framework says so."""
        return lambda: 0

    def stream_given(self, device: Device, options: Options) -> object:
        """The checked stream that the caller named for `device`, or None."""
        if options.stream is None or _is_leaving(device, options):
            return None
        return self.checked_stream(options.stream, device, is_strict=options.is_strict)

    def consumer_on(self, device: Device, options: Options) -> Streams | None:
        """The target framework, if its current stream is to be used since the caller named none."""
        has_say = options.stream is None and not is_host(device.type)
        return options.consumer if has_say and not _is_leaving(device, options) else None

    def stream_for(self, device: Device, options: Options) -> object:
        """The stream for work on `device`, or None if nobody names one."""
        consumer = self.consumer_on(device, options)
        return consumer.current(device) if consumer else self.stream_given(device, options)

    def stream_to_ask(
        self, device: Device, exporter: Streams, owner: Streams, options: Options
    ) -> object:
        """What to pass to a producer's `__dlpack__`."""
        return self._explicit(self.stream_for(device, options), device)

    def ordering(self, device: Device, options: Options, *, orders_itself: bool) -> Ordering:
        """The step that makes a consumer wait. Plans are cached, so it must not hold `options`."""

        def order_consumer(reqs: Any, tensor: Tensor) -> Tensor:
            self.order(tensor, self.stream_for(device, reqs.options), default=not orders_itself)
            return tensor

        return order_consumer

    def adopt(self, tensor: Tensor, stream: object, owner: Streams = UNKNOWN) -> Tensor:
        """Take a tensor from a capsule or a pointer. It is ready on `stream`, if one is given."""
        return tensor

    def order(self, tensor: Tensor, stream: object, *, default: bool = True) -> None:
        """Make `stream` wait for the tensor. With None, the default stream waits if `default`."""
        if stream is None and not default:
            return
        stream = self._explicit(stream, tensor.device)
        if stream is not None and stream != NO_SYNC and isinstance(tensor._context, Producer):
            _native.ask_producer(tensor._context.source, stream, None, None)

    def stream_of_owner(self, tensor: Tensor, owner: Streams) -> int | None:
        """The stream on which the tensor can be used without a wait. None is the default one."""
        return owner.current(tensor.device)

    def order_reader(self, tensor: Tensor, framework: Streams, device: Device) -> int | None:
        """Before a framework copies the tensor to `device`. Gives its stream there."""
        stream = framework.current(tensor.device)
        if not framework.orders_imports and (
            stream is not None or framework is not owner_of(tensor)
        ):
            self.order(tensor, stream)
        return stream

    def outlast(self, tensor: Tensor, reader: Reader) -> None:
        """Keep the tensor from being changed or reused before the reader's copy has run."""
        if reader.wait and (reader.is_callers or reader.framework is not owner_of(tensor)):
            reader.wait(reader.copy)  # with no driver, only the host can order two frameworks

    def refuse_transfer(self, device: Device, framework: Streams) -> None:
        """Raises if the framework cannot now copy between the host and `device`."""

    def held_for(self, tensor: Tensor, stream: int | None) -> Tensor:
        """A view whose memory outlives the work that `stream` has when the view is dropped."""
        return tensor

    def device_of_copy(self, device: Device) -> Device:
        return device

    def copy(self, tensor: Tensor, strides: Sequence[int] | None, options: Options) -> Tensor:
        """A private copy on the same device; with no `strides`, in the nearest dense layout."""
        self.check_copy(tensor, strides, options)
        stream = self._explicit(self.stream_for(tensor.device, options), tensor.device)
        copy = self._ask_producer(tensor, tensor.device, stream)
        if tensor.size and not copy.is_copy and copy.data_ptr == tensor.data_ptr:
            raise DeviceError(f"the producer of this {tensor.device} tensor ignored copy=True")
        return view(copy, add=IS_COPY)

    def check_copy(self, tensor: Tensor, strides: Sequence[int] | None, options: Options) -> None:
        if strides is not None and not (tensor.layout.is_dense and strides == tensor.strides):
            raise DeviceError(
                f"cannot rearrange memory on {tensor.device}; do that in the framework that owns it"
            )
        self._producer(tensor)

    def seen_from_host(self, tensor: Tensor) -> Tensor:
        """The same memory as a host tensor, if its producer offers that; or else `tensor`."""
        try:
            shared = _native.ask_producer(self._producer(tensor), None, tuple(CPU), False)
        except Exception:  # producers refuse with errors of every type
            return tensor
        described = shared.device, shared.layout, shared.dtype
        if shared.is_copy or described != (CPU, tensor.layout, tensor.dtype):
            return tensor
        return view(shared, add=tensor._flags & READ_ONLY)

    def check_download(self, tensor: Tensor, options: Options) -> None:
        self._producer(tensor)

    def download(self, tensor: Tensor, options: Options) -> Tensor:
        """A copy in host memory, complete on return."""
        return view(self._ask_producer(tensor, CPU, None), add=IS_COPY)

    def for_way_back(self, tensor: Tensor, options: Options) -> Options:
        """The options with which a result is uploaded to the device that `tensor` came from."""
        return options

    def check_upload(self, device: Device, options: Options) -> None:
        raise DeviceError(f"cannot move data to {device}; do that in a framework that supports it")

    def shares_host_memory(self, tensor: Tensor, options: Options) -> bool:
        """Whether `upload` needs no copy."""
        return False

    def upload(self, tensor: Tensor, device: Device, options: Options) -> Tensor:
        raise NotImplementedError

    def allocate(self, meta: Tensor, device: Device, options: Options) -> Tensor | None:
        """Fresh memory on `device` for a dense meta tensor. None if we can only upload there."""
        return None

    @staticmethod
    def _explicit(stream: object, device: Device) -> object:
        # PyTorch reads a missing stream as "do not synchronise".
        return 0 if stream is None and device.type == ROCM else stream

    @staticmethod
    def _producer(tensor: Tensor) -> object:
        if not isinstance(tensor._context, Producer):
            raise DeviceError(
                f"only its producer can copy memory on {tensor.device}, and a bare capsule or "
                "pointer has none; import the framework's tensor instead"
            )
        return tensor._context.source

    def _ask_producer(self, tensor: Tensor, device: Device, stream: object) -> Tensor:
        # A producer may take any `dl_device` for a move, and refuse one to its own device.
        moved_to = None if device == tensor.device else tuple(device)
        copy = _native.ask_producer(self._producer(tensor), stream, moved_to, True)
        if (copy.device, copy.shape, copy.dtype) != (device, tensor.shape, tensor.dtype):
            raise DeviceError(f"asked the producer for a copy on {device}, and got {copy!r}")
        return copy


class HostBackend(Backend):
    def check_stream(self, stream: object, device: Device) -> None:
        # A GPU consumer passes its stream for pinned memory, which has no pending work of ours.
        if device.type in (CUDA_HOST, ROCM_HOST):
            check_numbered_stream(stream, device, (1, 2) if device.type == ROCM_HOST else (0,))
        elif stream is not None:
            raise StreamError(
                f"{device} memory has no streams; stream must be None, not {stream!r}"
            )

    def stream_to_ask(
        self, device: Device, exporter: Streams, owner: Streams, options: Options
    ) -> object:
        return None

    def order(self, tensor: Tensor, stream: object, *, default: bool = True) -> None:
        pass

    def device_of_copy(self, device: Device) -> Device:
        return CPU
