"""Sources that describe themselves by an array interface."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model.byte_strided import import_byte_strided
from dlpack_bridge._model.device import CPU, Device
from dlpack_bridge._model.dtype import from_numpy
from dlpack_bridge._model.errors import BridgeError, InvalidTensorError
from dlpack_bridge._native import Tensor


def import_interface(owner: object, interface: Any, device: Device = CPU) -> Tensor:
    """From an `__array_interface__` or `__cuda_array_interface__` dictionary."""
    if not isinstance(interface, (dict, Mapping)):
        raise InvalidTensorError(f"the array interface is {interface!r}; it must be a dict")
    if interface.get("mask") is not None:
        raise BridgeError("the array has a mask, which would be lost; fill the masked values first")
    try:
        return _import_interface(owner, interface, device)
    except BridgeError:
        raise
    except KeyError as error:
        raise InvalidTensorError(f"the array interface has no {error}") from None
    except (TypeError, ValueError) as error:
        fields = {key: interface.get(key) for key in ("shape", "strides", "typestr", "offset")}
        raise InvalidTensorError(f"the array interface {fields} is malformed: {error}") from error


def _import_interface(owner: object, interface: Mapping[str, Any], device: Device) -> Tensor:
    dtype = np.dtype(str(interface["typestr"]))
    data, start, buffer = interface.get("data"), 0, None
    if isinstance(data, tuple):
        address, readonly = data
    else:
        buffer = memoryview(owner if data is None else data)  # type: ignore[arg-type]
        if not buffer.c_contiguous:
            raise InvalidTensorError("the array interface's data is not a contiguous buffer")
        start, readonly = np.frombuffer(buffer, np.uint8).ctypes.data, buffer.readonly
        address = start + operator.index(interface.get("offset") or 0)

    def check(memory: Tensor) -> None:
        if buffer is not None:
            _native.check_bounds(memory, start, buffer.nbytes, "the size of its data")

    return import_byte_strided(
        address or 0,
        interface["shape"],
        interface.get("strides"),
        from_numpy(dtype),
        owner=(owner, interface, buffer),  # some producers keep the memory in the dict alone
        readonly=bool(readonly),
        swapped=not dtype.isnative,
        device=device,
        check=check,
    )
