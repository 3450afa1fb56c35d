"""Holding a third party's `wrap` to its promise: the same memory, dtype and shape."""

from collections.abc import Callable
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._model.casting import value_shape, value_type
from dlpack_bridge._model.errors import DTypeError, LayoutError, copy_required, warn
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import is_meta
from dlpack_bridge._native import Tensor

_MOST_KINDS = 256


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.strides, tensor.readonly, tensor.data_ptr % 64


def _imported(result: object) -> Tensor | None:
    """None if it shows no memory of its own."""
    if not (hasattr(result, "__dlpack__") or _native.dispatch_entry(result).adapter):
        return None
    try:
        return _native.requirements_of_convert(Tensor, detach=True).import_source(result)
    except Exception:  # a target need not be a source
        return None


class WrapCheck:
    """Checks the results for each kind of host tensor until one of them has passed."""

    def __init__(self, name: str, advice: str | None) -> None:
        self._name, self._advice = name, advice
        self._passed: set[tuple[object, ...]] = set()
        self._copied: set[tuple[object, ...]] = set()

    def applied_to(self, target: Target, *, forbids_copy: bool) -> Target:
        wrap: Callable[[Any], Any] = target.wrap or (lambda source: source)
        takes_capsule = target.delivery == _native.DELIVER_CAPSULE

        def checked(tensor: Tensor) -> Any:
            result = wrap(_native.capsule_of(tensor, target.legacy) if takes_capsule else tensor)
            is_due = self._copied or len(self._passed) < _MOST_KINDS
            if is_due and tensor._on_host and _kind(tensor) not in self._passed:
                self._check(tensor, result, forbids_copy)
            return result

        return target._replace(
            delivery=_native.DELIVER_TENSOR,
            wrap=checked,
            was_copied=lambda tensor: _kind(tensor) in self._copied,
        )

    def _check(self, given: Tensor, result: object, forbids_copy: bool) -> None:
        made = _imported(result)
        if made is not None and value_type(made.dtype) != value_type(given.dtype):
            raise DTypeError(f"{self._name} turned {given.dtype} into {made.dtype}")
        if made is not None and value_shape(made) != value_shape(given):
            raise LayoutError(f"{self._name} turned shape {given.shape} into {made.shape}")
        is_copy = made is not None and self._is_elsewhere(made, given, result)
        if len(kinds := self._copied if is_copy else self._passed) < _MOST_KINDS:
            kinds.add(_kind(given))
        if not is_copy:
            return
        reason = f"{self._name} made a copy of the tensor that it was given"
        note_copy(given.nbytes, reason)
        if forbids_copy:
            raise copy_required([reason])
        if advice := self._advice:
            self._advice = None
            warn(f"{reason}, so writes are not shared; {advice}")

    @staticmethod
    def _is_elsewhere(made: Tensor, given: Tensor, result: object) -> bool:
        if not given.size or made.is_copy or is_meta(made) or made.data_ptr == given.data_ptr:
            return False
        # If a second import gives another address, it is the export that copies, and not `wrap`.
        again = _imported(result)
        return again is not None and again.data_ptr == made.data_ptr
