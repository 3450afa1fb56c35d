"""Rules for `from_dlpack`."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from dlpack_bridge.conformance import _cases as cases
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _probe
from dlpack_bridge.conformance._arrays import values_of
from dlpack_bridge.conformance._exports import export, opened
from dlpack_bridge.conformance._handover import IMPORT, compare
from dlpack_bridge.conformance._imports import (
    COPIES,
    Peer,
    expect_released,
    is_refused,
    needs_versioned,
    shares,
    take,
    take_invalid,
)
from dlpack_bridge.conformance._leaks import eventually
from dlpack_bridge.conformance._library import Library
from dlpack_bridge.conformance._rule import (
    ARRAY_API,
    HEADER,
    OURS,
    PYTHON_SPEC,
    Case,
    Level,
    Refused,
    Skipped,
    each,
    expect,
    insist,
    only_if,
    refusal_of,
    rule,
)
from dlpack_bridge.conformance._values import first_address

_BOTH: tuple[Case, ...] = ({"version": "legacy"}, {})
_VARIED = (*cases.VARIED, {"flags": facts.READ_ONLY}, {"byte_offset": 256})
# Valid tensors that most libraries refuse.
_UNSERVED: Case = {"device": facts.UNSERVED}
_OPAQUE: Case = {"dtype": (3, 64, 1)}
_FLOAT6: Case = {"dtype": (15, 6, 1), "shape": (8,)}


@rule("consumer.plain", "must", ARRAY_API)
def _plain(library: Library, via: str = "protocol", **spec: Any) -> None:
    """A row-major float32 matrix, or the nearest that the library declares, is imported."""
    peer = Peer.valid(library, **spec)
    compare(library, IMPORT, peer, insist(take, library, peer.offer(via)))


@rule("consumer.declared", "must", OURS, *cases.CLAIMS)
def _declared(library: Library, claim: str) -> None:
    """A tensor of each rank, data type and layout that the library declares is imported."""
    IMPORT.check_declared(library, claim)


@rule("consumer.asks-version", "should", ARRAY_API, python=True)
def _asks_version(library: Library) -> None:
    """The consumer passes `max_version`, so that it can be told of read-only memory."""
    take(library, peer := Peer.valid(library))
    expect(peer.gave_versioned, f"asked for the legacy struct first: {list(peer.requests)}")


@rule("consumer.legacy", "should", ARRAY_API, {"version": "legacy"}, {"via": "old"}, python=True)
def _legacy(library: Library, **spec: Any) -> None:
    """The legacy struct is imported, even if `max_version` was passed or raised TypeError."""
    _plain(library, **spec)


@rule("consumer.minor-version", "should", HEADER, *each(version=[(1, 0), (1, 99)]))
def _minor_version(library: Library, **spec: Any) -> None:
    """An older or newer minor version is imported if every value in it is known."""
    needs_versioned(library)
    _plain(library, only_versioned=True, **spec)


@rule("consumer.major-version", "must", HEADER, *each(via=["protocol", "unasked", "capsule"]),
      {"via": "protocol", "major": 257})  # fmt: skip
def _major_version(library: Library, via: str, major: int = 2) -> None:
    """Another major version is refused, and its deleter runs once."""
    needs_versioned(library, via)
    peer = Peer.invalid(library, version=(major, 0), only_versioned=True)
    expect(is_refused(library, peer.offer(via)), f"accepted major version {major}")
    expect_released(peer)


@rule("consumer.cpu-stream", "must", ARRAY_API, python=True)
def _cpu_stream(library: Library) -> None:
    """For host memory, `stream` is None or left out."""
    take(library, peer := Peer.valid(library))
    for request in peer.requests:
        expect(request.get("stream") is None, f"passed stream={request.get('stream')}")


def _vectors(*dtypes: tuple[int, int, int]) -> list[Case]:
    return each(dtype=dtypes, shape=[(8,)])


_DTYPE_RULES = "consumer.dtypes, consumer.extended-dtypes or consumer.sub-byte"
_VERSIONS = [
    *each(version=[(1, 0), (1, 1), facts.NEWEST, (1, 99)], only_versioned=[True]),
    *each(flags=[facts.READ_ONLY, facts.IS_COPIED], only_versioned=[True]),
]
_VALID: list[tuple[str, Level, str, list[Case]]] = [
    ("dtypes", "must", "A tensor of each standard data type", each(dtype=facts.STANDARD_DTYPES)),
    ("extended-dtypes", "must", "A tensor of bfloat16, float8 or half-precision complex",
        each(dtype=facts.EXTENDED_DTYPES)),
    ("sub-byte", "must", "A packed or padded tensor of a sub-byte type",
        [*each(dtype=facts.SUBBYTE_DTYPES), *_vectors((17, 4, 1), (17, 4, 2), (15, 6, 1)),
         {"dtype": (17, 4, 1), "shape": (8,), "flags": facts.PADDED, "fill": "bool"}]),
    ("lanes", "must", "A tensor of a vector type", _vectors((2, 32, 2), (0, 8, 4), (1, 8, 257))),
    ("versions", "must", "A tensor of any minor version, read-only or copied,",
        [{**case, **layout} for case in _VERSIONS
         for layout in ({}, cases.TRANSPOSED, cases.STEPPED_VECTOR)]),
    ("strides", "must", "A transposed, sliced, broadcast or overlapping tensor", cases.STRIDED),
    ("negative-strides", "must", "A tensor with a negative stride", cases.NEGATIVE),
    ("null-strides", "must", "A tensor from before version 1.2 with NULL strides",
        [*cases.for_each_dtype(each(version=["legacy", (1, 1)], strides=[None])),
         *each(version=[(1, 1)], strides=[None], rank=[1, 3, 9, 33]),
         *each(version=[(1, 1)], strides=[None], shape=[(2, 2**16 + 6), (2, 2**32 + 6)])]),
    ("byte-offset", "must", "A tensor that starts at `data + byte_offset`",
        [*cases.OFFSETS, *({**case, "byte_offset": 256} for case in cases.VARIED)]),
    ("far-offset", "must", "A tensor with a `byte_offset` past 2^16, 2^31 or 2^32",
        cases.FAR_OFFSETS),
    ("zero-d", "must", "A 0-d tensor, whose shape and strides may be NULL,",
        [*cases.ZERO_D, {"shape": None, "strides": None}]),
    ("empty", "must", "An empty tensor, with or without data,",
        [*cases.EMPTY, *each(shape=[(0,), (2, 0, 3)], data=[None])]),
    *((name, "must", f"A tensor {text}", family) for name, text, family in cases.FAMILIES),
    ("alignment", "should", "A tensor whose `data` is not 256-byte aligned",
        each(data_shift=[16, 4, 1])),
]  # fmt: skip
for _id, _level, _text, _cases in _VALID:
    _text += " is imported and exported again with its values, or refused."
    if not {"version", "flags"} & {name for case in _cases for name in case}:
        _cases = cases.in_both_structs(_cases)
    _blamed = None if _id in ("sub-byte", "lanes") else _DTYPE_RULES
    _register = rule(f"consumer.{_id}", _level, HEADER, *_cases, text=_text, dtypes_rule=_blamed)
    _register(IMPORT.check)

for _id, _strategy, _text in [
    ("any-tensor", "tensors", "A random valid tensor"),
    ("any-large", "large_tensors", "A random tensor with many axes, a long one or a far stride"),
]:
    _text += " is imported and exported again with its values, or refused."
    _how = {"strategy": _strategy, "dtypes_rule": _DTYPE_RULES}
    rule(f"consumer.{_id}", "must", HEADER, text=_text, **_how)(IMPORT.check_drawn)


@rule("consumer.errors", "must", OURS, _UNSERVED, _OPAQUE, *each(data_shift=[16, 1]),
      *each(via=["old", "unasked", "capsule"]), *each(copy=[True, False, None]))  # fmt: skip
def _errors(library: Library, via: str = "protocol", **case: Any) -> None:
    """However a valid tensor is offered, it raises no NameError, AttributeError or their kin."""
    keywords = {"copy": case.pop("copy")} if "copy" in case else {}
    with suppress(Refused):
        take(library, Peer.valid(library, **case).offer(via), **keywords)


@rule("consumer.device", "should", ARRAY_API)
def _device(library: Library) -> None:
    """Memory of a device that the consumer cannot use is refused, or stays on that device."""
    with suppress(Refused):
        array = take(library, Peer.valid(library, device=facts.UNSERVED))
        device = getattr(array, "__dlpack_device__", lambda: facts.UNSERVED)()
        wrong = f"took memory of device {facts.UNSERVED} for that of {device}"
        expect(tuple(device) == facts.UNSERVED, wrong)


@rule("consumer.producer-error", "should", ARRAY_API, python=True)
def _producer_error(library: Library) -> None:
    """The producer's BufferError reaches the caller."""
    kind = refusal_of(take_invalid, library, Peer.valid(library, returns="raise"))
    expect(kind and issubclass(kind, BufferError), f"the caller got {kind}, not BufferError")


@rule("consumer.not-a-producer", "should", ARRAY_API, python=True)
def _not_a_producer(library: Library) -> None:
    """An object without `__dlpack__` raises AttributeError."""
    kind = refusal_of(take_invalid, library, object())
    expect(kind and issubclass(kind, AttributeError), f"the caller got {kind}, not AttributeError")


@rule("consumer.copy", "must", ARRAY_API, *each(copy=[True, False], via=["protocol", "old"]),
      *({"copy": copy, "via": "protocol", **layout} for copy in (True, False)
        for layout in (cases.TRANSPOSED, cases.BROADCAST, cases.STEPPED_VECTOR)),
      python=True)  # fmt: skip
def _copy(library: Library, copy: bool, via: str, **layout: Any) -> None:
    """`copy=True` gives private memory and `copy=False` shared memory, or they are refused."""
    peer = Peer.valid(library, **layout)
    array = take(library, peer.offer(via), copy=copy)
    compare(library, IMPORT, peer, array)
    wrong = "shares the producer's memory" if copy else "is a copy"
    expect(shares(library, array, peer) != copy, f"the result of copy={copy} {wrong}")


@rule("consumer.read-only", "should", ARRAY_API)
def _read_only(library: Library) -> None:
    """Read-only memory is imported, even by a consumer that cannot enforce the flag."""
    needs_versioned(library)
    _plain(library, flags=facts.READ_ONLY)


@rule("consumer.forwards-flags", "advice", OURS, *each(
    flags=[facts.READ_ONLY, facts.IS_COPIED], via=["protocol", "capsule"]))  # fmt: skip
def _forwards_flags(library: Library, flags: int, via: str) -> None:
    """Exporting imported memory again keeps READ_ONLY and clears IS_COPIED."""
    needs_versioned(library, via)
    peer = Peer.valid(library, flags=flags, only_versioned=True)
    array = take(library, peer.offer(via))
    seen = opened(export(array))
    if first_address(seen) == peer.data:
        expect(seen.flags & facts.READ_ONLY or flags != facts.READ_ONLY, "lost READ_ONLY")
        expect(not seen.flags & facts.IS_COPIED, "passed IS_COPIED on although it keeps the memory")


@rule("consumer.renames", "must", PYTHON_SPEC, *_BOTH, python=True)
def _renames(library: Library, **spec: Any) -> None:
    """A consumed capsule is renamed to `used_dltensor` or `used_dltensor_versioned`."""
    capsules = []

    class Keeping(Peer):
        def _capsule(self, version: tuple[int, ...] | None) -> Any:
            capsules.append(super()._capsule(version))
            return capsules[-1]

    peer = Keeping.valid(library, **spec)
    _array = take(library, peer)
    name, _ = _probe.open_capsule(capsules[-1]) or (None, 0)
    expected = b"used_dltensor_versioned" if peer.gave_versioned else b"used_dltensor"
    expect(name == expected, f"the capsule is named {name!r}, not {expected!r}")


@rule("consumer.deletes-once", "must", PYTHON_SPEC, *_BOTH, {"shape": (0, 3)}, {"via": "capsule"},
      *_VARIED)  # fmt: skip
def _deletes_once(library: Library, via: str = "protocol", **spec: Any) -> None:
    """The deleter runs exactly once, by the time that the array has gone."""
    peer = Peer.valid(library, **spec)
    take(library, peer.offer(via))
    expect_released(peer)


@rule("consumer.keeps-alive", "must", HEADER, *_BOTH, *_VARIED)
def _keeps_alive(library: Library, **spec: Any) -> None:
    """The deleter does not run while the array, or an export of it, uses the memory."""
    array = take(library, peer := Peer.valid(library, **spec))
    gc.collect()
    only_if(shares(library, array, peer), COPIES)
    expect(peer.deleter_calls < peer.exports, "called the deleter while the array is in use")
    with suppress(Skipped):
        capsule = export(array)
        del array
        gc.collect()
        is_lent = first_address(opened(capsule)) == first_address(peer.seen())
        expect(
            peer.deleter_calls < peer.exports or not is_lent,
            "called the deleter while an export of the array is in use",
        )


@rule("consumer.null-deleter", "must", HEADER, *_BOTH)
def _null_deleter(library: Library, **spec: Any) -> None:
    """A tensor with a NULL deleter can be imported and dropped."""
    IMPORT.check(library, deleter=False, **spec)
    gc.collect()


@rule("consumer.null-context", "must", HEADER, *_BOTH)
def _null_context(library: Library, **spec: Any) -> None:
    """The deleter runs although `manager_ctx` is NULL."""
    _deletes_once(library, manager_ctx=False, **spec)


@rule("consumer.refusal-deletes", "must", PYTHON_SPEC, _UNSERVED, _OPAQUE, _FLOAT6, *cases.VARIED)
def _refusal_deletes(library: Library, **spec: Any) -> None:
    """After a refusal the deleter still runs once, from the consumer or from the capsule."""
    is_refused(library, peer := Peer.valid(library, **spec))
    only_if(peer.exports, "the library asked for no capsule")
    expect_released(peer)


@rule("consumer.used-capsule", "must", PYTHON_SPEC, *[
    {"version": version, "name": name, "via": via}
    for version, name in [("legacy", "used_dltensor"), ((1, 3), "used_dltensor_versioned"),
                          ("legacy", "other")]
    for via in ("unasked", "capsule")], python=True)  # fmt: skip
def _used_capsule(library: Library, via: str, **spec: Any) -> None:
    """A capsule that has been consumed, or has a foreign name, is refused and left alone."""
    peer = Peer.valid(library, **spec)
    expect(is_refused(library, peer.offer(via)), f"accepted a capsule named {spec['name']}")
    gc.collect()
    expect(not peer.deleter_calls, "called the deleter of a tensor that it does not own")


def _refuses(library: Library, **spec: Any) -> None:
    if "flags" in spec:
        needs_versioned(library)
    peer = Peer.invalid(library, **spec)
    problem = " ".join(peer.seen().problems) or "__dlpack__ returned no capsule."
    expect(is_refused(library, peer), f"accepted a malformed tensor: {problem}")


_MALFORMED: list[tuple[str, Level, str, list[Case]]] = [
    ("sub-byte-bits", "must", "An FP4 or FP6 type with the wrong `bits`",
        _vectors((17, 8, 1), (15, 8, 1), (16, 4, 1))),
    ("bad-ndim", "advice", "A negative or absurd `ndim`", each(ndim=[-1, 2**31 - 1])),
    ("bad-shape", "advice", "A NULL shape or a negative extent",
        [{"shape": None, "ndim": 2}, {"shape": (-2, 3)}]),
    ("overflow", "advice", "A size, span or address that overflows 64 bits",
        [{"shape": (2**32, 2**32)}, {"shape": (2**62,)}, {"shape": (5,), "strides": (2**62,)},
         {"shape": (2,), "strides": (-(2**63),)}, {"byte_offset": 2**64 - 64}]),
    ("null-data", "advice", "NULL data for a tensor that has elements", [{"data": None}]),
    ("bad-dtype", "advice", "An undefined data type",
        each(dtype=[(200, 32, 1), (0, 0, 1), (2, 24, 1), (10, 16, 1), (6, 32, 1), (2, 32, 0)])),
    ("bad-device", "advice", "An undefined device", each(device=[(99, 0), (1, -1)])),
    ("bad-flags", "advice", "An undefined flag, which may change the layout,",
        [{"version": (1, 99), "flags": 1 << 40}]),
    ("not-a-capsule", "advice", "A result of `__dlpack__` that is no capsule",
        [{"returns": "none"}]),
]  # fmt: skip
for _id, _level, _text, _cases in _MALFORMED:
    _source, _python = HEADER if _level == "must" else OURS, _id == "not-a-capsule"
    _text += " is refused."
    rule(f"consumer.{_id}", _level, _source, *_cases, text=_text, python=_python)(_refuses)


@rule("consumer.any-malformed", "advice", OURS, strategy="malformed_tensors")
def _any_malformed(library: Library, **spec: Any) -> None:
    """A random malformed tensor is refused."""
    _refuses(library, **spec)


@rule("consumer.own-shape", "advice", OURS)
def _own_shape(library: Library) -> None:
    """The shape is copied on import, since some producers point into a tensor that can change."""
    array = take(library, peer := Peer.valid(library))
    only_if(peer.deleter_calls < peer.exports, "the library lets the struct go at once")
    peer.last_export.dl_tensor.shape[0] -= 1
    expect(values_of(library, array).shape == peer.shape, "the array's shape followed the struct's")


@rule("consumer.pending-exception", "advice", OURS, {}, _OPAQUE, _FLOAT6, {"version": (2, 0)},
      python=True)  # fmt: skip
def _pending_exception(library: Library, **spec: Any) -> None:
    """A pending exception, or a refusal's own, survives a deleter that clears it."""
    peer = Peer.valid(library, deleter="clears-error", **spec)
    if spec:
        is_refused(library, peer)
    else:
        expect(_probe.clear_while_raising([take(library, peer)]), "lost the pending exception")


@rule("consumer.releases-producer", "advice", OURS, {}, _OPAQUE, python=True)
def _releases_producer(library: Library, **spec: Any) -> None:
    """No reference to the producer outlives the array or the refusal."""
    peer = Peer.valid(library, **spec)
    before = sys.getrefcount(peer)
    for _ in range(20):
        is_refused(library, peer)
    expect(eventually(lambda: sys.getrefcount(peer) <= before + 1), "leaked the producer")


@rule("consumer.threads", "advice", OURS)
def _threads(library: Library) -> None:
    """Arrays can be imported on several threads at once and dropped on another."""
    take(library, Peer.valid(library))
    peers = [Peer.valid(library) for _ in range(64)]
    with ThreadPoolExecutor(4) as pool:
        arrays = list(pool.map(lambda peer: insist(take, library, peer), peers))
    del arrays
    for peer in peers:
        expect_released(peer)


@rule("consumer.long-chain", "advice", OURS)
def _long_chain(library: Library) -> None:
    """Releasing a chain of 10,000 imports of imports ends, within a 512 KiB stack."""
    arrays = [take(library, Peer.valid(library))]
    export(arrays[0])
    for _ in range(10_000):
        arrays[0] = take(library, arrays[0])
    previous = threading.stack_size(512 << 10)
    thread = threading.Thread(target=arrays.clear)
    thread.start()
    threading.stack_size(previous)
    thread.join()


_KEPT_UNTIL_SHUTDOWN: list[Any] = []


@rule("consumer.shutdown", "advice", OURS, shutdown=True, python=True)
def _shutdown(library: Library) -> None:
    """The interpreter exits cleanly while imported arrays are alive."""
    _KEPT_UNTIL_SHUTDOWN.append(take(library, Peer.valid(library)))


def _needs_table(library: Library) -> None:
    take(library, control := Peer.with_table().valid(library))
    only_if(control.table_calls, "the library does not import through a producer's table")


def _through_table(library: Library, producer: type[Peer]) -> None:
    array = insist(take, library, peer := producer.valid(library))
    compare(library, IMPORT, peer, array)
    if peer.table_calls and shares(library, array, peer):
        expect(peer.deleter_calls < peer.exports, "keeps memory that it only borrowed")
    del array
    expect_released(peer)


@rule("consumer.table", "must", HEADER, {}, {"missing": facts.OPTIONAL_SLOTS})
def _table(library: Library, **table: Any) -> None:
    """An import through the C exchange table owns its tensor and needs no optional slot."""
    _needs_table(library)
    _through_table(library, Peer.with_table(**table))


@rule("consumer.table-version", "must", HEADER, {}, {"older": (1, 3)})
def _table_version(library: Library, **table: Any) -> None:
    """No slot is called in a table of another major version."""
    _needs_table(library)
    is_refused(library, Peer.with_table((2, 0), **table).valid(library))


@rule("consumer.table-null-slot", "advice", OURS)
def _table_null_slot(library: Library) -> None:
    """A table that lacks a required slot is passed over for `__dlpack__`."""
    _needs_table(library)
    _through_table(library, Peer.with_table(missing=facts.SLOTS))


@rule("consumer.table-subclass", "advice", OURS)
def _table_subclass(library: Library) -> None:
    """An inherited table does not bypass a subclass's own `__dlpack__`."""
    _needs_table(library)

    def refuse(self: Peer, **_: Any) -> None:
        raise BufferError("the subclass refuses")

    subclass: Any = type("Subclass", (Peer.with_table(),), {"__dlpack__": refuse})
    expect(is_refused(library, subclass.valid(library)), "bypassed the subclass's __dlpack__")
