"""What a walk knows of each container that it has entered, and rebuilding those on a cycle."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dlpack_bridge._model.errors import located
from dlpack_bridge._trees import twins
from dlpack_bridge._trees.nodes import Node, path_of

UNBUILT: Any = object()


class Visit:
    """Visits point only to their parents, so that they form no cycle, whatever the tree does."""

    __slots__ = (
        *("children", "depth", "has_tensor", "key", "node"),
        *("pairs", "parent", "result", "waits_for"),
    )

    def __init__(self, node: Node, parent: "Visit | None", key: object) -> None:
        self.node, self.parent, self.key = node, parent, key
        self.depth: int = parent.depth + 1 if parent else 0
        self.pairs = node.pairs()  # those that are yet to be seen
        self.children = node.children.copy()  # with the results so far
        self.has_tensor = False  # a tensor in it was converted, at any depth
        self.waits_for: tuple[()] | list[tuple[Any, int]] = ()  # unbuilt children: key and id
        self.result = UNBUILT

    def take(self, key: object, child: "Visit") -> None:
        """Put a child's result in its place, or note that a cycle keeps it from having one yet."""
        if child.result is UNBUILT:
            self.waits_for = self.waits_for or []
            self.waits_for.append((key, id(child.node.container)))
        else:
            self.children[key] = child.result
        self.has_tensor |= child.has_tensor

    def build(self) -> None:
        node = self.node
        if not (self.has_tensor or node.is_plain):
            self.result = node.container
            return
        try:
            self.result = node.rebuilt(self.children)
        except Exception as error:
            located(error, f"at {self.path()}")
            raise

    def path_to(self, key: object) -> str:
        steps, visit = [], self
        while visit.parent:
            steps.append((visit.node, key))
            visit, key = visit.parent, visit.key
        return path_of("obj", steps[::-1])

    def path(self) -> str:
        assert self.parent
        return self.parent.path_to(self.key)


class Cycles:
    """The visits that lie on a cycle or lead to one, which can be rebuilt only after the walk.

    A reference back to a container that is not rebuilt yet gets a blank one, which is filled later.
    A tuple cannot be filled later, so it is built before whatever refers to it, around blanks.
    """

    def __init__(self, visits: dict[int, Visit]) -> None:
        self._visits = visits  # by the container's id
        self._blanks: dict[Visit, Any] = {}  # None for a container that cannot be filled later

    def rebuild(self, waiting: list[Visit]) -> None:
        """`waiting` is in the order in which the walk left them."""
        self._spread_tensors(waiting)
        for visit in waiting:
            if not (visit.has_tensor or visit.node.is_plain):
                visit.build()
        for visit in waiting:
            if visit.result is UNBUILT:
                self._build_with_prerequisites(visit)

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

    def _prerequisites(self, visit: Visit) -> Iterator[Visit]:
        """Make blanks for its unbuilt children, and give the children that can have none."""
        for _, identity in visit.waits_for:
            child = self._visits[identity]
            if child.result is UNBUILT:
                if child not in self._blanks:
                    self._blanks[child] = twins.blank(child.node.container)
                if self._blanks[child] is None:
                    yield child

    def _build_with_prerequisites(self, first: Visit) -> None:
        stack = {first: self._prerequisites(first)}
        while stack:
            visit = next(reversed(stack))
            if (child := next(stack[visit], None)) is None:
                stack.popitem()
                self._build(visit)
            elif child in stack:
                raise _unbuildable(child)
            else:
                stack[child] = self._prerequisites(child)

    def _build(self, visit: Visit) -> None:
        unfilled = {}
        for key, identity in visit.waits_for:
            child = self._visits[identity]
            if child.result is UNBUILT:
                visit.children[key] = unfilled[key] = self._blanks[child]
            else:
                visit.children[key] = child.result
        visit.build()
        is_alike = type(visit.result) is type(visit.node.container)
        # A class that copies what it is given would keep an empty copy of a blank.
        if is_alike and unfilled:
            held = type(visit.node)(visit.result).children
            if any(held[key] is not blank for key, blank in unfilled.items()):
                raise _unbuildable(visit)
        if (own_blank := self._blanks.get(visit)) is not None:
            if not is_alike:
                raise _unbuildable(visit)
            twins.fill(own_blank, visit.result)
            visit.result = own_blank


def _unbuildable(visit: Visit) -> ValueError:
    return ValueError(
        f"at {visit.path()}: this {type(visit.node.container).__name__} is on a cycle, and cannot "
        "be rebuilt before the containers in it are complete; remove the reference back"
    )
