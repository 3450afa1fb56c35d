"""Which leaves of a tree the `dtype` of `convert_tree` casts, and to what."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._convert.execute import execute
from dlpack_bridge._convert.requirements import LOOKING, Requirements
from dlpack_bridge._model import ranges
from dlpack_bridge._model.casting import value_type
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError, located

Rule: TypeAlias = Callable[[DType], DType | None]  # a leaf's new dtype, or None if it keeps its own


def rule_for(dtype: object) -> Rule:
    if isinstance(dtype, Mapping):
        return _named_casts(dtype).get
    target = DType(dtype)
    return lambda found: target if _kind_of(found) == _kind_of(target) else None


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


class Casts:
    """Converts each leaf under the keywords of the call, with the dtype that the rule gives it."""

    def __init__(
        self, rule: Rule, requirements_for: Callable[[DType | None], Requirements]
    ) -> None:
        self._rule, self._requirements_for = rule, requirements_for
        self._uncast = requirements_for(None)
        self._by_declaration: dict[tuple[type, object], Requirements | None] = {}

    def convert_once(self, leaf: Any, tied: dict[Any, Any], /) -> Any:
        adapter = _native.dispatch_entry(leaf).adapter
        # An unknown library's `dtype` attribute need not be the dtype that it exports.
        reqs = self._declared_requirements(leaf) if adapter else None
        if reqs is None and adapter and adapter is self._uncast.adapter:
            reqs = self._own_requirements(leaf)
        if reqs is not None:
            return reqs.convert_once(leaf, tied)
        # Only an import shows its dtype. That is reused, as a second might compute or copy again.
        tensor = self._uncast.import_source(leaf)
        reqs = self._requirements(tensor.dtype)
        if tensor._flags & _native.TENSOR_PEEKED:  # a capsule, which is still unused
            return reqs.convert_once(leaf, tied)
        if tensor.is_copy:  # as a source it would count as shared memory, and be copied again
            return execute(tensor, reqs, leaf)
        return reqs.convert_once(tensor, tied)

    def _requirements(self, dtype: DType) -> Requirements:
        return self._requirements_for(self._rule(value_type(dtype)))

    def _declared_requirements(self, leaf: Any) -> Requirements | None:
        """None if its `dtype` attribute names no dtype."""
        key = type(leaf), getattr(leaf, "dtype", None)
        if not isinstance(key[1], Hashable):
            return None
        if key not in self._by_declaration:
            try:
                dtype = DType(key[1])
            except (TypeError, ValueError, DTypeError):
                dtype = None
            self._by_declaration[key] = None if dtype is None else self._requirements(dtype)
        return self._by_declaration[key]

    def _own_requirements(self, leaf: object) -> Requirements | None:
        """For a leaf that is the target's own. An import would lose its gradient or its trace."""
        if _native.dispatch_entry(leaf).source.operations.has_state is None:
            return None
        try:
            dtype = LOOKING.import_source(leaf).dtype
        except BridgeError:  # it has no dtype of numbers, as a random key of JAX has none
            return self._uncast
        return self._requirements(dtype)
