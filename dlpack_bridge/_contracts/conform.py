"""Holding one argument to its Spec. It stays in its own framework, with its gradient or trace."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.execute import run
from dlpack_bridge._convert.overlap import partly_overlap
from dlpack_bridge._convert.owner_steps import OwnerDraft
from dlpack_bridge._convert.plan import complete
from dlpack_bridge._convert.targets import behind_proxy
from dlpack_bridge._model.errors import copy_required
from dlpack_bridge._native import Tensor

# In a dict of named extents, the key of the checks that wait until every known extent is bound.
LATER: Any = None


def conform(x: Any, spec: Spec, extents: dict[str, Any]) -> Any:
    """`x`, or a view or copy of it that meets `spec`. `extents` collects the named extents."""
    answer = _native.conform(spec._argument_requirements, x, extents)
    return x if answer is x else fix(x, answer, spec, extents)


def fix(x: Any, imported: Tensor | None, spec: Spec, extents: dict[str, Any]) -> Any:
    """The rest of `conform`, for an `x` that C has not passed. `imported` is C's answer."""
    entry, reqs, contract = _native.dispatch_entry(x), spec._argument_requirements, spec._contract
    if entry.source.is_proxy:
        return conform(behind_proxy(x), spec, extents)
    if entry.adapter is None or not entry.adapter._is_target:  # it has no framework to stay in
        tensor = spec._requirements.convert(x)
        contract.bind_names(tensor.shape, extents)
        return tensor
    steps = complete(draft := OwnerDraft(x, reqs, imported))
    if draft.shape is not None:
        contract.bind_names(tuple(draft.shape), extents)
    check = entry.source.operations.check_when_run
    if check and imported is None and spec._keywords["shape"] is not None:
        extents.setdefault(LATER, []).append(partial(check, x, spec._keywords["shape"]))
    return run(steps, x, reqs)


def apart_from(written: Iterable[object], x: Any, spec: Spec) -> Any:
    """An input that has met its `spec`, or a copy if a write to one of `written` would spoil it."""
    if spec._contract.writable or not any(partly_overlap(each, x) for each in written):
        return x
    if spec._keywords["copy"] is False:
        raise copy_required(["it shares memory with an argument that is written"])
    return conform(x, spec._with(copy=True), {})
