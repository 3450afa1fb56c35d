"""Refusing a tensor that a tape or a trace follows, since neither would follow the result."""

from dlpack_bridge._adapters.records import DETACH, GRADIENT, TRACE
from dlpack_bridge._exchange.needs import Need
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._native import route_of


def refuse_loss(x: object, need: Need) -> None:
    route = route_of(x)
    recording = route.source.recording
    lost = recording.carried_by(x) & ~need.leaves
    name = route.adapter and route.adapter.name
    if lost & GRADIENT:
        fix = f"{recording.fix}, or {DETACH}" if recording.fix else DETACH
        raise BridgeError(
            f"{name} is recording a gradient of this tensor, which would be cut here; "
            f"if that is meant, pass {fix}"
        )
    if lost & TRACE:
        raise BridgeError(
            f"{name} is tracing this tensor, and the trace would keep this run's values; do the "
            f"work in a custom operator or, if that is meant, pass {DETACH}"
        )
