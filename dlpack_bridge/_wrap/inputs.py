"""The Specs of `wrap`'s `inputs`, and what a written argument must be to cross frameworks."""

from collections.abc import Callable, Mapping
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._contracts.binding import Argument, Binding, check_specs
from dlpack_bridge._contracts.conform import conform
from dlpack_bridge._contracts.signatures import signatures_of
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.errors import CopyRequiredError, LayoutError, ReadOnlyError


def checked_inputs(inputs: object) -> Spec | Mapping[str, Spec]:
    if not isinstance(inputs, Spec | Mapping):
        raise TypeError(f"inputs is a Spec, or a dict of them by name, not {inputs!r}")
    if isinstance(inputs, Mapping):
        check_specs(inputs, "inputs")
    return inputs


class Inputs(Binding):
    """`prepare_writes` is given the caller's tensors, and `meet` those of the function."""

    def __init__(self, function: Callable[..., Any], label: str, inputs: object) -> None:
        super().__init__(label, signatures_of(function), checked_inputs(inputs), trees=True)

    def prepare_writes(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], sharing: Requirements
    ) -> list[Any]:
        """The caller's tensors that are written. Refuses any that would not see the writes."""
        written = []

        def prepare(argument: Argument, x: Any) -> None:
            if argument.spec._contract.writable:
                _prepare_write(x, argument.spec, sharing)
                written.append(x)

        self.check_exclusive(args, kwargs)
        self.visit(prepare, args, kwargs)
        return written


def _prepare_write(x: Any, spec: Spec, sharing: Requirements) -> None:
    entry = _native.dispatch_entry(x)
    if entry.adapter is sharing.adapter:
        return
    source = entry.source
    meta = source.operations.describe(x)
    if meta and meta.strides is not None and not (sharing.target and sharing.target.immutable):
        conform(x, spec, {})  # a graph of PyTorch copies the new values into it
        return
    if source.rebind or meta:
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
