"""The steps for a tensor that is imported. Our engine runs those on the host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.target import Fallback
from dlpack_bridge._convert.device_steps import Planner, Work, run_all
from dlpack_bridge._convert.draft import Draft, Step, copy_reasons, why_import_copies
from dlpack_bridge._convert.jobs import Job
from dlpack_bridge._convert.reasons import why_copied, why_moved, why_target_copies
from dlpack_bridge._convert.requirements import WRONG_LAYOUT, WRONG_STRIDES, Requirements
from dlpack_bridge._model import casting, ranges
from dlpack_bridge._model.device import CPU, Device, is_host
from dlpack_bridge._model.dtype import DType, spelled_out
from dlpack_bridge._model.errors import DeviceError, DTypeError, LayoutError
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.recoding import other_encoding, recode, recode_in_place, recoded_shape
from dlpack_bridge._model.streams import UNKNOWN
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import (
    IS_COPY,
    Deferred,
    integers_of,
    materialised,
    meta_tensor,
    view,
)
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources import joining
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._moves import label_for

_BYTE = DType("uint8")


class EngineDraft(Draft):
    """`owner` is the object that was imported. Its framework may do the work on a device."""

    __slots__ = (
        "_destination",
        "_label",
        "_last_job",
        "_move_options",
        "_planner",
        "_source",
        "by_frameworks",
    )

    def __init__(self, source: Tensor, reqs: Requirements, owner: object) -> None:
        if reqs.options.stream is not None:  # a bad stream is the first thing to report
            backend_for(source.device.type).stream_for(source.device, reqs.options)
        adapter = _native.dispatch_entry(owner).adapter
        self._planner = Planner(reqs, adapter._streams_record if adapter else UNKNOWN)
        super().__init__(source, reqs, self._planner.mismatches(source))
        self._source = source
        self._last_job: Job | None = None  # that of the last step, if it has one
        self._destination, self._move_options = reqs.options.device, reqs.options
        self.by_frameworks: bool | None = None  # whether they do all its work on devices, if any

    def _add(self, step: Step, result: Tensor) -> None:
        """`result` is a meta tensor of what the step will give, or a view of the same memory."""
        self.steps.append(step)
        self.tensor, self.found, self._last_job = result, self._planner.mismatches(result), None

    def _add_works(
        self,
        name: str,
        plan: Callable[[Tensor], list[Work]],
        reasons: list[str],
        caution: str | None = None,
    ) -> bool:
        """False if `plan` finds no way."""
        if not (works := plan(self.tensor)):
            return False
        last = works[-1]
        if self.layout_is_a_guess:  # who can do it depends on the layout, so it is planned again
            works = [last._replace(run=partial(_planned_again, plan), job=None, is_exact=False)]
        for work in works:
            why = [work.reason] if work.reason else reasons if work.copies else []
            is_first_job = work.job is not None and not self.steps
            step = Step(name, work.run, why, caution, False, work.result.nbytes, is_first_job)
            self._add(step, work.result)
        self._last_job = works[-1].job
        self.by_frameworks = self.by_frameworks is not False and last.job is not None
        self.layout_is_a_guess |= name != "copy" and not works[-1].is_exact
        return True

    def start(self) -> None:
        source, target, device = self._source, self.reqs.target, self._destination
        self._label = target and label_for(
            device or source.device, target.name, target.devices, was_asked=bool(device)
        )
        if self.found & _native.MISMATCH_PEEKED:
            self.steps.append(Step("consume", _consume))
        elif isinstance(deferred := source._context, Deferred) and deferred.fetch:
            self._fetch(deferred)
        elif isinstance(deferred, Deferred):
            self.steps.append(
                Step("materialise", _materialise, [deferred.reason], deferred.caution)
            )
            self.layout_is_a_guess = True
        elif reasons := why_import_copies(source):  # the importer has reported that copy
            self.steps.append(Step("keep", lambda _, x: x, reasons, reports_itself=True))

    def _fetch(self, deferred: Deferred) -> None:
        """Only its owner can read it, and copies it only to a device that the call names."""
        source, device = self._source, self._destination
        if device is None and not self.reqs.options.only_reads:
            deferred.make()  # which raises
        place = device if device and device.type == source.device.type else CPU
        step = Step("fetch", partial(_fetch, place), [deferred.reason])
        self._add(step, meta_tensor(source.shape, source.dtype, place))
        self.layout_is_a_guess = True

    def cast(self, dtype: DType, reason: str) -> None:
        reqs, source, reasons = self.reqs, self.tensor, [reason]
        casting.check_castable(source.dtype, dtype, source)
        old, new = casting.value_type(source.dtype), casting.value_type(dtype)
        caution = ranges.caution(dtype) if ranges.may_refuse(old, new) else None
        backend = backend_for(source.device.type)
        home = backend.device_of_copy(source.device)
        destination = reqs.options.device or home
        if not (source._on_host or is_host(destination.type)):
            if self._add_works("cast", partial(self._planner.cast, new), reasons, caution):
                return
            self._move(CPU, f"nothing can cast it on {source.device}")
            if destination == home:
                self._move_options = backend.for_way_back(source, self._move_options)
        elif not source._on_host:
            self._move(CPU)
        self._destination, result = destination, _meta_of_cast(new, reqs, self.tensor)
        run = partial(_cast, new, None if self.layout_is_a_guess else result)
        if (integers := integers_of(source)) and not reqs.options.dtype:
            run = partial(_narrow_exactly, integers, new)
            caution = f"{caution}; {ranges.caution_of_integers(new)}"
        self._add(Step("cast", run, reasons, caution), result)

    def place(self) -> None:
        target, device, encoding = self.reqs.target, self._destination, self._required_encoding()
        if device and device != self.tensor.device:
            self._move(device, None if self.reqs.options.device else f"it goes back to {device}")
        if encoding:
            self._recode(encoding)
        if target and self.found & (_native.MISMATCH_OFF_HOST | _native.MISMATCH_DTYPE):
            target.check_support(self.tensor, self.reqs.options.stream)
        if target and self.tensor.dtype in target.fallback.copied:
            self.found &= ~_native.MISMATCH_MUTABLE  # the target makes that copy itself

    def _move(self, device: Device, reason: str | None = None) -> None:
        target, tensor = self.reqs.target, self.tensor
        if target and not is_host(device.type):  # before it is moved to where the target is not
            target.check_support(meta_tensor((), _BYTE, device), self.reqs.options.stream)
        plan = partial(self._planner.move, device, self._move_options)
        if not self._add_works("move", plan, [reason or why_moved(tensor.device, device)]):
            self._move(CPU, f"it goes to {device} by the host")
            self._move(device, reason or why_moved(tensor.device, device))

    def _required_encoding(self) -> DType | None:
        """Another encoding of the same sub-byte values, such as packed ones, if one is needed."""
        target, options, dtype = self.reqs.target, self.reqs.options, self.tensor.dtype
        if target is None:
            return None if options.dtype == dtype else options.dtype
        if self.found & _native.MISMATCH_PADDED:
            if options.copy and self.tensor._on_host:
                return DType(dtype, padded=False)
            raise DTypeError(
                f"a legacy capsule cannot say that {dtype} is padded; ask for a versioned one, "
                "or pass copy=True to pack host memory"
            )
        if not self.found & _native.MISMATCH_DTYPE:
            return None
        accepted = target.dtypes | target.fallback.dtypes
        if dtype in accepted or (target.takes_vectors and dtype.lanes > 1 and not dtype.padded):
            return None
        if encoding := other_encoding(dtype, accepted):
            return encoding
        raise target.cannot_represent(dtype)

    def _recode(self, dtype: DType) -> None:
        tensor, target = self.tensor, self.reqs.target
        if (same_memory := recode_in_place(tensor, dtype)) is not None:
            return self._add(Step("recode", lambda _, x: recode(x, dtype)), same_memory)
        taker = f"{target.name} takes" if target else "the call asks for"
        reason = f"{taker} {spelled_out(dtype)}, not {spelled_out(tensor.dtype)}"
        if not tensor._on_host:
            raise DTypeError(f'{reason}, and only host memory can be repacked; pass device="cpu"')
        # A capsule keeps its dim order, as any export does.
        repack: Any = copy_on_host if target and target.is_bare_capsule else recode
        step = Step("recode", lambda _, x: repack(x, dtype=dtype), [reason])
        self._add(step, meta_tensor(recoded_shape(tensor, dtype), dtype))

    def copy(self, reasons: list[str]) -> None:
        reqs, tensor = self.reqs, self.tensor
        device = backend_for(tensor.device.type).device_of_copy(tensor.device)
        strides = reqs.copy_strides(tensor)
        result = meta_tensor(tensor.shape, tensor.dtype, device, strides)
        if self.layout_is_a_guess:
            recheck = partial(_recheck, self._planner)
            self._add(Step("recheck", recheck, reasons, reports_itself=True), result)
        elif tensor._on_host or reqs.options.copy is False:  # the second is the refusal to report
            self._add(Step("copy", partial(_copy_on_host, strides), reasons), result)
        else:
            # Whoever copies it may choose the layout, unless that is the mismatch.
            required = strides if self.found & WRONG_STRIDES else None
            self._add_works("copy", partial(self._planner.copy, required), reasons)
            if not (reqs.target and self._last_job):
                self.steps.append(Step("check", _check_copy))
                self.tensor, self.found = result, reqs.find_mismatches(result)

    def share(self) -> None:
        if self.layout_is_a_guess:
            self.steps.append(Step("recheck", partial(_recheck, self._planner)))

    def finish(self) -> None:
        reqs, target, tensor = self.reqs, self.reqs.target, self.tensor
        reqs.check(tensor)
        if reqs.options.copy is not False and (target is None or target.is_bare_capsule):
            self._check_kind_of_memory()
        if self._last_job and self._last_job.gives_own_tensor(reqs):
            self.steps[-1] = self.steps[-1]._replace(run=self._last_job.own_tensor)
            return
        if target and self._label and not tensor._on_host:
            self._order(self._label, orders_itself=target.orders_itself)
        fallback, reasons = None, []
        if (
            target
            and self.found & _native.MISMATCH_DTYPE
            and tensor.dtype in target.fallback.dtypes
        ):
            fallback = target.fallback
        if fallback and target and (target.copies or tensor.dtype in fallback.copied):
            reasons = [why_target_copies(reqs, tensor.dtype)]
        elif target and target.copies:
            reasons = [why_target_copies(reqs)]
        self.steps.append(
            Step("deliver", partial(_deliver, fallback), reasons, nbytes=tensor.nbytes)
        )

    def _check_kind_of_memory(self) -> None:
        """A copy of pinned or managed memory is of the plain kind, which a Tensor would show."""
        device = self.tensor.device
        required = self.reqs.options.device or device
        if self.found & _native.MISMATCH_CONTRACT or required.type != device.type:
            raise DeviceError(
                f"{copy_reasons(self.steps)[-1]}, but a copy would be on {device}, not on "
                f"{self._source.device} as asked; make it in the framework that owns the memory"
            )

    def _order(self, label: Device, *, orders_itself: bool) -> None:
        """Make the consumer's stream wait, and show it the device by the name that it knows."""
        device = self.tensor.device
        backend = backend_for(device.type)
        order = backend.ordering(device, self.reqs.options, orders_itself=orders_itself)
        if label == device:
            self.steps.append(Step("order", order))
        else:
            self.steps.append(Step("order", lambda reqs, x: view(order(reqs, x), device=label)))


def _consume(reqs: Requirements, peeked: Tensor) -> Tensor:
    return reqs.adopted(_native.consume(peeked))


def _materialise(reqs: Requirements, tensor: Tensor) -> Tensor:
    return view(materialised(tensor, partial(_native.import_part, reqs)), add=IS_COPY)


def _meta_of_cast(dtype: DType, reqs: Requirements, tensor: Tensor) -> Tensor:
    """A cast's result is laid out as a copy would be, so that one pass does for both."""
    shape = casting.value_shape(tensor)
    nearest = _native.nearest_dense_strides(tensor) if shape == tensor.shape else None
    strides = reqs.copy_strides(meta_tensor(shape, dtype, strides=nearest))
    return meta_tensor(shape, dtype, strides=strides)


def _cast(dtype: DType, result: Tensor | None, reqs: Requirements, tensor: Tensor) -> Tensor:
    """`result` is the planned meta tensor, or None if the plan could only guess the layout."""
    if result is None:
        result = _meta_of_cast(dtype, reqs, tensor)
    return casting.cast(tensor, dtype, result.strides, reqs.copy_alignment(result))


def _narrow_exactly(
    integers: Callable[[], Any], dtype: DType, reqs: Requirements, tensor: Tensor
) -> Tensor:
    """For a list or a table that holds integers among its floats. Those must not be rounded."""
    result = _cast(dtype, None, reqs, tensor)
    joining.check_narrowed(tensor, result, integers)
    return result


def _planned_again(
    plan: Callable[[Tensor], list[Work]], reqs: Requirements, tensor: Tensor
) -> Tensor:
    if not (works := plan(tensor)):
        raise DeviceError(f"no framework can work on {tensor!r}; make it dense first")
    return run_all(works, reqs, tensor)


def _fetch(device: Device, reqs: Requirements, tensor: Tensor) -> Tensor:
    deferred: Any = tensor._context
    fetching = deferred._replace(make=partial(deferred.fetch, device))
    return _materialise(reqs, _native.with_context(tensor, fetching))


def _copy_on_host(strides: Sequence[int], reqs: Requirements, tensor: Tensor) -> Tensor:
    result = copy_on_host(tensor, strides, align=reqs.copy_alignment(tensor))
    if reqs.find_mismatches(result) & _native.MISMATCH_UNCLEAN_BOOLS:
        _native.clean_bools(result)
    return result


def _check_copy(reqs: Requirements, copy: Tensor) -> Tensor:
    """On a device another library has made it, and may have missed a stride or an alignment."""
    if found := reqs.find_mismatches(copy) & WRONG_LAYOUT:
        raise LayoutError(f"after a copy, {why_copied(found, copy, reqs)[0]}")
    return copy


def _recheck(planner: Planner, reqs: Requirements, tensor: Tensor) -> Tensor:
    """Copy the result if another library chose a layout that does not meet the requirements."""
    if reasons := why_copied(planner.mismatches(tensor), tensor, reqs):
        strides = reqs.copy_strides(tensor)
        if tensor._on_host:
            tensor = _copy_on_host(strides, reqs, tensor)
        else:
            tensor = _check_copy(reqs, run_all(planner.copy(strides, tensor), reqs, tensor))
        note_copy(tensor.nbytes, *reasons)
    reqs.check(tensor)
    return tensor


def _deliver(fallback: Fallback | None, reqs: Requirements, tensor: Tensor) -> Any:
    try:
        if fallback:
            return fallback.wrap(reqs.fit(tensor), reqs.options.stream)
        return reqs.deliver(tensor)
    except Exception as error:
        reqs.delivery_failed(tensor, error)
        raise
