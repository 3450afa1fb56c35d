"""A shallow copy of a container, with other children in it.

It is made as `copyreg` makes an object by default: by the `__new__` of the built-in base class, and
then filled with items and attributes. So no constructor or setter of the class sees the new
tensors. It might refuse them, compute from them again, or write to the original's storage.
"""

import copy
import functools
from collections import ChainMap, OrderedDict, deque
from collections.abc import Iterator, Mapping
from types import MappingProxyType, MethodType, SimpleNamespace
from typing import Any

from dlpack_bridge._trees.leaves import ATOMS
from dlpack_bridge._trees.nodes import (
    Attribute,
    Node,
    attributes_of,
    namespace_of,
    slots_of,
    without_attributes,
)

_COLLECTIONS = (OrderedDict, dict, MappingProxyType, list, tuple, deque, set)
_BASES = {*_COLLECTIONS, SimpleNamespace, object}
_DEEPEST_STORAGE = 3  # the levels of collections under an attribute in which items are looked for


def base_of(x: object) -> Any:
    return next(filter(_BASES.__contains__, type(x).__mro__))


def is_cached(cls: type, name: str) -> bool:
    for base in cls.__mro__:
        if name in (members := vars(base)):
            # In a class with slots, attrs turns a cached property into a slot for `__getattr__`.
            if "__attrs_attrs__" in members and "__getattr__" in members:
                kept = [*(field.name for field in members["__attrs_attrs__"]), "_attrs_cached_hash"]
                if name in members.get("__slots__", ()) and name not in kept:
                    return True
            return isinstance(members[name], functools.cached_property)
    return False


def kept_attributes(x: object) -> dict[Any, Any]:
    """Without the values of cached properties, which a copy must compute from its own tensors."""
    return {Attribute(k): v for k, v in attributes_of(x).items() if not is_cached(type(x), k)}


def state_of(x: Any) -> dict[Any, Any]:
    """Its attributes, and its items as a built-in collection, whatever its own methods say."""
    if (base := base_of(x)) not in _COLLECTIONS:
        return kept_attributes(x)
    items = base.items(x) if hasattr(base, "items") else enumerate(base.__iter__(x))
    return dict(items) | kept_attributes(x)


def empty_like(x: object) -> Any:
    """An object of the same class. None if it has another base that is written in C."""
    try:
        return base_of(x).__new__(type(x))
    except TypeError:
        return None


def fill(new: Any, state: dict[Any, Any], original: Any) -> Any:
    """Add `state` to `new`. An attribute that is `original`, or its method, refers to `new`."""
    base, slots = base_of(new), slots_of(type(new))
    if namespace_of(original) is original:
        object.__setattr__(new, "__dict__", new)
    if base is deque and not deque.__len__(new):
        deque.__init__(new, (), original.maxlen)
    for key, value in state.items():
        if type(key) is Attribute:
            if value is original:
                value = new
            elif type(value) is MethodType and value.__self__ is original:
                value = MethodType(value.__func__, new)
            if key.name in slots:
                slots[key.name].__set__(new, value)
            else:
                namespace_of(new)[key.name] = value
        elif base in (dict, OrderedDict):
            base.__setitem__(new, key, value)
        elif base is not tuple:
            (set.add if base is set else base.append)(new, value)
    return new


def overwrite(x: Any, state: dict[Any, Any]) -> None:
    """Makes `state` all the items and attributes of `x`."""
    for name in attributes_of(x):  # cached values go too
        object.__delattr__(x, name)
    if hasattr(base := base_of(x), "clear"):
        base.clear(x)
    fill(x, state, x)


def _made(original: Any, state: dict[Any, Any]) -> Any:
    base = base_of(original)
    if base is MappingProxyType:
        return MappingProxyType(state)
    if base is tuple:
        new = tuple.__new__(type(original), without_attributes(state).values())
        return fill(new, state, original)
    return fill(base.__new__(type(original)), state, original)


def has_own(x: object, method: str) -> bool:
    """Whether its class has the method, and it is written in Python."""
    return hasattr(getattr(type(x), method, None), "__code__")


def copies_itself(x: object) -> bool:
    return isinstance(x, dict) and has_own(x, "__copy__")


class Copier:
    """Puts the new children of a node wherever the container stores the old ones."""

    def __init__(self, node: Node, children: dict[Any, Any]) -> None:
        self._node, self._children = node, children
        self._new_by_id = {
            id(old): new
            for old, new in zip(node.children.values(), children.values(), strict=True)
            if old is not new or type(old) not in ATOMS
        }
        self._found: set[int] = set()  # the ids of the old children that were met

    def copies(self) -> Iterator[Any]:
        """Copies that share less and less with the original.

        In the first, only its own items and attributes are replaced. In the next, so are the items
        of a collection that is an attribute, such as a `UserDict`'s `data`, and so on.
        """
        old, state = self._node.container, state_of(self._node.container)
        # A copy that is made in vain might, in its `__del__`, close a file that the original uses.
        has_del = hasattr(type(old), "__del__")
        if not has_del and empty_like(old) is None:  # only the pickle protocol can make one
            make, args, *_ = old.__reduce_ex__(4)
            args = self.replaced(dict(enumerate(args)), _DEEPEST_STORAGE, {}).values()
            yield completed(make(*args), self._node, self._children)
            return
        if isinstance(old, ChainMap):  # it writes to its first map, even if that is empty
            state[Attribute("maps")] = [old.maps[0] or {}, *old.maps[1:]]
        has_copy = copies_itself(old) and not has_del
        if has_copy and type(own := copy.copy(old)) is type(old):  # it knows what not to share
            old, state = own, state | kept_attributes(own)
        # A setter of its own may keep a second record of the items, in an attribute.
        for depth in range(1 if has_own(old, "__setitem__") else 0, _DEEPEST_STORAGE + 1):
            new = self.replaced(state, depth, {id(old): old})
            if len(self._found) >= (len(self._new_by_id) if has_del else 1):
                yield _made(old, new)

    def replaced(self, state: dict[Any, Any], depth: int, memo: dict[int, Any]) -> dict[Any, Any]:
        """`memo` has what takes the place of each collection that was searched, by id."""
        new, old_children = dict(state), self._node.children
        for key, value in state.items():
            if id(value) in self._new_by_id:
                self._found.add(id(value))
                # One old child may be at two keys, and have a different new one at each.
                at = key.name if type(key) is Attribute and key not in old_children else key
                is_there = old_children.get(at, self) is value
                new[key] = self._children[at] if is_there else self._new_by_id[id(value)]
            elif depth and isinstance(value, (*_COLLECTIONS, Mapping)):
                if id(value) not in memo:
                    memo[id(value)] = self._storage(value, depth - 1, memo)
                new[key] = memo[id(value)]
        return new

    def _storage(self, x: Any, depth: int, memo: dict[int, Any]) -> Any:
        """A copy of a collection that holds a child or its key. Any other stays shared."""
        # A much longer one is no storage of this container, and many containers may share it.
        is_long = isinstance(x, _COLLECTIONS) and len(x) > 2 * len(self._children) + 16
        if is_long or hasattr(type(x), "__del__"):
            return x
        new = self.replaced(old := state_of(x), depth, memo)
        is_storage = any(new[k] is not v or id(v) in self._new_by_id for k, v in old.items())
        if not is_storage and self._node.family == "mapping":
            keys = old if isinstance(x, Mapping) else old.values()
            is_storage = not {*map(id, self._children)}.isdisjoint(map(id, keys))
        return _made(x, new) if is_storage else x


def completed(new: Any, node: Node, children: dict[Any, Any]) -> Any:
    """`new`, which the class has made, with the fields and the attributes that it lacks."""
    old = node.container
    if type(new) is not type(old) or new is old:
        raise TypeError("the class has made no new object of its own type")
    present = attributes_of(new)
    if node.registration and attributes_of(old).keys() <= present.keys():
        return new
    kept = kept_attributes(old).items()
    state = {k: v for k, v in kept if k.name not in present or k in children}
    return fill(new, Copier(node, children).replaced(state, 0, {}), old)
