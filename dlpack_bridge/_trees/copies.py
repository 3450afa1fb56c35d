"""A shallow copy of a container, with other children in it.

It is made as `copyreg` makes an object by default: by the `__new__` of the built-in base class, and
then filled with items and attributes. So no constructor or setter of the class runs. One of those
might refuse the new tensors, compute from them again, or write to the original's storage.
"""

import functools
from collections import ChainMap, OrderedDict, deque
from collections.abc import Mapping
from types import MappingProxyType, MethodType, SimpleNamespace
from typing import Any

from dlpack_bridge._trees.leaves import ATOMS
from dlpack_bridge._trees.nodes import Attribute, Node, attributes_of, namespace_of, slots_of

_COLLECTIONS = (OrderedDict, dict, list, tuple, deque, set)
_BASES = {*_COLLECTIONS, SimpleNamespace, object}


def _base_of(x: object) -> Any:
    return next(filter(_BASES.__contains__, type(x).__mro__))


def _contents_of(x: Any) -> dict[Any, Any]:
    """What it holds as a built-in collection, by key or index, whatever its own methods say."""
    base = _base_of(x)
    if issubclass(base, dict):
        return dict(base.items(x))
    return dict(enumerate(base.__iter__(x))) if base in _COLLECTIONS else {}


def kept_attributes(x: object) -> dict[str, Any]:
    """Without the values of cached properties, which a copy must compute from its own tensors."""
    attributes = attributes_of(x)
    for cls in type(x).__mro__[:-1] if attributes else ():
        if cls.__module__ in ("builtins", "collections"):
            continue
        members = vars(cls)
        cached = {
            name for name in attributes if isinstance(members.get(name), functools.cached_property)
        }
        # In a class with slots, attrs turns each into a slot that `__getattr__` fills.
        if "__attrs_attrs__" in members and "__getattr__" in members:
            fields = {field.name for field in members["__attrs_attrs__"]}
            cached |= {*members.get("__slots__", ())} - fields - {"_attrs_cached_hash"}
        for name in cached:
            attributes.pop(name, None)
    return attributes


def set_attributes(new: object, attributes: dict[str, Any], original: object) -> None:
    """An attribute that is `original`, or a bound method of it, now refers to `new`."""
    slots, namespace = slots_of(type(new)), namespace_of(new)
    for name, value in attributes.items():
        if value is original:
            value = new
        elif type(value) is MethodType and value.__self__ is original:
            value = MethodType(value.__func__, new)
        if name in slots:
            slots[name].__set__(new, value)
        elif namespace is not None:
            namespace[name] = value


def empty_like(x: object) -> Any:
    """An object of the same class, for `fill`. None if it cannot be made before its contents."""
    try:
        return None if isinstance(x, tuple) else _base_of(x).__new__(type(x))
    except TypeError:  # it has another base that is written in C
        return None


def fill(empty: Any, model: Any) -> None:
    """Give `empty` all that `model` holds."""
    _put(empty, model, _contents_of(model))
    set_attributes(empty, attributes_of(model), model)


def _put(empty: Any, model: Any, contents: dict[Any, Any]) -> None:
    base = _base_of(empty)
    if base is OrderedDict:  # its `__init__` would call a subclass's setter
        for key, value in contents.items():
            OrderedDict.__setitem__(empty, key, value)
    elif base is deque:
        deque.__init__(empty, contents.values(), model.maxlen)
    elif base in _COLLECTIONS:
        base.__init__(empty, contents if base is dict else contents.values())
    if namespace_of(model) is model:
        object.__setattr__(empty, "__dict__", empty)


def _made(model: Any, contents: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    if type(model) is MappingProxyType:
        return MappingProxyType(contents)
    if (base := _base_of(model)) is tuple:
        new = tuple.__new__(type(model), contents.values())
    else:
        _put(new := base.__new__(type(model)), model, contents)
    set_attributes(new, attributes, model)
    return new


class Replacements:
    """The new children of a node, to be put wherever the container stores the old ones."""

    def __init__(self, node: Node, children: dict[Any, Any]) -> None:
        self._node, self._old, self._new = node, node.children, children
        pairs = zip(node.children.values(), children.values(), strict=True)
        self.by_id = {id(old): new for old, new in pairs if old is not new}
        if not self.by_id:  # the copy must still get storage of its own
            self.by_id = {id(x): x for x in children.values() if type(x) not in ATOMS}
        self._found: set[int] = set()  # the ids of the old children that a search has met
        self._keys: set[int] = set()  # those of a mapping's keys
        self._searched: dict[int, Any] = {}  # what takes the place of each other value, by id

    def attributes(self, attributes: dict[str, Any], depth: int = 0) -> dict[str, Any]:
        found = {}
        for name, value in attributes.items():
            key = Attribute(name)
            found[name] = self._replaced(key if key in self._old else name, value, depth)
        return found

    def _contents(self, contents: dict[Any, Any], depth: int) -> dict[Any, Any]:
        return {key: self._replaced(key, value, depth) for key, value in contents.items()}

    def _replaced(self, key: object, value: Any, depth: int) -> Any:
        if id(value) in self.by_id:
            self._found.add(id(value))
            # One old child may be at two keys, and have a different new one at each.
            return self._new[key] if self._old.get(key) is value else self.by_id[id(value)]
        if not depth:
            return value
        if id(value) not in self._searched:
            self._searched[id(value)] = self._storage(value, depth - 1)
        return self._searched[id(value)]

    def _storage(self, value: Any, depth: int) -> Any:
        """A copy of a collection that holds a child or its key. Any other value stays shared."""
        if not isinstance(value, (*_COLLECTIONS, Mapping)) or hasattr(type(value), "__del__"):
            return value
        is_proxy = type(value) is MappingProxyType
        # A much longer one is no storage of this container, and many containers may share it.
        if (is_proxy or isinstance(value, _COLLECTIONS)) and len(value) > 2 * len(self._old) + 16:
            return value
        old = dict(value) if is_proxy else _contents_of(value), kept_attributes(value)
        new = self._contents(old[0], depth), self.attributes(old[1], depth)
        before, after = ([*map(id, (*a.values(), *b.values()))] for a, b in (old, new))
        keys = map(id, old[0]) if isinstance(value, Mapping) else before
        holds_none = self.by_id.keys().isdisjoint(before) and self._keys.isdisjoint(keys)
        return value if holds_none and before == after else _made(value, *new)

    def copy(self, depth: int) -> Any:
        """The copy, or None if the old children are not found.

        At depth 0 only the container's own items and attributes are replaced. At depth 1 so are
        the items of a collection that is an attribute, such as a `UserDict`'s `data`, and so on.
        """
        container = self._node.container
        attributes = kept_attributes(container)
        if isinstance(container, ChainMap):  # it writes to its first map, even if that is empty
            attributes["maps"] = [container.maps[0] or {}, *container.maps[1:]]
        if depth:
            self._keys = {*map(id, self._old)} if self._node.family == "mapping" else set()
            self._searched = {id(x): x for x in (container, *self._old.values())}
        self._found = set()
        state = self._contents(_contents_of(container), 0), self.attributes(attributes, depth)
        # A copy that is made in vain might, in its `__del__`, close a file that the original uses.
        least = len(self.by_id) if hasattr(type(container), "__del__") else 1
        return _made(container, *state) if len(self._found) >= least else None
