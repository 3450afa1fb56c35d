"""The steps for a tensor that stays in its framework, because an import would lose its state.

That state may be a gradient, a trace, a mask or a subclass. The framework's own operations keep it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import Relayout, TensorMeta
from dlpack_bridge._adapters.source import TRACE
from dlpack_bridge._convert import abstract, framework_casts
from dlpack_bridge._convert.draft import Draft, Step, copy_reasons, why_import_copies
from dlpack_bridge._convert.execute import run
from dlpack_bridge._convert.plan import complete
from dlpack_bridge._convert.reasons import why_moved
from dlpack_bridge._convert.requirements import FAILS_CONTRACT, WRONG_LAYOUT, Requirements
from dlpack_bridge._model.casting import value_type
from dlpack_bridge._model.contract import Contract
from dlpack_bridge._model.device import CPU, known_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import LayoutError
from dlpack_bridge._model.layout import dim_order_of
from dlpack_bridge._model.patterns import completed_strides
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import READ_ONLY, is_meta, meta_tensor
from dlpack_bridge._native import Tensor

_UNKNOWN = TensorMeta(None, None)


def own_destination(x: Any, reqs: Requirements) -> object:
    """The device to which the framework must move `x`, or None if it is there already."""
    options, operations = reqs.options, _native.dispatch_entry(x).source.operations
    if options.device is None or (device := operations.device_of(x)) is None:
        return None
    given = options.given_device
    if reqs.target and reqs.target.copies and not known_device(given):  # only it knows that name
        return None if device == given or str(device) == given else given
    return None if known_device(device) == options.device else options.device


def plan_for_owner(x: Any, reqs: Requirements) -> list[Step]:
    try:
        # An import may compute a lazy tensor, so one is made only if the layout matters.
        imported = reqs.for_owner(None).import_source(x) if reqs.contract else None
    except BufferError:
        imported = None
    return complete(OwnerDraft(x, reqs, imported))


class OwnerDraft(Draft):
    """`imported` is the import of `x`, or None if it has none or no contract asks for it.

    `tensor` describes the source throughout: each step that copies also meets the contract.
    """

    __slots__ = ("_described", "_destination", "_layout_only", "_operations", "_x", "shape")

    def __init__(self, x: Any, reqs: Requirements, imported: Tensor | None) -> None:
        self._x, self._operations = x, _native.dispatch_entry(x).source.operations
        self._destination = reqs.options.device and own_destination(x, reqs)
        # The framework holds the tensor already, so only the contract and `copy` can mismatch.
        self._layout_only = reqs.for_owner(reqs.options.copy) if reqs.target else reqs
        self._described: TensorMeta | None = None  # set for a tensor that is not imported
        if imported is None or is_meta(imported):
            imported = self._describe(imported, reqs)
        self.shape = self._described.shape if self._described else imported.shape
        found = self._layout_only.find_mismatches(imported)
        super().__init__(imported, reqs, found if self._has_layout() else found & ~WRONG_LAYOUT)

    def _describe(self, imported: Tensor | None, reqs: Requirements) -> Tensor:
        """A meta tensor for `x`, which has no import or only a deferred one."""
        if reqs.contract is None:  # no step depends on its shape
            self._described = _UNKNOWN
            return abstract.scalar_of(self._x, reqs)
        if (described := self._operations.describe(self._x)) is None:
            # Importing it again raises the error that says why it failed.
            return self._layout_only.import_source(self._x) if imported is None else imported
        self._described, source = described, _native.dispatch_entry(self._x).source
        is_read_only = source.immutable or (source.read_only and not source.rebind)
        return abstract.meta_tensor_of(described, reqs, READ_ONLY if is_read_only else 0)

    def _has_layout(self) -> bool:
        return self._described is None or self._described.strides is not None

    def _add(
        self,
        name: str,
        operation: Callable[[Any], Any],
        reasons: Sequence[str] = (),
        caution: str | None = None,
    ) -> None:
        self.steps.append(self._adapted(Step(name, lambda _, x: operation(x), reasons, caution)))
        if reasons:
            self.found &= ~_native.MISMATCH_SHARED

    def _adapted(self, step: Step) -> Step:
        """A subclass may wrap each step."""
        return step

    def start(self) -> None:
        operations = self._operations
        if operations.keep:
            self._add("keep", operations.keep)
        if self.reqs.options.detach and operations.detach and not operations.is_plain(self._x):
            self._add("detach", operations.detach)
        if self._destination == CPU:  # the host has every dtype, so any cast comes after this
            self.place()

    def cast(self, dtype: DType, reason: str) -> None:
        old, target = self.tensor.dtype, self.reqs.target
        if target and target.lacks(value_type(dtype)):
            raise target.cannot_represent(dtype)
        caution = framework_casts.check_cast(self._x, old, dtype)
        arrange, plain_cast = self._operations.arrange, self._operations.cast
        order = self._dim_order() if arrange else None

        def cast(x: Any) -> Any:
            assert plain_cast
            return (
                arrange(x, order, dtype) if arrange and order is not None else plain_cast(x, dtype)
            )

        self._add("cast", lambda x: framework_casts.cast(x, old, dtype, cast), [reason], caution)
        self.layout_is_a_guess = True
        if order is not None:
            self.found &= ~WRONG_LAYOUT

    def place(self) -> None:
        if (device := self._destination) and (move := self._operations.move):
            reason = why_moved(self._operations.device_of(self._x), device)
            self._add("move", lambda x: move(x, device), [reason])
            self._destination, self.layout_is_a_guess = None, True

    def copy(self, reasons: list[str]) -> None:
        reqs, tensor = self.reqs, self.tensor
        # Warp has no relayout that keeps a gradient, and needs none for `convert(copy=True)`.
        is_plain_copy = reqs.target and not (self.found & WRONG_LAYOUT or self._operations.arrange)
        if self.layout_is_a_guess:
            self._recheck(reasons)
        elif not self._has_layout() or is_plain_copy:
            assert self._operations.copy
            self._add("copy", self._operations.copy, reasons)
            self._recheck()
        elif self._described or self._is_traced():
            self._add("copy", self._abstract_copy(), reasons)
        else:
            self._relayout(self._layout_only.copy_strides(tensor), reasons)
        self._find_order_that_target_lacks()

    def _find_order_that_target_lacks(self) -> None:
        reqs, described = self.reqs, self._described
        if reqs.target and reqs.contract and (described is None or described.parts):
            shape = described.parts[0].shape if described else self.tensor.shape
            strides = reqs.copy_strides(
                meta_tensor(shape, self.tensor.dtype) if described else self.tensor
            )
            copy = meta_tensor(shape, self.tensor.dtype, strides=strides)
            self.found = reqs.find_mismatches(copy) & _native.MISMATCH_LAYOUT

    def share(self) -> None:
        described = self._described
        if self.reqs.contract is None:
            return
        if described and described.parts:
            self._find_order_that_target_lacks()
        if self.layout_is_a_guess:
            self._recheck()
        elif described and described.parts:
            self._share_parts(described.parts)
        elif described is None and (reasons := why_import_copies(self.tensor)):
            self.copy(reasons)  # it has no memory in a layout that DLPack can describe
        elif described or self._is_traced():
            self._arrange_later_inputs()
        elif self.reqs.target is None:  # `accepts` also sets the strides that are never used
            strides = self.reqs.fit(self.tensor).strides
            if strides != self.tensor.strides:
                self._relayout(strides, [])

    def finish(self) -> None:
        """The last step's result is the framework's tensor already."""

    def _is_traced(self) -> bool:
        tracing = _native.dispatch_entry(self._x).source.tracing
        return bool(self._operations.arrange and tracing.state_of(self._x) & TRACE)

    def _dim_order(self) -> Sequence[int] | None:
        """The one in which a copy meets the contract's order, for any extents."""
        order = self.reqs.contract.order if self.reqs.contract else None
        if order == "dense":
            return self.tensor.layout.dim_order
        return None if order is None else dim_order_of(order, self.tensor.ndim)

    def _abstract_copy(self) -> Callable[[Any], Any]:
        """A copy that is right for any extents, as these may be symbols."""
        relayout, arrange = self._operations.relayout, self._operations.arrange
        if pattern := self.reqs.contract.strides:
            change = Relayout(completed_strides(self.shape or (), pattern), 0, False, None)
            return lambda x: relayout(x, change)
        assert arrange
        order = self._dim_order() or self.tensor.layout.dim_order
        return lambda x: arrange(x, order, copy=True)

    def _arrange_later_inputs(self) -> None:
        """A trace also runs on inputs with other strides, so it must hold the step for those."""
        order, arrange, reqs = self._dim_order(), self._operations.arrange, self.reqs
        if arrange is None or order is None:
            return

        def refuse_a_copy(x: Any) -> Any:
            if arrange(x, order) is not x:
                raise reqs.copy_forbidden([f"it may not be in the order {reqs.contract.order!r}"])
            return x

        if reqs.options.copy is not False:
            self._add("arrange", lambda x: arrange(x, order))
        elif self._described and self._described.value_of:  # asking ties the trace to the answer
            self._add("arrange", refuse_a_copy)

    def _recheck(self, reasons: Sequence[str] = ()) -> None:
        """Plan again, once the framework has made its result in a layout of its own choice."""
        if self.reqs.contract:
            reqs = self.reqs.for_owner(None)
            step = Step("recheck", lambda _, x: run(plan_for_owner(x, reqs), x, reqs), reasons)
            self.steps.append(step._replace(reports_itself=True))

    def _share_parts(self, parts: Sequence[Any]) -> None:
        """Each shard must meet the contract, apart from its shape, which is that of the whole."""
        contract = Contract(**self.reqs.contract.keywords | {"shape": None})
        options, assemble = self._layout_only.options, self._operations.assemble
        reqs = Requirements(options, contract=contract).for_owner(options.copy)
        plans = [plan_for_owner(part, reqs) for part in parts]
        assert assemble

        def arrange(_: Requirements, x: Any) -> Any:
            results = [run(steps, part, reqs) for steps, part in zip(plans, parts, strict=True)]
            is_same = all(new is old for new, old in zip(results, parts, strict=True))
            return x if is_same else assemble(x, results)

        reasons = [*dict.fromkeys(reason for steps in plans for reason in copy_reasons(steps))]
        self.steps.append(Step("arrange", arrange, reasons, reports_itself=True))

    def _relayout(self, strides: tuple[int, ...], reasons: list[str]) -> None:
        """A copy with these strides or, if there are no `reasons` for one, a view."""
        source, reqs, operations = self.tensor, self._layout_only, self._operations
        adapter = _native.dispatch_entry(self._x).adapter
        assert adapter

        def relayout(_: Requirements, x: Any) -> Any:
            unreported = [*reasons]

            def by_engine() -> Any:
                unreported.clear()
                tensor, stream = reqs.finish(source), reqs.options.stream
                return _native.convert(tensor, adapter.name, stream=stream, assume_no_writes=True)

            change = Relayout(strides, reqs.copy_alignment(source), not reasons, by_engine)
            result = operations.relayout(x, change)
            if unreported:
                note_copy(source.nbytes, *unreported)
            made = reqs.import_source(result)
            if not reasons and source.size and made.data_ptr != source.data_ptr:
                return x  # only unused strides differ, which is no reason for a copy
            if reqs.find_mismatches(made) & FAILS_CONTRACT:
                cause = adapter._target[0].why_row_major
                cause = cause or f"in its copy, {reqs.contract.mismatch(made)}"
                raise LayoutError(f"{adapter.name} cannot hold what is needed: {cause}")
            return result

        self.steps.append(Step("relayout", relayout, reasons, None, True))
