"""Which leaves of a tree the `dtype` of `convert_tree` casts, and to what."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._adapters.unstrided import unstrided
from dlpack_bridge._convert import targets
from dlpack_bridge._convert.execute import execute
from dlpack_bridge._convert.requirements import LOOKING, Requirements, is_constant
from dlpack_bridge._model import ranges
from dlpack_bridge._model.caches import keep
from dlpack_bridge._model.casting import value_type
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError, located
from dlpack_bridge._model.views import pieces_of

# One dtype, for the leaves of its kind, or else the pairs of a mapping.
Rule: TypeAlias = DType | frozenset[tuple[DType, DType]]

_MOST_KEPT = 64  # in each cache
_rules: dict[Hashable, Rule] = {}


def rule_for(dtype: Any) -> Rule:
    given = (*dtype, *dtype.values()) if type(dtype) is dict else (dtype,)
    # The types come first, so that the dtypes of two libraries are never compared.
    key = dtype if type(dtype) is str else (type(dtype), *map(type, given), *given)
    try:
        return _rules[key]
    except (KeyError, TypeError):  # it is new, or has no hash
        pass
    rule = frozenset(_named_casts(dtype).items()) if isinstance(dtype, Mapping) else DType(dtype)
    if all(map(_may_be_kept, given)):
        keep(_rules, key, rule, _MOST_KEPT)
    return rule


def _may_be_kept(dtype: object) -> bool:
    return isinstance(dtype, Hashable) and (type(dtype) is str or is_constant(dtype))


def _kind_of(dtype: DType) -> str:
    if ranges.is_complex(dtype):
        return "complex"
    if ranges.is_integer(dtype) and dtype != "bool":
        return "integer"
    return "float" if "float" in str(dtype) else str(dtype)


def _named_casts(casts: Mapping[object, object]) -> dict[DType, DType]:
    """By value type, so that a key covers every encoding of a sub-byte type."""
    named: dict[DType, DType] = {}
    for key, value in casts.items():
        try:
            source, target = value_type(DType(key)), DType(value)
        except (TypeError, ValueError, DTypeError) as error:
            located(error, f"in the entry {key!r}: {value!r} of dtype")
            raise
        if named.setdefault(source, target) != target:
            raise ValueError(f"dtype casts {source} to both {named[source]} and {target}")
    return named


def known_casts(rule: Rule, uncast: Requirements) -> dict[Hashable, Requirements | None]:
    """The requirements for each `dtype` attribute that `cast_once` has met, by its type and itself.

    C looks a leaf up here first. None stands for `uncast`, which would otherwise hold itself.
    """
    known: dict[Hashable, Requirements | None] | None = uncast.cache.get(key := ("tree", rule))
    if known is None:
        uncast.remember(key, known := {})
    return known


def cast_once(rule: Rule, uncast: Requirements, leaf: Any, ties: object) -> Any:
    """Converts a leaf under the keywords of the call, with the dtype that the rule gives it."""
    adapter = _native.dispatch_entry(leaf).adapter
    # An unknown library's `dtype` attribute need not be the dtype that it exports.
    reqs = _declared_requirements(rule, uncast, leaf) if adapter else None
    if reqs is None and adapter and adapter is uncast.adapter:
        reqs = _own_requirements(rule, uncast, leaf)
    if reqs is not None:
        return reqs.convert_once(leaf, ties)
    # Only an import shows its dtype. That is reused, as a second might compute or copy again.
    tensor = uncast.import_source(leaf)
    reqs = requirements_for(rule, uncast, tensor.dtype)
    if tensor._flags & _native.TENSOR_PEEKED:  # a capsule, which is still unused
        return reqs.convert_once(leaf, ties)
    if reqs is not uncast and pieces_of(tensor)[1:]:  # chunks or rows are cast as they are joined
        return reqs.convert_once(leaf, ties)
    if tensor.is_copy:  # as a source it would count as shared memory, and be copied again
        return execute(tensor, reqs, leaf)
    return reqs.convert_once(tensor, ties)


def requirements_for(rule: Rule, uncast: Requirements, dtype: DType) -> Requirements:
    if (reqs := uncast.cache.get(key := ("tree", rule, dtype), uncast)) is not uncast:
        return reqs or uncast
    found = value_type(dtype)
    if isinstance(rule, DType):
        target = rule if _kind_of(found) == _kind_of(rule) else None
    else:
        target = dict(rule).get(found)
    reqs = None if target is None else targets.changed(uncast, dtype=target)
    uncast.remember(key, reqs)
    return reqs or uncast


def _declared_requirements(rule: Rule, uncast: Requirements, leaf: Any) -> Requirements | None:
    """None if its `dtype` attribute names no dtype."""
    declared = getattr(leaf, "dtype", None)
    if declared is None or not isinstance(declared, Hashable):
        return None
    try:
        dtype = DType(declared)
    except (TypeError, ValueError, DTypeError):
        return None
    reqs = requirements_for(rule, uncast, dtype)
    if _may_be_kept(declared):
        known = known_casts(rule, uncast)
        keep(known, (type(declared), declared), None if reqs is uncast else reqs, _MOST_KEPT)
    return reqs


def _own_requirements(rule: Rule, uncast: Requirements, leaf: object) -> Requirements | None:
    """For a leaf that is the target's own. An import would lose its gradient or its trace."""
    if _native.dispatch_entry(leaf).source.operations.has_state is None:
        return None
    if (found := unstrided(leaf)) and found.dtype:
        return requirements_for(rule, uncast, found.dtype)
    try:
        dtype = LOOKING.import_source(leaf).dtype
    except BridgeError:  # it has no dtype of numbers, as a random key of JAX has none
        return uncast
    return requirements_for(rule, uncast, dtype)
