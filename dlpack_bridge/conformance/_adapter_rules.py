"""Rules for an adapter. It claims each tensor that `explain` does not refuse, which must arrive."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import dlpack_bridge as db
from dlpack_bridge.conformance import _cases as cases
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._adapted import Adapted
from dlpack_bridge.conformance._arrays import make
from dlpack_bridge.conformance._exports import opened
from dlpack_bridge.conformance._handover import Transfer, compare, make_like, ran_out_of_memory
from dlpack_bridge.conformance._imports import COPIES, Peer, expect_released, shares
from dlpack_bridge.conformance._reader import Inspection, newest_capsule
from dlpack_bridge.conformance._rule import (
    OURS,
    Case,
    Refused,
    Skipped,
    WrongRefusal,
    attempt,
    each,
    expect,
    only_if,
    rule,
)
from dlpack_bridge.conformance._values import first_address

_SOME_LAYOUTS: list[Case] = [
    {},
    cases.TRANSPOSED,
    cases.STEPPED,
    cases.CROPPED,
    cases.BROADCAST,
    cases.STEPPED_VECTOR,
    cases.REVERSED[0],
]


def _copy_keyword(library: Adapted, peer: Peer) -> bool | None:
    """By default an immutable framework gets a copy, which would leave its claims untested."""
    actions = [db.explain(peer, library.to, copy=copy).action for copy in (None, False)]
    return False if actions == ["copy", "share"] else None


def _plan(library: Adapted, peer: Peer) -> db.Plan:
    plan = db.explain(peer, library.to, copy=_copy_keyword(library, peer))
    only_if(plan.action != "refuse", f"not claimed: {' '.join(plan.reasons)[:200]}")
    return plan


def _deliver(library: Any, peer: Peer) -> Any:
    _plan(library, peer)
    try:
        return attempt(db.convert, peer, library.to, copy=_copy_keyword(library, peer))
    except Refused as refusal:
        only_if(not ran_out_of_memory(refusal, peer), "its copy would be too large")
        raise WrongRefusal(f"it is claimed, but convert raised {refusal.error}") from None


def _unwrapped(array: Any) -> Iterator[Inspection]:
    capsule = newest_capsule(attempt(db.from_dlpack, array, device="cpu"))
    yield opened(capsule)


_DELIVERY = Transfer(_deliver, _unwrapped, is_import=True)


def _without_bools(chosen: list[Case]) -> list[Case]:
    """For some targets the bridge reads every bool, which takes too long at these sizes."""
    return [case for case in chosen if case.get("dtype") != "bool"]


for _id, _text, _cases in [
    ("dtypes", "each data type", each(dtype=facts.DTYPES)),
    ("layouts", "each layout", [*cases.STRIDED, *cases.for_each_dtype(cases.REVERSED),
        *cases.ZERO_D, *cases.EMPTY, *cases.OFFSETS]),
    ("ranks", "each rank", cases.RANKS),
    ("alignment", "each alignment", cases.for_each_dtype(
        each(shape=[(6, 8), (48,)], data_shift=[1, 2, 4, 8, 16, 32, 64, 128]))),
    ("sizes", "a long axis, a far stride or a far offset",
        [*cases.LONG, *_without_bools([*cases.VAST, *cases.FAR]), *cases.FAR_OFFSETS]),
]:  # fmt: skip
    _text = f"A tensor of {_text} that the adapter claims arrives and leaves with its values."
    _how = {"text": _text, "dtypes_rule": "adapter.dtypes"}
    rule(f"adapter.{_id}", "must", OURS, *_cases, **_how)(_DELIVERY.check)


@rule("adapter.wrap-copies", "must", OURS, *_SOME_LAYOUTS)
def _wrap_copies(library: Adapted, **case: Any) -> None:
    """Unless `wrap_copies` is set, the result of `wrap` shares the memory that it was given."""
    peer = Peer.valid(library, **case)
    only_if(_plan(library, peer).action == "share", "a copy is planned")
    with warnings.catch_warnings(action="ignore", category=db.BridgeWarning):
        array = _deliver(library, peer)
    compare(library, _DELIVERY, peer, array)
    expect(shares(library, array, peer), f"explain says that it is shared, but {COPIES}")


@rule("adapter.lifetime", "must", OURS, *_SOME_LAYOUTS)
def _lifetime(library: Adapted, **case: Any) -> None:
    """The result keeps shared memory alive, and lets it go when it is dropped."""
    array = _deliver(library, peer := Peer.valid(library, **case))
    gc.collect()
    if shares(library, array, peer):
        expect(peer.deleter_calls < peer.exports, "the memory was let go while it is in use")
    del array
    expect_released(peer)


def _overwrite(array: Any, ndim: int) -> None:
    """Write zeros to the array, in each way that it allows."""
    for index in ..., (0,) * ndim:
        with suppress(Exception):
            array[index] = 0
    with suppress(Exception):
        array *= 0


@rule("adapter.read-only", "must", OURS, {}, cases.TRANSPOSED)
def _read_only(library: Adapted, **case: Any) -> None:
    """As `immutable` or `honours_read_only` claims, no write reaches read-only memory."""
    peer = Peer.valid(library, flags=facts.READ_ONLY, **case)
    before, array = peer.memory.tobytes(), _deliver(library, peer)
    compare(library, _DELIVERY, peer, array)
    _overwrite(array, peer.ndim)
    for reach in library.inner, library.to_numpy:
        with suppress(Exception):
            _overwrite(reach(array), peer.ndim)
    expect(peer.memory.tobytes() == before, "a write to the result changed read-only memory")


@rule("adapter.unwrap", "must", OURS, *each(dtype=facts.DTYPES), *cases.STRIDED,
      *cases.for_each_dtype(cases.REVERSED), *cases.ZERO_D, *cases.EMPTY, made=True)  # fmt: skip
def _unwrap(library: Adapted, **case: Any) -> None:
    """An array that the framework makes itself is imported with its values, or refused."""
    Transfer(make_like, _unwrapped, is_import=False).check(library, **case)


@rule("adapter.samples", "must", OURS, samples=True)
def _samples(library: Adapted, sample: str) -> None:
    """The framework's special arrays, such as lazy views, keep their values or are refused."""
    _DELIVERY.check_array(library, library.samples[sample]())


@rule("adapter.unwrap-copies", "must", OURS, *_SOME_LAYOUTS)
def _unwrap_copies(library: Adapted, **case: Any) -> None:
    """Unless `unwrap_copies` is set, an import with `copy=False` shares the array's memory."""
    try:
        array = make(library, **case)
    except Skipped:
        array = _deliver(library, Peer.valid(library, **case))
    tensors = [attempt(db.from_dlpack, array, copy=False) for _ in range(2)]
    addresses = {first_address(db.inspect(tensor)) for tensor in tensors}
    expect(len(addresses) == 1, "two imports with copy=False are in different memory")
