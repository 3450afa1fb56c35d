"""Fresh memory, in any framework."""

import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar, overload

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._convert import targets
from dlpack_bridge._convert.execute import execute
from dlpack_bridge._convert.plan import plan
from dlpack_bridge._convert.requirements import LOOKING, Requirements
from dlpack_bridge._model.casting import value_type
from dlpack_bridge._model.device import is_host
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.layout import Layout, Order
from dlpack_bridge._model.views import IMMUTABLE, meta_tensor, span_of, view
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for

Array = TypeVar("Array")
Shape = int | Sequence[int]


@overload
def empty(
    shape: Shape,
    dtype: object = None,
    *,
    like: None = None,
    order: Order = "C",
    device: object = None,
) -> Tensor: ...
@overload
def empty(
    shape: Shape,
    dtype: object = None,
    *,
    like: str | ModuleType | type,
    order: Order = "C",
    device: object = None,
) -> Any: ...
@overload
def empty(
    shape: Shape, dtype: object = None, *, like: Array, order: Order = "C", device: object = None
) -> Array: ...
@hidden_from_dynamo
def empty(
    shape: Shape,
    dtype: object = None,
    *,
    like: object = None,
    order: Order = "C",
    device: object = None,
) -> Any:
    """Return a tensor that holds no values yet, with the framework, device and dtype of `like`.

    Parameters
    ----------
    shape, dtype
        Without a dtype from here or from `like`, it is float32.
    like
        Anything that `convert` takes as its target. Without it the result is a `Tensor`.
    order, device
        As in `convert`.

    Examples
    --------
    >>> empty((2, 3), like=numpy.zeros(1, "int8"), order="F").strides
    (1, 2)
    """
    extents = tuple(shape) if isinstance(shape, Sequence) else _extents(shape)
    layout = Layout.from_dim_order(
        extents, "C" if isinstance(order, str) and order == "dense" else order
    )
    reqs = _native.requirements_of_convert(
        Tensor if like is None else like, device=device, order=order
    )
    kind = _dtype_of(like) if dtype is None else DType(dtype)
    target, where = reqs.target, reqs.options.device
    if target and kind.lanes == 1 and target.lacks(kind):
        kind = value_type(kind)
    meta = meta_tensor(layout.shape, kind, strides=layout.strides)
    if target and target.empty and not target.lacks(kind):
        return target.empty(meta, reqs.options.given_device)
    if where and not is_host(where.type):
        plan(meta, reqs)  # which refuses what it must before anything is allocated
        if (memory := backend_for(where.type).allocate(meta, where, reqs.options)) is not None:
            return execute(memory, reqs)
    return _from_the_host(meta, reqs)


def _extents(shape: Any) -> tuple[int, ...]:
    try:
        return (operator.index(shape),)
    except TypeError:
        if isinstance(shape, str) or not hasattr(shape, "__iter__"):
            raise TypeError(f"a shape is an integer or a sequence of them, not {shape!r}") from None
        return tuple(shape)


def _dtype_of(like: Any) -> DType:
    if like is None or not isinstance(targets.like(like), targets.Like):
        return DType("float32")
    description = _native.dispatch_entry(like).source.operations.describe(like)
    return DType(description.dtype) if description else LOOKING.import_source(like).dtype


def _from_the_host(meta: Tensor, reqs: Requirements) -> Any:
    dtype = meta.dtype
    tensor = _native.allocate(meta.shape, meta.strides, dtype, reqs.copy_alignment(meta))
    if tensor.size and (dtype == "bool" or dtype.padded):  # not every byte is one of their values
        np.asarray(span_of(tensor)).fill(0)
    if reqs.target and reqs.target.immutable:  # nobody else has it, so it needs no copy
        tensor = view(tensor, add=IMMUTABLE)
    return reqs.convert(tensor)
