"""Refusing a tensor that a tape or a trace follows, since neither would follow the result."""

from dlpack_bridge._adapters.source import DETACH, GRADIENT, TRACE
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._native import dispatch_entry


def refuse_loss(x: object, reqs: Requirements) -> None:
    entry = dispatch_entry(x)
    tracing = entry.source.tracing
    lost = tracing.state_of(x) & ~reqs.may_discard
    name = entry.adapter and entry.adapter.name
    if lost & GRADIENT:
        fix = f"{tracing.fix}, or {DETACH}" if tracing.fix else DETACH
        raise BridgeError(
            f"{name} is recording a gradient of this tensor, which would be cut here; "
            f"if that is meant, pass {fix}"
        )
    if lost & TRACE:
        raise BridgeError(
            f"{name} is tracing this tensor, and the trace would keep this run's values; do the "
            f"work in a custom operator or, if that is meant, pass {DETACH}"
        )
