"""What the protocol's numbers mean. Kept apart from the importer's tables, which it checks."""

from collections.abc import Sequence

NEWEST = (1, 4)
CPU = (1, 0)
# A hardware simulator's buffer: a defined device that no array library serves.
UNSERVED = (9, 0)
READ_ONLY, IS_COPIED, PADDED = 1, 2, 4
LEGACY_NAME, VERSIONED_NAME, TABLE_NAME = "dltensor", "dltensor_versioned", "dlpack_exchange_api"
MAX_NDIM = 64
# Only ndim says how long `shape` is. A larger one is taken for garbage, and the shape is not read.
MAX_READABLE_NDIM = 128

SLOTS = (
    "managed_tensor_allocator",
    "managed_tensor_from_py_object_no_sync",
    "managed_tensor_to_py_object_no_sync",
    "dltensor_from_py_object_no_sync",
    "current_work_stream",
)
OPTIONAL_SLOTS = ("dltensor_from_py_object_no_sync",)

DEVICES = {
    1: "cpu", 2: "cuda", 3: "cuda_host", 4: "opencl", 7: "vulkan", 8: "metal", 9: "vpi",
    10: "rocm", 11: "rocm_host", 12: "ext_dev", 13: "cuda_managed", 14: "oneapi", 15: "webgpu",
    16: "hexagon", 17: "maia", 18: "trn", 19: "tpu", 20: "tpu_host", 21: "ascend",
}  # fmt: skip

# The device types on which `data` is an address. On the others it may be a handle.
ADDRESSED_DEVICES = (1, 2, 3, 10, 11, 13, 14, 20)

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

# Name to (code, bits, lanes). The standard ones are those that NumPy has.
STANDARD_DTYPES = {
    **{f"float{bits}": (2, bits, 1) for bits in (32, 64, 16)},
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"complex{bits}": (5, bits, 1) for bits in (64, 128)},
    "bool": (6, 8, 1),
}
EXTENDED_DTYPES = {
    "bfloat16": (4, 16, 1),
    **{f"float8_{kind}": (code, 8, 1) for code, kind in enumerate(_FLOAT8, 7)},
    "complex32": (5, 32, 1),
    "bcomplex32": (18, 32, 1),
}
SUBBYTE_DTYPES = {
    "float6_e2m3fn": (15, 6, 1),
    "float6_e3m2fn": (16, 6, 1),
    "float4_e2m1fn": (17, 4, 1),
    **{f"int{bits}": (0, bits, 1) for bits in (1, 2, 4)},
    **{f"uint{bits}": (1, bits, 1) for bits in (1, 2, 4)},
}
DTYPES = STANDARD_DTYPES | EXTENDED_DTYPES | SUBBYTE_DTYPES
_NAMES = {dtype[:2]: name for name, dtype in DTYPES.items()}
_NAMES |= {(3, bits): f"opaque{bits}" for bits in (8, 16, 32, 64)}


def dtype_name(dtype: Sequence[int]) -> str | None:
    """The usual name of (code, bits, lanes), or None if there is no such type."""
    code, bits, lanes = dtype
    name = _NAMES.get((code, bits))
    if name is None or lanes == 0:
        return None
    return name if lanes == 1 else f"{name}x{lanes}"


def bits_of(name: str) -> int:
    return DTYPES[name][1]


def element_bits(dtype: Sequence[int], flags: int) -> int:
    _, bits, lanes = dtype
    return -(-bits * lanes // 8) * 8 if bits < 8 and flags & PADDED else bits * lanes


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


def reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The lowest and highest element that a layout names, counted from its first."""
    steps = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    if 0 in shape:
        return 0, 0
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)
