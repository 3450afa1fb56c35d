"""A small, sound library with its own importer, and the places where a mutant can differ from it.

Its `from_numpy` copies, as most do, so only an import can give its exporter a strided array.
"""

import math
import os
from dataclasses import dataclass

import numpy as np

import dlpack_bridge as db
from dlpack_bridge.abi import ffi
from dlpack_bridge.conformance import Library
from tests.conformance.capsules import address, get_name, keep, set_name, struct

KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
WIDTHS = {"i": (8, 16, 32, 64), "u": (8, 16, 32, 64), "f": (16, 32, 64), "c": (64, 128), "b": (8,)}
DTYPES = {
    (code, bits, 1): np.dtype(f"{kind}{bits // 8}")
    for code, kind in KINDS.items()
    for bits in WIDTHS[kind]
}
USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}


@dataclass
class Fields:
    """A descriptor on its way in or out."""

    data: int
    offset: int
    shape: list
    strides: list
    code: int
    bits: int
    lanes: int
    device: int
    flags: int
    legacy: bool
    had_strides: bool

    @classmethod
    def read(cls, managed):
        tensor, legacy = managed.dl_tensor, not hasattr(managed, "flags")
        shape = [tensor.shape[axis] for axis in range(tensor.ndim)]
        strides = list(tensor.strides[0 : tensor.ndim]) if tensor.strides else row_major(shape)
        dtype = tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes
        rest = tensor.device.device_type, 0 if legacy else managed.flags, legacy
        where = address(tensor.data), tensor.byte_offset
        return cls(*where, shape, strides, *dtype, *rest, bool(tensor.strides))

    def write(self, managed):
        tensor = managed.dl_tensor
        tensor.data, tensor.byte_offset = ffi.cast("void *", self.data), self.offset
        tensor.ndim, tensor.dtype = len(self.shape), (self.code, self.bits, self.lanes)
        tensor.shape = keep(ffi.new("int64_t[]", self.shape))
        tensor.strides = keep(ffi.new("int64_t[]", self.strides))
        tensor.device.device_type = self.device
        if not self.legacy:
            managed.flags = self.flags

    @property
    def size(self):
        return max(self.bits // 8, 1)

    @property
    def count(self):
        return math.prod(self.shape)

    @property
    def dtype(self):
        return DTYPES.get((self.code, self.bits, self.lanes))


def row_major(shape):
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Sound:
    """What a mutant overrides."""

    def edit(self, way, fields):
        """`way` is "import" or "export"."""

    def omits(self, step):
        return False


class Loan:
    """The producer's tensor, for as long as anything uses its memory."""

    def __init__(self, managed, mutant):
        self.managed, self.mutant = managed, mutant

    def repay(self):
        managed, omits = self.managed, self.mutant.omits
        if not omits("forgetting a tensor once it is deleted"):
            self.managed = None
        if not managed or (omits("the deleter if manager_ctx is NULL") and not managed.manager_ctx):
            return
        if managed.deleter:
            managed.deleter(managed)
        elif omits("the test for a NULL deleter"):
            os.abort()  # cffi would raise where C crashes

    def __del__(self):
        if not self.mutant.omits("the deleter of an import"):
            self.repay()


class Array:
    def __init__(self, values, mutant):
        self.values, self.mutant = values, mutant

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        omits, values = self.mutant.omits, self.values
        if omits("holding the array for its export"):
            pointer, tensor = values.ctypes.data, db.from_dlpack(values)
            values = db.from_pointer(pointer, tensor.shape, tensor.dtype, strides=tensor.strides)
        if omits("freeing an export"):
            keep(values)
        capsule = db.from_dlpack(values).__dlpack__(
            stream=stream,
            max_version=(1, 0) if omits("reading max_version") else max_version,
            dl_device=None if omits("reading dl_device") else dl_device,
            copy=None if omits("the copy of an export") else copy,
        )
        fields = Fields.read(managed := struct(capsule))
        if omits("the flag of a copy"):
            fields.flags &= ~2
        self.mutant.edit("export", fields)
        fields.write(managed)
        return capsule

    def __dlpack_device__(self):
        return 1, 0


def ask(x):
    try:
        return x.__dlpack__(max_version=(1, 3))
    except TypeError:
        return x.__dlpack__()


def view(fields, loan):
    if fields.dtype is None or fields.device != 1:
        raise BufferError("the toy has no such dtype or device")
    if not fields.count:
        return np.empty(fields.shape, fields.dtype)
    loan.__array_interface__ = {
        "version": 3,
        "data": (fields.data + fields.offset, bool(fields.flags & 1)),
        "typestr": fields.dtype.str,
        "shape": tuple(fields.shape),
        "strides": tuple(stride * fields.size for stride in fields.strides),
    }
    return np.asarray(loan)


def library(mutant, name="toy", oracle_copies=False):
    def from_dlpack(x, copy=None):
        capsule, omits = ask(x), mutant.omits
        label = get_name(capsule)
        if omits("refusing a used capsule") and label.startswith(b"used_"):
            set_name(capsule, label := keep(label.removeprefix(b"used_")))
        if label not in USED:
            raise ValueError("the capsule has been used")
        loan = Loan(managed := struct(capsule), mutant)
        if not omits("renaming the capsule"):
            set_name(capsule, USED[label])
        try:
            is_foreign = label != b"dltensor" and managed.version.major != 1
            if is_foreign and not omits("the test of the major version"):
                raise BufferError("the toy reads only major version 1")
            mutant.edit("import", fields := Fields.read(managed))
            values = view(fields, loan)
        except Exception:
            if omits("the deleter after a refusal"):
                loan.managed = None
            loan.repay()
            raise
        if omits("holding the tensor for its import"):
            loan.repay()
        return Array(
            values.copy() if copy and not omits("the copy of an import") else values, mutant
        )

    return Library(
        name=name,
        from_dlpack=from_dlpack,
        from_numpy=lambda source: Array(np.array(source, order="C"), mutant),
        to_numpy=lambda array: array.values.copy() if oracle_copies else array.values,
    )


SOUND = library(Sound())
SOUND_WITH_A_COPYING_ORACLE = library(Sound(), oracle_copies=True)
