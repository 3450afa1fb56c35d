"""Rules for `__dlpack__` and `__dlpack_device__`."""

import gc
import operator
import weakref
from contextlib import suppress
from typing import Any

from dlpack_bridge.conformance import _cases as cases
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _probe
from dlpack_bridge.conformance._arrays import (
    adopt,
    array_over,
    inexpressible_array,
    make,
    source_array,
    values_of,
)
from dlpack_bridge.conformance._exports import (
    STRUCTS,
    Owned,
    expect_same,
    export,
    exporter_of,
    lies_in,
    opened,
)
from dlpack_bridge.conformance._handover import EXPORT, compare
from dlpack_bridge.conformance._imports import Peer
from dlpack_bridge.conformance._leaks import expect_no_leak
from dlpack_bridge.conformance._library import Library, ordinary_shape
from dlpack_bridge.conformance._reader import NULL_STRIDES, Inspection
from dlpack_bridge.conformance._rule import (
    ARRAY_API,
    HEADER,
    OURS,
    PYTHON_SPEC,
    Refused,
    attempt,
    attempt_invalid,
    each,
    expect,
    insist,
    only_if,
    refusal_of,
    rule,
)
from dlpack_bridge.conformance._values import elements, first_address, of_array

_BOTH = each(struct=STRUCTS)
_STEPPED = each(struct=STRUCTS, stepped=[True])
_INEXPRESSIBLE = ({"dtype": ">f4"}, {"spacing": 5}, {"dtype": "datetime64[s]"})


def _export_or_buffer_error(array: Any, struct: str = "newest", **keywords: Any) -> Inspection:
    """The fields of an export. A refusal with anything but BufferError breaks the rule."""
    try:
        return opened(export(array, struct, **keywords))
    except Refused as refusal:
        expect(issubclass(refusal.kind, BufferError), f"raised {refusal.error}, not BufferError")
        raise


def _needs_keyword(array: Any, **keyword: Any) -> None:
    """Skip a producer from before the keyword existed, which consumers know by its TypeError."""
    kind = refusal_of(exporter_of(array), **dict.fromkeys(keyword))
    only_if(kind is not TypeError, f"__dlpack__ does not take {', '.join(keyword)}")


@rule("producer.capsule", "must", PYTHON_SPEC)
def _capsule(library: Library) -> None:
    """Each call on an ordinary array gives a new, rightly named capsule that holds its values."""
    array = insist(adopt, library, source := array_over(peer := Peer.valid(library)))
    expect(hasattr(array, "__dlpack__"), "the array that from_numpy made has no __dlpack__")
    first, second = insist(export, array), insist(export, array)
    expect(first is not second, "returned the same capsule twice")
    expect_same(opened(first), of_array(source))
    compare(library, EXPORT, peer, array)


@rule("producer.declared", "must", OURS, *cases.CLAIMS)
def _declared(library: Library, claim: str) -> None:
    """An array of each rank, data type and layout that the library declares is exported."""
    EXPORT.check_declared(library, claim)


@rule("producer.device", "must", ARRAY_API, python=True)
def _device(library: Library) -> None:
    """`__dlpack_device__` gives two integers, which are the device in the capsule."""
    array = make(library)
    device, seen = insist(lambda: array.__dlpack_device__()), opened(export(array))
    integers = isinstance(device, tuple) and not any(refusal_of(operator.index, n) for n in device)
    expect(integers, f"__dlpack_device__ returned {device!r}, not a pair of integers")
    expect(device == seen.device, f"__dlpack_device__ says {device}, the capsule {seen.device}")


@rule("producer.keywords", "should", ARRAY_API, *each(
    keyword=("stream", "max_version", "dl_device", "copy")), python=True)  # fmt: skip
def _keywords(library: Library, keyword: str) -> None:
    """`__dlpack__` takes `stream`, `max_version`, `dl_device` and `copy`, each of them None."""
    keywords: dict[str, Any] = {keyword: None}
    kind = refusal_of(exporter_of(make(library)), **keywords)
    expect(kind is None or issubclass(kind, BufferError), f"{keyword}=None raised {kind}")


@rule("producer.keyword-only", "should", ARRAY_API, python=True)
def _keyword_only(library: Library) -> None:
    """`__dlpack__` takes no positional argument."""
    expect(refusal_of(exporter_of(make(library)), None), "accepted a positional argument")


@rule("producer.legacy", "must", ARRAY_API, {}, {"max_version": (0, 8)}, python=True)
def _legacy(library: Library, **keywords: Any) -> None:
    """With no `max_version`, or major version 0, the answer is the legacy struct or BufferError."""
    array = make(library)
    if keywords:
        _needs_keyword(array, **keywords)
    seen = _export_or_buffer_error(array, "legacy", **keywords)
    expect(seen.version is None, f"gave version {seen.version} to a legacy consumer")


@rule(
    "producer.versioned",
    "should",
    ARRAY_API,
    *each(max_version=[(1, 0), (1, 99), (2, 0)]),
    python=True,
)
def _versioned(library: Library, max_version: tuple[int, int]) -> None:
    """A consumer that knows major version 1 is given the versioned struct."""
    call = insist if max_version[0] == 1 else attempt
    seen = opened(call(exporter_of(make(library)), max_version=max_version))
    expect(seen.version, f"gave the legacy struct for max_version={max_version}")


_RIGHT = "is exported with its own shape, type and values, or refused."
for _id, _text, _cases in [
    ("dtypes", "An array of each data type", each(dtype=facts.DTYPES)),
    (
        "strides",
        "A transposed, sliced, broadcast or reversed array",
        cases.STRIDED + cases.NEGATIVE,
    ),
    ("zero-d", "A 0-d array", cases.ZERO_D),
    ("empty", "An empty array", cases.EMPTY),
    *((name, f"An array {text}", family) for name, text, family in cases.FAMILIES),
]:
    _how: dict[str, Any] = {"text": f"{_text} {_RIGHT}", "dtypes_rule": "producer.dtypes"}
    rule(f"producer.{_id}", "must", HEADER, *_cases, made=True, **_how)(EXPORT.check)

for _id, _strategy, _check, _text in [
    ("any-layout", "layouts", EXPORT.check, "An array of a random layout"),
    (
        "any-large",
        "large_tensors",
        EXPORT.check_drawn,
        "A random array that is large or has many axes",
    ),
]:
    _how = {"text": f"{_text} {_RIGHT}", "dtypes_rule": "producer.dtypes"}
    rule(f"producer.{_id}", "must", HEADER, strategy=_strategy, **_how)(_check)


def _inexpressible(library: Library, **fault: Any) -> Any:
    return adopt(library, inexpressible_array(library, **fault), attempt_invalid)


@rule("producer.inexpressible", "must", HEADER, *_INEXPRESSIBLE, python=True)
def _inexpressible_rule(library: Library, **fault: Any) -> None:
    """A byte-swapped, oddly strided or datetime array is exported with its values, or refused."""
    EXPORT.check_array(library, _inexpressible(library, **fault))


@rule("producer.samples", "must", HEADER, samples=True, python=True)
def _samples(library: Library, sample: str) -> None:
    """The library's special arrays, such as lazy views, export their own values or are refused."""
    EXPORT.check_array(library, library.samples[sample]())


@rule("producer.errors", "must", OURS, {"stream": None}, *each(copy=[True, False, None]),
      *each(dl_device=[facts.CPU, None]), *each(max_version=[(1, 0), (1, 99), (2, 0), None]),
      {"writeable": False}, python=True)  # fmt: skip
def _errors(library: Library, writeable: bool = True, **keywords: Any) -> None:
    """No valid request raises NameError, AttributeError or their kin, or changes the values."""
    source = source_array(library)
    source.flags.writeable = writeable
    array = adopt(library, source)
    with suppress(Refused):
        capsule = export(array, "legacy" if keywords else "newest", **keywords)
        expect_same(opened(capsule), of_array(source))


@rule("producer.refusal-type", "should", ARRAY_API, *_INEXPRESSIBLE, *cases.REVERSED, python=True)
def _refusal_type(library: Library, **case: Any) -> None:
    """An array that cannot be exported is refused with BufferError."""
    array = make(library, **case) if "shape" in case else _inexpressible(library, **case)
    with suppress(Refused):
        _export_or_buffer_error(array)


@rule("producer.null-strides", "must", HEADER, *each(shape=[(4,), (2, 3), (0, 3), (0,)]))
def _null_strides(library: Library, **layout: Any) -> None:
    """From version 1.2, `strides` is NULL only when `ndim` is 0."""
    seen = opened(export(make(library, **layout)))
    only_if(seen.version and seen.version >= (1, 2), "the export is older than version 1.2")
    expect(NULL_STRIDES not in seen.problems, f"exported NULL strides as version {seen.version}")


@rule("producer.empty-data", "should", HEADER)
def _empty_data(library: Library) -> None:
    """An empty tensor's `data` is NULL."""
    empty = make(library, shape=ordinary_shape(library, 0, 3))
    expect(not opened(export(empty)).data, "data is not NULL")


@rule("producer.copy-true", "must", ARRAY_API, *_BOTH, python=True)
def _copy_true(library: Library, struct: str) -> None:
    """`copy=True` gives the same values in other memory, or is refused."""
    array = make(library)
    shared = export(array)
    copied = export(array, struct, copy=True)
    expect_same(opened(copied), values_of(library, array))
    expect(first_address(opened(copied)) != first_address(opened(shared)), "did not copy")


@rule(
    "producer.copy-false", "must", ARRAY_API, *each(struct=STRUCTS, copy=[False, None]), python=True
)
def _copy_false(library: Library, struct: str, copy: bool | None) -> None:
    """`copy=False` never copies, and `copy=None` does not copy an ordinary array."""
    array = make(library)
    capsules = [export(array, struct, copy=copy) for _ in range(2)]
    addresses = {first_address(opened(capsule)) for capsule in capsules}
    expect(len(addresses) == 1, f"two exports with copy={copy} are in different memory")


@rule("producer.copied-flag", "must", ARRAY_API, *each(copy=[True, False]), python=True)
def _copied_flag(library: Library, copy: bool) -> None:
    """IS_COPIED is set on a copy, and only on a copy."""
    seen = opened(export(make(library), "versioned", copy=copy))
    only_if(seen.version, "the legacy struct has no flags")
    wrong = "clear on a copy" if copy else "set on shared memory"
    expect(bool(seen.flags & facts.IS_COPIED) == copy, f"IS_COPIED is {wrong}")


@rule("producer.cpu-request", "should", ARRAY_API, python=True)
def _cpu_request(library: Library) -> None:
    """`dl_device=(1, 0)`, the CPU, is served."""
    array = make(library)
    _needs_keyword(array, dl_device=None)
    capsule = insist(export, array, "versioned", dl_device=facts.CPU)
    expect(opened(capsule).device == facts.CPU, "the export is not on the CPU")
    expect_same(opened(capsule), values_of(library, array))


@rule("producer.device-request", "must", ARRAY_API, *_BOTH, python=True)
def _device_request(library: Library, struct: str) -> None:
    """A `dl_device` that cannot be served raises BufferError."""
    array = make(library)
    _needs_keyword(array, dl_device=None)
    with suppress(Refused):
        device = _export_or_buffer_error(array, struct, dl_device=facts.UNSERVED).device
        expect(device == facts.UNSERVED, f"asked for device {facts.UNSERVED}, gave {device}")


@rule("producer.cpu-stream", "advice", OURS, python=True)
def _cpu_stream(library: Library) -> None:
    """A stream for host memory is refused, since the caller has mistaken the device."""
    array = make(library)
    struct = "versioned" if opened(export(array)).version else "legacy"
    expect(refusal_of(export, array, struct, stream=1), "accepted stream=1 for host memory")


@rule("producer.read-only", "advice", OURS, *_BOTH, python=True)
def _read_only(library: Library, struct: str) -> None:
    """Read-only memory is flagged, copied or refused. The legacy struct cannot flag it."""
    source = source_array(library)
    source.flags.writeable = False
    capsule = export(adopt(library, source), struct)
    seen = opened(capsule)
    protected = seen.flags & facts.READ_ONLY or not lies_in(seen, source.base)
    expect(protected, "exported read-only memory as writable")


def _outlives(library: Library, struct: str, consume: bool, **case: Any) -> None:
    case = {"shape": ordinary_shape(library, 64, 64), **case}
    source = source_array(library, **case)
    array, base = adopt(library, source), weakref.ref(source.base)
    capsule = export(array, struct)
    seen = opened(capsule)
    before, shared = elements(seen), lies_in(seen, source.base)
    holder = Owned.consume(capsule) if consume else capsule
    del source, array, capsule
    gc.collect()
    expect(not shared or base() is not None, "freed the data before the deleter was called")
    # New arrays and exports take the place of whatever was freed too early.
    others = []
    for layout in [case, {}] * 4:
        (blank := source_array(library, **layout))[...] = 0
        others.append(export(adopt(library, blank), struct))
    expect(elements(seen) == before, "the data changed before the deleter was called")
    if consume:
        expect(Owned(holder.address, str(seen.name)).seen == seen, "the struct changed")
        holder.delete()
    del others


@rule("producer.lifetime", "must", HEADER, *_BOTH,
      *({**struct, **case} for struct in _BOTH for case in cases.VARIED))  # fmt: skip
def _lifetime(library: Library, struct: str, **case: Any) -> None:
    """An export stays valid after the array has gone."""
    _outlives(library, struct, consume=False, **case)


@rule("producer.consumed", "must", PYTHON_SPEC, *_BOTH, python=True)
def _consumed(library: Library, struct: str) -> None:
    """The destructor of a renamed capsule leaves the tensor alone."""
    _outlives(library, struct, consume=True)


@rule("producer.unconsumed", "must", PYTHON_SPEC, *_BOTH, python=True)
def _unconsumed(library: Library, struct: str) -> None:
    """The destructor of a capsule that nobody consumed frees the tensor."""
    expect_no_leak(library, lambda array: opened(export(array, struct)))


@rule("producer.deleter-frees", "must", HEADER, *_BOTH, *_STEPPED)
def _deleter_frees(library: Library, struct: str, stepped: bool = False) -> None:
    """The deleter frees the tensor."""
    expect_no_leak(library, lambda array: Owned.consume(export(array, struct)).dropped(), stepped)


def _last_reference(library: Library, struct: str) -> Owned:
    owned = Owned.consume(export(make(library), struct))
    gc.collect()
    only_if(owned.seen.has_deleter, "the deleter is NULL")
    return owned


@rule("producer.deleter-thread", "must", PYTHON_SPEC, *each(
    struct=STRUCTS, how=["released", "thread"]))  # fmt: skip
def _deleter_thread(library: Library, struct: str, how: Any) -> None:
    """The deleter can be called without the GIL, also on a thread that Python has never seen."""
    _last_reference(library, struct).delete(how)


@rule(
    "producer.deleter-shutdown",
    "should",
    PYTHON_SPEC,
    {"struct": "newest"},
    shutdown=True,
    python=True,
)
def _deleter_shutdown(library: Library, struct: str) -> None:
    """The deleter can be called after the interpreter has shut down."""
    _last_reference(library, struct).delete("exit")


@rule("producer.deleter-exception", "advice", OURS, *_BOTH, python=True)
def _deleter_exception(library: Library, struct: str) -> None:
    """The deleter keeps a pending Python exception."""
    expect(_last_reference(library, struct).delete("pending"), "lost the pending exception")


@rule("producer.destructor-exception", "advice", OURS, *_BOTH, python=True)
def _destructor_exception(library: Library, struct: str) -> None:
    """The capsule's destructor keeps a pending Python exception."""
    capsules = [export(make(library), struct)]
    expect(_probe.clear_while_raising(capsules), "lost the pending exception")
