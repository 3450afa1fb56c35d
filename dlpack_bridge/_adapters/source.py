"""How to import the tensors of one type."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import Operations
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._native import Tensor

BEFORE, AFTER, ON_FAILURE = _native.ASK_BEFORE, _native.ASK_AFTER, _native.ASK_ON_FAILURE
GRADIENT, MASK, TRACE = _native.STATE_GRADIENT, _native.STATE_MASK, _native.STATE_TRACE
DETACH = "detach=True to convert, as in convert(x, db.Tensor, detach=True)"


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
    state: int = 0  # what the export would drop, if that is the objection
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

    return Guard(test, remedy, unless=unless, state=GRADIENT, detach=detach)


def refuse_gradient(fix: str) -> NoReturn:
    raise BridgeError(f"the tensor requires grad, and its gradient would be lost; pass {fix}")


class StateCheck(NamedTuple):
    """A quick question. Any answer but the usual one means that the framework may be recording."""

    question: Callable[..., object] | dict[str, object]  # a dict is asked for a key
    usual: object  # compared by identity
    arguments: tuple[object, ...] = ()


class TracingState(NamedTuple):
    """What a framework records beside its tensors, such as a tape or a trace."""

    state_checks: tuple[StateCheck, ...] = ()
    state_of: Callable[[Any], int] = lambda x: 0  # a set of the bits GRADIENT and TRACE
    fix: str | None = None  # the framework's own way to cut a gradient, if we can see that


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
    tracing: TracingState = TracingState()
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
