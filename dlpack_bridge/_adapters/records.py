"""What the library knows of a framework, as plain records. An `Adapter` builds them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

from dlpack_bridge import _native
from dlpack_bridge._model.dtype import DType, spelled_out
from dlpack_bridge._model.errors import BridgeError, DTypeError
from dlpack_bridge._model.ranges import NARROWER
from dlpack_bridge._native import Tensor

BEFORE, AFTER, ON_FAILURE = _native.ASK_BEFORE, _native.ASK_AFTER, _native.ASK_ON_FAILURE
GRADIENT, MASK, TRACE = _native.CARRIED_GRADIENT, _native.CARRIED_MASK, _native.CARRIED_TRACE
DETACH = "detach=True to convert, as in convert(x, db.Tensor, detach=True)"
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
    when: int = AFTER  # AFTER the export, BEFORE one that would crash, or only ON_FAILURE
    unless: bool = False  # the remedy is applied on a false answer instead
    dtypes: tuple[DType, ...] | None = None  # after an export, ask only for these
    below_address: int = 0  # after an export, ask only if the data lies below this
    carried: int = 0  # what the export would drop, if that is the objection
    detach: Callable[[Any], object] | None = None  # the remedy for a caller that may drop it


def gradient_guard(
    test: object,
    detach: Callable[[Any], object],
    *,
    unless: bool = False,
    fix: str = "tensor.detach()",
    is_recording: Callable[[], bool] = lambda: True,
) -> Guard:
    def remedy(x: Any) -> object:
        return refuse_gradient(f"{fix}, or {DETACH}") if is_recording() else detach(x)

    return Guard(test, remedy, unless=unless, carried=GRADIENT, detach=detach)


def refuse_gradient(fix: str) -> NoReturn:
    raise BridgeError(f"the tensor requires grad, and its gradient would be lost; pass {fix}")


class Sign(NamedTuple):
    """A quick question. Any answer but the usual one means that the framework may be recording."""

    question: Callable[..., object] | dict[str, object]  # a dict is asked for a key
    usual: object  # compared by identity
    arguments: tuple[object, ...] = ()


class Recording(NamedTuple):
    """What a framework records beside its tensors, such as a tape or a trace."""

    signs: tuple[Sign, ...] = ()
    carried_by: Callable[[Any], int] = lambda x: 0  # a set of the bits GRADIENT and TRACE
    fix: str | None = None  # the framework's own way to cut a gradient, if we can see that


class Description(NamedTuple):
    """A tensor with no one piece of memory, such as a tracer or a sharded array."""

    shape: Sequence[Any] | None  # its extents may be symbols; None is unknown
    dtype: object
    device: str | None = None
    parts: Sequence[Any] = ()  # the tensors that hold its memory


class Wanted(NamedTuple):
    """The layout that a contract asks for, in terms that hold for any extents."""

    dim_order: tuple[int, ...] | None
    strides: tuple[int | None, ...] | None
    dense: bool
    align: int
    copy: bool | None


class Relayout(NamedTuple):
    """The view or copy that a contract asks for, of a tensor that has memory."""

    strides: tuple[int, ...]
    align: int
    is_view: bool
    make: Callable[[], Any]  # makes it our way, as a plain tensor that carries nothing


class Operations(NamedTuple):
    """A framework's own ways to do what we would, which keep whatever its tensor carries."""

    # Whether `convert` to its own framework must use these.
    carries: Callable[[Any], object] | None = None
    # Whether it carries nothing after all, so that it may be imported if it has to change.
    is_plain: Callable[[Any], bool] = lambda x: False
    # Whether it holds strings, and so is served by these although its import has failed.
    holds_text: Callable[[Any], bool] = lambda x: False
    keep: Callable[[Any], Any] = lambda x: x  # the result when nothing has to change
    copy: Callable[[Any], Any] = lambda x: x.copy()
    detach: Callable[[Any], Any] | None = None
    device_of: Callable[[Any], object] = lambda x: "cpu"  # None if it is on none yet
    move: Callable[[Any, Any], Any] | None = None  # to a Device, or to one of its own
    cast: Callable[[Any, DType], Any] | None = None  # unchecked
    # Given it and a cast's two dtypes, gives a tensor from which `cast` gets the nearest values.
    nudged: Callable[[Any, DType, DType], Any] = lambda x, source, target: x
    values: Callable[[Any], object] = lambda x: x  # those that a cast must check; None if traced
    extremes: Callable[[Any], object] | None = None  # a tensor of its least and greatest value
    relayout: Callable[[Any, Relayout], Any] = lambda x, change: change.make()
    describe: Callable[[Any], Description | None] = lambda x: None
    # Lays out a tensor that is not imported. It returns None if that needs a forbidden copy.
    arrange: Callable[[Any, Wanted], Any] | None = None
    # For extents that are known only when a trace runs. It takes a shape's pattern and the names.
    check_when_run: Callable[[Any, Sequence[Any], dict[str, Any]], None] | None = None
    assemble: Callable[[Any, list[Any]], Any] | None = None  # a tensor like this, of these parts
    # For a framework that cannot say whether a gradient was stopped. Given inputs, results and an
    # error, it returns results that raise the error if they are differentiated.
    bar_gradient: (
        Callable[[Sequence[Any], Sequence[Any], Callable[[], Exception]], list[Any]] | None
    ) = None


class Storage(NamedTuple):
    """The owner of a tensor's memory, which must be held, and may be resized under it."""

    owner: object = None  # gets the owner from the tensor
    address: object = None  # gets the address from the owner, whose `len` is its size in bytes
    may_export_elsewhere: bool = False  # the type's own export need not come from that owner


class Source(NamedTuple):
    """How to import one type. It must not refer to that type, which the cache would keep alive."""

    guards: tuple[Guard, ...] = ()
    unwrap: Callable[[Any], object] | None = None  # gives the source to import in its place
    unwrap_copies: bool = False
    is_proxy: bool = False  # it stands for what `unwrap` gives, even in that tensor's framework
    recording: Recording = Recording()
    operations: Operations = Operations()
    will_write: Callable[[tuple[Any]], object] | None = None  # tells autograd of a write
    adds_bool_bytes: bool = False  # so what is written to it must have only the bytes 0 and 1
    # Gives it a Tensor's values, where other tensors would see a write to its memory.
    rebind: Callable[[Any, Tensor], None] | None = None
    read_only: bool = False  # although its export does not say so
    immutable: bool = False  # nobody can write to it, so it is read-only too
    table: object = None  # a C exchange table, which is tried before `__dlpack__`
    export: Callable[[Any], object] | None = None  # also tried first; gives a capsule or a Tensor
    lends_buffer: bool = False  # the buffer protocol is also tried first
    storage: Storage = Storage()
    export_holds_memory: bool = False  # so a result need not keep the source and its attributes
    exports_eagerly: bool = False  # it may be asked for a capsule before its device is known
    takes_version: bool = True  # its `__dlpack__` takes `max_version`
    takes_copy: bool = True  # its `__dlpack__` might copy unless it is told not to
    # The rest is for a tensor that is the target of `convert`. It stands for `usual_device` if
    # `is_usual` is None or answers true, and otherwise `device_as_target` is asked.
    usual_device: object = None
    is_usual: object = None  # a question to the tensor
    device_as_target: Callable[[Any], object] | None = None  # by default, that of its import
    stream_as_target: Callable[[Any], object] = lambda x: None
    forgets_device: bool = False  # a round trip would not come back to the same one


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
    withholds: Callable[[DType], bool] | None = None  # whether a setting now rules one out
    takes_vectors: bool = False  # any number of lanes
    detour: Detour = Detour()
    layouts: str = "any"
    immutable: bool = False  # it shares memory, and relies on that never changing
    prefers_row_major: bool = False  # it gets a permuted tensor only if the caller asks for one
    # How it gets permuted tensors wrong, if it does. It then never gets one.
    misreads_permuted: str | None = None
    misreads_own: bool = False  # even a tensor of its own may be in a layout that it gets wrong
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
    # Raises for a device or a detour that is not to be had. It is also given the stream.
    check_support: Callable[[Tensor, object], None] = lambda tensor, stream: None
    copies: bool = False  # it copies all that it imports
    copying_type: type | None = None  # if so, its own tensor type, which is passed on as it is
    # Whether it was seen to copy a tensor like this one, although `copies` is false.
    was_copied: Callable[[Tensor], bool] = lambda tensor: False
    moves_itself: bool = False  # `wrap` takes host memory to the device that was asked for
    empty: Callable[[Tensor, object], Any] | None = None  # its allocator, for an outline and device
    frozen_type: type | None = None  # its tensor type, if one's description never changes

    @property
    def is_bare_capsule(self) -> bool:
        """Whether it is no framework, and the capsule itself is the result."""
        return self.delivery == _native.DELIVER_BARE_CAPSULE

    def lacks(self, dtype: DType) -> bool:
        if dtype not in self.dtypes and dtype not in self.detour.dtypes:
            return True
        return bool(self.withholds and self.withholds(dtype))

    def cannot_represent(self, dtype: DType) -> DTypeError:
        fix = f"narrow=True for {NARROWER[dtype]}, or " if dtype in NARROWER else ""
        return DTypeError(
            f"{self.name} cannot represent {spelled_out(dtype)}, and nothing is cast unasked; "
            f"pass {fix}dtype= for one that it has"
        )

    def wrapping(self, outer: Callable[[Callable[[Any], Any], Any], Any]) -> "Target":
        """With `outer(wrap, source)` around each of its ways in."""
        wrap, detour = self.wrap, self.detour
        assert wrap
        return self._replace(
            table=None,
            wrap=partial(outer, wrap),
            detour=detour._replace(
                wrap=lambda tensor, stream: outer(lambda x: detour.wrap(x, stream), tensor)
            ),
        )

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
