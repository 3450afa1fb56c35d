"""What a framework can do to its own tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dlpack_bridge._model.dtype import DType


class TensorMeta(NamedTuple):
    """A tensor with no one piece of memory, such as a tracer or a sharded array."""

    shape: Sequence[Any] | None  # its extents may be symbols; None is unknown
    dtype: object
    device: str | None = None
    parts: Sequence[Any] = ()  # the tensors that hold its memory


class RequiredLayout(NamedTuple):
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
    has_state: Callable[[Any], object] | None = None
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
    describe: Callable[[Any], TensorMeta | None] = lambda x: None
    # Lays out a tensor that is not imported. It returns None if that needs a forbidden copy.
    arrange: Callable[[Any, RequiredLayout], Any] | None = None
    # For extents that are known only when a trace runs. It takes a shape's pattern and the names.
    check_when_run: Callable[[Any, Sequence[Any], dict[str, Any]], None] | None = None
    assemble: Callable[[Any, list[Any]], Any] | None = None  # a tensor like this, of these parts
    # For a framework that cannot say whether a gradient was stopped. Given inputs, results and an
    # error, it returns results that raise the error if they are differentiated.
    bar_gradient: (
        Callable[[Sequence[Any], Sequence[Any], Callable[[], Exception]], list[Any]] | None
    ) = None
