"""Between cffi's pointers and the integers that the probe takes and gives."""

from functools import cache
from typing import Any

from dlpack_bridge.abi import ffi
from dlpack_bridge.conformance import _probe


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def managed_at(address: int, is_versioned: bool) -> Any:
    return ffi.cast("DLManagedTensorVersioned *" if is_versioned else "DLManagedTensor *", address)


@cache
def static_name(name: str) -> int:
    """The address of a C string that outlives every capsule."""
    return _probe.immortal(name.encode())
