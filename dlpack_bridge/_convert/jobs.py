"""One piece of work that a framework does on device memory, with the streams ordered around it.

A worker only makes row-major tensors. So it is shown the source with its axes in the order in
which they lie, and its result is seen with them in the order that was required.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._adapters.worker import Worker, failure
from dlpack_bridge._convert.requirements import READING, Requirements
from dlpack_bridge._model.device import CUDA, CUDA_MANAGED, Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DeviceError
from dlpack_bridge._model.patterns import undoing
from dlpack_bridge._model.views import IMMUTABLE, IS_COPY, READ_ONLY, is_meta, view
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._base import NO_SYNC, Reader

_WORDS = tuple(map(DType, ("int32", "int16", "uint8")))  # widest first


class Form(NamedTuple):
    """How a tensor is shown to a worker."""

    order: tuple[int, ...]  # its axes, in turn
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    is_direct: bool  # it has its own dtype. Otherwise each element is some integers.
    device: Device
    is_as_it_is: bool = False

    def of(self, tensor: Tensor) -> Tensor:
        if self.is_as_it_is:
            return tensor
        return view(
            tensor, geometry=(self.shape, self.strides), dtype=self.dtype, device=self.device
        )

    def axes_for(self, order: Sequence[int]) -> list[int] | None:
        """The axes of this form that lie in a tensor's `order`. None if they do already."""
        if tuple(order) == self.order:
            return None
        return [*map(self.order.index, order), *range(len(order), len(self.shape))]


def forms_of(tensor: Tensor, order: Sequence[int]) -> Iterator[Form]:
    """The ways to show a tensor whose copy is to lie in `order`, the best first.

    As integers it can be copied by a framework that lacks its dtype, and even if it is misaligned.
    """
    is_in_order = tensor.layout.matches(order)
    order = tuple(order) if is_in_order else tensor.layout.dim_order
    shape = tuple(tensor.shape[axis] for axis in order)
    strides = tuple(tensor.strides[axis] for axis in order)
    device = Device(CUDA, tensor.device.id) if tensor.device.type == CUDA_MANAGED else tensor.device
    is_same = (shape, strides, device) == (tensor.shape, tensor.strides, tensor.device)
    yield Form(order, shape, strides, tensor.dtype, True, device, is_same)
    bits = _native.element_bits(tensor.dtype)
    for word in _WORDS:
        if bits % word.bits == 0:
            count = bits // word.bits
            steps = tuple(count * stride for stride in strides)
            yield Form(order, (*shape, count), (*steps, 1), word, False, device)
    if is_in_order:  # packed values, and more axes than the framework has
        yield Form(order, (tensor.nbytes,), (1,), _WORDS[-1], False, device)


class Job:
    """`operation` gets the worker's view of the source, or a host Tensor, and then the source.

    `source` and `result` describe them, and the worker's tensor has the axes of `result` in
    `order`. A job runs for any source that is described alike.
    """

    def __init__(
        self,
        worker: Worker,
        form: Form,
        operation: Callable[[Any, Tensor], Any],
        source: Tensor,
        result: Tensor,
        order: Sequence[int],
    ) -> None:
        self.worker, self._form, self._operation, self._result = worker, form, operation, result
        self._order, self._streams = order, worker.streams
        self._backend = backend_for(source.device.type)
        self._is_row_major = _is_unchanged(order)
        self._is_from_host, self._is_to_host = source._on_host, result._on_host
        self._is_empty = not (result.size or result._on_host)  # it may have no address to take
        # The device that it works on. Of two, that of the result.
        self._place = (
            self._backend.device_of_copy(source.device) if result._on_host else result.device
        )
        self._place_backend = backend_for(self._place.type)
        self._takes_original = form.is_direct and worker.has_strides
        self._axes_of_original = None if _is_unchanged(form.order) else form.order

    def gives_own_tensor(self, reqs: Requirements) -> bool:
        """Whether `own_tensor` is the result of a call whose last step this is."""
        worker = self.worker
        if worker.adapter is not reqs.adapter or self._is_to_host or not self._form.is_direct:
            return False
        is_on_stream = worker.takes_stream or reqs.options.stream is None
        return is_on_stream and (self._is_row_major or worker.has_strides)

    def own_tensor(self, reqs: Requirements, source: Tensor, original: object = None) -> Any:
        """`original` is the caller's object, if `source` is its import."""
        made = self._run(reqs, source, original, None)
        return made if self._is_row_major else self.worker.permuted(made, undoing(self._order))

    def imported(self, reqs: Requirements, source: Tensor, original: object = None) -> Tensor:
        made: Tensor = self._run(reqs, source, original, READING.convert)
        result, name = self._result, self.worker.name
        is_placed = made._on_host if self._is_to_host else made.device.type == self._place.type
        if not (is_placed and made._is_row_major and made.nbytes == result.nbytes):
            raise DeviceError(f"{name} was to make {result!r}, and made {made!r}")
        if self._form.is_direct and made.dtype is not result.dtype:
            raise DeviceError(f"{name} turned {result.dtype} into {made.dtype}")
        geometry, shared = (result.shape, result.strides), READ_ONLY | IMMUTABLE
        made = view(made, geometry=geometry, dtype=result.dtype, add=IS_COPY, remove=shared)
        if reqs.options.stream is not None and not self._is_to_host:
            self._place_backend.order(made, self._stream_given(reqs), default=False)
        return made

    def _stream_given(self, reqs: Requirements) -> int | None:
        stream = self._place_backend.stream_given(self._place, reqs.options)
        return stream if isinstance(stream, int) and stream != NO_SYNC else None

    def _run(
        self,
        reqs: Requirements,
        source: Tensor,
        original: object,
        load: Callable[[Any], Tensor] | None,
    ) -> Any:
        """`load` imports the result while the stream that has made it is still current."""
        worker, place, streams = self.worker, self._place, self._streams
        is_callers = reqs.options.stream is not None
        given = self._stream_given(reqs) if is_callers and worker.takes_stream else None
        try:
            with worker.scope(place, given):
                if self._is_empty:
                    return load(self._empty()) if load else self._empty()
                if self._is_to_host or (self._is_from_host and not is_meta(source)):
                    self._place_backend.refuse_transfer(place, streams)
                if self._is_from_host:
                    made = self._operation(self._form.of(source), source)
                else:
                    stream = self._backend.order_reader(source, streams, place)
                    made = self._operation(self._taken(source, original), source)
                loaded = load(made) if load else made
            if not (self._is_from_host or self._is_to_host):  # a transfer has ended by now
                reader = Reader(streams, place, stream, is_callers, made, worker.wait)
                self._backend.outlast(source, reader)
        except (BridgeError, MemoryError):
            raise
        except Exception as error:  # frameworks fail with errors of every type
            raise failure(worker.name, self._result.device, error) from error
        return loaded

    def _empty(self) -> Any:
        result = self._result
        if not self._form.is_direct:
            return self.worker.empty((0,), self._form.dtype, result.device)
        shape = [result.shape[axis] for axis in self._order]
        return self.worker.empty(shape, result.dtype, result.device)

    def _taken(self, source: Tensor, original: object) -> Any:
        """Its own tensor is quicker, and a back end may keep more with it than DLPack carries."""
        worker, axes = self.worker, self._axes_of_original
        if self._takes_original and (own := worker.plain(original)) is not None:
            return own if axes is None else worker.permuted(own, axes)
        return worker.take(self._form.of(source))


def _is_unchanged(order: Sequence[int]) -> bool:
    return list(order) == sorted(order)
