"""What a tensor carries beside its values. It stays in its own framework, or a warning is given."""

from typing import Any

from dlpack_bridge._adapters.records import GRADIENT, TRACE
from dlpack_bridge._exchange.needs import LOOKING, Need
from dlpack_bridge._model.device import parse_device
from dlpack_bridge._model.errors import warn
from dlpack_bridge._native import route_of


def losses(x: object, need: Need) -> list[str]:
    """A sentence for each record that its framework keeps of `x`, and that the result is not in."""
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


def is_kept(x: object, need: Need) -> bool:
    route = route_of(x)
    carries = route.source.operations.carries
    return bool(route.adapter is need.adapter and carries and carries(x) and _stays(x, need))


def keep_own(x: Any, need: Need) -> Any:
    """For a tensor of the target's own that carries something. None if it must be imported."""
    if not _stays(x, need):
        return None
    operations = route_of(x).source.operations
    return operations.copy(x) if need.request.copy else operations.keep(x)


def _stays(x: Any, need: Need) -> bool:
    request = need.request
    if request.device is None or request.stream is not None:
        return request.stream is None
    description = route_of(x).source.operations.describe(x)
    if description and (description.device or description.parts):
        return not description.parts and parse_device(description.device) == request.device
    try:
        return LOOKING.import_source(x).device == request.device
    except BufferError:  # the usual way will say why
        return False
