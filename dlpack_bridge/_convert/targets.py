"""The requirements of `convert`, from its target and its options."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters import registry
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.source import GRADIENT, TRACE, Source
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._convert.requirements import (
    LOOKING,
    Here,
    Requirements,
    make_options,
    on_named_device,
)
from dlpack_bridge._model.casting import value_type
from dlpack_bridge._model.contract import Contract
from dlpack_bridge._model.device import CPU, CPU_TYPE, Device
from dlpack_bridge._model.dtype import DType, scalar_types
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources.choice import is_array_like


class Like(NamedTuple):
    """What a tensor stands for as a target."""

    to: object
    device: object
    stream: object = None
    variant: str | None = None


def usual_like(cls: type, adapter: Adapter | None, source: Source) -> Like | None:
    """What a tensor of this type stands for, if `source.is_usual` holds for it."""
    if adapter is None:
        return Like("numpy", "cpu") if source.reader.read else None
    if not adapter._is_target and not source.is_proxy:
        return Like("numpy", "cpu")
    device = source.usual_device
    return (
        Like(adapter, device, None, adapter._variant_of(cls, is_instance=True)) if device else None
    )


def behind_proxy(x: Any) -> Any:
    source = _native.dispatch_entry(x).source
    return source.unwrap(x) if source.is_proxy and source.unwrap else x


def _device_of(x: object, imported: Tensor | None = None) -> Device:
    tensor = LOOKING.import_source(x) if imported is None else imported
    return CPU if tensor._on_host else tensor.device


def like(x: Any, imported: Tensor | None = None) -> object:
    """A `Like`, or `x` itself if it is no tensor."""
    if isinstance(x, str | type | ModuleType):
        return x
    x = behind_proxy(x)
    entry = _native.dispatch_entry(x)
    if entry.adapter and entry.adapter._is_target:
        source = entry.source
        device = source.device_as_target(x) if source.device_as_target else _device_of(x, imported)
        return Like(
            entry.adapter,
            device,
            source.stream_as_target(x),
            entry.adapter._variant_of(type(x), is_instance=True),
        )
    if isinstance(x, Tensor):
        return Like(Tensor, _device_of(x))
    if hasattr(x, "__dlpack__") or entry.adapter:
        if namespace := registry.namespace_of(x):
            return Like(namespace, getattr(x, "device", None))
    elif not is_array_like(x):
        return x
    return Like("numpy", "cpu")  # its library takes no tensors, and would take an array


def resolve(to: object) -> tuple[Adapter | None, Like]:
    """The target's adapter, or None if the result is a Tensor. No framework is imported yet."""
    found = to if isinstance(to, Like) else like(to)
    found = found if isinstance(found, Like) else Like(to, None)
    if isinstance(to, np.dtype) or (isinstance(to, type) and issubclass(to, np.generic)):
        raise TypeError(f"the target is a framework, and {to!r} is a dtype; pass it as dtype=")
    if isinstance(found.to, Adapter) and not isinstance(to, Adapter):
        return found.to, found
    adapter = None if found.to is Tensor else registry.for_target(found.to)
    if adapter and isinstance(to, type):
        found = found._replace(variant=adapter._variant_of(to, is_instance=False))
    return adapter, found


def for_convert(to: object, options: Options, order: Any = None) -> Requirements:
    adapter, found = resolve(to)
    if options.given_device is None:
        stream = found.stream if options.stream is None else options.stream
        options = options._replace(given_device=found.device, stream=stream)
    options = options._replace(variant=found.variant)
    return for_target(adapter, options, None if order is None else Contract(order))


def _uncast_dtypes(target: Target | None, options: Options) -> tuple[DType, ...] | None:
    """The dtypes that surely need no cast, or None if no dtype needs one."""
    doubtful: set[DType] = set()
    if options.narrow and target:
        doubtful = {dtype for dtype in NARROWER if target.withholds or target.lacks(dtype)}
    if options.dtype:
        kept = {options.dtype, value_type(options.dtype) if target else options.dtype}
    elif doubtful:
        kept = {each for dtype in scalar_types().values() for each in (dtype, value_type(dtype))}
    else:
        return None
    return tuple(kept - doubtful)


def _watched_mismatches(target: Target, options: Options) -> int:
    """Those that matter for this target, besides its dtypes, ranks, layouts and alignment."""
    watched = 0
    if target.unprotected and not options.assume_no_writes:
        watched |= _native.MISMATCH_READ_ONLY
    if target.immutable and not options.insists_on_sharing:
        watched |= _native.MISMATCH_MUTABLE
    if target.drops_early and not options.insists_on_sharing:
        watched |= _native.MISMATCH_LENT
    if target.unclean_bools != "share":
        watched |= _native.MISMATCH_UNCLEAN_BOOLS
    if CPU_TYPE not in target.devices or (target.copies and options.copy is False):
        watched |= _native.MISMATCH_ALWAYS  # the planner then refuses even a plain host tensor
    return watched


def for_target(
    adapter: Adapter | None, options: Options, contract: Contract | None = None
) -> Requirements:
    """With no adapter, the result is a Tensor."""
    build = partial(_for_target_on, adapter, options, contract)
    return on_named_device(options.given_device, adapter, build)


def _for_target_on(
    adapter: Adapter | None,
    options: Options,
    contract: Contract | None,
    device: object,
    here: Here | None,
) -> Requirements:
    copy, stream = options.copy, options.stream
    if here is None:  # otherwise `changed` needs the name, to follow it too
        options = options._replace(given_device=device)
    may_discard = GRADIENT | TRACE if options.detach else 0
    if adapter is None:
        options = make_options(device, copy, stream, others=options)
        uncast = _uncast_dtypes(None, options)
        return Requirements(
            options, contract=contract, uncast=uncast, may_discard=may_discard, here=here
        )
    streams = adapter._streams_record
    target, where = adapter._target_on(streams.device_of(stream) if device is None else device)
    options = make_options(where, copy, stream, streams, others=options)
    target = adapter._target_for(target, options, contract and contract.order)
    if adapter._wrap_check:
        target = adapter._wrap_check.applied_to(target, forbids_copy=copy is False)
    # If a framework copies all that it imports, C gives its own tensors straight back.
    asks_more = copy or options.dtype or contract or options.detach
    stays = options.device in (None, CPU) and stream is None and not asks_more
    return Requirements(
        options,
        adapter._target if target is adapter._target[0] else (target, target.compiled()),
        contract,
        watched=_watched_mismatches(target, options),
        uncast=_uncast_dtypes(target, options),
        adapter=adapter,
        own_type=target.copying_type if stays else None,
        may_discard=may_discard,
        here=here,
    )


def changed(reqs: Requirements, **changes: Any) -> Requirements:
    """The requirements of the same call of `convert`, with some of its options changed."""
    key = tuple(changes.items())
    if (found := reqs.cache.get(key)) is None:
        found = for_target(reqs.adapter, reqs.options._replace(**changes), reqs.contract)
        reqs.cache[key] = found
    return found
