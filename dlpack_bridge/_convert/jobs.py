"""One piece of work that a framework does on device memory, with the streams ordered around it.

A worker only makes row-major tensors. So it is shown the source with its axes in the order in
which they lie, and its result is seen with them in the order that was required.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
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

    def of(self, tensor: Tensor) -> Tensor:
        device = tensor.device
        if device.type == CUDA_MANAGED:
            device = Device(CUDA, device.id)
        elif self.is_direct and self.strides == tensor.strides and self.shape == tensor.shape:
            return tensor
        return view(tensor, geometry=(self.shape, self.strides), dtype=self.dtype, device=device)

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
    yield Form(order, shape, strides, tensor.dtype, True)
    bits = _native.element_bits(tensor.dtype)
    for word in _WORDS:
        if bits % word.bits == 0:
            count = bits // word.bits
            steps = tuple(count * stride for stride in strides)
            yield Form(order, (*shape, count), (*steps, 1), word, False)
    if is_in_order:  # packed values, and more axes than the framework has
        yield Form(order, (tensor.nbytes,), (1,), _WORDS[-1], False)


class Job(NamedTuple):
    """`operation` gets the worker's view of the source, or a host Tensor, and then the source."""

    worker: Worker
    form: Form
    operation: Callable[[Any, Tensor], Any]
    place: Device  # the device that it works on. Of two, that of the result.
    result: Tensor  # a meta tensor
    order: tuple[int, ...]  # the axes of `result` that those of the worker's tensor stand for

    def gives_own_tensor(self, reqs: Requirements) -> bool:
        """Whether `own_tensor` is the result of a call whose last step this is."""
        worker = self.worker
        if worker.adapter is not reqs.adapter or self.result._on_host or not self.form.is_direct:
            return False
        is_on_stream = worker.takes_stream or reqs.options.stream is None
        return is_on_stream and (self._is_row_major or worker.has_strides)

    @property
    def _is_row_major(self) -> bool:
        return self.order == tuple(range(len(self.order)))

    def own_tensor(self, reqs: Requirements, source: Tensor, original: object = None) -> Any:
        """`original` is the caller's object, if `source` is its import."""
        made = self._run(reqs, source, original, None)
        if self._is_row_major:
            return made
        return self.worker.permuted(made, undoing(self.order))

    def imported(self, reqs: Requirements, source: Tensor, original: object = None) -> Tensor:
        made: Tensor = self._run(reqs, source, original, READING.convert)
        result, is_direct = self.result, self.form.is_direct
        is_placed = made._on_host if result._on_host else made.device.type == result.device.type
        if not (is_placed and made._is_row_major and made.nbytes == result.nbytes):
            raise DeviceError(f"{self.worker.name} was to make {result!r}, and made {made!r}")
        if is_direct and made.dtype != result.dtype:
            raise DeviceError(f"{self.worker.name} turned {result.dtype} into {made.dtype}")
        geometry, private = (result.shape, result.strides), READ_ONLY | IMMUTABLE
        made = view(made, geometry=geometry, dtype=result.dtype, add=IS_COPY, remove=private)
        if reqs.options.stream is not None and not made._on_host:
            backend = backend_for(made.device.type)
            backend.order(made, backend.stream_given(made.device, reqs.options), default=False)
        return made

    def _run(
        self,
        reqs: Requirements,
        source: Tensor,
        original: object,
        load: Callable[[Any], Tensor] | None,
    ) -> Any:
        """`load` imports the result while the stream that has made it is still current."""
        worker, result, place = self.worker, self.result, self.place
        is_from_host, is_to_host = source._on_host, result._on_host
        backend, given = backend_for(source.device.type), None
        if reqs.options.stream is not None and worker.takes_stream:
            named = backend_for(place.type).stream_given(place, reqs.options)
            given = named if isinstance(named, int) and named != NO_SYNC else None
        try:
            with worker.scope(place, given):
                if not result.size and not is_to_host:  # it may have no address to take
                    return load(self._empty()) if load else self._empty()
                if is_to_host or (is_from_host and not is_meta(source)):
                    backend_for(place.type).refuse_transfer(place, worker.streams)
                stream = backend.order_reader(source, worker.streams, place)
                made = self.operation(self._shown(source, original), source)
                loaded = load(made) if load else made
            if not (is_from_host or is_to_host):  # a transfer has ended by now
                is_callers = reqs.options.stream is not None
                wait, order = partial(worker.wait, made), partial(_order_after, made)
                backend.outlast(
                    source, Reader(worker.streams, place, stream, is_callers, wait, order)
                )
        except (BridgeError, MemoryError):
            raise
        except Exception as error:  # frameworks fail with errors of every type
            raise failure(worker.name, result.device, error) from error
        return loaded

    def _empty(self) -> Any:
        result = self.result
        if not self.form.is_direct:
            return self.worker.empty((0,), self.form.dtype, result.device)
        shape = [result.shape[axis] for axis in self.order]
        return self.worker.empty(shape, result.dtype, result.device)

    def _shown(self, source: Tensor, original: object) -> Any:
        worker, form = self.worker, self.form
        if source._on_host:
            return form.of(source)
        # Its own tensor is quicker, and a back end may keep more with it than DLPack carries.
        if form.is_direct and worker.has_strides and (own := worker.plain(original)) is not None:
            return (
                own if form.order == tuple(range(source.ndim)) else worker.permuted(own, form.order)
            )
        return worker.take(form.of(source))


def _order_after(made: object, stream: int) -> None:
    _native.ask_producer(made, stream, None, None)
