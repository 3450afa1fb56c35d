"""How to import the tensors of one type."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import Operations
from dlpack_bridge._native import Tensor
from dlpack_bridge._sources.reading import Reader

# What a tensor may have beside its values, and an export would drop. Each is one bit.
GRADIENT, MASK, TRACE = _native.STATE_GRADIENT, _native.STATE_MASK, _native.STATE_TRACE


class StateCheck(NamedTuple):
    """A quick question. Any answer but the usual one means that the framework may be recording."""

    question: Callable[..., object] | dict[str, object]  # a dict is asked for a key
    usual: object  # compared by identity
    arguments: tuple[object, ...] = ()


class TracingState(NamedTuple):
    """A tape or a trace, which a framework keeps apart from its tensors.

    C runs the `state_checks` on every import, and calls `state_of` only if one is unusual.
    """

    state_checks: tuple[StateCheck, ...] = ()
    state_of: Callable[[Any], int] = lambda x: 0  # a set of the bits GRADIENT and TRACE
    cure: str | None = None  # the framework's own way to cut a gradient


class Storage(NamedTuple):
    """The owner of a tensor's memory. A result holds it in place of the tensor."""

    owner: object = None  # gets the owner from the tensor
    address: object = None  # gets the address from the owner, whose `len` is its size in bytes
    may_export_elsewhere: bool = False  # the type's own export need not come from that owner


class Source(NamedTuple):
    """How to import one type. It must not refer to that type, which the cache would keep alive.

    _native/importer/dispatch.c reads these fields by name.
    """

    # The ways to its memory, in the order in which they are tried. `__dlpack__` comes last.
    reader: Reader = Reader()  # for a frame or a column
    unwrap: Callable[[Any], object] | None = None  # gives the source to import in its place
    is_read_in_c: bool = False  # PyTorch's exported functions describe a plain host tensor
    table: object = None  # a C exchange table
    export: Callable[[Any], object] | None = None  # gives a capsule or a Tensor; or `memoryview`
    # How to call its `__dlpack__`.
    exports_eagerly: bool = False  # it may be called before the tensor's device is known
    takes_version: bool = True  # it is worth passing `max_version`
    export_may_copy: bool = False  # it may give a copy unless it is passed `copy=False`
    # What keeps the memory alive. By default that is the source itself.
    storage: Storage = Storage()
    export_holds_memory: bool = False
    # What the framework keeps beside the memory, and its own ways to preserve that.
    tracing: TracingState = TracingState()
    operations: Operations = Operations()
    is_proxy: bool = False  # it stands for what `unwrap` gives, even in that tensor's framework
    is_plain_type: bool = False  # `convert` to its framework gives a tensor of this very type
    # Writing to it.
    read_only: bool = False  # although its export does not say so
    immutable: bool = False  # nobody can write to it, so it is read-only too
    will_write: Callable[[Any], object] | None = None  # tells autograd of a write
    rebind: Callable[[Any, Tensor], None] | None = None  # gives it new values in other memory
    # The device that it stands for as the target of `convert`. That is `usual_device` if
    # `is_usual` is None or answers true, and otherwise the answer of `device_as_target`.
    usual_device: object = None
    is_usual: object = None
    device_as_target: Callable[[Any], object] | None = None  # by default, that of its import
    stream_as_target: Callable[[Any], object] = lambda x: None
    forgets_device: bool = False  # an export and an import would not come back to the same one
