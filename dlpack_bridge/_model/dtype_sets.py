"""The dtypes that a contract allows, named one by one or by the array API's kinds."""

import functools
from collections.abc import Set
from typing import NamedTuple, TypeAlias

from dlpack_bridge._model.dtype import KINDS, DType, scalar_types, spelled_out, unknown_name

Term: TypeAlias = DType | str  # a dtype, or the name of a kind

# The checker tries a contract's dtypes in turn, so a kind has these first.
_COMMON = ("float32", "float64", "int64", "bfloat16", "float16", "int32", "uint8", "complex64")


class DTypeSet(NamedTuple):
    members: tuple[DType, ...]  # in one order, however they were named
    terms: tuple[Term, ...]  # the fewest that name them all
    key: str  # the terms as text, which torch.compile can compare

    @property
    def has_kinds(self) -> bool:
        return len(self.terms) < len(self.members)

    def in_words(self) -> str:
        *others, last = (
            f"any {term} dtype" if isinstance(term, str) else spelled_out(term)
            for term in self.terms
        )
        return f"{', '.join(others)} or {last}" if others else last


_ANY = DTypeSet((), (), "")


def parse_dtypes(dtype: object) -> DTypeSet:
    """From None, which allows any, or from a dtype, a kind or a collection of those."""
    if not isinstance(dtype, Set | list | tuple):
        return _ANY if dtype is None else _set_of(frozenset([_term(dtype)]))
    if not dtype:
        raise ValueError("no tensor has one of no dtypes; None stands for any")
    return _set_of(frozenset(map(_term, dtype)))


def _term(given: object) -> Term:
    if not isinstance(given, str):
        return DType(given)
    if given in KINDS:
        return str(given)
    try:
        return DType(given)
    except ValueError:
        raise unknown_name(given, with_kinds=True) from None


@functools.cache
def _members_of(kind: str) -> frozenset[DType]:
    """A sub-byte type counts packed or padded. A vector is no number, and so has no kind."""
    packed = [dtype for name, dtype in scalar_types().items() if name.startswith(KINDS[kind])]
    return frozenset(packed) | {DType(dtype, padded=True) for dtype in packed if dtype.bits < 8}


@functools.lru_cache(maxsize=256)
def _set_of(terms: frozenset[Term]) -> DTypeSet:
    members: set[DType] = set()
    for term in terms:
        members |= _members_of(term) if isinstance(term, str) else {term}
    kinds, others = [], set(members)
    for kind in KINDS:
        if _members_of(kind) <= others:
            kinds.append(kind)
            others -= _members_of(kind)
    ordered = sorted(members, key=lambda dtype: dtype._fields)
    named = [dtype for dtype in ordered if dtype in others]
    if kinds:
        ordered.sort(key=_rarity)
    fewest: tuple[Term, ...] = (*kinds, *named)
    return DTypeSet(tuple(ordered), fewest, repr(fewest))


def _rarity(dtype: DType) -> tuple[int, int]:
    return _COMMON.index(str(dtype)) if dtype in _COMMON else len(_COMMON), -dtype.bits
