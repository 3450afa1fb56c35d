"""The exceptions and the warning. A bad argument is a plain TypeError or ValueError instead."""

import sys
import warnings
from collections.abc import Iterable
from types import FrameType

from dlpack_bridge._model.public import public


@public
class BridgeError(BufferError):
    """A tensor cannot be handed over. The base of all the library's errors."""


@public
class InvalidTensorError(BridgeError):
    """A capsule, descriptor or file is malformed."""


@public
class LayoutError(BridgeError):
    """The shape, strides or alignment are not those required."""


@public
class DTypeError(BridgeError):
    """The element type is not the one required, or cannot be represented."""


@public
class DeviceError(BridgeError):
    """The memory is on the wrong device, or the device or its driver failed."""


@public
class ReadOnlyError(BridgeError):
    """Writable memory is required, and this is read-only."""


@public
class CopyRequiredError(BridgeError, ValueError):
    """Only a copy would do, and `copy=False` forbids one."""


@public
class BridgeWarning(UserWarning):
    """The result is right, but something that led to it should be fixed."""


class NotATensorError(TypeError, AttributeError):
    """The array API standard asks for an AttributeError where `__dlpack__` is missing."""


class StreamError(ValueError):
    """A bad `stream` argument, kept apart from the ValueErrors that frameworks raise."""


_PLAIN = (TypeError, ValueError, NotATensorError, StreamError)
# The second has the frame by which we hide from torch.compile.
_OURS = ("dlpack_bridge.", "torch._dynamo.eval_frame")


def copy_required(reasons: Iterable[str]) -> CopyRequiredError:
    return CopyRequiredError("; ".join([*reasons, "pass copy=None to allow a copy"]))


def nearest_caller() -> tuple[FrameType, int]:
    """The first frame outside this package, and its level for a warning."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str) -> None:
    warnings.warn(message, BridgeWarning, stacklevel=nearest_caller()[1])


def located(error: Exception, where: str) -> None:
    """Make the error say where it happened. Other libraries' errors get a note instead."""
    if isinstance(error, BridgeError) or type(error) in _PLAIN:
        error.args = (f"{where}: {error}",)
    else:
        error.add_note(where)
