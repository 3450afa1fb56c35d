"""How the suite and the matrix drive a framework. No call goes through the bridge or an adapter."""

import contextlib
import ctypes
import functools
import importlib
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._forge import Forged
from dlpack_bridge.conformance._library import Library
from dlpack_bridge.conformance._reader import Inspection
from dlpack_bridge.conformance._values import Array, elements, numpy_dtype


@dataclass(frozen=True)
class Layout:
    """Strides and `offset` count elements from a 256-byte boundary."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    skew: int = 0  # bytes by which every element is displaced
    padding: int = 0  # bytes after each element
    swapped: bool = False
    read_only: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_row_major(self) -> bool:
        return self.strides == facts.row_major(self.shape)

    @property
    def is_plain(self) -> bool:
        """Whether a legacy capsule can describe it."""
        return not (self.padding or self.swapped or self.read_only)


class Sample(NamedTuple):
    """Fresh memory, filled and laid out for one cell."""

    layout: Layout
    dtype: str
    memory: Array  # bytes, from a 256-byte boundary
    array: Array  # the layout's view of them


class Driver:
    """A library's own calls. The suite uses those up to `library`, and the matrix uses them all."""

    name: str
    module: str
    importer = "from_dlpack"  # the path in the module of the function that `take` calls
    maker = "asarray"  # the same for `from_numpy`
    reader = ""  # the array's method that `to_numpy` calls; by default it uses `np.asarray`
    dtypes: Collection[str]  # those that its newest release has
    immutable = False

    @functools.cached_property
    def api(self) -> Any:
        return importlib.import_module(self.module)

    def function(self, path: str) -> Any:
        return operator.attrgetter(path)(self.api)

    def take(self, x: Any, **keywords: Any) -> Any:
        """Import a DLPack producer."""
        return self.function(self.importer)(x, **keywords)

    def from_numpy(self, source: Array) -> Any:
        return self.function(self.maker)(source)

    def to_numpy(self, x: Any) -> Any:
        return getattr(x, self.reader)() if self.reader else np.asarray(x)

    def fields(self) -> dict[str, Any]:
        """More fields for its `Library`: samples, and what it declares that it holds."""
        return {}

    def library(self) -> Library:
        version = getattr(self.api, "__version__", "")
        calls: dict[str, Any] = {"from_numpy": self.from_numpy, "to_numpy": self.to_numpy}
        with contextlib.suppress(AttributeError):  # An old release may be unable to import.
            self.function(self.importer)
            calls["from_dlpack"] = self.take
        return Library(name=self.name, version=version, **(calls | self.fields()))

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
        """Like `from_numpy`, for every layout and dtype that it `offers`."""
        return self.from_numpy(sample.array)

    def read(self, x: Any) -> Array:
        """Like `to_numpy`, for all its `dtypes`. Each value of a sub-byte type gets a byte."""
        return np.asarray(self.to_numpy(x))

    def use(self, x: Any) -> Any:
        """Run a kernel whose result equals `x`."""
        raise NotImplementedError

    def duplicate(self, x: Any) -> Any:
        """The framework's own copy. Some faults show only in a kernel that runs on one."""
        return self.use(x)

    def address(self, x: Any) -> int:
        """The address of the first element."""
        return int(x.data_ptr() if hasattr(x, "data_ptr") else self.read(x).ctypes.data)

    def overwrite(self, x: Any) -> None:
        """Change the first element, if its user could. Not called if `immutable`.

        Most frameworks have no read-only mark, so a kernel or a NumPy view may write like this.
        """
        ctypes.c_uint8.from_address(self.address(x)).value ^= 1


def pack(values: Array, bits: int) -> Array:
    """Pack sub-byte values that each have a byte, with the first in the lowest bits."""
    fields = np.unpackbits(values.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(fields, bitorder="little")


def can_be_forged(layout: Layout, dtype: str) -> bool:
    """A packed tensor cannot start inside a byte."""
    return layout.is_plain and layout.offset * facts.bits_of(dtype) % 8 == 0


def forge(sample: Sample, *, byte_offset: bool = False) -> Forged:
    """A producer of the sample, for frameworks that cannot build a layout themselves."""
    layout, bits = sample.layout, facts.bits_of(sample.dtype)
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
