"""What the reader and the writer agree on. Files outlive releases: add, but never change."""

import math
import sys
from typing import NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError

VERSION = 1
METADATA = "__metadata__"
MANIFEST = "dlpack_bridge"  # the key in the metadata under which layouts are recorded
# Accelerate and Transformers refuse metadata that names no format, and load only PyTorch's.
DEFAULT_METADATA = {"format": "pt"}
STORED_SUFFIX = "::stored"
FILLER_SUFFIX = "::filler"  # only in files from releases 0.1 and 0.2
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the safetensors package's limit too

# JAX and TensorFlow share only memory that is aligned so.
ALIGNMENT = 64

DTYPES = {
    code: DType(name)
    for code, name in {
        "BOOL": "bool",
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "C64": "complex64",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "F6_E2M3": "float6_e2m3fn",
        "F6_E3M2": "float6_e3m2fn",
        "F4": "float4_e2m1fn",
    }.items()
}
# The safetensors package has no framework type for the others, so they are written as bytes.
WHOLE_BYTE_CODES = {dtype: code for code, dtype in DTYPES.items() if dtype.bits >= 8}
FLOAT4_PAIR = DType("float4_e2m1fn_x2")


class TensorInfo(NamedTuple):
    """The dtype and geometry of a dense tensor."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Stored(NamedTuple):
    """A tensor, and where it lies among the bytes that follow the header."""

    info: TensorInfo  # how those bytes are laid out
    begin: int
    end: int
    reordered: tuple[int, ...] | None = None  # the strides to load it with, if it must be reordered


class Entry(NamedTuple):
    """A tensor's dtype code and shape in the safetensors header."""

    code: str
    shape: tuple[int, ...]
    faithful: bool  # whether any safetensors reader finds the right value at each index


def nbytes_of(info: TensorInfo) -> int:
    return -(-math.prod(info.shape) * _native.element_bits(info.dtype) // 8)


def is_in_row_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether it is row-major, ignoring the strides of axes of extent 1."""
    return _native.matches_dim_order((shape, strides), range(len(shape)))


def entry_for(info: TensorInfo) -> Entry:
    dtype, shape, strides = info
    faithful = is_in_row_order(shape, strides)
    if not faithful:
        outermost_first = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        shape = tuple(shape[axis] for axis in outermost_first)
    if code := WHOLE_BYTE_CODES.get(dtype):
        return Entry(code, shape, faithful)
    if shape and dtype == FLOAT4_PAIR:
        return Entry("F4", (*shape[:-1], 2 * shape[-1]), faithful)
    if shape and dtype == DTYPES["F4"] and shape[-1] % 2 == 0:
        return Entry("F4", shape, faithful)
    return Entry("U8", (nbytes_of(info),), False)


def check_byte_order() -> None:
    if sys.byteorder != "little":
        raise BridgeError("safetensors files are little-endian, and this machine is big-endian")
