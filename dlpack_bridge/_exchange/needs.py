"""What a call needs of a tensor. Its keywords are read here, once, and C remembers the result."""

import enum
import sys
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters import registry
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.records import GRADIENT, TRACE, Target
from dlpack_bridge._model import device_names
from dlpack_bridge._model.device import is_host, parse_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DeviceError, LayoutError, copy_required
from dlpack_bridge._model.patterns import Pattern, at_rank, completed_strides
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for
from dlpack_bridge.devices._request import Request, Streams

MISARRANGED = _native.OBSTACLE_LAYOUT | _native.OBSTACLE_PERMUTED | _native.OBSTACLE_MENDABLE_BREACH
MISPLACED = MISARRANGED | _native.OBSTACLE_ALIGNMENT
_UNSHAREABLE = _native.OBSTACLE_READ_ONLY | _native.OBSTACLE_MUTABLE | _native.OBSTACLE_SHARED
_MENDED_BY_PLAIN_COPY = MISPLACED | _UNSHAREABLE
MENDED_BY_COPY = _MENDED_BY_PLAIN_COPY | _native.OBSTACLE_UNCLEAN_BOOLS
_OF_THE_SOURCE = _native.OBSTACLE_OUTLINE | _native.OBSTACLE_PEEKED | _native.OBSTACLE_OFF_HOST
_NEVER_MENDED = _native.OBSTACLE_RANK | _native.OBSTACLE_BREACH

COPY_WAS_ASKED_FOR = "copy=True was passed"


class Terms(NamedTuple):
    """What a `Spec` asks of the tensor itself."""

    contract: _native.Contract | None = None
    vouched: int = 0  # what they state of an opaque tensor's strides
    writable: bool = False
    strides: Pattern | None = None


class Keywords(NamedTuple):
    """The keywords of `convert`."""

    device: object = None
    copy: object = None
    stream: object = None
    assume_no_writes: bool = False
    dtype: DType | None = None
    narrow: bool = False
    detach: bool = False
    order: Any = None  # a Spec with only that term
    lends: bool = False  # the result is used only during a call, while the source stays as it is
    only_looks: bool = False  # no source may be computed or used up


class Need(_native.Need):
    """The obstacles that matter to a call, and where its result goes: to `target`, or as a Tensor.

    `leaves` is what the source may carry although the result does not. With `stays_own`, the
    source's own framework keeps that, and makes any write.
    """

    request: Request
    target: Target | None
    terms: Terms
    keywords: Keywords
    looking: "Need | None"  # its twin for `explain`, once that has asked
    plans: dict[object, Any]  # those that the planner may use again

    def __new__(
        cls,
        request: Request,
        target: tuple[Target, _native.Target] | tuple[None, None] = (None, None),
        terms: Terms = Terms(),  # noqa: B008 - it is immutable
        *,
        keywords: Keywords = Keywords(),  # noqa: B008
        keeps: tuple[DType, ...] | None = None,
        watched: int = 0,
        leaves: int = 0,
        stays_own: bool = False,
        adapter: Adapter | None = None,
        own_type: type | None = None,
    ) -> Self:
        watched |= _OF_THE_SOURCE | _NEVER_MENDED | _native.OBSTACLE_DTYPE
        watched |= MISPLACED & ~_native.OBSTACLE_PERMUTED
        watched |= _native.OBSTACLE_ELSEWHERE if request.device else 0
        watched |= _native.OBSTACLE_ALWAYS if request.stream is not None else 0
        watched |= _native.OBSTACLE_CAST if keeps is not None else 0
        if request.copy and not (target[0] and target[0].copies):
            watched |= _native.OBSTACLE_SHARED
        # Given strides may overlap, which the planner must rule out before it copies.
        copies_freely = request.copy is not False and not terms.strides
        replayed = _MENDED_BY_PLAIN_COPY if copies_freely else 0
        need = super().__new__(
            cls,
            target=target[1],
            contract=terms.contract,
            device=request.device or (0, 0),
            watched=watched,
            replayed=replayed | _native.OBSTACLE_PEEKED,
            vouched=terms.vouched,
            leaves=leaves,
            forbids_copy=request.copy is False,
            has_stream=request.stream is not None,
            stays_own=stays_own,
            ties=not (request.copy or (target[0] and target[0].donates)),
            adapter=adapter,
            own_type=own_type,
            keeps=keeps,
        )
        need.request, need.target, need.terms = request, target[0], terms
        need.keywords, need.looking, need.plans = keywords, None, {}
        return need

    def dtype_for(self, dtype: DType, *, narrows: bool = False) -> DType:
        """What a source of `dtype` must become. `narrows` is for one whose dtype nobody chose."""
        keywords = self.keywords
        wanted = keywords.dtype or dtype
        may_narrow = keywords.narrow or (narrows and not keywords.dtype)
        if may_narrow and wanted in NARROWER and self.target and self.target.lacks(wanted):
            return NARROWER[wanted]
        return wanted

    def why_cast(self, dtype: DType, wanted: DType) -> str:
        if self.keywords.dtype or not self.target:
            return f"the tensor is {dtype}, and {wanted} was asked for"
        return f"{self.target.name} lacks {dtype}, so it is narrowed to {wanted}"

    def copy_strides(self, tensor: Tensor, /) -> tuple[int, ...]:
        if not self.terms.strides:
            return super().copy_strides(tensor)
        pattern = at_rank(self.terms.strides, tensor.ndim)
        return completed_strides(tensor.shape, pattern)

    def adopted(self, tensor: Tensor) -> Tensor:
        """Take over the tensor of a bare capsule, whose stream only the caller can name."""
        backend = backend_for(tensor.device.type)
        return backend.adopt(tensor, backend.stream_given(tensor.device, self.request))

    def delivery_failed(self, tensor: Tensor, error: Exception) -> NoReturn:
        if tensor._on_host or not self.target or isinstance(error, BridgeError | MemoryError):
            try:
                raise error
            finally:
                del error  # its traceback holds this frame
        # Most often the framework was built without support for the device.
        message = f"{self.target.name} cannot take memory on {tensor.device}: {error}"
        raise DeviceError(message) from error

    def copy_forbidden(self, reasons: list[str]) -> BridgeError:
        if self.terms.writable:
            return LayoutError(f"{reasons[0]}; writes to a copy would be lost, so none is made")
        return copy_required(reasons)


def check_copy_argument(copy: object) -> bool | None:
    if copy is not None and not isinstance(copy, bool):
        raise TypeError(f"copy must be None, True or False, not {copy!r}")
    return copy


def make_request(
    device: object, copy: object, stream: object, consumer: Streams | None = None
) -> Request:
    """Check the keywords that every call shares."""
    copy, where = check_copy_argument(copy), None if device is None else parse_device(device)
    if where and not is_host(where.type):
        backend_for(where.type).check_stream(stream, where)
    return Request(where, copy, stream, consumer, registry.loaded_frameworks)


def for_tensor(
    device: object, copy: object, stream: object, non_overlapping: bool, dense: bool
) -> Need:
    vouched = _native.TENSOR_VOUCHED_OVERLAP * (non_overlapping or dense)
    terms = Terms(vouched=vouched | _native.TENSOR_VOUCHED_DENSE * dense)
    watched = _native.OBSTACLE_OVERLAP * non_overlapping | _native.OBSTACLE_NOT_DENSE * dense
    request = make_request(device, copy, stream)
    return Need(request, terms=terms, watched=watched)


def for_spec(terms: Terms, copy: object, stream: object) -> Need:
    if copy and terms.writable:
        raise ValueError("writable=True never copies, as writes would be lost; drop copy=True")
    request = make_request(None, False if terms.writable else copy, stream)
    return Need(request, terms=terms)


def for_spec_with(need: Need, copy: object, stream: object) -> Need:
    """A Spec's need, with the keywords of one call in place of its own."""
    request = need.request
    return for_spec(
        need.terms,
        request.copy if copy is None else copy,
        request.stream if stream is None else stream,
    )


def for_argument(need: Need) -> Need:
    """A Spec's need, for a tensor that is handed on in its own framework with all it carries."""
    return Need(need.request, terms=need.terms, leaves=_native.CARRIED_ALL, stays_own=True)


AS_IT_IS = Need(make_request(None, None, None))
# For a caller that only reads the values, and returns nothing that is computed from them.
READING = Need(AS_IT_IS.request, leaves=GRADIENT | TRACE)
# For one that only asks where the memory is.
LOOKING = Need(AS_IT_IS.request, keywords=Keywords(only_looks=True), leaves=_native.CARRIED_ALL)


def is_constant(value: object) -> bool:
    """Whether an argument never changes, and keeps alive nothing that could otherwise be freed."""
    if isinstance(value, Need):
        return isinstance(value.request.stream, int | None)
    if value is ... or device_names.is_canonical(value):
        return True
    if isinstance(value, Adapter):  # replacing one empties the cache
        return registry.is_current(value)
    if isinstance(value, np.dtype):
        return value.metadata is None
    if isinstance(value, ModuleType):
        return sys.modules.get(value.__name__) is value
    if isinstance(value, type):
        return getattr(sys.modules.get(value.__module__), value.__name__, None) is value
    cls = type(value)
    is_dtype = cls.__name__.lower().endswith(("dtype", "datatype"))
    return (is_dtype or isinstance(value, enum.Enum)) and is_constant(cls)
