"""A careful consumer, with which the rules ask for a library's exports and read them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _probe
from dlpack_bridge.conformance._pointers import address_of, managed_at, static_name
from dlpack_bridge.conformance._reader import (
    NULL_STRIDES,
    Inspection,
    inspect,
    newest_capsule,
    read_managed,
)
from dlpack_bridge.conformance._rule import (
    Refused,
    attempt,
    expect,
    only_if,
)
from dlpack_bridge.conformance._values import (
    Values,
    expect_equal,
    first_address,
    of_tensor,
)

if TYPE_CHECKING:
    from dlpack_bridge.conformance._probe import _How

STRUCTS = ("legacy", "versioned")


def exporter_of(array: Any) -> Any:
    only_if(hasattr(array, "__dlpack__"), "the array has no __dlpack__")
    return array.__dlpack__


def export(array: Any, struct: str = "newest", **keywords: Any) -> Any:
    """Ask for a "legacy" or "versioned" capsule, or the "newest" that the producer has."""
    exporter = exporter_of(array)
    if struct == "newest":
        return attempt(newest_capsule, array)
    if struct == "versioned":
        keywords["max_version"] = facts.NEWEST
    return attempt(exporter, **keywords)


def exports_of(array: Any) -> Iterator[Inspection]:
    """An export in each struct that the array gives. Raises Refused if it gives none."""
    capsules = []
    for struct in STRUCTS:
        with suppress(Refused):
            capsules.append(export(array, struct))
    for capsule in capsules or [export(array)]:
        yield opened(capsule)


def copy_of(array: Any) -> Iterator[Inspection]:
    """The export with `copy=True`, or nothing if the array refuses that."""
    with suppress(Refused):
        capsule = export(array, "versioned", copy=True)
        yield opened(capsule)


def sound(seen: Inspection) -> Inspection:
    problems = [problem for problem in seen.problems if problem != NULL_STRIDES]
    expect(not problems, f"exported a malformed tensor: {' '.join(problems)}")
    return seen


def opened(capsule: Any) -> Inspection:
    expect(_probe.open_capsule(capsule), f"__dlpack__ returned {type(capsule)}, not a capsule")
    return sound(inspect(capsule))


def lies_in(seen: Inspection, base: Any) -> bool:
    return bool(0 <= first_address(seen) - base.ctypes.data < base.nbytes)


def expect_same(seen: Inspection, values: Values) -> None:
    expect_equal(of_tensor(seen), values, "exported", f" (strides {seen.strides})")


class Owned:
    """A managed tensor that the suite has taken over, and whose deleter it must call."""

    def __init__(self, address: int, name: str = facts.VERSIONED_NAME) -> None:
        self.address, self.seen = address, sound(read_managed(address, name))
        self._deleter = address_of(managed_at(address, name != facts.LEGACY_NAME).deleter)

    @classmethod
    def consume(cls, capsule: Any) -> "Owned":
        name, contents = opened(capsule).name, _probe.open_capsule(capsule)
        assert name
        assert contents
        _probe.rename_capsule(capsule, static_name(f"used_{name}"))
        return cls(contents[1], name)

    def delete(self, how: "_How" = "held") -> bool:
        """Call the deleter. With "pending", say whether the exception survived it."""
        return not self._deleter or _probe.call_deleter(self._deleter, self.address, how)

    def dropped(self, how: "_How" = "held") -> Inspection:
        """Call the deleter, and return the fields that the tensor had."""
        self.delete(how)
        return self.seen
