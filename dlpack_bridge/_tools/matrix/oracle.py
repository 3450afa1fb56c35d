"""How the matrix drives a framework. None of it goes through the bridge or its adapters."""

import ctypes
import functools
import importlib
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dlpack_bridge._tools.matrix.grid import Array, Layout, Sample, bits_of, numpy_dtype
from dlpack_bridge.conformance import Forged, Inspection
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._values import elements


class Framework:
    name: str
    module = ""  # by default, `name`
    dtypes: Collection[str]
    immutable = False

    @functools.cached_property
    def api(self) -> Any:
        return importlib.import_module(self.module or self.name)

    def load(self) -> str:
        """Import it, without running anything that starts a thread. Returns its version."""
        return str(self.api.__version__)

    def represents(self, shape: tuple[int, ...], dtype: str) -> bool:
        """Whether these values can exist in it at all, so that a refusal is a failure."""
        return dtype in self.dtypes

    def has(self, dtype: str) -> bool:
        """Whether the installed release has this one of `dtypes`. It may start threads."""
        return True

    def offers(self, layout: Layout, dtype: str) -> bool:
        """Whether `make` can build this source."""
        return self.represents(layout.shape, dtype) and layout.is_plain

    def make(self, sample: Sample) -> Any:
        raise NotImplementedError

    def take(self, x: Any) -> Any:
        """The framework's own import."""
        return self.api.from_dlpack(x)

    def read(self, x: Any) -> Array:
        """The values, with one element for each value of a sub-byte type."""
        raise NotImplementedError

    def use(self, x: Any) -> Any:
        """Run a kernel whose result equals `x`."""
        raise NotImplementedError

    def duplicate(self, x: Any) -> Any:
        """The framework's own copy. Some faults show only in a kernel that runs on one."""
        return self.use(x)

    def address(self, x: Any) -> int:
        """The address of the first element."""
        return int(x.data_ptr())

    def overwrite(self, x: Any) -> None:
        """Zero the first element at least, if its user could. Not called if `immutable`."""
        raise NotImplementedError

    def _zero_by_pointer(self, x: Any, nbytes: int) -> None:
        ctypes.memset(self.address(x), 0, nbytes)


def pack(values: Array, bits: int) -> Array:
    """Pack sub-byte values that each have a byte, with the first in the lowest bits."""
    fields = np.unpackbits(values.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(fields, bitorder="little")


def can_be_forged(layout: Layout, dtype: str) -> bool:
    """A packed tensor cannot start inside a byte."""
    return layout.is_plain and layout.offset * bits_of(dtype) % 8 == 0


def forge(sample: Sample, *, byte_offset: bool = False) -> Forged:
    """A producer of the sample, for frameworks that cannot build a layout themselves."""
    layout, bits = sample.layout, bits_of(sample.dtype)
    start = layout.skew + layout.offset * bits // 8
    memory = sample.memory
    if bits < 8:
        memory = np.concatenate([memory[: layout.skew], pack(memory[layout.skew :], bits)])
    forged = Forged(
        version="legacy",
        dtype=facts.DTYPES[sample.dtype],
        shape=layout.shape,
        strides=layout.strides,
        byte_offset=start if byte_offset else 0,
        data_shift=0 if byte_offset else start,
        nbytes=len(memory),
    )
    forged.memory[:] = memory
    return forged


def read_memory(
    address: int, shape: Sequence[int], strides: Sequence[int], dtype: str, lanes: int = 1
) -> Array:
    """The values of a tensor with these DLPack fields. Lanes lengthen the last axis."""
    code, bits, _ = facts.DTYPES[dtype]
    tensor = Inspection(None, data=address, device=facts.CPU, dtype=(code, bits, lanes))
    tensor = replace(tensor, shape=tuple(shape), strides=tuple(strides))
    values = np.frombuffer(elements(tensor), np.uint8)
    if lanes > 1:
        shape = (*shape[:-1], math.prod(shape[-1:]) * lanes)
    if bits < 8:  # the inverse of `pack`
        unpacked = np.unpackbits(values, count=math.prod(shape) * bits, bitorder="little")
        values = np.packbits(unpacked.reshape(-1, bits), axis=1, bitorder="little")
    return values.view(numpy_dtype(dtype)).reshape(shape)
