"""`Spec`: a contract, and whether a copy may be made to meet it."""

import functools
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._convert.requirements import Requirements, for_contract
from dlpack_bridge._loading import once
from dlpack_bridge._model.contract import Contract, Shape, Strides
from dlpack_bridge._model.layout import Order
from dlpack_bridge._model.public import public


@public
class Spec(_native.SpecBase):
    """What a tensor must be like, parsed once for any number of calls.

    Two Specs are equal if each of their terms is, however it was spelled.

    Parameters
    ----------
    order, strides, dtype, shape, device, align, writable, copy, stream
        As in `require`. `dtype` may name kinds of the array API, such as "real floating".
    exclusive
        `accepts` refuses an argument that shares an element with another one, unless the two are
        the very same view. It needs `writable=True`.

    Examples
    --------
    >>> Spec("C", dtype="float32", shape=(None, 3)).require(numpy.zeros((3, 2), "f").T).strides
    (3, 1)
    """

    def __init__(
        self,
        order: Order | None = None,
        *,
        strides: Strides | None = None,
        dtype: object = None,
        shape: Shape | None = None,
        device: object = None,
        align: int | None = None,
        writable: bool = False,
        exclusive: bool = False,
        copy: bool | None = None,
        stream: object = None,
    ) -> None:
        contract = self._contract = Contract(
            order,
            strides=strides,
            dtype=dtype,
            shape=shape,
            device=device,
            align=align,
            writable=writable,
        )
        if exclusive and not writable:
            raise ValueError("exclusive=True is for an argument that is written; add writable=True")
        self._keywords: dict[str, Any] = {
            **contract.keywords,
            "exclusive": bool(exclusive) or None,
            "copy": copy,
            "stream": stream,
        }
        super().__init__(for_contract(contract, copy, stream))
        self._terms = (*contract.terms, bool(exclusive), self._requirements.options.copy)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        ours, theirs = self._keywords["stream"], other._keywords["stream"]
        # One framework's stream may raise if it is compared with anything else.
        return self._terms == other._terms and (type(ours), ours) == (type(theirs), theirs)

    def __hash__(self) -> int:
        return hash(self._terms)  # a stream need not have a hash

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in self._keywords.items() if value is not None)
        return f"Spec({', '.join(given)})"

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(Spec, **self._keywords), ()

    @once
    def _argument_requirements(self) -> Requirements:
        return self._requirements.for_owner(self._requirements.options.copy)

    def _with(self, **changes: object) -> "Spec":
        return Spec(**{**self._keywords, **changes})
