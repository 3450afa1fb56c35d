"""What a walk knows of each container that it has entered, and rebuilding those on a cycle."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from dlpack_bridge._trees import twins
from dlpack_bridge._trees.nodes import Attribute, Node, path_of

UNBUILT: Any = object()
_LONGEST_RUN_OF_TUPLES = 100


class Visit:
    """Visits point only to their parents, so that they form no cycle, whatever the tree does."""

    __slots__ = (
        *("children", "has_refusal", "has_tensor", "is_lenient", "key", "node", "pairs"),
        *("parent", "result", "waits_for"),
    )

    def __init__(self, node: Node, parent: "Visit | None", key: object, is_lenient: bool) -> None:
        self.node, self.parent, self.key = node, parent, key
        self.is_lenient = is_lenient  # it is, or lies in, a container that is not basic
        self.pairs = node.pairs()  # those that are yet to be seen
        self.children = node.children.copy()  # with the results so far
        self.has_tensor = False  # a tensor in it was converted, at any depth
        self.has_refusal = False  # it has a refusal that would be an error were it not lenient
        self.waits_for: tuple[()] | list[tuple[Any, int]] = ()  # unbuilt children: key and id
        self.result = UNBUILT

    def forgives(self, key: object) -> bool:
        """Whether a failure in this child is only a warning."""
        return self.is_lenient or type(key) is Attribute

    def path_to(self, key: object) -> str:
        steps, visit = [], self
        while visit.parent:
            steps.append((visit.node, key))
            visit, key = visit.parent, visit.key
        return path_of("obj", steps[::-1])


class Cycles:
    """The visits that lie on a cycle or lead to one, which can be rebuilt only after the walk.

    A reference back to a container that is not rebuilt yet gets a blank one, which is filled later.
    """

    def __init__(self, visits: dict[int, Visit], rebuilt: Callable[[Visit], Any]) -> None:
        self._visits, self._rebuilt = visits, rebuilt
        self._blanks: dict[int, Any] = {}

    def rebuild(self, waiting: list[Visit]) -> None:
        """`waiting` is in the order in which the walk left them."""
        self._spread_tensors(waiting)
        for visit in waiting:
            if visit.result is UNBUILT:
                self._build(visit, 0)

    def _spread_tensors(self, waiting: list[Visit]) -> None:
        holders = defaultdict(list)
        for visit in waiting:
            for _, child in visit.waits_for:
                holders[child].append(visit)
        reached = [child for child in holders if self._visits[child].has_tensor]
        while reached:
            for holder in holders.pop(reached.pop(), ()):
                holder.has_tensor = True
                reached.append(id(holder.node.container))

    def _build(self, visit: Visit, run: int) -> None:
        container = visit.node.container
        waits_for, visit.waits_for = visit.waits_for, ()
        for key, child in waits_for:
            visit.children[key] = self._stand_in(self._visits[child], run)
        visit.result = self._rebuilt(visit)
        if (blank := self._blanks.get(id(container))) is not None:
            is_alike = type(visit.result) is type(container)
            twins.fill(blank, visit.result if is_alike else container)
            if is_alike and visit.result is not container:
                visit.result = blank

    def _stand_in(self, visit: Visit, run: int) -> Any:
        container = visit.node.container
        if visit.result is not UNBUILT:
            return visit.result
        if not (visit.has_tensor or visit.node.is_plain):
            return container
        if id(container) not in self._blanks:
            self._blanks[id(container)] = twins.blank(container)
        if (blank := self._blanks[id(container)]) is not None:
            return blank
        # A tuple cannot be filled later, so it is built now, around blanks.
        if visit.waits_for and run < _LONGEST_RUN_OF_TUPLES:
            self._build(visit, run + 1)
            return visit.result
        return container
