"""The classes that are registered as tree nodes with PyTorch or JAX.

No framework is imported here, and no answer is cached, as a class may be registered at any time.
"""

import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._model.errors import BridgeError


class Flattened(NamedTuple):
    """One level of a registered node."""

    children: list[Any]
    static: Any  # all that is not a child. It is equal in two nodes of the same structure.
    unflatten: Callable[[list[Any]], Any]
    steps: Callable[[], list[str]]  # the path step of each child. Empty if it has no keys.


def flattener_of(node: object) -> Callable[[Any], Flattened] | None:
    if sys.modules.get("torch") and Private.node_registration(type(node)):
        return _by_torch
    all_leaves = getattr(sys.modules.get("jax.tree_util"), "all_leaves", None)
    return by_jax if all_leaves and not all_leaves([node]) else None


def check_children(node: object, children: Iterable[object]) -> None:
    """A sparse JAX array is a node, but means nothing with another framework's tensors in it."""
    sparse = getattr(sys.modules.get("jax.experimental.sparse"), "JAXSparse", ())
    if isinstance(node, sparse) and not all(
        isinstance(child, sys.modules["jax"].Array) for child in children
    ):
        raise BridgeError(
            f"a {type(node).__name__} is a sparse JAX array, and has no strided memory; "
            "pass array.todense()"
        )


def _by_torch(node: object) -> Flattened:
    entry = Private.node_registration(type(node))
    children, context = entry.flatten_fn(node)
    with_keys = entry.flatten_with_keys_fn
    return Flattened(
        list(children),
        context,
        lambda others: entry.unflatten_fn(others, context),
        lambda: [str(key) for key, _ in with_keys(node)[0]] if with_keys else [],
    )


def by_jax(node: object) -> Flattened:
    tree_util, asked = sys.modules["jax.tree_util"], itertools.count()
    # Only the first object that JAX asks about is the node, which may also be its own child.
    children, structure = tree_util.tree_flatten(node, is_leaf=lambda _: next(asked) > 0)

    def steps() -> list[str]:
        if any(child is node for child in children):
            return []
        pairs, _ = tree_util.tree_flatten_with_path(node, is_leaf=lambda x: x is not node)
        keys = [path[0] for path, _ in pairs]
        has_keys = not any(isinstance(key, tree_util.FlattenedIndexKey) for key in keys)
        return [str(key) for key in keys] if has_keys else []

    return Flattened(children, structure, structure.unflatten, steps)
