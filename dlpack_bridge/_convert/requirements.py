"""What a call needs of a tensor. Its keywords are read here, once, and C remembers the result."""

import enum
import sys
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters import registry
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.source import GRADIENT, TRACE
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._model import device_names
from dlpack_bridge._model.device import is_host, parse_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DeviceError, LayoutError, copy_required
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.patterns import Pattern, at_rank, completed_strides
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._model.streams import Streams
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for

MISARRANGED = _native.MISMATCH_LAYOUT | _native.MISMATCH_PERMUTED | _native.MISMATCH_CONTRACT_LAYOUT
MISPLACED = MISARRANGED | _native.MISMATCH_ALIGNMENT
_UNSHAREABLE = _native.MISMATCH_READ_ONLY | _native.MISMATCH_MUTABLE | _native.MISMATCH_SHARED
_FIXED_BY_PLAIN_COPY = MISPLACED | _UNSHAREABLE
FIXED_BY_COPY = _FIXED_BY_PLAIN_COPY | _native.MISMATCH_UNCLEAN_BOOLS
_OF_THE_SOURCE = _native.MISMATCH_META | _native.MISMATCH_PEEKED | _native.MISMATCH_OFF_HOST
_UNFIXABLE = _native.MISMATCH_RANK | _native.MISMATCH_CONTRACT

COPY_WAS_ASKED_FOR = "copy=True was passed"


class Terms(NamedTuple):
    """What a `Spec` asks of the tensor itself."""

    contract: _native.Contract | None = None
    asserted: int = 0  # what they state of an opaque tensor's strides
    writable: bool = False
    strides: Pattern | None = None


class Requirements(_native.Requirements):
    """The mismatches that matter to a call, and where its result goes: to `target`, or as a Tensor.

    `may_discard` is what the source may carry although the result does not. With `stays_own`, the
    source's own framework keeps that, and makes any write.
    """

    options: Options
    target: Target | None
    terms: Terms
    looking: "Requirements | None"  # its twin for `explain`, once that has asked
    plans: dict[object, Any]  # those that the planner may use again

    def __new__(
        cls,
        options: Options,
        target: tuple[Target, _native.Target] | tuple[None, None] = (None, None),
        terms: Terms = Terms(),  # noqa: B008 - it is immutable
        *,
        keeps: tuple[DType, ...] | None = None,
        watched: int = 0,
        may_discard: int = 0,
        stays_own: bool = False,
        adapter: Adapter | None = None,
        own_type: type | None = None,
    ) -> Self:
        watched |= _OF_THE_SOURCE | _UNFIXABLE | _native.MISMATCH_DTYPE
        watched |= MISPLACED & ~_native.MISMATCH_PERMUTED
        watched |= _native.MISMATCH_ELSEWHERE if options.device else 0
        watched |= _native.MISMATCH_ALWAYS if options.stream is not None else 0
        watched |= _native.MISMATCH_CAST if keeps is not None else 0
        if options.copy and not (target[0] and target[0].copies):
            watched |= _native.MISMATCH_SHARED
        # Given strides may overlap, which the planner must rule out before it copies.
        copies_freely = options.copy is not False and not terms.strides
        replayed = _FIXED_BY_PLAIN_COPY if copies_freely else 0
        reqs = super().__new__(
            cls,
            target=target[1],
            contract=terms.contract,
            device=options.device or (0, 0),
            watched=watched,
            replayed=replayed | _native.MISMATCH_PEEKED,
            asserted=terms.asserted,
            may_discard=may_discard,
            forbids_copy=options.copy is False,
            has_stream=options.stream is not None,
            stays_own=stays_own,
            ties=not (options.copy or (target[0] and target[0].donates)),
            adapter=adapter,
            own_type=own_type,
            keeps=keeps,
        )
        reqs.options, reqs.target, reqs.terms = options, target[0], terms
        reqs.looking, reqs.plans = None, {}
        return reqs

    def dtype_for(self, dtype: DType, *, narrows: bool = False) -> DType:
        """What a source of `dtype` must become. `narrows` is for one whose dtype nobody chose."""
        options = self.options
        wanted = options.dtype or dtype
        may_narrow = options.narrow or (narrows and not options.dtype)
        if may_narrow and wanted in NARROWER and self.target and self.target.lacks(wanted):
            return NARROWER[wanted]
        return wanted

    def why_cast(self, dtype: DType, wanted: DType) -> str:
        if self.options.dtype or not self.target:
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
        return backend.adopt(tensor, backend.stream_given(tensor.device, self.options))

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


def make_options(
    device: object,
    copy: object,
    stream: object,
    consumer: Streams | None = None,
    others: Options = Options(),  # noqa: B008 - it is immutable
) -> Options:
    """Check the keywords that every call shares."""
    copy, where = check_copy_argument(copy), None if device is None else parse_device(device)
    if where and not is_host(where.type):
        backend_for(where.type).check_stream(stream, where)
    return others._replace(
        device=where,
        copy=copy,
        stream=stream,
        consumer=consumer,
        loaded_frameworks=registry.loaded_frameworks,
    )


def for_tensor(
    device: object, copy: object, stream: object, non_overlapping: bool, dense: bool
) -> Requirements:
    asserted = _native.TENSOR_ASSERTED_NON_OVERLAPPING * (non_overlapping or dense)
    terms = Terms(asserted=asserted | _native.TENSOR_ASSERTED_DENSE * dense)
    watched = _native.MISMATCH_OVERLAP * non_overlapping | _native.MISMATCH_NOT_DENSE * dense
    options = make_options(device, copy, stream)
    return Requirements(options, terms=terms, watched=watched)


def for_spec(terms: Terms, copy: object, stream: object) -> Requirements:
    if copy and terms.writable:
        raise ValueError("writable=True never copies, as writes would be lost; drop copy=True")
    options = make_options(None, False if terms.writable else copy, stream)
    return Requirements(options, terms=terms)


def for_spec_with(reqs: Requirements, copy: object, stream: object) -> Requirements:
    """A Spec's need, with the keywords of one call in place of its own."""
    options = reqs.options
    return for_spec(
        reqs.terms,
        options.copy if copy is None else copy,
        options.stream if stream is None else stream,
    )


def for_argument(reqs: Requirements) -> Requirements:
    """A Spec's need, for a tensor that is handed on in its own framework with all it carries."""
    return Requirements(
        reqs.options, terms=reqs.terms, may_discard=_native.STATE_ALL, stays_own=True
    )


AS_IT_IS = Requirements(make_options(None, None, None))
# For a caller that only reads the values, and returns nothing that is computed from them.
READING = Requirements(AS_IT_IS.options, may_discard=GRADIENT | TRACE)
# For one that only asks where the memory is.
LOOKING = Requirements(AS_IT_IS.options._replace(only_looks=True), may_discard=_native.STATE_ALL)


def is_constant(value: object) -> bool:
    """Whether an argument never changes, and keeps alive nothing that could otherwise be freed."""
    if isinstance(value, Requirements):
        return isinstance(value.options.stream, int | None)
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
