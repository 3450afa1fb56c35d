"""Where memory is."""

import enum
import functools
import operator
from typing import Any, NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._model import device_names
from dlpack_bridge._model.public import public

CPU_TYPE, CUDA, CUDA_HOST, OPENCL, METAL, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 4, 8, 10, 11, 13
EXT_DEV, ONEAPI, MAIA = 12, 14, 17
_MAX_ID = 2**31 - 1


@public
class Device(NamedTuple):
    """A DLPack device type and id. It prints as "cpu", "cuda:0" or "opencl:0".

    Parameters
    ----------
    type, id
        The `DLDeviceType` number, and which device of that type it is.

    Examples
    --------
    >>> print(Device(2, 0))
    cuda:0
    """

    type: int
    id: int

    def __str__(self) -> str:
        return "cpu" if self == CPU else f"{type_name(self.type)}:{self.id}"


CPU = Device(CPU_TYPE, 0)
from_fields = functools.lru_cache(maxsize=256)(Device)


@functools.cache
def types_by_name() -> dict[str, int]:
    infos = {code: _native.device_info(code) for code in range(_native.DLB_DEVICE_TYPES)}
    return {info[0]: code for code, info in infos.items() if info}


def type_name(device_type: int) -> str:
    info = _native.device_info(device_type)
    return info[0] if info else f"device type {device_type}"


@functools.lru_cache(maxsize=256)
def is_host(device_type: int) -> bool:
    info = _native.device_info(device_type)
    return info is not None and info[1]


def type_number(device_type: Any) -> int:
    """A device type as an int. The array API allows any Enum, not only an IntEnum."""
    return operator.index(device_type.value if isinstance(device_type, enum.Enum) else device_type)


def parse_device(device: object, *, default_id: int | None = None) -> Device:
    """From a name, a Device, a (type, id) pair, or a framework's own device or name for one."""
    given, device = device, device_names.from_object(device) or device
    if isinstance(device, str):
        name, colon, number = device_names.from_string(device).partition(":")
        if name not in types_by_name() or (colon and not (number.isascii() and number.isdigit())):
            known = ", ".join(types_by_name())
            hint = '; an NVIDIA GPU is "cuda"' if name.lower() == "gpu" else ""
            raise ValueError(
                f"unknown device {device!r}; use NAME or NAME:ID with one of {known}{hint}"
            )
        if not colon:
            implied = device_names.current_id(given) if default_id is None else default_id
            return Device(types_by_name()[name], implied)
        device = types_by_name()[name], int(number)
    if not isinstance(device, tuple | list) or len(device) != 2:
        raise TypeError(
            f"a device is a name, a (type, id) pair or a known framework's, not {device!r}"
        )
    found = Device(type_number(device[0]), operator.index(device[1]))
    if found.type not in types_by_name().values() or not 0 <= found.id <= _MAX_ID:
        raise ValueError(f"unknown device {tuple(found)}: no such DLPack type, or a bad id")
    return found


def known_device(device: object) -> Device | None:
    """As `parse_device`, but None for a device that DLPack has no name for."""
    try:
        return parse_device(device)
    except (TypeError, ValueError):
        return None


def is_relabelling(source: Device, target: Device) -> bool:
    """Whether the same memory counts as being on both."""
    if target.type == CPU_TYPE:  # JAX numbers several devices in the one host memory
        return is_host(source.type)
    return source.type == CUDA_MANAGED and target == (CUDA, source.id)
