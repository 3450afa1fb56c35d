"""Layout contracts: what a callee needs, met by a view where possible and else by a copy."""

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._exchange.needs import Need, Terms, for_spec, for_spec_with
from dlpack_bridge._loading import once
from dlpack_bridge._model.device import parse_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.layout import NAMED_ORDERS, Layout, Order, parse_order
from dlpack_bridge._model.public import public
from dlpack_bridge._model.views import LINEAR

Shape: TypeAlias = Sequence[int | str | None]
_MAX_ALIGN = 2**30


def _parse_shape(shape: Shape) -> tuple[int | str | None, ...]:
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        raise TypeError(f"shape is a sequence of extents, names and None, not {shape!r}")
    extents = tuple(n if n is None or isinstance(n, str) else operator.index(n) for n in shape)
    if any(isinstance(n, int) and not 0 <= n < 2**63 for n in extents):
        raise ValueError(f"shape {extents} has an impossible extent; None stands for any")
    return extents


def _common_rank(**terms: object) -> int:
    ranks = {name: len(term) for name, term in terms.items() if isinstance(term, tuple)}
    rank = max(ranks.values(), default=0)
    if len(set(ranks.values())) > 1:
        raise ValueError(f"the terms disagree on the number of dimensions: {ranks}")
    if rank > _native.DLB_MAX_NDIM:
        raise ValueError(f"a tensor has at most {_native.DLB_MAX_NDIM} dimensions, not {rank}")
    order = terms["order"]
    if (
        ranks
        and order == "channels_last"
        and not _native.named_dim_order(NAMED_ORDERS[order], rank)
    ):
        raise ValueError(f"channels_last needs 3 to 5 dimensions, and the shape has {rank}")
    return rank


@public
class Spec(_native.SpecBase):
    """A contract, parsed once. The keywords are those of `require`.

    >>> Spec("C", dtype="float32", shape=(None, 3)).require(numpy.zeros((3, 2), "f").T).strides
    (3, 1)
    """

    def __init__(
        self,
        order: Order | None = None,
        *,
        strides: Sequence[int] | None = None,
        dtype: object = None,
        shape: Shape | None = None,
        device: str | tuple[int, int] | None = None,
        align: int | None = None,
        writable: bool = False,
        copy: bool | None = None,
        stream: object = None,
    ) -> None:
        parsed = None if order is None else parse_order(order)
        strides = None if strides is None else tuple(map(operator.index, strides))
        shape = None if shape is None else _parse_shape(shape)
        dtype = None if dtype is None else DType(dtype)
        rank = _common_rank(order=parsed, strides=strides, shape=shape)
        if strides and not all(-(2**63) <= stride < 2**63 for stride in strides):
            raise ValueError(f"strides {strides} do not fit in 64 bits")
        if parsed is not None and strides is not None:
            raise ValueError("give an order or exact strides, not both")
        if align is not None and not (0 < operator.index(align) <= _MAX_ALIGN and _is_pow2(align)):
            raise ValueError(f"align must be a power of two up to {_MAX_ALIGN}, not {align}")
        if writable and strides and shape:
            # Open extents could be 1, which overlaps least.
            least = Layout([n if isinstance(n, int) else 1 for n in shape], strides)
            if not least.is_non_overlapping:
                raise ValueError(f"strides {strides} overlap at shape {shape}: never writable")

        self._order = parsed
        self._terms = {
            "order": parsed,
            "strides": strides,
            "dtype": dtype,
            "shape": shape,
            "device": device,
            "align": align,
            "writable": bool(writable) or None,
            "copy": copy,
            "stream": stream,
        }
        named_axes = tuple((axis, n) for axis, n in enumerate(shape or ()) if isinstance(n, str))
        extents = [n if isinstance(n, int) else _native.DLB_ANY for n in shape or ()]
        contract = _native.Contract(
            order=NAMED_ORDERS[parsed] if isinstance(parsed, str) else _native.DLB_ORDER_ANY,
            ndim=rank,
            shape=None if shape is None else extents,
            dim_order=None if isinstance(parsed, str) else parsed,
            strides=strides,
            dtype=dtype,
            device=(0, 0) if device is None else parse_device(device, default_id=_native.DLB_ANY),
            align=int(align or 0),
            writable=bool(writable),
            named_axes=named_axes,
            names_repeat=len({name for _, name in named_axes}) < len(named_axes),
        )
        vouched = _native.TENSOR_VOUCHED_OVERLAP * bool(writable)
        vouched |= LINEAR * (parsed is not None or strides is not None)
        super().__init__(
            for_spec(Terms(contract, vouched, bool(writable), bool(strides)), copy, stream)
        )

    def __repr__(self) -> str:
        given = (f"{name}={term!r}" for name, term in self._terms.items() if term is not None)
        return f"Spec({', '.join(given)})"

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(Spec, **self._terms), ()  # type: ignore[arg-type]

    @once
    def _need_of_argument(self) -> Need:
        """For an argument that is handed on in its own framework, with its gradient."""
        return for_spec_with(self._need, None, None, detaches=True)


def _is_pow2(number: int) -> bool:
    return number & (number - 1) == 0
