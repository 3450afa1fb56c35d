"""What the extension calls in Python. `HOOKS` in core.h lists the names, as they are known here.

The functions below turn a call's arguments, apart from the source, into its requirements. They bear
the calls' names, which the error for a misspelt keyword shows.
"""

# ruff: noqa: F401, F811 - C uses these modules

import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from dlpack_bridge import _pickling, _sharing
from dlpack_bridge._adapters import third_party
from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert import (
    copyto,
    declared,
    empty,
    execute,
    export,
    importing,
    kernels,
    replay,
    requirements,
    same_framework,
    targets,
    values,
)
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._loading import load
from dlpack_bridge._model import (
    byte_strided,
    casting,
    device,
    device_names,
    dtype,
    errors,
    layout,
    streams,
    views,
)
from dlpack_bridge._model.device import parse_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.options import Options
from dlpack_bridge._sources import choice


def find(name: str, hidden: bool) -> object:
    found = operator.attrgetter(name)(sys.modules[__name__])
    return hidden_from_dynamo(found) if hidden and isinstance(found, FunctionType) else found


def from_dlpack(
    *,
    device: object = None,
    copy: object = None,
    stream: object = None,
    non_overlapping: object = False,
    dense: object = False,
) -> Requirements:
    return requirements.for_tensor(device, copy, stream, bool(non_overlapping), bool(dense))


def convert(
    to: object,
    *,
    device: object = None,
    copy: object = None,
    stream: object = None,
    assume_no_writes: object = False,
    dtype: object = None,
    narrow: object = False,
    order: object = None,
    detach: object = False,
) -> Requirements:
    options = Options(
        given_device=device,
        copy=requirements.check_copy_argument(copy),
        stream=stream,
        assume_no_writes=bool(assume_no_writes),
        dtype=None if dtype is None else DType(dtype),
        narrow=bool(narrow),
        detach=bool(detach),
    )
    return targets.for_convert(to, options, order)


def to_dlpack(
    *, legacy: object = False, copy: object = None, stream: object = None
) -> Requirements:
    return export.requirements_for_capsule(bool(legacy), None, copy, stream)


def __dlpack__(
    *,
    stream: object = None,
    max_version: object = None,
    dl_device: object = None,
    copy: object = None,
) -> Requirements:
    legacy = export.wants_legacy(max_version)
    return export.requirements_for_capsule(legacy, dl_device, copy, stream, is_strict=True)


def require(
    order: Any = None,
    *,
    strides: Any = None,
    dtype: object = None,
    shape: Any = None,
    device: Any = None,
    align: Any = None,
    writable: Any = False,
    copy: Any = None,
    stream: object = None,
) -> Requirements:
    tensor = {"strides": strides, "dtype": dtype, "shape": shape, "device": device, "align": align}
    return Spec(order, **tensor, writable=writable, copy=copy, stream=stream)._requirements


def from_pointer(dtype: object, device: object, /) -> tuple[int, int, int, bool, int, int]:
    return *DType(dtype)._fields, *parse_device(device)


def dltensor(*, writable: Any = False, stream: object = None) -> Requirements:
    return Spec(writable=writable, stream=stream)._requirements


def pointer_maker() -> tuple[Callable[[object, object], Any], object]:
    """What `ffi.from_buffer` calls, and the type for it to make. Only this loads cffi."""
    ffi = load("dlpack_bridge._model.cdef").ffi
    return ffi._backend.from_buffer, ffi.typeof("DLTensor *")
