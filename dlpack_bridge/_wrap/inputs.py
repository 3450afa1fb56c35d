"""The Specs of `wrap`'s `inputs`, and what a written argument must be to cross frameworks."""

from collections.abc import Callable, Mapping
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._contracts.binding import Binding, check_specs
from dlpack_bridge._contracts.signatures import signatures_of
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.errors import CopyRequiredError, LayoutError, ReadOnlyError


class Inputs(Binding):
    """`prepare_writes` is given the caller's tensors, and `meet` those of the function."""

    def __init__(self, function: Callable[..., Any], label: str, inputs: object) -> None:
        if not isinstance(inputs, Spec | Mapping):
            raise TypeError(f"inputs is a Spec, or a dict of them by name, not {inputs!r}")
        if isinstance(inputs, Mapping):
            check_specs(inputs, "inputs")
        super().__init__(label, signatures_of(function), inputs, trees=True)

    def prepare_writes(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], sharing: Requirements
    ) -> None:
        """Refuses any of the caller's tensors that would not see the function's writes."""
        self.check_exclusive(args, kwargs)
        self.visit(lambda argument, x: _prepare_write(x, argument.spec, sharing), args, kwargs)


def _prepare_write(x: Any, spec: Spec, sharing: Requirements) -> None:
    entry = _native.dispatch_entry(x)
    if not spec._contract.writable or entry.adapter is sharing.adapter:
        return
    source = entry.source
    if source.rebind or source.operations.describe(x):
        raise ReadOnlyError(
            "it is to be written, which a tensor that is traced or computed lazily cannot be; "
            "have the function return its result"
        )
    spec.require(x)
    try:
        sharing.convert(x)
    except CopyRequiredError as error:
        cause = str(error).rpartition(";")[0]
        raise LayoutError(f"{cause}; writes to a copy would be lost, so none is made") from None
