"""Finding out what the installed release of a framework can do.

Each question is put so that a failure, whatever its cause, leads to the cautious answer.
"""

import re
import sys
from collections.abc import Callable, Iterable

from dlpack_bridge import _native
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.views import view
from dlpack_bridge._native import Tensor

Release = tuple[int, ...]


def parse_release(version: object) -> Release:
    """The leading numbers. A version without any counts as the newest."""
    numbers = re.match(r"[0-9]+(\.[0-9]+)*", str(version))
    return tuple(map(int, numbers[0].split("."))) if numbers else (sys.maxsize,)


def succeeds(attempt: Callable[[], object]) -> bool:
    """Whether it neither raises nor returns False."""
    try:
        return attempt() is not False
    except Exception:
        return False


def probe(
    dtype: DType | str = "uint8",
    shape: tuple[int, ...] = (2,),
    strides: tuple[int, ...] | None = None,
) -> Tensor:
    """A small, aligned tensor, whose bytes count up from 0."""
    memory = _native.allocate((64,), (1,), DType("uint8"), 0)
    _native.to_ndarray(memory)[:] = range(64)
    return view(memory, geometry=(shape, strides), dtype=DType(dtype))


def importable(dtypes: Iterable[DType], wrap: Callable[[Tensor], object]) -> frozenset[DType]:
    def is_taken(dtype: DType) -> bool:
        return succeeds(lambda: wrap(probe(dtype)))

    return frozenset(filter(is_taken, dtypes))
