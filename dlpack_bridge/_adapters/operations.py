"""What a framework can do to its own tensors."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from dlpack_bridge._model.dtype import DType


class TensorMeta(NamedTuple):
    """What is known of a tensor that cannot be imported, such as a tracer or a sharded array."""

    shape: Sequence[Any] | None  # an extent may be a symbol; None is unknown
    dtype: object
    device: str | None = None
    parts: Sequence[Any] = ()  # the tensors that hold its memory
    strides: Sequence[Any] | None = None  # in elements. None if its framework has none to show.
    value_of: Callable[[Any], int] | None = None  # what a symbol in either stands for in this run


class Relayout(NamedTuple):
    """A view or a copy with given strides."""

    strides: tuple[int, ...]
    align: int
    is_view: bool
    # Has our engine make it, as a plain tensor with no state. None if the source has no memory.
    by_engine: Any


class Unstrided(NamedTuple):
    """A kind of sparse, ragged or quantized tensor. `unstrided.py` has the rule for all of them."""

    kind: str  # completes "it is"
    cure: str  # an expression that makes `tensor` dense
    nbytes: Callable[[Any], int] = lambda x: 0  # of its stored values, for `track_copies`
    # map_values(x, function) gives a tensor like `x`, whose stored values are what `function` makes
    # of a dense tensor of them. Values for one element are added up first. None: it is never cast.
    map_values: Callable[[Any, Callable[[Any], Any]], Any] | None = None
    dtypes: Collection[DType] | None = None  # those that it can hold, if not all of its framework's
    dtype: DType | None = None  # that of this tensor, if it has no attribute for it


class Operations(NamedTuple):
    """A framework's own ways to do what we would. They keep a gradient, a trace or a mask."""

    # Whether `convert` to its own framework must ask the planner, and not simply import it.
    has_state: Callable[[Any], object] | None = None
    # Whether it has no state after all, so that it may be imported if it has to change.
    is_plain: Callable[[Any], bool] = lambda x: False
    # Whether the framework would get its own plain tensor wrong, which an import then prevents.
    is_misread: Callable[[Any], bool] = lambda x: False
    describe: Callable[[Any], TensorMeta | None] = lambda x: None  # None if it can be imported
    unstrided: Callable[[Any], Unstrided | None] = lambda x: None  # `has_state` holds for these
    keep: Callable[[Any], Any] | None = None  # gives the tensor that a variable holds now
    copy: Callable[[Any], Any] | None = None
    detach: Callable[[Any], Any] | None = None
    device_of: Callable[[Any], object] = lambda x: "cpu"  # None if it is on none yet
    move: Callable[[Any, Any], Any] | None = None  # to a Device, or to one of its own
    cast: Callable[[Any, DType], Any] | None = None  # unchecked
    # Given a tensor and a cast's two dtypes, gives one from which `cast` rounds only once.
    nudged: Callable[[Any, DType, DType], Any] = lambda x, source, target: x
    values: Callable[[Any], object] = lambda x: x  # those that a cast must check; None if traced
    extremes: Callable[[Any], object] | None = None  # a tensor of its least and greatest value
    where: Callable[[Any, Any, Any], Any] | None = None  # as NumPy's. It goes with `extremes`.
    relayout: Callable[[Any, Relayout], Any] = lambda x, change: change.by_engine()
    # arrange(x, dim_order, dtype=None, copy=False) makes it dense in that order, for any extents.
    # It copies only if it must, or casts, or `copy` is true.
    arrange: Callable[..., Any] | None = None
    # For extents that are known only when a trace runs. It takes a shape's pattern and the names.
    check_when_run: Callable[[Any, Sequence[Any], dict[str, Any]], None] | None = None
    assemble: Callable[[Any, list[Any]], Any] | None = None  # a tensor like this, of these parts
    # For a framework that cannot say whether a gradient was stopped. Given inputs, results and an
    # error, it returns results that raise the error if they are differentiated.
    bar_gradient: (
        Callable[[Sequence[Any], Sequence[Any], Callable[[], Exception]], list[Any]] | None
    ) = None
