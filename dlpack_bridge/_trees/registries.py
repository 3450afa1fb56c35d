"""The classes that are registered as tree nodes with PyTorch or JAX.

No framework is imported here, and no answer is cached, as a class may be registered at any time.
"""

import itertools
import sys
from typing import Any

from dlpack_bridge._adapters.torch.private import Private


class Flattened:
    """One level of a registered node. Each framework has a subclass."""

    __slots__ = ("_node", "children", "static")
    _node: Any
    children: list[Any]
    static: Any  # all that is not a child. It is equal in two nodes of the same structure.

    def __init__(self, node: object) -> None:
        raise NotImplementedError

    def unflatten(self, children: list[Any]) -> Any:
        raise NotImplementedError

    def steps(self) -> list[str]:
        """The path step of each child. Empty if it has no keys."""
        raise NotImplementedError


def flattener_of(node: object) -> type[Flattened] | None:
    if sys.modules.get("torch") and Private.node_registration(type(node)):
        return _ByTorch
    all_leaves = getattr(sys.modules.get("jax.tree_util"), "all_leaves", None)
    return ByJax if all_leaves and not all_leaves([node]) else None


class _ByTorch(Flattened):
    __slots__ = ("_entry",)

    def __init__(self, node: object) -> None:
        self._node, self._entry = node, Private.node_registration(type(node))
        children, self.static = self._entry.flatten_fn(node)
        self.children = list(children)

    def unflatten(self, children: list[Any]) -> Any:
        return self._entry.unflatten_fn(children, self.static)

    def steps(self) -> list[str]:
        with_keys = self._entry.flatten_with_keys_fn
        return [str(key) for key, _ in with_keys(self._node)[0]] if with_keys else []


class ByJax(Flattened):
    """`static` is JAX's own treedef."""

    __slots__ = ()

    def __init__(self, node: object) -> None:
        # Only the first object that JAX asks about is the node, which may also be its own child.
        asked = itertools.count()
        flatten = sys.modules["jax.tree_util"].tree_flatten
        self.children, self.static = flatten(node, lambda _: next(asked) > 0)
        self._node = node

    def unflatten(self, children: list[Any]) -> Any:
        return self.static.unflatten(children)

    def steps(self) -> list[str]:
        tree_util, node = sys.modules["jax.tree_util"], self._node
        if any(child is node for child in self.children):
            return []
        pairs, _ = tree_util.tree_flatten_with_path(node, is_leaf=lambda x: x is not node)
        keys = [path[0] for path, _ in pairs]
        has_keys = not any(isinstance(key, tree_util.FlattenedIndexKey) for key in keys)
        return [str(key) for key in keys] if has_keys else []
