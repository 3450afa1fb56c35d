"""Two trees side by side."""

import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._trees.leaves import ATOMS
from dlpack_bridge._trees.nodes import check_depth, joined, take_apart
from dlpack_bridge._trees.treedef import Branch, TreeDef


class SideBySide:
    """Gives the two roots, and then the children of each pair that the caller enters.

    It does not recurse. Each distinct pair comes once, so a cycle ends too.
    """

    def __init__(self, first: object, second: object) -> None:
        self._roots = first, second
        self._open: list[tuple[Iterator[tuple[Any, Any]], dict[Any, Any], Any]] = []
        self._keys: list[Any] = []  # of the children that each open pair has reached

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        seen = {(*map(id, self._roots),): self._roots}  # it holds each pair, so that the ids last
        yield self._roots
        while self._open:
            first, second, _ = self._open[-1]
            if (item := next(first, None)) is None:
                del self._open[-1], self._keys[-1]
                continue
            self._keys[-1] = item[0]
            pair = item[1], second[item[0]]
            if (ids := (id(pair[0]), id(pair[1]))) not in seen:
                seen[ids] = pair
                yield pair

    @property
    def is_at_root(self) -> bool:
        return not self._open

    def enter(
        self, first: dict[Any, Any], second: dict[Any, Any], step: Callable[[Any], str]
    ) -> None:
        """The children of the current pair, under equal keys. `step` writes a key in a path."""
        check_depth(len(self._open) + 1)
        self._open.append((iter(first.items()), second, step))
        self._keys.append(None)

    def path(self) -> str:
        return joined([step(key) for (*_, step), key in zip(self._open, self._keys, strict=True)])


class StructureError(BridgeError):
    """A tree does not have the structure of a treedef."""


class _Slot(NamedTuple):
    leaf: int


def flatten_up_to(treedef: TreeDef, tree: object) -> list[Any]:
    """What `tree` has in the places of the leaves of `treedef`. All else must be the same."""
    found: dict[int, Any] = {}
    children: dict[int, dict[Any, Any]] = {}

    def children_of(branch: Branch) -> dict[Any, Any]:
        if id(branch) not in children:
            children[id(branch)] = (
                dict(branch.items())
                | {key: _Slot(branch.children[key]) for key in branch.slots}
                | {key: treedef.branches[branch.children[key]] for key in branch.inner}
            )
        return children[id(branch)]

    walk = SideBySide(children_of(treedef.branches[0])[0], tree)
    for expected, x in walk:
        if type(expected) is _Slot:
            if found.setdefault(expected.leaf, x) is not x:
                raise StructureError("found two containers in the places of one that is shared")
        elif type(expected) is Branch:
            if x is expected.result:  # it has no tensor, and passes as it is
                continue
            node, places = take_apart(x), children_of(expected)
            if node is None or node.children.keys() != places.keys():
                raise StructureError(f"found {_in_words(x)} in the place of one with {[*places]}")
            walk.enter(places, node.children, expected.step)
        elif not _is_same(x, expected):
            raise StructureError(f"found {_in_words(x)} in the place of {_in_words(expected)}")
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
