"""The valid tensors of the fixed rules. Producers, consumers and tables all meet the same ones.

A case holds keywords of `Forged`, but may name its dtype, and leaves the buffer to `placed`. One
without a shape or a dtype gets that of the library's ordinary tensor. Sizes lie a little past a
power of two, so that a number which is cut to that many bits names other elements.
"""

from collections.abc import Callable, Sequence

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._rule import Case, each


def _layouts(*pairs: tuple[tuple[int, ...], tuple[int, ...]]) -> list[Case]:
    return [{"shape": shape, "strides": strides} for shape, strides in pairs]


def _past(power: int, dtype: str) -> int:
    """A number of elements that take a little over 2**power bytes."""
    return (8 << power) // facts.bits_of(dtype) + 3


def for_each_dtype(cases: Sequence[Case] | Callable[[str], Sequence[Case]]) -> list[Case]:
    """The cases in every dtype. float32 is left unnamed, which gives a library's ordinary one."""
    return [
        case if dtype == "float32" else {**case, "dtype": dtype}
        for dtype in facts.DTYPES
        for case in (cases(dtype) if callable(cases) else cases)
    ]


def in_both_structs(cases: Sequence[Case]) -> list[Case]:
    return [*cases, *({**case, "version": "legacy"} for case in cases if "dtype" not in case)]


def of_rank(rank: int, permuted: bool = False) -> Case:
    """Up to eight axes are longer than 1, and reversing the axes changes the shape."""
    shape = [1] * rank
    for axis in {0, 1, 2, rank // 2, rank - 4, rank - 3, rank - 2, rank - 1} & {*range(rank)}:
        shape[axis] = 3 if axis in (0, rank - 2) else 2
    strides = facts.row_major(shape[::-1])[::-1] if permuted else facts.row_major(shape)
    return {"shape": tuple(shape), "strides": strides}


TRANSPOSED: Case = {"shape": (3, 5), "strides": (1, 3)}
STEPPED: Case = {"shape": (3, 5), "strides": (12, 2)}
CROPPED: Case = {"shape": (3, 5), "strides": (8, 1)}
BROADCAST: Case = {"shape": (3, 5), "strides": (0, 1)}
STEPPED_VECTOR: Case = {"shape": (9,), "strides": (2,)}
LAYOUTS = [
    TRANSPOSED,
    STEPPED,
    CROPPED,
    BROADCAST,
    {"shape": (3, 5), "strides": (1, 0)},
    {"shape": (3, 5), "strides": (1, 1)},
    STEPPED_VECTOR,
    {"shape": (9,), "strides": (0,)},
    {"shape": (1,), "strides": (3,)},
    {"shape": (4, 1), "strides": (1, 4)},
    {"shape": (3, 3, 3), "strides": (3, 1, 9)},
    {"shape": (2, 3, 4, 5), "strides": (60, 1, 15, 3)},
]
REVERSED = _layouts(((9,), (-1,)), ((3, 5), (-5, 1)), ((3, 5), (1, -6)))


def _far_reversed(dtype: str) -> list[Case]:
    return _layouts(*(((3,), (-stride,)) for stride in (2**16 + 3, _past(31, dtype), 2**32 + 3)))


def _far(dtype: str) -> list[Case]:
    strides = sorted({259, _past(15, dtype), 2**16 + 3, _past(31, dtype), 2**31 + 3, 2**32 + 3})
    return _layouts(
        *(((3,), (stride,)) for stride in strides),
        ((3, 2), (2**32 + 5, 1)),
        ((2, 3), (1, 2**32 + 5)),
        ((11,), (_past(29, dtype),)),  # Each stride fits 32 bits, and their sum does not.
    )


STRIDED = for_each_dtype(LAYOUTS)
NEGATIVE = for_each_dtype(lambda dtype: [*REVERSED, *_far_reversed(dtype)])
FAR = for_each_dtype(_far)
ZERO_D = for_each_dtype([{"shape": ()}])
EMPTY = for_each_dtype(each(shape=[(0,), (0, 3), (2, 0, 3)]))
RANKS = [
    *each(rank=range(1, facts.MAX_NDIM + 1), permuted=[False, True]),
    *(case for case in for_each_dtype(each(rank=[5, 9, 33], permuted=[False, True]))
      if "dtype" in case),
]  # fmt: skip
LONG = [
    *for_each_dtype(each(shape=[(262,), (2**16 + 6,), (3, 262), (262, 3)])),
    *_layouts(((262, 3), (1, 262)), ((2**16 + 6, 2), (1, 2**16 + 6)), ((2**16 + 6,), (2,))),
    *each(shape=[(2, 2**16 + 6), (2**16 + 6, 2), (7, 6, 5, 3), (101, 67, 11), (2**24 + 6,)]),
    *_layouts(((1031, 1033), (1, 1031))),
    # These are empty, so even a library that copies can hold their long axes.
    *each(shape=[(2**31 + 6, 0), (0, 2**32 + 6)]),
]
VAST = [
    *for_each_dtype([{"shape": (2**32 + 6,)}]),
    *each(shape=[(2**31 + 6,), (2, 2**31 + 6), (46349, 46351), (65539, 65537)], dtype=["uint8"]),
    *each(shape=[(2**31 + 6,), (2**32 + 6, 2), (65539, 65537)]),
    *_layouts(((2**32 + 6,), (0,)), ((2**31 + 6, 3), (0, 1)), ((65539, 65537), (1, 65539))),
]

# The id of a rule without its role, the tensors that it is about, and its cases.
FAMILIES: list[tuple[str, str, list[Case]]] = [
    ("ranks", "of each rank up to 64", RANKS),
    ("long-axes", "with an axis past 2^8, 2^16 or 2^24 elements", LONG),
    ("large-counts", "of over 2^31 or 2^32 elements", VAST),
    ("far-strides", "with a stride past 2^8, 2^16, 2^31 or 2^32", FAR),
]
EVERYTHING = [*STRIDED, *NEGATIVE, *ZERO_D, *EMPTY, *RANKS, *LONG, *VAST, *FAR]
OFFSETS = for_each_dtype(lambda dtype: each(byte_offset=[256, -(-facts.bits_of(dtype) // 8)]))
FAR_OFFSETS = for_each_dtype(each(byte_offset=[2**16 + 256, 2**31 + 256, 2**32 + 256]))
CLAIMS = each(claim=["ranks", "dtypes", "layouts"])
# For the rules about ownership, where a library may take another path for each of these.
VARIED: list[Case] = [
    TRANSPOSED,
    STEPPED_VECTOR,
    *each(shape=[(), (1,) * 8 + (6,), (2**16 + 6,)]),
    *each(dtype=["bool", "float64"]),
]
