"""Making a container like another, with other children. The original never changes.

Unless the class is known, each result is read back to see that it holds the new children.
"""

import copy
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from dlpack_bridge._trees import copies, registries
from dlpack_bridge._trees.leaves import ATOMS
from dlpack_bridge._trees.nodes import Node, attributes_of, take_apart, without_attributes

_DEEPEST_STORAGE = 3  # the levels of collections under an attribute in which items are looked for


def rebuilt(node: Node, children: dict[Any, Any]) -> Any:
    """A mapping or a sequence that cannot hold `children` becomes a plain one."""
    cls: Any = type(node.container)
    replacements = copies.Replacements(node, children)
    if cls is OrderedDict and vars(node.container) is not node.container:  # as a state dict is
        return _constructed(node, replacements, partial(OrderedDict, children))
    if node.registration:
        registries.check_children(node.container, children.values())
    for make, may_be_equal in _ways(node, children, replacements):
        try:
            new = make()
            if (
                type(new) is cls
                and new is not node.container
                and holds(new, node, children, may_be_equal)
            ):
                return new
        except Exception:  # the class takes other arguments, or refuses these
            continue
    if node.family in ("mapping", "sequence") and len(node.items()) == len(children):
        return _plain(node, children)
    raise TypeError(f"{cls.__name__} cannot be rebuilt with other tensors")


def _ways(
    node: Node, children: dict[Any, Any], replacements: copies.Replacements
) -> Iterator[tuple[Callable[[], Any], bool]]:
    """The most faithful first, each with whether it may hold equal children and not the same."""
    container = node.container
    if isinstance(container, WeakValueDictionary):  # it would let the new children die
        return
    if registration := node.registration:
        construct = partial(registration.unflatten, [*children.values()])
        yield partial(_constructed, node, replacements, construct), False
    else:
        construct = partial(_from_items, node, children)
    if isinstance(container, dict | list) and _has_own(container, "__copy__"):
        assign = partial(_by_copy_protocol, node, children)
        yield partial(_constructed, node, replacements, assign), True
    # A setter of its own may keep a second record of the items, in an attribute.
    for depth in range(1 if _has_own(container, "__setitem__") else 0, _DEEPEST_STORAGE + 1):
        yield partial(replacements.copy, depth), False
    # Not with a `__del__`, by which a discarded copy might close a file that the original uses.
    if not hasattr(type(container), "__del__") and copies.empty_like(container) is None:
        yield partial(_by_pickle_protocol, container, replacements), False
    if node.family != "record":
        yield partial(_constructed, node, replacements, construct), True


def _has_own(x: object, method: str) -> bool:
    """Whether its class has the method, and it is written in Python."""
    return hasattr(getattr(type(x), method, None), "__code__")


def _by_copy_protocol(node: Node, children: dict[Any, Any]) -> Any:
    """None if the copy shares an attribute, through which a setter could reach the original."""
    new, old = copy.copy(node.container), attributes_of(node.container)
    shared = (x for name, x in attributes_of(new).items() if x is old.get(name))
    if new is node.container or not ATOMS.issuperset(map(type, shared)):
        return None
    for key, child in without_attributes(children).items():
        new[key] = child
    return new


def _by_pickle_protocol(container: Any, replacements: copies.Replacements) -> Any:
    """For a class that only its `__reduce_ex__` can make, such as one that is written in C."""
    memo = dict(replacements.by_id)  # `deepcopy` takes these as the copies, and goes no deeper
    # The protocol fills these through their setters, which must not reach shared attributes.
    if not isinstance(container, dict | list | deque):
        memo = {id(value): value for value in attributes_of(container).values()} | memo
    return copy.deepcopy(container, memo)


def _plain(node: Node, children: dict[Any, Any]) -> Any:
    items = without_attributes(children)
    if node.family == "mapping":
        return items
    return (tuple if isinstance(node.container, tuple) else list)(items.values())


def _from_items(node: Node, children: dict[Any, Any]) -> Any:
    """For a class that makes its items on demand, such as Flax's `FrozenDict`."""
    new = type(node.container)(_plain(node, children))
    if new is not node.container:  # its settings must not fall back to the constructor's defaults
        old = attributes_of(node.container).items()
        settings = {name: value for name, value in old if type(value) in ATOMS}
        copies.set_attributes(new, settings, node.container)
    return new


def _constructed(node: Node, replacements: copies.Replacements, make: Callable[[], Any]) -> Any:
    """What `make` returns, with those attributes of the original that it did not set."""
    new, attributes = make(), copies.kept_attributes(node.container)
    if attributes and type(new) is type(node.container):
        present = attributes_of(new)
        missing = {name: value for name, value in attributes.items() if name not in present}
        copies.set_attributes(new, replacements.attributes(missing), node.container)
    return new


def holds(new: Any, node: Node, children: dict[Any, Any], may_be_equal: bool = False) -> bool:
    """Whether `new` gives back each of `children` that differs from the node's own."""
    if (read := take_apart(new)) is None or len(read.items()) != len(node.items()):
        return False
    found = read.children if read.children.keys() >= children.keys() else read.with_all_fields()
    return all(
        found[key] is child
        or child is node.children[key]
        or (may_be_equal and _is_equal(found[key], child))
        for key, child in children.items()
    )


def _is_equal(found: Any, given: Any) -> bool:
    if found is given or type(found) is not type(given):
        return found is given
    if (ours := take_apart(found)) and (theirs := take_apart(given)):
        return ours.children.keys() == theirs.children.keys() and all(
            _is_equal(child, theirs.children[key]) for key, child in ours.children.items()
        )
    has_its_dtype = getattr(found, "dtype", None) == getattr(given, "dtype", None)
    return has_its_dtype and bool(np.array_equal(found, given))
