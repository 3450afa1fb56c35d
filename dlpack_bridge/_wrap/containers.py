"""A function gets copies of the containers that hold tensors. This finds what it changed in them.

After a call that runs once, the same changes are made to the caller's containers. Under a trace
that is not possible, and the function must return what it changed.
"""

import gc
import operator
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._trees import TreeDef, flatten, is_container, is_tensor, tensors_in
from dlpack_bridge._trees.copies import overwrite, state_of
from dlpack_bridge._trees.leaves import ATOMS, is_always_tensor
from dlpack_bridge._trees.nodes import Attribute, joined
from dlpack_bridge._wrap.callee import ImpurityError

_LEAVES, _PLAIN = ATOMS | {np.ndarray}, (dict, list, tuple)
_MOST_SEARCHED = 100_000  # objects, in a result that is no container


class _Visit(NamedTuple):
    container: Any
    state: Any  # a snapshot
    parent: "_Visit | None"
    key: Any

    def lineage(self) -> list["_Visit"]:
        """From its argument down to itself."""
        found = [self]
        while parent := found[-1].parent:
            found.append(parent)
        return found[::-1]


def _snapshot(x: Any) -> Any:
    """What it stores, whatever its own methods would show. A long list is quicker left a list."""
    if type(x) is dict:
        return x.copy()
    return x[:] if type(x) in (list, tuple) else state_of(x)


def _values(snapshot: Any) -> Any:
    return snapshot.values() if type(snapshot) is dict else snapshot


def _keyed(snapshot: Any) -> dict[Any, Any]:
    return snapshot if type(snapshot) is dict else dict(enumerate(snapshot))


def _is_same(old: Any, new: Any) -> bool:
    has_keys = len(old) == len(new) and (type(old) is not dict or [*old] == [*new])
    return has_keys and all(map(operator.is_, _values(old), _values(new)))


def _visits(roots: dict[Any, Any]) -> Iterator[_Visit]:
    """Each container once."""
    seen: set[int] = set()
    pending: list[tuple[_Visit | None, Any]] = [(None, roots)]
    while pending:
        parent, children = pending.pop()
        kinds = {*map(type, _values(children))} - _LEAVES
        for key, x in _keyed(children).items() if kinds else ():
            if type(x) not in kinds or id(x) in seen:
                continue
            if type(x) not in _PLAIN and is_always_tensor(x):
                kinds.remove(type(x))
            elif type(x) in _PLAIN or is_container(x):
                seen.add(id(x))
                yield (visit := _Visit(x, _snapshot(x), parent, key))
                pending.append((visit, visit.state))


def _by_key(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Any, Any]:
    return dict(enumerate(args)) | kwargs


def _refusal(label: str, path: Sequence[Any], why: str) -> BridgeError:
    steps = [f".{key.name}" if type(key) is Attribute else f"[{key!r}]" for key in path[1:]]
    return ImpurityError(
        f"{label}() changed its argument {path[0]!r}{joined(steps)}, and the caller would not see "
        f"that: {why}. Return the container, and use the one that comes back"
    )


class _Change(NamedTuple):
    path: tuple[Any, ...]
    kind: type
    keys: tuple[Any, ...]  # all that it now has, in order
    values: dict[Any, Any]  # those that are new


class Changed(NamedTuple):
    """A result and the changes to the arguments, as one tree, so that all are converted alike."""

    result: Any
    changes: list[_Change]

    def made_to(self, label: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Changes the caller's arguments, and returns the result."""
        roots, updates = _by_key(args, kwargs), []
        for change in self.changes:
            container = roots[change.path[0]]
            for key in change.path[1:]:
                container = state_of(container).get(key)
            old = state_of(container)
            new = old | {key: _like(x, old.get(key)) for key, x in change.values.items()}
            if type(container) is not change.kind or not new.keys() >= {*change.keys}:
                raise _refusal(label, change.path, "it was given a container of another kind")
            updates.append((container, {key: new[key] for key in change.keys}))
        for container, state in updates:
            overwrite(container, state)
        return self.result


def _like(new: Any, old: Any) -> Any:
    """A tensor that replaces one of another framework than the caller's stays in that one."""
    if not (is_tensor(new) and is_tensor(old)):
        return new
    adapters = [_native.dispatch_entry(x).adapter for x in (new, old)]
    return new if adapters[0] is adapters[1] else _native.convert(new, old, detach=True)


class Watch:
    """The containers that one run is given, as they were before it."""

    def __init__(
        self,
        label: str,
        treedef: TreeDef,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        is_traced: bool,
    ) -> None:
        self._label, self._treedef, self._is_traced = label, treedef, is_traced
        self._visits = [*_visits(_by_key(args, kwargs))]

    def _changes(self) -> list[tuple[_Visit, _Change]]:
        found = []
        for visit in self._visits:
            if not _is_same(visit.state, new := _snapshot(visit.container)):
                old, new = _keyed(visit.state), _keyed(new)
                values = {key: x for key, x in new.items() if old.get(key, self) is not x}
                path = tuple([each.key for each in visit.lineage()])
                found.append((visit, _Change(path, type(visit.container), (*new,), values)))
        return found

    def _is_callers(self, visit: _Visit) -> bool:
        """Whether it is the caller's own container, as one that holds no tensor is."""
        kept = {id(branch.kept) for branch in self._treedef.branches()}
        return any(id(each.container) in kept for each in visit.lineage())

    def withdraw(self) -> None:
        """Takes the function's tensors back out of the caller's own containers."""
        for visit, change in self._changes():
            if self._is_callers(visit) and tensors_in(change.values):
                overwrite(visit.container, _keyed(visit.state))

    def settled(self, result: Any) -> Any:
        unseen = [
            (visit, change)
            for visit, change in self._changes()
            if not self._is_callers(visit) or tensors_in(change.values)
        ]
        if not unseen:
            return result
        returned = {id(visit.container) for visit in _visits({0: result})}
        if any(self._is_callers(visit) for visit, _ in unseen):
            leaves, treedef = flatten(result)  # which may hold one of them
            result = treedef.unflatten(leaves) if leaves else result
            self.withdraw()
        if not self._is_traced:
            return Changed(result, [change for _, change in unseen])
        for visit, change in unseen:
            if id(visit.container) not in returned:
                raise _refusal(self._label, change.path, "under a trace it is given a copy")
        return result


def refuse_hidden_tensors(label: str, results: TreeDef, arguments: TreeDef | None) -> None:
    """Under a trace, an object that is no container would keep the tensors of the first run."""
    opaque = {id(x): x for x in results.others() if type(x) not in ATOMS}
    for x in arguments.others() if arguments and opaque else ():
        opaque.pop(id(x), None)
    for x in opaque.values():
        if _reaches_a_tensor(x):
            raise ImpurityError(
                f"{label}() returned a {type(x).__name__}, which holds tensors but is not a known "
                "container, so a trace cannot follow them. Return the tensors themselves, in a "
                "dict or a dataclass, or register the class as a tree node with PyTorch or JAX"
            )


def _reaches_a_tensor(start: object) -> bool:
    found, seen = [start], {id(start)}
    for x in found:
        if isinstance(x, type | ModuleType) or len(found) > _MOST_SEARCHED:
            continue
        if is_tensor(x):
            return True
        inner = (x.__closure__ or ()) if isinstance(x, FunctionType) else gc.get_referents(x)
        fresh = {id(each): each for each in inner if id(each) not in seen}
        seen |= fresh.keys()
        found += fresh.values()
    return False
