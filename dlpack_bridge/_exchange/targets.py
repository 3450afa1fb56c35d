"""What `convert` needs: its `to`, and the keywords that say what the result must be."""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters import registry
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.records import GRADIENT, TRACE, Source, Target
from dlpack_bridge._exchange.contracts import Spec
from dlpack_bridge._exchange.needs import LOOKING, Keywords, Need, Terms, make_request
from dlpack_bridge._model.casting import value_type
from dlpack_bridge._model.device import CPU, CPU_TYPE, Device
from dlpack_bridge._model.dtype import DType, scalar_types
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources.choice import is_array_like


class Like(NamedTuple):
    """What a tensor stands for as a target."""

    to: object
    device: object
    stream: object = None


def usual_like(adapter: Adapter | None, source: Source) -> Like | None:
    """What a tensor of this type stands for, if `source.is_usual` holds for it."""
    if adapter and not adapter._is_target and not source.is_proxy:
        return Like("numpy", "cpu")
    return Like(adapter, source.usual_device) if source.usual_device else None


def behind_proxy(x: Any) -> Any:
    source = _native.route_of(x).source
    return source.unwrap(x) if source.is_proxy and source.unwrap else x


def _device_of(x: object, imported: Tensor | None = None) -> Device:
    tensor = LOOKING.import_source(x) if imported is None else imported
    return CPU if tensor._on_host else tensor.device


def like(x: Any, imported: Tensor | None = None) -> object:
    """A `Like`, or `x` itself if it is no tensor."""
    if isinstance(x, str | type | ModuleType):
        return x
    x = behind_proxy(x)
    route = _native.route_of(x)
    if route.adapter and route.adapter._is_target:
        source = route.source
        device = source.device_as_target(x) if source.device_as_target else _device_of(x, imported)
        return Like(route.adapter, device, source.stream_as_target(x))
    if isinstance(x, Tensor):
        return Like(Tensor, _device_of(x))
    if hasattr(x, "__dlpack__") or route.adapter:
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
    return None if found.to is Tensor else registry.for_target(found.to), found


def for_convert(to: object, keywords: Keywords, order: Any = None) -> Need:
    adapter, found = resolve(to)
    if keywords.device is None:
        stream = found.stream if keywords.stream is None else keywords.stream
        keywords = keywords._replace(device=found.device, stream=stream)
    if order is not None:
        keywords = keywords._replace(order=Spec(order))
    return for_target(adapter, keywords)


def _kept_dtypes(target: Target | None, keywords: Keywords) -> tuple[DType, ...] | None:
    """The dtypes that surely need no cast, or None if no dtype needs one."""
    doubtful: set[DType] = set()
    if keywords.narrow and target:
        doubtful = {dtype for dtype in NARROWER if target.withholds or target.lacks(dtype)}
    if keywords.dtype:
        kept = {keywords.dtype, value_type(keywords.dtype) if target else keywords.dtype}
    elif doubtful:
        kept = {each for dtype in scalar_types().values() for each in (dtype, value_type(dtype))}
    else:
        return None
    return tuple(kept - doubtful)


def _may_be_permuted(target: Target, keywords: Keywords) -> bool:
    if target.misreads_permuted:
        return False
    names_order = keywords.order and keywords.order._order != "dense"
    return bool(not target.prefers_row_major or names_order or _insists_on_sharing(keywords))


def _insists_on_sharing(keywords: Keywords) -> bool:
    return keywords.copy is False or keywords.assume_no_writes or keywords.lends


def _obstacles(target: Target, keywords: Keywords) -> int:
    """Those that are watched beyond the target's own tests."""
    watched = 0
    if target.unprotected and not keywords.assume_no_writes:
        watched |= _native.OBSTACLE_READ_ONLY
    if target.immutable and not _insists_on_sharing(keywords):
        watched |= _native.OBSTACLE_MUTABLE
    if not _may_be_permuted(target, keywords):
        watched |= _native.OBSTACLE_PERMUTED
    if target.unclean_bools != "share":
        watched |= _native.OBSTACLE_UNCLEAN_BOOLS
    if CPU_TYPE not in target.devices or (target.copies and keywords.copy is False):
        watched |= _native.OBSTACLE_ALWAYS
    if target.copies:
        watched |= _native.OBSTACLE_TRACKED
    return watched


def for_target(adapter: Adapter | None, keywords: Keywords) -> Need:
    """With no adapter, the result is a Tensor."""
    device, copy, stream = keywords.device, keywords.copy, keywords.stream
    terms: Terms = keywords.order._need.terms if keywords.order else Terms()
    leaves = GRADIENT | TRACE if keywords.detach else 0
    common: dict[str, Any] = {"keywords": keywords, "leaves": leaves}
    if adapter is None:
        request = make_request(device, copy, stream)
        return Need(request, terms=terms, keeps=_kept_dtypes(None, keywords), **common)
    streams = adapter._streams_record
    target, where = adapter._target_on(streams.device_of(stream) if device is None else device)
    request = make_request(where, copy, stream, streams)
    if adapter._wrap_check:
        target = adapter._wrap_check.applied_to(target, forbids_copy=copy is False)
    # Importing a copying framework's own tensor would only cost it a copy.
    asks_more = copy or keywords.dtype or keywords.order or keywords.detach
    stays = request.device in (None, CPU) and stream is None and not asks_more
    return Need(
        request,
        adapter._target if target is adapter._target[0] else (target, target.compiled()),
        terms,
        watched=_obstacles(target, keywords),
        keeps=_kept_dtypes(target, keywords),
        adapter=adapter,
        own_type=target.copying_type if stays else None,
        **common,
    )


def changed(need: Need, **keywords: Any) -> Need:
    return for_target(need.adapter, need.keywords._replace(**keywords))
