"""What the readers of these sources are told of the call."""

from collections.abc import Callable
from typing import NamedTuple

from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._native import Tensor


class Reading(NamedTuple):
    load: Callable[[object], Tensor]  # the importer, for a source's items and columns
    dtype: DType | None = None  # what the call will cast to
    only_looks: bool = False  # nothing may be computed or used up
    copy_refusal: Callable[[list[str]], BridgeError] | None = None  # if it may not copy
    assume_no_writes: bool = False


class Unread(BridgeError):
    """Nothing is known of this source until it is read, and the call may only look."""

    may_share = False


def unread(x: object, *, may_share: bool = False) -> Unread:
    error = Unread(f"nothing is known of this {type(x).__name__} until it is read")
    error.may_share = may_share
    return error
