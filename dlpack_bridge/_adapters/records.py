"""What the library knows of a framework, as plain records. An `Adapter` builds them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from dlpack_bridge import _native
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._native import Tensor

BEFORE, AFTER, ON_FAILURE = _native.ASK_BEFORE, _native.ASK_AFTER, _native.ASK_ON_FAILURE
LAYOUTS = {
    "any": _native.LAYOUTS_ANY,
    "non_negative": _native.LAYOUTS_NON_NEGATIVE,
    "gapless": _native.LAYOUTS_GAPLESS,  # non-negative, and spanning no more than its elements
    "dense": _native.LAYOUTS_DENSE,
    "contiguous": _native.LAYOUTS_CONTIGUOUS,
}


class Guard(NamedTuple):
    """A question whose true answer means that an export would misdescribe the source, or fail.

    Once an export has failed, every guard is asked in turn for the cause. A remedy that then finds
    nothing wrong gives the source back.
    """

    test: object  # a callable, a C attribute's descriptor, or None for one that is always true
    remedy: Callable[[Any], object]  # gives a source that describes it truly, or raises
    when: int = AFTER  # the export; BEFORE if that would crash
    unless: bool = False  # it is a false answer that objects
    dtypes: tuple[DType, ...] | None = None  # after an export, ask only for these
    below_address: int = 0  # likewise, only when the data lies lower
    detach: Callable[[Any], object] | None = None  # the remedy for a caller that only reads


class Autograd(NamedTuple):
    """How a framework's tensors carry a gradient, which DLPack would drop."""

    test: object  # as in a Guard: whether one does
    detach: Callable[[Any], object]
    # Given a tensor, its relayout and whether that is a view: the relayout, with what it carried.
    reattach: Callable[[Any, Any, bool], Any]
    unless: bool = False
    fix: str = "tensor.detach()"

    def guard(self) -> Guard:
        return Guard(
            self.test, lambda x: refuse_gradient(self.fix), unless=self.unless, detach=self.detach
        )


def refuse_gradient(fix: str) -> NoReturn:
    raise BridgeError(f"the tensor requires grad, and its gradient would be lost; pass {fix}")


class Source(NamedTuple):
    """How to import one type. It must not refer to that type, which the cache would keep alive."""

    guards: tuple[Guard, ...] = ()
    unwrap: Callable[[Any], object] | None = None  # gives the source to import in its place
    autograd: Autograd | None = None
    read_only: bool = False  # although its export does not say so
    table: object = None  # a C exchange table, which is tried before `__dlpack__`
    export: Callable[[Any], object] | None = None  # likewise; it gives a capsule or a Tensor
    lends_buffer: bool = False  # likewise the buffer protocol
    storage: object = None  # a question that gives the owner of its memory, which must be held
    exports_eagerly: bool = False  # it may be asked for a capsule before its device is known
    takes_version: bool = True  # its `__dlpack__` takes `max_version`
    takes_copy: bool = True  # its `__dlpack__` might copy unless it is told not to


class Detour(NamedTuple):
    """Dtypes that a framework has, but cannot take by its usual way in."""

    dtypes: frozenset[DType] = frozenset()
    wrap: Callable[[Tensor, object], Any] = lambda tensor, stream: None
    copied: frozenset[DType] = frozenset()  # those of them that it takes only by copying


class Target(NamedTuple):
    """What a framework takes, and how it is handed a tensor."""

    name: str
    delivery: int
    legacy: bool
    unprotected: str | None  # why it may not share read-only memory; None if it may
    wrap: Callable[[Any], Any] | None = None
    table: object = None  # a C exchange table, which takes host memory in place of `wrap`
    dtypes: frozenset[DType] = frozenset()
    takes_vectors: bool = False  # any number of lanes
    detour: Detour = Detour()
    layouts: str = "any"
    misreads_permuted: str | None = None  # when it does so; it is then given row-major copies
    alignment: int = 1
    alignments: Mapping[str, int] = {}  # dtypes that need more than `alignment`
    ranks: tuple[int, int] = (0, _native.DLB_MAX_NDIM)
    devices: frozenset[int] = frozenset(range(_native.DLB_DEVICE_TYPES))  # their types
    orders_itself: bool = False  # it asks the Tensor to order its own stream
    promised_protection: bool = False  # so `copy=False` shares read-only memory, with a warning
    check: Callable[[Tensor], None] | None = None  # of the tensor that will be delivered
    # Raises for a device or a detour that is not to be had. It is also given the stream.
    check_support: Callable[[Tensor, object], None] = lambda tensor, stream: None
    copying_type: type | None = None  # its tensor type, if it copies all that it imports
    frozen_type: type | None = None  # its tensor type, if one's description never changes

    @property
    def is_bare_capsule(self) -> bool:
        """Whether it is no framework, and the capsule itself is the result."""
        return self.delivery == _native.DELIVER_BARE_CAPSULE

    def compiled(self) -> _native.Target:
        """The form in which C tests a tensor against it, for the planner too."""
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
