"""What one call requires of a tensor. It is built once from the arguments, and C remembers it."""

import enum
import sys
from collections.abc import Callable
from functools import cache, partial
from types import MethodType, ModuleType
from typing import Any, Self, TypeAlias

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters import registry
from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.source import GRADIENT, TRACE
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._model import device_names
from dlpack_bridge._model.caches import keep
from dlpack_bridge._model.contract import Contract
from dlpack_bridge._model.device import CPU, Device, is_host, known_device, parse_device
from dlpack_bridge._model.dtype import DType, is_dtype_class
from dlpack_bridge._model.errors import BridgeError, DeviceError, LayoutError, copy_required
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.patterns import completed_strides
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._model.streams import Streams, handle_of
from dlpack_bridge._model.views import LINEAR
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for

# Groups of the bits that `find_mismatches` gives. conversion.h says what each bit means.
WRONG_STRIDES = _native.MISMATCH_LAYOUT | _native.MISMATCH_CONTRACT_LAYOUT
WRONG_LAYOUT = WRONG_STRIDES | _native.MISMATCH_ALIGNMENT
_UNSHAREABLE = _native.MISMATCH_READ_ONLY | _native.MISMATCH_MUTABLE | _native.MISMATCH_SHARED
FIXED_BY_COPY = WRONG_LAYOUT | _UNSHAREABLE | _native.MISMATCH_UNCLEAN_BOOLS | _native.MISMATCH_LENT
NOT_READABLE = _native.MISMATCH_META | _native.MISMATCH_PEEKED | _native.MISMATCH_OFF_HOST
FAILS_CONTRACT = _native.MISMATCH_CONTRACT | _native.MISMATCH_CONTRACT_LAYOUT
_NEVER_FIXED = _native.MISMATCH_RANK | _native.MISMATCH_CONTRACT
_ALWAYS_WATCHED = NOT_READABLE | WRONG_LAYOUT | _NEVER_FIXED | _native.MISMATCH_DTYPE
_PLANS_KEPT = 64


class Requirements(_native.Requirements):
    """The mismatches that matter to a call, and where its result goes: to `target`, or as a Tensor.

    `watched` adds mismatches to those that always matter. `uncast` lists the dtypes that surely
    need no cast, or is None if none needs one. `asserted` are the flags that the caller states
    of an opaque tensor. `may_discard` is the autograd and tracing state that the result may lack.
    With `stays_own` the source's framework keeps that state, and makes any write.
    """

    options: Options
    target: Target | None
    cache: dict[object, Any]  # variants of itself, and plans that can be used again

    def __new__(
        cls,
        options: Options,
        target: tuple[Target, _native.Target] | tuple[None, None] = (None, None),
        contract: Contract | None = None,
        *,
        watched: int = 0,
        uncast: tuple[DType, ...] | None = None,
        asserted: int = 0,
        may_discard: int = 0,
        stays_own: bool = False,
        adapter: Adapter | None = None,
        own_type: type | None = None,
        here: "Here | None" = None,
    ) -> Self:
        target_copies = bool(target[0] and target[0].copies)
        if options.device:
            watched |= _native.MISMATCH_ELSEWHERE
        if options.stream is not None:
            watched |= _native.MISMATCH_ALWAYS
        if uncast is not None:
            watched |= _native.MISMATCH_CAST
        if options.copy and not target_copies:
            watched |= _native.MISMATCH_SHARED
        if contract and (contract.order is not None or contract.strides is not None):
            asserted |= LINEAR
        if contract and contract.writable:
            asserted |= _native.TENSOR_ASSERTED_NON_OVERLAPPING
        replayed = _native.MISMATCH_PEEKED
        # A contract's strides may overlap, which only the planner rules out before it copies.
        if options.copy is not False and not (contract and contract.strides):
            replayed |= WRONG_LAYOUT | _UNSHAREABLE | _native.MISMATCH_CAST
        reqs = super().__new__(
            cls,
            target=target[1],
            contract=contract,
            device=options.device or (0, 0),
            watched=watched | _ALWAYS_WATCHED,
            replayed=replayed,
            asserted=asserted,
            may_discard=may_discard,
            forbids_copy=options.copy is False,
            has_stream=options.stream is not None,
            stays_own=stays_own,
            target_copies=target_copies,
            ties=not (options.copy or (target[0] and target[0].donates)),
            adapter=adapter,
            own_type=own_type,
            uncast=uncast,
            narrows_by_setting=bool(options.narrow and target[0] and target[0].withholds),
            here=here,
            for_sharing=options.for_sharing,
        )
        reqs.options, reqs.target, reqs.cache = options, target[0], {}
        return reqs

    @property
    def load(self) -> Callable[[object], Tensor]:
        """The importer, for a source's items and columns."""
        return MethodType(_native.import_part, self)

    @property
    def cast_dtype(self) -> DType | None:
        """What the call casts every source to."""
        return self.options.dtype and self.dtype_for(self.options.dtype)

    def now(self) -> "Requirements":
        """Itself or, if its device has no number, the same for the device that is current."""
        return self.here() if self.here else self

    def remember(self, key: object, plan: object) -> None:
        keep(self.cache, key, plan, _PLANS_KEPT)

    def for_owner(self, copy: bool | None) -> "Requirements":
        """Only the contract, for a tensor that stays in its framework with its gradient."""
        if (found := self.cache.get(key := ("owner", copy))) is None:
            options = make_options(None, copy, self.options.stream)
            found = self.cache[key] = Requirements(
                options, contract=self.contract, may_discard=_native.STATE_ALL, stays_own=True
            )
        return found

    def dtype_for(self, dtype: DType, *, narrows: bool = False) -> DType:
        """What a source of `dtype` must become. `narrows` is for a list, which has no dtype."""
        options = self.options
        required = options.dtype or dtype
        may_narrow = options.narrow or (narrows and not options.dtype)
        if may_narrow and required in NARROWER and self.target and self.target.lacks(required):
            return NARROWER[required]
        return required

    def copy_strides(self, tensor: Tensor, /) -> tuple[int, ...]:
        if self.contract and self.contract.strides:
            return completed_strides(tensor.shape, self.contract.strides)
        return super().copy_strides(tensor)

    def adopted(self, tensor: Tensor) -> Tensor:
        """Take over the tensor of a bare capsule, whose stream only the caller can name."""
        backend = backend_for(tensor.device.type)
        return backend.adopt(tensor, backend.stream_given(tensor.device, self.options))

    def delivery_failed(self, tensor: Tensor, error: Exception) -> None:
        """Raises a clearer error, unless `error` is to stand."""
        if tensor._on_host or not self.target or isinstance(error, BridgeError | MemoryError):
            return
        # Most often the framework was built without support for the device.
        message = f"{self.target.name} cannot take memory on {tensor.device}: {error}"
        raise DeviceError(message) from error

    def copy_forbidden(self, reasons: list[str]) -> BridgeError:
        if self.contract and self.contract.writable:
            return LayoutError(f"{reasons[0]}; writes to a copy would be lost, so none is made")
        return copy_required(reasons)


Here: TypeAlias = Callable[[], Requirements]


def on_named_device(
    device: object, adapter: Adapter | None, build: Callable[[object, Here | None], Requirements]
) -> Requirements:
    """Requirements for the device as the target means it. `build` makes them for one device.

    A name with no number stands for the device that is current at each call.
    """
    if adapter and isinstance(device, str):
        device = adapter._device_named(device)
    named = known_device(device) if device_names.lacks_number(device) else None
    if named is None or is_host(named.type):
        return build(device, None)
    current: Callable[[], int]
    if not isinstance(device, str):
        if type(device).__module__ != "torch":  # no other framework's object follows its setting
            return build(device, None)
        current = partial(device_names.current_id, device)
    elif adapter:
        current = adapter._current_device(named.type)
    else:
        current = backend_for(named.type).current_device()
    on = cache(lambda number: build(Device(named.type, number), None))
    return build(Device(named.type, current()), lambda: on(current()))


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
    if stream is not None and not others.is_strict:
        stream = handle_of(stream)
    if where and not is_host(where.type):
        backend_for(where.type).checked_stream(stream, where, is_strict=others.is_strict)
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
    """For `from_dlpack`."""
    watched = asserted = 0
    if non_overlapping:
        watched, asserted = _native.MISMATCH_OVERLAP, _native.TENSOR_ASSERTED_NON_OVERLAPPING
    if dense:
        watched, asserted = watched | _native.MISMATCH_NOT_DENSE, LINEAR

    def build(device: object, here: Here | None) -> Requirements:
        options = make_options(device, copy, stream)
        return Requirements(options, watched=watched, asserted=asserted, here=here)

    return on_named_device(device, None, build)


def for_contract(contract: Contract, copy: object, stream: object) -> Requirements:
    if copy and contract.writable:
        raise ValueError("writable=True never copies, as writes would be lost; drop copy=True")
    options = make_options(None, False if contract.writable else copy, stream)
    return Requirements(options, contract=contract)


def overridden(reqs: Requirements, copy: object, stream: object) -> Requirements:
    """For `Spec.require`, whose keywords take the place of the Spec's own."""
    options = reqs.options
    return for_contract(
        reqs.contract,
        options.copy if copy is None else copy,
        options.stream if stream is None else stream,
    )


AS_IT_IS = Requirements(make_options(None, None, None))
# For a caller that only reads the values, and returns nothing that is computed from them.
READING = Requirements(AS_IT_IS.options._replace(only_reads=True), may_discard=GRADIENT | TRACE)
ON_HOST = Requirements(AS_IT_IS.options._replace(device=CPU), may_discard=_native.STATE_ALL)
# For one that only asks where the memory is.
LOOKING = Requirements(AS_IT_IS.options._replace(only_looks=True), may_discard=_native.STATE_ALL)


def is_constant(value: object) -> bool:
    """Whether C may keep an argument in its cache: it never changes, and stays alive anyway."""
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
    return (is_dtype_class(cls) or isinstance(value, enum.Enum)) and is_constant(cls)
