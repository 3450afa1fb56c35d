"""The options of one call."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from dlpack_bridge._model.device import Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.streams import Streams


class Options(NamedTuple):
    """Mostly the keywords of `convert`, after their checks. Other calls take a few of them."""

    device: Device | None = None
    copy: bool | None = None
    stream: object = None
    consumer: Streams | None = None  # takes the tensor within this call, and nobody after it
    loaded_frameworks: Callable[[], Iterable[Streams]] = tuple
    given_device: object = None  # as the caller named it, which only the target may understand
    variant: str | None = None  # of the result, for a framework with several kinds of tensor
    assume_no_writes: bool = False
    dtype: DType | None = None
    narrow: bool = False
    detach: bool = False
    lends: bool = False  # the result is used only during a call, while the source stays as it is
    only_looks: bool = False  # no source may be computed or used up
    only_reads: bool = False  # only the values matter, so what cannot be imported is downloaded
    for_sharing: bool = False  # copies are put off, so that one shared block can take them all
    is_strict: bool = False  # `stream` is taken only as DLPack spells it

    @property
    def insists_on_sharing(self) -> bool:
        """Whether the caller accepts the risks of sharing memory that can change."""
        return self.copy is False or self.assume_no_writes or self.lends
