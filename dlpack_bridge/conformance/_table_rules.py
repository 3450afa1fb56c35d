"""Rules for a library's own C exchange table, `__dlpack_c_exchange_api__`."""

from collections.abc import Iterator
from typing import Any

from dlpack_bridge.abi import ffi
from dlpack_bridge.conformance import _cases as cases
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _probe
from dlpack_bridge.conformance._arrays import make
from dlpack_bridge.conformance._exports import Owned, sound
from dlpack_bridge.conformance._handover import Transfer, make_like
from dlpack_bridge.conformance._imports import Peer, expect_released
from dlpack_bridge.conformance._leaks import expect_no_leak
from dlpack_bridge.conformance._library import Library
from dlpack_bridge.conformance._pointers import address_of
from dlpack_bridge.conformance._reader import Inspection, read_tensor
from dlpack_bridge.conformance._rule import (
    HEADER,
    OURS,
    Inapplicable,
    Refused,
    Skipped,
    attempt,
    attempt_invalid,
    each,
    expect,
    only_if,
    refusal_of,
    rule,
)
from dlpack_bridge.conformance._values import first_address

_ATTRIBUTE = "__dlpack_c_exchange_api__"
_ALLOCATE, _EXPORT, _IMPORT, _BORROW, _STREAM = facts.SLOTS
_CASES = (*each(dtype=facts.DTYPES), *cases.EVERYTHING)
_UNDEFINED_DTYPE = (200, 32, 1)


def _table_of(array: Any) -> Any:
    if not hasattr(array, _ATTRIBUTE):
        raise Inapplicable("the library's arrays have no C exchange table")
    expect(hasattr(type(array), _ATTRIBUTE), "the table is on the instance, not on the type")
    capsule = getattr(type(array), _ATTRIBUTE)
    name, address = _probe.open_capsule(capsule) or (None, 0)
    expect(
        name == facts.TABLE_NAME.encode(), f"found {capsule!r}, not a {facts.TABLE_NAME} capsule"
    )
    header = ffi.cast("DLPackExchangeAPIHeader *", address)
    while header and header.version.major > 1:
        header = header.prev_api
    only_if(header, "the table is newer than the suite")
    expect(header.version.major == 1, "the table's major version is 0")
    return ffi.cast("DLPackExchangeAPI *", header)


def _slot(array: Any, name: str) -> int:
    address = address_of(getattr(_table_of(array), name))
    if not address:
        raise Inapplicable(f"the table's {name} is NULL")
    return address


def _raise(error: BaseException) -> None:
    raise error


def _judge_status(status: int, error: BaseException | None, is_valid: bool = True) -> None:
    expect(status in (0, -1), f"a slot returned {status}, not 0 or -1")
    expect((status == -1) == (error is not None), f"a slot returned {status} and raised {error!r}")
    if isinstance(error, Exception):
        (attempt if is_valid else attempt_invalid)(_raise, error)


def _call(array: Any, name: str, source: int, out: Any, is_valid: bool = True) -> Any:
    _judge_status(*_probe.call_slot(_slot(array, name), source, address_of(out)), is_valid)
    return out


def _export(array: Any) -> Owned:
    managed = _call(array, _EXPORT, id(array), ffi.new("void **"))[0]
    expect(managed, "the slot returned 0 and no tensor")
    return Owned(address_of(managed))


def _import(library: Library, peer: Peer) -> Any:
    array, out = make(library), ffi.new("void **")
    _slot(array, _IMPORT)  # Skip before the export below, which nothing else would free.
    _call(array, _IMPORT, peer._export(peer.version), out, not peer.seen().problems)
    expect(out[0], "the slot returned 0 and no object")
    return _probe.steal_object(address_of(out[0]))


def _owned(array: Any) -> Iterator[Inspection]:
    owned = _export(array)
    yield owned.seen
    owned.delete()


def _borrowed(array: Any) -> Iterator[Inspection]:
    tensor = _call(array, _BORROW, id(array), ffi.new("DLTensor *"))
    yield sound(read_tensor(address_of(tensor), Inspection(None)))


@rule("table.header", "must", HEADER)
def _header(library: Library) -> None:
    """The table is a `dlpack_exchange_api` capsule on the type, with its four required slots."""
    table = _table_of(make(library))
    required = [slot for slot in facts.SLOTS if slot not in facts.OPTIONAL_SLOTS]
    missing = [slot for slot in required if not getattr(table, slot)]
    expect(not missing, f"required slots are NULL: {', '.join(missing)}")


@rule("table.export", "must", HEADER, *_CASES, made=True)
def _export_rule(library: Library, **case: Any) -> None:
    """`managed_tensor_from_py_object_no_sync` gives the array's values, or -1 and an exception."""
    Transfer(make_like, _owned, is_import=False).check(library, **case)


@rule("table.borrow", "must", HEADER, *_CASES, made=True)
def _borrow(library: Library, **case: Any) -> None:
    """`dltensor_from_py_object_no_sync` gives the array's values, or -1 and an exception."""
    Transfer(make_like, _borrowed, is_import=False).check(library, **case)


@rule("table.samples", "must", HEADER, samples=True)
def _samples(library: Library, sample: str) -> None:
    """The table gives the library's special arrays their own values, or refuses them."""
    array = library.samples[sample]()
    slots = (_owned, _borrowed) if getattr(_table_of(array), _BORROW) else (_owned,)
    refusals = []
    for exits in slots:
        try:
            Transfer(make_like, exits, is_import=False).check_array(library, array)
        except Refused as refusal:  # The other slot may still give wrong values.
            refusals.append(str(refusal))
    if refusals:
        raise Skipped(refusals[0])


@rule("table.export-frees", "must", HEADER)
def _export_frees(library: Library) -> None:
    """The deleter of a tensor from the table frees it."""
    expect_no_leak(library, lambda array: _export(array).dropped("released"))


@rule("table.import", "must", HEADER, *_CASES, *cases.OFFSETS, *cases.FAR_OFFSETS)
def _import_rule(library: Library, **case: Any) -> None:
    """`managed_tensor_to_py_object_no_sync` keeps the values and calls the deleter once."""
    taken = []

    def enter(library: Library, peer: Peer) -> Any:
        array = _import(library, peer)
        taken.append(peer)
        return array

    Transfer(enter, _owned, is_import=True).check(library, **case)
    for peer in taken:
        expect_released(peer)


@rule("table.import-error", "must", HEADER)
def _import_error(library: Library) -> None:
    """A failed import returns -1 with a Python exception set."""
    only_if(refusal_of(_import, library, Peer(dtype=_UNDEFINED_DTYPE)), "the import did not fail")


@rule("table.import-refusal", "advice", OURS)
def _import_refusal(library: Library) -> None:
    """A failed import calls the deleter, since the caller has given the tensor away."""
    peer = Peer(dtype=_UNDEFINED_DTYPE)
    only_if(refusal_of(_import, library, peer), "it did not fail")
    expect_released(peer)


def _allocate(library: Library, **spec: Any) -> Owned:
    array, errors = make(library), []
    _slot(array, _ALLOCATE)  # Skips the rule if the slot is NULL.

    def set_error(_: Any, kind: Any, message: Any) -> None:
        errors.append(b": ".join(ffi.string(text) for text in (kind, message) if text))

    # The allocator reads only dtype, ndim, shape and device.
    prototype = Peer(strides=None, data=None, byte_offset=12, **spec)
    out = ffi.new("DLManagedTensorVersioned **")
    callback = ffi.callback("void(void *, const char *, const char *)", set_error)
    status = getattr(_table_of(array), _ALLOCATE)(prototype._plain, out, ffi.NULL, callback)
    expect(len(errors) == (status != 0), f"returned {status} after {len(errors)} SetError calls")
    _judge_status(status, RuntimeError(errors[0].decode(errors="replace")) if errors else None)
    expect(out[0], "the slot returned 0 and no tensor")
    return Owned(address_of(out[0]))


@rule("table.allocate", "must", HEADER, *each(shape=[(2, 3), (), (0, 3)], dtype=[(0, 32, 1)]))
def _allocate_rule(library: Library, shape: tuple[int, ...], dtype: tuple[int, ...]) -> None:
    """`managed_tensor_allocator` gives writable memory of the prototype's shape and type."""
    owned = _allocate(library, shape=shape, dtype=dtype)
    seen = owned.seen
    found, expected = (seen.shape or (), seen.dtype, seen.device), (shape, dtype, facts.CPU)
    expect(found == expected, f"asked for {expected}, got {found}")
    expect(not seen.flags & facts.READ_ONLY, "allocated read-only memory")
    if 0 not in shape:
        ffi.memmove(ffi.cast("char *", first_address(seen)), bytes(4), 4)
    owned.delete()


@rule(
    "table.allocate-error", "must", HEADER, {"device": facts.UNSERVED}, {"dtype": _UNDEFINED_DTYPE}
)
def _allocate_error(library: Library, **spec: Any) -> None:
    """A failed allocation returns -1 and calls `SetError` once."""
    only_if(refusal_of(_allocate, library, **spec), "the allocation did not fail")


@rule("table.stream", "must", HEADER)
def _stream(library: Library) -> None:
    """`current_work_stream` for the CPU returns 0, or -1 with a Python exception set."""
    slot, out = _slot(make(library), _STREAM), ffi.new("void **")
    _judge_status(*_probe.call_stream_slot(slot, *facts.CPU, address_of(out)))
