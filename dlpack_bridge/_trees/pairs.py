"""Two trees side by side."""

import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._trees.leaves import ATOMS
from dlpack_bridge._trees.nodes import check_depth, joined, take_apart
from dlpack_bridge._trees.treedef import TreeDef


class SideBySide:
    """Gives the two roots, and then the children of each pair that the caller enters.

    It does not recurse. Each distinct pair comes once, so a cycle ends too.
    """

    def __init__(self, first: object, second: object) -> None:
        self.steps: list[tuple[Callable[[Any], str], Any]] = []  # that lead to the current pair
        self._pending: list[tuple[Any, ...]] = [(0, [], first, second)]

    def __iter__(self) -> Iterator[list[Any]]:
        seen: dict[tuple[int, int], Any] = {}  # it holds each pair, so that the ids last
        while self._pending:
            depth, last_step, *pair = self._pending.pop()
            self.steps[depth:] = last_step
            if seen.setdefault((id(pair[0]), id(pair[1])), pair) is pair:
                yield pair

    def enter(
        self, first: dict[Any, Any], second: dict[Any, Any], step: Callable[[Any], str]
    ) -> None:
        """The children of the current pair, under equal keys. `step` writes a key in a path."""
        check_depth((depth := len(self.steps)) + 1)
        self._pending += [(depth, [(step, k)], first[k], second[k]) for k in reversed(first)]

    def path(self) -> str:
        return joined([step(key) for step, key in self.steps])


class StructureError(BridgeError):
    """A tree does not have the structure of a treedef."""


def flatten_up_to(treedef: TreeDef, tree: object) -> list[Any]:
    """What `tree` has in the places of the leaves of `treedef`. All else must be the same."""
    found: dict[int, Any] = {}
    seen: dict[tuple[int, int], Any] = {}  # it holds each container, so that the ids last
    branches, pending = treedef.branches(), [(0, {0: tree})]
    while pending:
        at, x = pair = pending.pop()
        branch = branches[at]
        is_kept = branch.kept is not None and x is branch.kept
        if is_kept or seen.setdefault((at, id(x)), pair) is not pair:
            continue
        keys = branch.child_keys()
        node, others = take_apart(x), dict(zip(keys, branch.children, strict=True))
        if node is None or node.children.keys() != others.keys():
            raise StructureError(f"found {_in_words(x)} in the place of one with {[*others]}")
        pending += [(others.pop(keys[i]), node.children[keys[i]]) for i in branch.inner]
        for key in map(keys.__getitem__, branch.slots):
            if found.setdefault(others.pop(key), node.children[key]) is not node.children[key]:
                raise StructureError("found two containers in the places of one that is shared")
        for key, other in others.items():
            if not _is_same(child := node.children[key], other):
                raise StructureError(f"found {_in_words(child)} in the place of {_in_words(other)}")
    return [found[index] for index in range(treedef.leaf_count)]


def _is_same(found: Any, expected: Any) -> bool:
    """Other objects than plain data may be made anew by each run, and need not be comparable."""
    if type(expected) not in ATOMS:
        return type(found) is type(expected)
    return type(found) in ATOMS and (found == expected or (found != found and expected != expected))


def _in_words(x: Any) -> str:
    if type(x) in ATOMS:
        return reprlib.repr(x)
    node = take_apart(x)
    return f"a {type(x).__name__}" + (f" with {[*node.children]}" if node else "")
