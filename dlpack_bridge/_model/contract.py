"""What a tensor must be like: its dtype, shape, layout and device. The checker itself is in C."""

import operator
import re
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Self, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._model import device_names
from dlpack_bridge._model.device import CPU, CPU_TYPE, parse_device
from dlpack_bridge._model.dtype_sets import DTypeSet, parse_dtypes
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._model.layout import NAMED_ORDERS, Layout, Order, parse_order
from dlpack_bridge._model.patterns import Pattern, at_one_length

Shape: TypeAlias = Sequence[int | str | EllipsisType | None]
Strides: TypeAlias = Sequence[int | EllipsisType | None]
_MAX_ALIGN = 2**30


def _parse_shape(shape: Shape) -> Pattern:
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        raise TypeError(f"shape is a sequence of extents, names, None and ..., not {shape!r}")
    extents = tuple(
        n if n is None or isinstance(n, str | EllipsisType) else operator.index(n) for n in shape
    )
    if any(isinstance(n, int) and not 0 <= n < 2**63 for n in extents):
        raise ValueError(f"shape {extents} has an impossible extent; None stands for any")
    return extents


def _parse_strides(strides: Strides) -> Pattern:
    steps = tuple(s if s is None or s is ... else operator.index(s) for s in strides)
    if any(isinstance(s, int) and not _native.DLB_ANY_STRIDE < s < 2**63 for s in steps):
        raise ValueError(f"strides {steps} do not fit in 64 bits")
    return steps


def _check_rank(order: object, pattern: Pattern) -> None:
    if len(pattern) > _native.DLB_MAX_NDIM:
        raise ValueError(
            f"a tensor has at most {_native.DLB_MAX_NDIM} dimensions, not {len(pattern)}"
        )
    least = len(pattern) - (... in pattern)
    rank = max(least, 3) if ... in pattern else least
    if order == "channels_last" and not _native.named_dim_order(NAMED_ORDERS[order], rank):
        raise ValueError(f"channels_last needs 3 to 5 dimensions, and the shape has {least}")


def _encoded(pattern: Pattern | None, anything: int) -> list[int] | None:
    if pattern is None:
        return None
    return [
        _native.DLB_ELLIPSIS if n is ... else n if isinstance(n, int) else anything for n in pattern
    ]


def _named_axes(shape: Pattern) -> tuple[tuple[int, str], ...]:
    """Each name with its axis. An axis after an ellipsis counts from the end."""
    return tuple(
        (axis - len(shape) if ... in shape[:axis] else axis, name)
        for axis, name in enumerate(shape)
        if isinstance(name, str)
    )


def _can_be_written(shape: Pattern, strides: Pattern) -> bool:
    """Whether some tensor of this shape and these strides has no overlap."""
    if ... in shape:  # at another rank, the strides would belong to other axes
        return True
    axes = zip(shape, strides, strict=True)  # an open extent could be 1, and so is left out
    fixed = [(n, stride) for n, stride in axes if isinstance(n, int) and stride is not None]
    return Layout([n for n, _ in fixed], [stride for _, stride in fixed]).is_non_overlapping


class Contract(_native.Contract):
    """The part of a `Spec` that is about the tensor, and not about how it is obtained."""

    keywords: dict[str, Any]  # they build an equal contract, and can be pickled
    terms: tuple[object, ...]  # plain data, which is equal however the keywords were spelled
    dtypes: DTypeSet
    order: str | tuple[int, ...] | None
    shape: Pattern | None  # these two have one length
    strides: Pattern | None
    writable: bool

    def __new__(
        cls,
        order: Order | None = None,
        *,
        strides: Strides | None = None,
        dtype: object = None,
        shape: Shape | None = None,
        device: object = None,
        align: int | None = None,
        writable: bool = False,
        reads_elements: bool = False,
    ) -> Self:
        """With `reads_elements`, or with a dtype, each element must be aligned to its size."""
        parsed = None if order is None else parse_order(order)
        strides = None if strides is None else _parse_strides(strides)
        shape = None if shape is None else _parse_shape(shape)
        dtypes = parse_dtypes(dtype)
        dim_order = None if isinstance(parsed, str) else parsed
        patterns = at_one_length(order=dim_order, strides=strides, shape=shape)
        for pattern in patterns.values():
            _check_rank(parsed, pattern)
        extents, steps = patterns.get("shape"), patterns.get("strides")
        if parsed is not None and strides is not None:
            raise ValueError("give an order or exact strides, not both")
        align = None if align is None else operator.index(align)
        if align is not None and not (0 < align <= _MAX_ALIGN and align.bit_count() == 1):
            raise ValueError(f"align must be a power of two up to {_MAX_ALIGN}, not {align}")
        if writable and extents and steps and not _can_be_written(extents, steps):
            raise ValueError(f"strides {strides} overlap at shape {shape}: never writable")
        named_axes = _named_axes(extents or ())
        where = (0, 0) if device is None else parse_device(device, default_id=_native.DLB_ANY)
        contract = super().__new__(
            cls,
            order=NAMED_ORDERS[parsed] if isinstance(parsed, str) else _native.DLB_ORDER_ANY,
            ndim=max(map(len, patterns.values()), default=0),
            shape=_encoded(extents, _native.DLB_ANY),
            dim_order=dim_order,
            strides=_encoded(steps, _native.DLB_ANY_STRIDE),
            dtypes=dtypes.members,
            device=where,
            align=align or 0,
            writable=bool(writable),
            named_axes=named_axes,
            names_repeat=len({name for _, name in named_axes}) < len(named_axes),
            naturally_aligned=bool(dtypes.members) or reads_elements,
        )
        contract.order, contract.shape, contract.strides = parsed, extents, steps
        contract.dtypes, contract.writable = dtypes, bool(writable)
        contract.terms = (
            parsed,
            steps,
            None if extents == (...,) else extents,
            dtypes.key,
            tuple(CPU if where[0] == CPU_TYPE else where),  # the checker ignores a CPU's id
            align or 1,
            contract.writable,
        )
        contract.keywords = {
            "order": parsed,
            "strides": strides,
            "dtype": dtypes.terms[0] if len(dtypes.terms) == 1 else dtypes.terms or None,
            "shape": shape,
            "device": device_names.from_object(device) or device,
            "align": align,
            "writable": bool(writable) or None,
        }
        return contract

    def mismatch(self, tensor: _native.Tensor, /) -> Any:
        """The error for the first requirement that the tensor fails, or None."""
        error = super().mismatch(tensor)
        if isinstance(error, DTypeError) and self.dtypes.has_kinds:  # C knows only their members
            error.args = (re.sub("needed [^;]*", f"needed {self.dtypes.in_words()}", str(error)),)
        return error
