"""Warnings that a gradient or a trace follows a tensor, and will not follow the result."""

from dlpack_bridge._adapters.records import GRADIENT, TRACE
from dlpack_bridge._exchange.needs import Need
from dlpack_bridge._model.errors import warn
from dlpack_bridge._native import route_of


def losses(x: object, need: Need) -> list[str]:
    """A sentence for each gradient or trace that this call cuts."""
    route = route_of(x)
    recording = route.source.recording
    lost = recording.carried_by(x) & ~need.leaves
    name = route.adapter and route.adapter.name
    sentences = {
        GRADIENT: f"{name} is recording a gradient of this tensor, which is cut here; "
        f"pass {recording.fix} if that is meant",
        TRACE: f"{name} is tracing, and does not see what is done with this tensor from here on, "
        "so the trace will keep this run's values; do the work in a custom operator",
    }
    return [sentence for kind, sentence in sentences.items() if lost & kind]


def warn_of_loss(x: object, need: Need) -> None:
    for loss in losses(x, need):
        warn(loss)
