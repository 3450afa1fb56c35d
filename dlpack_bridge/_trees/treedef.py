"""A tree as a list of its tensors, and a `TreeDef` that puts other tensors in their places.

The loops are in `_native/trees/`, and the rules that they ask for are here. Nothing recurses, and
each distinct container is met once, so cycles and shared containers keep their shape. A tensor is
listed once for each distinct container and key that holds it.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from dlpack_bridge import _native
from dlpack_bridge._model.errors import located
from dlpack_bridge._trees import copies, kinds, rebuild, registries
from dlpack_bridge._trees.leaves import is_tensor
from dlpack_bridge._trees.nodes import (
    Attribute,
    Node,
    check_depth,
    collection_family,
    joined,
    registered_node,
    take_apart,
)


class Branch(NamedTuple):
    """One distinct container, or the trees of one `add`. Branches refer to each other by index."""

    maker: Any  # `dict`, `list`, a class of tuples, a `Node`, or a treedef of JAX
    keys: tuple[Any, ...] | None  # None in a sequence
    children: tuple[Any, ...]
    slots: tuple[int, ...]  # the positions at which `children` has the index of a leaf
    inner: tuple[int, ...]  # and those at which it has the index of a branch
    parent: int  # where it was first met, or -1
    position: int
    kept: Any  # the container, if it passes as it is, and otherwise None

    def child_keys(self) -> Sequence[Any]:
        """As `take_apart` gives them."""
        if type(self.maker) is Node:
            return [*self.maker.children]
        return range(len(self.children)) if self.keys is None else self.keys


class TreeDef(_native.TreeDef):
    """The structure of some trees, each under a key.

    `name` gives the start of a path from such a key. Plain dicts, lists and tuples are described
    without their tensors, so a treedef that is kept does not keep those alive.
    """

    __slots__ = ("_branches", "_name")
    _branches: list[Branch] | None

    def __init__(self, name: Callable[[Any], str]) -> None:
        self._name = name

    def add(
        self,
        trees: dict[Any, Any],
        is_also_leaf: Callable[[Any], bool] | None = None,
        *,
        renews: bool = False,
        unshares: bool = False,
    ) -> list[Any]:
        """Walk `trees`, and return their leaves: the tensors, and whatever `is_also_leaf` accepts.

        A container with no leaf passes as it is, except a plain dict or list under `renews`.
        With `unshares`, a container that appears twice counts as two, unless it holds itself.
        """
        self._branches = None
        return self._add(trees, is_also_leaf, renews, unshares)

    def branches(self) -> list[Branch]:
        """They are kept, as a treedef that is compared with one tree will be with many."""
        if not (found := getattr(self, "_branches", None)):
            described = map(self._describe, range(self.branch_count))
            found = self._branches = [*map(Branch._make, described)]
        return found

    def path_to(self, leaf: int) -> str:
        """The path to the leaf of this index."""
        return next(
            self._path(at, position)
            for at, branch in enumerate(self.branches())
            for position in branch.slots
            if branch.children[position] == leaf
        )

    def _path(self, at: int, position: int) -> str:
        steps = []
        while (branch := Branch._make(self._describe(at))).parent >= 0:
            key = branch.child_keys()[position]
            steps.append(branch.maker.step(key) if type(branch.maker) is Node else f"[{key!r}]")
            at, position = branch.parent, branch.position
        return self._name(branch.child_keys()[position]) + joined(steps[::-1])

    def others(self) -> Iterator[Any]:
        """What the trees hold that is neither a leaf nor a container, mixed with some ints."""
        return (child for branch in self.branches() for child in branch.children)

    def unshared_size(self) -> float:
        """How many containers there would be under `unshares`. Infinite for a cycle."""
        branches, sizes = self.branches(), dict[int, float]()
        pending = [(0, False)]
        while pending:
            at, is_ready = pending.pop()
            inner = [branches[at].children[position] for position in branches[at].inner]
            if is_ready:
                sizes[at] = 1 + sum(sizes[each] for each in inner)
            elif at not in sizes:
                sizes[at] = math.inf  # for as long as it is open
                pending += [(at, True), *((each, False) for each in inner)]
        return sizes[0]

    def key_for_jit(self) -> Hashable | None:
        """Equal for treedefs that unflatten alike, though it may have no hash.

        A `Node` holds its old tensors, so JAX's own treedef takes the place of each one here.
        None if JAX would find other children in it.
        """
        key: list[object] = []
        for at in range(self.branch_count):
            maker, keys, values, slots, inner, _, _, kept = self._describe(at)
            if kept is not None:
                key += type(kept), kept
                continue
            if type(node := maker) is Node:
                in_jax = registries.ByJax(node.container)
                children, maker = in_jax.children, in_jax.static
                is_alike = [*map(id, children)] == [*map(id, node.children.values())]
                if not is_alike or maker.node_data() is None:
                    return None
                self._set_maker(at, maker)
                self._branches = None
            values = keys + values if keys else values
            # Without the types, 1 would equal 1.0.
            key += maker, (*values, *map(type, values)), slots, inner
        return tuple(key)

    # C calls the rest.

    _kind_of = staticmethod(kinds.kind_of)
    _flattener_of = staticmethod(registries.flattener_of)
    _depth_limit = staticmethod(check_depth)

    @staticmethod
    def _look_at(x: object, flatten: Any) -> bool | tuple[Node, dict[Any, Any]]:
        """For what its kind does not settle: whether it is a tensor, unless it is a container.

        `flatten` is given if `x` is registered, and known to be no array or collection.
        """
        if not flatten and is_tensor(x):
            return True
        node = registered_node(x, flatten) if flatten else take_apart(x)
        return (node, node.children) if node else False

    @staticmethod
    def _node_of(container: Any, keys: tuple[Any, ...] | None, old: tuple[Any, ...]) -> Node:
        """What `take_apart` would have given, for a container that C has read."""
        family = collection_family(container) or "record"
        found: Any = range(len(old)) if keys is None else keys
        children = zip(map(Attribute, found) if family == "record" else found, old, strict=True)
        return Node(container, family, dict(children))

    def _built(self, maker: Any, values: tuple[Any, ...], is_on_cycle: bool, empty: Any) -> Any:
        """`empty` is None, or has already taken the place of the new container on a cycle."""
        if type(maker) is not Node:
            return maker.unflatten(values)
        children = dict(zip(maker.children, values, strict=True))
        new = rebuild.rebuilt(maker, children)
        # It may have become a plain one, or have copied a container that is empty yet.
        if is_on_cycle and not rebuild.holds(new, maker, children):
            self._refuse_cycle(maker)
        return new if empty is None else copies.fill(empty, copies.state_of(new), new)

    @staticmethod
    def _empty_for(maker: Any) -> Any:
        if type(maker) is Node and not isinstance(maker.container, tuple):
            return copies.empty_like(maker.container)
        return maker() if maker is dict or maker is list else None

    @staticmethod
    def _refuse_cycle(maker: Any) -> NoReturn:
        name = type(maker.container).__name__ if type(maker) is Node else "container"
        raise ValueError(
            f"this {name} is on a cycle, and cannot be rebuilt before the containers in it are "
            "complete; remove the reference back"
        )

    def _locate(self, error: Exception, at: int, position: int) -> None:
        located(error, self._path(at, position))

    def _locate_leaf(self, error: Exception, leaf: int) -> None:
        located(error, self.path_to(leaf))


def flatten(
    tree: object, name: str = "at obj", *, renews: bool = False
) -> tuple[list[Any], TreeDef]:
    """The tensors of a tree, and its structure. The path in an error starts with `name`."""
    treedef = TreeDef(lambda key: name)
    return treedef.add({0: tree}, renews=renews), treedef


def tensors_in(tree: object) -> list[Any]:
    return [tree] if is_tensor(tree) else flatten(tree)[0]


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function` is called once for each distinct tensor. If it changes none, `tree` comes back."""
    if is_tensor(tree):
        return function(tree)
    tensors, treedef = flatten(tree)
    results = {key: function(x) for key, x in {id(x): x for x in tensors}.items()}
    changed = [results[id(x)] for x in tensors]
    return tree if all(map(operator.is_, changed, tensors)) else treedef.unflatten(changed)
