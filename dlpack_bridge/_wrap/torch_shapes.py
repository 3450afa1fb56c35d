"""The shapes of a PyTorch function's results, from a run on fake tensors. Loaded once PyTorch is.

Only what depends on the inputs is fake, so a table that the function builds on first use is real.
A fake tensor that it keeps is turned into a real one: what a run on zeros would have given.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._loading import load
from dlpack_bridge._wrap.applied import Applied
from dlpack_bridge._wrap.callee import HOW_TO_DECLARE, Callee, ImpurityError, Tensors, meta_of
from dlpack_bridge._wrap.torch_guard import Guard, mark_of, set_mark
from dlpack_bridge._wrap.torch_schemas import Operator, tensors_of

torch: Any = sys.modules["torch"]
_WeakTensor = load("torch.utils.weak").TensorWeakRef


class _Slot(NamedTuple):
    """Stands for a fake tensor, without keeping it alive."""

    number: int
    shape: Any
    strides: Any
    dtype: Any
    device: Any

    def allocate(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def _mapped(change: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, dict):
        return {key: _mapped(change, value) for key, value in x.items()}
    return type(x)(_mapped(change, each) for each in x) if type(x) in (list, tuple) else change(x)


class _Tape:
    """The operators that ran on fake tensors."""

    def __init__(self) -> None:
        self._fakes: list[tuple[Any, _Slot]] = []
        self._slots: dict[int, _Slot] = {}  # by the id of the latest tensor that has had it
        self._steps: list[tuple[Any, Any, list[_Slot | None]]] = []

    def add(self, x: Any) -> _Slot | None:
        if not isinstance(x, Private.FakeTensor) or x.layout is not torch.strided:
            return None
        slot = self._slots.get(id(x))
        if slot is None or self._fakes[slot.number][0]() is not x:
            slot = _Slot(len(self._fakes), x.shape, x.stride(), x.dtype, x.fake_device)
            self._fakes.append((_WeakTensor(x), slot))
            self._slots[id(x)] = slot
        return slot

    def record(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        operands = _mapped(lambda x: self.add(x) or x, (args, kwargs))
        self._steps.append((op, operands, [*map(self.add, tensors_of(result))]))

    def make_real(self) -> None:
        """Gives real values to each fake tensor that is still alive. It then counts as stale."""
        kept = [(x, slot) for fake, slot in self._fakes if (x := fake()) is not None]
        values = self._replayed({slot.number for _, slot in kept})
        for x, slot in kept:
            real = slot.allocate().zero_() if slot.number not in values else values[slot.number]
            real = real.detach()
            set_mark(real, (None, True, None))
            x.__class__, real.__class__ = real.__class__, x.__class__
            x.__dict__, real.__dict__ = real.__dict__, x.__dict__
            Private.swap_tensors(x, real)

    def _replayed(self, needed: set[int]) -> dict[int, Any]:
        """So a total or a cache that the function has replaced keeps what it held."""
        values: dict[int, Any] = {}

        def value_of(x: Any) -> Any:
            if type(x) is _Slot and x.number not in values:
                values[x.number] = x.allocate().zero_()
            return values[x.number] if type(x) is _Slot else x

        steps = [*self._steps]
        while steps and not any(slot and slot.number in needed for slot in steps[-1][2]):
            steps.pop()
        with torch.no_grad():
            for op, operands, slots in steps:
                with contextlib.suppress(Exception):  # not every operator takes zeros
                    args, kwargs = _mapped(value_of, operands)
                    found = zip(slots, tensors_of(op(*args, **kwargs)), strict=True)
                    values |= {slot.number: x for slot, x in found if slot}
        return values


class _ShapeGuard(Guard):
    def __init__(
        self, callee: Callee, mode: Any, tape: _Tape, constants: Tensors, key: Any, *_: bool
    ) -> None:
        key = None if key is None else torch.zeros(())
        super().__init__(callee, constants, key, checks=True, digests=True)
        self._mode, self._tape = mode, tape

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:  # a fake tensor's own question
            return op(*args)
        # `backward` is about to store a gradient, where it could not be made real.
        leaf = getattr(Private.current_node(), "variable", None)
        if leaf is not None and mark_of(leaf)[0] is not self._run:
            raise ImpurityError(
                f"{self.label}() calls backward(), which writes the grad of a tensor that it did "
                "not make; use torch.autograd.grad, and return the gradients"
            )
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _execute(self, facts: Operator, is_derived: bool, op: Any, args: Any, kwargs: Any) -> Any:
        if not is_derived:
            if facts.is_factory and (slot := self._tape.add(args[0])):
                args = slot.allocate(), *args[1:]
            return op(*args, **kwargs)
        # Some of PyTorch 2.5's rules for shapes refuse a generator.
        given = _mapped(lambda x: None if isinstance(x, torch.Generator) else x, (args, kwargs))
        with self._mode:
            result = op(*given[0], **given[1])
        self._tape.record(op, args, kwargs, result)
        return result


def trace(applied: Applied, constants: Tensors, given: Sequence[TensorMeta]) -> list[TensorMeta]:
    """Tries the CPU and then CUDA, as JAX does not say on which device a tracer will be."""
    with Private.outside_modes():
        try:
            return _repeatably("cpu", applied, constants, given)
        except Exception as error:
            if isinstance(error, ImpurityError) or not torch.cuda.is_available():
                raise
        return _repeatably("cuda", applied, constants, given)


def _repeatably(
    device: str, applied: Applied, constants: Tensors, given: Sequence[TensorMeta]
) -> list[TensorMeta]:
    """Two runs in a row must compute alike. The first may differ, as it sets things up."""
    _, earlier = _run(device, applied, constants, given)
    for _ in range(2):
        found, digest = _run(device, applied, constants, given)
        if digest == earlier:
            return found
        earlier = digest
    raise applied.callee.not_repeatable()


def _run(
    device: str, applied: Applied, constants: Tensors, given: Sequence[TensorMeta]
) -> tuple[list[TensorMeta], int]:
    # A native kernel would follow the null address of a fake tensor.
    with Private.patch_config(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = Private.FakeTensorMode(allow_non_fake_inputs=True)
    tape = _Tape()

    def run() -> tuple[list[TensorMeta], int]:
        with mode:
            tensors = [_empty(meta, device) for meta in given]
        for x in tensors:
            tape.add(x)
        guard_of = functools.partial(_ShapeGuard, applied.callee, mode, tape)
        results, digest = applied.run(constants, tensors, guard_of)
        found = [*map(meta_of, results)]
        applied.forget_tensors([_empty(meta, "meta") for meta in found])
        return found, digest.value

    try:
        return run()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # or their tensors would count as kept
        _explain(error, applied.callee)
        raise
    finally:
        tape.make_real()


def _empty(meta: TensorMeta, device: str) -> Any:
    return torch.empty(meta.shape, dtype=getattr(torch, str(meta.dtype)), device=device)


def _explain(error: Exception, callee: Callee) -> None:
    kinds = Private.DataDependentOutput, Private.DynamicOutputShape, Private.UnsupportedOperator
    if isinstance(error, tuple(filter(None, kinds))):
        cause = f"{vars(error)['func']} does not work on fake tensors"
        raise callee.cannot_trace(cause) from error
    if "tensor subclasses" in str(error) or "data pointer" in str(error):
        raise callee.cannot_trace("it reads the memory of a tensor") from error
    if not isinstance(error, ImpurityError):
        error.add_note(
            f"{callee.label}() was run on fake tensors, to learn the shapes of its results. "
            f"If it needs real ones, {HOW_TO_DECLARE}."
        )
