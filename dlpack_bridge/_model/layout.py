"""Geometry alone. The analysis itself is in the C headers."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._model.errors import BridgeError, LayoutError
from dlpack_bridge._model.public import public

Order: TypeAlias = Literal["C", "F", "channels_last", "dense"] | Sequence[int]

Geometry: TypeAlias = tuple[Sequence[int], Sequence[int]]  # shape and strides

NAMED_ORDERS = {
    "C": _native.DLB_ORDER_C,
    "F": _native.DLB_ORDER_F,
    "channels_last": _native.DLB_ORDER_CHANNELS_LAST,
    "dense": _native.DLB_ORDER_DENSE,
}


def _likely_fix(order: object) -> str:
    if isinstance(order, _native.SpecBase):
        return "; call spec.require(x)"
    if hasattr(order, "__dlpack__"):
        return '; the tensor is the first argument, as in require(x, "C")'
    return "; pass a shape as shape=" if isinstance(order, Sequence) else ""


def parse_order(order: object) -> str | tuple[int, ...]:
    if isinstance(order, str):
        if order in NAMED_ORDERS:
            return order
        raise ValueError(f"unknown order {order!r}; use {list(NAMED_ORDERS)} or a dim order")
    try:
        axes = tuple(operator.index(axis) for axis in order)  # type: ignore[attr-defined]
    except TypeError:
        raise TypeError(
            f"an order is a name or a sequence of axes, not {order!r}{_likely_fix(order)}"
        ) from None
    if sorted(axes) != list(range(len(axes))):
        raise ValueError(f"dim order {axes} is not a permutation of 0 to {len(axes) - 1}")
    return axes


def dim_order_of(order: str | tuple[int, ...], ndim: int) -> tuple[int, ...] | None:
    """None if the parsed `order` is no single dim order at this rank."""
    if isinstance(order, str):
        return _native.named_dim_order(NAMED_ORDERS[order], ndim)
    return order if len(order) == ndim else None


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return _native.canonical_strides(shape, range(len(shape)))


def slabs(
    shape: Sequence[int], strides: Sequence[int], limit: int, offset: int = 0
) -> Iterator[tuple[Sequence[int], int]]:
    """Split a layout into parts of up to `limit` elements, in row-major order.

    Each part is given as its shape, which covers only the last axes, and its offset in elements.
    """
    inner = math.prod(shape[1:])
    if inner > limit:
        for index in range(shape[0]):
            yield from slabs(shape[1:], strides[1:], limit, offset + index * strides[0])
        return
    count = limit // inner
    for start in range(0, shape[0], count):
        yield (min(count, shape[0] - start), *shape[1:]), offset + start * strides[0]


@public
class Layout:
    """A shape and its strides in elements: immutable and hashable.

    Parameters
    ----------
    shape, strides
        One integer of each for every axis. A stride may be zero or negative.

    Examples
    --------
    >>> Layout((2, 3), (1, 2)).dim_order
    (1, 0)
    """

    __slots__ = ("_geometry",)

    def __init__(self, shape: Sequence[int], strides: Sequence[int]) -> None:
        try:
            self._geometry = _native.checked_geometry((shape, strides))
        except BridgeError as error:  # here they are arguments, not a tensor's fields
            raise ValueError(str(error)) from None

    @classmethod
    def from_dim_order(cls, shape: Sequence[int], order: Order) -> "Layout":
        """The dense layout whose axes lie in `order`.

        Parameters
        ----------
        shape
            The extent of each axis.
        order
            "C", "F", "channels_last", or the axes from outermost to innermost.

        Examples
        --------
        >>> Layout.from_dim_order((2, 3, 4), (0, 2, 1)).strides
        (12, 1, 3)
        """
        axes = dim_order_of(parse_order(order), len(shape))
        if axes is None:
            raise ValueError(f"order {order!r} gives no dim order for shape {tuple(shape)}")
        checked = cls(shape, [0] * len(shape)).shape
        return cls(checked, _native.canonical_strides(checked, axes))

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return self._geometry[0]

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements."""
        return self._geometry[1]

    @property
    def dim_order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost. To test for an order, use `matches`."""
        return _native.dim_order(self._geometry)

    @property
    def is_contiguous(self) -> bool:
        """Whether it is dense in row-major order."""
        return self.matches("C")

    @property
    def is_f_contiguous(self) -> bool:
        """Whether it is dense in column-major order."""
        return self.matches("F")

    @property
    def is_channels_last(self) -> bool:
        """Whether it has rank 3 to 5 and is dense with axis 1 innermost."""
        return self.matches("channels_last")

    @property
    def is_non_overlapping(self) -> bool:
        """Whether it is proven that no two indices name one element."""
        return _native.overlapping_axes(self._geometry) is None

    @property
    def is_dense(self) -> bool:
        """Whether it is a permutation of a contiguous layout."""
        return _native.axis_not_dense(self._geometry) is None

    @property
    def is_non_overlapping_and_dense(self) -> bool:
        """PyTorch's name for `is_dense`."""
        return self.is_dense

    def matches(self, order: Order) -> bool:
        """Whether it is dense in `order`, wherever its axes of extent 1 may lie.

        Parameters
        ----------
        order
            As in `from_dim_order`, or "dense" for any.

        Examples
        --------
        >>> Layout((2, 3), (1, 2)).matches("F")
        True
        """
        parsed = parse_order(order)
        if parsed == "dense":
            return self.is_dense
        axes = dim_order_of(parsed, len(self.shape))
        return axes is not None and _native.matches_dim_order(self._geometry, axes)

    def __eq__(self, other: object) -> bool:
        return self._geometry == other._geometry if isinstance(other, Layout) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._geometry)

    def __repr__(self) -> str:
        return f"Layout(shape={self.shape}, strides={self.strides})"

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, self._geometry


def in_words(layout: Layout) -> str:
    return f"shape {layout.shape}, strides {layout.strides}"


def one_word(layout: Layout) -> str:
    if layout.is_contiguous:
        return "contiguous"
    if layout.is_channels_last:
        return "channels-last"
    if layout.is_f_contiguous:
        return "column-major"
    if layout.is_dense:
        return "permuted"
    moving = [step for step, n in zip(layout.strides, layout.shape, strict=True) if n > 1]
    if 0 in moving:
        return "broadcast"
    if not layout.is_non_overlapping:
        return "overlapping"
    return "reversed" if min(moving) < 0 else "gapped"


def check_non_overlapping(geometry: Geometry, advice: str) -> None:
    axes = _native.overlapping_axes(geometry)
    if axes is None:
        return
    if not axes:
        fault = "the search budget ran out before overlap was ruled out"
    elif len(axes) == 1:
        fault = f"axis {axes[0]} overlaps itself"
    else:
        fault = f"axes {axes} overlap"
    raise LayoutError(f"needed no overlap, but {fault} ({in_words(Layout(*geometry))}); {advice}")


def check_dense(geometry: Geometry, advice: str) -> None:
    axis = _native.axis_not_dense(geometry)
    if axis is not None:
        layout = Layout(*geometry)
        raise LayoutError(
            f"needed a dense layout, but axis {axis} with stride {layout.strides[axis]} makes it "
            f"{one_word(layout)} ({in_words(layout)}); {advice}"
        )
