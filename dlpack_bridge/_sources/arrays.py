"""Objects with `__array__`, which may lend their memory, copy it, or compute it on each call."""

import operator
import sys
from functools import partial
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model.dtype import DType, from_numpy
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import IS_COPY, Deferred, integers_of, is_meta, meta_tensor, view
from dlpack_bridge._sources.reading import Reading, Unread


def _as_array(x: Any, **keywords: object) -> Any:
    """Calls `__array__` itself, since `np.asarray` would drop a mask."""
    array = x.__array__(**keywords)
    if not isinstance(array, (np.ndarray, np.generic)):
        raise BridgeError(f"{type(x).__name__}.__array__ returned a {type(array).__name__}")
    return array


def _computed(x: Any, has_axes: bool = False) -> object:
    library = str(type(x).__module__).partition(".")[0]
    if library == "dask":  # its __array__ drops masks, and turns nulls into NaN
        return x.compute()
    if library == "h5py" and type(x).__name__ == "Dataset" and has_axes:
        return x[...]  # its __array__ zeroes the result first, and has no compiled reader
    return _as_array(x)


def is_chunked(x: Any) -> bool:
    """Whether it is an array on disk or a task graph, which has no values until it is read."""
    return hasattr(type(x), "chunks") or hasattr(type(x), "__dask_graph__")


def _if_lent(x: Any) -> Any:
    """The array over its own memory, or None if `__array__` says that it would have to copy."""
    try:
        try:
            return _as_array(x, copy=False)
        except TypeError:  # its `__array__` dates from before NumPy 2 added `copy`
            return _as_array(x)
    except (ValueError, RuntimeError):
        return None


def _is_ours_alone(held: list[Any]) -> bool:
    """Whether `held[0]` is an array that nobody else refers to, and so must be a fresh copy."""
    if not isinstance(held[0], np.ndarray):
        return False
    # How many references Python itself holds varies, so each array in the chain of bases is
    # compared with one that is held in the same way and known to have no other.
    fresh = [np.empty(1)[:]]
    links: tuple[Any, Any] = held[0], fresh[0]
    while isinstance(links[0], np.ndarray) and sys.getrefcount(links[0]) == sys.getrefcount(
        links[1]
    ):
        if links[0].base is None:
            return bool(links[0].flags.owndata)
        links = links[0].base, fresh[0].base
    return False


def _private(held: list[Any], name: str) -> object:
    """A source may keep the copy that it gives out, as a cache, and write to it later."""
    if not isinstance(held[0], np.ndarray) or _is_ours_alone(held):
        return held[0]
    note_copy(held[0].nbytes, f"{name} may keep the copy that it gave out")
    return held[0].copy(order="K")


def _address(array: Any) -> int:
    return _native.address_of_ndarray(np.asarray(array))


def _is_lent_again(array: Any, x: Any) -> bool:
    """copy=False proves nothing, as some ignore it. Two live results at one address do."""
    if not array.size or (again := _if_lent(x)) is array or _address(again) == _address(array):
        return True
    reason = f"{type(x).__name__} was asked twice, to see if it lends memory"
    note_copy(np.asarray(again).nbytes, reason)
    return False


def _declared(x: Any) -> tuple[tuple[int, ...], DType] | None:
    try:
        shape, dtype = tuple(map(operator.index, x.shape)), x.dtype
    except (AttributeError, TypeError):  # Dask gives NaN for an extent that it does not know
        return None
    return (shape, from_numpy(dtype)) if isinstance(dtype, np.dtype) else None


def read(x: Any, reading: Reading, *, is_lazy: bool) -> object:
    """Its own memory if it lends that, or else the meta tensor of a copy."""
    held = [None if is_lazy else _if_lent(x)]
    is_fresh = _is_ours_alone(held)
    if held[0] is not None and not is_fresh and _is_lent_again(held[0], x):
        return held[0]
    name = type(x).__name__
    reason = f"{name} gives out only a copy of its values"
    if held[0] is None:
        if declared := _declared(x):
            caution = "it is read only by the call itself, and what it gives may be refused"
            compute = partial(_computed, x, has_axes=bool(declared[0]))
            deferred = Deferred(reason, lambda: _private([compute()], name), caution=caution)
            return meta_tensor(*declared, context=deferred)
        if reading.options.copy is False:
            raise reading.copy_forbidden([reason])
        if reading.options.only_looks:
            raise Unread(x)
        held = [_computed(x)]
        is_fresh = _is_ours_alone(held)
    made = reading.load(held[0])
    if is_fresh and not is_meta(made):
        deferred = Deferred(reason, lambda: made, made=view(made, add=IS_COPY))
    else:
        deferred = Deferred(reason, lambda: _private(held, name), integers=integers_of(made))
    return meta_tensor(made.shape, made.dtype, context=deferred)
