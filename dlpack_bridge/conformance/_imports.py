"""Tools for the rules: producers to import from, and checks on what a consumer made of them."""

from typing import Any

from dlpack_bridge.abi import ffi
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._exports import elements, eventually, export, opened, values_of
from dlpack_bridge.conformance._forge import Forged
from dlpack_bridge.conformance._library import Library
from dlpack_bridge.conformance._reader import Inspection, read_tensor
from dlpack_bridge.conformance._rule import Refused, Skipped, attempt, expect, only_if


class Peer(Forged):
    """A forged producer that negotiates as the specification says, and counts its exports."""

    def __init__(self, **spec: Any) -> None:
        super().__init__(**spec)
        self.spec, self.exports = spec, 0
        self.last_export: Any = None
        self.gave_versioned = False

    def __dlpack__(self, **keywords: Any) -> Any:
        if self._returns != "capsule":
            return super().__dlpack__(**keywords)
        self.requests.append(keywords)
        if unknown := keywords.keys() - {"stream", "max_version", "dl_device", "copy"}:
            raise TypeError(f"__dlpack__ got unexpected keywords {sorted(unknown)}")
        if tuple(keywords.get("dl_device") or self.device) != self.device:
            raise BufferError("the forged producer cannot change device")
        version = self.version if (keywords.get("max_version") or (0,))[0] else None
        if version is None and self.flags & ~facts.IS_COPIED:
            raise BufferError("the legacy struct cannot carry the flags")
        if keywords.get("copy"):
            copy = Forged(**self.spec)
            copy.flags |= facts.IS_COPIED
            return copy._capsule(version)
        return self._capsule(version)

    def _export(self, version: tuple[int, ...] | None) -> int:
        address = super()._export(version)
        struct = "DLManagedTensor *" if version is None else "DLManagedTensorVersioned *"
        self.last_export, self.gave_versioned = ffi.cast(struct, address), version is not None
        self.exports += 1
        return address

    def offer(self, via: str) -> Any:
        """What to hand to the consumer for each way of importing."""
        if via == "capsule":
            return self.capsule()
        return {"protocol": self, "old": _Old(self), "unasked": _Unasked(self)}[via]

    def seen(self) -> Inspection:
        return read_tensor(self._plain, Inspection(None, flags=self.flags))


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


def take(library: Library, x: Any, **keywords: Any) -> Any:
    if library.from_dlpack is None:
        raise Skipped("the library is not a consumer")
    return attempt(library.from_dlpack, x, **keywords)


def needs_versioned(library: Library, via: str = "protocol") -> None:
    """Skip unless a sound versioned tensor gets in this way: a refusal would prove nothing."""
    control = Peer()
    take(library, control.offer(via))
    only_if(control.gave_versioned, "the library asks only for the legacy struct")


def reexport(array: Any) -> Any:
    only_if(hasattr(array, "__dlpack__"), "the library is not a producer")
    return export(array)


def expect_values(library: Library, array: Any, peer: Peer) -> None:
    """Check an import through `to_numpy` or, for a type that NumPy lacks, by exporting it again."""
    expected = peer.seen()
    name = facts.dtype_name(peer.dtype)
    if name not in facts.STANDARD_DTYPES:
        expect_same_export(array, expected)
        return
    values = values_of(library, array)
    expect(values.dtype.name == name, f"imported {name} as {values.dtype.name}")
    expect(values.shape == (peer.shape or ()), f"imported shape {peer.shape} as {values.shape}")
    expect(values.tobytes() == elements(expected), "imported wrong values")


def expect_same_export(array: Any, expected: Inspection) -> None:
    capsule = reexport(array)
    seen = opened(capsule)
    assert seen.dtype
    assert expected.dtype
    # Lanes may have become an axis, so the scalar type and the bytes are compared.
    name, found = facts.dtype_name(expected.dtype), facts.dtype_name(seen.dtype)
    expect(seen.dtype[:2] == expected.dtype[:2], f"imported {name} as {found}")
    expect(elements(seen) == elements(expected), f"imported wrong values of {name}")


def shares(library: Library, array: Any, peer: Peer) -> bool:
    before = values_of(library, array).tobytes()
    peer.memory ^= 1
    after = values_of(library, array).tobytes()
    peer.memory ^= 1
    return before != after


def expect_released(peer: Peer) -> None:
    eventually(lambda: peer.deleter_calls >= peer.exports)
    calls, exports = peer.deleter_calls, peer.exports
    expect(calls == exports, f"the deleter ran {calls} times for {exports} export(s)")


def is_refused(library: Library, x: Any) -> bool:
    try:
        take(library, x)
    except Refused:
        return True
    return False
