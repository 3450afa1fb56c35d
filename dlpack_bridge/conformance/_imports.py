"""The producers that the rules import from, and checks on what a consumer made of them."""

from typing import Any, Self

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._arrays import values_of
from dlpack_bridge.conformance._forge import Forged
from dlpack_bridge.conformance._leaks import eventually
from dlpack_bridge.conformance._library import Library, completed, valid_spec
from dlpack_bridge.conformance._pointers import address_of, managed_at
from dlpack_bridge.conformance._reader import Inspection, read_tensor
from dlpack_bridge.conformance._rule import (
    Inapplicable,
    Refused,
    Skipped,
    attempt,
    attempt_invalid,
    attempt_with_capsule,
    expect,
    refusal_of,
)

COPIES = "a write to the producer's memory does not show in the imported array"


class Peer(Forged):
    """A forged producer that negotiates as the specification says, and counts its exports."""

    def __init__(self, *, only_versioned: bool = False, **spec: Any) -> None:
        super().__init__(**spec)
        self.spec, self.exports, self.only_versioned = spec, 0, only_versioned
        self.last_export: Any = None
        self.gave_versioned = False

    @classmethod
    def valid(cls, library: Library, **case: Any) -> Self:
        """What the case leaves open is as in the library's ordinary tensor."""
        return cls(**valid_spec(library, case))

    @classmethod
    def invalid(cls, library: Library, **case: Any) -> Self:
        return cls(**completed(library, case))

    def __dlpack__(self, **keywords: Any) -> Any:
        if self._returns != "capsule":
            return super().__dlpack__(**keywords)
        self.requests.append(keywords)
        if unknown := keywords.keys() - {"stream", "max_version", "dl_device", "copy"}:
            raise TypeError(f"__dlpack__ got unexpected keywords {sorted(unknown)}")
        if tuple(keywords.get("dl_device") or self.device) != self.device:
            raise BufferError("the forged producer cannot change device")
        version = self.version if (keywords.get("max_version") or (0,))[0] else None
        if version is None and self.only_versioned:
            raise BufferError("the forged producer has only the versioned struct")
        if version is None and self.flags & ~facts.IS_COPIED:
            raise BufferError("the legacy struct cannot carry the flags")
        if keywords.get("copy"):
            copy = Forged(**self.spec)
            copy.flags |= facts.IS_COPIED
            return copy._capsule(version)
        return self._capsule(version)

    def _export(self, version: tuple[int, ...] | None) -> int:
        address = super()._export(version)
        self.gave_versioned = version is not None
        self.last_export = managed_at(address, self.gave_versioned)
        self.exports += 1
        return address

    def offer(self, via: str) -> Any:
        """What to hand to the consumer for each way of importing."""
        if via == "capsule":
            return self.capsule()
        return {"protocol": self, "old": _Old(self), "unasked": _Unasked(self)}[via]

    def seen(self) -> Inspection:
        return read_tensor(address_of(self._plain), Inspection(None, flags=self.flags))


class _Old:
    """A producer from before `max_version`, `dl_device` and `copy`."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return self.peer.__dlpack__(stream=stream)

    def __dlpack_device__(self) -> tuple[int, ...]:
        return self.peer.device


class _Unasked(_Old):
    """A producer that gives its own version, whatever was asked for."""

    def __dlpack__(self, **_: Any) -> Any:
        return self.peer.capsule()


def _importer(library: Library) -> Any:
    if library.from_dlpack is None:
        raise Inapplicable("the library is described without from_dlpack")
    return library.from_dlpack


def take(library: Library, x: Any, **keywords: Any) -> Any:
    call = attempt if hasattr(x, "__dlpack__") else attempt_with_capsule
    return call(_importer(library), x, **keywords)


def take_invalid(library: Library, x: Any) -> Any:
    return attempt_invalid(_importer(library), x)


def needs_versioned(library: Library, via: str = "protocol") -> None:
    """Skip unless a sound versioned tensor gets in this way: a refusal would prove nothing.

    Some libraries ask for the versioned struct only once the legacy one is refused, so the rule's
    own peer must be `only_versioned` too.
    """
    control = Peer.valid(library, only_versioned=True)
    try:
        take(library, control.offer(via))
    except Refused as refusal:
        if control.requests and not control.exports:
            raise Skipped("the library asks only for the legacy struct") from None
        way = "as a bare capsule" if via == "capsule" else "from a producer"
        raise Skipped(f"a sound versioned tensor {way} is {refusal}") from None


def shares(library: Library, array: Any, peer: Peer) -> bool:
    before = values_of(library, array).read(None)
    peer.memory ^= 1
    after = values_of(library, array).read(None)
    peer.memory ^= 1
    return before != after


def expect_released(peer: Peer) -> None:
    eventually(lambda: peer.deleter_calls >= peer.exports)
    calls, exports = peer.deleter_calls, peer.exports
    expect(calls == exports, f"the deleter ran {calls} times for {exports} export(s)")


def is_refused(library: Library, x: Any) -> bool:
    return refusal_of(take_invalid, library, x) is not None
