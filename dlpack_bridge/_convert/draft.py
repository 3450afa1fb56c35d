"""A plan while it is being made, and the steps that it consists of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.views import Deferred
from dlpack_bridge._native import Tensor


class Step(NamedTuple):
    """`run` is given the requirements and the last result: a `Tensor`, or a framework's tensor."""

    name: str
    run: Callable[..., Any]
    reasons: Sequence[str] = ()  # why it copies
    caution: str | None = None  # how the values may still cause a refusal
    reports_itself: bool = False  # it learns only as it runs what to tell `track_copies`
    nbytes: int | None = None  # of its copy, if that is not to be read from the result
    takes_original: bool = False  # `run` is also given the object that was imported


def copy_reasons(steps: list[Step]) -> list[str]:
    return [reason for step in steps for reason in step.reasons]


def why_import_copies(tensor: Tensor) -> list[str]:
    if isinstance(tensor._context, Deferred):
        return [tensor._context.reason]
    return ["its producer exported a copy"] if tensor.is_copy else []


class Draft(ABC):
    """The steps so far. The planner decides what must happen, and a subclass adds the step for it.

    `found` are the mismatches that those steps leave, and `tensor` is what they were found in.
    """

    __slots__ = ("found", "layout_is_a_guess", "reqs", "steps", "tensor")

    def __init__(self, tensor: Tensor, reqs: Requirements, found: int) -> None:
        self.tensor, self.reqs, self.found = tensor, reqs, found
        self.steps: list[Step] = []
        self.layout_is_a_guess = False  # another library will make the memory

    @abstractmethod
    def start(self) -> None:
        """Make the source ready for the other steps."""

    @abstractmethod
    def cast(self, dtype: DType, reason: str) -> None: ...

    @abstractmethod
    def place(self) -> None:
        """Bring it to the device and into the encoding that are required, if it is not there."""

    @abstractmethod
    def copy(self, reasons: list[str]) -> None:
        """Copy it into the required layout."""

    @abstractmethod
    def share(self) -> None:
        """Do without a copy, as nothing that is known so far calls for one."""

    @abstractmethod
    def finish(self) -> None:
        """Check and deliver the result."""
