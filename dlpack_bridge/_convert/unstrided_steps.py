"""The steps for a sparse, ragged or quantized tensor on its way to its own framework."""

from typing import Any

from dlpack_bridge._adapters.operations import Unstrided
from dlpack_bridge._adapters.unstrided import name_of
from dlpack_bridge._convert import targets
from dlpack_bridge._convert.draft import Step
from dlpack_bridge._convert.owner_steps import OwnerDraft
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model import casting, ranges
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError, LayoutError, located
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.tracking import note_copy

# What the frameworks raise for an operation that they lack for such a tensor.
_UNSUPPORTED = RuntimeError, TypeError, ValueError, OSError


class UnstridedDraft(OwnerDraft):
    """No import can do what its framework cannot, so a keyword that this cannot meet is refused."""

    __slots__ = ("_unstrided",)

    def __init__(self, x: Any, reqs: Requirements, unstrided: Unstrided) -> None:
        self._x, self._unstrided, options = x, unstrided, reqs.options
        if reqs.contract:
            raise self._refusal(LayoutError, "has no strides to put in an order", "order")
        if options.stream is not None:
            raise self._refusal(BridgeError, "cannot be ordered on a stream", "stream")
        is_never_cast = unstrided.map_values is None and unstrided.dtype is None
        if options.dtype and is_never_cast and not _has_dtype(x, options.dtype):
            raise self._cannot_cast(options.dtype)
        super().__init__(x, reqs, None)

    def _refusal(self, error: type[BridgeError], fault: str, keyword: str) -> BridgeError:
        kind, cure = self._unstrided[:2]
        return error(
            f"this {name_of(self._x)} {fault}: it is {kind}; drop {keyword}=, or pass {cure}"
        )

    def _cannot_cast(self, dtype: DType, cause: str = "") -> BridgeError:
        return self._refusal(DTypeError, f"cannot be cast to {dtype}{cause}", "dtype")

    def _adapted(self, step: Step) -> Step:
        def run(reqs: Requirements, x: Any) -> Any:
            try:
                result = step.run(reqs, x)
            except BridgeError:
                raise
            except _UNSUPPORTED as error:
                raise self._failure(step.name, error) from error
            if step.reasons and step.name != "cast":  # converting its values has reported a cast
                note_copy(self._unstrided.nbytes(result), *step.reasons)
            return result

        return step._replace(run=run, reports_itself=True)

    def _failure(self, step: str, error: Exception) -> BridgeError:
        first_line = str(error).strip().partition("\n")[0]
        cause = f" ({first_line})"
        if step == "cast":
            return self._cannot_cast(self.reqs.dtype_for(self.tensor.dtype), cause)
        if step == "move":
            return self._refusal(DeviceError, f"cannot be moved{cause}", "device")
        fault = "cannot be copied" if step == "copy" else "cannot be detached"
        return self._refusal(BridgeError, f"{fault}{cause}", step)

    def cast(self, dtype: DType, reason: str) -> None:
        """Its stored values are cast as any dense tensor is, and so get the same checks."""
        old, target, map_values = self.tensor.dtype, self.reqs.target, self._unstrided.map_values
        dtypes = self._unstrided.dtypes
        if map_values is None or (dtypes is not None and dtype not in dtypes):
            raise self._cannot_cast(dtype)
        if target and target.lacks(casting.value_type(dtype)):
            raise target.cannot_represent(dtype)
        casting.check_castable(old, dtype, None)
        caution = ranges.caution(dtype) if ranges.may_refuse(old, dtype) else None
        reqs = targets.for_target(self.reqs.adapter, Options(dtype=dtype))

        def cast_values(values: Any) -> Any:
            try:
                return reqs.convert(values)
            except DTypeError as error:  # its index is none of the dense tensor's
                located(error, "among the stored values")
                raise

        self._add("cast", lambda x: map_values(x, cast_values), [reason], caution)

    def place(self) -> None:
        if self._destination and not self._operations.move:
            raise self._refusal(DeviceError, f"cannot be moved to {self._destination}", "device")
        super().place()

    def copy(self, reasons: list[str]) -> None:
        if not self._operations.copy:
            raise self._refusal(BridgeError, "cannot be copied", "copy")
        super().copy(reasons)


def _has_dtype(x: Any, dtype: DType) -> bool:
    try:
        return DType(x.dtype) == dtype
    except (AttributeError, TypeError, ValueError, DTypeError):  # as for a quantized one
        return False
