"""Whether two tensors share memory. The search itself is in the C headers."""

from collections.abc import Iterable
from itertools import product

from dlpack_bridge import _native
from dlpack_bridge._convert.requirements import LOOKING
from dlpack_bridge._model.errors import LayoutError
from dlpack_bridge._model.views import Deferred
from dlpack_bridge._native import Tensor

_NEVER_TENSORS = {type(None), bool, int, float, complex, str, list, tuple, range, dict}


def _memory_of(tensor: Tensor) -> list[Tensor]:
    """A source that is imported through a copy still has memory of its own."""
    if not isinstance(deferred := tensor._context, Deferred):
        return [tensor]
    parts = (x if isinstance(x, Tensor) else LOOKING.import_source(x) for x in deferred.parts())
    return [piece for part in parts for piece in _memory_of(part)]


def overlaps(a: object, b: object, /) -> bool:
    """Whether any byte belongs to an element of both tensors.

    The answer is exact, so interleaved views do not overlap. The search has a fixed budget, past
    which the answer is True. Nothing is read or copied.

    Parameters
    ----------
    a, b
        Any two sources of `convert`.

    Examples
    --------
    >>> values = numpy.arange(6)
    >>> overlaps(values[::2], values[1::2]), overlaps(values[:4], values[3:])
    (False, True)
    """
    first, second = LOOKING.import_source(a), LOOKING.import_source(b)
    if a is b:
        return first.size > 0
    pairs = product(_memory_of(first), _memory_of(second))
    return any(_native.share_an_element(*pair) for pair in pairs)


def memory_if_any(x: object) -> list[Tensor]:
    try:
        return [] if type(x) in _NEVER_TENSORS else _memory_of(LOOKING.import_source(x))
    except (TypeError, BufferError):  # no tensor, or one without memory
        return []


def partly_overlap(written: object, other: object) -> bool:
    """Whether they share an element without being the very same view, as for work in place."""
    pairs = product(memory_if_any(written), memory_if_any(other))
    return not all(_native.is_exclusive(*pair) for pair in pairs)


def check_exclusive(written: object, others: Iterable[tuple[object, object]]) -> None:
    """`others` are the remaining arguments, each after its name or position."""
    for name, other in others:
        if partly_overlap(written, other):
            raise LayoutError(
                f"it shares memory with argument {name!r}, and needs its own or the very same "
                "view; pass a copy of one of them"
            )
