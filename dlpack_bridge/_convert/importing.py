"""What the C importer asks Python: how to import a type, and what to do in the rare cases."""

from typing import Any

import numpy as np

from dlpack_bridge._adapters import registry
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.guards import DETACH, ways_to_detach
from dlpack_bridge._adapters.source import GRADIENT, TRACE, Source
from dlpack_bridge._adapters.third_party import source_for, with_guessed_gradient
from dlpack_bridge._convert import targets
from dlpack_bridge._convert.draft import why_import_copies
from dlpack_bridge._convert.requirements import LOOKING, Requirements
from dlpack_bridge._loading import loading
from dlpack_bridge._model.array_interface import import_interface
from dlpack_bridge._model.device import CPU, METAL, from_fields, type_number
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, StreamError, copy_required
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._model.streams import UNKNOWN, Streams
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import IS_COPY, is_meta, view
from dlpack_bridge._native import (
    Capsule,
    DispatchEntry,
    StreamPolicy,
    Tensor,
    dispatch_entry,
    with_context,
)
from dlpack_bridge._sources import choice
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._base import Producer


@loading()
def entry_for(cls: type) -> DispatchEntry:
    """Called once for each type of source. C keeps the answer."""
    adapter = registry.for_type(cls)
    if adapter:
        with adapter._blaming_old_release():
            source, guards = adapter._declared(cls)
    elif (reader := choice.reader_for(cls)).read:
        source, guards = Source(reader=reader), []
    else:
        source, guards = with_guessed_gradient(cls, source_for(cls))
    export = getattr(cls, "__dlpack__", None)
    return DispatchEntry(
        adapter=adapter,
        source=source,
        guards=tuple(guards),
        streams=adapter._streams_record if adapter else UNKNOWN,
        like=targets.usual_like(cls, adapter, source),
        is_ndarray=issubclass(cls, np.ndarray) and export is np.ndarray.__dlpack__,
        has_dlpack=callable(export),
        is_target=bool(adapter and adapter._is_target),
        unwrap_copies=bool(adapter and adapter.unwrap_copies),
        adds_bool_bytes=bool(adapter and adapter._unclean_bools != "share"),
    )


def refuse_loss(x: object, reqs: Requirements) -> None:
    """Raises if a tape or a trace follows `x`, since neither would follow the result."""
    entry = dispatch_entry(x)
    tracing = entry.source.tracing
    lost = tracing.state_of(x) & ~reqs.may_discard
    name = entry.adapter and entry.adapter.name
    if lost & GRADIENT:
        raise BridgeError(
            f"{name} is recording a gradient of this tensor, which would be cut here; "
            f"if that is meant, pass {ways_to_detach(tracing.cure)}"
        )
    if lost & TRACE:
        raise BridgeError(
            f"{name} is tracing this tensor, and the trace would keep this run's values; do the "
            f"work in a custom operator or, if that is meant, pass {DETACH}"
        )


def terms_at_once(reqs: Requirements) -> tuple[int, DType | None]:
    """For the copies that the importer makes before there is a plan.

    The most bits that an element of a list may have, or 0 if no copy may be made; and the dtype
    that the result will surely have.
    """
    options, target = reqs.options, reqs.target
    if options.copy is False or options.only_looks:
        return 0, None
    if target and not options.dtype and (target.withholds or any(map(target.lacks, NARROWER))):
        return 32, None  # a wider one may be narrowed, which Python decides
    return 128, None if options.narrow else options.dtype


def note_at_once(copy: Tensor, x: object) -> Tensor:
    note_copy(copy.nbytes, *why_import_copies(LOOKING.import_source(x)))
    return copy


def arrived_as_copy(tensor: Tensor, x: object, reqs: Requirements) -> Tensor:
    reason = f"{type(x).__name__} exported a copy"
    note_copy(tensor.nbytes, reason)
    if reqs.options.copy is False:
        raise copy_required([reason])
    return tensor


def export_failed(x: object, adapter: Adapter, error: Exception) -> None:
    """Raises a clearer error, unless `error` is to stand."""
    if isinstance(error, BridgeError | MemoryError | StreamError):
        return
    cause = str(error).partition("\n")[0]
    raise BridgeError(
        f"{adapter.name} cannot export this {type(x).__name__}: {cause}{adapter._outdated}"
    ) from error


def stream_to_ask(claim: Any, exporter: Streams, owner: Streams, reqs: Requirements) -> object:
    """`claim` is what `__dlpack_device__` returned. One that makes no sense is ignored."""
    try:
        device_type, device_id = claim
        device = from_fields(type_number(device_type), int(device_id or 0))  # Paddle may give None
    except (TypeError, ValueError):
        return None
    backend = backend_for(device.type)
    return backend.stream_to_ask(device, exporter, owner, reqs.options)


def stream_policy(
    pair: tuple[int, int], exporter: Streams, owner: Streams, reqs: Requirements
) -> StreamPolicy:
    """How C orders a CUDA tensor that a framework has exported, or one of our own."""
    backend: Any = backend_for(pair[0])
    may_be_kept = bool(reqs.target and reqs.target.orders_itself)
    device = from_fields(*pair)
    found: StreamPolicy = backend.stream_policy(
        device, reqs.options, exporter, owner, may_be_kept=may_be_kept
    )
    return found


def arrived(tensor: Tensor, producer: object, reqs: Requirements) -> Tensor:
    """For a tensor on a device that has no `StreamPolicy`: any but CUDA, or one in a capsule."""
    device, options = tensor.device, reqs.options
    backend = backend_for(device.type)
    if type(producer) is Capsule:
        return reqs.adopted(tensor)
    if not isinstance(producer, Tensor):
        adapter = dispatch_entry(producer).adapter
        owner = adapter._streams_record if adapter else UNKNOWN
        tensor = with_context(tensor, Producer(_without_graph(producer), owner))
    elif options.consumer is None:  # otherwise its delivery orders it
        backend.order(tensor, backend.stream_for(device, options), default=False)
    if device.type == METAL and _needs_host_memory(reqs):
        return backend.seen_from_host(tensor)
    return tensor


def _without_graph(producer: object) -> object:
    source = dispatch_entry(producer).source
    detach = source.operations.detach
    has_storage = source.storage.owner and not source.storage.may_export_elsewhere
    return detach(producer) if detach and has_storage else producer


def _needs_host_memory(reqs: Requirements) -> bool:
    if reqs.options.device:
        return reqs.options.device == CPU
    return reqs.target is not None and METAL not in reqs.target.devices


def pointer_arrived(tensor: Tensor) -> Tensor:
    return backend_for(tensor.device.type).adopt(tensor, None)


def by_interface(x: Any, interface: object, owner: Streams, reqs: Requirements) -> Tensor:
    tensor = import_interface(x, interface)
    if reqs.options.copy is not False or not tensor.size or is_meta(tensor):
        return tensor
    # If it packs a new buffer each time, two live ones differ in address.
    is_repacked = import_interface(x, x.__array_interface__).data_ptr != tensor.data_ptr
    return view(tensor, add=IS_COPY) if is_repacked else tensor


def by_cuda_interface(x: object, interface: object, owner: Streams, reqs: Requirements) -> Tensor:
    with loading():
        from dlpack_bridge.devices._cuda_interface import import_cuda_interface
    # Importing the Tensor orders the call's stream, as for any other CUDA source.
    return reqs.import_source(import_cuda_interface(x, interface, owner))
