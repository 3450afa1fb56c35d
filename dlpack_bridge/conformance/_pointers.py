"""Addresses for the probe, which takes them as integers."""

from functools import cache
from typing import Any

from dlpack_bridge.abi import ffi
from dlpack_bridge.conformance import _probe


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


@cache
def static_name(name: str) -> int:
    """The address of a C string that outlives every capsule."""
    return _probe.immortal(name.encode())
