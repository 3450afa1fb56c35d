"""A tree as a list of its tensors, and a `TreeDef` that puts other tensors in their places.

Nothing here recurses, and each distinct container is met once, so cycles and shared containers
keep their shape. A tensor is listed once for each distinct container and key that holds it.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from numpy import ndarray

from dlpack_bridge._model.errors import located
from dlpack_bridge._trees import copies, rebuild, registries
from dlpack_bridge._trees.leaves import ATOMS, NUMPY_NUMBERS, is_always_tensor, is_tensor
from dlpack_bridge._trees.nodes import LEAST_DEPTH_LIMIT, Node, check_depth, joined, take_apart

_UNBUILT: Any = object()


class Branch:
    """One distinct container. Branches refer to each other by index, so they form no cycle."""

    __slots__ = ("children", "has_leaves", "inner", "key", "maker", "parent", "result", "slots")

    def __init__(self, container: Any, maker: Any, children: Any, parent: int, key: object) -> None:
        self.maker = maker  # `dict`, `list`, a class of tuples, a `Node`, or a treedef of JAX
        self.children = children  # a dict or a list
        self.slots: list[Any] = []  # the keys at which `children` has the index of a leaf
        self.inner: list[Any] = []  # and those at which it has the index of a branch
        self.parent, self.key = parent, key  # where it was first met
        self.has_leaves = False  # at any depth
        self.result = container  # if it passes as it is, and otherwise `_UNBUILT`

    def step(self, key: object) -> str:
        return self.maker.step(key) if type(self.maker) is Node else f"[{key!r}]"

    def items(self) -> Iterable[tuple[Any, Any]]:
        return self.children.items() if type(self.children) is dict else enumerate(self.children)


class TreeDef:
    """The structure of some trees, each under a key of `branches[0]`.

    `name` gives the start of a path from such a key. Plain dicts, lists and tuples are described
    without their tensors, so a treedef that is kept does not keep those alive.
    """

    __slots__ = ("_name", "_order", "branches", "leaf_count")

    def __init__(self, name: Callable[[Any], str]) -> None:
        self._name, self.leaf_count = name, 0
        self.branches = [Branch(_UNBUILT, dict, {}, 0, None)]
        self._order: list[int] = []  # inner containers first, as far as cycles allow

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
        branches, start = self.branches, len(self.branches)
        branches[0].children |= trees
        leaves: list[Any] = []
        seen: dict[int, int] = {}  # the index of each container, by id
        tensor_types, skipped = set(), () if is_also_leaf else ATOMS
        stack: list[tuple[int, Iterator[Any]]] = []  # the containers around the current one
        at, pairs, count, has_repeats = 0, iter(trees.items()), self.leaf_count, False
        while True:
            branch = branches[at]
            children, slots = branch.children, branch.slots
            try:
                for key, child in pairs:  # until one may be a container
                    if (cls := type(child)) in tensor_types or (
                        cls is ndarray and type(child.dtype) in NUMPY_NUMBERS
                    ):
                        pass  # as `is_tensor` would say, without the call
                    elif cls in skipped:
                        continue
                    elif is_also_leaf and is_also_leaf(child):
                        pass
                    elif issubclass(cls, (dict, list, tuple)):
                        break
                    elif is_always_tensor(child):
                        tensor_types.add(cls)
                    elif not is_tensor(child):
                        break
                    children[key] = count
                    count += 1
                    slots.append(key)
                    leaves.append(child)
                else:  # this container is done, so go back to the one around it
                    if not stack:
                        break
                    self._order.append(at)
                    at, pairs = stack.pop()
                    if unshares:
                        del seen[id(branch.result)]
                    if slots or branch.has_leaves:
                        branch.has_leaves = branches[at].has_leaves = True
                    if branch.has_leaves or (
                        renews and (branch.maker is dict or branch.maker is list)
                    ):
                        branch.result = _UNBUILT
                    continue
                if id(child) in seen:
                    has_repeats = True
                    children[key] = seen[id(child)]
                elif found := _branch_of(child, at, key):
                    if len(stack) >= LEAST_DEPTH_LIMIT:
                        check_depth(len(stack) + 1)
                    stack.append((at, pairs))
                    children[key] = seen[id(child)] = at = len(branches)
                    branches.append(found[0])
                    pairs = found[1]
                else:
                    continue
                branch.inner.append(key)
            except Exception as error:
                located(error, self._path(at, key))
                raise
        if has_repeats:
            self._spread_leaves(start)
        self.leaf_count = count
        return leaves

    def _spread_leaves(self, start: int) -> None:
        """A container that was met again gives its leaves to every container that holds it."""
        holders, reached = defaultdict(list), []
        for at, branch in enumerate(self.branches[start:], start):
            for key in branch.inner:
                holders[branch.children[key]].append(at)
            if branch.has_leaves:
                reached.append(at)
        while reached:
            self.branches[at := reached.pop()].result = _UNBUILT
            reached += holders.pop(at, ())

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """The one tree of `flatten`, with these leaves."""
        return self.unflatten_all(leaves)[0]

    def unflatten_all(self, leaves: Sequence[Any]) -> dict[Any, Any]:
        """Each tree under its key.

        On a cycle, a container is needed before it is built. An empty one then takes its place,
        and is filled later. A tuple cannot be filled, so it is built first, around empty ones.
        """
        branches = self.branches
        results: dict[int, Any] = {}
        empty: dict[int, Any] = {}
        postponed = set()
        pending = [0, *self._order[::-1]]
        while pending:
            branch = branches[at := pending.pop()]
            if branch.result is not _UNBUILT or at in results:
                continue
            children, unbuilt = branch.children.copy(), []
            for key in branch.slots:
                children[key] = leaves[children[key]]
            for key in branch.inner:
                inner = children[key]
                if (child := results.get(inner, branches[inner].result)) is _UNBUILT:
                    if inner not in empty:
                        empty[inner] = _empty_for(branches[inner].maker)
                    child = empty[inner]
                    unbuilt.append(inner)
                children[key] = child
            maker = branch.maker
            try:
                if not unbuilt and at not in empty:
                    results[at] = children if maker is dict else _built(maker, children)
                elif needed := [inner for inner in unbuilt if empty[inner] is None]:
                    if at in postponed:
                        raise _on_a_cycle(maker)
                    postponed.add(at)
                    pending += [at, *needed]
                else:
                    results[at] = new = _built(maker, children)
                    # It may have become a plain one, or have copied a container that is empty yet.
                    if type(maker) is Node and not rebuild.holds(new, maker, children):
                        raise _on_a_cycle(maker)
                    if empty.get(at) is not None:
                        results[at] = copies.fill(empty[at], copies.state_of(new), new)
            except Exception as error:
                located(error, self._path(branch.parent, branch.key))
                raise
        return results[0]  # type: ignore[no-any-return]

    def path_to(self, leaf: int) -> str:
        """The path to the leaf of this index."""
        return next(
            self._path(at, key)
            for at, branch in enumerate(self.branches)
            for key in branch.slots
            if branch.children[key] == leaf
        )

    def _path(self, at: int, key: object) -> str:
        steps = []
        while at:
            branch = self.branches[at]
            steps.append(branch.step(key))
            at, key = branch.parent, branch.key
        return self._name(key) + joined(steps[::-1])

    def others(self) -> Iterator[Any]:
        """What the trees hold that is neither a leaf nor a container, mixed with some ints."""
        return (child for branch in self.branches for _, child in branch.items())

    def unshared_size(self) -> int:
        """How many containers there would be under `unshares`. Infinite for a cycle."""
        sizes: dict[int, Any] = defaultdict(lambda: float("inf"))
        for at in *self._order, 0:
            branch = self.branches[at]
            sizes[at] = 1 + sum(sizes[branch.children[key]] for key in branch.inner)
        return sizes[0]  # type: ignore[no-any-return]

    def key_for_jit(self) -> Hashable | None:
        """Equal for treedefs that unflatten alike, though it may have no hash.

        A `Node` holds its old tensors, so JAX's own treedef takes the place of each one here.
        None if JAX would find other children in it.
        """
        key: list[object] = []
        for branch in self.branches:
            if branch.result is not _UNBUILT:
                key += type(branch.result), branch.result
                continue
            if type(node := branch.maker) is Node:
                children, structure, *_ = registries.by_jax(node.container)
                is_alike = [*map(id, children)] == [*map(id, node.children.values())]
                if not is_alike or structure.node_data() is None:
                    return None
                branch.maker = structure
            values = branch.children
            if type(values) is dict:
                values = [*values, *values.values()]
            # Without the types, 1 would equal 1.0.
            key += branch.maker, (*values, *map(type, values)), (*branch.slots,), (*branch.inner,)
        return tuple(key)


def _branch_of(x: Any, parent: int, key: object) -> tuple[Branch, Iterator[Any]] | None:
    """With its keys and children. None if `x` is no container."""
    cls: Any = type(x)
    if cls is dict:
        return Branch(x, dict, x.copy(), parent, key), iter(x.items())
    if cls is list or cls is tuple or _is_bare_named_tuple(cls):
        return Branch(x, cls, [*x], parent, key), enumerate(x)
    if node := take_apart(x):
        return Branch(x, node, node.children.copy(), parent, key), iter(node.children.items())
    return None


def _is_bare_named_tuple(cls: Any) -> bool:
    """Whether its instances hold nothing but their items."""
    is_named = issubclass(cls, tuple) and hasattr(cls, "_make")
    return is_named and cls.__iter__ is tuple.__iter__ and not cls.__dictoffset__


def _built(maker: Any, children: Any) -> Any:
    if maker is dict or maker is list:
        return children
    if isinstance(maker, type):
        return tuple.__new__(maker, children)
    if type(maker) is Node:
        return rebuild.rebuilt(maker, children)
    return maker.unflatten([*children.values()])


def _empty_for(maker: Any) -> Any:
    if type(maker) is Node and not isinstance(maker.container, tuple):
        return copies.empty_like(maker.container)
    return maker() if maker is dict or maker is list else None


def _on_a_cycle(maker: Any) -> ValueError:
    name = type(maker.container).__name__ if type(maker) is Node else "container"
    return ValueError(
        f"this {name} is on a cycle, and cannot be rebuilt before the containers in it are "
        "complete; remove the reference back"
    )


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
