"""Who copies, casts, moves and allocates device memory.

The target does if it can, so that the result comes from its allocator and is made on its stream.
Otherwise the owner does. What neither can do goes to the device's backend, and then to any other
framework that is loaded.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._adapters.base import GPUS
from dlpack_bridge._adapters.worker import Worker
from dlpack_bridge._convert import framework_casts
from dlpack_bridge._convert.jobs import Form, Job, forms_of
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.device import CPU, CPU_TYPE, CUDA_MANAGED, Device, is_host, is_relabelling
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DeviceError
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.layout import Layout
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.streams import UNKNOWN, Streams
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import is_meta, meta_tensor
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._base import STAGED, Producer, owner_of
from dlpack_bridge.devices._moves import plan_move


class Work(NamedTuple):
    """One step, and a meta tensor of its result, or the view that it gives."""

    run: Callable[..., Any]  # as in `Step`
    result: Tensor
    job: Job | None = None  # if a framework does it
    reason: str | None = None  # why it copies, if it only prepares the next step
    copies: bool = True
    is_exact: bool = True  # the result has the planned layout, wherever the source lies


def _workers(frameworks: Iterable[Streams | None]) -> Iterator[Worker]:
    for each in frameworks:
        if each and each.adapter and (worker := each.adapter._worker):
            yield worker


def _work(
    worker: Worker,
    form: Form,
    operation: Callable[[Any, Tensor], Any],
    source: Tensor,
    order: Sequence[int],
    device: Device | None = None,
    dtype: DType | None = None,
) -> Work:
    """Its result lies in `order`. By default it has the source's device and dtype."""
    result = _result(source, order, device or _home_of(source), worker, dtype)
    job = Job(worker, form, operation, source, result, order)
    # What a framework allocates on the host may be misaligned for the target.
    return Work(job.imported, result, job, is_exact=not result._on_host)


def _result(
    tensor: Tensor, order: Sequence[int], device: Device, worker: Worker, dtype: DType | None = None
) -> Tensor:
    strides = _native.canonical_strides(tensor.shape, order)
    context = None if is_host(device.type) else Producer(None, worker.streams)
    return meta_tensor(tensor.shape, dtype or tensor.dtype, device, strides, context=context)


def _form_on(worker: Worker, tensor: Tensor, order: Sequence[int], *others: Device) -> Form | None:
    """A form in which the worker takes the tensor, and could hold one like it on the `others`."""
    if any(device.type == CUDA_MANAGED for device in others):  # no framework allocates that
        return None
    for form in forms_of(tensor, order):
        places = [meta_tensor(form.shape, form.dtype, device) for device in others]
        if all(map(worker.takes, places if tensor._on_host else [form.of(tensor), *places])):
            return form
    return None


class Planner(NamedTuple):
    """`owner` is the source's framework, for a tensor that does not say so itself."""

    reqs: Requirements
    owner: Streams = UNKNOWN

    def _frameworks(self, tensor: Tensor) -> list[Streams | None]:
        owner = owner_of(tensor)
        return [self.reqs.options.consumer, self.owner if owner is UNKNOWN else owner]

    def _choose(
        self,
        tensor: Tensor,
        frameworks: Iterable[Streams | None],
        by_worker: Callable[[Worker], list[Work]],
        by_backend: Callable[[], list[Work]],
    ) -> list[Work]:
        def first(candidates: Iterable[Streams | None]) -> list[Work] | None:
            return next(filter(None, map(by_worker, _workers(candidates))), None)

        try:
            return first(frameworks) or by_backend()
        except DeviceError:
            # On other devices an address may mean something only to the library that made it.
            is_anyones = tensor._on_host or tensor.device.type in GPUS
            if is_anyones and (works := first(self.reqs.options.loaded_frameworks())):
                return works
            raise

    def mismatches(self, tensor: Tensor) -> int:
        """Device memory is only lent if it is not the target's, and the target could copy it."""
        found = self.reqs.find_mismatches(tensor)
        if found & _native.MISMATCH_LENT:
            dense = meta_tensor(tensor.shape, tensor.dtype, _home_of(tensor))
            is_own = owner_of(tensor) is self.reqs.options.consumer
            if is_own or not self._copy_by_target(dense):
                found &= ~_native.MISMATCH_LENT
        return found

    def copy(self, strides: Sequence[int] | None, tensor: Tensor) -> list[Work]:
        """A copy on its device; with no `strides`, in the nearest dense layout."""
        layout = tensor.layout if strides is None else Layout(tensor.shape, strides)

        def by_backend() -> list[Work]:
            backend_for(tensor.device.type).check_copy(tensor, strides, self.reqs.options)
            planned = strides or _native.nearest_dense_strides(tensor)
            result = meta_tensor(tensor.shape, tensor.dtype, _home_of(tensor), planned)
            return [Work(partial(_copy_by_backend, strides), result, is_exact=False)]

        if strides is not None and not layout.is_dense:
            return by_backend()
        by_worker = partial(_copy_by, tensor, layout.dim_order)
        (work,) = self._choose(tensor, self._frameworks(tensor), by_worker, by_backend)
        if work.job and self.mismatches(work.result) & _native.MISMATCH_LENT:
            reason = f"{work.job.worker.name} first copies it, as the target cannot read it"
            return [work._replace(reason=reason), *self._copy_by_target(work.result)]
        return [work]

    def _copy_by_target(self, tensor: Tensor) -> list[Work]:
        worker = next(_workers([self.reqs.options.consumer]), None)
        return _copy_by(tensor, tensor.layout.dim_order, worker) if worker else []

    def cast(self, dtype: DType, tensor: Tensor) -> list[Work]:
        """A checked cast on its device, into the layout of a copy. Empty if nobody can make it."""
        nearest = meta_tensor(tensor.shape, dtype, strides=_native.nearest_dense_strides(tensor))
        order = _native.dim_order((tensor.shape, self.reqs.copy_strides(nearest)))
        form = next(forms_of(tensor, order))
        for worker in _workers(self._frameworks(tensor)):
            if worker.casts and worker.has(dtype) and worker.takes(form.of(tensor)):
                operation = partial(_cast_by, worker, form.axes_for(order), dtype)
                return [_work(worker, form, operation, tensor, order, dtype=dtype)]
        return []

    def move(self, device: Device, options: Options, tensor: Tensor) -> list[Work]:
        """Empty if it must go by the host. `options` may name a queue that the call's do not."""

        def by_backend() -> list[Work]:
            run, result, copies = plan_move(tensor, device, options)
            return [Work(lambda _, x: run(x), result, copies=copies, is_exact=not is_meta(result))]

        frameworks = self._frameworks(tensor)
        if is_relabelling(tensor.device, device):
            return by_backend()
        if device == CPU:  # host memory has no stream and no pool, so the owner comes first
            return self._choose(tensor, frameworks[::-1], partial(_leave, tensor, CPU), by_backend)
        if device.type == CPU_TYPE:  # JAX numbers several devices in the one host memory
            return []
        if is_host(device.type):
            return by_backend()
        if tensor._on_host:
            return self._choose(
                tensor, frameworks, partial(self._upload, tensor, device), by_backend
            )
        return self._choose(tensor, frameworks, partial(_leave, tensor, device), list)

    def _upload(self, tensor: Tensor, device: Device, worker: Worker) -> list[Work]:
        """Our engine first gives it the required layout, if it lacks that."""
        reqs, works = self.reqs, []
        order = _native.dim_order((tensor.shape, reqs.copy_strides(tensor)))
        is_unclean = reqs.find_mismatches(tensor) & _native.MISMATCH_UNCLEAN_BOOLS
        is_ready = tensor.layout.matches(order) and not tensor.data_ptr % worker.host_alignment
        if is_unclean or not is_ready:
            tensor = _result(tensor, order, CPU, worker)
            reason = f"{worker.name} cannot upload it as it lies"
            works.append(Work(partial(_staged, tensor.strides), tensor, reason=reason))
        if (form := _form_on(worker, tensor, order, device)) is None:
            return []
        return [
            *works,
            _work(worker, form, lambda x, _: worker.upload(x, device), tensor, order, device),
        ]

    def allocate(self, meta: Tensor, device: Device, options: Options) -> Work:
        """Fresh memory like a dense meta tensor. The work gives None if that must be uploaded."""
        order, backend = meta.layout.dim_order, backend_for(device.type)

        def by_worker(worker: Worker) -> list[Work]:
            if (form := _form_on(worker, meta, order, device)) is None:
                return []
            empty = partial(worker.empty, form.shape, form.dtype, device)
            return [_work(worker, form, lambda *_: empty(), meta, order, device)]

        def by_backend() -> list[Work]:
            backend.check_upload(device, options)
            return [Work(lambda _, meta: backend.allocate(meta, device, options), meta)]

        return self._choose(meta, [self.reqs.options.consumer], by_worker, by_backend)[0]


def run_all(works: Iterable[Work], reqs: Requirements, tensor: Tensor) -> Tensor:
    """The caller tells `track_copies` of the last."""
    for work in works:
        tensor = work.run(reqs, tensor)
        if work.reason:
            note_copy(tensor.nbytes, work.reason)
    return tensor


def _home_of(tensor: Tensor) -> Device:
    return backend_for(tensor.device.type).device_of_copy(tensor.device)


def _copy_by(tensor: Tensor, order: Sequence[int], worker: Worker) -> list[Work]:
    if not worker.copies or (form := _form_on(worker, tensor, order)) is None:
        return []
    axes = form.axes_for(order)
    return [_work(worker, form, lambda x, _: worker.copy(x, axes, None), tensor, order)]


def _leave(tensor: Tensor, device: Device, worker: Worker) -> list[Work]:
    """A download, or a move to another device. Its gaps are closed before it crosses the bus."""
    order, works = tensor.layout.dim_order, []
    if not tensor.is_dense:
        if not (closing := _copy_by(tensor, order, worker)):
            return []
        works, tensor = [closing[0]._replace(reason=STAGED)], closing[0].result
    others = [] if device == CPU else [device]
    if (others and not worker.copies) or (form := _form_on(worker, tensor, order, *others)) is None:
        return []

    def move(x: Any, _: Tensor) -> Any:
        return worker.move(x, device) if others else worker.download(x)

    return [*works, _work(worker, form, move, tensor, order, device)]


def _copy_by_backend(strides: Sequence[int] | None, reqs: Requirements, tensor: Tensor) -> Tensor:
    return backend_for(tensor.device.type).copy(tensor, strides, reqs.options)


def _cast_by(
    worker: Worker, axes: Sequence[int] | None, dtype: DType, x: Any, source: Tensor
) -> Any:
    cast = partial(worker.copy, axes=axes, dtype=dtype)
    return framework_casts.cast(x, source.dtype, dtype, cast, source)


def _staged(strides: Sequence[int], reqs: Requirements, tensor: Tensor) -> Tensor:
    staged = copy_on_host(tensor, strides)
    if reqs.find_mismatches(staged) & _native.MISMATCH_UNCLEAN_BOOLS:
        _native.clean_bools(staged)
    return staged
