"""One argument under its contract, in its own framework and with all that it carries."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import Relayout, RequiredLayout, TensorMeta
from dlpack_bridge._adapters.source import TRACE, Source
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._contracts.tracers import frozen, meet_described, required_layout
from dlpack_bridge._convert.execute import run
from dlpack_bridge._convert.overlap import partly_overlap
from dlpack_bridge._convert.plan import copy_reasons, plan
from dlpack_bridge._convert.targets import behind_proxy
from dlpack_bridge._model.errors import LayoutError, copy_required
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import is_meta
from dlpack_bridge._native import Tensor

_CONTRACT_MISMATCHES = _native.MISMATCH_CONTRACT | _native.MISMATCH_CONTRACT_LAYOUT
# Among the named extents, the key of the checks that wait until all known ones are bound.
LATER: Any = object()


def conform(x: Any, spec: Spec, extents: dict[str, Any]) -> Any:
    """`x` under the contract, in its own framework's type. `extents` collects the named ones."""
    answer = spec._argument_requirements.conform(x, extents, None)
    return x if answer is x else fix(x, answer, spec, extents)


def apart_from(written: Iterable[object], x: Any, spec: Spec) -> Any:
    """An input that has met its `spec`, or a copy if a write to one of `written` would spoil it."""
    if spec._terms["writable"] or not any(partly_overlap(each, x) for each in written):
        return x
    if spec._terms["copy"] is False:
        raise copy_required(["it shares memory with an argument that is written"])
    return conform(x, spec._with(copy=True), {})


def fix(x: Any, imported: Tensor | None, spec: Spec, extents: dict[str, Any]) -> Any:
    """Goes on from `Requirements.conform`, where that has not passed `x` as it is."""
    entry, reqs = _native.dispatch_entry(x), spec._argument_requirements
    if entry.source.is_proxy:
        return conform(behind_proxy(x), spec, extents)
    if entry.adapter is None or not entry.adapter._is_target:  # it arrives as a Tensor
        tensor = spec._requirements.convert(x)
        reqs.bind_names(tensor, extents)
        return tensor
    source = entry.source
    if imported is None or is_meta(imported):
        if description := source.operations.describe(x):
            return _fix_abstract(x, description, source, spec, extents)
        imported = reqs.import_source(x)  # which says why it failed
    steps = plan(imported, reqs)
    reqs.bind_names(imported, extents)
    is_view = not (reasons := copy_reasons(steps))
    if source.operations.arrange and source.tracing.state_of(x) & TRACE:
        if reqs.options.copy is False:
            return x
        # The trace will be run on other inputs, so what this one happens to meet is still done.
        wanted = required_layout(spec, imported.ndim)
        if reasons:
            note_copy(imported.nbytes, *reasons)
        return source.operations.arrange(x, wanted if is_view else wanted._replace(copy=True))
    strides = reqs.fit(imported).strides if is_view else reqs.copy_strides(imported)
    if is_view and strides == imported.strides:
        return x
    adapter = entry.adapter

    def make() -> Any:
        reasons.clear()  # the steps report their own
        tensor, stream = run(steps, imported, reqs), reqs.options.stream
        return _native.convert(tensor, adapter.name, stream=stream, assume_no_writes=True)

    change = Relayout(strides, reqs.copy_alignment(imported), is_view, make)
    result = source.operations.relayout(x, change)
    if reasons:
        note_copy(imported.nbytes, *reasons)
    held = reqs.import_source(result)
    if is_view and imported.size and held.data_ptr != imported.data_ptr:
        return x  # only unused strides differ, and the framework could only copy such a view
    if reqs.find_mismatches(held) & _CONTRACT_MISMATCHES:
        cause = (
            adapter._target[0].misreads_permuted or f"in its copy, {reqs.contract.mismatch(held)}"
        )
        raise LayoutError(f"{adapter.name} cannot hold what is needed: {cause}")
    return result


def _fix_abstract(
    x: Any, description: TensorMeta, source: Source, spec: Spec, extents: dict[str, Any]
) -> Any:
    operations = source.operations

    def arrange(x: Any, wanted: RequiredLayout) -> Any:
        if description.parts and operations.assemble:
            of_a_part = spec._with(shape=None)
            parts = [conform(part, of_a_part, {}) for part in description.parts]
            is_same = all(new is old for new, old in zip(parts, description.parts, strict=True))
            return x if is_same else operations.assemble(x, parts)
        if operations.arrange:
            return operations.arrange(x, wanted)
        return operations.copy(x) if wanted.copy else x

    if operations.check_when_run and spec._terms["shape"] is not None:
        check = partial(operations.check_when_run, x, spec._terms["shape"])
        extents.setdefault(LATER, []).append(check)
    read_only = source.immutable or (source.read_only and not source.rebind)
    return meet_described(x, description, read_only, arrange, frozen(spec), extents)
