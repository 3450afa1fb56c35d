"""What a framework takes, and how it is handed a tensor."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._model.dtype import DType, spelled_out
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._native import Tensor

LAYOUTS = {
    "any": _native.LAYOUTS_ANY,
    "non_negative": _native.LAYOUTS_NON_NEGATIVE,
    "gapless": _native.LAYOUTS_GAPLESS,  # non-negative, and spanning no more than its elements
    "dense": _native.LAYOUTS_DENSE,
    "contiguous": _native.LAYOUTS_CONTIGUOUS,
}
# Makes a tensor of a shape and dense strides.
Allocator: TypeAlias = Callable[[Sequence[int], Sequence[int]], Any]

BY_DTYPE = "dtype= for one that it has"


class Fallback(NamedTuple):
    """Dtypes that a framework has, but cannot take by its usual way in."""

    dtypes: frozenset[DType] = frozenset()
    wrap: Callable[[Tensor, object], Any] = lambda tensor, stream: None
    copied: frozenset[DType] = frozenset()  # those of them that it takes only by copying
    host_only: frozenset[DType] = frozenset()  # and those that it takes only in host memory


class Target(NamedTuple):
    """What a framework takes, and how it is handed a tensor."""

    name: str
    delivery: int
    legacy: bool
    unprotected: str | None  # why it may not share read-only memory; None if it may
    wrap: Callable[[Any], Any] | None = None
    table: object = None  # a C exchange table, which takes host memory in place of `wrap`
    dtypes: frozenset[DType] = frozenset()
    withholds: Callable[[DType], bool] | None = None  # whether a setting now rules one out
    takes_vectors: bool = False  # any number of lanes
    fallback: Fallback = Fallback()
    layouts: str = "any"
    immutable: bool = False  # it shares memory, and relies on that never changing
    why_row_major: str | None = None  # why it gets no permuted tensor, if `layouts` does not say
    # What to do with a True whose byte is not 1, which some add up. "refuse" is for a framework
    # that is often given `np.empty` to write to, where a copy would lose those writes.
    unclean_bools: Literal["share", "copy", "refuse"] = "share"
    donates: bool = False  # a call may use up a tensor, so two leaves of a tree are never one
    alignment: int = 1
    alignments: Mapping[str, int] = {}  # dtypes that need more than `alignment`
    ranks: tuple[int, int] = (0, _native.DLB_MAX_NDIM)
    devices: frozenset[int] = frozenset(range(_native.DLB_DEVICE_TYPES))  # their types
    orders_itself: bool = False  # it asks the Tensor to order its own stream
    check: Callable[[Tensor], None] | None = None  # of the tensor that will be delivered
    # Raises for a device or a fallback that is not to be had. It is also given the stream.
    check_support: Callable[[Tensor, object], None] = lambda tensor, stream: None
    copies: bool = False  # it copies all that it imports
    copying_type: type | None = None  # if so, its own tensor type, which is passed on as it is
    # Whether it was seen to copy a tensor like this one, although `copies` is false.
    was_copied: Callable[[Tensor], bool] = lambda tensor: False
    # It lets go of device memory while its kernels are queued, on a stream that it does not name.
    drops_early: bool = False
    allocator: Callable[[DType, object], Allocator] | None = None  # its own, for a dtype and device
    # The same for a kernel's results, which no mode or trace of the framework is to see.
    bare_allocator: Callable[[DType, object], Allocator] | None = None
    frozen_type: type | None = None  # a source of this type that has no mismatch is the result

    @property
    def is_bare_capsule(self) -> bool:
        """Whether it is no framework, and the capsule itself is the result."""
        return self.delivery == _native.DELIVER_BARE_CAPSULE

    def lacks(self, dtype: DType) -> bool:
        if dtype not in self.dtypes and dtype not in self.fallback.dtypes:
            return True
        return bool(self.withholds and self.withholds(dtype))

    def cannot_represent(self, dtype: DType) -> DTypeError:
        fix = f"narrow=True for {NARROWER[dtype]}, or " if dtype in NARROWER else ""
        return DTypeError(
            f"{self.name} cannot represent {spelled_out(dtype)}, and nothing is cast unasked; "
            f"pass {fix}{BY_DTYPE}"
        )

    def wrapping(self, outer: Callable[[Callable[[Any], Any], Any], Any]) -> "Target":
        """With `outer(wrap, source)` around each of its ways in."""
        wrap, fallback = self.wrap, self.fallback
        assert wrap
        return self._replace(
            table=None,
            frozen_type=None,
            wrap=partial(outer, wrap),
            fallback=fallback._replace(
                wrap=lambda tensor, stream: outer(lambda x: fallback.wrap(x, stream), tensor)
            ),
        )

    def compiled(self) -> _native.Target:
        """The object against which C tests a tensor. The planner uses that test too."""
        return _native.Target(
            dtypes=tuple(
                (dtype, self.alignments.get(str(dtype), self.alignment)) for dtype in self.dtypes
            ),
            layouts=LAYOUTS[self.layouts],
            alignment=self.alignment,
            ranks=self.ranks,
            delivery=self.delivery,
            legacy=self.legacy,
            table=self.table,
            frozen_type=self.frozen_type,
            check=self.check,
            wrap=self.wrap,
        )
