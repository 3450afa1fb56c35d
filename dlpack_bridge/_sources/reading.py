"""What the readers of these sources are told of the call, and how the importer calls them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._model.options import Options
from dlpack_bridge._native import Tensor

PROTOCOLS = (
    "__dlpack__",
    "__dlpack_c_exchange_api__",
    "__array_interface__",
    "__cuda_array_interface__",
)


class Reading(Protocol):
    options: Options

    @property
    def load(self) -> Callable[[object], Tensor]: ...
    @property
    def cast_dtype(self) -> DType | None: ...
    def copy_forbidden(self, reasons: list[str]) -> BridgeError: ...


class Reader(NamedTuple):
    """For a type that is read in place of being asked for a protocol. C reads these by name."""

    read: Callable[[Any, Reading], object] | None = None  # gives the source to import for it
    copy_at_once: Callable[[Any, int], object] | None = None  # see `tables.copy_at_once`
    is_column: bool = False


class Unread(BridgeError):
    """Nothing is known of this source until it is read, and the call may only look."""

    def __init__(self, x: object, *, may_share: bool = False) -> None:
        super().__init__(f"nothing is known of this {type(x).__name__} until it is read")
        self.may_share = may_share
