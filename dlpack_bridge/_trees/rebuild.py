"""Making a container like another, with other children. The original never changes.

A container is rebuilt by its registration, or else copied. Each result is read back, to see that it
holds the new children. One that cannot be copied, as it makes its children on demand, is left to
its constructor.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from dlpack_bridge._trees.copies import Copier, completed, fill, kept_attributes
from dlpack_bridge._trees.leaves import ATOMS
from dlpack_bridge._trees.nodes import Node, take_apart, without_attributes


def rebuilt(node: Node, children: dict[Any, Any]) -> Any:
    """A mapping or a sequence that cannot hold `children` becomes a plain one."""
    old, constructed = node.container, None
    if node.family == "mapping" and isinstance(old, WeakValueDictionary):
        return _plain(node, children)  # it would let the new children die
    if node.registration:
        with contextlib.suppress(Exception):  # it refuses the new tensors
            made = node.registration.unflatten([*children.values()])
            constructed = completed(made, node, children)
        if holds(constructed, node, children):
            return constructed
    with contextlib.suppress(Exception):  # it cannot be copied
        for new in Copier(node, children).copies():
            if holds(new, node, children):
                return new
    if node.family in ("mapping", "sequence"):  # such as Flax's `FrozenDict`
        # Its settings must not fall back to the constructor's defaults.
        settings = {k: v for k, v in kept_attributes(old).items() if type(v) in ATOMS}
        with contextlib.suppress(Exception):  # it takes other arguments
            made = type(old)(_plain(node, children))
            constructed = fill(completed(made, node, children), settings, old)
    return constructed if holds(constructed, node, children, _is_equal) else _plain(node, children)


def _plain(node: Node, children: dict[Any, Any]) -> Any:
    if node.family in ("record", "registered") or len(without_attributes(children)) < len(children):
        raise TypeError(f"{type(node.container).__name__} cannot be rebuilt with other tensors")
    if node.family == "mapping":
        return children
    return (tuple if isinstance(node.container, tuple) else list)(children.values())


def holds(
    new: Any, node: Node, children: dict[Any, Any], matches: Callable[..., bool] = operator.is_
) -> bool:
    """Whether `new` is of the node's class, and gives back each child that has changed."""
    try:
        found = _read_back(new, node) if type(new) is type(node.container) else None
        if found is None:
            return False
        return all(x is node.children[k] or matches(found[k], x) for k, x in children.items())
    except Exception:  # it cannot be read
        return False


def _read_back(new: Any, node: Node) -> Any:
    """Its children, by the node's keys. None if it has more or fewer items than the node."""
    if node.registration:
        found = type(node.registration)(new).children
        return found if len(found) == len(node.children) else None
    if (read := take_apart(new)) is None or len(read.items()) != len(node.items()):
        return None
    return read.children if read.children.keys() >= node.children.keys() else read.with_all_fields()


def _is_equal(found: Any, given: Any) -> bool:
    if found is given or type(found) is not type(given):
        return found is given
    if (ours := take_apart(found)) and (theirs := take_apart(given)):
        return ours.children.keys() == theirs.children.keys() and all(
            _is_equal(child, theirs.children[key]) for key, child in ours.children.items()
        )
    has_its_dtype = getattr(found, "dtype", None) == getattr(given, "dtype", None)
    return has_its_dtype and bool(np.array_equal(found, given))
